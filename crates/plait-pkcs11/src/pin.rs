//! The PIN's file, and the memory of PINs that a token has refused.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use aws_lc_rs::digest::{SHA256, digest};
use zeroize::Zeroizing;

use crate::error::{Error, unavailable};

const MAX_SIZE: usize = 1024;
pub(crate) const MAX_REFUSED: usize = 64;

/// Of the whole process, so that neither a reload nor a second key in the same token tries one again. Latest first.
static REFUSED: Mutex<VecDeque<RefusedPin>> = Mutex::new(VecDeque::new());

/// Names one version of a PIN's file, as shown to one token. The PIN has no part in it, so it may be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefusedPin(pub [u8; 32]);

impl RefusedPin {
    /// Keeps this process from trying it. A [`crate::Key`] does so by itself; this is for what another process found.
    pub fn remember(self) {
        let mut refused = REFUSED.lock().unwrap_or_else(PoisonError::into_inner);
        refused.retain(|other| *other != self);
        refused.push_front(self);
        refused.truncate(MAX_REFUSED);
    }

    pub(crate) fn all() -> Vec<Self> {
        REFUSED.lock().unwrap_or_else(PoisonError::into_inner).iter().copied().collect()
    }
}

/// The PIN, and what to remember if `token` refuses it.
pub(crate) fn read(path: &Path, token: &str) -> Result<(Zeroizing<String>, RefusedPin), Error> {
    let fault = |why: &dyn std::fmt::Display| unavailable(format!("the PIN's file {}: {why}", path.display()));
    let file = File::open(path).map_err(|error| fault(&error))?;
    let about = file.metadata().map_err(|error| fault(&error))?;
    let mut contents = Zeroizing::new(Vec::with_capacity(2 * MAX_SIZE));
    file.take(MAX_SIZE as u64 + 1).read_to_end(&mut contents).map_err(|error| fault(&error))?;
    let version = format!("{token} {} {} {}", about.ino(), about.mtime(), about.mtime_nsec());
    let name = digest(&SHA256, version.as_bytes()).as_ref().try_into().expect("SHA-256 gives 32 bytes");
    Ok((parse(&contents).map_err(|why| fault(&why))?, RefusedPin(name)))
}

/// The file's one line, without the blanks around it. What cannot be a PIN is refused here, where it costs no try.
pub fn parse(contents: &[u8]) -> Result<Zeroizing<String>, &'static str> {
    if contents.len() > MAX_SIZE {
        return Err("it is larger than 1 KiB, and should hold the PIN alone");
    }
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(contents);
    let text = Zeroizing::new(text.into_owned());
    match text.trim() {
        "" => Err("it is empty"),
        pin if pin.contains(['\n', '\r']) => Err("it has several lines, and should hold the PIN alone"),
        pin if is_damaged || pin.contains(char::is_control) => Err("it is not UTF-8 text"),
        pin => Ok(pin.to_owned().into()),
    }
}
