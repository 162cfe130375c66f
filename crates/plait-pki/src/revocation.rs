//! The revocation list.
//!
//! An entry names a site's key, not a serial number. Daily renewal leaves hundreds of live certificates per site, and an
//! authority restored from a backup has never seen the latest of them; the key covers them all.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::certificate::Certificate;
use crate::document::{Document, Kind};
use crate::encoding::{Digest, seconds};
use crate::error::{Error, Refusal, at_most};
use crate::key::Key;
use crate::name::Name;
use crate::trust::Trust;

const DAY: u64 = 24 * 60 * 60;
const REFRESH_AFTER: u64 = DAY;
pub(crate) const STALE_AFTER: u64 = 7 * DAY;
/// Lapsed entries are dropped only from a list this long, so that a clock that jumps ahead undoes no revocation.
const PRUNE_ABOVE: usize = 1000;
const MAX_LISTS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Subject {
    pub site: Name,
    pub key: Digest,
    /// Without one, the site and all its channels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    #[serde(flatten)]
    pub subject: Subject,
    /// When no certificate of that key can be used or renewed any more.
    pub until: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct List {
    issued: u64,
    /// Entries that lapsed before this time were left out on purpose.
    pruned: u64,
    entries: Vec<Entry>,
}

/// The newest list, and any older one that says something more. The latter exist only after a restore from backup, until
/// the authority has merged them: a higher number alone never takes a revocation back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Revocations {
    /// Newest first.
    lists: Vec<(Document, List)>,
    until: BTreeMap<Subject, u64>,
}

impl Revocations {
    pub fn verify(documents: &[Document], trust: &Trust) -> Result<Self, Refusal> {
        Self::default().merged(documents, trust)
    }

    pub fn merged(&self, documents: &[Document], trust: &Trust) -> Result<Self, Refusal> {
        at_most(MAX_LISTS, "revocation lists", documents.len())?;
        let mut lists = self.lists.clone();
        for document in documents {
            if !lists.iter().any(|(known, _)| known == document) {
                let list = serde_json::from_slice(document.open(Kind::Revocations, trust)?);
                lists.push((document.clone(), list.map_err(|_| Refusal::Malformed("revocation list"))?));
            }
        }
        Ok(Self::from_lists(lists))
    }

    fn from_lists(mut lists: Vec<(Document, List)>) -> Self {
        lists.sort_by_key(|(document, _)| std::cmp::Reverse(document.number()));
        let pruned = lists.first().map_or(0, |(_, list)| list.pruned);
        let mut all = Self::default();
        for (document, list) in lists.into_iter() {
            let known = all.until.len();
            for entry in list.entries.iter().filter(|entry| entry.until >= pruned) {
                all.until.entry(entry.subject.clone()).or_insert(entry.until);
            }
            if all.lists.is_empty() || all.until.len() > known {
                all.lists.push((document, list));
            }
            if all.lists.len() == MAX_LISTS {
                break;
            }
        }
        all
    }

    /// One new list with everything known, and `added`.
    pub fn signed(&self, added: Vec<Entry>, key: &Key, now: SystemTime) -> Result<Self, Error> {
        let issued = seconds(now);
        let mut until = self.until.clone();
        for entry in added {
            // A channel's entry tells peers why the channel is down, so it lasts as long as the site's key does.
            let channels = until.iter_mut().filter(|(subject, _)| subject.key == entry.subject.key);
            channels.for_each(|(_, until)| *until = entry.until.min(*until));
            until.insert(entry.subject, entry.until);
        }
        let pruned = if until.len() > PRUNE_ABOVE { issued } else { self.newest().map_or(0, |list| list.pruned) };
        let entries = until.into_iter().map(|(subject, until)| Entry { subject, until });
        let pruned = pruned.min(issued);
        let list = List { issued, pruned, entries: entries.filter(|entry| entry.until >= pruned).collect() };
        let payload = serde_json::to_vec(&list).expect("a list is plain data");
        let document = Document::sign(Kind::Revocations, payload, self.number(), key, now)?;
        Ok(Self::from_lists(vec![(document, list)]))
    }

    pub fn documents(&self) -> Vec<Document> {
        self.lists.iter().map(|(document, _)| document.clone()).collect()
    }

    pub fn number(&self) -> u64 {
        self.lists.first().map_or(0, |(document, _)| document.number())
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.until.keys()
    }

    pub fn contains(&self, site: &Name, key: Digest, channel: Option<&Name>) -> bool {
        self.until.contains_key(&Subject { site: site.clone(), key, channel: channel.cloned() })
    }

    pub fn check(&self, certificate: &Certificate) -> Result<(), Refusal> {
        let (site, key) = (&certificate.identity.site, certificate.site_key);
        match &certificate.identity.channel {
            _ if self.contains(site, key, None) => Err(Refusal::Revoked(site.clone())),
            Some(channel) if self.contains(site, key, Some(channel)) => {
                Err(Refusal::ChannelRevoked { site: site.clone(), channel: channel.clone() })
            }
            _ => Ok(()),
        }
    }

    pub fn issued(&self) -> u64 {
        self.newest().map_or(0, |list| list.issued)
    }

    pub fn needs_signing(&self, now: u64) -> bool {
        self.lists.len() != 1 || now.abs_diff(self.issued()) >= REFRESH_AFTER
    }

    fn newest(&self) -> Option<&List> {
        self.lists.first().map(|(_, list)| list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::time;

    fn entries(count: usize, until: u64) -> Vec<Entry> {
        let subject = |n: usize| Subject {
            site: "branch".parse().unwrap(),
            key: Digest::of(format!("{n} {until}").as_bytes()),
            channel: None,
        };
        (0..count).map(|n| Entry { subject: subject(n), until }).collect()
    }

    #[test]
    fn only_a_long_list_loses_its_lapsed_entries() {
        let key = Key::generate().unwrap();
        let short = Revocations::default().signed(entries(PRUNE_ABOVE, 50), &key, time(100)).unwrap();
        assert_eq!(short.subjects().count(), PRUNE_ABOVE);

        let long = short.signed(entries(3, 500), &key, time(200)).unwrap();
        assert_eq!(long.subjects().count(), 3);

        let both = Revocations::from_lists([short.lists, long.lists.clone()].concat());
        assert_eq!(both.documents(), long.documents(), "what was pruned does not keep an old list alive");
    }
}
