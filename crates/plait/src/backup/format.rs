//! A backup as text, which passes through a terminal, a vault or a mail system unharmed.
//!
//! ```text
//! plait-backup 1
//! created TIME                RFC 3339
//! file PATH CHECK BASE64      for each file; CHECK starts the SHA-256 of its contents, and finds the line at fault
//! end SHA256                  of the lines above, each ended by a line feed
//! ```

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{Context, SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use zeroize::Zeroizing;

use super::{Backup, FILE, Files, STATE, STATE_FILES, STORE};
use crate::events::timestamp;

pub const MAGIC: &str = "plait-backup ";
pub const MAX_SIZE: usize = 256 << 20;
const VERSION: u32 = 1;
const MAX_FILES: usize = 65_536;
const MAX_PATH: usize = 255;

/// It never quotes the line, which may hold a key.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct Fault {
    pub line: usize,
    pub cause: String,
}

impl Backup {
    pub fn encode(&self) -> Result<Zeroizing<String>> {
        // Sized first, so that growing leaves no copy of a key behind.
        let size = self.files.values().map(|bytes| bytes.len().div_ceil(3) * 4 + MAX_PATH + 16).sum::<usize>() + 256;
        let mut text = Zeroizing::new(String::with_capacity(size));
        text.push_str(&format!("{MAGIC}{VERSION}\ncreated {}\n", timestamp(self.created)));
        for (path, bytes) in &self.files {
            let name = path.to_str().filter(|name| is_allowed(name));
            ensure!(name.is_some(), "a backup cannot hold a file named {path:?}: move it out of the folder");
            text.push_str(&format!("file {} {} ", path.display(), check(bytes)));
            BASE64_STANDARD.encode_string(bytes, &mut text);
            text.push('\n');
        }
        let end = format!("end {}\n", hex::encode(digest(&SHA256, text.as_bytes())));
        text.push_str(&end);
        ensure!(text.len() <= MAX_SIZE && self.files.len() <= MAX_FILES, "the site is too large for a backup");
        Ok(text)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let (mut reader, mut line) = (Reader::new(), 0);
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        for text in bytes.trim_ascii_end().split(|byte| *byte == b'\n') {
            line += 1;
            let text = String::from_utf8_lossy(text.trim_ascii_end());
            reader.take(line, &text).map_err(|cause| Fault { line, cause })?;
        }
        match reader {
            Reader { created: Some(created), files, ended: true, .. } => Ok(Self { created, files }),
            _ => Err(Fault { line, cause: "the backup is cut short here".into() }),
        }
    }
}

struct Reader {
    sum: Context,
    created: Option<std::time::SystemTime>,
    files: Files,
    ended: bool,
}

impl Reader {
    fn new() -> Self {
        Self { sum: Context::new(&SHA256), created: None, files: Files::new(), ended: false }
    }

    fn take(&mut self, number: usize, line: &str) -> Result<(), String> {
        match (number, line.split_once(' ').unwrap_or_default()) {
            (1, _) => match line.strip_prefix(MAGIC).and_then(|version| version.parse::<u32>().ok()) {
                Some(VERSION) => {}
                Some(later @ VERSION..) => {
                    return Err(format!("format {later} is a later release's: upgrade this one"));
                }
                _ => return Err("this is not a backup that `plait backup` made".into()),
            },
            (2, (word, time)) => {
                let time = humantime::parse_rfc3339(time).ok().filter(|_| word == "created");
                self.created = Some(time.ok_or("expected `created` and a time")?);
            }
            _ if self.ended => return Err("there is more after the end".into()),
            (_, ("file", entry)) => self.add(entry)?,
            (_, ("end", sum)) if sum != hex::encode(self.sum.clone().finish()) => {
                return Err("the checksum is wrong: a line was changed, added or lost".into());
            }
            (_, ("end", _)) if !self.files.contains_key(Path::new(FILE)) => return Err(format!("{FILE} is missing")),
            (_, ("end", _)) => self.ended = true,
            _ => return Err("expected `file` or `end`".into()),
        }
        self.sum.update(line.as_bytes());
        self.sum.update(b"\n");
        Ok(())
    }

    fn add(&mut self, entry: &str) -> Result<(), String> {
        let mut words = entry.splitn(3, ' ');
        let [path, expected, contents] = [(); 3].map(|()| words.next().unwrap_or_default());
        if !is_allowed(path) {
            return Err("the path is not one inside a site's folder".into());
        }
        let bytes = BASE64_STANDARD.decode(contents).ok().map(Zeroizing::new).filter(|bytes| check(bytes) == expected);
        let bytes = bytes.ok_or_else(|| format!("{path} is damaged or cut short"))?;
        if self.files.len() == MAX_FILES {
            return Err(format!("there are more than {MAX_FILES} files"));
        }
        self.files.insert(PathBuf::from(path), bytes).map_or(Ok(()), |_| Err(format!("{path} comes twice")))
    }
}

fn is_allowed(path: &str) -> bool {
    let is_name = |name: &str| !["", ".", ".."].contains(&name) && name.bytes().all(|byte| byte.is_ascii_graphic());
    match path.split_once('/') {
        None => path == FILE,
        Some((STATE, name)) => STATE_FILES.contains(&name),
        Some((top, rest)) => top == STORE && path.len() <= MAX_PATH && rest.split('/').all(is_name),
    }
}

fn check(contents: &[u8]) -> String {
    hex::encode(&digest(&SHA256, contents).as_ref()[..4])
}
