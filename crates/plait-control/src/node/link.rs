//! One link, and the messages that pass over it.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use plait_core::{
    api::{MAX_PATHS, PathConfig, PeerConfig},
    policy::table::MAX_CHANNELS,
};
use plait_pki::{Caller, Certificate, Proof};
use zeroize::Zeroizing;

use super::{Alarm, Attempt, Candidate, Errand, LinkId, Output, peer::Peer, rekey::Rounds, site::Site};
use crate::{
    keeper::Job,
    message::{MAX_ROUTES, Message, Path, Stance},
};

/// How long a ping, and anything that takes the peer some work, may go unanswered before a second link is tried.
const PING_PATIENCE: Duration = Duration::from_secs(1);
const WORK_PATIENCE: Duration = Duration::from_secs(3);
/// How much longer before the link is given up. A queue is never this deep.
const DEAD_AFTER: Duration = Duration::from_secs(30);
const PING_PAUSE: Duration = Duration::from_secs(3);
/// How long a site whose certificate has lapsed has to renew it and dial again.
const LAPSED_LIMIT: Duration = Duration::from_secs(30);
/// The most jobs that one peer may have waiting for the store.
const MAX_ERRANDS: usize = 64;

/// Why a link must close.
pub(super) type Fault = String;

pub(super) struct Link {
    pub id: LinkId,
    /// `None` if the peer dialled.
    pub attempt: Option<Attempt>,
    pub secret: Zeroizing<[u8; 32]>,
    pub instance: u32,
    /// `None` if the peer's certificate has lapsed, so that it may only renew.
    pub certificate: Option<Certificate>,
    pub theirs: Option<Stance>,
    pub rounds: Rounds,
    /// Whether a new link is wanted or on its way, so that the end of this one is no news.
    pub outdated: bool,
    /// When the peer's silence starts to be suspicious.
    doubt_at: Option<Instant>,
    pinged: Option<Instant>,
    opened: Instant,
    own: Certificate,
    proof: Proof,
    told: Told,
}

/// What this side has said so far.
#[derive(Default)]
struct Told {
    stance: Option<Stance>,
    paths: Option<Vec<Path>>,
    routes: Option<Arc<BTreeSet<IpNet>>>,
    table: u64,
    revocations: Vec<u64>,
}

impl Link {
    /// `None` for a stranger.
    pub fn new(id: LinkId, candidate: Candidate, site: &Site) -> Option<Self> {
        let Candidate { caller, own, hello, secret, attempt } = candidate;
        let (certificate, proof) = match caller {
            Caller::Member(member) => (Some(member.certificate().clone()), member.proof()),
            Caller::Lapsed(lapsed) => (None, lapsed.proof()),
            Caller::Stranger => return None,
        };
        Some(Self {
            id,
            attempt,
            secret,
            instance: hello.instance,
            certificate,
            theirs: None,
            rounds: Rounds::default(),
            outdated: false,
            doubt_at: None,
            pinged: None,
            opened: site.now.mono,
            own,
            proof,
            told: Told::default(),
        })
    }

    pub fn dials(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn is_doubtful(&self, site: &Site) -> bool {
        self.doubt_at.is_some_and(|at| at <= site.now.mono)
    }

    pub fn send(&self, message: Message, site: &mut Site) {
        site.output(Output::Send(self.id, message));
    }

    /// Sends a message that the peer must answer.
    pub fn ask(&mut self, message: Message, site: &mut Site) {
        let patience = if matches!(message, Message::Ping { .. }) { PING_PATIENCE } else { WORK_PATIENCE };
        self.doubt_at.get_or_insert(site.now.mono + patience);
        self.send(message, site);
    }

    /// Finds out whether the link still works. An idle link is otherwise left to TCP's keepalives, which cost less.
    pub fn ping(&mut self, site: &mut Site) {
        if self.pinged.is_none_or(|at| site.now.mono >= at + PING_PAUSE) {
            self.pinged = Some(site.now.mono);
            self.ask(Message::Ping { time_ms: site.now.unix_ms() }, site);
        }
    }

    /// Whether the link may stand.
    pub fn check(&self, site: &Site, alarm: &mut Alarm) -> Result<(), Fault> {
        match &self.certificate {
            Some(certificate) => {
                site.credentials().recheck(certificate, site.now.wall).map_err(|refusal| refusal.to_string())?;
                alarm.passed(site.lapses(certificate), site.now);
            }
            None if alarm.passed(self.opened + LAPSED_LIMIT, site.now) => {
                return Err("the certificate has expired, and was not renewed".into());
            }
            None => {}
        }
        match self.doubt_at {
            Some(at) if alarm.passed(at, site.now) && alarm.passed(at + DEAD_AFTER, site.now) => {
                Err("no answer".into())
            }
            _ => Ok(()),
        }
    }

    /// Passes on the table and the revocations, if the peer lacks them.
    pub fn gossip(&mut self, site: &mut Site) {
        let Some(theirs) = &self.theirs else { return };
        let (credentials, ours) = (site.credentials().clone(), site.stance.clone());
        // A list with a lower number is worth showing too: after a restore, it may say more than a newer one.
        if self.told.revocations != ours.revocations && !ours.revocations.iter().all(|n| theirs.revocations.contains(n))
        {
            self.send(Message::Revocations { documents: credentials.revocations() }, site);
        }
        if let Some(table) = credentials.table().filter(|_| ours.stored > theirs.stored.max(self.told.table)) {
            self.send(Message::Table { document: table.document().clone() }, site);
        }
        (self.told.table, self.told.revocations) = (ours.stored, ours.revocations);
    }
}

impl Peer {
    /// Tells the peer whatever has changed.
    pub(super) fn advance_link(&mut self, link: &mut Link, site: &mut Site, alarm: &mut Alarm) -> Result<(), Fault> {
        // Before the check, so that a site learns of its own revocation.
        link.gossip(site);
        link.check(site, alarm)?;
        if link.own != *site.credentials().certificate() {
            (link.own, link.outdated) = (site.credentials().certificate().clone(), true);
            if !link.dials() {
                link.send(Message::Redial, site);
            }
        }
        if link.certificate.is_none() {
            return Ok(());
        }
        if link.dials() && !link.rounds.is_busy() {
            let paths = Some(self.dialler.for_peer());
            if link.told.paths != paths {
                link.send(Message::Paths { paths: self.dialler.for_peer() }, site);
                link.told.paths = paths;
            }
        }
        if link.told.stance.as_ref() != Some(&site.stance) {
            link.told.stance = Some(site.stance.clone());
            link.rounds.retry_now();
            link.send(Message::Stance(site.stance.clone()), site);
        }
        if !link.told.routes.as_ref().is_some_and(|told| Arc::ptr_eq(told, &site.announcement)) {
            link.told.routes = Some(site.announcement.clone());
            let others = site.announcement.iter().filter(|route| !self.settings.routes.contains(route));
            link.send(Message::Routes { routes: others.copied().take(MAX_ROUTES).collect() }, site);
        }
        self.advance_rounds(link, site, alarm)?;
        link.check(site, alarm)
    }

