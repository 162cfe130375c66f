//! Later fragments have no ports, so they follow their first.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::{api::handover::FirstFragment, drops::Dropped, wire::headers::Headers};

/// The fragmented packets that are remembered. Past this, the oldest is forgotten.
pub const MAX_FRAGMENTED: usize = 1024;
const LIFETIME: Duration = Duration::from_secs(30);
/// A packet that is older has all but surely passed, and is not worth handing over.
const UNDER_WAY: Duration = Duration::from_secs(2);

/// What was decided of recent first fragments: their channel, unless `T` says otherwise.
pub struct Fragments<T = usize> {
    firsts: BTreeMap<Key, First<T>>,
    by_age: VecDeque<Key>,
}

type Key = (IpAddr, IpAddr, u8, u32);

struct First<T> {
    class: T,
    header_len: usize,
    at: Instant,
}

impl<T> Default for Fragments<T> {
    fn default() -> Self {
        Self { firsts: BTreeMap::new(), by_age: VecDeque::new() }
    }
}

impl<T: Copy> Fragments<T> {
    /// The class of any packet. `classify` gives that of one that is whole or a first fragment.
    pub fn classify(&mut self, headers: &Headers, now: Instant, classify: impl FnOnce() -> T) -> Result<T, Dropped> {
        let Some(fragment) = headers.fragment else { return Ok(classify()) };
        // IPv6 reassembles whatever protocol the later fragments name (RFC 8200 section 4.5).
        let protocol = if headers.source.is_ipv4() { headers.protocol } else { 0 };
        let key = (headers.source, headers.destination, protocol, fragment.id);
        if fragment.offset > 0 {
            let first = self.firsts.get(&key).filter(|first| now - first.at < LIFETIME);
            // One that overlaps the transport header could rewrite it (RFC 1858 section 4).
            let first = first.filter(|first| usize::from(fragment.offset) >= first.header_len);
            return first.map(|first| first.class).ok_or(Dropped::Fragment);
        }
        let class = classify();
        // Some protocols that are not parsed have ports too.
        let header_end = headers.payload.max(headers.transport + 4);
        let header_len = header_end - if headers.source.is_ipv4() { headers.transport } else { 48 };
        // A second first fragment with a shorter header must not lay open that of the one which the host has kept.
        let earlier = self.firsts.get(&key).filter(|first| now - first.at < LIFETIME);
        let header_len = earlier.map_or(header_len, |first| first.header_len.max(header_len));
        if self.firsts.insert(key, First { class, header_len, at: now }).is_none() {
            self.by_age.push_back(key);
        }
        if self.by_age.len() > MAX_FRAGMENTED {
            self.by_age.pop_front().and_then(|oldest| self.firsts.remove(&oldest));
        }
        Ok(class)
    }

    /// Frees what has expired.
    pub fn trim(&mut self, now: Instant) {
        while let Some(key) = self.by_age.pop_front_if(|key| now - self.firsts[key].at >= LIFETIME) {
            self.firsts.remove(&key);
        }
        self.by_age.shrink_to(2 * self.by_age.len());
    }

    pub(crate) fn export(&self, now: Instant) -> impl Iterator<Item = (FirstFragment, T)> {
        let recent = self.firsts.iter().filter(move |(_, first)| now < first.at + UNDER_WAY);
        recent.map(|(&(source, destination, protocol, id), first)| {
            (FirstFragment { source, destination, protocol, id, header_len: first.header_len }, first.class)
        })
    }

    pub(crate) fn import(&mut self, first: &FirstFragment, class: T, now: Instant) {
        let key = (first.source, first.destination, first.protocol, first.id);
        let first = First { class, header_len: first.header_len, at: now };
        if self.by_age.len() < MAX_FRAGMENTED && self.firsts.insert(key, first).is_none() {
            self.by_age.push_back(key);
        }
    }

    pub fn footprint(&self) -> usize {
        self.by_age.capacity() * size_of::<Key>() + self.firsts.len() * size_of::<(Key, First<T>)>()
    }
}
