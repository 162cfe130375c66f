//! A direct link, for a process that takes over. Its keys and path go on, and a new session replaces its TLS connection.

use plait_core::{
    api::{Bind, PathConfig},
    policy::route::PeerId,
    units::Rate,
};
use plait_pki::Name;

use super::{Direct, LINGER, Meeting, PUNCH_TIMEOUT, Peer, Stage, Uplink};
use crate::{
    message::{PathAnnouncement, Text},
    node::{handover::format, local::LocalSite},
};

impl Direct {
    pub fn export(&self) -> format::Direct {
        let Meeting { session, uplink: Uplink { path, down }, own, addresses, .. } = &self.meeting;
        let (name, channels, down_bps) = (Text(path.name.clone()), path.channels.clone(), down.map(|rate| rate.0));
        format::Direct {
            session: *session,
            own: *own,
            addresses: addresses.clone(),
            uplink: PathAnnouncement { name, channels, down_bps, ..PathAnnouncement::default() },
            up_bps: path.rate.map(|rate| rate.0),
            bind: path.bind.as_ref().map(Bind::to_string),
            terms: self.terms.clone().unwrap_or_default(),
            is_ending: self.is_ending(),
        }
    }
}

impl Peer {
    /// [`Peer::import`] comes next.
    pub fn resume_direct(id: PeerId, name: Name, state: &format::Direct, site: &mut LocalSite) -> Self {
        let rate = |bps: Option<u64>| bps.filter(|bps| *bps > 0).map(Rate);
        let bind = state.bind.as_deref().map(Bind::from);
        let path = PathConfig { rate: rate(state.up_bps), bind, ..state.uplink.clone().into() };
        let (uplink, addresses) = (Uplink { path, down: rate(state.uplink.down_bps) }, state.addresses.clone());
        let meeting = Meeting { hub: PeerId(0), session: state.session, uplink, own: state.own, addresses };
        let mut peer = Self::new_direct(id, name, meeting, site);
        peer.reopen_session(state.session.wrapping_add(1), site);
        if let Some(direct) = &mut peer.direct {
            direct.terms = Some(state.terms.clone());
            direct.stage = Stage::Opening { until: site.now.mono + PUNCH_TIMEOUT, is_keyed: true };
            if state.is_ending {
                (direct.stage, direct.session) = (Stage::Ending { until: site.now.mono + LINGER }, None);
            }
        }
        peer
    }

    pub(in crate::node::peer) fn handle_direct_import(&mut self, site: &LocalSite) {
        if let Some(direct) = self.direct.as_mut().filter(|direct| self.up && !direct.is_ending()) {
            (direct.stage, direct.up_since) = (Stage::Up, Some(site.now.mono));
        }
    }
}
