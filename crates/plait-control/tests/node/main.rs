//! Whole control planes on virtual time, with real certificates and handshakes, over a simulated network and data plane.

mod features;
mod fleet;
mod links;
mod plane;
mod rekey;
mod wire;
mod world;
