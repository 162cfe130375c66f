//! What the dialler does when UDP is silent: it tries new ports, and falls back to TCP.

use std::time::{Duration, Instant};

use super::Path;
use crate::{
    api::{
        Encapsulation::{Tcp, Udp},
        Event, Transport,
    },
    context::Context,
    io::SocketId,
};

/// How long UDP may go unanswered before TCP is tried, and must work again before the carriers close.
const UDP_TIMEOUT: Duration = Duration::from_secs(1);
const UDP_PROVEN: Duration = Duration::from_secs(5);
/// Carriers that answer nothing for this long are dialled anew.
const TCP_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest waits between attempts at a carrier, and between new source ports.
const MAX_RETRY: Duration = Duration::from_secs(15);
const MAX_METERED_RETRY: Duration = Duration::from_secs(300);
const MAX_REDIAL: Duration = Duration::from_secs(5);
const MAX_METERED_REDIAL: Duration = Duration::from_secs(120);

impl Path {
    pub fn handle_carrier(&mut self, channel: &str, socket: SocketId, cx: &mut Context, now: Instant) {
        self.carriers.insert(channel, socket, cx, now);
        self.liveness.monitor_mut(Tcp).retry(now);
    }

    /// Opens and closes carriers. Returns when to look again.
    pub(super) fn poll_carriers(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        let (udp, tcp) = (self.liveness.monitor(Udp), self.liveness.monitor(Tcp));
        if !tcp.is_up() && now >= tcp.since() + TCP_TIMEOUT {
            self.carriers.close(|_, carrier| now >= carrier.since + TCP_TIMEOUT, cx);
        }
        if !self.peer.dials {
            return None;
        }
        if self.config.transport == Transport::Udp || (udp.is_up() && now >= self.liveness.udp_changed + UDP_PROVEN) {
            self.carriers.retain(|_| false, cx);
            return None;
        }
        let wanted_from = self.liveness.udp_changed + UDP_TIMEOUT + udp.rtt().unwrap_or_default();
        if udp.is_up() || (self.tries_udp() && now < wanted_from) {
            return (!udp.is_up()).then_some(wanted_from);
        }
        let (longest, mut due) = (if self.activity.standby { MAX_METERED_RETRY } else { MAX_RETRY }, None);
        for lane in self.channels.iter().filter_map(|lanes| lanes.keyed.first()) {
            let channel = &self.lanes[*lane].channel;
            if self.carriers.get(channel).is_some() {
                continue;
            }
            let retry = self.carriers.retry(channel, now);
            if retry.poll(longest, now) {
                cx.emit(Event::WantCarrier {
                    peer: self.peer.id,
                    path: self.config.name.clone(),
                    channel: channel.clone(),
                });
            }
            due = Some(retry.due.min(due.unwrap_or(retry.due)));
        }
        due
    }

    /// On silence the dialler tries new source ports, and has the name resolved again.
    pub(super) fn poll_redial(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        let unconnected = self.tries_udp() && self.lanes.iter().any(|lane| lane.socket.is_none());
        let silent = !self.is_up() || (self.tries_udp() && !self.liveness.monitor(Udp).is_up());
        if !self.peer.dials || !(silent || unconnected) || self.lanes.iter().all(|lane| lane.sealer.is_none()) {
            return None;
        }
        if !self.redial.poll(if self.config.metered { MAX_METERED_REDIAL } else { MAX_REDIAL }, now) {
            return Some(self.redial.due);
        }
        if silent {
            self.reconnect(cx, now);
        } else {
            self.connect_lanes(cx);
        }
        if !self.is_up() {
            cx.emit(Event::Silent { peer: self.peer.id, path: self.config.name.clone() });
        }
        Some(now)
    }
}
