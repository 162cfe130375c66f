//! Tokens: making, listing and revoking them, and spending one that is for a single site.

use std::time::{Duration, SystemTime};

use plait_core::api::{Feature, Features};

use super::Authority;
use super::transaction::Transaction;
use crate::certificate::BACKDATE;
use crate::disk::Disk;
use crate::document::MAX_PAYLOAD;
use crate::encoding::{seconds, time};
use crate::error::at_most;
use crate::features::require;
use crate::registry::{IssuedToken, Record, ReusableToken};
use crate::revocation::Change;
use crate::token::Secret;
use crate::{Digest, Error, Grant, JoinRequest, Name, Refusal, Terms, Token, Versions, Welcome};

const MAX_MEMBERS: usize = 10_000;
/// Inviting a site again leaves its earlier tokens good, up to this many, until one of them is used.
const MAX_TOKENS: usize = 8;
/// How long past its expiry a spent token still serves the key that spent it, whose answer may have been lost.
const RETRY_WINDOW: u64 = 60 * 60;

#[derive(Clone, Debug)]
pub struct Invitation {
    pub site: Name,
    /// Where the site finds the authority.
    pub endpoints: Vec<String>,
    pub valid_for: Duration,
    /// Revoke the keys and tokens that the site has, if any.
    pub replace: bool,
    /// Handed to the site when it joins.
    pub welcome: serde_json::Value,
}

/// A token that could still admit a site.
#[derive(Clone, Debug)]
pub struct OpenToken {
    /// From a hash of its secret.
    pub id: String,
    /// `None` if it is reusable.
    pub site: Option<Name>,
    pub issued: SystemTime,
    pub expires: SystemTime,
    pub terms: Terms,
    pub used: u32,
    pub(super) ca: Option<Digest>,
}

impl<'a> Authority<'a> {
    /// A channel that was revoked stays so when the site is replaced, unless the whole site was revoked too.
    ///
    /// For a site that has joined and is not to be replaced, it gives a [receipt](Token::is_receipt).
    pub fn invite(&self, invitation: &Invitation, now: SystemTime) -> Result<Token, Error> {
        let Invitation { site, endpoints, valid_for, replace, welcome } = invitation;
        let mut transaction = self.transaction(now)?;
        let mut record = transaction.record_to_invite(site, *replace)?;
        if *replace {
            transaction.revoke_site(site, &record)?;
            let revoked_channels = if record.revoked { Default::default() } else { record.revoked_channels };
            record = Record { revoked_channels, replaced: Some(seconds(now)), ..Record::default() };
        } else if record.key.is_some() {
            return Ok(transaction.token(endpoints, Some(site), Secret::NONE));
        }
        let (secret, issued) = transaction.issue_token(*valid_for)?;
        record.tokens.insert(0, issued);
        record.tokens.truncate(MAX_TOKENS);
        record.welcome = welcome.clone();
        transaction.save_record(site, record)?;
        Ok(transaction.token(endpoints, Some(site), secret))
    }

    /// Whether [`Self::invite`] would accept the site.
    pub fn check_invitation(&self, site: &Name, replace: bool, now: SystemTime) -> Result<(), Error> {
        self.transaction(now)?.record_to_invite(site, replace).map(drop)
    }

    /// Spends a token on the key in the request, and returns the new member's name and its certificates.
    pub fn enrol(&self, join: &JoinRequest, now: SystemTime) -> Result<(Name, Grant), Error> {
        let mut transaction = self.transaction_for(join, now)?;
        let hash = join.secret.hash();
        let issued = |record: &Record| record.tokens.iter().find(|token| token.hash == hash).cloned();
        let (site, mut record, token) = (transaction.registry.members.iter())
            .find_map(|(site, record)| issued(record).map(|token| (site.clone(), record.clone(), token)))
            .ok_or(Refusal::UnknownToken)?;
        let key = join.request.key_id()?;
        match record.key {
            Some(bound) if bound != key || seconds(now) > token.expires.saturating_add(RETRY_WINDOW) => {
                return Err(Refusal::TokenSpent.into());
            }
            Some(_) => {}
            None => token.check(seconds(now))?,
        }
        record.tokens = vec![token];
        let grant = transaction.admit(&site, record, join)?;
        transaction.with_documents(grant, join).map(|grant| (site, grant))
    }

