//! What must hold between the values of a file.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::SocketAddr;

use ipnet::IpNet;
use plait_core::api::{Bind, MAX_PATHS, Transport};
use plait_core::policy::table::Table;
use plait_pki::{Credentials, Name, Owners};

use super::access;
use super::route::{ListedRoute, overlap};
use super::schema::{Config, File, Peer, PeerPath, SiteSection};

const MAX_PEERS: usize = 4096;
pub const MAX_ROUTES: usize = 1024;
const MAX_ADDRESSES: usize = 16;
const MAX_ENDPOINTS: usize = 8;
pub const MAX_TAGS: usize = 64;
/// Of services, of forwards, of shares and of proxies.
const MAX_TABLES: usize = 1024;

pub(super) struct Fault {
    /// The keys and indexes that lead to the value, such as `peer.0.routes.2`.
    pub at: String,
    pub message: String,
}

pub(super) type Checked<T = ()> = Result<T, Fault>;

pub(super) fn fault<T>(at: impl Into<String>, message: impl Into<String>) -> Checked<T> {
    Err(Fault { at: at.into(), message: message.into() })
}

pub(super) fn file(file: &File) -> Checked<Option<Table>> {
    let counts = [file.service.len(), file.forward.len(), file.share.len(), file.proxy.len()];
    for (key, count) in ["service", "forward", "share", "proxy"].into_iter().zip(counts) {
        at_most(MAX_TABLES, key, count)?;
    }
    listeners(file)?;
    for (index, table) in file.proxy.iter().enumerate() {
        table.check().or_else(|problem| fault(format!("proxy.{index}.acme"), problem))?;
    }
    if let Err(error) = file.engine.settings().check() {
        return fault("engine.backend", error.to_string());
    }
    let Some(own) = &file.site else {
        let counts = [
            file.peer.len(),
            file.channel.len(),
            file.service.len(),
            file.forward.len(),
            file.share.len(),
            file.access.len(),
        ];
        let mut present = ["peer", "channel", "service", "forward", "share", "access"].into_iter().zip(counts);
        return match present.find(|(_, count)| *count > 0) {
            Some((key, _)) => fault(format!("{key}.0"), format!("[[{key}]] needs a [site] table, and there is none")),
            None if file.proxy.is_empty() => fault("site", "there is neither a [site] table nor a [[proxy]]"),
            None => Ok(None),
        };
    };
    site(own)?;
    let table = table(file)?;
    at_most(MAX_PEERS, "peer", file.peer.len())?;
    unique("peer", "name", file.peer.iter().map(|peer| &peer.name))?;
    for (index, other) in file.peer.iter().enumerate() {
        peer(&format!("peer.{index}"), other, own, table.as_ref())?;
    }
    routes(&file.peer, table.is_some())?;
    streams(file, table.as_ref())?;
    access::rules(&file.access)?;
    Ok(table)
}

pub(super) fn against_keys(config: &Config, credentials: &Credentials) -> Checked {
    let (name, authority) = (credentials.site(), credentials.authority());
    if config.site.name != *name {
        return fault(
            "site.name",
            format!("this site's certificates are for {name}; a new name needs a new invitation"),
        );
    }
    match (credentials.is_authority(), &config.table) {
        (true, None) => fault("channel", "the authority's file needs at least one [[channel]]"),
        (false, Some(_)) => {
            fault("channel.0", format!("channels are set on the authority, {authority}, for all sites"))
        }
        (false, None) if config.peer(authority).is_none() => {
            fault("peer", format!("there is no [[peer]] named {authority}: every site needs its authority, to renew"))
        }
        (false, None) => only_for_authority(config, authority),
        (true, Some(_)) => Ok(()),
    }
}

/// The network changes under a file, so these refuse a change to it, and never a start.
pub(super) fn against_network(config: &Config, credentials: &Credentials) -> Checked {
    access::sites(config, credentials).and(self_enrolled(config, credentials))
}

/// What would have no effect in a member's file.
fn only_for_authority(config: &Config, authority: &str) -> Checked {
    if config.site.mesh == Some(true) {
        return fault("site.mesh", format!("`mesh` is turned on by the authority, {authority}, for all sites"));
    }
    for (index, peer) in config.peers.iter().enumerate() {
        if !peer.endpoint.is_empty() {
            return fault(format!("peer.{index}.endpoint"), "to dial this peer, put `endpoint` in a [[peer.path]]");
        }
        if let Some(place) = peer.listed.iter().position(|route| route.mapping.is_some()) {
            let message = format!("only {} and the authority know its real addresses: write the first half", peer.name);
            return fault(format!("peer.{index}.routes.{place}"), message);
        }
    }
    let tagged = config.peers.iter().position(|peer| !peer.tags.is_empty()).map(|index| format!("peer.{index}.tags"));
    match tagged.or((!config.site.tags.is_empty()).then(|| "site.tags".into())) {
        Some(at) => fault(at, format!("tags are set on the authority, {authority}, for all sites")),
        None if config.access.is_empty() => Ok(()),
        None => fault("access.0", format!("access rules are set on the authority, {authority}, for all sites")),
    }
}

