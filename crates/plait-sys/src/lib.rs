//! What Plait needs of Linux.

pub mod netlink;
pub mod privileges;
pub mod socket;
pub mod tun;
pub mod udp;
