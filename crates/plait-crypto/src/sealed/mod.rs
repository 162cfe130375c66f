//! Files sealed with C2SP chunked encryption (<https://c2sp.org/chunked-encryption>).
//!
//! ```text
//! file = salt (24) | commitment (32) | chunk 0 | chunk 1 | ...
//! chunk = AES-GCM(16,384 bytes) | tag (16); the last is always shorter, and may be empty
//! ```

mod format;
mod key;
mod pipeline;
mod source;

use std::io::{self, Write};

use ring::error::Unspecified;
use ring::rand::{SecureRandom, SystemRandom};

use self::format::{Derived, HEADER_LEN};
pub use self::key::{FileKey, KeyError};
use self::pipeline::Pipeline;
pub use self::source::Input;
use self::source::Source;
use crate::Engine;
use crate::job::Direction;

/// The most workers that are used. The memory that they share does not grow with their number.
pub const MOST_WORKERS: usize = 256;

/// How a file is sealed or opened.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The threads that work at once; by default, [`Engine::workers`].
    pub workers: Option<usize>,
    /// Bytes that the file is bound to, and that opening it needs. The commands leave it empty.
    pub context: &'a [u8],
    /// Told of each further number of input bytes that is done.
    pub progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

/// Seals `input` under a fresh salt, and returns its length.
pub fn seal(
    engine: &Engine,
    key: &FileKey,
    input: Input<'_>,
    output: &mut (dyn Write + Send),
    options: &Options<'_>,
) -> Result<u64, Error> {
    let source = Source::new(input)?;
    let derived = Derived::fresh(key, options.context)?;
    output.write_all(&derived.header).map_err(Error::Write)?;
    Pipeline::new(engine, &derived, Direction::Seal, source, options).run(output)
}

/// Opens `input`, and returns the length of what it held.
///
/// Only authentic chunks are written, in order, but an error can follow some: the output is whole
/// only if this succeeds. No input makes it panic, so a fuzzer may call it.
pub fn open(
    engine: &Engine,
    key: &FileKey,
    input: Input<'_>,
    output: &mut (dyn Write + Send),
    options: &Options<'_>,
) -> Result<u64, Error> {
    let mut source = Source::new(input)?;
    let mut header = [0; HEADER_LEN];
    source.read_header(&mut header)?;
    let derived = Derived::from_header(key, options.context, &header)?;
    Pipeline::new(engine, &derived, Direction::Open, source, options).run(output)
}

/// From the kernel. aws-lc's generator takes tens of milliseconds to seed itself.
fn fill_randomly(bytes: &mut [u8]) -> Result<(), Unspecified> {
    SystemRandom::new().fill(bytes)
}

/// Why a file was not sealed or opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The format cannot tell this from a changed salt, or from a file that was never sealed.
    #[error("wrong key: the file was not sealed with this key, or is not a sealed file")]
    WrongKey,
    #[error("the file is damaged: {0}")]
    Damaged(Damage),
    #[error("the input is longer than the format's limit of 4 PiB")]
    TooLong,
    #[error("cannot read the input: {0}")]
    Read(io::Error),
    #[error("cannot write the output: {0}")]
    Write(io::Error),
    #[error("the system gave no random bytes")]
    NoRandomness,
}

/// What is wrong with a sealed file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it ends inside its header")]
    ShortHeader,
    #[error("its header was altered")]
    Header,
    #[error("its end is missing")]
    Truncated,
    #[error("the chunk at byte {offset} was altered, moved, cut or added to")]
    Chunk { offset: u64 },
}
