//! What Plait needs of Linux.

pub mod happy_eyeballs;
pub mod netlink;
pub mod orphan;
pub mod privileges;
pub mod scheduling;
pub mod socket;
pub mod tun;
pub mod udp;
