//! When to dial each of a peer's paths, and at which address.

use std::{
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use plait_core::{
    api::{Bind, MAX_PATHS, PathConfig, Transport},
    policy::route::PeerId,
};

use super::{
    io::{Attempt, Output},
    local::LocalSite,
    time::{Alarm, backoff},
};
use crate::{
    failure::{LinkFailure, LinkFailureKind},
    message::{PathAnnouncement, Text},
    settings::PathSettings,
};

/// Each path's head start on the next.
const STAGGER: Duration = Duration::from_millis(250);
const METERED_DELAY: Duration = Duration::from_secs(1);
/// The first and the longest pause after an attempt that found nobody, which costs a packet or two.
const UNREACHABLE_BACKOFF: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// After a refusal, which costs a handshake.
const REFUSED_BACKOFF: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(10)];
const LOOKUP_BACKOFF: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(3)];
/// After this many failures in a row, a metered path's pauses are this many times longer.
const METERED_SLOWDOWN: u32 = 30;
/// How long a path that was replaced goes on serving, while its successor is keyed and probed.
const HANDOVER: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: usize = 16;

/// Which paths to dial.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Want {
    #[default]
    None,
    Unmetered,
    Any,
}

#[derive(Default)]
pub(super) struct Dialler {
    paths: Vec<PathDialler>,
    wanted: Want,
}

struct PathDialler {
    settings: PathSettings,
    /// The first is in use.
    addresses: Vec<SocketAddr>,
    /// When to look the name up, if that is called for.
    look_up_at: Option<Instant>,
    looking_up: bool,
    lookups: u32,
    /// The serial of the attempt under way.
    dialling: Option<u64>,
    dial_at: Instant,
    misses: u32,
    refusals: u32,
    /// Set once the file no longer has the path.
    leaves_at: Option<Instant>,
    last_error: Option<String>,
}

impl Dialler {
    pub fn handle_settings(&mut self, wanted: &[PathSettings], site: &mut LocalSite) {
        let mut old = mem::take(&mut self.paths);
        let mut added = false;
        for settings in wanted {
            let known = old.extract_if(.., |path| path.settings.name == settings.name).next();
            added |= known.is_none();
            self.paths.push(match known {
                Some(path) if path.settings.dials_like(settings) => {
                    PathDialler { settings: settings.clone(), leaves_at: None, ..path }
                }
                // Traffic goes on to the old address until the new name has resolved.
                known => PathDialler::new(settings, known.map(|path| path.addresses).unwrap_or_default(), site),
            });
        }
        let leaving = old.into_iter().filter(|path| added || path.leaves_at.is_some());
        let leaving =
            leaving.map(|path| PathDialler { leaves_at: path.leaves_at.or(Some(site.now.mono + HANDOVER)), ..path });
        self.paths.extend(leaving.take(MAX_PATHS.saturating_sub(wanted.len())));
    }

    /// Lets go of the replaced paths whose time is up.
    pub fn prune(&mut self, site: &LocalSite) {
        self.paths.retain(|path| path.leaves_at.is_none_or(|at| site.now.mono < at));
    }

    /// Starts the lookups and attempts that are due. `last` names a path to try after the others.
    pub fn advance(
        &mut self,
        (peer, name): (PeerId, &str),
        want: Want,
        last: Option<&str>,
        site: &mut LocalSite,
        alarm: &mut Alarm,
    ) {
        let now = site.now;
        self.paths.iter().filter_map(|path| path.leaves_at).for_each(|at| _ = alarm.passed(at, now));
        if want != self.wanted {
            self.stop(peer, site);
            self.wanted = want;
            self.stagger(now.mono, last);
        }
        for path in self.paths.iter_mut().filter(|path| path.leaves_at.is_none()) {
            if !path.looking_up && path.look_up_at.is_some_and(|at| alarm.passed(at, now)) {
                path.looking_up = true;
                site.output(Output::Resolve { peer, name: path.settings.first_hop().to_owned() });
            }
            let wanted = want == Want::Any || (want == Want::Unmetered && !path.settings.metered);
            if let Some(&address) = path.addresses.first().filter(|_| wanted && path.dialling.is_none())
                && alarm.passed(path.dial_at, now)
            {
                let (serial, path_settings) = (site.serial(), path.settings.clone());
                path.dialling = Some(serial);
                site.output(Output::Dial(Attempt { peer, site: name.into(), path: path_settings, address, serial }));
            }
        }
    }

