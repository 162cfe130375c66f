//! A network of stores in temporary folders, on virtual time.

mod admission;
mod features;
mod formats;
mod handshakes;
mod hostile;
mod network;
mod renewal;
mod revocation;
