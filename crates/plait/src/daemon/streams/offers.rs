//! Who may use which service and share.

use std::path::PathBuf;
use std::sync::Arc;

use plait_pki::{Directory, Name};
use plait_stream::Backend;
use plait_stream::copy::Access;
use plait_stream::open::{Purpose, Refusal, Role, ShareInfo};
use serde::{Deserialize, Serialize};

use crate::config::{Grantee, Service, Share};

/// A question over the link.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    ChannelOf(Purpose),
    Shares,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Channel(String),
    Shares(Vec<ShareInfo>),
    Refused(Refusal),
}

#[derive(Default)]
pub struct Offers {
    pub services: Vec<Service>,
    pub shares: Vec<Share>,
    pub speedtest: Vec<Grantee>,
    /// For the peers' tags.
    pub directory: Arc<Directory>,
}

#[derive(PartialEq)]
pub struct Permission {
    /// `None` for the channel that takes the rest.
    pub channel: Option<Name>,
    pub what: Resource,
}

#[derive(Clone, PartialEq)]
pub enum Resource {
    Service(Backend),
    Share(PathBuf, Access),
    Speedtest(Role),
}

impl Offers {
    /// A peer cannot tell what does not exist from what is not for it.
    pub fn grant(&self, peer: &str, purpose: &Purpose) -> Result<Permission, Refusal> {
        match purpose {
            Purpose::Service(name) => (self.services.iter())
                .find(|service| service.name == **name && self.names(&service.allow, peer))
                .map(|service| Permission {
                    channel: service.channel.clone(),
                    what: Resource::Service(service.target.clone()),
                })
                .ok_or_else(|| {
                    Refusal::permanent(format_args!("there is no service {name:?} whose `allow` names {peer}"))
                }),
            Purpose::Share(name) => (self.shares_of(peer))
                .find(|(share, _)| share.name == **name)
                .map(|(share, access)| Permission {
                    channel: share.channel.clone(),
                    what: Resource::Share(share.dir.clone(), access),
                })
                .ok_or_else(|| {
                    Refusal::permanent(format_args!("there is no share {name:?} whose `read` or `write` names {peer}"))
                }),
            Purpose::Speedtest(role) => Ok(Permission { channel: None, what: Resource::Speedtest(*role) }),
        }
    }

    /// Whether a stream may go on under these offers. A service that has only moved keeps its connections.
    pub fn still_allows(&self, peer: &str, purpose: &Purpose, earlier: &Permission) -> bool {
        self.grant(peer, purpose).is_ok_and(|now| matches!(purpose, Purpose::Service(_)) || now == *earlier)
    }

    pub fn may_test_any_channel(&self, peer: &str) -> bool {
        self.names(&self.speedtest, peer)
    }

    pub fn list_shares(&self, peer: &str) -> Vec<ShareInfo> {
        let describe =
            |(share, Access { read, write }): (&Share, _)| ShareInfo { name: (*share.name).into(), read, write };
        self.shares_of(peer).map(describe).collect()
    }

    fn shares_of(&self, peer: &str) -> impl Iterator<Item = (&Share, Access)> {
        (self.shares.iter())
            .map(move |share| {
                (share, Access { read: self.names(&share.read, peer), write: self.names(&share.write, peer) })
            })
            .filter(|(_, access)| access.read || access.write)
    }

    fn names(&self, list: &[Grantee], peer: &str) -> bool {
        list.iter().any(|grantee| grantee.covers(peer, &self.directory))
    }
}
