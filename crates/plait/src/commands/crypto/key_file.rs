//! `keygen`, and reading what it writes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plait_crypto::Cipher;
use plait_crypto::sealed::{FileKey, KeyError};
use zeroize::Zeroizing;

use super::output::{Output, PRIVATE, is_standard, open_input};
use crate::failure::usage;

/// Far more than a key's line, and little to read of a file that was named by mistake.
const MAX_LEN: usize = 4096;

#[derive(clap::Args)]
pub struct Keygen {
    /// The file to make, which must not exist; - is standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// aes-128-gcm, aes-192-gcm or aes-256-gcm
    #[arg(long, value_name = "NAME", default_value_t = Cipher::Aes256Gcm)]
    cipher: Cipher,
}

impl Keygen {
    pub fn run(self) -> Result<()> {
        let key = FileKey::generate(self.cipher).map_err(|error| match error {
            KeyError::NoRandomness => error.into(),
            _ => usage(error),
        })?;
        if is_standard(&self.output) {
            protect(&self.output, "standard output")?;
        }
        let write = || {
            let output = Output::create_new(&self.output, PRIVATE)?;
            output.file().write_all(key.to_line().as_bytes())?;
            output.finish()
        };
        let name = self.output.display();
        match write() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(usage(format!("{name} exists already, and is left as it is")))
            }
            written => written.with_context(|| format!("cannot write {name}")),
        }
    }
}

pub fn read(path: &Path) -> Result<FileKey> {
    let name = path.display();
    let unreadable = |error| usage(format!("cannot read the key {name}: {error}"));
    let file = open_input(path).map_err(unreadable)?;
    let key = FileKey::from_file(&contents(&file).map_err(unreadable)?)
        .map_err(|error| usage(format!("{name} is not a key from `plait keygen`: {error}")))?;
    if !is_standard(path) && file.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o044 != 0) {
        tracing::warn!("other users can read the key {name}; `chmod 600` it");
    }
    Ok(key)
}

/// Fails if there is a key at `path`, however it was saved or damaged, since an output must not replace one.
pub fn protect(path: &Path, name: &str) -> Result<()> {
    let path = if is_standard(path) { Path::new("/dev/stdout") } else { path };
    if !path.metadata().is_ok_and(|file| file.is_file() && (1..=MAX_LEN as u64).contains(&file.len())) {
        return Ok(());
    }
    match File::open(path).and_then(|file| contents(&file)) {
        Ok(contents) if FileKey::is_in(&contents) => Err(usage(format!("{name} is a key, and is left as it is"))),
        Ok(_) => Ok(()),
        Err(error) => Err(usage(format!("{name} may be a key, and is left as it is: {error}"))),
    }
}

fn contents(file: &File) -> io::Result<Zeroizing<Vec<u8>>> {
    // With room to spare, the buffer is never moved, and so leaves no copy behind.
    let mut contents = Zeroizing::new(Vec::with_capacity(2 * MAX_LEN));
    file.take(MAX_LEN as u64).read_to_end(&mut contents)?;
    Ok(contents)
}
