//! When a packet between a member and the hub may be lost. At any other time it must arrive.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// How long a packet may be on its way, and so how far back a fault reaches.
const IN_FLIGHT: Duration = Duration::from_millis(500);
/// The time to find that a path has died. An idle one is probed once a second, and traffic may return to it meanwhile.
const FAILOVER: Duration = Duration::from_millis(1700);
/// The time to come back on a path that works again: a dial that timed out, a link, a round and a probe.
const RECOVERY: Duration = Duration::from_secs(8);
/// The same for a metered path, which is probed every 20 s.
const METERED_RECOVERY: Duration = Duration::from_secs(28);

#[derive(Default)]
pub struct Excuses {
    pub paths: Vec<PathExcuses>,
    /// When a link or its queue may lose a packet now and then.
    pub lossy: Vec<Range<Instant>>,
}

#[derive(Default)]
pub struct PathExcuses {
    pub metered: bool,
    /// When it could not be used, for a fault of its own or of either site.
    pub faults: Vec<Range<Instant>>,
}

impl Excuses {
    /// Whether traffic may have stopped when a packet was `sent`: a path had just died, or none had been well for long.
    pub fn allow_outage(&self, sent: Instant) -> bool {
        let just_died = |fault: &Range<Instant>| fault.start <= sent + IN_FLIGHT && sent < fault.start + FAILOVER;
        let unwell = |path: &PathExcuses| {
            let recovery = if path.metered { METERED_RECOVERY } else { RECOVERY };
            path.faults.iter().any(|fault| fault.start <= sent + IN_FLIGHT && sent < fault.end + recovery)
        };
        self.paths.iter().flat_map(|path| &path.faults).any(just_died) || self.paths.iter().all(unwell)
    }

    pub fn allow_loss(&self, sent: Instant) -> bool {
        self.lossy.iter().any(|lossy| lossy.start <= sent + IN_FLIGHT && sent < lossy.end + FAILOVER)
    }
}
