//! Byte streams over TLS: port forwards, file copies and the TLS proxy.

#![forbid(unsafe_code)]

pub mod http;
pub mod net;
pub mod proxy;
