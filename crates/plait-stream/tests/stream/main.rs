//! Copies, forwards and the proxy, on loopback and with no site.

mod copy;
mod forward;
mod proxy;
mod share;
mod wire;
