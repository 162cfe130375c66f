//! Why a packet was dropped, and how often.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Dropped {
    /// Its sequence number was seen before, or is too old to tell.
    Replay,
    /// Its tag is wrong.
    Auth,
    /// It does not come from the peer's routes.
    Source,
    /// It is not for this site.
    Destination,
    /// It belongs to another channel than it came on.
    Channel,
    /// The access rules do not allow it.
    Access,
    /// It waited too long, or its queue was full.
    Queue,
    /// The channel has no keys, or no path that is up.
    NoPath,
    /// The local interface refused its size.
    TooBig,
    Malformed,
    /// A fragment whose first was not seen, or that would hide or rewrite the transport header.
    Fragment,
    /// A packet carried in parts lost one.
    Incomplete,
    /// The second copy under `duplicate` or from repair, which is expected.
    Duplicate,
    /// A TCP acknowledgment that was still waiting when a later one came, which says all that it did.
    Thinned,
    /// The network marked congestion on a packet whose sender would not understand the mark.
    Ecn,
    /// No peer has a route to its destination.
    NoRoute,
    UnknownSpi,
    /// A frame of a kind that this release does not know.
    UnknownFrame,
    /// One of Plait's own outer packets was routed into the tunnel.
    Loop,
    /// An ICMP redirect, which a transit hub's kernel sends because packets leave by the interface that they came in on.
    Redirect,
    /// The key has sealed all that it safely can, and the rekey has not come.
    KeySpent,
    /// The kernel refused to send it.
    Send,
    /// The kernel refused it on the tunnel's interface.
    Interface,
}

/// A count for each reason, shared between threads.
#[derive(Debug, Default)]
pub struct Drops([AtomicU64; Dropped::VARIANTS.len()]);

impl Drops {
    pub fn add(&self, reason: Dropped, packets: usize) {
        self.0[reason as usize].fetch_add(packets as u64, Relaxed);
    }

    pub fn get(&self, reason: Dropped) -> u64 {
        self.0[reason as usize].load(Relaxed)
    }

    /// The reasons that have occurred.
    pub fn counts(&self) -> BTreeMap<Dropped, u64> {
        let counts = Dropped::VARIANTS.iter().zip(&self.0).map(|(reason, count)| (*reason, count.load(Relaxed)));
        counts.filter(|(_, count)| *count > 0).collect()
    }
}
