//! A network of stores in temporary folders, on virtual time.

mod admission;
mod disks;
mod features;
mod formats;
mod handshakes;
mod hostile;
mod network;
mod renewal;
mod restore;
mod revocation;
