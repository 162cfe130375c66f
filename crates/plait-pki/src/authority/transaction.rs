//! The authority's state, read under the store's lock for one operation.
//!
//! The revocation list is always written before the registry. A kill between the two leaves a key revoked, never a
//! revocation forgotten.

use std::collections::BTreeMap;
use std::time::SystemTime;

use plait_core::api::Features;

use super::ca::{Ca, Holder};
use crate::disk::{Disk, KeyName, SiteFile};
use crate::document::Kind;
use crate::encoding::{Bytes, seconds};
use crate::enrolment::MAX_CHANNELS;
use crate::error::at_most;
use crate::features::require;
use crate::key::{key_id, requested_key};
use crate::registry::{MemberState, Policy, Record, Registry};
use crate::revocation::{Entry, Revocations, Subject};
use crate::trust::Trust;
use crate::{Certificate, Document, Error, Grant, Name, Request, SignedTable};

pub(super) struct Transaction<'a> {
    disk: Disk<'a>,
    now: SystemTime,
    trust: Trust,
    pub ca: Ca,
    pub own: SiteFile,
    pub registry: Registry,
    pub revocations: Revocations,
}

/// Writes a new network. If an earlier attempt was killed, its keys are used.
pub(crate) fn create_network(disk: &Disk<'_>, site: &Name, policy: &Policy, now: SystemTime) -> Result<(), Error> {
    if disk.has_members() {
        return Err(Error::Conflict("the folder holds a network's members but no site.json: restore it".into()));
    }
    let ca = Ca::new(disk.key_or_new(KeyName::Ca)?, seconds(now))?;
    disk.save_trust(&Trust::new([ca.root.der.as_ref()].into_iter())?)?;
    disk.save_registry(&Registry { policy: policy.clone(), members: BTreeMap::new() })?;
    disk.save_revocations(&Revocations::default().signed(Vec::new(), &ca.key, now)?)?;
    disk.save_tables(&[])?;
    disk.save_site(&own_certificates(disk, &ca, site, policy, seconds(now))?)
}

/// Takes back what was revoked after the backup that this authority came from.
pub(crate) fn merge_revocations(disk: Disk<'_>, documents: &[Document], now: SystemTime) -> Result<bool, Error> {
    let mut transaction = Transaction::open(disk, now)?;
    let merged = transaction.revocations.merged(documents, &transaction.trust)?;
    if merged.documents() == transaction.revocations.documents() {
        return Ok(false);
    }
    let known = std::mem::replace(&mut transaction.revocations, merged.clone());
    transaction.sign_revocations(Vec::new())?;
    for Subject { site, key, channel } in merged.subjects() {
        if known.contains(site, *key, channel.as_ref()) {
            continue;
        }
        let record = transaction.registry.members.entry(site.clone()).or_default();
        match channel {
            Some(channel) => drop(record.revoked_channels.insert(channel.clone())),
            // The backup may hold the very token that the revoked key was admitted with.
            None if record.key.is_none() && record.replaced.is_none() => {
                record.tokens.clear();
                record.key = Some(*key);
            }
            None => {}
        }
    }
    transaction.disk.save_registry(&transaction.registry)?;
    Ok(true)
}

/// Signs the authority's own table again, if a peer shows one with a higher number.
pub(crate) fn supersede_table(disk: Disk<'_>, document: &Document, now: SystemTime) -> Result<bool, Error> {
    let transaction = Transaction::open(disk, now)?;
    let shown = SignedTable::verify(document.clone(), &transaction.trust)?;
    match transaction.disk.table(&transaction.trust)? {
        Some(own) if own == shown || own.number() > shown.number() => Ok(false),
        Some(own) => transaction.sign_table(own.payload(), shown.number()).map(|()| true),
        None => transaction.disk.add_table(shown, &transaction.trust).map(|()| true),
    }
}

impl<'a> Transaction<'a> {
    pub fn open(disk: Disk<'a>, now: SystemTime) -> Result<Self, Error> {
        let own = disk.site()?;
        if own.token.is_some() {
            return Err(Error::NotAuthority(own.authority));
        }
        let (trust, key) = (disk.trust()?, disk.key(KeyName::Ca)?);
        let roots = trust.roots().iter().filter(|root| root.public_key == key.pair().public_key_raw());
        let root = roots.max_by_key(|root| root.not_after).cloned();
        let root = root.ok_or_else(|| disk.damaged_trust("no certificate in it matches keys/ca.key"))?;
        let (registry, revocations) = (disk.registry()?, disk.revocations(&trust)?);
        Ok(Self { disk, now, trust, ca: Ca { key, root }, own, registry, revocations })
    }

    pub fn adopt_policy(&mut self, policy: &Policy) -> Result<bool, Error> {
        if self.registry.policy == *policy {
            return Ok(false);
        }
        at_most(MAX_CHANNELS, "channels", policy.channels.len())?;
        self.registry.policy = policy.clone();
        self.disk.save_registry(&self.registry).map(|()| true)
    }

    pub fn reissue_own(&mut self) -> Result<bool, Error> {
        let (policy, now) = (&self.registry.policy, seconds(self.now));
        let good = |der: &Bytes| {
            Certificate::from_der(&der.0).is_ok_and(|own| {
                self.now < own.renew_at(self.now) && own.lifetime().as_secs() <= policy.cert_lifetime.as_secs().max(1)
            })
        };
        if good(&self.own.certificate)
            && policy.channels.iter().all(|name| self.own.channels.get(name).is_some_and(good))
        {
            return Ok(false);
        }
        let fresh = own_certificates(&self.disk, &self.ca, &self.own.site, policy, now)?;
        self.own.drop_expired_channels(now);
        self.own.certificate = fresh.certificate;
        self.own.channels.extend(fresh.channels);
        self.disk.save_site(&self.own).map(|()| true)
    }

