//! Whether a path is up, and whether over UDP or TCP.

use std::time::{Duration, Instant};

use super::monitor::Monitor;
use crate::api::{
    Encapsulation::{self, Tcp, Udp},
    handover::{self, Reader, Writer},
};

/// UDP that died within this time of coming up must last as long before it is used again.
const UDP_FLAP: Duration = Duration::from_secs(3);

pub struct Liveness {
    monitors: [Monitor; 2],
    /// What data travels in.
    over: Encapsulation,
    /// When the path last came up, and whether it had died before.
    up_since: Option<Instant>,
    died: bool,
    /// When UDP last came up or went down, or first had keys.
    pub udp_changed: Instant,
    udp_was_up: bool,
    udp_flaps: bool,
}

/// What [`Liveness::update`] found.
pub struct Change {
    /// Whether UDP is now up, if that is news.
    pub udp: Option<bool>,
    /// Whether the path came up, went down or changed its encapsulation.
    pub path: bool,
}

impl Liveness {
    pub fn new(random: &mut fastrand::Rng, now: Instant) -> Self {
        Self {
            monitors: [Monitor::new(random.u32(..), now), Monitor::new(random.u32(..), now)],
            over: Udp,
            up_since: None,
            died: false,
            udp_changed: now,
            udp_was_up: false,
            udp_flaps: false,
        }
    }

    pub fn is_up(&self) -> bool {
        self.up_since.is_some()
    }

    pub fn over(&self) -> Encapsulation {
        self.over
    }

    pub fn monitor(&self, over: Encapsulation) -> &Monitor {
        &self.monitors[over as usize]
    }

    pub fn monitor_mut(&mut self, over: Encapsulation) -> &mut Monitor {
        &mut self.monitors[over as usize]
    }

    /// If the path is up after it died: when it will have been well for `failback`, unless that has passed.
    pub fn hold_down(&self, failback: Duration, now: Instant) -> Option<Instant> {
        self.up_since.map(|since| since + failback).filter(|end| self.died && now < *end)
    }

    /// Follows the monitors.
    pub fn update(&mut self, now: Instant) -> Change {
        let udp = self.monitor(Udp).is_up();
        let udp_changed = std::mem::replace(&mut self.udp_was_up, udp) != udp;
        if udp_changed && !udp && self.over == Udp {
            // Idle carriers have probably died with it, and would take seconds to show that.
            self.monitor_mut(Tcp).declare_down(now);
        }
        let tcp = self.monitor(Tcp).is_up();
        if udp_changed {
            self.udp_flaps = if udp { self.udp_flaps } else { now < self.udp_changed + UDP_FLAP };
            self.udp_changed = now;
        }
        let stays_on_tcp = self.over == Tcp && self.udp_flaps && now < self.udp_changed + UDP_FLAP;
        let (up, over) = (udp || tcp, if tcp && (!udp || stays_on_tcp) { Tcp } else { Udp });
        let changed = (self.is_up(), self.over) != (up, over);
        self.died |= changed && !up;
        (self.up_since, self.over) = (up.then(|| self.up_since.unwrap_or(now)), over);
        Change { udp: udp_changed.then_some(udp), path: changed }
    }

    pub fn export(&self, writer: &Writer) -> handover::Liveness {
        handover::Liveness {
            monitors: self.monitors.each_ref().map(|monitor| monitor.export(writer)),
            over_tcp: self.over == Tcp,
            up_since: self.up_since.map(|since| writer.moment(since)),
            died: self.died,
            udp_changed: writer.moment(self.udp_changed),
            udp_flaps: self.udp_flaps,
        }
    }

    pub fn import(state: &handover::Liveness, reader: &Reader<'_>, now: Instant) -> Self {
        Self {
            monitors: state.monitors.each_ref().map(|monitor| Monitor::import(monitor, reader, now)),
            over: if state.over_tcp { Tcp } else { Udp },
            up_since: state.up_since.map(|since| reader.instant(since)),
            died: state.died,
            udp_changed: reader.instant(state.udp_changed),
            udp_was_up: state.monitors[Udp as usize].up,
            udp_flaps: state.udp_flaps,
        }
    }
}
