//! What a site tells a peer over their link, and what it does with the peer's messages.

use std::collections::BTreeSet;

use ipnet::IpNet;
use plait_core::api::{Feature, PathConfig};
use plait_pki::Update;

use super::state::Peer;
use crate::{
    failure::{
        LinkFailure,
        LinkFailureKind::{Certificate, Protocol},
    },
    message::{MAX_ROUTES, Message, PathAnnouncement, SiteState},
    node::{
        io::{Output, Requester},
        link::{Link, Role},
        local::LocalSite,
        reach,
        time::Alarm,
    },
    store::StoreRequest,
};

/// The most requests that one peer may have waiting for the store.
const MAX_STORE_REQUESTS: usize = 64;

impl Peer {
    /// Tells the peer whatever has changed.
    pub(super) fn advance_link(
        &mut self,
        link: &mut Link,
        site: &mut LocalSite,
        alarm: &mut Alarm,
    ) -> Result<(), LinkFailure> {
        // Before a failed check ends the link, so that a site learns of its own revocation, though of nothing else.
        let checked = link.check(site, alarm);
        let takes_maps = link.shares_directory && checked.is_ok();
        let lacking = link.theirs.as_ref().map(|theirs| link.sent.gossip.documents(theirs, takes_maps, site));
        lacking.into_iter().flatten().for_each(|message| link.send(message, site));
        checked?;
        if link.own != *site.credentials().certificate() && link.is_due_for_new_certificate(site, alarm) {
            (link.own, link.outdated) = (site.credentials().certificate().clone(), true);
            if !link.dials() {
                link.send(Message::Redial, site);
            }
        }
        if link.certificate.is_none() {
            // The handshake judged the certificate by a clock that has since been set.
            let is_good = site.credentials().recheck(link.proof.certificate(), site.now.wall).is_ok();
            if is_good && !std::mem::replace(&mut link.outdated, true) && !link.dials() {
                link.send(Message::Redial, site);
            }
            return Ok(());
        }
        if self.direct.is_some() {
            self.advance_terms(link, site);
        } else if link.dials() && !link.rounds.is_busy() {
            let paths = Some(self.dialler.for_peer());
            if link.sent.paths != paths {
                link.send(Message::Paths { paths: self.dialler.for_peer() }, site);
                link.sent.paths = paths;
            }
        }
        // Before the stance, which the peer takes for the proof that it knows this.
        if self.features.has(Feature::Hubs)
            && !link.sent.reach
            && let Some(message) = reach::first_message(site)
        {
            link.sent.reach = true;
            link.send(message, site);
        }
        if link.sent.state.as_ref() != Some(&site.state) {
            link.sent.state = Some(site.state.clone());
            link.rounds.retry_now();
            link.send(Message::State(site.state.clone()), site);
        }
        if let Some(theirs) = self.unannounced(link, site)
            && let Some(routes) = link.sent.gossip.routes(&theirs, link.shares_directory, site)
        {
            link.send(routes, site);
        }
        // What a member has only in memory, it may lose after the old CA is gone.
        let stored = link.theirs.as_ref().filter(|theirs| !theirs.unsaved && !link.sent.moved);
        if stored.is_some_and(|theirs| site.credentials().has_just_moved(&link.proof, &theirs.documents)) {
            link.sent.moved = true;
            self.ask_store(Requester::Peer(self.id), StoreRequest::RecordMove(link.proof.clone()), site);
        }
        self.advance_rounds(link, site, alarm)?;
        // Any message passes for an answer, and with no keys there are no probes to show that the path has died.
        if link.dials() && link.answer_due.is_none() && (link.rounds.current.is_some() || !self.keys.can_send()) {
            link.ping_if_silent(site, alarm);
        }
        link.check(site, alarm)
    }

    /// The routes to leave out of an announcement: the peer's own and, if it takes them from the directory and so may
    /// take them back, the authority's. `None` until that is known.
    fn unannounced(&self, link: &Link, site: &LocalSite) -> Option<Vec<IpNet>> {
        let follows = link.shares_directory && site.credentials().is_authority() && link.theirs.as_ref()?.managed;
        Some(self.settings.routes.iter().chain(site.settings.local.iter().filter(|_| follows)).copied().collect())
    }

