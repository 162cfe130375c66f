//! One peer: which link it has, when to dial it, and whether it is up.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use plait_core::{
    api::{Command, Event, PeerConfig},
    policy::{route::PeerId, table::Channel},
};
use plait_pki::{Certificate, Refusal};

use super::{
    Alarm, Attempt, Candidate, Errand, Failure, LinkId, Output,
    dial::{Dialler, Want},
    keyring::Keyring,
    link::Link,
    site::Site,
    streams::Labels,
};
use crate::{
    complaints::Complaints,
    keeper::Job,
    message::{Message, Reasons, Text},
    routing,
    settings::PeerSettings,
};

/// Where both sites dial, how long the later name leaves the first to mend a link.
const DEFERENCE: Duration = Duration::from_secs(2);
/// The least time between a link's end and the next attempt.
const REDIAL_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Peer {
    pub id: PeerId,
    pub settings: PeerSettings,
    pub deadline: Option<Instant>,
    pub link: Option<Link>,
    pub dialler: Dialler,
    pub keys: Keyring,
    pub labels: Labels,
    /// As the data plane has it.
    pub config: PeerConfig,
    /// The channels that the peer last said it refuses.
    pub refused: Reasons,
    pub announced: Vec<IpNet>,
    pub learned: Vec<IpNet>,
    /// Its jobs that the keeper has yet to report on.
    pub errands: usize,
    /// Whether traffic can flow.
    pub up: bool,
    reachable: bool,
    pub certificate: Option<Certificate>,
    pub release: Option<String>,
    pub skew_ms: Option<i64>,
    pub last_error: Option<String>,
    complaints: Complaints,
}

