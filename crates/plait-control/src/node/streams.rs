//! Who may open a connection under a channel's certificates, and under which server name.

use std::net::SocketAddr;

use plait_core::policy::route::PeerId;
use plait_crypto::Cipher;
use plait_pki::{Certificate, Credentials};
use tokio_util::sync::CancellationToken;

use super::{LinkId, Node, Now, peer::Peer};
use crate::{failure::Unavailable, settings::PathSettings};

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
        path: Box<PathSettings>,
        address: SocketAddr,
    },
    /// By asking the peer to call back.
    Ask(LinkId),
}

impl Node {
    /// Whether a connection may be made for this peer and channel.
    pub fn admit(&self, peer: PeerId, channel: &str) -> Result<Admission, Unavailable> {
        let (site, peer) = (&self.site, self.peer(peer)?);
        let name = peer.name();
        let listed = site.table.as_ref().and_then(|table| table.channel(channel));
        let listed = listed.ok_or_else(|| Unavailable::Permanent(format!("there is no channel {channel}")))?;
        if peer.is_revoked(site) {
            return Err(Unavailable::Permanent(format!("{name} is revoked")));
        }
        if let Some(why) = peer.refusal(listed, site) {
            return Err(Unavailable::Permanent(format!("channel {channel} to {name} is down: {why}")));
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
        let (label, (path, address)) =
            peer.labels.newest(channel).zip(peer.dialler.target(path)).ok_or_else(|| peer.unreachable())?;
        Ok(Call::Dial { label, path: Box::new(path), address })
    }

    /// The link to a peer in good standing.
    pub fn link(&self, peer: PeerId) -> Result<LinkId, Unavailable> {
        let peer = self.peer(peer)?;
        match peer.link.as_ref().filter(|link| link.certificate.is_some()) {
            Some(link) => Ok(link.id),
            None if peer.is_revoked(&self.site) => Err(Unavailable::Permanent(format!("{} is revoked", peer.name()))),
            None => Err(peer.unreachable()),
        }
    }

    fn peer(&self, peer: PeerId) -> Result<&Peer, Unavailable> {
        self.peers.get(&peer).ok_or_else(|| Unavailable::Permanent("the peer has been removed".into()))
    }
}

impl Peer {
    fn unreachable(&self) -> Unavailable {
        let why = self.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        Unavailable::Temporary(format!("{} is down{why}", self.name()))
    }
}
