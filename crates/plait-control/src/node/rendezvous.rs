//! A hub's part in direct links: it tells each end where it sees the other, and relays what they say until they meet.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use plait_core::{api::Feature, policy::route::PeerId};
use plait_pki::Name;

use super::{LinkId, Node, io::Output, peer::Peer};
use crate::message::{Message, Text};

/// What one member may send another in each period. A link takes about a tenth of it.
const ALLOWANCE: usize = 256 << 10;
const PERIOD: Duration = Duration::from_secs(30);
const MESSAGE_COST: usize = 512;

/// The bytes that a member has sent each of the others in the present period, and when that ends.
#[derive(Default)]
pub(super) struct Relayed(BTreeMap<PeerId, usize>, Option<Instant>);

impl Relayed {
    fn charge(&mut self, receiver: PeerId, bytes: usize, now: Instant) -> Option<()> {
        if self.1.is_none_or(|end| end <= now) {
            *self = Self(BTreeMap::new(), Some(now + PERIOD));
        }
        let spent = self.0.entry(receiver).or_default();
        (*spent + bytes <= ALLOWANCE).then(|| *spent += bytes)
    }
}

impl Node {
    pub(super) fn handle_observed(&mut self, member: PeerId, address: SocketAddr) {
        let is_on = self.site.settings.is_hub;
        if let Some(link) = self.peers.get_mut(&member).and_then(|peer| peer.link.as_mut()).filter(|_| is_on) {
            link.observed = Some(address);
            link.send(Message::Observed { address }, &mut self.site);
        }
    }

    /// The sender's name and address are the hub's own findings, whatever the message says.
    pub(super) fn pass_on(&mut self, from: LinkId, message: Message) -> Option<()> {
        let sender = self.peers.get(&from.peer)?;
        let (site, address) = (sender.name().parse::<Name>().ok()?, sender.link.as_ref()?.observed);
        let (to, message) = match message {
            Message::Meet { site: to, attempt, .. } => (to, Message::Meet { site, attempt, address: Some(address?) }),
            Message::Unmet { site: to, reason } => (to, Message::Unmet { site, reason }),
            Message::Relay { site: to, segment } => (to, Message::Relayed { site, segment }),
            _ => return None,
        };
        let size = if let Message::Relayed { segment, .. } = &message { segment.len() } else { 0 };
        let (account, now) = (self.id(&to).unwrap_or(from.peer), self.site.now.mono);
        self.peers.get_mut(&from.peer)?.relayed.charge(account, size + MESSAGE_COST, now)?;
        let receiver = self.id(&to).and_then(|id| self.peers.get(&id));
        let is_unmanaged = receiver.is_some_and(|peer| peer.managed == Some(false));
        let takes_part = |peer: &&Peer| self.site.settings.mesh == Some(true) && peer.features.has(Feature::Mesh);
        match receiver.filter(takes_part).filter(|_| !is_unmanaged).and_then(|peer| self.link(peer.id).ok()) {
            Some(link) => self.site.output(Output::Send(link, message)),
            None if matches!(message, Message::Meet { .. }) => {
                let reason = match is_unmanaged {
                    true => format!("{to} is not managed"),
                    false => format!("{} has no link with {to}, or has `mesh = false`", self.site.name()),
                };
                self.site.output(Output::Send(from, Message::Unmet { site: to, reason: Text(reason) }));
            }
            None => {}
        }
        Some(())
    }
}