    /// Oldest first.
    pub fn tokens(&self, now: SystemTime) -> Result<Vec<OpenToken>, Error> {
        Ok(self.transaction(now)?.open_tokens())
    }

    /// Says whether the token was good until now; `None` if there is none with this id. Sites that it admitted stay.
    pub fn revoke_token(&self, id: &str, now: SystemTime) -> Result<Option<bool>, Error> {
        let mut transaction = self.transaction(now)?;
        let was_open = transaction.open_tokens().iter().any(|token| token.id == id);
        let registry = transaction.registry_mut();
        let unspent = registry.members.values_mut().filter(|record| record.key.is_none());
        let reusable = registry.reusable.iter_mut().map(|reusable| &mut reusable.token);
        let mut all = unspent.flat_map(|record| &mut record.tokens).chain(reusable);
        let Some(token) = all.find(|token| token.hash.short() == id) else { return Ok(None) };
        (token.revoked, token.expires) = (true, 0);
        transaction.disk.save_registry(&transaction.registry)?;
        match transaction.sign_revocations(vec![Change::NoteTokens]) {
            // Only a rollback of this disk needs the list to say it.
            Ok(()) | Err(Error::CaKey(_)) => Ok(Some(was_open)),
            Err(error) => Err(error),
        }
    }

    /// Anyone may ask to join, so one who has no token must cost next to nothing.
    pub(super) fn transaction_for(&self, join: &JoinRequest, now: SystemTime) -> Result<Transaction<'a>, Error> {
        let disk = Disk::open(self.folder)?;
        if disk.site()?.token.is_none() && !disk.stored_registry()?.has_token(join.secret.hash()) {
            return Err(Refusal::UnknownToken.into());
        }
        Transaction::open(disk, now)
    }
}

impl IssuedToken {
    pub(super) fn check(&self, now: u64) -> Result<(), Refusal> {
        match self {
            Self { revoked: true, .. } => Err(Refusal::UnknownToken),
            Self { expires, .. } if now > *expires => Err(Refusal::TokenExpired(*expires)),
            Self { issued, .. } if now + BACKDATE < *issued => Err(Refusal::TokenNotYetValid(*issued)),
            _ => Ok(()),
        }
    }
}

impl ReusableToken {
    pub(super) fn is_used_up(&self) -> bool {
        self.terms.uses.is_some_and(|uses| self.used >= uses)
    }
}

