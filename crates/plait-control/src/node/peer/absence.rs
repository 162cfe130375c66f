//! On the authority: when an ephemeral site has been away for its time.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use plait_core::{policy::route::PeerId, units::Span};
use plait_pki::Name;

use super::state::Peer;
use crate::node::{local::LocalSite, time::Alarm};

/// The least time that a site has to link after it has joined, or the authority has started or come back into reach.
const LINK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Attendance {
    present: BTreeSet<PeerId>,
    /// Since when some peer has been present.
    since: Option<Instant>,
    /// Those that the store has yet to be asked to remove.
    pub overdue: Vec<Name>,
}

#[derive(Clone, Copy)]
pub struct Absence {
    until: Instant,
    /// Whether it closed its link. One that merely fell silent may be out of reach through the authority's own fault.
    has_left: bool,
}

impl Attendance {
    pub fn leave(&mut self, peer: PeerId) {
        self.present.remove(&peer);
        self.since.take_if(|_| self.present.is_empty());
    }
}

impl Peer {
    pub(super) fn advance_absence(&mut self, site: &mut LocalSite, alarm: &mut Alarm) {
        let now = site.now;
        if self.link.as_ref().is_some_and(|link| !link.is_unresponsive(site)) || self.up {
            site.attendance.present.insert(self.id);
            site.attendance.since.get_or_insert(now.mono);
            return self.absence = None;
        }
        site.attendance.leave(self.id);
        let directory = site.credentials().is_authority().then(|| site.credentials().directory());
        let entry = directory.and_then(|directory| directory.0.get_key_value(self.name()));
        let Some((name, seconds)) = entry.and_then(|(name, entry)| Some((name.clone(), entry.ephemeral?))) else {
            return;
        };
        let has_linked = self.release.is_some();
        let allowed =
            Duration::from_secs(seconds).clamp(if has_linked { Duration::ZERO } else { LINK_TIMEOUT }, Span::MAX);
        let absence = self
            .absence
            .get_or_insert(Absence { until: now.mono + allowed, has_left: has_linked && self.link.is_none() });
        if !alarm.passed(absence.until, now) {
            return;
        }
        let is_in_reach = site.attendance.since.is_some_and(|since| now.mono >= since + LINK_TIMEOUT);
        if absence.has_left || is_in_reach || site.settings.peers.len() == 1 {
            site.attendance.overdue.push(name);
        }
        // Also in case the store fails.
        absence.until = now.mono + LINK_TIMEOUT;
        alarm.passed(absence.until, now);
    }
}
