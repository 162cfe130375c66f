//! Gives a test or a benchmark a card of its own.

#![allow(unsafe_code)]

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::Behaviour;

const BUILT: &str = "libplait_simcard.so";

type Configure = unsafe extern "C" fn(*const u8, usize) -> bool;

/// Copies the provider from where Cargo built it, beside the running program. Returns the copy's path.
pub fn copy_to(folder: &Path) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let built: PathBuf = [PathBuf::from("deps").join(BUILT), BUILT.into()]
        .into_iter()
        .map(|name| program.with_file_name(name))
        .find(|path| path.exists())
        .with_context(|| format!("no {BUILT} beside {}; build plait-simcard", program.display()))?;
    let module = folder.join("simcard.so");
    fs::copy(&built, &module).with_context(|| format!("cannot copy {}", built.display()))?;
    // The proxy loads it after it has become another user.
    fs::set_permissions(&module, Permissions::from_mode(0o755))?;
    Ok(module)
}

/// A private copy of the provider, and so a card that shares nothing with any other.
pub struct Card {
    provider: String,
    configure: Configure,
    _folder: TempDir,
}

impl Card {
    pub fn install(behaviour: Behaviour) -> Result<Self> {
        let folder = TempDir::new()?;
        let module = copy_to(folder.path())?;

        // SAFETY: the library is this crate, in which the function has this type.
        let configure = unsafe {
            // Its device thread never ends, so it is never unloaded.
            let library = Box::leak(Box::new(libloading::Library::new(&module)?));
            *library.get::<Configure>(b"simcard_configure")?
        };
        let provider = module.to_str().context("the temporary folder's name is not UTF-8")?.to_owned();
        let card = Self { provider, configure, _folder: folder };
        card.set(behaviour)?;
        Ok(card)
    }

    /// What the engine takes as its provider. Another process that loads it reads [`crate::VARIABLE`].
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// Changes the card's behaviour in this process, at once.
    pub fn set(&self, behaviour: Behaviour) -> Result<()> {
        let json = serde_json::to_vec(&behaviour)?;
        // SAFETY: the pointer and the length are those of one slice.
        let taken = unsafe { (self.configure)(json.as_ptr(), json.len()) };
        ensure!(taken, "{BUILT} is from another version of plait-simcard");
        Ok(())
    }
}