    pub(super) fn hear(&mut self, message: Message, link: &mut Link, site: &mut Site) -> Result<(), Fault> {
        link.doubt_at = None;
        if self.errands > MAX_ERRANDS {
            return Err("too many requests at once".into());
        }
        let from_authority = site.credentials().authority() == self.name();
        match message {
            Message::Ping { time_ms } => {
                self.note_time(time_ms, site);
                link.send(Message::Pong { time_ms: site.now.unix_ms() }, site);
            }
            Message::Pong { time_ms } => self.note_time(time_ms, site),
            Message::Redial => link.outdated = true,
            Message::Renew { request } => {
                self.run(Errand::Renewal(self.id), Job::Renew(link.proof.clone(), request), site)
            }
            _ if link.certificate.is_none() => {}

            // A grant can add a CA, so only the authority may give one.
            Message::Granted { grant } if from_authority => self.run(Errand::Peer(self.id), Job::Install(grant), site),
            Message::Denied { reason } => self.complain(format!("renewal was refused: {}", reason.0), site),
            Message::Table { document } if document.number() > site.stance.stored => {
                self.run(Errand::Peer(self.id), Job::KeepTable(document), site);
            }
            Message::Revocations { documents } => {
                self.run(Errand::Peer(self.id), Job::KeepRevocations(documents), site)
            }
            Message::Stance(stance) => self.hear_stance(stance, link, site)?,
            Message::Paths { paths } if !link.dials() => self.hear_paths(paths, link, site)?,
            Message::Routes { routes } if routes.len() > MAX_ROUTES => return Err("too many routes".into()),
            Message::Routes { routes } => {
                self.announced = routes;
                self.learn(site);
            }
            Message::Rekey { channels } => channels.iter().for_each(|name| self.keys.hasten(Some(name), site.now.mono)),
            Message::Offer { .. }
            | Message::Decline
            | Message::Answer(_)
            | Message::Finish(_)
            | Message::Done(_)
            | Message::Switched => self.handle_round(message, link, site)?,
            _ => {}
        }
        Ok(())
    }

    fn hear_stance(&mut self, stance: Stance, link: &mut Link, site: &mut Site) -> Result<(), Fault> {
        if stance.refused.len().max(stance.pending.len()).max(stance.revocations.len()) > MAX_CHANNELS {
            return Err("an oversized stance".into());
        }
        // Under a newer table, the channel's present keys serve until the switch.
        if link.rounds.table == Some(stance.table) {
            stance.refused.keys().for_each(|channel| self.keys.drop_channel(channel, site));
        }
        self.refused = stance.refused.clone();
        link.theirs = Some(stance);
        link.rounds.retry_now();
        Ok(())
    }

    fn hear_paths(&mut self, paths: Vec<Path>, link: &Link, site: &mut Site) -> Result<(), Fault> {
        let names: BTreeSet<_> = paths.iter().map(|path| &path.name.0).collect();
        if paths.len() > MAX_PATHS || names.len() < paths.len() || link.rounds.is_busy() {
            return Err("a bad list of paths".into());
        }
        let paths = paths.into_iter().map(PathConfig::from).collect();
        self.configure(
            PeerConfig { name: self.name().to_owned(), dials: false, paths, features: Default::default() },
            site,
        );
        Ok(())
    }
}
