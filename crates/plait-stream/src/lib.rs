//! Byte streams over TLS: port forwards, file copies and the TLS proxy.

#![forbid(unsafe_code)]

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
