//! The requests that a folder answers. docs/streams.md describes them.

use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::entry::is_default;
use super::{Entry, Hash, Name, NotKept, RelativePath};
use crate::Text;
use crate::frame::{Buffer, MAX_DATA};

/// Version 2 brought metadata, holes, and the requests `extents`, `inspect` and `link`. Version 1 does not say its number.
pub const VERSION: u32 = 2;
/// The unit in which large files are sent, verified and resumed.
pub const BLOCK: u64 = MAX_DATA as u64;
/// The most blocks that one request hashes.
pub const MAX_HASHED: u64 = 64;
/// The most files in one `read` or `put`, each of which holds a descriptor until all are synced.
pub const MAX_BATCH: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub struct Call<R> {
    pub id: u64,
    pub request: R,
    #[serde(default)]
    pub version: u32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Stat {
        path: RelativePath,
        #[serde(default)]
        metadata: bool,
    },
    List {
        folder: RelativePath,
        after: Option<Name>,
        #[serde(default)]
        metadata: bool,
    },
    Read {
        folder: RelativePath,
        parts: Vec<Part>,
    },
    HashFile {
        folder: RelativePath,
        part: Part,
    },
    Extents {
        folder: RelativePath,
        file: Entry,
    },
    Inspect {
        folder: RelativePath,
    },
    MakeFolder {
        path: RelativePath,
        private: bool,
        source: Option<Entry>,
    },
    Prepare {
        folder: RelativePath,
        entries: Vec<Entry>,
        dry_run: bool,
    },
    Put {
        folder: RelativePath,
        files: Vec<(Entry, Hash)>,
    },
    Link {
        folder: RelativePath,
        file: Entry,
        to: RelativePath,
    },
    Begin {
        claim: Claim,
        size: u64,
        #[serde(default)]
        sparse: bool,
    },
    HashPartial {
        claim: Claim,
        offset: u64,
        length: u64,
    },
    Write {
        claim: Claim,
        offset: u64,
        hash: Hash,
        #[serde(default)]
        sparse: bool,
    },
    Commit {
        claim: Claim,
        file: Entry,
    },
    Discard {
        claim: Claim,
    },
    Finish {
        folder: RelativePath,
        like: Option<Entry>,
    },
}

/// An id of 0 is a heartbeat.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub id: u64,
    pub response: Response,
    /// The lower of the two sides' versions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_kept: NotKept,
}

/// All that a request yields.
pub(super) struct Answer {
    pub response: Response,
    pub data: Buffer,
    pub not_kept: NotKept,
}

impl From<Fault> for Answer {
    fn from(fault: Fault) -> Self {
        Self { response: Response::Failed(fault), data: Buffer::default(), not_kept: NotKept::default() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Done,
    Failed(Fault),
    Entry(Entry),
    Page {
        entries: Vec<Entry>,
        more: bool,
    },
    /// One for each file of the request, in order.
    Outcomes(Vec<Outcome>),
    /// One for each block; null where a partial file has a hole.
    Hashes(Vec<Option<Hash>>),
    Begun {
        resumed: bool,
    },
    Extents(Vec<Extent>),
    Contents {
        entries: usize,
        /// The name of the folder that was last copied to this one.
        copy_of: Option<Name>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Read(Hash),
    Unchanged,
    /// The file's contents must be sent.
    Wanted,
    Made,
    Failed(Fault),
}

/// Whole blocks of a file that hold data.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
}

/// A range of a file, which must still be as `file` describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub file: Entry,
    pub offset: u64,
    pub length: u64,
}

/// One copy's hold on the partial file of `name`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub folder: RelativePath,
    pub name: Name,
    #[serde(with = "hex")]
    pub token: [u8; 16],
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Fault {
    pub cause: Cause,
    pub message: Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NotFound,
    /// The share does not allow this peer to read, or to write.
    Denied,
    Full,
    /// The source is no longer what was listed.
    Changed,
    /// The partial file has gone or its host has rebooted, so the file must begin again.
    Stale,
    /// Another request holds the partial file.
    Busy,
    /// The host's kernel cannot confine a copy.
    Unsupported,
    /// The peer cannot be reached, or has broken the protocol.
    Lost,
    #[serde(other)]
    Other,
}

impl Fault {
    pub fn new(cause: Cause, message: impl ToString) -> Self {
        Self { cause, message: Text(message.to_string().into()) }
    }

    pub fn other(message: impl ToString) -> Self {
        Self::new(Cause::Other, message)
    }

    pub(super) fn unexpected() -> Self {
        Self::new(Cause::Lost, "the peer's answer does not fit the request")
    }

    pub(super) fn about(self, what: impl std::fmt::Display) -> Self {
        Self::new(self.cause, format_args!("{what}: {self}"))
    }

    /// Whether every other file would fail in the same way.
    pub(super) fn ends_the_copy(&self) -> bool {
        matches!(self.cause, Cause::Denied | Cause::Full | Cause::Unsupported | Cause::Lost)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(Cause::NotFound, "no such file or folder"),
            io::ErrorKind::StorageFull => Self::new(Cause::Full, "the destination's disk is full (no space left)"),
            io::ErrorKind::QuotaExceeded => Self::new(Cause::Full, "the destination's disk quota is used up"),
            _ => Self::other(error),
        }
    }
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Parses a header as a request and as a reply, and says whether it is either. For fuzzers.
pub fn decode(header: &[u8]) -> bool {
    serde_json::from_slice::<Call<Request>>(header).is_ok() | serde_json::from_slice::<Reply>(header).is_ok()
}
