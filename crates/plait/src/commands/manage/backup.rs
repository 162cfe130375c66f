//! `plait backup` and `plait restore`.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, IsTerminal, Read, Write, stdin, stdout},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{self, Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use crate::{
    backup::{self, Backup, MAGIC, MAX_SIZE, Restored},
    failure::usage,
    folder::Folder,
};

#[derive(clap::Args)]
pub struct Save {
    /// The file to write, or - for standard output. It holds the CA's key, unless that is in a token, and is not encrypted
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(clap::Args)]
pub struct Restore {
    /// What `plait backup` wrote, or - for standard input
    file: PathBuf,
    /// Replace a site that is another one, is damaged, or has changed since the backup
    #[arg(long)]
    force: bool,
}

impl Save {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (text, name) = (Backup::of(folder, SystemTime::now())?.encode()?, self.output.display());
        if self.output == Path::new("-") {
            to_standard_output(&text)?;
        } else {
            let target = target(&self.output, folder)?;
            to_file(&target, &text).with_context(|| format!("cannot write {name}"))?;
            eprintln!("The authority is saved in {name}. Whoever reads that can pose as the authority, so guard it.");
        }
        name_keys_outside(folder);
        tracing::debug!(event = "backed_up", file = %name, "a backup was made");
        Ok(())
    }
}

fn name_keys_outside(folder: &Folder) {
    let Ok(status) = folder.store().authority().ca_status(SystemTime::now()) else { return };
    for uri in status.key.into_iter().chain(status.rotation.and_then(|old| old.key)) {
        eprintln!("The backup holds neither the CA's key nor its PIN. A restored site needs this token too: {uri}");
    }
}

fn to_standard_output(text: &str) -> Result<()> {
    if stdout().is_terminal() {
        return Err(usage("a backup holds the CA's key, so it is not shown on a terminal: redirect it"));
    }
    let mut out = File::from(stdout().as_fd().try_clone_to_owned()?);
    if out.metadata()?.is_file() {
        // The shell made it, with its own umask.
        out.set_permissions(Permissions::from_mode(0o600)).context("cannot make the output private")?;
    }
    Ok(out.write_all(text.as_bytes())?)
}

/// Where a link leads, if what is there may be replaced.
fn target(output: &Path, folder: &Folder) -> Result<PathBuf> {
    let target = fs::canonicalize(output).or_else(|_| path::absolute(output))?;
    if target.starts_with(folder.store().folder()) {
        return Err(usage("a backup does not belong among the keys that it saves: name another folder"));
    }
    let is_backup = || {
        let mut start = Vec::new();
        File::open(&target).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start)).is_ok()
            && (start.is_empty() || start == MAGIC.as_bytes())
    };
    match fs::metadata(&target) {
        Ok(file) if !(file.is_file() && is_backup()) => {
            Err(usage(format!("{} exists and is not a backup: name another file", output.display())))
        }
        _ => Ok(target),
    }
}

fn to_file(target: &Path, text: &str) -> io::Result<()> {
    let parent = target.parent().ok_or(ErrorKind::InvalidInput)?;
    let mut draft = NamedTempFile::with_prefix_in(".plait-backup-", parent)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(target)?;
    File::open(parent)?.sync_all()
}

impl Restore {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let name = self.file.display();
        let bytes = self.read().map_err(|error| usage(format!("cannot read {name}: {error}")))?;
        let backup = Backup::decode(&bytes).map_err(|fault| usage(format!("{name}:{fault}")))?;
        let created = humantime::format_rfc3339_seconds(backup.created);
        let Restored::Now(replaced) = backup::restore(folder, &backup, self.force, SystemTime::now())? else {
            eprintln!("The site has already been restored from this backup.");
            return Ok(());
        };
        tracing::debug!(event = "restored", file = %name, %created, "the site was restored from a backup");
        eprintln!("The authority is restored as it was at {created}. Tokens that were open then admit nobody.");
        replaced.inspect(|place| eprintln!("What was here before is kept in {}.", place.display()));
        name_keys_outside(folder);
        eprintln!("Next: make sure that the old authority is stopped, and start this one.");
        Ok(())
    }

    fn read(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        let is_piped = self.file == Path::new("-");
        let file = if is_piped { stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(&self.file)? };
        let limit = MAX_SIZE as u64 + 1;
        let mut bytes = Zeroizing::new(Vec::with_capacity(file.metadata()?.len().min(limit) as usize + 1));
        if file.take(limit).read_to_end(&mut bytes)? > MAX_SIZE {
            return Err(io::Error::other(format!("it is larger than {} MiB", MAX_SIZE >> 20)));
        }
        Ok(bytes)
    }
}
