//! `plait tokens`.

use std::io::{Write, stdout};
use std::time::SystemTime;

use plait_pki::{Name, OpenToken, Terms};
use serde::Serialize;

use crate::failure::usage;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Args)]
pub struct Tokens {
    /// End this token. The sites that it has admitted stay
    #[arg(long, value_name = "ID")]
    revoke: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "revoke")]
    json: bool,
}

/// Times are Unix seconds.
#[derive(Serialize)]
struct Row {
    id: String,
    site: Option<Name>,
    reusable: bool,
    issued: i64,
    expires: i64,
    used: u32,
    #[serde(flatten)]
    terms: Terms,
}

impl Tokens {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let (store, now) = (folder.store(), SystemTime::now());
        if let Some(id) = self.revoke.map(|id| id.trim().to_ascii_lowercase()) {
            // It is not quoted, in case it is a token.
            let unknown = || usage("there is no token with that id; `plait tokens` lists them");
            if store.authority().revoke_token(&id, now)?.ok_or_else(unknown)? {
                tracing::debug!(event = "token_revoked", token_id = id, "a token is revoked");
            }
            eprintln!("Token {id} admits no more sites.");
            return Ok(());
        }
        let describe = |OpenToken { id, site, issued, expires, terms, used, .. }| {
            let (issued, expires) = (show::unix(issued), show::unix(expires));
            Row { id, reusable: site.is_none(), site, issued, expires, used, terms }
        };
        let rows: Vec<_> = store.authority().tokens(now)?.into_iter().map(describe).collect();
        if self.json {
            return show::json(&serde_json::json!({ "tokens": rows }));
        }
        let mut table = show::table(["ID", "FOR", "USED", "EXPIRES", "TAGS", "ROUTES WITHIN", "EPHEMERAL"]);
        for Row { id, site, expires, used, terms, .. } in rows {
            table.add_row([
                id,
                site.map_or("a group".into(), |site| site.to_string()),
                terms.uses.map_or(used.to_string(), |uses| format!("{used} of {uses}")),
                show::from_now(expires - show::unix(now)),
                show::list(&terms.tags),
                show::list(&terms.routes_within),
                terms.ephemeral.map_or(show::NONE.into(), show::span),
            ]);
        }
        Ok(writeln!(stdout(), "{}", table.trim_fmt())?)
    }
}