    fn stagger(&mut self, start: Instant, last: Option<&str>) {
        let mut order: Vec<_> = self.paths.iter_mut().collect();
        order.sort_by_key(|path| (Some(path.settings.name.as_str()) == last, path.settings.metered));
        let unmetered = order.iter().any(|path| !path.settings.metered);
        for (rank, path) in (0..).zip(order) {
            let delay = if path.settings.metered && unmetered { METERED_DELAY } else { Duration::ZERO };
            path.dial_at = path.dial_at.max(start + STAGGER * rank + delay);
        }
    }

    /// Abandons the attempts under way.
    pub fn stop(&mut self, peer: PeerId, site: &mut LocalSite) {
        if self.paths.iter().any(|path| path.dialling.is_some()) {
            self.paths.iter_mut().for_each(|path| path.dialling = None);
            site.output(Output::StopDialling(peer));
        }
        self.wanted = Want::None;
    }

    /// Holds every path back until `at`.
    pub fn hold(&mut self, at: Instant) {
        self.paths.iter_mut().for_each(|path| path.dial_at = path.dial_at.max(at));
    }

    /// Forgets the failures so far, since their cause has probably gone.
    pub fn reset_backoff(&mut self, now: Instant) {
        for path in &mut self.paths {
            (path.misses, path.refusals, path.dial_at) = (0, 0, now);
        }
    }

    /// Ends an attempt, and says whether it was still wanted.
    pub fn finish(&mut self, attempt: &Attempt) -> bool {
        self.path(&attempt.path.name)
            .is_some_and(|path| path.dialling.take_if(|serial| *serial == attempt.serial).is_some())
    }

    pub fn succeed(&mut self, attempt: &Attempt) {
        self.paths.iter_mut().for_each(|path| path.last_error = None);
        if let Some(path) = self.path(&attempt.path.name) {
            (path.misses, path.lookups) = (0, 0);
            path.prefer(attempt.address);
        }
    }

    pub fn fail(&mut self, attempt: &Attempt, failure: &LinkFailure, site: &mut LocalSite) {
        let Some(path) = self.path(&attempt.path.name) else { return };
        let (count, [first, most]) = match failure.kind {
            LinkFailureKind::Unreachable => (&mut path.misses, UNREACHABLE_BACKOFF),
            _ => (&mut path.refusals, REFUSED_BACKOFF),
        };
        *count = count.saturating_add(1);
        let slowdown = if path.settings.metered && *count > METERED_SLOWDOWN { METERED_SLOWDOWN } else { 1 };
        path.dial_at = site.jitter(backoff(first, *count, most) * slowdown);
        path.last_error = Some(failure.message.clone());
        if path.addresses.first() == Some(&attempt.address) {
            path.resolve_again(true, site);
        }
    }

    /// The path gets no answer. `rotate` is false if its address is known to lead to the peer.
    pub fn handle_silence(&mut self, path: &str, rotate: bool, site: &mut LocalSite) {
        if let Some(path) = self.path(path) {
            path.resolve_again(rotate, site);
        }
    }

    /// Returns the error to report, if any.
    pub fn handle_addresses(
        &mut self,
        name: &str,
        found: &Result<Vec<SocketAddr>, String>,
        site: &mut LocalSite,
    ) -> Option<String> {
        let mut warning = None;
        for path in self.paths.iter_mut().filter(|path| path.looking_up && path.settings.first_hop() == name) {
            (path.looking_up, path.look_up_at) = (false, None);
            let suits = |address: &SocketAddr| match path.settings.bind {
                Some(Bind::Address(local)) => local.is_ipv4() == address.is_ipv4(),
                _ => true,
            };
            let fresh: Vec<_> = found.iter().flatten().copied().filter(suits).take(MAX_ADDRESSES).collect();
            if fresh.is_empty() {
                let why = found.as_ref().err().map_or("it has no address of the family of `bind`", String::as_str);
                path.last_error = Some(format!("cannot resolve {name}: {why}"));
                warning = path.last_error.clone();
                path.resolve_again(false, site);
                continue;
            }
            // Resolvers shuffle their answers, so the order in which addresses are tried is kept here.
            let known = path.addresses.clone();
            path.addresses.retain(|address| fresh.contains(address));
            path.addresses.extend(fresh.into_iter().filter(|address| !known.contains(address)));
            if path.addresses.first() != known.first() {
                (path.dial_at, path.last_error) = (path.dial_at.min(site.now.mono + STAGGER), None);
            }
            site.outputs.extend((path.addresses != known).then_some(Output::Routing));
        }
        warning
    }

