//! Changing the CA.
//!
//! From `rotate` to `retire` there are two. The new one issues all certificates, and the old one vouches for it and signs
//! all documents, so a site that knows only the old one can still link, and is then told of the new. Each step takes effect
//! by one write to the bundle's files, and [`Authority::maintain`] does the rest, however often it is cut short.

use std::time::SystemTime;

use plait_core::api::{Feature, Features};
use plait_pkcs11::Uri;

use super::Authority;
use super::ca::Ca;
use super::transaction::Transaction;
use crate::disk::Disk;
use crate::encoding::{seconds, time};
use crate::key::Key;
use crate::registry::Record;
use crate::trust::Trust;
use crate::{CompanyCa, Digest, Error, MemberState, Name, Proof};

/// How long before a CA's end its successor is started.
const ROTATE_BEFORE: u64 = 2 * 31_557_600;

#[derive(Clone, Debug)]
pub struct CaStatus {
    /// Of the CA that issues certificates.
    pub fingerprint: Digest,
    pub expires: SystemTime,
    /// Its subject, if it is a company's.
    pub company: Option<String>,
    /// Where its key is, if not in the store.
    pub key: Option<Uri>,
    pub rotation: Option<Rotation>,
}

/// What [`Authority::rotate_to`] has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    Started,
    /// It is one of the network's CAs, and its key is now taken from another place.
    KeyMoved,
    Unchanged,
}

/// The old CA, and what still depends on it.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub fingerprint: Digest,
    pub expires: SystemTime,
    /// As [`CaStatus::key`].
    pub key: Option<Uri>,
    pub sites: Vec<Name>,
    /// By id.
    pub tokens: Vec<String>,
}

impl Rotation {
    pub fn is_complete(&self) -> bool {
        self.sites.is_empty() && self.tokens.is_empty()
    }
}

impl Authority<'_> {
    /// Starts a CA of Plait's own making, unless a new one has been started. Says whether it did.
    pub fn rotate(&self, now: SystemTime) -> Result<bool, Error> {
        let mut transaction = self.transaction(now)?;
        if transaction.old_ca.is_some() {
            return Ok(false);
        }
        transaction.rotate().map(|()| true)
    }

    /// Starts to move to a company's CA.
    pub fn rotate_to(&self, company: &CompanyCa, now: SystemTime) -> Result<Successor, Error> {
        // Without the present key's file, which this may be about to mend.
        let disk = Disk::open(self.folder)?;
        let (own, trust) = (disk.site()?, disk.trust()?);
        if own.token.is_some() {
            return Err(Error::NotAuthority(own.authority));
        }
        let new = Ca::of_company(company, trust.network(), &disk)?;
        if trust.roots().iter().any(|root| root.id == new.root.id) {
            let has_moved = disk.save_ca_key(&new.root, &company.key_text)?;
            return Ok(if has_moved { Successor::KeyMoved } else { Successor::Unchanged });
        }
        // What it once vouched for would count again.
        if trust.retired().iter().any(|root| root.id == new.root.id) {
            return Err(Error::UnfitCa("the network has retired this CA: have a new certificate issued".into()));
        }
        let mut transaction = Transaction::open(disk, now)?;
        if transaction.old_ca.is_some() {
            return Err(Error::Conflict("another change of CA is under way: finish it with `plait ca retire`".into()));
        }
        transaction.check_features(&Features::from_iter([Feature::Directory, Feature::CompanyCa]))?;
        transaction.start(new, &company.key_text).map(|()| Successor::Started)
    }

    /// Drops the old CA, unless something depends on it. Returns the rotation as it stood, if there was one.
    pub fn retire(&self, now: SystemTime) -> Result<Option<Rotation>, Error> {
        let mut transaction = self.transaction(now)?;
        let rotation = transaction.rotation();
        if rotation.as_ref().is_some_and(Rotation::is_complete) {
            transaction.retire()?;
        }
        Ok(rotation)
    }

    /// Notes that a member which has stored the bundle showed this certificate, and says whether it has thereby moved to
    /// the new CA.
    pub fn record_move(&self, proof: &Proof, now: SystemTime) -> Result<bool, Error> {
        let (mut transaction, Proof(shown)) = (self.transaction(now)?, proof);
        let record = transaction.registry.members.get(&shown.identity.site);
        let Some(record) = record.filter(|record| record.is_moved_by(shown, &transaction.trust)).cloned() else {
            return Ok(false);
        };
        transaction.save_record(&shown.identity.site, Record { ca: shown.issuer, ..record }).map(|()| true)
    }

    pub fn ca_status(&self, now: SystemTime) -> Result<CaStatus, Error> {
        let transaction = self.transaction(now)?;
        let Ca { root, signer } = &transaction.ca;
        let (company, key) = (root.is_company.then(|| root.parsed().subject().to_string()), signer.uri().cloned());
        Ok(CaStatus {
            fingerprint: root.hash(),
            expires: time(root.not_after),
            company,
            key,
            rotation: transaction.rotation(),
        })
    }
}