/// The file may take nothing from a site that joined with a reusable token, unless it lists that site.
fn self_enrolled(config: &Config, credentials: &Credentials) -> Checked {
    let listed: HashSet<_> = config.peers.iter().map(|peer| &peer.name).collect();
    let (mut addresses, mut networks) = (Owners::default(), Owners::default());
    for (name, site) in credentials.self_enrolled().filter(|(name, _)| !listed.contains(name)) {
        addresses.add(name, site.address.iter().map(|address| address.addr().into()));
        networks.add(name, site.routes.iter().copied());
    }
    let lists = config.peers.iter().map(|peer| &peer.routes).enumerate().map(|(owner, routes)| (Some(owner), routes));
    for (owner, routes) in lists.chain([(None, &config.site.routes)]) {
        for (index, route) in routes.iter().enumerate() {
            let address = addresses.overlapping(*route).filter(|(host, _)| host == route || owner.is_some());
            if let Some((other, name)) = address.or(networks.overlapping(*route)) {
                let at = owner.map_or("site".into(), |owner| format!("peer.{owner}"));
                let message = format!("{route} overlaps {other} of {name}, which joined with a reusable token");
                return fault(format!("{at}.routes.{index}"), message);
            }
        }
    }
    Ok(())
}

fn site(site: &SiteSection) -> Checked {
    at_most(MAX_ADDRESSES, "site.address", site.address.len())?;
    at_most(MAX_ENDPOINTS, "site.endpoint", site.endpoint.len())?;
    at_most(MAX_TAGS, "site.tags", site.tags.len())?;
    if let Some((index, endpoint)) = first_repeat(site.endpoint.iter().map(|endpoint| &**endpoint)) {
        return fault(format!("site.endpoint.{index}"), format!("{endpoint} is listed twice"));
    }
    at_most(MAX_ROUTES, "site.routes", site.routes.len())?;
    at_most(MAX_ROUTES, "site.outside", site.outside.as_ref().map_or(0, Vec::len))?;
    if let Some((index, address)) = first_repeat(site.address.iter().map(IpNet::addr)) {
        return fault(format!("site.address.{index}"), format!("{address} is listed twice"));
    }
    if site.on_change.first().is_some_and(|program| program.trim().is_empty()) {
        return fault("site.on_change", "the first item must name a program");
    }
    if site.transit && site.interface.is_none() {
        return fault("site.transit", "transit needs an interface, and this site has `interface = false`");
    }
    if site.mesh == Some(true) && !site.transit {
        return fault(
            "site.mesh",
            "`mesh` is for the authority, and needs `transit = true`: members meet through a hub",
        );
    }
    mappings("site", &site.listed)
}

/// An address must have one meaning on each side of the tunnel.
fn mappings(at: &str, routes: &[ListedRoute]) -> Checked {
    for (index, route) in routes.iter().enumerate().filter(|(_, route)| route.mapping.is_some()) {
        let clashes = |other: &&ListedRoute| {
            let mut pairs =
                [route.network, route.real()].into_iter().flat_map(|own| [(own, other.network), (own, other.real())]);
            *other != route && pairs.any(|(own, other)| overlap(own, other))
        };
        if let Some(other) = routes.iter().find(clashes) {
            return fault(format!("{at}.routes.{index}"), format!("{route} overlaps {other}, of the same site"));
        }
    }
    Ok(())
}

/// Members dial a hub, and try a member's addresses for a direct link.
fn peer_endpoints(at: &str, peer: &Peer) -> Checked {
    at_most(MAX_ENDPOINTS, &format!("{at}.endpoint"), peer.endpoint.len())?;
    match peer.endpoint.iter().find(|endpoint| endpoint.address().is_none()) {
        None if peer.hub && peer.endpoint.is_empty() => {
            fault(format!("{at}.hub"), "a hub needs an `endpoint`, which tells members where to dial")
        }
        Some(name) if !peer.hub => fault(
            format!("{at}.endpoint"),
            format!("{name} is a name, which only a hub may have here; to dial this peer, use a [[peer.path]]"),
        ),
        _ => Ok(()),
    }
}