    /// Whether a new attempt on the same path would go the same way.
    pub fn still_has(&self, attempt: &Attempt) -> bool {
        let same =
            |path: &PathDialler| path.settings.name == attempt.path.name && path.settings.dials_like(&attempt.path);
        self.paths.iter().any(|path| same(path) && path.leaves_at.is_none())
    }

    pub fn has_cheaper_than(&self, name: &str) -> bool {
        let metered = |path: &PathDialler| path.settings.metered;
        self.paths.iter().any(|path| path.settings.name == name && metered(path)) && !self.paths.iter().all(metered)
    }

    /// How to make another connection on a path.
    pub fn target(&self, name: &str) -> Option<(PathSettings, SocketAddr)> {
        let path = self.paths.iter().find(|path| path.settings.name == name)?;
        Some((path.settings.clone(), *path.addresses.first()?))
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.paths.iter().flat_map(|path| &path.addresses).copied()
    }

    pub fn errors(&self) -> impl Iterator<Item = (String, String)> {
        self.paths.iter().filter_map(|path| Some((path.settings.name.clone(), path.last_error.clone()?)))
    }

    /// The paths as this site's data plane needs them.
    pub fn for_plane(&self) -> Vec<PathConfig> {
        let config = |path: &PathDialler| {
            let PathSettings { name, bind, up, channels, metered, .. } = path.settings.clone();
            let (endpoint, transport) = (path.addresses.first().copied(), path.transport());
            PathConfig { name, endpoint, bind, transport, rate: up, channels, metered }
        };
        self.paths.iter().map(config).collect()
    }

    /// The paths as the listener needs them.
    pub fn for_peer(&self) -> Vec<PathAnnouncement> {
        let describe = |path: &PathDialler| {
            let PathSettings { name, down, channels, metered, .. } = path.settings.clone();
            let down_bps = down.map(|rate| rate.0);
            PathAnnouncement { name: Text(name), transport: path.transport(), down_bps, channels, metered }
        };
        self.paths.iter().map(describe).collect()
    }

    fn path(&mut self, name: &str) -> Option<&mut PathDialler> {
        self.paths.iter_mut().find(|path| path.settings.name == name)
    }
}

impl PathDialler {
    fn new(settings: &PathSettings, addresses: Vec<SocketAddr>, site: &LocalSite) -> Self {
        let mut path = Self {
            settings: settings.clone(),
            addresses,
            look_up_at: None,
            looking_up: false,
            lookups: 0,
            dialling: None,
            dial_at: site.now.mono,
            misses: 0,
            refusals: 0,
            leaves_at: None,
            last_error: None,
        };
        match path.literal() {
            Some(address) => path.addresses = vec![address],
            None => path.look_up_at = Some(site.now.mono),
        }
        if path.look_up_at.is_some() && !path.addresses.is_empty() {
            path.dial_at += HANDOVER;
        }
        path
    }

    fn literal(&self) -> Option<SocketAddr> {
        self.settings.first_hop().parse().ok()
    }

    fn transport(&self) -> Transport {
        if self.settings.proxy.is_some() { Transport::Tcp } else { self.settings.transport }
    }

    fn prefer(&mut self, address: SocketAddr) {
        if let Some(index) = self.addresses.iter().position(|known| *known == address) {
            self.addresses.rotate_left(index);
        }
    }

    /// Looks the name up again soon, and with `rotate` moves on to its next address meanwhile.
    fn resolve_again(&mut self, rotate: bool, site: &mut LocalSite) {
        if rotate && self.addresses.len() > 1 {
            self.addresses.rotate_left(1);
        }
        if self.literal().is_none() && self.look_up_at.is_none() {
            self.lookups = self.lookups.saturating_add(1);
            self.look_up_at = Some(site.jitter(backoff(LOOKUP_BACKOFF[0], self.lookups, LOOKUP_BACKOFF[1])));
        }
    }
}