    pub fn table(&self) -> Result<Option<SignedTable>, Error> {
        self.disk.table(&self.trust)
    }

    /// Refuses if a member that can still link, or renew and then link, lacks one of the features.
    pub fn check_features(&self, requires: &Features) -> Result<(), Error> {
        for (site, record) in &self.registry.members {
            let Err(missing) = require(requires, &record.features) else { continue };
            let member = self.registry.describe(site, record, &self.revocations, seconds(self.now));
            if matches!(member.state, MemberState::Active | MemberState::Lapsed) {
                return Err(Error::MemberLacksFeatures { site: site.clone(), missing });
            }
        }
        Ok(())
    }

    pub fn sign_table(&self, payload: &[u8], highest: u64) -> Result<(), Error> {
        let document = Document::sign(Kind::Table, payload.to_vec(), highest, &self.ca.key, self.now)?;
        self.disk.add_table(SignedTable::verify(document, &self.trust)?, &self.trust)
    }

    pub fn refresh_revocations(&mut self) -> Result<bool, Error> {
        if !self.revocations.needs_signing(seconds(self.now)) {
            return Ok(false);
        }
        self.sign_revocations(Vec::new()).map(|()| true)
    }

    /// Binds the name to the request's key, which the caller has checked, and issues its certificates, to expire
    /// no sooner than `least_expiry`.
    pub fn grant(
        &mut self,
        site: &Name,
        mut record: Record,
        request: &Request,
        least_expiry: u64,
    ) -> Result<Grant, Error> {
        at_most(MAX_CHANNELS, "channels", request.channels.len())?;
        let (key, now) = (requested_key(&request.site)?, seconds(self.now));
        let expires = self.ca.expiry(self.registry.policy.cert_lifetime, now).max(least_expiry);
        let holder = Holder { site, site_key: key_id(&key), issued: now, expires };
        let permitted = |channel: &&Name| {
            !record.revoked_channels.contains(*channel)
                && !self.revocations.contains(site, holder.site_key, Some(channel))
        };
        let offered: Vec<_> = self.registry.policy.channels.iter().filter(permitted).cloned().collect();
        let asked = request.channels.iter().filter(|(channel, _)| offered.contains(channel));
        let channels = asked.map(|(channel, request)| self.ca.issue(&holder, Some(channel), &requested_key(request)?));
        let channels = channels.collect::<Result<_, _>>()?;
        let certificate = self.ca.issue(&holder, None, &key)?;

        record.key = Some(holder.site_key);
        (record.renewed, record.expires) = (Some(now), Some(expires));
        record.latest_expiry = record.latest_expiry.max(expires);
        self.list_revoked_channels(site, &record)?;
        self.save_record(site, record)?;
        Ok(Grant {
            roots: self.trust.roots().iter().map(|root| Bytes(root.der.to_vec())).collect(),
            site: certificate,
            channels,
            revocations: self.revocations.documents(),
            table: self.table()?.map(|table| table.document().clone()),
            offered,
            welcome: serde_json::Value::Null,
        })
    }

    pub fn revoke_key(&mut self, site: &Name, record: &Record) -> Result<(), Error> {
        let Some(key) = record.key.filter(|key| !self.revocations.contains(site, *key, None)) else { return Ok(()) };
        // After a restore the record may be old, so allow for a certificate issued this very second.
        let expires = record.latest_expiry.max(self.ca.expiry(self.registry.policy.cert_lifetime, seconds(self.now)));
        let subject = Subject { site: site.clone(), key, channel: None };
        self.sign_revocations(vec![Entry { subject, until: self.registry.grace_ends(expires) }])
    }

    pub fn list_revoked_channels(&mut self, site: &Name, record: &Record) -> Result<(), Error> {
        let Some(key) = record.key else { return Ok(()) };
        let added: Vec<_> = (record.revoked_channels.iter())
            .filter(|channel| !self.revocations.contains(site, key, Some(channel)))
            .map(|channel| Subject { site: site.clone(), key, channel: Some(channel.clone()) })
            .map(|subject| Entry { subject, until: self.ca.root.not_after })
            .collect();
        if added.is_empty() { Ok(()) } else { self.sign_revocations(added) }
    }

    fn sign_revocations(&mut self, added: Vec<Entry>) -> Result<(), Error> {
        self.revocations = self.revocations.signed(added, &self.ca.key, self.now)?;
        self.disk.save_revocations(&self.revocations)
    }

    pub fn save_record(&mut self, site: &Name, record: Record) -> Result<(), Error> {
        self.registry.members.insert(site.clone(), record);
        self.disk.save_registry(&self.registry)
    }
}

fn own_certificates(disk: &Disk<'_>, ca: &Ca, site: &Name, policy: &Policy, now: u64) -> Result<SiteFile, Error> {
    let key = disk.key_or_new(KeyName::Own(None, None))?;
    let holder = Holder { site, site_key: key.id(), issued: now, expires: ca.expiry(policy.cert_lifetime, now) };
    let mut channels = BTreeMap::new();
    for channel in &policy.channels {
        let key = disk.key_or_new(KeyName::Own(None, Some(channel)))?;
        channels.insert(channel.clone(), ca.issue(&holder, Some(channel), key.pair())?);
    }
    let certificate = ca.issue(&holder, None, key.pair())?;
    Ok(SiteFile { site: site.clone(), authority: site.clone(), token: None, certificate, channels })
}