impl Peer {
    pub fn new(id: PeerId) -> Self {
        Self {
            id,
            settings: PeerSettings::default(),
            deadline: None,
            link: None,
            dialler: Dialler::default(),
            keys: Keyring::new(id),
            labels: Labels::default(),
            config: PeerConfig { name: String::new(), dials: false, paths: Vec::new(), features: Default::default() },
            refused: Reasons::new(),
            announced: Vec::new(),
            learned: Vec::new(),
            errands: 0,
            up: false,
            reachable: false,
            certificate: None,
            release: None,
            skew_ms: None,
            last_error: None,
            complaints: Complaints::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn handle_settings(&mut self, settings: &PeerSettings, site: &mut Site) {
        self.settings = settings.clone();
        self.dialler.handle_settings(&settings.paths, site);
        if self.config.name.is_empty() {
            let paths = self.dialler.for_plane();
            self.configure(
                PeerConfig {
                    name: settings.name.clone(),
                    dials: !paths.is_empty(),
                    paths,
                    features: Default::default(),
                },
                site,
            );
        }
        if settings.paths.is_empty() && self.link.as_ref().is_some_and(Link::dials) {
            self.close("the dialler no longer has a path", site);
        }
    }

    pub fn handle_link(&mut self, candidate: Candidate, site: &mut Site) -> Result<LinkId, String> {
        let (hello, id) = (candidate.hello.clone(), LinkId { peer: self.id, serial: site.serial() });
        let link = Link::new(id, candidate, site).ok_or("a link needs a certificate")?;
        if link.attempt.as_ref().is_some_and(|attempt| !self.dialler.finish(attempt)) {
            return Err("another attempt came first".into());
        }
        let first = self.sorts_after(site);
        if let Some(old) = &mut self.link
            && (old.dials(), link.dials()) == (first, !first)
            && old.instance == link.instance
            && !old.is_doubtful(site)
        {
            old.ping(site);
            return Err("both sites dial, and the link of the name that sorts first is kept".into());
        }
        if let Some(old) = self.link.take() {
            old.send(Message::Redial, site);
            site.output(Output::Close(old.id));
        }
        self.dialler.stop(self.id, site);
        if let Some(attempt) = &link.attempt {
            self.dialler.succeed(attempt);
            link.send(site.hello(), site);
        }
        if link.certificate.is_some() {
            self.certificate = link.certificate.clone();
            self.labels.handle_link(&link.secret);
            if link.dials() != self.config.dials {
                // The two sites' paths have nothing in common, whatever their names.
                self.keys.drop_all(site);
                self.configure(
                    PeerConfig {
                        name: self.name().into(),
                        dials: link.dials(),
                        paths: Vec::new(),
                        features: Default::default(),
                    },
                    site,
                );
            }
        }
        tracing::debug!(peer = self.name(), dialled = link.dials(), "linked");
        self.release = Some(hello.release.0);
        self.note_time(hello.time_ms, site);
        self.link = Some(link);
        Ok(id)
    }

    pub fn handle_message(&mut self, id: LinkId, message: Message, site: &mut Site) {
        let Some(mut link) = self.link.take_if(|link| link.id == id) else { return };
        if let Message::Close { reason, for_good } = message {
            if for_good && link.certificate.is_some() {
                self.keys.drop_all(site);
            }
            return self.lose(link, format!("the peer closed the link: {}", reason.0), site);
        }
        let heard = self.hear(message, &mut link, site);
        self.link = Some(link);
        if let Err(fault) = heard {
            self.close(&fault, site);
        }
    }

    pub fn handle_closed(&mut self, id: LinkId, reason: &str, site: &mut Site) {
        if let Some(link) = self.link.take_if(|link| link.id == id) {
            self.lose(link, format!("the link broke: {reason}"), site);
        }
    }

    pub fn handle_dial_failure(&mut self, attempt: &Attempt, failure: Failure, site: &mut Site) {
        if self.dialler.finish(attempt) {
            self.dialler.fail(attempt, &failure, site);
            let (Failure::Missed(why) | Failure::Refused(why)) = failure;
            self.complain(format!("cannot link on path {}: {why}", attempt.path), site);
        }
    }

    pub fn handle_addresses(&mut self, name: &str, found: Result<Vec<SocketAddr>, String>, site: &mut Site) {
        if let Some(error) = self.dialler.handle_addresses(name, &found, site) {
            self.complain(error, site);
        }
    }

    pub fn handle_event(&mut self, event: Event, site: &mut Site) {
        match event {
            Event::Reachable { up, .. } => {
                self.reachable = up;
                self.link.iter_mut().filter(|_| !up).for_each(|link| link.ping(site));
            }
            Event::RekeyDue { channel, .. } => self.keys.hasten(Some(&channel), site.now.mono),
            Event::Silent { path, .. } => {
                let on_path = |link: &&mut Link| link.attempt.as_ref().is_some_and(|attempt| attempt.path == path);
                let link = self.link.as_mut().filter(on_path);
                self.dialler.handle_silence(&path, link.is_none(), site);
                link.into_iter().for_each(|link| link.ping(site));
            }
            Event::WantCarrier { .. } => {}
        }
    }

    /// The keeper has done one of this peer's jobs, which may leave something to send. `tell` says so of a failure too.
    pub fn handle_errand(&mut self, report: Result<Option<Message>, plait_pki::Error>, tell: bool, site: &mut Site) {
        self.errands = self.errands.saturating_sub(1);
        let message = report.unwrap_or_else(|error| {
            self.complain(error.to_string(), site);
            tell.then(|| Message::Denied { reason: denial(&error) })
        });
        match (message, &mut self.link) {
            (Some(request @ Message::Renew { .. }), Some(link)) => link.ask(request, site),
            (Some(answer), Some(link)) => link.send(answer, site),
            _ => {}
        }
    }

    pub fn handle_clock_jump(&mut self, site: &mut Site) {
        self.dialler.forgive(site.now.mono);
        if let Some(link) = &mut self.link {
            link.rounds.retry_now();
            link.ask(Message::Ping { time_ms: site.now.unix_ms() }, site);
        }
    }

    /// A round has ended, so the link is a good one.
    pub fn handle_keyed(&mut self, site: &mut Site) {
        if self.last_error.take().is_some() && self.config.dials {
            self.dialler.forgive(site.now.mono);
        }
    }

    pub fn advance(&mut self, site: &mut Site) {
        let mut alarm = Alarm::default();
        self.keys.hasten(None, site.now.mono + site.settings.rekey_after);
        self.keys.enforce(&self.settings.name, site, &mut alarm);
        self.labels.advance(self.id, site);
        self.advance_paths(site);
        if let Some(mut link) = self.link.take() {
            let advanced = self.advance_link(&mut link, site, &mut alarm);
            self.link = Some(link);
            if let Err(fault) = advanced {
                self.close(&fault, site);
            }
        }
        let doubted = self.link.as_ref().filter(|link| link.is_doubtful(site)).and_then(|link| link.attempt.as_ref());
        let doubted = doubted.map(|attempt| attempt.path.as_str());
        self.dialler.advance((self.id, &self.settings.name), self.want(site), doubted, site, &mut alarm);
        if let Some(table) = site.table.clone().filter(|table| self.keys.table.as_ref() != Some(table))
            && !self.keys.can_send()
        {
            self.keys.send_with(Vec::new(), &table, false, site);
        }
        self.advance_state(site);
        self.deadline = alarm.0;
    }

    /// Gives the data plane this site's paths. During a round, only what leaves the lanes as they are may change.
    fn advance_paths(&mut self, site: &mut Site) {
        self.dialler.prune(site);
        if !self.config.dials {
            return;
        }
        let (paths, known) = (self.dialler.for_plane(), &self.config.paths);
        let same_lanes = paths
            .iter()
            .map(|path| (&path.name, &path.channels))
            .eq(known.iter().map(|path| (&path.name, &path.channels)));
        if same_lanes || !self.link.as_ref().is_some_and(|link| link.rounds.is_busy()) {
            self.configure(
                PeerConfig { name: self.name().to_owned(), dials: true, paths, features: Default::default() },
                site,
            );
        }
    }

    fn advance_state(&mut self, site: &mut Site) {
        let up = self.reachable && self.keys.can_send();
        if up == self.up {
            return;
        }
        self.up = up;
        site.output(Output::Routing);
        if up {
            self.complaints.clear();
            tracing::info!(peer = self.name(), "the peer is up");
        } else {
            tracing::warn!(peer = self.name(), "the peer is down");
        }
    }

    fn want(&self, site: &Site) -> Want {
        let Some(link) = &self.link else { return Want::Any };
        match &link.attempt {
            None if self.sorts_after(site) => Want::Any,
            None => Want::None,
            Some(attempt) if link.outdated || link.is_doubtful(site) || !self.dialler.still_has(attempt) => Want::Any,
            Some(attempt) if self.dialler.has_cheaper_than(&attempt.path) => Want::Unmetered,
            Some(_) => Want::None,
        }
    }

    /// Whether this site's link wins if both dial.
    fn sorts_after(&self, site: &Site) -> bool {
        site.name() < self.name()
    }

    pub fn configure(&mut self, config: PeerConfig, site: &mut Site) {
        if config != self.config {
            self.config = config.clone();
            site.command(Command::SetPeer(self.id, config));
        }
    }

    pub fn learn(&mut self, site: &mut Site) {
        let learned = routing::learn(&self.announced, &self.settings, &site.settings);
        site.routes_changed |= learned != self.learned;
        self.learned = learned;
    }

    /// Why one of the two sites will not key `channel`.
    pub fn refusal(&self, channel: &Channel, site: &Site) -> Option<String> {
        let stated = site.stance.refused.get(&channel.name).or(self.refused.get(&channel.name));
        let revoked = |certificate| site.credentials().is_revoked(certificate, &channel.name);
        let paths = &self.config.paths;
        if self.certificate.as_ref().is_some_and(revoked) {
            Some(format!("it is revoked for {}", self.name()))
        } else if !paths.is_empty() && !paths.iter().any(|path| path.carries(channel)) {
            Some("no path may carry it".into())
        } else {
            stated.map(|why| why.0.clone())
        }
    }

    pub fn is_revoked(&self, site: &Site) -> bool {
        let revoked = |shown| matches!(site.credentials().recheck(shown, site.now.wall), Err(Refusal::Revoked(_)));
        match site.credentials().is_authority() {
            true => site.papers.revoked.contains(self.name()),
            false => self.certificate.as_ref().is_some_and(revoked),
        }
    }

    pub fn note_time(&mut self, time_ms: u64, site: &Site) {
        self.skew_ms = Some(time_ms.wrapping_sub(site.now.unix_ms()).cast_signed());
    }

    pub fn run(&mut self, errand: Errand, job: Job, site: &mut Site) {
        self.errands += 1;
        site.output(Output::Keep(errand, job));
    }

    /// Ends all dealings with the peer.
    pub fn dismiss(&mut self, reason: &str, site: &mut Site) {
        if let Some(link) = self.link.take() {
            link.send(Message::Close { reason: Text(reason.into()), for_good: true }, site);
            site.output(Output::Close(link.id));
        }
        self.dialler.stop(self.id, site);
        self.keys.drop_all(site);
        self.labels.clear(site);
        site.command(Command::RemovePeer(self.id));
    }

    fn close(&mut self, reason: &str, site: &mut Site) {
        if let Some(link) = self.link.take() {
            link.send(Message::Close { reason: Text(reason.into()), for_good: false }, site);
            self.lose(link, format!("the link is closed: {reason}"), site);
        }
    }

    fn lose(&mut self, link: Link, why: String, site: &mut Site) {
        site.output(Output::Close(link.id));
        if link.outdated {
            return tracing::debug!(peer = self.name(), "{why}");
        }
        match &link.attempt {
            Some(attempt) if link.rounds.table.is_none() => {
                self.dialler.fail(attempt, &Failure::Refused(why.clone()), site)
            }
            None if !self.sorts_after(site) => self.dialler.hold(site.now.mono + DEFERENCE),
            _ => self.dialler.hold(site.now.mono + REDIAL_PAUSE),
        }
        self.complain(why, site);
    }

    pub fn complain(&mut self, error: String, site: &Site) {
        if self.complaints.is_news(&error, site.now.mono) {
            tracing::warn!(peer = self.name(), "{error}");
        }
        self.last_error = Some(error);
    }
}

/// What to tell a site whose request failed. This machine's own troubles are not its business.
pub(crate) fn denial(error: &plait_pki::Error) -> Text {
    match error {
        plait_pki::Error::Refused(refusal) => Text(refusal.to_string()),
        _ => Text("the authority has a fault of its own; see its log".into()),
    }
}
