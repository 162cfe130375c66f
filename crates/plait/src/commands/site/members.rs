//! `plait sites` and `plait revoke`.

use std::io::{Write, stdout};
use std::time::SystemTime;

use anyhow::Context;
use ipnet::IpNet;
use plait_core::api::Features;
use plait_pki::{MemberState, Name};
use serde::Serialize;

use super::invite::Welcome;
use super::shared::{authority_config, authority_credentials, enforce_revocations};
use crate::api::{self, Client};
use crate::config::{Config, no_such};
use crate::failure::usage;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Args)]
pub struct Sites {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: Name,
    authority: bool,
    state: MemberState,
    /// `None` for this site, or when it is not running.
    up: Option<bool>,
    address: Vec<IpNet>,
    routes: Vec<IpNet>,
    preference: u32,
    /// Unix seconds: of its certificate or, until it joins, of its token.
    expires: Option<i64>,
    revoked_channels: Vec<Name>,
    /// As it last listed them.
    features: Features,
}

impl Sites {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let rows = rows(folder)?;
        if self.json {
            return show::json(&serde_json::json!({ "sites": rows }));
        }
        let mut table = show::table(["SITE", "STATE", "LINK", "ADDRESS", "ROUTES", "EXPIRES", "FEATURES"]);
        for row in rows {
            let mut state = match row.state {
                _ if row.authority => "authority",
                MemberState::Invited => "invited",
                MemberState::InvitationExpired => "token expired",
                MemberState::Active => "member",
                MemberState::Lapsed => "expired, may renew",
                MemberState::Expired => "expired",
                MemberState::Revoked => "revoked",
            }
            .to_owned();
            if !row.revoked_channels.is_empty() && row.state != MemberState::Revoked {
                state += &format!(", but not on {}", show::list(&row.revoked_channels));
            }
            let mut routes = show::list(&row.routes);
            if row.preference != 0 {
                routes += &format!(" (preference {})", row.preference);
            }
            let expires = row.expires.filter(|_| row.state != MemberState::Revoked);
            table.add_row([
                row.name.to_string(),
                state,
                row.up.map_or(show::NONE, show::up).into(),
                show::list(row.address.iter().map(IpNet::addr)),
                routes,
                expires.map_or(show::NONE.into(), |when| show::from_now(when - show::unix(SystemTime::now()))),
                show::list(&row.features.0),
            ]);
        }
        Ok(writeln!(stdout(), "{}", table.trim_fmt())?)
    }
}

fn rows(folder: &Folder) -> anyhow::Result<Vec<Row>> {
    let (credentials, config) = authority_config(folder)?;
    let running = Client::new(folder.socket()).status().map(|status| status.peers).unwrap_or_default();
    let mut rows = vec![Row {
        name: config.site.name.clone(),
        authority: true,
        state: MemberState::Active,
        up: None,
        address: config.site.address.clone(),
        routes: config.site.routes.clone(),
        preference: 0,
        expires: Some(show::unix(credentials.certificate().expires())),
        revoked_channels: Vec::new(),
        features: Features::supported(),
    }];
    for member in folder.store().authority().members(SystemTime::now())? {
        let (address, peer) = (Welcome::of(&member).address, config.peer(&member.name));
        let routes = peer.iter().flat_map(|peer| &peer.routes);
        rows.push(Row {
            authority: false,
            state: member.state,
            up: running.iter().find(|peer| member.name == *peer.name).map(|peer| peer.up),
            routes: routes
                .filter(|route| !address.iter().any(|own| IpNet::from(own.addr()) == **route))
                .copied()
                .collect(),
            address,
            preference: peer.map_or(0, |peer| peer.preference),
            expires: member.expires.map(show::unix),
            revoked_channels: member.revoked_channels,
            features: member.features,
            name: member.name,
        });
    }
    Ok(rows)
}

#[derive(clap::Args)]
pub struct Revoke {
    /// The site to shut out
    site: Name,
    /// Shut it out of this channel only
    #[arg(long, value_name = "NAME")]
    channel: Option<Name>,
    /// Let it back into that channel
    #[arg(long, requires = "channel")]
    undo: bool,
}

impl Revoke {
    /// Works with a broken file too: a revocation cannot wait.
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let credentials = authority_credentials(folder)?;
        let (store, now) = (folder.store(), SystemTime::now());
        let config = Config::load(&folder.file()).ok();
        let members = store.authority().members(now)?;
        let declared = config.iter().flat_map(|config| &config.peers).map(|peer| &peer.name);
        let sites = members.iter().map(|member| &member.name).chain(declared).chain([credentials.site()]);
        require("site", &self.site, sites.map(Name::as_str).collect())?;
        if let Some(channel) = &self.channel {
            let issued = credentials.certificates().filter_map(|own| own.identity().channel.as_deref());
            let declared = config.iter().flat_map(Config::channels).map(|channel| channel.name.as_str());
            require("channel", channel, issued.chain(declared).collect())?;
        }
        if let Some(channel) = self.channel.as_ref().filter(|_| self.undo) {
            return undo(folder, &self.site, channel);
        }
        store.authority().revoke(&self.site, self.channel.as_deref(), now)?;
        enforce_revocations(folder)?;
        match self.channel {
            Some(channel) => {
                eprintln!("{} is shut out of channel {channel}. With --undo, this would let it back in.", self.site)
            }
            None => eprintln!("{0} is revoked. `plait invite {0} --replace` would admit it again.", self.site),
        }
        Ok(())
    }
}

fn undo(folder: &Folder, site: &Name, channel: &Name) -> anyhow::Result<()> {
    let was_revoked = folder.store().authority().unrevoke(site, channel, SystemTime::now())?;
    match Client::new(folder.socket()).refresh() {
        Err(api::Error::NotRunning) => {
            eprintln!("warning: the site is not running, so {site} learns of this when it starts")
        }
        other => other.context("the change is stored, but the running site has not confirmed it")?,
    }
    match was_revoked {
        true => eprintln!("{site} may use channel {channel} again."),
        false => eprintln!("{site} is not shut out of channel {channel}."),
    }
    Ok(())
}

fn require(kind: &str, name: &str, known: Vec<&str>) -> anyhow::Result<()> {
    if known.contains(&name) { Ok(()) } else { Err(usage(no_such(kind, name, known.into_iter()))) }
}
