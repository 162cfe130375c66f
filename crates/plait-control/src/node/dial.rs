//! When to dial each of a peer's paths, and when to look its name up.
//!
//! A path with several endpoints is listed once for each. The first is in use, and they race like paths.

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
    handover::format::Endpoint,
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
const FALLBACK_DELAY: Duration = Duration::from_millis(500);
const LOOKUP_BACKOFF: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(3)];
/// How long a path that was replaced goes on serving, while its successor is keyed and probed.
const HANDOVER: Duration = Duration::from_secs(3);

/// Which paths to dial.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Want {
    #[default]
    None,
    Unmetered,
    /// Unmetered, and by an endpoint that the directory lists.
    Listed,
    Any,
}

#[derive(Default)]
pub(super) struct Dialler {
    paths: Vec<PathDialler>,
    wanted: Want,
}

struct PathDialler {
    settings: PathSettings,
    /// Whether the directory no longer lists the endpoint.
    is_fallback: bool,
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
        let added = wanted.iter().any(|settings| old.iter().all(|path| path.settings.name != settings.name));
        for settings in wanted {
            let known = old.extract_if(.., |path| path.settings.name == settings.name).collect();
            self.paths.extend(PathDialler::for_each_endpoint(settings, known, site));
        }
        old.dedup_by(|later, first| later.settings.name == first.settings.name);
        let leaving = old.into_iter().filter(|path| added || path.leaves_at.is_some());
        let leaving =
            leaving.map(|path| PathDialler { leaves_at: path.leaves_at.or(Some(site.now.mono + HANDOVER)), ..path });
        self.paths.extend(leaving.take(MAX_PATHS.saturating_sub(wanted.len())));
    }

    /// Starts a path from the addresses that its name had before the last stop, if it still has that name.
    pub fn restore(&mut self, known: KnownEndpoint, now: Instant) {
        let same_name = |path: &&mut PathDialler| path.literal().is_none() && path.settings.first_hop() == known.name;
        for path in self.paths.iter_mut().filter(|path| path.settings.name == known.path).filter(same_name) {
            let suited = known.addresses.iter().copied().filter(|address| path.suits(address));
            path.addresses = Addresses::remembered(suited.collect(), now);
            path.remembered = path.addresses.to_remember();
        }
    }

    pub fn export(&self) -> Vec<Endpoint> {
        let export = |path: &PathDialler| Endpoint {
            path: path.settings.name.clone(),
            first_hop: path.settings.first_hop().to_owned(),
            addresses: path.addresses.iter().collect(),
        };
        self.in_use().map(export).collect()
    }

    /// Goes on with the endpoint and the address that an earlier process used, as a reload would.
    pub fn import(&mut self, used: &Endpoint) {
        let endpoints = self.endpoints_of(&used.path);
        let place = endpoints.iter().position(|path| path.settings.first_hop() == used.first_hop);
        if let Some(place) = place {
            endpoints[..=place].rotate_right(1);
        }
        let Some(path) = endpoints.first_mut().filter(|path| path.literal().is_none()) else { return };
        path.addresses = Addresses::new(Vec::from_iter(used.addresses.iter().copied().filter(|it| path.suits(it))));
        match path.addresses.in_use() {
            Some(address) if place.is_some() => {
                path.addresses.succeed(address);
                path.remembered = path.addresses.to_remember();
            }
            Some(_) => (path.borrows_addresses, path.dial_at) = (true, path.dial_at + HANDOVER),
            None => {}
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

    /// Starts the lookups and attempts that are due. `last` is a way to try after the others.
    pub fn advance(
        &mut self,
        (peer, name): (PeerId, &str),
        want: Want,
        last: Option<&Attempt>,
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
            let wanted = match want {
                Want::None => false,
                Want::Unmetered => !path.settings.metered,
                Want::Listed => !path.settings.metered && !path.is_fallback,
                Want::Any => true,
            };
            while wanted && let Some(address) = path.addresses.poll_due(path.dial_at, now, alarm) {
                let (serial, path_settings) = (site.serial(), path.settings.clone());
                path.addresses.begin(serial, address, now.mono);
                site.output(Output::Dial(Attempt { peer, site: name.into(), path: path_settings, address, serial }));
            }
        }
    }

    fn stagger(&mut self, start: Instant, last: Option<&Attempt>) {
        let mut order: Vec<_> = self.paths.iter_mut().collect();
        order.sort_by_key(|path| (path.is_fallback, last.is_some_and(|last| path.made(last)), path.settings.metered));
        let unmetered = order.iter().any(|path| !path.settings.metered);
        for (rank, path) in (0..).zip(order) {
            let delay = if path.settings.metered && unmetered { METERED_DELAY } else { Duration::ZERO };
            let delay = if path.is_fallback { delay + FALLBACK_DELAY } else { delay };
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
        self.paths.iter_mut().any(|path| path.addresses.finish(attempt.serial))
    }

    pub fn succeed(&mut self, attempt: &Attempt) {
        self.paths.iter_mut().for_each(|path| path.last_error = None);
        let endpoints = self.endpoints_of(&attempt.path.name);
        if let Some(place) = endpoints.iter().position(|path| path.made(attempt)) {
            endpoints[..=place].rotate_right(1);
            endpoints[0].lookups = 0;
            endpoints[0].addresses.succeed(attempt.address);
        }
    }

    pub fn fail(&mut self, attempt: &Attempt, failure: &LinkFailure, site: &mut LocalSite) {
        let Some(path) = self.paths.iter_mut().find(|path| path.made(attempt)) else { return };
        path.addresses.fail(attempt.address, failure.kind, path.settings.metered, site);
        path.last_error = Some(failure.message.clone());
        path.resolve_again(site);
    }

    /// The path gets no answer. `rotate` is false if its address is known to lead to the peer.
    pub fn handle_silence(&mut self, path: &str, rotate: bool, site: &mut LocalSite) {
        let endpoints = self.endpoints_of(path);
        endpoints.iter_mut().for_each(|path| path.resolve_again(site));
        if let Some(first) = endpoints.first_mut().filter(|_| rotate) {
            first.addresses.rotate();
            let next = endpoints.iter().skip(1).position(|path| !path.is_fallback && path.addresses.in_use().is_some());
            endpoints.rotate_left(next.map_or(0, |place| place + 1));
        }
    }

    /// `linked` made a link that works. Returns the error to report, if any.
    pub fn handle_addresses(
        &mut self,
        name: &str,
        found: &Result<Vec<SocketAddr>, String>,
        linked: Option<&Attempt>,
        site: &mut LocalSite,
    ) -> Option<String> {
        let mut warning = None;
        for path in self.paths.iter_mut().filter(|path| path.looking_up && path.settings.first_hop() == name) {
            (path.looking_up, path.look_up_at) = (false, None);
            let is_linked = linked.is_some_and(|attempt| attempt.path.name == path.settings.name);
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
        self.paths.iter().any(|path| path.made(attempt) && path.leaves_at.is_none())
    }

    pub fn is_fallback(&self, attempt: &Attempt) -> bool {
        self.paths.iter().any(|path| path.made(attempt) && path.is_fallback)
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
        self.in_use().filter_map(|path| Some((path.settings.name.clone(), path.last_error.clone()?)))
    }

    /// The paths as this site's data plane needs them.
    pub fn for_plane(&self) -> Vec<PathConfig> {
        let config = |path: &PathDialler| {
            let PathSettings { name, bind, up, channels, metered, .. } = path.settings.clone();
            let (endpoint, transport) = (path.addresses.in_use(), path.transport());
            PathConfig { name, endpoint, bind, transport, rate: up, channels, metered, punch: None }
        };
        self.in_use().map(config).collect()
    }

    /// The paths as the listener needs them.
    pub fn for_peer(&self) -> Vec<PathAnnouncement> {
        let describe = |path: &PathDialler| {
            let PathSettings { name, down, channels, metered, .. } = path.settings.clone();
            let down_bps = down.map(|rate| rate.0);
            PathAnnouncement { name: Text(name), transport: path.transport(), down_bps, channels, metered }
        };
        self.in_use().map(describe).collect()
    }

    /// Each path once.
    fn in_use(&self) -> impl Iterator<Item = &PathDialler> {
        self.paths.chunk_by(|one, next| one.settings.name == next.settings.name).map(|endpoints| &endpoints[0])
    }

    fn endpoints_of(&mut self, name: &str) -> &mut [PathDialler] {
        let mut paths = self.paths.chunk_by_mut(|one, next| one.settings.name == next.settings.name);
        paths.find(|endpoints| endpoints[0].settings.name == name).unwrap_or_default()
    }
}

impl PathDialler {
    /// `known` are the path's until now. The endpoint in use stays so, if the path still has it.
    fn for_each_endpoint(path: &PathSettings, mut known: Vec<Self>, site: &LocalSite) -> Vec<Self> {
        let listed = [&path.endpoint].into_iter().chain(&path.alternates).map(|endpoint| (endpoint, false));
        let endpoints = listed.chain(path.fallbacks.iter().map(|endpoint| (endpoint, true)));
        let only = |endpoint: &String| PathSettings {
            endpoint: endpoint.clone(),
            alternates: Vec::new(),
            fallbacks: Vec::new(),
            ..path.clone()
        };
        let mut wanted: Vec<_> = endpoints.map(|(endpoint, is_fallback)| (only(endpoint), is_fallback)).collect();
        wanted.sort_by_key(|(settings, _)| known.first().is_none_or(|in_use| !in_use.settings.dials_like(settings)));
        // Traffic goes on to the old address until the new name has resolved.
        let mut borrowed = known.first().map(|in_use| Addresses::new(in_use.addresses.iter()));
        let make = |(settings, is_fallback): (PathSettings, bool)| {
            let addresses = borrowed.take().unwrap_or_default();
            let same = known.extract_if(.., |path| path.settings.dials_like(&settings)).next();
            let path = same.unwrap_or_else(|| Self::new(&settings, addresses, site));
            Self { settings, is_fallback, leaves_at: None, ..path }
        };
        wanted.into_iter().map(make).collect()
    }

    fn new(settings: &PathSettings, addresses: Addresses, site: &LocalSite) -> Self {
        let mut path = Self {
            settings: settings.clone(),
            is_fallback: false,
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

    fn made(&self, attempt: &Attempt) -> bool {
        self.settings.name == attempt.path.name && self.settings.dials_like(&attempt.path)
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
