//! What the site that holds the CA's key does: admit, renew, revoke, and sign the table.

mod ca;

mod transaction;

use std::time::{Duration, SystemTime};

use plait_core::api::{Feature, Features};

use self::transaction::Transaction;
pub(crate) use self::transaction::{create_network, merge_revocations, supersede_table};
use crate::certificate::BACKDATE;
use crate::disk::Disk;
use crate::encoding::seconds;
use crate::error::at_most;
use crate::features::require;
use crate::folder::Folder;
use crate::key::{key_id, requested_key};
use crate::registry::{IssuedToken, Member, MemberState, Policy, Record};
use crate::token::Secret;
use crate::{Error, Grant, JoinRequest, Name, Proof, Refusal, Request, SignedTable, Token};

const MAX_MEMBERS: usize = 10_000;
/// Inviting a site again leaves its earlier tokens good, up to this many, until one of them is used.
const MAX_TOKENS: usize = 8;
/// How long past its expiry a spent token still serves the key that spent it, whose answer may have been lost.
const RETRY_WINDOW: u64 = 60 * 60;

pub struct Authority<'a> {
    folder: &'a Folder,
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
    pub(crate) fn new(folder: &'a Folder) -> Self {
        Self { folder }
    }

    /// Brings the store in line with the policy, the table and the time, and says whether that changed anything.
    ///
    /// Call it at start, on reload, at [`crate::Credentials::renew_at`], and when the clock may have jumped. It reissues
    /// the authority's own certificates, signs `table` if it is new, and signs the revocation list afresh each day.
    /// Under a clock that cannot be right, or once the CA has expired, it keeps the certificates and the list as they are.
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
        if transaction.ca.is_current(seconds(now)) {
            transaction.disk.fold_renewals(&transaction.registry)?;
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

    /// Notes the key that a member showed on a link, and says whether that changed anything, as it can after a restore.
    ///
    /// A free name is bound to the key, which spends its tokens. If the name has gone to another key since the restore,
    /// one of the two is revoked: the later one if its token is older than this certificate, and so had been spent
    /// already, and otherwise this one.
    pub fn record_key(&self, proof: &Proof, now: SystemTime) -> Result<bool, Error> {
        let mut transaction = self.transaction(now)?;
        let Proof(certificate) = proof;
        let (site, key, issued) = (&certificate.identity.site, certificate.site_key, seconds(certificate.issued()));
        let refused = transaction.revocations.check(certificate).and(transaction.registry.check(certificate)).is_err();
        let mut record = transaction.registry.members.get(site).cloned().unwrap_or_default();
        if refused || *site == transaction.own.site || record.key == Some(key) {
            return Ok(false);
        }
        if let Some(bound) = record.key.filter(|bound| !transaction.revocations.contains(site, *bound, None)) {
            // A gateway that replaced the one on record brings the old key's revocation with it.
            if record.joined.is_none_or(|joined| issued >= joined) {
                return Ok(false);
            }
            if record.tokens.iter().all(|token| issued < token.issued) {
                return transaction.revoke_key(site, key, certificate.not_after).map(|()| true);
            }
            transaction.revoke_key(site, bound, record.latest_expiry)?;
        }
        (record.key, record.joined, record.tokens) = (Some(key), None, Vec::new());
        (record.renewed, record.expires) = (Some(issued), Some(certificate.not_after));
        record.latest_expiry = record.latest_expiry.max(certificate.not_after);
        transaction.list_revoked_channels(site, &record)?;
        transaction.save_record(site, record).map(|()| true)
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
            transaction.revoke_site(site, &record)?;
            let revoked_channels = if record.revoked { Default::default() } else { record.revoked_channels };
            record = Record { revoked_channels, replaced: Some(seconds(now)), ..Record::default() };
        }
        let secret = Secret::generate();
        let expires = seconds(now).saturating_add(valid_for.as_secs());
        let copy = Some(self.folder.copy_id()?);
        record.tokens.insert(0, IssuedToken { hash: secret.hash(), issued: seconds(now), expires, copy });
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
            None if seconds(now) + BACKDATE < token.issued => {
                return Err(Refusal::TokenNotYetValid(token.issued).into());
            }
            _ if transaction.revocations.contains(&site, key, None) => return Err(Refusal::Revoked(site).into()),
            _ => record.tokens = vec![token],
        }
        let requires = transaction.table()?.map(|table| table.requires()).unwrap_or_default();
        require(&requires, &join.features).map_err(Refusal::MissingFeatures)?;
        record.features = join.features.clone();
        record.joined.get_or_insert(seconds(now));
        let welcome = record.welcome.clone();
        let grant = transaction.grant(&site, record, &join.request, 0)?;
        // A token that was spent only in memory would be good again after a restart.
        transaction.disk.folder.flush()?;
        Ok((site, Grant { welcome, ..grant }))
    }

    /// Issues the site's certificate again, and one for each requested channel that exists and is not revoked.
    pub fn renew(&self, proof: &Proof, request: &Request, now: SystemTime) -> Result<Grant, Error> {
        let mut transaction = Transaction::open_to_renew(Disk::open(self.folder)?, now)?;
        let Proof(certificate) = proof;
        let site = &certificate.identity.site;
        transaction.revocations.check(certificate)?;
        transaction.registry.check(certificate)?;
        if !transaction.registry.within_grace(certificate, seconds(now)) {
            return Err(Refusal::Expired(certificate.not_after).into());
        }
        // A site that joined, or was replaced, after the backup that this authority came from is taken back in.
        let mut record = transaction.registry.members.get(site).cloned().unwrap_or_default();
        transaction.disk.renewal(site).into_iter().for_each(|renewal| renewal.apply(&mut record));
        let free = record.key.is_none_or(|bound| transaction.revocations.contains(site, bound, None));
        let proven =
            certificate.identity.channel.is_none() && key_id(&requested_key(&request.site)?) == certificate.key;
        if !proven || *site == transaction.own.site || !(free || record.key == Some(certificate.key)) {
            return Err(Refusal::OtherKey(site.clone()).into());
        }
        if free {
            (record.joined, record.tokens) = (None, Vec::new());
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
        let channel: Option<Name> = channel.map(str::parse).transpose()?;
        let listed = transaction.revocations.name(&site, channel.as_ref()).is_some_and(|entry| entry.before > 0);
        match channel {
            Some(channel) if listed && record.revoked_channels.contains(&channel) => {
                transaction.list_revoked_channels(&site, &record)?;
            }
            Some(channel) => {
                record.revoked_channels.insert(channel.clone());
                transaction.revoke_channel(&site, &channel, &record)?;
            }
            None if listed && record.revoked => {}
            None => {
                transaction.revoke_site(&site, &record)?;
                record.revoked = true;
                record.tokens.clear();
            }
        }
        transaction.save_record(&site, record)
    }

    /// Lets a site back into a channel, and says whether it was out. Every member must be able to follow.
    pub fn unrevoke(&self, site: &str, channel: &str, now: SystemTime) -> Result<bool, Error> {
        let mut transaction = self.transaction(now)?;
        let (site, channel): (Name, Name) = (site.parse()?, channel.parse()?);
        let Some(mut record) = transaction.registry.members.get(&site).cloned() else { return Ok(false) };
        let member = transaction.registry.describe(&site, &record, &transaction.revocations, seconds(now));
        if member.state == MemberState::Revoked {
            return Err(Error::Conflict(format!("{site} is revoked: `plait invite {site} --replace` admits it again")));
        }
        let by_name = transaction.revocations.name(&site, Some(&channel)).is_some_and(|entry| entry.before > 0);
        if !member.revoked_channels.contains(&channel) && !by_name {
            return Ok(false);
        }
        transaction.check_features(&Features::from_iter([Feature::RevokeUndo]))?;
        record.revoked_channels.remove(&channel);
        transaction.save_record(&site, record.clone())?;
        transaction.lift_channel(&site, &channel, &record).map(|()| true)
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
