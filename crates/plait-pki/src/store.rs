//! A site's keys, certificates and signed documents on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use plait_core::api::Features;

use crate::authority::{self, Authority};
use crate::credentials::check_name;
use crate::disk::{Disk, KeyName, SiteFile};
use crate::encoding::{Bytes, Digest, seconds};
use crate::enrolment::MAX_CHANNELS;
use crate::error::at_most;
use crate::folder::{Folder, Revision};
use crate::trust::Trust;
use crate::{
    Certificate, Credentials, Document, Error, Grant, JoinRequest, Name, Policy, Refusal, Request, SignedTable, Token,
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
        let disk = Disk::create(&self.folder)?;
        match disk.site_if_any()? {
            Some(present) if present.token.is_none() && present.site == *site => {}
            Some(present) => return Err(self.occupied(&present)),
            None => authority::create_network(&disk, site, policy, now)?,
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
        let request = request(&disk, Some(token.secret.hash()), channels)?;
        Ok(JoinRequest { secret: token.secret.clone(), request, features: Features::supported() })
    }

    pub fn finish_join(&self, token: &Token, grant: &Grant, now: SystemTime) -> Result<Credentials, Error> {
        let disk = Disk::open(&self.folder)?;
        self.check_free_for(token, &disk)?;
        let trust = Trust::new(grant.roots.iter().map(|root| root.0.as_slice()))?;
        if !trust.roots().iter().any(|root| root.hash() == token.ca) {
            return Err(Refusal::OtherNetwork.into());
        }
        if let Ok(present) = disk.site()
            && Certificate::from_der(&present.certificate.0).is_ok_and(|own| own.identity.network != *trust.network())
        {
            return Err(self.occupied(&present));
        }
        let mut site = SiteFile {
            site: token.site.clone(),
            authority: token.authority.clone(),
            token: Some(token.secret.hash()),
            certificate: grant.site.clone(),
            channels: BTreeMap::new(),
        };
        take_certificates(&disk, &mut site, grant, &trust, now)?;
        // A site that joins again may know of revocations that an authority restored from a backup does not.
        let revocations = disk.revocations(&trust).unwrap_or_default().merged(&grant.revocations, &trust)?;
        let table = grant.table.clone().map(|table| SignedTable::verify(table, &trust)).transpose()?;

        disk.save_trust(&trust)?;
        disk.save_revocations(&revocations)?;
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

    /// Takes up the answer to a [`Self::request`], with the bundle, the table and the revocations that came with it.
    ///
    /// A grant can add a CA, so it must have come over a link with [`Credentials::authority`].
    pub fn install(&self, grant: &Grant, now: SystemTime) -> Result<Credentials, Error> {
        let disk = Disk::open(&self.folder)?;
        let (mut site, known) = (disk.site()?, disk.trust()?);
        // The stored documents must stay readable until newer ones replace them, so a CA is never dropped here.
        let mut roots: Vec<&[u8]> = known.roots().iter().map(|root| root.der.as_ref()).collect();
        let added: Vec<_> =
            grant.roots.iter().map(|root| root.0.as_slice()).filter(|der| !roots.contains(der)).collect();
        roots.extend(added);
        let trust = Trust::new(roots.into_iter())?;
        take_certificates(&disk, &mut site, grant, &trust, now)?;

        disk.save_trust(&trust)?;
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

    /// A member may join again under its own name, as after `invite --replace`. That is also how a damaged store is
    /// mended, so only what can be read is compared.
    fn check_free_for(&self, token: &Token, disk: &Disk<'_>) -> Result<(), Error> {
        let trusted = disk.trust().ok().map(|trust| trust.roots().iter().any(|root| root.hash() == token.ca));
        let present = match disk.site_if_any() {
            Err(Error::Damaged { .. }) if !disk.has_ca() && trusted != Some(false) => None,
            present => present?,
        };
        let Some(present) = present else { return Ok(()) };
        let same_network = trusted.unwrap_or(present.authority == token.authority);
        if same_network && present.token.is_some() && present.site == token.site {
            return Ok(());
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
    let check = |der: &Bytes| -> Result<Option<Name>, Error> {
        let certificate = Certificate::from_der(&der.0)?;
        let channel = certificate.identity.channel.as_ref();
        trust.check_issuer(&certificate)?;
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
    site.certificate = grant.site.clone();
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
