//! When a path's channels need carriers, and keeping them.

use std::time::{Duration, Instant};

use plait_core::policy::route::Routes;

use super::Path;
use crate::{Carrier, carrier::Connection, context::Context, receive::Line};
use plait_core::api::{Event, Transport};

/// How long UDP may go unanswered before TCP is tried, and must work again before the carriers close.
const UDP_PATIENCE: Duration = Duration::from_secs(1);
const UDP_PROVEN: Duration = Duration::from_secs(5);
/// Carriers that answer nothing for this long are dialled anew.
const TCP_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const MAX_RETRY: Duration = Duration::from_secs(15);
const MAX_METERED_RETRY: Duration = Duration::from_secs(300);

/// One channel's carrier, or the want of one.
pub(super) struct Carried {
    pub channel: String,
    connection: Option<Connection>,
    /// When to ask for a connection, and the wait after that.
    ask: (Instant, Duration),
}

impl Carried {
    /// New keys show that the peer is there, so a long wait ends.
    pub fn retry(&mut self, now: Instant) {
        if self.ask.1 > 2 * FIRST_RETRY {
            self.ask = (now, FIRST_RETRY);
        }
    }
}

impl Path {
    pub fn carry(&mut self, channel: &str, carrier: Box<Carrier>, cx: &Context, now: Instant) {
        match Connection::new(carrier, self.role.peer, &cx.poller, now) {
            Ok(connection) => {
                let carried = self.carried(channel, now);
                (carried.connection, carried.ask) = (Some(connection), (now + FIRST_RETRY, FIRST_RETRY));
                self.tcp.monitor.retry(now);
            }
            Err(error) => self.error = Some(format!("cannot use a TCP connection: {error}")),
        }
    }

    /// False if a carrier has ended.
    pub fn serve_carriers(&mut self, line: &mut Line, routes: &Routes, cx: &Context) -> bool {
        let mut well = true;
        for carried in &mut self.carried {
            well &=
                carried.connection.take_if(|connection| connection.serve(line, routes, &cx.poller).is_err()).is_none();
        }
        well
    }

    pub(super) fn tries_udp(&self) -> bool {
        self.config.transport != Transport::Tcp
    }

    pub(super) fn carrier(&self, lane: usize) -> Option<&Connection> {
        self.carried.iter().find(|carried| carried.channel == self.lanes[lane].channel)?.connection.as_ref()
    }

    /// Writes what the outbox holds to a lane's carrier, and says whether that worked.
    pub(super) fn write_carrier(&mut self, lane: usize, cx: &Context) -> bool {
        self.carried.iter_mut().find(|carried| carried.channel == self.lanes[lane].channel).is_some_and(|carried| {
            carried.connection.take_if(|connection| connection.write(cx.outbox.bytes(), &cx.poller).is_err());
            carried.connection.is_some()
        })
    }

    /// Opens and closes carriers. Returns when to look again.
    pub(super) fn watch_carriers(&mut self, cx: &Context, now: Instant) -> Option<Instant> {
        let (udp_up, tcp) = (self.udp.monitor.is_up(), &self.tcp.monitor);
        if !tcp.is_up() && now >= tcp.since() + TCP_PATIENCE {
            for carried in &mut self.carried {
                carried.connection.take_if(|connection| now >= connection.since + TCP_PATIENCE);
            }
        }
        if !self.role.dials {
            return None;
        }
        if self.config.transport == Transport::Udp || (udp_up && now >= self.udp_changed + UDP_PROVEN) {
            self.carried.clear();
            return None;
        }
        let wanted_from = self.udp_changed + UDP_PATIENCE + self.udp.monitor.rtt().unwrap_or_default();
        if udp_up || (self.tries_udp() && now < wanted_from) {
            return (!udp_up).then_some(wanted_from);
        }
        let (peer, longest) =
            (self.role.peer, if self.config.metered && self.standby { MAX_METERED_RETRY } else { MAX_RETRY });
        let keyed = self.channels.iter().filter_map(|lanes| Some(self.lanes[*lanes.keyed.first()?].channel.clone()));
        let mut due = None::<Instant>;
        for channel in keyed.collect::<Vec<_>>() {
            let path = self.config.name.clone();
            let Carried { connection: None, ask, .. } = self.carried(&channel, now) else { continue };
            if now >= ask.0 {
                *ask = (now + ask.1, (ask.1 * 2).min(longest));
                cx.emit(Event::WantCarrier { peer, path, channel });
            }
            due = Some(due.map_or(ask.0, |due| due.min(ask.0)));
        }
        due
    }

    fn carried(&mut self, channel: &str, now: Instant) -> &mut Carried {
        let index = self.carried.iter().position(|carried| carried.channel == channel).unwrap_or_else(|| {
            self.carried.push(Carried { channel: channel.to_owned(), connection: None, ask: (now, FIRST_RETRY) });
            self.carried.len() - 1
        });
        &mut self.carried[index]
    }
}
