//! A simulated data plane: it holds keys as it is told to, and says whether a packet would be accepted.

use std::{collections::BTreeMap, sync::Arc};

use plait_core::{
    api::{Command, LaneKey, PeerConfig, SiteConfig},
    policy::{route::PeerId, table::Table},
};

#[derive(Default)]
pub struct Plane {
    pub site: SiteConfig,
    pub peers: BTreeMap<PeerId, Peer>,
}

pub struct Peer {
    pub config: PeerConfig,
    pub table: Option<Arc<Table>>,
    pub sending: BTreeMap<String, Vec<LaneKey>>,
    pub receiving: BTreeMap<u32, Packet>,
    pub rekeys: BTreeMap<String, u32>,
    pub reachable: bool,
}

/// All that sender and receiver must agree on.
#[derive(Debug, Clone, PartialEq)]
pub struct Packet {
    pub spi: u32,
    pub path: String,
    lane: u8,
    secret: Vec<u8>,
    channel: String,
    table: Arc<Table>,
}

impl Plane {
    pub fn apply(&mut self, command: Command) {
        match command {
            Command::SetSite(site) => self.site = site,
            Command::SetPeer(id, config) => {
                let (sending, receiving, rekeys) = Default::default();
                let new = Peer { config: config.clone(), table: None, sending, receiving, rekeys, reachable: false };
                let peer = self.peers.entry(id).or_insert(new);
                let kept = |name: &String| config.paths.iter().any(|path| path.name == *name);
                peer.sending.values_mut().for_each(|lanes| lanes.retain(|lane| kept(&lane.path)));
                peer.receiving.retain(|_, packet| kept(&packet.path));
                peer.config = config;
            }
            Command::RemovePeer(id) => drop(self.peers.remove(&id)),
            Command::ReceiveWith { peer, table, keys, .. } => {
                let peer = self.peer(peer);
                for lane in &keys.lanes {
                    assert!(peer.config.paths.iter().any(|path| path.name == lane.path), "keys for an unknown path");
                    assert!(peer.receiving.insert(lane.spi, packet(lane, &keys.channel, &table)).is_none());
                }
            }
            Command::SendWith { peer, table, keys } => {
                let peer = self.peer(peer);
                if peer.table.replace(table.clone()) != Some(table) {
                    peer.sending.clear();
                }
                for keys in keys {
                    *peer.rekeys.entry(keys.channel.clone()).or_default() += 1;
                    peer.sending.insert(keys.channel, keys.lanes);
                }
            }
            Command::Forget { peer, spis } => self.peer(peer).receiving.retain(|spi, _| !spis.contains(spi)),
            Command::DropKeys { peer, channel } => {
                let (peer, kept) = (self.peer(peer), |name: &String| channel.as_ref().is_some_and(|gone| gone != name));
                peer.sending.retain(|name, _| kept(name));
                peer.receiving.retain(|_, packet| kept(&packet.channel));
            }
        }
    }

    fn peer(&mut self, id: PeerId) -> &mut Peer {
        self.peers.get_mut(&id).expect("a command names a known peer")
    }
}

impl Peer {
    /// A packet for each channel of the table; `None` for one that cannot send.
    pub fn packets(&self, works: impl Fn(&str) -> bool) -> Vec<(String, Option<Packet>)> {
        let Some(table) = &self.table else { return Vec::new() };
        let on = |name: &String| {
            let lanes = self.sending.get(name)?;
            let lane = |path: &String| lanes.iter().rfind(|lane| lane.path == *path && works(path));
            self.config.paths.iter().find_map(|path| lane(&path.name)).map(|lane| packet(lane, name, table))
        };
        table.channels().iter().map(|channel| (channel.name.clone(), on(&channel.name))).collect()
    }

    pub fn accepts(&self, packet: &Packet) -> bool {
        self.receiving.get(&packet.spi) == Some(packet)
    }
}

fn packet(key: &LaneKey, channel: &str, table: &Arc<Table>) -> Packet {
    let (path, secret) = (key.path.clone(), key.secret.to_vec());
    Packet { spi: key.spi, path, lane: key.lane, secret, channel: channel.into(), table: table.clone() }
}