impl Transaction<'_> {
    /// The old CA is retired unasked only once it has expired, since that ends the use of every earlier backup.
    pub(super) fn advance_rotation(&mut self) -> Result<bool, Error> {
        let now = seconds(self.now);
        // A company's CA is never left for one that the company knows nothing of.
        let is_due = !self.ca.root.is_company && now + ROTATE_BEFORE > self.ca.root.not_after;
        match &self.old_ca {
            _ if !self.ca.is_current(now) => return Ok(false),
            Some(old) if now > old.root.not_after && self.rotation().is_some_and(|rotation| rotation.is_complete()) => {
                self.retire()?;
                tracing::info!(event = "ca_retired", "the old CA has expired, and is retired; take a new backup");
            }
            None if is_due && self.check_features(&needed()).is_ok() => {
                self.rotate()?;
                tracing::info!(
                    event = "ca_rotated",
                    "the CA nears its end, so a new one is started; take a new backup"
                );
            }
            Some(_) => return Ok(false),
            None => {
                if !self.trust.retired().is_empty() {
                    self.finish_retiring()?;
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn rotate(&mut self) -> Result<(), Error> {
        self.check_features(&needed())?;
        if !Ca::could_be_time(seconds(self.now)) {
            return Err(Error::Conflict("this machine's clock has not been set: correct it first".into()));
        }
        let key = Key::generate()?;
        let text = key.to_pem();
        self.start(Ca::new(key, &self.ca.root.network, seconds(self.now))?, &text)
    }

    fn start(&mut self, new: Ca, key_text: &str) -> Result<(), Error> {
        self.ca.check_key()?;
        self.disk.save_ca_key(&new.root, key_text)?;
        self.trust = Trust::of(vec![self.ca.root.clone(), new.root.clone()])?.after(&self.trust);
        self.old_ca = Some(std::mem::replace(&mut self.ca, new));
        self.disk.save_trust(&self.trust)?;
        self.disk.folder.flush()
    }

    pub(super) fn retire(&mut self) -> Result<(), Error> {
        self.ca.check_key()?;
        // First, so that an old CA whose token is lost can still be retired.
        self.old_ca = None;
        self.reissue_own()?;
        self.trust = Trust::of(vec![self.ca.root.clone()])?.after(&self.trust);
        self.finish_retiring()
    }

    fn finish_retiring(&self) -> Result<(), Error> {
        self.disk.save_trust(&self.trust)?;
        self.disk.delete_other_ca_keys(&self.ca.root);
        Ok(())
    }

    fn rotation(&self) -> Option<Rotation> {
        let (Ca { root: old, signer }, new) = (self.old_ca.as_ref()?, Some(self.ca.root.id));
        let behind = self.registry.members.iter().filter(|(_, record)| record.ca != new);
        let behind =
            behind.map(|(site, record)| self.registry.describe(site, record, &self.revocations, seconds(self.now)));
        let sites = behind.filter(|member| matches!(member.state, MemberState::Active | MemberState::Lapsed));
        Some(Rotation {
            fingerprint: old.hash(),
            expires: time(old.not_after),
            key: signer.uri().cloned(),
            sites: sites.map(|member| member.name).collect(),
            tokens: self.open_tokens().into_iter().filter(|token| token.ca != new).map(|token| token.id).collect(),
        })
    }
}

fn needed() -> Features {
    Features::from_iter([Feature::Directory])
}