    pub(super) fn dispatch(
        &mut self,
        message: Message,
        link: &mut Link,
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        (link.answer_due, link.heard) = (None, site.now.mono);
        if self.store_requests > MAX_STORE_REQUESTS {
            return Err(LinkFailure::new(Protocol, "too many requests at once"));
        }
        let from_authority = site.credentials().authority() == self.name();
        match message {
            Message::Ping { time_ms } => {
                self.note_time(time_ms, site);
                link.send(Message::Pong { time_ms: site.now.unix_ms() }, site);
            }
            Message::Pong { time_ms } => {
                link.handle_pong();
                self.note_time(time_ms, site);
            }
            Message::Redial => link.outdated = true,
            // It asks again because the store is behind. Any message tells it that the link itself is well.
            Message::Renew { .. } if self.is_renewing => drop(link.ping_now(site)),
            Message::Renew { request } => {
                self.is_renewing = true;
                self.ask_store(Requester::Renewal(self.id), StoreRequest::Renew(link.proof.clone(), request), site)
            }
            _ if link.certificate.is_none() => {}

            Message::Granted { grant } if from_authority => {
                self.ask_store(Requester::Peer(self.id), StoreRequest::Install(grant), site)
            }
            Message::Denied { reason, .. } => {
                self.warn(LinkFailure::new(Certificate, format!("renewal was refused: {}", reason.0)), site)
            }
            Message::Table { document } if document.number() > site.state.stored => {
                self.ask_store(Requester::Peer(self.id), StoreRequest::AcceptTable(document), site);
            }
            Message::Revocations { documents } => {
                self.ask_store(Requester::Peer(self.id), StoreRequest::AcceptRevocations(documents), site)
            }
            Message::Documents { updates } if link.shares_directory => {
                let is_newer = |(kind, update): (_, &Update)| Some(&update.number()) > site.state.documents.get(kind);
                if updates.iter().any(is_newer) {
                    self.ask_store(Requester::Peer(self.id), StoreRequest::AcceptDocuments(updates), site);
                }
            }
            Message::Resend => link.sent.gossip.resend(site).into_iter().for_each(|whole| link.send(whole, site)),
            Message::RouteChanges { added, removed } => self.handle_route_changes(added, &removed, site)?,
            Message::Reach { lost, found } => self.handle_reach(lost, &found, link, site)?,
            Message::State(state) => self.handle_state(state, link, site),
            Message::Paths { paths } if link.role != Role::Dials => self.handle_paths(paths, link, site)?,
            Message::Routes { routes } => {
                self.announced = routes;
                self.learn(site);
            }
            Message::Rekey { channels } => {
                channels.iter().for_each(|name| self.keys.rekey_by(Some(name), site.now.mono))
            }
            Message::Offer { .. }
            | Message::Decline
            | Message::Answer(_)
            | Message::Finish(_)
            | Message::Done(_)
            | Message::Switched => self.handle_round(message, link, site)?,
            _ => {}
        }
        Ok(())
    }

    fn handle_route_changes(
        &mut self,
        added: Vec<IpNet>,
        removed: &[IpNet],
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        let mut routes: BTreeSet<_> = self.announced.iter().copied().chain(added).collect();
        removed.iter().for_each(|route| _ = routes.remove(route));
        if routes.len() > MAX_ROUTES {
            return Err(LinkFailure::new(Protocol, "too many routes"));
        }
        self.announced = routes.into_iter().collect();
        self.learn(site);
        Ok(())
    }

    fn handle_reach(
        &mut self,
        lost: Vec<IpNet>,
        found: &[IpNet],
        link: &mut Link,
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        if !self.settings.is_hub && self.settings.learn.is_empty() {
            return Ok(());
        }
        let is_first = !std::mem::replace(&mut link.has_told_reach, true);
        if is_first {
            self.lost.clear();
        }
        let kept = self.lost.len();
        found.iter().for_each(|route| _ = self.lost.remove(route));
        if !is_first && self.lost.len() == kept && lost.iter().all(|route| self.lost.contains(route)) {
            return Ok(());
        }
        if self.lost.len() + lost.len() > MAX_ROUTES {
            return Err(LinkFailure::new(Protocol, "too many routes"));
        }
        self.lost.extend(lost);
        site.preferences_changed = true;
        site.outputs.extend(site.settings.is_hub.then_some(Output::Routing));
        Ok(())
    }

    fn handle_state(&mut self, state: SiteState, link: &mut Link, site: &mut LocalSite) {
        // Under a newer table, the channel's present keys serve until the switch.
        if link.rounds.table == Some(state.table) {
            state.refused.keys().for_each(|channel| self.keys.drop_channel(channel, site));
        }
        (self.refused, self.managed) = (state.refused.clone(), Some(state.managed));
        link.theirs = Some(state);
        link.rounds.retry_now();
    }

    fn handle_paths(
        &mut self,
        paths: Vec<PathAnnouncement>,
        link: &Link,
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        let names: BTreeSet<_> = paths.iter().map(|path| &path.name.0).collect();
        if names.len() < paths.len() || link.rounds.is_busy() && link.role != Role::Leads {
            return Err(LinkFailure::new(Protocol, "a bad list of paths"));
        }
        match self.direct {
            Some(_) => paths.into_iter().take(1).for_each(|terms| self.handle_terms(terms, link, site)),
            None => self.configure(false, paths.into_iter().map(PathConfig::from).collect(), site),
        }
        Ok(())
    }
}
