//! Byte streams over TLS: port forwards, file copies and the TLS proxy.

#![forbid(unsafe_code)]

/// Reads types from strings, through their `FromStr`.
macro_rules! deserialize_from_str {
    ($($name:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

mod backend;
pub mod copy;
pub mod forward;
pub mod frame;
pub mod http;
pub mod net;
pub mod open;
pub mod proxy;
pub mod relay;
pub mod speedtest;
mod text;
pub mod tls;

pub use backend::Backend;
pub use text::Text;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection of any kind.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}
