//! One link: whether it still works, and what has been sent on it.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use plait_pki::{Caller, Certificate, Proof};
use zeroize::Zeroizing;

use super::{
    gossip::{Gossip, share_directory},
    io::{Attempt, Candidate, LinkId, Output},
    local::LocalSite,
    round::Rounds,
    time::Alarm,
};
use crate::{
    failure::{LinkFailure, LinkFailureKind},
    message::{Message, PathAnnouncement, SiteState},
};

/// How long a ping, and anything that takes the peer some work, may go unanswered before a second link is tried.
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// How much longer before the link is given up. A queue is never this deep.
const DEAD_TIMEOUT: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// How long a site whose certificate has lapsed has to renew it and dial again.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A site that has renewed has its links replaced about this far apart.
const REPLACEMENT_SPACING: Duration = Duration::from_secs(1);

pub(super) struct Link {
    pub id: LinkId,
    pub role: Role,
    /// `None` unless this site dialled.
    pub attempt: Option<Attempt>,
    pub secret: Zeroizing<[u8; 32]>,
    pub instance: u32,
    pub remote: IpAddr,
    /// `None` if the peer's certificate has lapsed, so that it may only renew.
    pub certificate: Option<Certificate>,
    pub theirs: Option<SiteState>,
    pub rounds: Rounds,
    /// Whether a new link is wanted or on its way, so that the end of this one is no news.
    pub outdated: bool,
    /// When the oldest unanswered message times out.
    pub answer_due: Option<Instant>,
    pub heard: Instant,
    pinged: Option<Instant>,
    /// How many have been sent, and how many of those answered.
    pings: u64,
    pongs: u64,
    opened: Instant,
    pub own: Certificate,
    /// Once this site has a later certificate than `own`: when to have the link replaced.
    replace_at: Option<Instant>,
    pub proof: Proof,
    pub shares_directory: bool,
    /// On a hub: where the peer's port for direct links was last seen.
    pub observed: Option<SocketAddr>,
    /// Whether the peer has said on this link what it cannot reach.
    pub has_told_reach: bool,
    pub sent: Sent,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Dials,
    Listens,
    /// On a direct link, the name that sorts first takes the dialler's part in TLS and in rounds.
    Leads,
    Follows,
}

/// What this side has said so far.
#[derive(Default)]
pub(super) struct Sent {
    pub state: Option<SiteState>,
    pub paths: Option<Vec<PathAnnouncement>>,
    pub gossip: Gossip,
    /// Whether the peer knows what this hub cannot reach.
    pub reach: bool,
    /// Whether the store has been told that the peer has moved to a new CA.
    pub moved: bool,
}

impl Link {
    /// `None` for a stranger.
    pub fn new(id: LinkId, candidate: Candidate, site: &LocalSite) -> Option<Self> {
        let Candidate { caller, own, hello, secret, attempt, remote, .. } = candidate;
        let (certificate, proof) = match caller {
            Caller::Member(member) => (Some(member.certificate().clone()), member.proof()),
            Caller::Lapsed(lapsed) => (None, lapsed.proof()),
            Caller::Stranger => return None,
        };
        Some(Self {
            id,
            role: if attempt.is_some() { Role::Dials } else { Role::Listens },
            attempt,
            secret,
            instance: hello.instance,
            remote,
            certificate,
            theirs: None,
            rounds: Rounds::default(),
            outdated: false,
            answer_due: None,
            heard: site.now.mono,
            pinged: None,
            pings: 0,
            pongs: 0,
            opened: site.now.mono,
            own,
            replace_at: None,
            proof,
            shares_directory: share_directory(&hello.features, site),
            observed: None,
            has_told_reach: false,
            sent: Sent::default(),
        })
    }

    pub fn dials(&self) -> bool {
        matches!(self.role, Role::Dials | Role::Leads)
    }

    /// The path that this site dialled it on.
    pub fn path(&self) -> Option<&str> {
        self.attempt.as_ref().map(|attempt| attempt.path.name.as_str())
    }

    pub fn is_unresponsive(&self, site: &LocalSite) -> bool {
        self.answer_due.is_some_and(|at| at <= site.now.mono)
    }

    pub fn send(&self, message: Message, site: &mut LocalSite) {
        match self.role {
            Role::Dials | Role::Listens => site.output(Output::Send(self.id, message)),
            Role::Leads | Role::Follows => site.relayed.entry(self.id.peer).or_default().push(message),
        }
    }

    /// Sends a message that the peer must answer.
    pub fn ask(&mut self, message: Message, site: &mut LocalSite) {
        let timeout = if matches!(message, Message::Ping { .. }) { PING_TIMEOUT } else { REQUEST_TIMEOUT };
        self.answer_due.get_or_insert(site.now.mono + timeout);
        self.send(message, site);
    }

    /// Finds out whether the link still works. An idle link is otherwise left to TCP's keepalives, which cost less.
    pub fn ping(&mut self, site: &mut LocalSite) {
        if self.pinged.is_none_or(|at| site.now.mono >= at + PING_INTERVAL) {
            self.pinged = Some(site.now.mono);
            self.ping_now(site);
        }
    }

    /// Returns the ping's number, for [`Self::has_answered`].
    pub fn ping_now(&mut self, site: &mut LocalSite) -> u64 {
        self.ask(Message::Ping { time_ms: site.now.unix_ms() }, site);
        self.pings += 1;
        self.pings
    }

    pub fn handle_pong(&mut self) {
        self.pongs = self.pings.min(self.pongs + 1);
    }

    pub fn has_answered(&self, ping: u64) -> bool {
        self.pongs >= ping
    }

    /// Pings a link that has fallen silent while more is expected of it.
    pub fn ping_if_silent(&mut self, site: &mut LocalSite, alarm: &mut Alarm) {
        let due = (self.heard + PING_TIMEOUT).max(self.pinged.map_or(self.heard, |at| at + PING_INTERVAL));
        if alarm.passed(due, site.now) {
            self.ping(site);
        }
    }

    /// A hub's links take turns while its old certificate is good, so that its members do not all dial at once.
    pub fn is_due_for_new_certificate(&mut self, site: &mut LocalSite, alarm: &mut Alarm) -> bool {
        let others = site.settings.peers.len().saturating_sub(1) as u32;
        let spread =
            (REPLACEMENT_SPACING * others).min(site.expiry(&self.own).saturating_duration_since(site.now.mono) / 4);
        let due = *self.replace_at.get_or_insert_with(|| site.any_time_within(spread));
        site.credentials().recheck(&self.own, site.now.wall).is_err() || alarm.passed(due, site.now)
    }

    /// Whether the link may stand.
    pub fn check(&self, site: &LocalSite, alarm: &mut Alarm) -> Result<(), LinkFailure> {
        match &self.certificate {
            Some(certificate) => {
                site.credentials()
                    .recheck(certificate, site.now.wall)
                    .map_err(|refusal| LinkFailure::new(LinkFailureKind::Certificate, refusal))?;
                alarm.passed(site.expiry(certificate), site.now);
            }
            None if alarm.passed(self.opened + RENEWAL_TIMEOUT, site.now) => {
                return Err(LinkFailure::new(
                    LinkFailureKind::Certificate,
                    "the certificate has expired, and was not renewed",
                ));
            }
            None => {}
        }
        match self.answer_due {
            Some(at) if alarm.passed(at, site.now) && alarm.passed(at + DEAD_TIMEOUT, site.now) => {
                Err(LinkFailure::new(LinkFailureKind::Unreachable, "no answer"))
            }
            _ => Ok(()),
        }
    }
}