impl Transaction<'_> {
    pub(super) fn issue_token(&self, valid_for: Duration) -> Result<(Secret, IssuedToken), Error> {
        let (secret, issued) = (Secret::generate(), seconds(self.now));
        let (expires, copy) = (issued.saturating_add(valid_for.as_secs()), Some(self.disk.folder.copy_id()?));
        let token =
            IssuedToken { hash: secret.hash(), issued, expires, copy, ca: Some(self.ca.root.id), revoked: false };
        Ok((secret, token))
    }

    pub(super) fn token(&self, endpoints: &[String], site: Option<&Name>, secret: Secret) -> Token {
        let token = Token::new(endpoints.to_vec(), self.own.site.clone(), site.cloned(), self.ca.root.hash(), secret);
        Token { network: Some(self.ca.root.network.clone()), has_company_ca: self.has_company_ca(), ..token }
    }

    pub(super) fn open_tokens(&self) -> Vec<OpenToken> {
        let describe = |token: &IssuedToken, site: Option<&Name>, terms: Terms, used| OpenToken {
            id: token.hash.short(),
            site: site.cloned(),
            issued: time(token.issued),
            expires: time(token.expires),
            terms,
            used,
            ca: token.ca,
        };
        let once = Terms { uses: Some(1), ..Terms::default() };
        let mut tokens = Vec::new();
        for (site, record) in self.registry.members.iter().filter(|(_, record)| record.key.is_none()) {
            tokens.extend(record.tokens.iter().map(|token| describe(token, Some(site), once.clone(), 0)));
        }
        let reusable = self.registry.reusable.iter().filter(|reusable| !reusable.is_used_up());
        tokens.extend(reusable.map(|ReusableToken { token, terms, used }| describe(token, None, terms.clone(), *used)));
        tokens.retain(|token| seconds(self.now) <= seconds(token.expires));
        tokens.sort_by_key(|token| token.issued);
        tokens
    }

    /// Binds the name to the request's key, once the caller has checked its token.
    pub(super) fn admit(&mut self, site: &Name, mut record: Record, join: &JoinRequest) -> Result<Grant, Error> {
        if record.revoked || self.revocations.contains(site, join.request.key_id()?, None) {
            return Err(Refusal::Revoked(site.clone()).into());
        }
        let requires = self.table()?.map(|table| table.requires()).unwrap_or_default();
        let mut requires = Features(&requires.0 | &Welcome::from_value(&record.welcome).requires.0);
        if self.has_company_ca() {
            requires.0.extend(Features::from_iter([Feature::CompanyCa]).0);
        }
        require(&requires, &join.features).map_err(Refusal::MissingFeatures)?;
        record.joined.get_or_insert(seconds(self.now));
        // Later changes of features come by its links, which limit how often the directory is signed for them.
        if record.key.is_none() {
            (record.ca, record.features) = (Some(self.ca.root.id), join.features.clone());
        }
        let welcome = record.welcome.clone();
        let grant = self.grant(site, record, &join.request, 0)?;
        // A token that was spent only in memory would be good again after a restart.
        self.disk.folder.flush()?;
        Ok(Grant { welcome, ..grant })
    }

    pub(super) fn with_documents(&self, grant: Grant, join: &JoinRequest) -> Result<Grant, Error> {
        if !join.features.has(Feature::Directory) || !grant.is_complete() {
            return Ok(grant);
        }
        Ok(Grant { documents: self.disk.documents(&self.trust)?.updates_since(&Versions::new()), ..grant })
    }

    fn record_to_invite(&self, site: &Name, replace: bool) -> Result<Record, Error> {
        let conflict = |what: &str| Err(Error::Conflict(format!("{site} {what}")));
        let is_revoked = |record: &Record| {
            record.revoked || record.key.is_some_and(|key| self.revocations.contains(site, key, None))
        };
        match self.registry.members.get(site) {
            _ if *site == self.own.site => conflict("is this site's own name"),
            // Whoever holds the token chose the name, and must not get what is meant for another site.
            Some(Record { site: Some(_), .. }) => {
                conflict(&format!("joined with a reusable token: `plait remove {site}` frees the name"))
            }
            Some(record) if is_revoked(record) && !replace => conflict("is revoked: add --replace to admit it again"),
            Some(record) if !replace => Ok(record.clone()),
            record => {
                self.check_room(site, MAX_PAYLOAD)?;
                Ok(record.cloned().unwrap_or_default())
            }
        }
    }

    /// A revocation must never fail for want of room, so each site is admitted only if all of them would fit in
    /// `list_bytes` of the list.
    pub(super) fn check_room(&self, newcomer: &Name, list_bytes: usize) -> Result<(), Refusal> {
        let members = &self.registry.members;
        at_most(MAX_MEMBERS, "sites", members.len() + usize::from(!members.contains_key(newcomer)))?;
        let unlisted = members.iter().filter(|(_, record)| !record.revoked).map(|(site, _)| site);
        match self.revocations.size_with(unlisted.chain([newcomer])) <= list_bytes {
            true => Ok(()),
            false => Err(Refusal::RevocationsFull),
        }
    }
}
