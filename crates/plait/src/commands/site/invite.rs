//! `plait invite`.

use std::collections::HashSet;
use std::io::{Write, stdout};
use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Context;
use ipnet::IpNet;
use plait_core::units::Span;
use plait_pki::{Invitation, Member, MemberState, Name};
use serde::{Deserialize, Serialize};

use super::outside::spare_uplinks;
use super::shared::{apply, authority_config, authority_credentials, enforce_revocations};
use crate::config::edit::{Draft, FileLock};
use crate::config::{Config, Peer, parse_address, parse_network};
use crate::failure::usage;
use crate::folder::Folder;
use crate::guard::stored::{Guarded, Stored};

/// How far into a network, which for IPv6 has no practical end, to look for a free address.
const MAX_CANDIDATES: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Invite {
    /// The new site's name
    site: Name,
    /// A network behind it; repeat for more
    #[arg(long, value_name = "NET", value_parser = parse_network, value_delimiter = ',')]
    route: Vec<IpNet>,
    /// Its address in the tunnel [default: the next free one]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    address: Vec<IpNet>,
    /// How long the token is good for
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    expires: Span,
    /// Among sites with the same route, the lowest that is up serves it [default: 0]
    #[arg(long, value_name = "N")]
    preference: Option<u32>,
    /// Admit a new gateway under this name: keep its address and routes, and revoke its old keys
    #[arg(long)]
    replace: bool,
}

/// What a joining site writes its file from. It is stored and sent, so fields may only be added.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Welcome {
    pub address: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    pub authority_routes: Vec<IpNet>,
}

impl Welcome {
    pub fn of(member: &Member) -> Self {
        Self::deserialize(&member.welcome).unwrap_or_default()
    }
}

impl Invite {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        authority_credentials(folder)?;
        let lock = FileLock::wait(&folder.file())?;
        let (_, config) = authority_config(folder)?;
        let missing = || usage("[site] needs an `endpoint`, which tells the new site where to dial");
        let endpoint = config.site.endpoint.as_ref().ok_or_else(missing)?;
        let (store, now) = (folder.store(), SystemTime::now());
        store.authority().check_invitation(&self.site, self.replace, now)?;
        let members = store.authority().members(now)?;

        let mut draft = lock.draft()?;
        let before = draft.text();
        match config.peer(&self.site) {
            Some(peer) => self.amend(peer, &mut draft, &config, &members)?,
            None => self.declare(&mut draft, &config, &members)?,
        }
        if draft.text() != before {
            let spared = spare_uplinks(&mut draft, &lock, Guarded::load(folder).guards)?;
            lock.save(&draft.text())?;
            spared.inspect(|note| eprintln!("{note}"));
        }
        let config = lock.check(&draft.text())?;
        let welcome =
            self.as_declared(config.peer(&self.site).context("the file lacks the new peer")?, &config, &members);
        let invitation = Invitation {
            site: self.site.clone(),
            endpoint: endpoint.to_string(),
            valid_for: self.expires.0,
            replace: self.replace,
            welcome: serde_json::to_value(&welcome)?,
        };
        let token = store.authority().invite(&invitation, now)?;
        drop(lock);
        if self.replace {
            enforce_revocations(folder)?;
        }
        if !apply(folder)? {
            eprintln!("warning: this site is not running; start it with `plait up` before {} joins", self.site);
        }
        eprintln!(
            "On {}, within {}, run `plait join` with this token. It works once; keep it secret.",
            self.site, self.expires
        );
        Ok(writeln!(stdout(), "{}", *token.reveal())?)
    }

    fn declare(&self, draft: &mut Draft, config: &Config, members: &[Member]) -> anyhow::Result<()> {
        let taken = Taken::new(&self.site, config, members);
        let address = if self.address.is_empty() {
            config.site.address.iter().map(|own| taken.first_free(*own)).collect::<Result<_, _>>()?
        } else {
            self.address.iter().try_for_each(|address| taken.check(address.addr()))?;
            self.address.clone()
        };
        let preference = self.preference.unwrap_or(0);
        self.route.iter().try_for_each(|route| self.check_overlap(route, preference, config))?;
        draft.add_peer(&self.site, &with_hosts(&address, &self.route), preference);
        Ok(())
    }

    /// A declared peer keeps what it has, and gains what the options add.
    fn amend(&self, peer: &Peer, draft: &mut Draft, config: &Config, members: &[Member]) -> anyhow::Result<()> {
        let is_new = |route: &IpNet| !peer.routes.contains(route);
        let (taken, preference) = (Taken::new(&self.site, config, members), self.preference.unwrap_or(peer.preference));
        with_hosts(&self.address, &[]).into_iter().filter(is_new).try_for_each(|host| taken.check(host.addr()))?;
        self.route
            .iter()
            .filter(|route| is_new(route))
            .try_for_each(|route| self.check_overlap(route, preference, config))?;
        let new: Vec<_> = with_hosts(&self.address, &self.route).into_iter().filter(is_new).collect();
        if new.is_empty() && preference == peer.preference {
            return Ok(());
        }
        draft.amend_peer(&self.site, &new, Some(preference).filter(|preference| *preference != peer.preference))
    }

    /// A default route takes only what no other claims, so it is in nobody's way.
    fn check_overlap(&self, route: &IpNet, own_preference: u32, config: &Config) -> anyhow::Result<()> {
        let own = (&config.site.name, &config.site.routes, None);
        let peers = config
            .peers
            .iter()
            .filter(|peer| peer.name != self.site)
            .map(|peer| (&peer.name, &peer.routes, Some(peer.preference)));
        for (name, routes, preference) in [own].into_iter().chain(peers) {
            for other in routes {
                let standby = preference.is_some_and(|theirs| theirs != own_preference);
                if other == route && preference.is_some() && !standby {
                    return Err(usage(format!("{name} already has {route}: for a standby, give another --preference")));
                }
                let holds =
                    |outer: &IpNet, inner: &IpNet| outer.contains(inner) && (outer.prefix_len() > 0 || outer == inner);
                let overlaps = holds(route, other) || holds(other, route);
                if overlaps && !(other == route && standby) {
                    return Err(usage(format!("{route} overlaps {other}, which is behind {name}")));
                }
            }
        }
        Ok(())
    }

    /// Of a declared peer's routes, the single hosts in the tunnel's network, or given earlier, are its addresses.
    fn as_declared(&self, peer: &Peer, config: &Config, members: &[Member]) -> Welcome {
        let earlier = members.iter().find(|member| member.name == self.site).map(Welcome::of).unwrap_or_default();
        let (mut address, mut routes) = (Vec::new(), Vec::new());
        for route in &peer.routes {
            let mut given = earlier.address.iter().chain(&self.address).copied();
            match in_own_network(*route, config).or_else(|| given.find(|given| IpNet::from(given.addr()) == *route)) {
                Some(own) => address.push(own),
                None => routes.push(*route),
            }
        }
        if address.is_empty() && config.site.interface.is_some() {
            eprintln!("warning: {}'s routes in the file include no tunnel address, so it gets none", self.site);
        }
        welcome(address, routes, config)
    }
}

