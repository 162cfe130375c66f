//! Tries each change that the directory makes to a member's own networks or the authority's, and takes back one that
//! cuts the member off: nobody could mend that from afar.
//!
//! A change is confirmed when the authority answers a ping that was sent under it. If it does not, the change is taken
//! back. If that does not help either, the authority is merely away, and the change returns.

use std::time::{Duration, Instant};

use plait_pki::{Credentials, Directory, Name, Site};

use super::{
    io::LinkId,
    link::Link,
    local::LocalSite,
    time::{Alarm, backoff},
};
use crate::settings::Settings;

/// How long the kernel is given to take up new routes.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// The first and the longest pause before a change that failed is tried again.
const RETRY_BACKOFF: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(60 * 60)];
/// Each try takes the site down for a while, and the authority's own restart can explain one failure.
const MAX_TRIES: u32 = 3;

#[derive(Default)]
pub(super) struct Follower {
    /// The networks of this site and the authority, as the directory last had them with the authority in reach.
    pub confirmed: Option<Directory>,
    /// Whether the store has yet to hear of that.
    pub is_unsaved: bool,
    pub deadline: Option<Instant>,
    trial: Option<Trial>,
}

struct Trial {
    change: Directory,
    stage: Stage,
    since: Instant,
    ping: Option<(LinkId, u64)>,
    /// How often taking the change back has helped, and how often not.
    failures: u32,
    absences: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Applied,
    TakenBack,
    /// Taken back, and that has helped.
    Held,
}

impl Follower {
    pub fn new(confirmed: Option<Directory>) -> Self {
        Self { confirmed, ..Self::default() }
    }

    /// The settings to run by. `can_ask` is false if the authority was out of reach already, so that no change is to blame.
    pub fn follow(&mut self, file: &Settings, credentials: &Credentials, can_ask: bool, now: Instant) -> Settings {
        let (followed, change) = (file.in_force(credentials), networks(credentials));
        let is_new = self.trial.as_ref().is_none_or(|trial| trial.change != change);
        if !file.managed || credentials.is_authority() || self.confirmed.as_ref() == Some(&change) {
            self.trial = None;
        } else if self.confirmed.is_none() || (!can_ask && self.trial.is_none()) {
            self.confirm(change);
        } else if is_new {
            self.trial =
                Some(Trial { change, stage: Stage::Applied, since: now, ping: None, failures: 0, absences: 0 });
        }
        let Some(confirmed) = self.confirmed.as_ref().filter(|_| self.trial.is_some()) else { return followed };
        let mut earlier = file.as_confirmed(credentials, confirmed);
        earlier.unconfirmed.withdrawn = self.has_taken_back();
        if self.has_taken_back() { earlier } else { Settings { unconfirmed: earlier.unconfirmed, ..followed } }
    }

    pub fn has_taken_back(&self) -> bool {
        self.trial.as_ref().is_some_and(|trial| trial.stage != Stage::Applied)
    }

    /// Says whether the settings have changed.
    pub fn advance(&mut self, authority: Option<&mut Link>, site: &mut LocalSite) -> bool {
        let (mut alarm, now, before) = (Alarm::default(), site.now, self.has_taken_back());
        self.deadline = None;
        let Some(trial) = &mut self.trial else { return false };
        let pause = |count| backoff(RETRY_BACKOFF[0], count, RETRY_BACKOFF[1]);
        let is_answered = trial.stage != Stage::Held && trial.is_answered(authority, site, &mut alarm);
        let timeout = match trial.stage {
            Stage::Applied if trial.absences > 0 => pause(trial.absences),
            Stage::Applied | Stage::TakenBack => SETTLING_TIME + ANSWER_TIMEOUT,
            Stage::Held => pause(trial.failures),
        };
        let next = match trial.stage {
            Stage::Applied if is_answered => {
                let change = trial.change.clone();
                self.confirm(change);
                return true;
            }
            Stage::TakenBack if is_answered => {
                trial.failures += 1;
                tracing::warn!(event = "taken_back", "a change of routes cut this site off, so it is taken back here");
                Stage::Held
            }
            Stage::Held if trial.failures >= MAX_TRIES => return false,
            _ if !alarm.passed(trial.since + timeout, now) => {
                self.deadline = alarm.0;
                return false;
            }
            Stage::Applied => Stage::TakenBack,
            Stage::TakenBack => {
                trial.absences += 1;
                Stage::Applied
            }
            Stage::Held => {
                trial.absences = 0;
                Stage::Applied
            }
        };
        (trial.stage, trial.since, trial.ping) = (next, now.mono, None);
        self.deadline = Some(now.mono + SETTLING_TIME);
        self.has_taken_back() != before
    }

    fn confirm(&mut self, networks: Directory) {
        (self.confirmed, self.is_unsaved, self.trial) = (Some(networks), true, None);
    }
}

impl Trial {
    /// What comes from the authority proves nothing by itself, since routes decide only what leaves.
    fn is_answered(&mut self, authority: Option<&mut Link>, site: &mut LocalSite, alarm: &mut Alarm) -> bool {
        let Some(link) = authority.filter(|_| alarm.passed(self.since + SETTLING_TIME, site.now)) else { return false };
        match self.ping {
            Some((id, ping)) if id == link.id => link.has_answered(ping),
            _ => {
                self.ping = Some((link.id, link.ping_now(site)));
                false
            }
        }
    }
}

fn networks(credentials: &Credentials) -> Directory {
    let describe = |name: &Name| {
        let Site { address, routes, mappings, former_routes, former_mappings, .. } =
            credentials.directory().get(name)?.clone();
        Some((name.clone(), Site { address, routes, mappings, former_routes, former_mappings, ..Site::default() }))
    };
    Directory([credentials.site(), credentials.authority()].into_iter().filter_map(describe).collect())
}
