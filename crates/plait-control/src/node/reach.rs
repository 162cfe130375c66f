//! What one of several hubs cannot reach, so that its members use another.
//!
//! It is told beside the routes, and not by withdrawing them: a member's guards and the sources that it takes from a hub
//! then stay as they are while sites come and go.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use plait_core::api::Feature;

use super::{Node, local::LocalSite};
use crate::message::{MAX_ROUTES, Message};

/// The least time between two announcements, and how much each peer adds to it.
const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_FOR_EACH: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct Reach {
    /// `None` unless this is one of several hubs, and carries transit.
    pub lost: Option<BTreeSet<IpNet>>,
    pub has_changed: bool,
    not_before: Option<Instant>,
}

impl Reach {
    pub fn start_over(&mut self) {
        *self = Self { has_changed: true, ..Self::default() };
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.not_before.filter(|_| self.has_changed)
    }
}

/// What a new link is told first.
pub(super) fn first_message(site: &LocalSite) -> Option<Message> {
    site.reach.lost.as_ref().map(|lost| Message::Reach { lost: lost.iter().copied().collect(), found: Vec::new() })
}

impl Node {
    pub(super) fn advance_reach(&mut self) {
        let LocalSite { reach, settings, now, .. } = &mut self.site;
        if !reach.has_changed || reach.not_before.is_some_and(|at| now.mono < at) {
            return;
        }
        reach.has_changed = false;
        if reach.lost.is_none() && !(settings.is_hub && settings.transit && settings.has_several_hubs()) {
            return;
        }
        reach.not_before = Some(now.mono + PAUSE + PAUSE_FOR_EACH * self.peers.len() as u32);
        let routes =
            |up: bool| self.peers.values().filter(move |peer| peer.up == up).flat_map(|it| &it.settings.routes);
        let served: BTreeSet<_> = routes(true).collect();
        let lost: BTreeSet<_> =
            routes(false).filter(|route| !served.contains(route)).take(MAX_ROUTES).copied().collect();
        let earlier = reach.lost.replace(lost.clone()).unwrap_or_default();
        let (newly, found) = (Vec::from_iter(&lost - &earlier), Vec::from_iter(&earlier - &lost));
        let changes = (!newly.is_empty() || !found.is_empty()).then_some(Message::Reach { lost: newly, found });
        for peer in self.peers.values_mut().filter(|peer| peer.features.has(Feature::Hubs)) {
            let Some(link) = peer.link.as_mut().filter(|link| link.certificate.is_some()) else { continue };
            let is_told = std::mem::replace(&mut link.sent.reach, true);
            let message = if is_told { changes.clone() } else { first_message(&self.site) };
            message.into_iter().for_each(|message| link.send(message, &mut self.site));
        }
    }
}
