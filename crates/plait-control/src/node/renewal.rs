//! When a site asks for new certificates, or the authority issues its own.

use std::time::{Duration, Instant};

use super::{
    io::{Output, Requester},
    local::LocalSite,
    peer::Peer,
    time::{Alarm, Now, backoff},
};
use crate::store::StoreRequest;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The authority's clock dates a certificate, so a site whose own runs ahead may find every new one due for renewal.
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);
/// How often the authority looks whether the revocation list needs signing again.
const MAINTAIN_EVERY: Duration = Duration::from_secs(60 * 60);

pub(super) struct Renewal {
    pub deadline: Option<Instant>,
    not_before: Instant,
    maintain_at: Instant,
    /// Since the certificates were last good.
    attempts: u32,
    unanswered: bool,
}

impl Renewal {
    pub fn new(now: Now) -> Self {
        let maintain_at = now.mono + MAINTAIN_EVERY;
        Self { deadline: None, not_before: now.mono, maintain_at, attempts: 0, unanswered: false }
    }

    /// Something has changed that may make an attempt succeed.
    pub fn reset_backoff(&mut self, now: Now) {
        (self.not_before, self.attempts) = (now.mono, 0);
    }

    /// A request that was on its way may have gone with the old link.
    pub fn relinked(&mut self, now: Now) {
        if self.unanswered {
            self.reset_backoff(now);
        }
    }

    pub fn answered(&mut self) {
        self.unanswered = false;
    }

    pub fn advance(&mut self, authority: Option<&mut Peer>, site: &mut LocalSite) {
        let (now, mut alarm) = (site.now, Alarm::default());
        let channels = || site.table.iter().flat_map(|table| table.channels()).map(|channel| channel.name.as_str());
        let mut due = now.at(site.credentials().renew_at(channels(), now.wall));
        if site.credentials().is_authority() {
            due = due.min(self.maintain_at);
        }
        if !alarm.passed(due, now) {
            self.reset_backoff(now);
        } else if alarm.passed(self.not_before, now) {
            let asked = match authority.filter(|peer| peer.link.is_some()) {
                Some(peer) => {
                    peer.ask_store(
                        Requester::Peer(peer.id),
                        StoreRequest::PrepareRenewal(channels().map(str::to_owned).collect()),
                        site,
                    );
                    true
                }
                None if site.credentials().is_authority() => {
                    site.output(Output::Store(Requester::Own, StoreRequest::Maintain));
                    true
                }
                None => false,
            };
            if asked {
                self.attempts += 1;
                self.unanswered = true;
                self.not_before = now.mono + backoff(FIRST_PAUSE, self.attempts, LONGEST_PAUSE);
                self.maintain_at = now.mono + MAINTAIN_EVERY;
                alarm.passed(self.not_before, now);
            }
        }
        self.deadline = alarm.0;
    }
}
