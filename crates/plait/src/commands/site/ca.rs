//! `plait ca`.

use std::io::{Write, stdout};
use std::time::SystemTime;

use plait_pki::{CaStatus, Rotation};

use super::network::{refresh, report};
use crate::failure::usage;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Subcommand)]
pub enum Ca {
    /// Start a new CA. Members move to it by themselves
    Rotate,
    /// Drop the old CA, once no member depends on it
    Retire,
    /// Show the CAs, and what depends on the old one
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Ca {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let (store, now) = (folder.store(), SystemTime::now());
        match self {
            Self::Rotate if store.authority().rotate(now)? => {
                tracing::debug!(event = "ca_rotated", "a new CA is started");
                report(refresh(folder)?);
                eprintln!("Next: take a new backup, and when every member has moved, run `plait ca retire`.");
            }
            Self::Rotate => {
                refresh(folder)?;
                eprintln!("A new CA has been started already; `plait ca retire` drops the old one.");
            }
            Self::Retire => match store.authority().retire(now)? {
                Some(rotation) if rotation.is_complete() => {
                    tracing::debug!(event = "ca_retired", "the old CA is retired");
                    report(refresh(folder)?);
                    eprintln!(
                        "The old CA's key is deleted. Take a new backup: those from before `ca rotate` no longer serve."
                    );
                }
                Some(rotation) => return Err(usage(format!("the old CA is still needed. {}", waiting(&rotation)))),
                None => {
                    refresh(folder)?;
                    eprintln!("There is only one CA.");
                }
            },
            Self::Status { json } => status(&store.authority().ca_status(now)?, json)?,
        }
        Ok(())
    }
}

fn waiting(rotation: &Rotation) -> String {
    let Rotation { sites, tokens, .. } = rotation;
    let sites = (!sites.is_empty()).then(|| {
        format!("These sites have yet to link under the new one, unless you remove them: {}.", show::list(sites))
    });
    let tokens = (!tokens.is_empty()).then(|| {
        format!("These tokens name it, until they expire or `plait tokens --revoke` ends them: {}.", show::list(tokens))
    });
    Vec::from_iter(sites.into_iter().chain(tokens)).join(" ")
}

fn status(status: &CaStatus, json: bool) -> anyhow::Result<()> {
    let CaStatus { fingerprint, expires, rotation } = status;
    if json {
        let old = rotation.as_ref().map(|Rotation { fingerprint, expires, sites, tokens }| {
            serde_json::json!({"fingerprint": fingerprint, "expires": show::unix(*expires), "sites": sites, "tokens": tokens})
        });
        return show::json(
            &serde_json::json!({"fingerprint": fingerprint, "expires": show::unix(*expires), "old": old}),
        );
    }
    let (mut out, from_now) = (stdout(), |when| show::from_now(show::unix(when) - show::unix(SystemTime::now())));
    writeln!(out, "CA      {fingerprint}, expiry {}", from_now(*expires))?;
    if let Some(old) = rotation {
        let next =
            if old.is_complete() { "Nothing depends on it: run `plait ca retire`.".into() } else { waiting(old) };
        writeln!(out, "old CA  {}, expiry {}\n{next}", old.fingerprint, from_now(old.expires))?;
    }
    Ok(())
}