fn welcome(address: Vec<IpNet>, routes: Vec<IpNet>, config: &Config) -> Welcome {
    Welcome { address, routes, authority_routes: with_hosts(&config.site.address, &config.site.routes) }
}

/// The routes that lead to a site with these addresses and networks.
fn with_hosts(addresses: &[IpNet], routes: &[IpNet]) -> Vec<IpNet> {
    let hosts = addresses.iter().map(|address| IpNet::from(address.addr()));
    let (mut all, mut seen): (Vec<_>, _) = (hosts.chain(routes.iter().copied()).collect(), HashSet::new());
    all.retain(|route| seen.insert(*route));
    all
}

/// A single host inside the tunnel's network, with that network's length.
fn in_own_network(host: IpNet, config: &Config) -> Option<IpNet> {
    let own =
        config.site.address.iter().find(|own| own.contains(&host) && host.prefix_len() == host.max_prefix_len())?;
    IpNet::new(host.addr(), own.prefix_len()).ok()
}

/// The addresses that other sites have.
struct Taken<'a>(Vec<(IpNet, &'a Name)>);

impl<'a> Taken<'a> {
    /// A member that has been cut from the file, but not revoked, keeps its address.
    fn new(newcomer: &Name, config: &'a Config, members: &'a [Member]) -> Self {
        let mut taken: Vec<_> =
            with_hosts(&config.site.address, &[]).into_iter().map(|a| (a, &config.site.name)).collect();
        for peer in &config.peers {
            taken.extend(peer.routes.iter().filter(|route| route.prefix_len() > 0).map(|route| (*route, &peer.name)));
        }
        for member in members.iter().filter(|member| member.state != MemberState::Revoked && member.name != *newcomer) {
            taken.extend(with_hosts(&Welcome::of(member).address, &[]).into_iter().map(|host| (host, &member.name)));
        }
        Self(taken)
    }

    fn owner(&self, address: IpAddr) -> Option<&Name> {
        self.0.iter().find(|(network, _)| network.contains(&address)).map(|(_, name)| *name)
    }

    fn check(&self, address: IpAddr) -> anyhow::Result<()> {
        self.owner(address).map_or(Ok(()), |name| Err(usage(format!("{address} already belongs to {name}"))))
    }

    fn first_free(&self, own: IpNet) -> anyhow::Result<IpNet> {
        // The first address of an IPv6 network is its routers' anycast address (RFC 4291, section 2.6.1).
        let mut hosts = own.hosts().skip(usize::from(own.addr().is_ipv6())).take(MAX_CANDIDATES);
        let free = hosts.find(|host| self.owner(*host).is_none());
        let free =
            free.ok_or_else(|| usage(format!("{} has no free address: give one with --address", own.trunc())))?;
        Ok(IpNet::new(free, own.prefix_len())?)
    }
}
