//! The framing of every message on a stream: `header length (4) | data length (4) | JSON header | data`, big-endian.

use std::io::{self, IoSlice};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use plait_core::framing::{check_length, decode, length_prefixed};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const MAX_DATA: usize = 256 * 1024;
const MAX_HEADER: usize = 2 << 20;
/// For messages that are read before the peer is known to have any right to what it asks for.
const MAX_SHORT_HEADER: usize = 64 * 1024;

/// Sends a message that has no data.
pub async fn send(to: &mut (impl AsyncWrite + Unpin), header: &impl Serialize) -> io::Result<()> {
    write(to, header, &[]).await
}

/// Receives a short message that has no data, and reads no byte beyond it.
pub async fn receive<H: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin), timeout: Duration) -> io::Result<H> {
    let read = read_header(from, MAX_SHORT_HEADER, 0, None);
    Ok(tokio::time::timeout(timeout, read).await??.0)
}

pub(crate) async fn write(to: &mut (impl AsyncWrite + Unpin), header: &impl Serialize, data: &[u8]) -> io::Result<()> {
    let start = length_prefixed(header, &(data.len() as u32).to_be_bytes());
    let mut parts = &mut [IoSlice::new(&start), IoSlice::new(data)][..];
    while !parts.is_empty() {
        match to.write_vectored(parts).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut parts, written),
        }
    }
    to.flush().await
}

/// Fails if no byte at all arrives for `idle_timeout`, however long the whole frame takes.
pub(crate) async fn read<H: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
    buffers: &BufferPool,
    idle_timeout: Option<Duration>,
) -> io::Result<(H, Buffer)> {
    let (header, length) = read_header(from, MAX_HEADER, MAX_DATA, idle_timeout).await?;
    let mut data = buffers.take(length);
    fill(from, &mut data, idle_timeout).await?;
    Ok((header, data))
}

async fn read_header<H: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
    max_header: usize,
    max_data: usize,
    idle_timeout: Option<Duration>,
) -> io::Result<(H, usize)> {
    let mut lengths = [0; 8];
    fill(from, &mut lengths, idle_timeout).await?;
    let lengths = u64::from_be_bytes(lengths);
    let data = check_length(lengths as u32, max_data)?;
    let mut header = vec![0; check_length((lengths >> 32) as u32, max_header)?];
    fill(from, &mut header, idle_timeout).await?;
    Ok((decode(&header)?, data))
}

async fn fill(
    from: &mut (impl AsyncRead + Unpin),
    mut unfilled: &mut [u8],
    idle_timeout: Option<Duration>,
) -> io::Result<()> {
    while !unfilled.is_empty() {
        let read = match idle_timeout {
            Some(idle_timeout) => tokio::time::timeout(idle_timeout, from.read(unfilled))
                .await
                .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the peer has gone silent"))??,
            None => from.read(unfilled).await?,
        };
        if read == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        unfilled = &mut unfilled[read..];
    }
    Ok(())
}

/// Reused buffers: the allocator would return each to the kernel, and the page faults cost more than the cipher.
/// It holds as many as were ever in use at once, which the users' windows bound.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Vec<u8>>>>);

impl BufferPool {
    /// `length` bytes with any contents.
    pub fn take(&self, length: usize) -> Buffer {
        if length < MAX_DATA / 4 {
            return Buffer { bytes: vec![0; length], length, pool: None };
        }
        let reused = self.0.lock().ok().and_then(|mut free| free.pop());
        Buffer { bytes: reused.unwrap_or_else(|| vec![0; MAX_DATA]), length, pool: Some(self.clone()) }
    }
}

#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    length: usize,
    pool: Option<BufferPool>,
}

impl Buffer {
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(Ok(mut free)) = self.pool.as_ref().map(|pool| pool.0.lock()) {
            free.push(std::mem::take(&mut self.bytes));
        }
    }
}
