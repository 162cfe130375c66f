//! A direct link between two members, from their meeting to its end.
//!
//! ```text
//! Opening ---> Up ---> Ending ---> gone
//!    '--------------------^
//! ```
//! While it opens, its control connection goes through a hub, and so does its traffic. While it ends, its traffic is back
//! on a hub, and what the other end has already sent is still taken. So no packet is lost in either move.

mod connection;
mod handover;
mod terms;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use plait_core::policy::route::PeerId;
use plait_pki::Name;

pub use self::terms::Uplink;
use super::state::Peer;
use crate::{
    failure::{LinkFailure, LinkFailureKind::Unreachable},
    message::{Message, PathAnnouncement, Text},
    node::{local::LocalSite, session::Session, time::Alarm},
};

/// For the handshakes, and from there for the path.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
const PUNCH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a path that has died may take to return, while a hub does its work.
const DOWN_TIMEOUT: Duration = Duration::from_secs(3);
const LINGER: Duration = Duration::from_secs(3);

pub struct Direct {
    name: Name,
    meeting: Meeting,
    /// `None` once it has failed.
    session: Option<Session>,
    /// While a session that replaces an earlier one has yet to give a link: when to greet next, and to give up.
    reopening: Option<(Instant, Instant)>,
    stage: Stage,
    /// When it first came up, and since when it has been down again.
    pub up_since: Option<Instant>,
    down_since: Option<Instant>,
    /// What the other end's uplink allows or, if that end leads, what both do.
    terms: Option<PathAnnouncement>,
}

/// What two members have learnt through a hub.
pub struct Meeting {
    pub hub: PeerId,
    pub session: u32,
    pub uplink: Uplink,
    /// Where the hub saw this site.
    pub own: SocketAddr,
    /// Where it saw the other, and then what the directory lists.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening { until: Instant, is_keyed: bool },
    Up,
    Ending { until: Instant },
}

impl Direct {
    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Ending { .. })
    }
}

impl Peer {
    pub fn new_direct(id: PeerId, name: Name, meeting: Meeting, site: &mut LocalSite) -> Self {
        let mut peer = Self::new(id);
        peer.settings.name = name.to_string();
        peer.configure(false, Vec::new(), site);
        let stage = Stage::Opening { until: site.now.mono + OPEN_TIMEOUT, is_keyed: false };
        let direct = Direct {
            name,
            meeting,
            session: None,
            reopening: None,
            stage,
            up_since: None,
            down_since: None,
            terms: None,
        };
        peer.direct = Some(Box::new(direct));
        peer.open_session(site);
        peer
    }

    pub fn serves_directly(&self) -> bool {
        self.up && self.direct.as_ref().is_some_and(|direct| !direct.is_ending())
    }

    /// The link has come up or gone down.
    pub(super) fn handle_direct_state(&mut self, site: &mut LocalSite) {
        let Some(direct) = &mut self.direct else { return };
        direct.session.iter_mut().for_each(|session| session.stream.resend_now());
        direct.down_since = (!self.up).then_some(site.now.mono);
        if self.up && matches!(direct.stage, Stage::Opening { .. }) {
            (direct.stage, direct.up_since) = (Stage::Up, Some(site.now.mono));
            tracing::info!(event = "direct_up", peer = self.settings.name, "a direct link is up");
        }
    }

    pub(super) fn advance_direct(&mut self, site: &mut LocalSite, alarm: &mut Alarm) {
        let (now, can_send) = (site.now, self.keys.can_send());
        let Some(direct) = &mut self.direct else { return };
        if can_send && matches!(direct.stage, Stage::Opening { is_keyed: false, .. }) {
            direct.stage = Stage::Opening { until: now.mono + PUNCH_TIMEOUT, is_keyed: true };
        }
        direct.reopening.take_if(|_| self.link.is_some() || matches!(direct.stage, Stage::Ending { .. }));
        let why = match direct.stage {
            _ if direct.session.as_ref().is_some_and(Session::is_backed_up) => Some("the peer does not read"),
            _ if direct.reopening.is_some_and(|(_, until)| alarm.passed(until, now)) => {
                Some("the handshake went unanswered")
            }
            Stage::Opening { until, .. } => alarm.passed(until, now).then_some("the handshake went unanswered"),
            Stage::Up => match direct.down_since {
                Some(since) if alarm.passed(since + DOWN_TIMEOUT, now) && !site.hubs.is_empty() => {
                    Some("its path has died")
                }
                _ => None,
            },
            Stage::Ending { .. } => None,
        };
        why.into_iter().for_each(|why| self.end_direct(LinkFailure::new(Unreachable, why), site));
        self.flush_direct(site);
        let Some(direct) = &self.direct else { return };
        direct
            .session
            .iter()
            .filter_map(|session| session.stream.poll_timeout())
            .for_each(|at| _ = alarm.passed(at, now));
        direct.reopening.iter().for_each(|(greet_at, _)| _ = alarm.passed(*greet_at, now));
        if matches!(direct.stage, Stage::Ending { until } if alarm.passed(until, now)) {
            site.ended.insert(self.id);
        }
    }

    pub fn end_direct(&mut self, mut why: LinkFailure, site: &mut LocalSite) {
        let Some(direct) = self.direct.as_mut().filter(|direct| !direct.is_ending()) else { return };
        if let Some(link) = self.link.take() {
            link.send(Message::Close { reason: Text(why.to_string()), for_good: false }, site);
        }
        match direct.stage {
            Stage::Opening { is_keyed: true, .. } => {
                let (own, theirs) = (direct.meeting.own, direct.meeting.addresses[0]);
                why = LinkFailure::new(
                    Unreachable,
                    format!("no UDP passes between this site, seen at {own}, and {theirs}"),
                );
            }
            Stage::Up => tracing::info!(event = "direct_down", peer = self.settings.name, "a direct link ends: {why}"),
            _ => {}
        }
        (direct.stage, self.last_error) = (Stage::Ending { until: site.now.mono + LINGER }, Some(why));
        site.preferences_changed = true;
    }
}
