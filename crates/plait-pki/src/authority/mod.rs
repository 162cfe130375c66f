//! What the site that holds the CA's key does: admit, renew, revoke, and sign the table.

mod ca;

mod transaction;

use std::path::Path;
use std::time::{Duration, SystemTime};

use plait_core::api::Features;

use self::transaction::Transaction;
pub(crate) use self::transaction::{create_network, merge_revocations, supersede_table};
use crate::disk::Disk;
use crate::encoding::seconds;
use crate::error::at_most;
use crate::features::require;
use crate::key::{key_id, requested_key};
use crate::registry::{IssuedToken, Member, Policy, Record};
use crate::token::Secret;
use crate::{Error, Grant, JoinRequest, Name, Proof, Refusal, Request, SignedTable, Token};

const MAX_MEMBERS: usize = 10_000;
/// Inviting a site again leaves its earlier tokens good, up to this many, until one of them is used.
const MAX_TOKENS: usize = 8;
/// How long past its expiry a spent token still serves the key that spent it, whose answer may have been lost.
const RETRY_WINDOW: u64 = 60 * 60;

pub struct Authority<'a> {
    folder: &'a Path,
}

#[derive(Clone, Debug)]
pub struct Invitation {
    pub site: Name,
    /// Where the site finds the authority.
    pub endpoint: String,
    pub valid_for: Duration,
    /// Revoke the keys and tokens that the site has, if any.
    pub replace: bool,
    /// Handed to the site when it joins.
    pub welcome: serde_json::Value,
}

impl<'a> Authority<'a> {
    pub(crate) fn new(folder: &'a Path) -> Self {
        Self { folder }
    }

    /// Brings the store in line with the policy, the table and the time, and says whether that changed anything.
    ///
    /// Call it at start, on reload, at [`crate::Credentials::renew_at`], and when the clock may have jumped. It reissues
    /// the authority's own certificates, signs `table` if it is new, and signs the revocation list afresh each day.
    /// A new table that `requires` a feature which some member lacks is refused, and then nothing changes.
    pub fn maintain(&self, policy: &Policy, table: &[u8], requires: &Features, now: SystemTime) -> Result<bool, Error> {
        let mut transaction = self.transaction(now)?;
        let (payload, signed) = (SignedTable::encode(requires, table), transaction.table()?);
        let is_new = signed.as_ref().is_none_or(|signed| signed.payload() != payload);
        if is_new {
            transaction.check_features(requires)?;
        }
        let changed = transaction.adopt_policy(policy)? | transaction.reissue_own()?;
        if is_new {
            transaction.sign_table(&payload, signed.map_or(0, |signed| signed.number()))?;
        }
        Ok(changed | is_new | transaction.refresh_revocations()?)
    }

    /// Whether [`Self::maintain`] would accept a new table that requires these features.
    pub fn check_features(&self, requires: &Features, now: SystemTime) -> Result<(), Error> {
        self.transaction(now)?.check_features(requires)
    }

    /// Notes the features that a member listed on a link, and says whether they had changed. If not, nothing is written.
    pub fn record_features(&self, site: &str, features: Features, now: SystemTime) -> Result<bool, Error> {
        let mut transaction = self.transaction(now)?;
        match transaction.registry.members.get(site).filter(|record| record.features != features).cloned() {
            Some(record) => transaction.save_record(&site.parse()?, Record { features, ..record }).map(|()| true),
            None => Ok(false),
        }
    }

    pub fn members(&self, now: SystemTime) -> Result<Vec<Member>, Error> {
        let Transaction { registry, revocations, .. } = self.transaction(now)?;
        let describe = |(name, record)| registry.describe(name, record, &revocations, seconds(now));
        Ok(registry.members.iter().map(describe).collect())
    }

    /// A channel that was revoked stays so when the site is replaced, unless the whole site was revoked too.
    pub fn invite(&self, invitation: &Invitation, now: SystemTime) -> Result<Token, Error> {
        let Invitation { site, endpoint, valid_for, replace, welcome } = invitation;
        let mut transaction = self.transaction(now)?;
        let mut record = transaction.record_to_invite(site, *replace)?;
        if *replace {
            transaction.revoke_key(site, &record)?;
            let revoked_channels = if record.revoked { Default::default() } else { record.revoked_channels };
            record = Record { revoked_channels, replaced: Some(seconds(now)), ..Record::default() };
        }
        let secret = Secret::generate();
        let expires = seconds(now).saturating_add(valid_for.as_secs());
        record.tokens.insert(0, IssuedToken { hash: secret.hash(), expires });
        record.tokens.truncate(MAX_TOKENS);
        record.welcome = welcome.clone();
        transaction.save_record(site, record)?;
        let (authority, ca) = (transaction.own.site.clone(), transaction.ca.root.hash());
        Ok(Token { endpoint: endpoint.clone(), authority, site: site.clone(), ca, secret })
    }

