//! What a node knows, for `status` and for the kernel's routes.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use ipnet::IpNet;
use plait_core::{
    api::Features,
    policy::{route::PeerId, table::Table},
};
use plait_crypto::Cipher;
use plait_pki::{Certificate, Credentials};
use rustls::NamedGroup;

use super::{CloneReport, Node, local::LocalSite, peer::Peer};
use crate::{
    failure::{ChannelRefusal, LinkFailure},
    routing::{PeerRouting, Routing},
};

pub struct NodeReport {
    pub credentials: Credentials,
    pub table: Option<Arc<Table>>,
    /// Whether a newer table is stored, which this site cannot obey.
    pub table_outdated: bool,
    pub features: Features,
    /// What the newest table requires, and this site lacks.
    pub missing_features: Features,
    /// Why something that is in force has not been stored.
    pub unsaved: Option<String>,
    /// Why the store cannot be read, so that nothing new comes into force.
    pub unreadable: Option<String>,
    /// In the file's order.
    pub peers: Vec<PeerReport>,
}

#[derive(Debug)]
pub struct PeerReport {
    pub id: PeerId,
    pub name: String,
    /// A path is up, and some channel has keys.
    pub reachable: bool,
    pub dials: bool,
    pub linked: bool,
    pub revoked: bool,
    pub last_error: Option<LinkFailure>,
    /// Why the last attempt to dial failed, by path.
    pub path_errors: BTreeMap<String, String>,
    pub release: Option<String>,
    /// All that it listed on its last link.
    pub features: Features,
    /// How far its clock is ahead.
    pub skew_ms: Option<i64>,
    /// A key exchange on its last link that was not post-quantum.
    pub classical: Option<NamedGroup>,
    pub clone: Option<CloneReport>,
    pub expires: Option<SystemTime>,
    /// As it told on its present link.
    pub min_cipher: Option<Cipher>,
    pub preference: u32,
    pub routes: Vec<IpNet>,
    pub learned: Vec<IpNet>,
    /// Why a channel is not keyed, by channel.
    pub refused: BTreeMap<String, ChannelRefusal>,
}

impl Node {
    pub fn report(&self) -> NodeReport {
        let site = &self.site;
        let peers = site.settings.peers.iter().filter_map(|peer| self.peers.get(&self.id(&peer.name)?));
        NodeReport {
            credentials: site.credentials().clone(),
            table: site.table.clone(),
            table_outdated: site.state.stored != site.state.table,
            features: site.features.clone(),
            missing_features: site
                .credentials()
                .table()
                .and_then(|newest| newest.body(&site.features).err())
                .unwrap_or_default(),
            unsaved: site.snapshot.revision.unsaved().map(str::to_owned),
            unreadable: self.upkeep.fault.clone(),
            peers: peers.map(|peer| peer.report(site)).collect(),
        }
    }

    pub fn routing(&self) -> Routing {
        let describe = |peer: &Peer| {
            let (routes, learned) = (peer.settings.routes.clone(), peer.learned.clone());
            (peer.name().to_owned(), PeerRouting { up: peer.up, routes, learned })
        };
        Routing {
            local: self.site.settings.local.clone(),
            outside: self.site.settings.outside.clone(),
            binds: self.site.settings.binds(),
            peers: self.peers.values().map(describe).collect(),
            endpoints: self.peers.values().flat_map(|peer| peer.dialler.addresses()).collect(),
        }
    }
}

impl Peer {
    fn report(&self, site: &LocalSite) -> PeerReport {
        let channels = site.table.iter().flat_map(|table| table.channels());
        PeerReport {
            id: self.id,
            name: self.name().to_owned(),
            reachable: self.up,
            dials: self.config.dials,
            linked: self.link.is_some(),
            revoked: self.is_revoked(site),
            last_error: self.last_error.clone(),
            path_errors: self.dialler.errors().collect(),
            release: self.release.clone(),
            features: self.features.clone(),
            skew_ms: self.skew_ms,
            classical: self.classical,
            clone: self.clone_report(site),
            expires: self.certificate.as_ref().map(Certificate::expires),
            min_cipher: self.link.as_ref().and_then(|link| link.theirs.as_ref()?.min_cipher.as_ref()?.0.parse().ok()),
            preference: self.settings.preference,
            routes: self.settings.routes.clone(),
            learned: self.learned.clone(),
            refused: channels
                .filter_map(|channel| Some((channel.name.clone(), self.refusal(channel, site)?)))
                .collect(),
        }
    }
}
