//! Carries a direct link's control connection: over its own path while that is up, and otherwise through a hub.

use std::time::Duration;

use plait_core::{
    api::{Command, MAX_LINK_SEGMENT},
    policy::route::PeerId,
};

use super::{Direct, OPEN_TIMEOUT, Peer};
use crate::{
    failure::{LinkFailure, LinkFailureKind::Protocol},
    message::{MAX_RELAYED, Message},
    node::{
        io::{LinkId, Output},
        link::{Link, Role},
        local::LocalSite,
        session::Session,
    },
    relay::Stream,
};

/// How long a segment waits for its acknowledgment on each way.
const DIRECT_PATIENCE: Duration = Duration::from_millis(400);
const HUB_PATIENCE: Duration = Duration::from_millis(1500);
/// Each takeover at the other end begins a session with the next number.
const MAX_SESSIONS_AHEAD: u32 = 64;

impl Peer {
    pub(super) fn open_session(&mut self, site: &mut LocalSite) {
        let leads = self.wins_tie(site);
        let Some(direct) = &mut self.direct else { return };
        match Session::new(direct.meeting.session, &direct.name, leads, site) {
            Ok(session) => direct.session = Some(session),
            Err(error) => self.end_direct(LinkFailure::new(Protocol, error), site),
        }
    }

    /// The keys serve meanwhile, as they do while any link is dialled again.
    pub(super) fn reopen_session(&mut self, session: u32, site: &mut LocalSite) {
        let (Some(direct), now) = (&mut self.direct, site.now.mono) else { return };
        (direct.meeting.session, direct.reopening) = (session, Some((now, now + OPEN_TIMEOUT)));
        self.link = None;
        site.relayed.remove(&self.id);
        self.open_session(site);
    }

    /// A segment has come through `hub`, or over the link's own path. While that is up, no hub can disturb the link.
    pub fn handle_segment(&mut self, segment: &[u8], hub: Option<PeerId>, site: &mut LocalSite) {
        let present = self.direct.as_ref().filter(|direct| !direct.is_ending()).map(|direct| direct.meeting.session);
        if let Some((present, theirs)) = present.zip(Stream::session_of(segment)).filter(|_| hub.is_none())
            && (1..=MAX_SESSIONS_AHEAD).contains(&theirs.wrapping_sub(present))
        {
            self.reopen_session(theirs, site);
        }
        let Some(direct) = self.direct.as_mut().filter(|_| hub.is_none() || !self.up) else { return };
        direct.meeting.hub = hub.unwrap_or(direct.meeting.hub);
        let Some(session) = &mut direct.session else { return };
        if let Err(failure) = session.handle_segment(segment).and_then(|()| self.read_messages(site)) {
            self.end_direct(failure, site);
            self.flush_direct(site);
            self.direct.iter_mut().for_each(|direct| direct.session = None);
        }
    }

    fn read_messages(&mut self, site: &mut LocalSite) -> Result<(), LinkFailure> {
        loop {
            let Some(direct) = &mut self.direct else { return Ok(()) };
            let is_ending = direct.is_ending();
            let Some(session) = &mut direct.session else { return Ok(()) };
            let Some(message) = session.poll_message(self.link.is_none() && !is_ending)? else { return Ok(()) };
            match (message, &self.link) {
                _ if is_ending => {}
                (message, Some(link)) => self.handle_message(link.id, message, site),
                (Message::Hello(hello), None) => {
                    let other = (&*direct.name, direct.meeting.addresses[0].ip());
                    let candidate = session.candidate(other, hello.clone(), site)?;
                    let (id, classical) = (LinkId { peer: self.id, serial: site.serial() }, candidate.classical);
                    let mut link =
                        Link::new(id, candidate, site).ok_or(LinkFailure::new(Protocol, "no certificate"))?;
                    link.role = if self.wins_tie(site) { Role::Leads } else { Role::Follows };
                    (self.certificate, self.features) = (link.certificate.clone(), hello.features);
                    (self.link, self.release) = (Some(link), Some(hello.release.0));
                    self.note_key_exchange(classical, site);
                    self.note_time(hello.time_ms, site);
                }
                (_, None) => return Err(LinkFailure::new(Protocol, "the peer did not say hello")),
            }
        }
    }

    /// Sends what the link has to say.
    pub(in crate::node::peer) fn flush_direct(&mut self, site: &mut LocalSite) {
        let (messages, now) = (site.relayed.remove(&self.id), site.now.mono);
        let Some(Direct { name, meeting, session: Some(session), reopening, .. }) = self.direct.as_deref_mut() else {
            return;
        };
        messages.iter().flatten().for_each(|message| session.send(message));
        if let Some((greet_at, _)) = reopening.as_mut().filter(|(greet_at, _)| *greet_at <= now) {
            *greet_at = now + DIRECT_PATIENCE;
            session.stream.greet();
        }
        // A hub that has lost the other end does not say so; the next is tried.
        let next = PeerId(meeting.hub.0 + u32::from(session.stream.handle_timeout(now)));
        let hub = site.hubs.range(next..).chain(&site.hubs).next().map(|(_, link)| *link);
        meeting.hub = hub.map_or(meeting.hub, |link| link.peer);
        let (size, patience) = if self.up { (MAX_LINK_SEGMENT, DIRECT_PATIENCE) } else { (MAX_RELAYED, HUB_PATIENCE) };
        while let Some(segment) = session.stream.poll_segment(size, patience, now) {
            match hub {
                _ if self.up => site.command(Command::SendLink { peer: self.id, segment }),
                Some(hub) => site.output(Output::Send(hub, Message::Relay { site: name.clone(), segment })),
                None => {}
            }
        }
    }
}
