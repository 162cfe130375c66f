//! Copies, forwards and the proxy, on loopback and with no site.

mod copy;
mod copy_metadata;
mod copy_safety;
mod forward;
mod proxy;
mod share;
mod wire;
