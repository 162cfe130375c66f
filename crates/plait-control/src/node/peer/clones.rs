//! Tells a site that has restarted from a second machine that runs with its keys.
//!
//! Both show a new instance number while a link stands. So the newcomer waits while that link is pinged: after a restart
//! it is reset or stays silent, and if it answers, two machines are running.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use plait_pki::Caller;

use super::state::Peer;
use crate::node::{
    io::{Candidate, Challenge, NotLinked},
    link::{PING_TIMEOUT, REQUEST_TIMEOUT},
    local::LocalSite,
};

/// How long a clone is reported after its last attempt. It tries at least every ten seconds.
const REPORT_FOR: Duration = Duration::from_secs(30);

/// Two machines that have run with one site's keys at the same time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CloneReport {
    pub refused: IpAddr,
    pub serving: IpAddr,
}

pub(super) struct Sighting {
    instance: u32,
    at: Instant,
    report: CloneReport,
}

impl Peer {
    /// Hands the candidate back if it may replace the link.
    pub(super) fn check_for_clone(
        &mut self,
        mut candidate: Candidate,
        site: &mut LocalSite,
    ) -> Result<Candidate, NotLinked> {
        let (instance, now) = (candidate.hello.instance, site.now.mono);
        let Some(link) = self.link.as_mut().filter(|link| link.instance != instance) else { return Ok(candidate) };
        let key = match &candidate.caller {
            Caller::Member(member) => member.certificate().site_key(),
            Caller::Lapsed(lapsed) => lapsed.proof().certificate().site_key(),
            Caller::Stranger => return Ok(candidate),
        };
        // A gateway with another key may bring the revocation of the one that is linked.
        if link.certificate.as_ref().is_none_or(|linked| linked.site_key() != key) {
            return Ok(candidate);
        }
        let is_known = self.clone.as_ref().is_some_and(|seen| seen.instance == instance);
        let challenge = match candidate.challenge.filter(|challenge| challenge.link == link.id) {
            Some(challenge) => challenge,
            None if link.is_unresponsive(site) && !is_known => return Ok(candidate),
            None => {
                let until = now + if is_known { REQUEST_TIMEOUT } else { PING_TIMEOUT };
                Challenge { link: link.id, ping: link.ping_now(site), until }
            }
        };
        if link.has_answered(challenge.ping) {
            let report = CloneReport { refused: candidate.remote, serving: link.remote };
            self.clone = Some(Sighting { instance, at: now, report });
            let name = self.name();
            return Err(format!("another machine with the keys of {name} is linked, at {}", report.serving).into());
        }
        if now >= challenge.until {
            return Ok(candidate);
        }
        candidate.challenge = Some(challenge);
        Err(NotLinked::Waiting(Box::new(candidate)))
    }

    pub fn clone_report(&self, site: &LocalSite) -> Option<CloneReport> {
        let seen = self.clone.as_ref().filter(|seen| site.now.mono < seen.at + REPORT_FOR)?;
        self.link.as_ref().is_none_or(|link| link.instance != seen.instance).then_some(seen.report)
    }
}
