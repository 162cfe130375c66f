//! Formats: bytes in, bytes out.

pub(crate) mod checksum;
pub mod esp;
pub mod frame;
pub mod headers;
pub mod keep_alive;
pub mod outer;
pub mod replay;
pub mod rewrite;
pub mod virtio;
