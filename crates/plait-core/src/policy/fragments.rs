//! Later fragments have no ports, so they follow their first.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::{drops::Dropped, wire::headers::Headers};

/// The fragmented packets that are remembered. Past this, the oldest is forgotten.
pub const MAX_FRAGMENTED: usize = 1024;
const LIFETIME: Duration = Duration::from_secs(30);

/// The channels of recent first fragments.
#[derive(Default)]
pub struct Fragments {
    firsts: BTreeMap<Key, First>,
    by_age: VecDeque<Key>,
}

type Key = (IpAddr, IpAddr, u8, u32);

struct First {
    channel: usize,
    header_len: usize,
    at: Instant,
}

impl Fragments {
    /// The channel of any packet. `classify` gives that of one that is whole or a first fragment.
    pub fn classify(
        &mut self,
        headers: &Headers,
        now: Instant,
        classify: impl FnOnce() -> usize,
    ) -> Result<usize, Dropped> {
        let Some(fragment) = headers.fragment else { return Ok(classify()) };
        // IPv6 reassembles whatever protocol the later fragments name (RFC 8200 section 4.5).
        let protocol = if headers.source.is_ipv4() { headers.protocol } else { 0 };
        let key = (headers.source, headers.destination, protocol, fragment.id);
        if fragment.offset > 0 {
            let first = self.firsts.get(&key).filter(|first| now - first.at < LIFETIME);
            // One that overlaps the transport header could rewrite it (RFC 1858 section 4).
            let first = first.filter(|first| usize::from(fragment.offset) >= first.header_len);
            return first.map(|first| first.channel).ok_or(Dropped::Fragment);
        }
        let channel = classify();
        let header_len = headers.payload - if headers.source.is_ipv4() { headers.transport } else { 48 };
        if self.firsts.insert(key, First { channel, header_len, at: now }).is_none() {
            self.by_age.push_back(key);
        }
        if self.by_age.len() > MAX_FRAGMENTED {
            self.by_age.pop_front().and_then(|oldest| self.firsts.remove(&oldest));
        }
        Ok(channel)
    }

    /// Frees what has expired.
    pub fn trim(&mut self, now: Instant) {
        while let Some(key) = self.by_age.pop_front_if(|key| now - self.firsts[key].at >= LIFETIME) {
            self.firsts.remove(&key);
        }
        self.by_age.shrink_to(2 * self.by_age.len());
    }

    pub fn footprint(&self) -> usize {
        self.by_age.capacity() * size_of::<Key>() + self.firsts.len() * size_of::<(Key, First)>()
    }
}