    /// Whether [`Self::invite`] would accept the site.
    pub fn check_invitation(&self, site: &Name, replace: bool, now: SystemTime) -> Result<(), Error> {
        self.transaction(now)?.record_to_invite(site, replace).map(drop)
    }

    /// Spends a token on the key in the request, and returns the new member's name and its certificates.
    pub fn enrol(&self, join: &JoinRequest, now: SystemTime) -> Result<(Name, Grant), Error> {
        let mut transaction = self.transaction(now)?;
        let hash = join.secret.hash();
        let issued = |record: &Record| record.tokens.iter().find(|token| token.hash == hash).cloned();
        let (site, mut record, token) = (transaction.registry.members.iter())
            .find_map(|(site, record)| issued(record).map(|token| (site.clone(), record.clone(), token)))
            .ok_or(Refusal::UnknownToken)?;
        let key = key_id(&requested_key(&join.request.site)?);
        match record.key {
            Some(bound) if bound != key || seconds(now) > token.expires.saturating_add(RETRY_WINDOW) => {
                return Err(Refusal::TokenSpent.into());
            }
            None if seconds(now) > token.expires => return Err(Refusal::TokenExpired(token.expires).into()),
            _ if transaction.revocations.contains(&site, key, None) => return Err(Refusal::Revoked(site).into()),
            _ => record.tokens = vec![token],
        }
        let requires = transaction.table()?.map(|table| table.requires()).unwrap_or_default();
        require(&requires, &join.features).map_err(Refusal::MissingFeatures)?;
        record.features = join.features.clone();
        let welcome = record.welcome.clone();
        let grant = transaction.grant(&site, record, &join.request, 0)?;
        Ok((site, Grant { welcome, ..grant }))
    }

    /// Issues the site's certificate again, and one for each requested channel that exists and is not revoked.
    pub fn renew(&self, proof: &Proof, request: &Request, now: SystemTime) -> Result<Grant, Error> {
        let mut transaction = self.transaction(now)?;
        let Proof(certificate) = proof;
        let site = &certificate.identity.site;
        transaction.revocations.check(certificate)?;
        transaction.registry.check(certificate)?;
        if !transaction.registry.within_grace(certificate, seconds(now)) {
            return Err(Refusal::Expired(certificate.not_after).into());
        }
        // A site that joined, or was replaced, after the backup that this authority came from is taken back in.
        let mut record = transaction.registry.members.get(site).cloned().unwrap_or_default();
        let free = record.key.is_none_or(|bound| transaction.revocations.contains(site, bound, None));
        let proven =
            certificate.identity.channel.is_none() && key_id(&requested_key(&request.site)?) == certificate.key;
        if !proven || *site == transaction.own.site || !(free || record.key == Some(certificate.key)) {
            return Err(Refusal::OtherKey(site.clone()).into());
        }
        if free {
            record.tokens.clear();
        }
        // A certificate from the future may mean that this clock is behind. Once that is put right, the new one must
        // not have expired long ago.
        let least_expiry = if seconds(now) < certificate.not_before { certificate.not_after } else { 0 };
        transaction.grant(site, record, request, least_expiry)
    }

    /// Shuts a site out, wholly or from one channel, and blocks reissue. Doing it twice is harmless.
    pub fn revoke(&self, site: &str, channel: Option<&str>, now: SystemTime) -> Result<(), Error> {
        let mut transaction = self.transaction(now)?;
        let site: Name = site.parse()?;
        if site == transaction.own.site {
            return Err(Error::Conflict(format!("{site} is the authority, which cannot be revoked")));
        }
        let mut record = transaction.registry.members.get(&site).cloned().unwrap_or_default();
        match channel {
            Some(channel) => {
                record.revoked_channels.insert(channel.parse()?);
                transaction.list_revoked_channels(&site, &record)?;
            }
            None => {
                transaction.revoke_key(&site, &record)?;
                record.revoked = true;
                record.tokens.clear();
            }
        }
        transaction.save_record(&site, record)
    }

    fn transaction(&self, now: SystemTime) -> Result<Transaction<'a>, Error> {
        Transaction::open(Disk::open(self.folder)?, now)
    }
}

impl Transaction<'_> {
    fn record_to_invite(&self, site: &Name, replace: bool) -> Result<Record, Error> {
        let conflict = |what: &str| Err(Error::Conflict(format!("{site} {what}")));
        match self.registry.members.get(site) {
            _ if *site == self.own.site => conflict("is this site's own name"),
            Some(record) if record.revoked && !replace => conflict("is revoked: add --replace to admit it again"),
            Some(record) if record.key.is_some() && !replace => {
                conflict("has already joined: add --replace to revoke its keys and admit a new gateway in its place")
            }
            Some(record) => Ok(record.clone()),
            None => {
                at_most(MAX_MEMBERS, "sites", self.registry.members.len() + 1)?;
                Ok(Record::default())
            }
        }
    }
}
