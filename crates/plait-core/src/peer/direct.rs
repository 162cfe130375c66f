//! A peer's part in direct links: as the hub that sees a member's port, and as the other end of one.

use std::time::{Duration, Instant};

use super::Peer;
use crate::{
    api::{Event, MAX_LINK_SEGMENT},
    context::Context,
    io::Action,
    path::Path,
    throttle::Throttle,
    wire::headers::Headers,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Far more than a control connection has in flight.
const SEGMENTS_A_SECOND: u32 = 1000;

pub struct DirectState {
    busy_at: Instant,
    segments: Throttle,
}

impl DirectState {
    pub fn new(now: Instant) -> Self {
        Self { busy_at: now, segments: Throttle::new(SEGMENTS_A_SECOND, Duration::from_secs(1)) }
    }
}

impl Peer {
    pub fn is_direct(&self) -> bool {
        self.paths.first().is_some_and(Path::is_direct)
    }

    /// Whether this packet's channel has a path. A fragment's is not known here, so they all count as having none.
    pub fn can_carry(&mut self, packet: &[u8], headers: &Headers) -> bool {
        let has_path = |index: usize| !self.channels[index].active.is_empty();
        self.classifier.as_ref().is_some_and(|classifier| {
            (0..self.channels.len()).all(has_path)
                || headers.fragment.is_none() && has_path(classifier.outbound(packet, headers, &mut self.connections))
        })
    }

    pub fn observe(&mut self, path: &str, anew: bool, cx: &mut Context, now: Instant) {
        let Some(path) = self.paths.iter_mut().find(|it| it.config.name == path) else { return };
        let bind = &path.config.bind;
        if cx.options.listen_port.is_none() || cx.direct_port.as_ref().is_some_and(|bound| anew || bound != bind) {
            cx.direct_port = Some(bind.clone());
            cx.act(Action::Listen(bind.clone()));
        }
        path.observe(cx, now);
    }

    pub fn send_link(&mut self, segment: &[u8], cx: &mut Context, now: Instant) {
        if self.is_direct() && segment.len() <= MAX_LINK_SEGMENT {
            self.paths[0].send_link(segment, cx, now);
        }
    }

    pub(super) fn handle_link(&mut self, segment: &[u8], cx: &mut Context, now: Instant) {
        if self.is_direct() && self.direct.segments.allow(now).is_some() {
            cx.emit(Event::Link { peer: self.id, segment: segment.into() });
        }
    }

    pub(super) fn watch_idleness(&mut self, cx: &mut Context, now: Instant) {
        if !self.is_direct() || self.paths[0].is_busy() {
            self.direct.busy_at = now;
        } else if now >= self.direct.busy_at + IDLE_TIMEOUT {
            self.direct.busy_at += Duration::from_secs(5);
            cx.emit(Event::Idle { peer: self.id });
        }
    }
}
