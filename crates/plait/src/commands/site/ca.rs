//! `plait ca`.

use std::io::{Write, stdout};
use std::time::SystemTime;

use plait_pkcs11::Uri;
use plait_pki::{CaStatus, Rotation, Successor};

use super::company::Company;
use super::network::{refresh, report};
use super::shared::authority_credentials;
use crate::api::{Client, WarningKind};
use crate::failure::usage;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Subcommand)]
pub enum Ca {
    /// Start a new CA. Members move to it by themselves
    Rotate {
        /// Leave the company's CA for one that Plait makes
        #[arg(long, conflicts_with_all = ["ca_cert", "ca_key"])]
        self_made: bool,
        #[command(flatten)]
        company: Company,
    },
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
            Self::Rotate { self_made, company } => rotate(&company, self_made, folder)?,
            Self::Retire => match store.authority().retire(now)? {
                Some(rotation) if rotation.is_complete() => {
                    tracing::debug!(event = "ca_retired", "the old CA is retired");
                    report(refresh(folder)?);
                    eprintln!(
                        "Nothing here holds the old CA's key any more. Take a new backup: those from before `ca rotate` no longer serve."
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

fn rotate(company: &Company, self_made: bool, folder: &Folder) -> anyhow::Result<()> {
    let (store, has_company_ca) = (folder.store(), authority_credentials(folder)?.has_company_ca());
    let (ca, now) = (company.open(&company.chain()?, &store)?, SystemTime::now());
    let successor = match ca {
        Some(ca) => store.authority().rotate_to(&ca, now)?,
        None if has_company_ca && !self_made => {
            return Err(usage("the CA is the company's: give the next with --ca-cert and --ca-key, or --self-made"));
        }
        None if store.authority().rotate(now)? => Successor::Started,
        None if has_company_ca => {
            return Err(usage("another change of CA is under way: finish it with `plait ca retire`"));
        }
        None => Successor::Unchanged,
    };
    match successor {
        Successor::Started => {
            tracing::debug!(event = "ca_rotated", "a new CA is started");
            report(refresh(folder)?);
            eprintln!("Next: take a new backup, and when every member has moved, run `plait ca retire`.");
        }
        Successor::KeyMoved => {
            tracing::debug!(event = "ca_key_moved", "the CA's key is taken from another place");
            refresh(folder)?;
            eprintln!("The CA stays, and its key is now the one given. Take a new backup.");
        }
        Successor::Unchanged => {
            refresh(folder)?;
            match store.authority().ca_status(now)?.rotation {
                Some(_) => eprintln!("A new CA has been started already; `plait ca retire` drops the old one."),
                None => eprintln!("That is the network's CA already."),
            }
        }
    }
    // The site may run as a user who cannot reach the token.
    let warnings = Client::new(folder.socket()).status().map(|status| status.warnings).unwrap_or_default();
    for warning in warnings.iter().filter(|warning| warning.kind == WarningKind::CaKey) {
        eprintln!("warning: in the running site, {}", warning.message);
    }
    Ok(())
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
    let CaStatus { fingerprint, expires, company, key, rotation } = status;
    if json {
        let old = rotation.as_ref().map(|Rotation { fingerprint, expires, key, sites, tokens }| {
            let (expires, key) = (show::unix(*expires), key.as_ref().map(Uri::as_str));
            serde_json::json!({"fingerprint": fingerprint, "expires": expires, "key": key, "sites": sites, "tokens": tokens})
        });
        let (expires, key) = (show::unix(*expires), key.as_ref().map(Uri::as_str));
        return show::json(
            &serde_json::json!({"fingerprint": fingerprint, "expires": expires, "company": company, "key": key, "old": old}),
        );
    }
    let (mut out, from_now) = (stdout(), |when| show::from_now(show::unix(when) - show::unix(SystemTime::now())));
    writeln!(out, "CA      {fingerprint}, expiry {}", from_now(*expires))?;
    company.iter().try_for_each(|subject| writeln!(out, "subject {subject}"))?;
    key.iter().try_for_each(|uri| writeln!(out, "key     {uri}"))?;
    if let Some(old) = rotation {
        let next =
            if old.is_complete() { "Nothing depends on it: run `plait ca retire`.".into() } else { waiting(old) };
        writeln!(out, "old CA  {}, expiry {}\n{next}", old.fingerprint, from_now(old.expires))?;
    }
    Ok(())
}
