//! What must hold whatever happens. That nothing is delivered twice or damaged, the hosts check themselves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{
    api::{Command, LaneKey, PeerConfig, SiteConfig},
    policy::{route::PeerId, rule::Facts, table::Table},
    wire::headers::{TCP, UDP},
};

use crate::{host::Traffic, packet::Packet};

/// The limits that the manual states for queues, reorder buffers and kept packets, and room for the flow tables.
const MAX_FOOTPRINT: usize = (24 + 16 + 32 + 8) << 20;
/// Far above the thousand turns a second of each paced path, and far below a timer that spins.
const MAX_TIMEOUTS_PER_MILLISECOND: u32 = 300;

/// What the control plane has told one running tunnel.
#[derive(Default)]
pub struct Ledger {
    pub site: SiteConfig,
    pub peers: BTreeMap<PeerId, PeerConfig>,
    /// The newest keys for sending, by peer and channel.
    pub sending: BTreeMap<(PeerId, String), Vec<LaneKey>>,
    /// The last sequence number under each SPI that was sent to a peer.
    sequences: BTreeMap<(PeerId, u32), u32>,
    receiving: BTreeMap<u32, InboundKey>,
}

#[derive(Clone)]
pub struct InboundKey {
    pub peer: PeerId,
    pub channel: usize,
    pub table: Arc<Table>,
}

impl Ledger {
    /// `secrets` has every sending key that any site has ever had.
    pub(crate) fn record(&mut self, command: &Command, secrets: &mut BTreeSet<Vec<u8>>) {
        match command {
            Command::SetSite(site) => self.site = site.clone(),
            Command::SetPeer(peer, config) => drop(self.peers.insert(*peer, config.clone())),
            Command::RemovePeer(peer) => drop(self.peers.remove(peer)),
            Command::ReceiveWith { peer, table, keys, .. } => {
                let key =
                    InboundKey { peer: *peer, channel: table.position(&keys.channel).unwrap(), table: table.clone() };
                for lane in &keys.lanes {
                    assert!(
                        self.peers[peer].paths.iter().any(|path| path.name == lane.path),
                        "keys for an unknown path"
                    );
                    assert!(self.receiving.insert(lane.spi, key.clone()).is_none(), "an SPI was given out twice");
                }
            }
            Command::SendWith { peer, keys, .. } => {
                for keys in keys {
                    for lane in &keys.lanes {
                        assert!(secrets.insert(lane.secret.to_vec()), "a key was installed twice");
                        self.sequences.insert((*peer, lane.spi), 0);
                    }
                    self.sending.insert((*peer, keys.channel.clone()), keys.lanes.clone());
                }
            }
            _ => {}
        }
    }

    /// No key and nonce twice: no key is installed twice, and under each the IV's sequence number only rises.
    pub(crate) fn check_sent(&mut self, peer: PeerId, esp: &[u8]) {
        let last = self.sequences.get_mut(&(peer, word(esp, 0))).expect("a packet under an unknown key");
        assert!(word(esp, 12) > *last, "a key and nonce were used twice");
        *last = word(esp, 12);
    }

    /// Takes on the record of another process's keys, so that a nonce which either has used counts for both.
    pub(crate) fn inherit(&mut self, other: &Self) {
        let ids: BTreeMap<_, _> = self.peers.iter().map(|(id, config)| (config.name.clone(), *id)).collect();
        let id = |peer: PeerId| ids.get(&other.peers.get(&peer)?.name).copied();
        for (&(peer, spi), &last) in &other.sequences {
            if let Some(peer) = id(peer) {
                let own = self.sequences.entry((peer, spi)).or_default();
                *own = last.max(*own);
            }
        }
        let receiving = other
            .receiving
            .iter()
            .filter_map(|(spi, key)| Some((*spi, InboundKey { peer: id(key.peer)?, ..key.clone() })));
        self.receiving.extend(receiving);
        let sending = other
            .sending
            .iter()
            .filter_map(|((peer, channel), keys)| Some(((id(*peer)?, channel.clone()), keys.clone())));
        self.sending.extend(sending);
    }

    pub(crate) fn inbound_key(&self, esp: &[u8]) -> Option<InboundKey> {
        self.receiving.get(&word(esp, 0)).cloned()
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(*bytes[at..].first_chunk().unwrap())
}

/// A packet must have come on the channel of its flow's service, by a naive reading of its key's table.
pub(crate) fn check_channel(packet: &Packet<'_>, traffic: &Traffic, key: &InboundKey) {
    let (channels, protocol) = (key.table.channels(), if packet.tcp.is_some() { TCP } else { UDP });
    // What leaves a reorder buffer may have come under an earlier table, and a client's port can be taken for a service's.
    if channels[key.channel].multipath.is_ordered()
        || key.table.narrowest_range(protocol, traffic.client_port).is_some()
    {
        return;
    }
    let (source, destination) = ((*packet.from.ip()).into(), (*packet.to.ip()).into());
    let facts = Facts { source, destination, protocol, service_port: traffic.port, dscp: 0 };
    let expected = channels.iter().position(|channel| channel.rules.iter().any(|rule| rule.holds(&facts)));
    assert_eq!(key.channel, expected.unwrap_or(key.table.rest()), "port {} came on the wrong channel", traffic.port);
}

pub(crate) fn check_memory(footprint: usize) {
    assert!(footprint <= MAX_FOOTPRINT, "a tunnel holds {footprint} bytes");
}

/// Counts one site's timeouts.
#[derive(Default)]
pub(crate) struct SpinGuard(Option<(Instant, u32)>);

impl SpinGuard {
    pub fn check(&mut self, peers: usize, now: Instant) {
        let (end, count) = self.0.filter(|(end, _)| now < *end).unwrap_or((now + Duration::from_millis(1), 0));
        // A hub probes its peers together, so their answers come together.
        assert!(count < MAX_TIMEOUTS_PER_MILLISECOND + 4 * peers as u32, "a timer is spinning");
        self.0 = Some((end, count + 1));
    }
}
