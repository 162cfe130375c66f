//! When to dial each of a peer's paths, and when to look its name up.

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
    addresses::Addresses,
    io::{Attempt, Output},
    local::LocalSite,
    time::{Alarm, backoff},
};
use crate::{
    endpoints::KnownEndpoint,
    failure::LinkFailure,
    message::{PathAnnouncement, Text},
    settings::PathSettings,
};

/// Each path's head start on the next.
const STAGGER: Duration = Duration::from_millis(250);
const METERED_DELAY: Duration = Duration::from_secs(1);
const LOOKUP_BACKOFF: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(3)];
/// How long a path that was replaced goes on serving, while its successor is keyed and probed.
const HANDOVER: Duration = Duration::from_secs(3);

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
    addresses: Addresses,
    /// As the store has them.
    remembered: Vec<SocketAddr>,
    /// Whether the addresses are those of the path's earlier endpoint, because its name has yet to resolve.
    borrows_addresses: bool,
    /// When to look the name up, if that is called for.
    look_up_at: Option<Instant>,
    looking_up: bool,
    lookups: u32,
    dial_at: Instant,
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
                known => PathDialler::new(
                    settings,
                    Addresses::new(known.iter().flat_map(|path| path.addresses.iter())),
                    site,
                ),
            });
        }
        let leaving = old.into_iter().filter(|path| added || path.leaves_at.is_some());
        let leaving =
            leaving.map(|path| PathDialler { leaves_at: path.leaves_at.or(Some(site.now.mono + HANDOVER)), ..path });
        self.paths.extend(leaving.take(MAX_PATHS.saturating_sub(wanted.len())));
    }

    /// Starts a path from the addresses that its name had before the last stop, if it still has that name.
    pub fn restore(&mut self, known: KnownEndpoint, now: Instant) {
        let same_name = |path: &&mut PathDialler| path.literal().is_none() && path.settings.first_hop() == known.name;
        if let Some(path) = self.path(&known.path).filter(same_name) {
            let suited = known.addresses.into_iter().filter(|address| path.suits(address));
            path.addresses = Addresses::remembered(suited.collect(), now);
            path.remembered = path.addresses.to_remember();
        }
    }

    /// Notes the names' present addresses for the store. Those of a name that was replaced are not its successor's.
    pub fn remember(&mut self, site: &mut LocalSite) {
        for path in self.paths.iter_mut().filter(|path| path.literal().is_none() && !path.borrows_addresses) {
            let addresses = path.addresses.to_remember();
            site.endpoints_changed |= addresses != path.remembered;
            path.remembered = addresses;
        }
    }

    pub fn known_endpoints(&self, peer: &str) -> impl Iterator<Item = KnownEndpoint> {
        self.paths.iter().filter(|path| !path.remembered.is_empty()).map(move |path| KnownEndpoint {
            peer: peer.to_owned(),
            path: path.settings.name.clone(),
            name: path.settings.first_hop().to_owned(),
            addresses: path.remembered.clone(),
        })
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
            while wanted && let Some(address) = path.addresses.poll_due(path.dial_at, now, alarm) {
                let (serial, path_settings) = (site.serial(), path.settings.clone());
                path.addresses.begin(serial, address, now.mono);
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
        let mut dialling = false;
        for path in &mut self.paths {
            dialling |= path.addresses.stop(site.now.mono);
        }
        if dialling {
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
            path.addresses.reset_backoff();
            path.dial_at = now;
        }
    }

    /// Ends an attempt, and says whether it was still wanted.
    pub fn finish(&mut self, attempt: &Attempt) -> bool {
        self.path(&attempt.path.name).is_some_and(|path| path.addresses.finish(attempt.serial))
    }

    pub fn succeed(&mut self, attempt: &Attempt) {
        self.paths.iter_mut().for_each(|path| path.last_error = None);
        if let Some(path) = self.path(&attempt.path.name) {
            path.lookups = 0;
            path.addresses.succeed(attempt.address);
        }
    }

    pub fn fail(&mut self, attempt: &Attempt, failure: &LinkFailure, site: &mut LocalSite) {
        let Some(path) = self.path(&attempt.path.name) else { return };
        path.addresses.fail(attempt.address, failure.kind, path.settings.metered, site);
        path.last_error = Some(failure.message.clone());
        path.resolve_again(site);
    }

    /// The path gets no answer. `rotate` is false if its address is known to lead to the peer.
    pub fn handle_silence(&mut self, path: &str, rotate: bool, site: &mut LocalSite) {
        if let Some(path) = self.path(path) {
            if rotate {
                path.addresses.rotate();
            }
            path.resolve_again(site);
        }
    }

    /// `linked` names the path of a link that works. Returns the error to report, if any.
    pub fn handle_addresses(
        &mut self,
        name: &str,
        found: &Result<Vec<SocketAddr>, String>,
        linked: Option<&str>,
        site: &mut LocalSite,
    ) -> Option<String> {
        let mut warning = None;
        for path in self.paths.iter_mut().filter(|path| path.looking_up && path.settings.first_hop() == name) {
            (path.looking_up, path.look_up_at) = (false, None);
            let is_linked = linked == Some(&path.settings.name);
            let answer: Vec<_> = found.iter().flatten().copied().filter(|address| path.suits(address)).collect();
            if answer.is_empty() {
                let why = found.as_ref().err().map_or("it has no address of the family of `bind`", String::as_str);
                path.last_error = Some(format!("cannot resolve {name}: {why}"));
                warning = warning.or(path.last_error.clone().filter(|_| !is_linked || path.borrows_addresses));
                path.addresses.handle_lookup_end();
                path.resolve_again(site);
                continue;
            }
            let known: Vec<_> = path.addresses.iter().collect();
            path.addresses.handle_answer(answer, is_linked && !path.borrows_addresses);
            path.borrows_addresses = false;
            if path.addresses.in_use() != known.first().copied() {
                (path.dial_at, path.last_error) = (path.dial_at.min(site.now.mono + STAGGER), None);
            }
            site.outputs.extend(path.addresses.iter().ne(known).then_some(Output::Routing));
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
        Some((path.settings.clone(), path.addresses.in_use()?))
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.paths.iter().flat_map(|path| path.addresses.iter())
    }

    pub fn errors(&self) -> impl Iterator<Item = (String, String)> {
        self.paths.iter().filter_map(|path| Some((path.settings.name.clone(), path.last_error.clone()?)))
    }

    /// The paths as this site's data plane needs them.
    pub fn for_plane(&self) -> Vec<PathConfig> {
        let config = |path: &PathDialler| {
            let PathSettings { name, bind, up, channels, metered, .. } = path.settings.clone();
            let (endpoint, transport) = (path.addresses.in_use(), path.transport());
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
    fn new(settings: &PathSettings, addresses: Addresses, site: &LocalSite) -> Self {
        let mut path = Self {
            settings: settings.clone(),
            addresses,
            remembered: Vec::new(),
            borrows_addresses: false,
            look_up_at: None,
            looking_up: false,
            lookups: 0,
            dial_at: site.now.mono,
            leaves_at: None,
            last_error: None,
        };
        match path.literal() {
            Some(address) => path.addresses = Addresses::new([address]),
            None => path.look_up_at = Some(site.now.mono),
        }
        if path.look_up_at.is_some() && path.addresses.in_use().is_some() {
            path.borrows_addresses = true;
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

    fn suits(&self, address: &SocketAddr) -> bool {
        match self.settings.bind {
            Some(Bind::Address(local)) => local.is_ipv4() == address.is_ipv4(),
            _ => true,
        }
    }

    /// Looks the name up again soon.
    fn resolve_again(&mut self, site: &mut LocalSite) {
        if self.literal().is_none() && self.look_up_at.is_none() {
            self.lookups = self.lookups.saturating_add(1);
            self.look_up_at = Some(site.jitter(backoff(LOOKUP_BACKOFF[0], self.lookups, LOOKUP_BACKOFF[1])));
        }
    }
}