fn table(file: &File) -> Checked<Option<Table>> {
    if file.channel.is_empty() {
        return Ok(None);
    }
    if let Some(index) = file.channel.iter().position(|channel| channel.name.is_none()) {
        return fault(format!("channel.{index}"), "a channel needs a `name`");
    }
    Table::new(file.channel.iter().cloned().map(Into::into).collect()).map(Some).or_else(|error| {
        let (index, key) = error.at.unwrap_or((file.channel.len() - 1, "match"));
        fault(format!("channel.{index}.{key}"), error.message)
    })
}

fn peer(at: &str, peer: &Peer, site: &SiteSection, table: Option<&Table>) -> Checked {
    if peer.name == site.name {
        return fault(format!("{at}.name"), "this is the site's own name");
    }
    if peer.paths.is_empty() && site.listen.is_none() {
        let message = "neither side can dial: give this peer a [[peer.path]], or the site a `listen` address";
        return fault(format!("{at}.name"), message);
    }
    at_most(MAX_ROUTES, &format!("{at}.routes"), peer.routes.len())?;
    at_most(MAX_TAGS, &format!("{at}.tags"), peer.tags.len())?;
    at_most(MAX_ROUTES, &format!("{at}.learn"), peer.learn.len())?;
    at_most(MAX_ROUTES, &format!("{at}.permit"), peer.permit.len())?;
    peer_endpoints(at, peer)?;
    mappings(at, &peer.listed)?;
    for (index, route) in peer.routes.iter().enumerate() {
        let (at, name, is_shared) = (format!("{at}.routes.{index}"), &peer.name, site.routes.contains(route));
        if is_shared && peer.hub && peer.preference == 0 {
            return fault(
                at,
                format!("{route} is this site's too: for {name} to stand by, give it a higher `preference`"),
            );
        }
        if is_shared && !peer.hub || site.address.iter().any(|address| IpNet::from(address.addr()) == *route) {
            return fault(at, format!("{route} is this site's own, so it cannot also be behind {name}"));
        }
        if let Some(own) = site.mappings.iter().find(|own| own.real.contains(route)) {
            return fault(at, format!("{route} lies in this site's own LAN, {}: give {name} NET={route}", own.real));
        }
    }
    at_most(MAX_PATHS, &format!("{at}.path"), peer.paths.len())?;
    unique(&format!("{at}.path"), "name", peer.paths.iter().map(|path| &path.name))?;
    peer.paths.iter().enumerate().try_for_each(|(index, way)| path(&format!("{at}.path.{index}"), way, site, table))
}

fn path(at: &str, path: &PeerPath, site: &SiteSection, table: Option<&Table>) -> Checked {
    if path.proxy.is_some() && path.transport == Transport::Udp {
        return fault(format!("{at}.transport"), "a path through a proxy carries only TCP");
    }
    match (&path.bind, path.endpoint.address()) {
        (Some(Bind::Address(local)), Some(remote)) if path.proxy.is_none() && local.is_ipv4() != remote.is_ipv4() => {
            return fault(
                format!("{at}.bind"),
                format!("{local} cannot reach {remote}: one is IPv4 and the other IPv6"),
            );
        }
        (Some(Bind::Interface(name)), _) if site.interface.as_ref() == Some(name) => {
            return fault(
                format!("{at}.bind"),
                format!("{name} is the tunnel itself: name the interface to the outside"),
            );
        }
        _ => {}
    }
    if path.channels.as_ref().is_some_and(Vec::is_empty) {
        return fault(format!("{at}.channels"), "no channel could use this path: leave `channels` out to permit all");
    }
    let mut channels = path.channels.iter().flatten().enumerate();
    channels.try_for_each(|(index, name)| channel(&format!("{at}.channels.{index}"), Some(name), table))
}

/// Two peers share a route only with different preferences. On the authority, whose routes the others learn, one
/// peer's route may not lie inside another's either, unless that is a default route.
fn routes(peers: &[Peer], authority: bool) -> Checked {
    let mut routes = Vec::new();
    for (owner, peer) in peers.iter().enumerate() {
        routes.extend(peer.routes.iter().enumerate().map(|(index, route)| (*route, owner, index)));
    }
    // In this order a network comes just before those inside it.
    routes.sort_unstable();
    let mut enclosing: Vec<(IpNet, usize, usize)> = Vec::new();
    for (route, owner, index) in routes {
        enclosing.retain(|(outer, other, _)| outer.contains(&route) && (*outer, *other) != (route, owner));
        for &(outer, other, _) in enclosing.iter().filter(|(_, other, _)| *other != owner) {
            let (at, name) = (format!("peer.{owner}.routes.{index}"), &peers[other].name);
            if outer == route && peers[other].preference == peers[owner].preference {
                return fault(
                    at,
                    format!("{name} has {route} too: if one is a standby, give it a higher `preference`"),
                );
            }
            if outer != route && authority && outer.prefix_len() > 0 {
                return fault(at, format!("{route} of {} overlaps {outer} of {name}", peers[owner].name));
            }
        }
        enclosing.push((route, owner, index));
    }
    Ok(())
}

