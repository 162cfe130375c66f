//! A network of stores in temporary folders, on virtual time.

mod admission;
mod company;
mod disks;
mod documents;
mod features;
mod formats;
mod handshakes;
mod hostile;
mod network;
mod renewal;
mod restore;
mod reusable;
mod revocation;
mod rotation;
