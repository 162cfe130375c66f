//! A site's keys, certificates and signed documents on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use plait_core::api::Features;

use crate::authority::{self, Authority};
use crate::credentials::check_name;
use crate::disk::{Disk, KeyName, SiteFile};
use crate::encoding::{Bytes, Digest, seconds};
use crate::enrolment::{MAX_CHAIN, MAX_CHANNELS};
use crate::error::at_most;
use crate::folder::{Folder, Revision};
use crate::trust::Trust;
use crate::{
    Certificate, CompanyCa, Credentials, Document, Documents, Error, Grant, JoinRequest, Name, Policy, Refusal,
    Request, SignedTable, Token, Updates,
};

/// Each call locks the folder, reads it and writes it, so commands and a daemon can share it. Calls block.
#[derive(Clone, Debug)]
pub struct Store {
    pub(crate) folder: Folder,
}

impl Store {
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Folder::new(folder.into()) }
    }

    /// For a running site: what cannot be written is kept in memory, shared with clones, and written when it can be.
    pub fn with_write_back(self) -> Self {
        Self { folder: self.folder.with_write_back() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder.path
    }

    /// Takes no lock and reads no file, unless something is unsaved: that is tried again first.
    pub fn revision(&self) -> Revision {
        let revision = self.folder.revision();
        if revision.unsaved().is_some() && Disk::open(&self.folder).is_ok() { self.folder.revision() } else { revision }
    }

    pub fn load(&self) -> Result<Credentials, Error> {
        Disk::open(&self.folder)?.credentials()
    }

    /// Makes a network, with `site` as its authority. Does nothing if that has been done.
    pub fn init(&self, site: &Name, policy: &Policy, now: SystemTime) -> Result<Credentials, Error> {
        self.init_under(None, site, policy, now)
    }

    /// As [`Self::init`], under a company's CA if one is given.
    pub fn init_under(
        &self,
        ca: Option<&CompanyCa>,
        site: &Name,
        policy: &Policy,
        now: SystemTime,
    ) -> Result<Credentials, Error> {
        let disk = Disk::create(&self.folder)?;
        match disk.site_if_any()? {
            Some(present) if present.token.is_none() && present.site == *site => {}
            Some(present) => return Err(self.occupied(&present)),
            None => authority::create_network(&disk, ca, site, policy, now)?,
        }
        disk.credentials()
    }

    /// What only the authority can do. On another site, each of its methods gives [`Error::NotAuthority`].
    pub fn authority(&self) -> Authority<'_> {
        Authority::new(&self.folder)
    }

    /// The keys are stored first and tied to the token, so a retry shows the same keys and a new token gets new ones.
    pub fn join_request(&self, token: &Token, channels: &[Name]) -> Result<JoinRequest, Error> {
        let disk = Disk::create(&self.folder)?;
        self.check_free_for(token, &disk)?;
        let (request, secret) = (request(&disk, Some(token.key_set), channels)?, token.secret.clone());
        Ok(JoinRequest { secret, request, features: Features::supported(), claim: token.claim.clone() })
    }

    pub fn finish_join(&self, token: &Token, grant: &Grant, now: SystemTime) -> Result<Credentials, Error> {
        let disk = Disk::open(&self.folder)?;
        let name = self.check_free_for(token, &disk)?;
        let trust = Trust::new(grant.roots.iter().map(|root| root.0.as_slice()), token.network.as_ref())?;
        if !trust.roots().iter().any(|root| root.hash() == token.ca) {
            return Err(Refusal::OtherNetwork.into());
        }
        if let Ok(present) = disk.site()
            && Certificate::from_der(&present.certificate.0).is_ok_and(|own| own.identity.network != *trust.network())
        {
            return Err(self.occupied(&present));
        }
        let mut site = SiteFile {
            site: name.clone(),
            authority: token.authority.clone(),
            token: Some(token.key_set),
            certificate: grant.site.clone(),
            channels: BTreeMap::new(),
            chain: Vec::new(),
            has_documents: true,
        };
        let trust = disk.trust().map_or(trust.clone(), |earlier| trust.after(&earlier));
        take_certificates(&disk, &mut site, grant, &trust, now)?;
        // A site that joins again may know of revocations that an authority restored from a backup does not.
        let revocations = disk.revocations(&trust).unwrap_or_default().merged(&grant.revocations, &trust)?;
        let table = grant.table.clone().map(|table| SignedTable::verify(table, &trust)).transpose()?;
        let documents = Documents::default().apply(grant.documents.clone(), &trust)?;

        disk.save_trust(&trust)?;
        disk.save_revocations(&revocations)?;
        disk.save_documents(&documents)?;
        disk.save_tables(table.as_slice())?;
        disk.save_site(&site)?;
        disk.credentials()
    }

    /// Asks to renew the site's certificate, and for a certificate for each of `channels`.
    pub fn request(&self, channels: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Request, Error> {
        let channels = channels.into_iter().map(|name| name.as_ref().parse()).collect::<Result<Vec<_>, _>>()?;
        let disk = Disk::open(&self.folder)?;
        request(&disk, disk.site()?.token, &channels)
    }

    /// Takes up the answer to a [`Self::request`], with the table and the revocations that came with it.
    pub fn install(&self, grant: &Grant, now: SystemTime) -> Result<Credentials, Error> {
        let disk = Disk::open(&self.folder)?;
        let (mut site, trust) = (disk.site()?, disk.trust()?);
        take_certificates(&disk, &mut site, grant, &trust, now)?;
        merge_revocations(&disk, &trust, &grant.revocations)?;
        if let Some(table) = &grant.table {
            keep_newer_table(&disk, &trust, table)?;
        }
        disk.save_site(&site)?;
        disk.credentials()
    }

    /// Merges what a peer showed. If anything changed: load again, recheck every peer, and pass the lists on.
    pub fn accept_revocations(&self, documents: &[Document], now: SystemTime) -> Result<bool, Error> {
        let disk = Disk::open(&self.folder)?;
        match disk.site()?.token {
            Some(_) => merge_revocations(&disk, &disk.trust()?, documents),
            None => authority::merge_revocations(disk, documents, now),
        }
    }

    /// Keeps a peer's table if it is newer, and says whether the stored one changed.
    ///
    /// The authority sees a newer table only after a restore. It then signs its own again, under a higher number.
    pub fn accept_table(&self, document: &Document, now: SystemTime) -> Result<bool, Error> {
        let disk = Disk::open(&self.folder)?;
        match disk.site()?.token {
            Some(_) => keep_newer_table(&disk, &disk.trust()?, document),
            None => authority::supersede_table(disk, document, now),
        }
    }

    /// Takes up a peer's signed maps if they are newer, and says whether anything changed. The authority deals with them
    /// as with a table.
    pub fn accept_documents(&self, updates: Updates, now: SystemTime) -> Result<bool, Error> {
        let disk = Disk::open(&self.folder)?;
        if disk.site()?.token.is_none() {
            return authority::supersede_documents(disk, &updates, now);
        }
        let trust = disk.trust()?;
        let known = disk.documents(&trust)?;
        let before = known.versions();
        let documents = known.apply(updates, &trust)?;
        if documents.versions() == before {
            return Ok(false);
        }
        // The bundle first: a site that is killed in between is sent the documents again.
        let bundle = documents.bundle();
        if !bundle.is_empty() {
            let next = Trust::new(bundle.iter().map(|der| der.0.as_slice()), Some(trust.network()))?;
            disk.save_trust(&next.after(&trust))?;
        }
        disk.save_documents(&documents).map(|()| true)
    }

    /// A member may join again under its own name, as after `invite --replace`. That is also how a damaged store is
    /// mended, so only what can be read is compared.
    fn check_free_for<'a>(&self, token: &'a Token, disk: &Disk<'_>) -> Result<&'a Name, Error> {
        let name = token.name().ok_or_else(|| Error::Conflict("a reusable token needs a name for the site".into()))?;
        let trusted = disk.trust().ok().map(|trust| token.is_of(&trust));
        let present = match disk.site_if_any() {
            Err(Error::Damaged { .. }) if !disk.has_ca() && trusted != Some(false) => None,
            present => present?,
        };
        let Some(present) = present else { return Ok(name) };
        let same_network = trusted.unwrap_or(present.authority == token.authority);
        if same_network && present.token.is_some() && present.site == *name {
            return Ok(name);
        }
        Err(self.occupied(&present))
    }

    fn occupied(&self, present: &SiteFile) -> Error {
        let SiteFile { site, authority, token, .. } = present;
        let role = if token.is_some() { format!("a member of {authority}'s network") } else { "an authority".into() };
        let folder = self.folder.path.display();
        Error::Conflict(format!("{folder} already holds the keys of {site}, {role}: use --dir for another site"))
    }
}

