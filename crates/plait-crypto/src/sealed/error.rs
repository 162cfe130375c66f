//! Why a file was not sealed or opened.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The format cannot tell this from a changed salt, or from a file that was never sealed.
    #[error("wrong key: the file was not sealed with this key, or is not a sealed file")]
    WrongKey,
    #[error("the file is damaged: {0}")]
    Damaged(Damage),
    #[error("it {0} while it was being read; stop whatever writes to it, or seal a snapshot")]
    Changed(Change),
    #[error("the input is longer than the format's limit of 4 PiB")]
    TooLong,
    #[error("cannot read the input: {0}")]
    Read(io::Error),
    #[error("cannot write the output: {0}")]
    Write(io::Error),
    #[error("the system gave no random bytes")]
    NoRandomness,
}

/// What happened to a file that was being sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Change {
    #[error("shrank from {from} to {to} bytes")]
    Shrank { from: u64, to: u64 },
    #[error("grew from {from} to {to} bytes")]
    Grew { from: u64, to: u64 },
    #[error("was changed")]
    Modified,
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
