//! Files sealed with C2SP chunked encryption (<https://c2sp.org/chunked-encryption>).
//!
//! ```text
//! file = salt (24) | commitment (32) | chunk 0 | chunk 1 | ...
//! chunk = AES-GCM(16,384 bytes) | tag (16); the last is always shorter, and may be empty
//! ```

mod error;
mod format;
mod key;
mod pipeline;
mod source;
mod version;

use std::io::Write;

pub use self::error::{Change, Damage, Error};
use self::format::{Derived, HEADER_LEN};
pub use self::key::{FileKey, KeyError};
use self::pipeline::Pipeline;
pub use self::pipeline::{MAX_WORKERS, Options};
pub use self::source::Input;
use self::source::Source;
use self::version::Version;
use crate::Engine;
use crate::job::Direction;

/// Seals `input` under a fresh salt, and returns its length.
///
/// If a file changes meanwhile, the last chunk is withheld, so that what was written does not open.
pub fn seal(
    engine: &Engine,
    key: &FileKey,
    input: Input<'_>,
    output: &mut (dyn Write + Send),
    options: &Options<'_>,
) -> Result<u64, Error> {
    let version = match input {
        Input::File(file) => Version::of(file).map_err(Error::Read)?,
        Input::Stream(_) => None,
    };
    let source = Source::new(input)?;
    let derived = Derived::fresh(key, options.context)?;
    output.write_all(&derived.header).map_err(Error::Write)?;
    Pipeline::new(engine, &derived, Direction::Seal, source, options).requiring(version).run(output)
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
