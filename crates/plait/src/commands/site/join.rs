//! `plait join`.

use std::io::{Read, stdin};
use std::time::SystemTime;

use anyhow::Context;
use plait_control::routing::{Guards, Networks};
use plait_control::settings::Proxy;
use plait_pki::{Clock, Grant, Name, Store, Token, join_client};
use plait_sys::netlink::MARK;
use rustix::thread::{CapabilitySet, capabilities};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::invite::Welcome;
use super::outside::spare_uplinks;
use super::shared::{ExistingFile, apply};
use super::template;
use crate::config::edit::{Draft, FileLock};
use crate::config::{Endpoint, Source};
use crate::failure::usage;
use crate::folder::Folder;
use crate::guard::stored::{Guarded, Stored};

const MAX_INPUT: u64 = 16 << 10;

#[derive(clap::Args)]
pub struct Join {
    /// What `plait invite` printed, or - to read it from standard input, out of other users' sight
    token: String,
    /// Make no tunnel interface: forwards and copies only, and no root
    #[arg(long)]
    no_interface: bool,
    /// Reach the authority here, and not where the token says
    #[arg(long, value_name = "HOST:PORT")]
    endpoint: Option<Endpoint>,
    /// Reach the authority through an HTTP proxy
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
}

impl Join {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let token = self.token()?;
        // Not left to clap, whose error would quote the password.
        let proxy = self.proxy.as_deref().map(str::parse::<Proxy>).transpose().map_err(usage)?;
        let endpoint = self.endpoint.clone().map_or_else(|| token.endpoint.parse(), Ok).map_err(usage)?;
        folder.make()?;
        let lock = FileLock::wait(&folder.file())?;
        let (store, present) = (folder.store(), ExistingFile::read(folder)?);
        let (site, authority) = (&token.site, &token.authority);
        let earlier = store.load().ok();
        if let ExistingFile::Site(config) = &present {
            if earlier.as_ref().is_some_and(|credentials| credentials.joined_with(&token)) {
                eprintln!("{site} has already joined with this token.");
                return Ok(());
            }
            if config.site.name != *site || config.table.is_some() || config.peer(authority).is_none() {
                let (file, name) = (folder.file(), &config.site.name);
                let wanted = format!("the token is for {site}, a peer of {authority}");
                return Err(usage(format!(
                    "{} sets up {name}, but {wanted}: use --dir for another site",
                    file.display()
                )));
            }
        }

        if earlier.is_none() {
            Guarded::create(folder)?;
        }
        let guarded = Guarded::load(folder).guards.guarded();
        let grant = enrol(&store, &token, &endpoint, proxy.as_ref(), &guarded)?;
        let welcome = Welcome::deserialize(&grant.welcome).context("the authority's answer is malformed")?;
        store.finish_join(&token, &grant, SystemTime::now())?;
        if let ExistingFile::Other(kept) = present {
            let Welcome { address, routes, authority_routes } = &welcome;
            let own = template::SiteSection { name: site, address, routes, no_interface: self.no_interface };
            let text = kept + &own.as_member(authority, authority_routes, &endpoint, self.proxy.as_deref());
            let mut draft = Draft::new(&Source::new(&folder.file(), text))?;
            let spared = spare_uplinks(&mut draft, &lock, Guards::new_site())?;
            lock.save(&draft.text())?;
            spared.inspect(|note| eprintln!("{note}"));
        }
        drop(lock);
        eprintln!("{site} has joined {authority}. Its file is {}.", folder.file().display());
        if earlier.is_none() || !apply(folder)? {
            eprintln!("Next: run `plait up`.");
        }
        Ok(())
    }

    fn token(&self) -> anyhow::Result<Token> {
        let mut text = Zeroizing::new(self.token.clone());
        if self.token == "-" {
            text.clear();
            let read = stdin().take(MAX_INPUT).read_to_string(&mut text);
            read.map_err(|error| usage(format!("cannot read a token from standard input: {error}")))?;
        }
        text.parse().map_err(usage)
    }
}

/// The first answer names the channels, and the second has their certificates.
fn enrol(
    store: &Store,
    token: &Token,
    endpoint: &Endpoint,
    proxy: Option<&Proxy>,
    guarded: &Networks,
) -> anyhow::Result<Grant> {
    let may_mark = capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN);
    let mark = (may_mark && !guarded.0.is_empty()).then_some(MARK);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ask = |channels: &[Name]| -> anyhow::Result<Grant> {
        let (request, tls) = (store.join_request(token, channels)?, join_client(token, Clock::System)?);
        let grant = runtime.block_on(plait_control::join(endpoint, proxy.cloned(), tls, request, guarded, mark));
        grant.with_context(|| format!("cannot join {} at {endpoint}", token.authority))
    };
    ask(&ask(&[])?.offered)
}