fn request(disk: &Disk<'_>, token: Option<Digest>, channels: &[Name]) -> Result<Request, Error> {
    at_most(MAX_CHANNELS, "channels", channels.len())?;
    let ask = |channel| disk.key_or_new(KeyName::Own(token, channel))?.request();
    let mut request = Request { site: ask(None)?, channels: BTreeMap::new() };
    for name in channels {
        request.channels.insert(name.clone(), ask(Some(name))?);
    }
    Ok(request)
}

/// Checks that each certificate is for this site and its keys. Those of other channels stay until they expire, since
/// peers may still be on an earlier table.
fn take_certificates(
    disk: &Disk<'_>,
    site: &mut SiteFile,
    grant: &Grant,
    trust: &Trust,
    now: SystemTime,
) -> Result<(), Error> {
    at_most(MAX_CHANNELS, "channels", grant.channels.len())?;
    at_most(MAX_CHAIN, "certificates in a chain", grant.chain.len())?;
    let chain: Vec<_> = grant.chain.iter().map(|der| der.0.as_slice().into()).collect();
    let check = |der: &Bytes| -> Result<Option<Name>, Error> {
        let certificate = Certificate::from_der(&der.0)?;
        let channel = certificate.identity.channel.as_ref();
        trust.check_issuer(&certificate, &chain)?;
        check_name(&certificate.identity, &site.site, channel.map(Name::as_str))?;
        if disk.key(KeyName::Own(site.token, channel))?.id() != certificate.key {
            return Err(Refusal::OtherKey(site.site.clone()).into());
        }
        Ok(certificate.identity.channel)
    };
    if check(&grant.site)?.is_some() {
        return Err(Refusal::Malformed("grant").into());
    }
    let granted = grant.channels.iter().map(|der| Ok((check(der)?.ok_or(Refusal::Malformed("grant"))?, der.clone())));
    let granted = granted.collect::<Result<Vec<_>, Error>>()?;
    (site.certificate, site.chain) = (grant.site.clone(), grant.chain.clone());
    site.drop_expired_channels(seconds(now));
    site.channels.extend(granted);
    Ok(())
}

fn merge_revocations(disk: &Disk<'_>, trust: &Trust, documents: &[Document]) -> Result<bool, Error> {
    let known = disk.revocations(trust)?;
    let merged = known.merged(documents, trust)?;
    disk.save_revocations(&merged)?;
    Ok(merged.documents() != known.documents())
}

fn keep_newer_table(disk: &Disk<'_>, trust: &Trust, document: &Document) -> Result<bool, Error> {
    let offered = SignedTable::verify(document.clone(), trust)?;
    let newer = disk.table(trust)?.is_none_or(|known| offered.number() > known.number());
    if newer {
        disk.add_table(offered, trust)?;
    }
    Ok(newer)
}
