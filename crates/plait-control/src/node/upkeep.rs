//! Keeps a running site and its store in step, whatever becomes of the commands that write to it.

use std::time::{Duration, Instant};

use super::{
    follower::Follower,
    io::{Output, Requester},
    local::LocalSite,
    time::Now,
};
use crate::{endpoints::KnownEndpoint, store::StoreRequest};

/// How often the store is looked at. Unless it has changed, that takes a few `stat` calls.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Upkeep {
    /// `None` while the store has yet to answer, so that a stalled disk gathers no queue.
    pub deadline: Option<Instant>,
    /// Why the store could not be read, the last time.
    pub fault: Option<String>,
}

impl Upkeep {
    pub fn new(now: Now) -> Self {
        Self { deadline: Some(now.mono + POLL_INTERVAL), fault: None }
    }

    pub fn advance(
        &mut self,
        site: &mut LocalSite,
        follower: &mut Follower,
        endpoints: impl FnOnce() -> Vec<KnownEndpoint>,
    ) {
        if self.deadline.take_if(|at| *at <= site.now.mono || site.endpoints_changed || follower.is_unsaved).is_some() {
            let endpoints = std::mem::take(&mut site.endpoints_changed).then(endpoints);
            let confirmed = follower.confirmed.clone().filter(|_| std::mem::take(&mut follower.is_unsaved));
            let request = StoreRequest::Poll { known: Box::new(site.snapshot.revision.clone()), endpoints, confirmed };
            site.output(Output::Store(Requester::Upkeep, request));
        }
    }

    pub fn handle_answer(&mut self, fault: Option<String>, now: Now) {
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.fault) {
            tracing::error!("cannot read the store: {fault}");
        }
        (self.deadline, self.fault) = (Some(now.mono + POLL_INTERVAL), fault);
    }
}
