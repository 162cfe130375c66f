//! The first stage: hands out the input in numbered blocks.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Damage, Error};
use crate::lock;

/// What is to be sealed or opened, from where it stands now to its end.
pub enum Input<'a> {
    /// All workers read a regular file at once. Any other is read as a stream.
    File(&'a File),
    /// The workers take turns to read.
    Stream(&'a mut (dyn Read + Send)),
}

pub(super) enum Source<'a> {
    Parallel { file: &'a File, start: u64, next: AtomicU64 },
    Serial(Mutex<Stream<'a>>),
}

pub(super) struct Stream<'a> {
    reader: Box<dyn Read + Send + 'a>,
    next: u64,
    /// A terminal would wait for more if it were read again after its end.
    ended: bool,
}

impl<'a> Source<'a> {
    pub fn new(input: Input<'a>) -> Result<Self, Error> {
        let reader: Box<dyn Read + Send> = match input {
            Input::Stream(reader) => Box::new(reader),
            Input::File(mut file) => {
                let metadata = file.metadata().map_err(Error::Read)?;
                // The kernel's own files have no blocks, and are made afresh for each read.
                if metadata.is_file() && metadata.blocks() > 0 {
                    let start = file.stream_position().map_err(Error::Read)?;
                    return Ok(Self::Parallel { file, start, next: AtomicU64::new(0) });
                }
                Box::new(file)
            }
        };
        Ok(Self::Serial(Mutex::new(Stream { reader, next: 0, ended: false })))
    }

    /// Takes what comes before the first block.
    pub fn read_header(&mut self, header: &mut [u8]) -> Result<(), Error> {
        let read = match self {
            Self::Parallel { file, start, .. } => {
                *start += header.len() as u64;
                file.read_exact(header)
            }
            Self::Serial(stream) => lock(stream).reader.read_exact(header),
        };
        read.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Error::Damaged(Damage::ShortHeader),
            _ => Error::Read(error),
        })
    }

    /// Reads the next block into `parts`, which have the same room in every call. Returns its
    /// number and its length, which falls short only at the end of the input.
    pub fn read_block(&self, parts: &mut [IoSliceMut<'_>]) -> (u64, io::Result<usize>) {
        let room: usize = parts.iter().map(|part| part.len()).sum();
        match self {
            Self::Parallel { file, start, next } => {
                let number = next.fetch_add(1, Relaxed);
                let offset = start + number * room as u64;
                (number, fill(parts, |parts, done| Ok(rustix::io::preadv(file, parts, offset + done as u64)?)))
            }
            Self::Serial(stream) => {
                let mut stream = lock(stream);
                let len = if stream.ended { Ok(0) } else { fill(parts, |parts, _| stream.reader.read_vectored(parts)) };
                stream.ended = !matches!(len, Ok(len) if len == room);
                stream.next += 1;
                (stream.next - 1, len)
            }
        }
    }

    /// Leaves a file at its end, as reading it in order would have.
    pub fn finish(&self) -> io::Result<()> {
        match *self {
            Self::Parallel { mut file, .. } => file.seek(SeekFrom::End(0)).map(drop),
            Self::Serial(_) => Ok(()),
        }
    }
}

fn fill(
    mut parts: &mut [IoSliceMut<'_>],
    mut read: impl FnMut(&mut [IoSliceMut<'_>], usize) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut done = 0;
    while !parts.is_empty() {
        match read(parts, done) {
            Ok(0) => break,
            Ok(len) => {
                done += len;
                IoSliceMut::advance_slices(&mut parts, len);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}
