//! The authority's record of its members. Times are Unix seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use plait_core::api::Features;
use serde::{Deserialize, Serialize};

use crate::certificate::BACKDATE;
use crate::encoding::{Digest, time};
use crate::revocation::Revocations;
use crate::{Certificate, Name, Refusal};

/// What the authority's file says about certificates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub cert_lifetime: Duration,
    pub renew_grace: Duration,
    /// The channels that certificates are issued for.
    pub channels: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Registry {
    pub policy: Policy,
    pub members: BTreeMap<Name, Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// The key that the name is bound to.
    pub key: Option<Digest>,
    /// Once there is a key, only the token that was spent on it.
    pub tokens: Vec<IssuedToken>,
    pub welcome: serde_json::Value,
    /// When the token was spent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub joined: Option<u64>,
    pub renewed: Option<u64>,
    /// Of the certificates issued last.
    pub expires: Option<u64>,
    /// The latest expiry of any certificate, which differs once `cert_lifetime` has been shortened.
    pub latest_expiry: u64,
    pub revoked: bool,
    pub revoked_channels: BTreeSet<Name>,
    /// When it was last replaced. Earlier certificates are refused here even if a restored backup never knew their key.
    pub replaced: Option<u64>,
    /// As the site last listed them.
    #[serde(skip_serializing_if = "crate::features::is_empty")]
    pub features: Features,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IssuedToken {
    pub hash: Digest,
    #[serde(default)]
    pub issued: u64,
    pub expires: u64,
    /// The copy of the authority's folder that it was made in. Another cannot know whether it has been spent.
    #[serde(default)]
    pub copy: Option<u64>,
}

/// A site as `plait sites` shows it.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: Name,
    pub state: MemberState,
    pub key: Option<Digest>,
    pub renewed: Option<SystemTime>,
    /// Of its certificates or, until it joins, of its token.
    pub expires: Option<SystemTime>,
    pub revoked_channels: Vec<Name>,
    pub features: Features,
    pub welcome: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Invited,
    InvitationExpired,
    Active,
    /// Expired, and may still renew.
    Lapsed,
    Expired,
    Revoked,
}

impl Registry {
    /// Refuses by name what the revocation list refuses by key.
    pub fn check(&self, certificate: &Certificate) -> Result<(), Refusal> {
        let site = &certificate.identity.site;
        let Some(record) = self.members.get(site) else { return Ok(()) };
        let superseded = record.key != Some(certificate.site_key)
            && record.replaced.is_some_and(|when| certificate.not_before + BACKDATE <= when);
        match &certificate.identity.channel {
            _ if record.revoked || superseded => Err(Refusal::Revoked(site.clone())),
            Some(channel) if record.revoked_channels.contains(channel) => {
                Err(Refusal::ChannelRevoked { site: site.clone(), channel: channel.clone() })
            }
            _ => Ok(()),
        }
    }

    pub fn blocks(&self, site: &str, channel: &str) -> bool {
        self.members.get(site).is_some_and(|record| record.revoked || record.revoked_channels.contains(channel))
    }

    /// Also true of a certificate from the future, which a clock since corrected has left behind.
    pub fn within_grace(&self, certificate: &Certificate, now: u64) -> bool {
        now <= self.grace_ends(certificate.not_after)
    }

    pub fn grace_ends(&self, expires: u64) -> u64 {
        expires.saturating_add(self.policy.renew_grace.as_secs())
    }

    pub fn describe(&self, name: &Name, record: &Record, revocations: &Revocations, now: u64) -> Member {
        let token_expires = record.tokens.iter().map(|token| token.expires).max();
        let expires = if record.key.is_some() { record.expires } else { token_expires };
        let current = expires.is_some_and(|expires| now <= expires);
        let state = match record.key {
            _ if record.revoked => MemberState::Revoked,
            Some(key) if revocations.contains(name, key, None) => MemberState::Revoked,
            Some(_) if current => MemberState::Active,
            Some(_) if now <= self.grace_ends(expires.unwrap_or(0)) => MemberState::Lapsed,
            Some(_) => MemberState::Expired,
            None if current => MemberState::Invited,
            None => MemberState::InvitationExpired,
        };
        let listed = record.key.into_iter().flat_map(|key| revocations.channels(name, key));
        let revoked_channels: BTreeSet<_> = record.revoked_channels.iter().chain(listed).collect();
        Member {
            name: name.clone(),
            state,
            features: record.features.clone(),
            key: record.key,
            renewed: record.renewed.map(time),
            expires: expires.map(time),
            revoked_channels: revoked_channels.into_iter().cloned().collect(),
            welcome: record.welcome.clone(),
        }
    }
}
