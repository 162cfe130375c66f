//! A direct link's one path runs over an uplink of each site's, so it may carry only what both of those may.

use plait_core::{
    api::{PathConfig, Transport},
    units::Rate,
};

use super::{Direct, Peer};
use crate::{
    message::{Message, PathAnnouncement, Text},
    node::{link::Link, local::LocalSite},
};

const PATH: &str = "direct";

/// The path to a hub whose uplink direct links share, and the rate towards this site on it.
#[derive(Clone)]
pub struct Uplink {
    pub path: PathConfig,
    pub down: Option<Rate>,
}

impl Peer {
    /// The first path that a direct link could run beside.
    pub fn uplink(&self) -> Option<Uplink> {
        let path = self.config.paths.iter().find(|path| !path.metered && path.transport != Transport::Tcp)?.clone();
        let down = self.settings.paths.iter().find(|own| own.name == path.name).and_then(|own| own.down);
        Some(Uplink { path, down })
    }

    /// The end that follows says what its uplink allows, and the one that leads answers with what both do.
    pub(in crate::node::peer) fn advance_terms(&mut self, link: &mut Link, site: &mut LocalSite) {
        let Some(direct) = &self.direct else { return };
        let (Uplink { path, down }, theirs) = (&direct.meeting.uplink, direct.terms.as_ref());
        if link.dials() && (theirs.is_none() || link.rounds.is_busy()) {
            return;
        }
        let suits_them =
            |name: &String| !link.dials() || theirs.iter().flat_map(|it| &it.channels).any(|it| it.contains(name));
        let allowed = site.table.iter().flat_map(|table| table.channels()).filter(|channel| path.carries(channel));
        let channels = Some(allowed.map(|channel| channel.name.clone()).filter(suits_them).collect());
        let down_bps = down.map(|rate| rate.0);
        let ours =
            PathAnnouncement { name: Text(PATH.into()), transport: Transport::Udp, down_bps, channels, metered: false };
        let paths = vec![ours.clone()];
        if link.sent.paths.as_ref() != Some(&paths) {
            link.sent.paths = Some(paths.clone());
            link.send(Message::Paths { paths }, site);
        }
        if link.dials() {
            self.configure_direct(ours.channels, site);
        }
    }

    pub(in crate::node::peer) fn handle_terms(&mut self, terms: PathAnnouncement, link: &Link, site: &mut LocalSite) {
        let channels = terms.channels.clone();
        self.direct.iter_mut().for_each(|direct| direct.terms = Some(terms.clone()));
        if !link.dials() {
            self.configure_direct(channels, site);
        }
    }

    fn configure_direct(&mut self, channels: Option<Vec<String>>, site: &mut LocalSite) {
        if let Some(path) = self.direct.as_ref().and_then(|direct| direct.path(channels)) {
            self.configure(false, vec![path], site);
        }
    }
}

impl Direct {
    /// `None` until the other end has spoken.
    pub fn path(&self, channels: Option<Vec<String>>) -> Option<PathConfig> {
        let (uplink, terms) = (&self.meeting.uplink.path, self.terms.as_ref()?);
        // With either rate unknown, the bottleneck has to be found.
        let rates = uplink.rate.zip(terms.down_bps.filter(|bps| *bps > 0));
        Some(PathConfig {
            name: PATH.into(),
            bind: uplink.bind.clone(),
            transport: Transport::Udp,
            rate: rates.map(|(up, down)| Rate(up.0.min(down))),
            channels,
            punch: Some(self.meeting.addresses.clone()),
            ..PathConfig::default()
        })
    }
}
