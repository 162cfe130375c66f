//! Carries out the control plane's commands.

use std::{
    sync::{Arc, PoisonError},
    time::Instant,
};

use plait_core::{policy::route::Routes, tx::schedule::Pacer};

use super::{Dispatcher, Entry};
use crate::peer::Peer;
use plait_core::api::{Command, SiteConfig};

impl Dispatcher {
    pub(super) fn obey(&mut self, command: Command) {
        match command {
            Command::SetSite(site) => self.set_site(site),
            Command::SetPeer(id, config) => {
                let new = || Entry { peer: Peer::new(id, Instant::now()), changed: false, listed: None, timer: None };
                self.peers.entry(id).or_insert_with(new);
                self.with_peer(id, |peer, cx, now| peer.configure(config, cx, now));
            }
            Command::RemovePeer(id) => {
                self.with_peer(id, |peer, cx, now| peer.drop_keys(None, cx, now));
                self.peers.remove(&id);
                self.cx.shared.forget(id);
            }
            Command::ReceiveWith { peer, table, keys, order } => {
                self.with_peer(peer, |peer, cx, now| peer.receive_with(&table, &keys, order, cx, now));
            }
            Command::SendWith { peer, table, keys } => {
                self.with_peer(peer, |peer, cx, now| peer.send_with(table, &keys, cx, now))
            }
            Command::Forget { peer, spis } => self.with_peer(peer, |peer, cx, now| peer.forget(&spis, cx, now)),
            Command::DropKeys { peer, channel } => {
                self.with_peer(peer, |peer, cx, now| peer.drop_keys(channel.as_deref(), cx, now))
            }
        }
    }

    fn set_site(&mut self, site: SiteConfig) {
        self.routes = Arc::new(Routes::new(&site.local, &site.routes, site.transit));
        *self.cx.shared.routes.write().unwrap_or_else(PoisonError::into_inner) = self.routes.clone();
        Pacer::set(&mut self.site_pace, site.rate.map(|rate| rate.0 as f64), Instant::now());
        let old = std::mem::replace(&mut self.cx.site, site);
        if old.rate != self.cx.site.rate {
            for id in self.peers.keys().copied().collect::<Vec<_>>() {
                self.with_peer(id, |peer, cx, now| peer.watch(cx, now));
            }
        }
    }
}