fn streams(file: &File, table: Option<&Table>) -> Checked {
    unique("service", "name", file.service.iter().map(|service| &service.name))?;
    unique("share", "name", file.share.iter().map(|share| &share.name))?;
    for (index, service) in file.service.iter().enumerate() {
        channel(&format!("service.{index}.channel"), service.channel.as_ref(), table)?;
    }
    for (index, share) in file.share.iter().enumerate() {
        channel(&format!("share.{index}.channel"), share.channel.as_ref(), table)?;
        if share.dir.as_os_str().is_empty() {
            return fault(format!("share.{index}.dir"), "a share needs a folder");
        }
    }
    let peers = || file.peer.iter().map(|peer| peer.name.as_str());
    for (index, forward) in file.forward.iter().enumerate() {
        known(&format!("forward.{index}.to"), "[[peer]]", &forward.to.peer, peers())?;
    }
    Ok(())
}

fn listeners(file: &File) -> Checked {
    let own = file.site.iter().flat_map(|site| [("site.listen", site.listen), ("site.metrics", site.metrics)]);
    let mut all: Vec<_> = own.filter_map(|(at, address)| Some((at.to_owned(), address?))).collect();
    all.extend(
        file.forward.iter().enumerate().map(|(index, forward)| (format!("forward.{index}.listen"), forward.listen)),
    );
    all.extend(file.proxy.iter().enumerate().map(|(index, proxy)| (format!("proxy.{index}.listen"), proxy.listen)));
    let covers =
        |a: &SocketAddr, b: &SocketAddr| a.ip() == b.ip() || a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    for (index, (at, address)) in all.iter().enumerate().filter(|(_, (_, address))| address.port() != 0) {
        let mut earlier = all[..index].iter().map(|(_, other)| other).filter(|other| other.port() == address.port());
        if let Some(other) = earlier.find(|other| covers(other, address) || covers(address, other)) {
            return fault(at, format!("the file already listens on {other}"));
        }
    }
    Ok(())
}

/// Only the authority's file says which channels exist.
fn channel(at: &str, name: Option<&Name>, table: Option<&Table>) -> Checked {
    let (Some(name), Some(table)) = (name, table) else { return Ok(()) };
    known(at, "[[channel]]", name, table.channels().iter().map(|channel| channel.name.as_str()))
}

fn known<'a>(at: &str, kind: &str, name: &str, names: impl Iterator<Item = &'a str> + Clone) -> Checked {
    if names.clone().any(|known| known == name) { Ok(()) } else { fault(at, no_such(kind, name, names)) }
}

pub fn no_such<'a>(kind: &str, name: &str, names: impl Iterator<Item = &'a str>) -> String {
    let hint = nearest(name, names).map(|nearest| format!(": did you mean {nearest}?")).unwrap_or_default();
    format!("there is no {kind} named {name}{hint}")
}

pub(super) fn unknown_key<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    match nearest(key, known.clone()) {
        Some(nearest) => format!("unknown key `{key}`: did you mean `{nearest}`?"),
        None => format!("unknown key `{key}`: the keys here are {}", known.collect::<Vec<_>>().join(", ")),
    }
}

fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase().replace('-', "_");
    let scored = known.map(|known| (strsim::jaro_winkler(&word, &known.to_lowercase()), known));
    scored.filter(|(score, _)| *score > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

fn unique<'a>(at: &str, key: &str, names: impl Iterator<Item = &'a Name>) -> Checked {
    match first_repeat(names) {
        Some((index, name)) => fault(format!("{at}.{index}.{key}"), format!("the name {name} is used twice")),
        None => Ok(()),
    }
}

fn first_repeat<T: Copy + Eq + Hash>(items: impl Iterator<Item = T>) -> Option<(usize, T)> {
    let mut seen = HashSet::new();
    for (index, item) in items.enumerate() {
        if !seen.insert(item) {
            return Some((index, item));
        }
    }
    None
}

pub(super) fn at_most(limit: usize, at: &str, count: usize) -> Checked {
    if count > limit {
        return fault(format!("{at}.{limit}"), format!("there are {count} of these; the limit is {limit}"));
    }
    Ok(())
}
