//! What is known of a file, a folder or a symlink, and what of it a copy could not keep.

use serde::{Deserialize, Serialize};

use super::Name;
use crate::Text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    pub kind: Kind,
    pub mode: u32,
    pub size: u64,
    pub modified: Time,
    /// The inode's change time, which shows a write even if the writer puts `modified` back.
    pub changed: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Text>,
    /// Empty unless it was asked for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: Metadata,
}

impl Entry {
    /// Above the length of its JSON, however its bytes must be escaped.
    pub(super) fn weight(&self) -> usize {
        let xattrs = self.metadata.xattrs.iter().map(|xattr| 32 + 6 * xattr.name.0.len() + 2 * xattr.value.len());
        let metadata = if is_default(&self.metadata) { 0 } else { 192 + xattrs.sum::<usize>() };
        256 + metadata + 6 * (self.name.as_bytes().len() + self.target.as_ref().map_or(0, |target| target.0.len()))
    }

    /// Without its metadata.
    pub(super) fn bare(&self) -> Self {
        Self { name: self.name.clone(), target: self.target.clone(), metadata: Metadata::default(), ..*self }
    }

    /// Whether this is a file that passes for a copy of `source`.
    pub(super) fn is_same_file(&self, source: &Self) -> bool {
        (self.kind, self.size, self.modified) == (Kind::File, source.size, source.modified)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    Folder,
    Link,
    /// A device, a socket or a pipe.
    #[serde(other)]
    Special,
}

/// Seconds since 1970, and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub group: Option<u32>,
    /// For a file that has several names.
    #[serde(skip_serializing_if = "is_default")]
    pub inode: Option<Inode>,
    #[serde(skip_serializing_if = "is_default")]
    pub sparse: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub xattrs: Vec<Xattr>,
    /// It has extended attributes that are privileged, unreadable or too large to be listed.
    #[serde(skip_serializing_if = "is_default")]
    pub unlisted_xattrs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Xattr {
    pub name: Text,
    #[serde(with = "hex")]
    pub value: Vec<u8>,
}

/// How many copies lack something that their source has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NotKept {
    pub owners: u64,
    pub xattrs: u64,
    pub holes: u64,
    pub hard_links: u64,
    pub set_id_bits: u64,
    /// Folders that were there already, with another mode.
    pub folder_modes: u64,
}

impl NotKept {
    /// What a destination that ignores metadata loses of it.
    pub(super) fn all_of(metadata: &Metadata) -> Self {
        Self {
            owners: (metadata.user.is_some() || metadata.group.is_some()).into(),
            xattrs: (metadata.unlisted_xattrs || !metadata.xattrs.is_empty()).into(),
            holes: metadata.sparse.into(),
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, more: Self) {
        *self = Self {
            owners: self.owners.saturating_add(more.owners),
            xattrs: self.xattrs.saturating_add(more.xattrs),
            holes: self.holes.saturating_add(more.holes),
            hard_links: self.hard_links.saturating_add(more.hard_links),
            set_id_bits: self.set_id_bits.saturating_add(more.set_id_bits),
            folder_modes: self.folder_modes.saturating_add(more.folder_modes),
        };
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
