//! Who may open a connection under a channel's certificates, and under which server name.

use std::{net::SocketAddr, sync::Arc};

use aws_lc_rs::hmac;
use plait_core::policy::{route::PeerId, table::Table};
use plait_crypto::Cipher;
use plait_pki::{Certificate, Credentials};
use tokio_util::sync::CancellationToken;
use zeroize::Zeroizing;

use super::{LinkId, Node, Now, peer::Peer, site::Site};
use crate::settings::Way;

/// A peer's labels: one for each channel, under the last two links, since a stream may set out as a link is replaced.
#[derive(Default)]
pub(super) struct Labels {
    /// Newest first.
    secrets: Vec<Zeroizing<[u8; 32]>>,
    /// The table that `listed` was made for.
    table: Option<Arc<Table>>,
    listed: Vec<String>,
}

/// What a connection under a channel's certificates needs.
pub struct Admission {
    pub peer: PeerId,
    pub site: String,
    pub channel: String,
    pub cipher: Cipher,
    pub credentials: Credentials,
    /// Cancelled when the channel loses its keys.
    pub cancelled: CancellationToken,
}

/// How to get such a connection.
pub enum Call {
    Dial {
        label: String,
        way: Way,
        address: SocketAddr,
    },
    /// By asking the peer to call back.
    Ask(LinkId),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Unavailable {
    ForNow(String),
    ForGood(String),
}

impl Labels {
    pub fn handle_link(&mut self, secret: &Zeroizing<[u8; 32]>) {
        self.secrets.insert(0, secret.clone());
        self.secrets.truncate(2);
        self.table = None;
    }

    pub fn advance(&mut self, peer: PeerId, site: &mut Site) {
        let Some(table) = site.table.clone().filter(|table| self.table.as_ref() != Some(table)) else { return };
        self.clear(site);
        for (secret, channel) in
            self.secrets.iter().flat_map(|secret| table.channels().iter().map(move |c| (secret, c)))
        {
            let label = label(secret, &channel.name);
            site.labels.insert(label.clone(), (peer, channel.name.clone()));
            self.listed.push(label);
        }
        self.table = Some(table);
    }

    pub fn clear(&mut self, site: &mut Site) {
        self.listed.drain(..).for_each(|label| drop(site.labels.remove(&label)));
    }
}

/// It starts with a letter, so that it is a host name whatever its digits.
fn label(secret: &[u8; 32], channel: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), format!("plait stream {channel}").as_bytes());
    format!("s{}", hex::encode(&tag.as_ref()[..16]))
}

impl Node {
    /// Whether a connection may be made for this peer and channel.
    pub fn admit(&self, peer: PeerId, channel: &str) -> Result<Admission, Unavailable> {
        let (site, peer) = (&self.site, self.peer(peer)?);
        let name = peer.name();
        let listed = site.table.as_ref().and_then(|table| table.channel(channel));
        let listed = listed.ok_or_else(|| Unavailable::ForGood(format!("there is no channel {channel}")))?;
        if peer.is_revoked(site) {
            return Err(Unavailable::ForGood(format!("{name} is revoked")));
        }
        if let Some(why) = peer.refusal(listed, site) {
            return Err(Unavailable::ForGood(format!("channel {channel} to {name} is down: {why}")));
        }
        Ok(Admission {
            peer: peer.id,
            site: name.to_owned(),
            channel: channel.to_owned(),
            cipher: listed.cipher,
            credentials: site.credentials().clone(),
            cancelled: peer.keys.watch(channel).ok_or_else(|| peer.unreachable())?,
        })
    }

    /// The same, for a connection that has come in under a server name.
    pub fn admit_label(&self, label: &str) -> Option<Admission> {
        let (peer, channel) = self.site.labels.get(label)?;
        self.admit(*peer, channel).ok()
    }

    /// Whether a connection that has shown `certificate` may go on along `path`: its handshake took time.
    pub fn confirm(
        &self,
        admission: &Admission,
        certificate: &Certificate,
        path: &str,
        now: Now,
    ) -> Result<(), String> {
        self.credentials().recheck(certificate, now.wall).map_err(|refusal| refusal.to_string())?;
        let keys = self.peers.get(&admission.peer).and_then(|peer| peer.keys.current(&admission.channel));
        let carried = keys.is_some_and(|keys| keys.lanes.iter().any(|(name, _)| name == path));
        if carried { Ok(()) } else { Err(format!("channel {} has no keys on that path", admission.channel)) }
    }

    pub fn call(&self, peer: PeerId, channel: &str, path: &str) -> Result<Call, Unavailable> {
        let peer = self.peer(peer)?;
        if !peer.config.dials {
            return self.link(peer.id).map(Call::Ask);
        }
        let (secret, (way, address)) =
            peer.labels.secrets.first().zip(peer.dialler.way(path)).ok_or_else(|| peer.unreachable())?;
        Ok(Call::Dial { label: label(secret, channel), way, address })
    }

    /// The link to a peer in good standing.
    pub fn link(&self, peer: PeerId) -> Result<LinkId, Unavailable> {
        let peer = self.peer(peer)?;
        match peer.link.as_ref().filter(|link| link.certificate.is_some()) {
            Some(link) => Ok(link.id),
            None if peer.is_revoked(&self.site) => Err(Unavailable::ForGood(format!("{} is revoked", peer.name()))),
            None => Err(peer.unreachable()),
        }
    }

    fn peer(&self, peer: PeerId) -> Result<&Peer, Unavailable> {
        self.peers.get(&peer).ok_or_else(|| Unavailable::ForGood("the peer has been removed".into()))
    }
}

impl Peer {
    fn unreachable(&self) -> Unavailable {
        let why = self.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        Unavailable::ForNow(format!("{} is down{why}", self.name()))
    }
}
