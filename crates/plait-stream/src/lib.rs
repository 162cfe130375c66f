//! Byte streams over TLS: port forwards, file copies and the TLS proxy.

#![forbid(unsafe_code)]

mod backend;
pub mod http;
pub mod net;
pub mod proxy;
pub mod relay;
pub mod tls;

pub use backend::Backend;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection of any kind.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}
