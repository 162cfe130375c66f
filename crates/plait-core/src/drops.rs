//! Why a packet was dropped, and how often.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Dropped {
            $($(#[$doc])* $variant,)*
        }

        /// As `status` and the metrics show them.
        const NAMES: &[&str] = &[$($name,)*];
    };
}

reasons! {
    /// Its sequence number was seen before, or is too old to tell.
    Replay = "replay",
    /// Its tag is wrong.
    Auth = "auth",
    /// It does not come from the peer's routes.
    Source = "source",
    /// It is not for this site.
    Destination = "destination",
    /// It belongs to another channel than it came on.
    Channel = "channel",
    /// It waited too long, or its queue was full.
    Queue = "queue",
    /// The channel has no keys, or no path that is up.
    NoPath = "no_path",
    /// The local interface refused its size.
    TooBig = "too_big",
    Malformed = "malformed",
    /// A fragment whose first was not seen, or that would hide or rewrite the transport header.
    Fragment = "fragment",
    /// A packet carried in parts lost one.
    Incomplete = "incomplete",
    /// The second copy under `duplicate`, which is expected.
    Duplicate = "duplicate",
    /// The network marked congestion on a packet whose sender would not understand the mark.
    Ecn = "ecn",
    /// No peer has a route to its destination.
    NoRoute = "no_route",
    UnknownSpi = "unknown_spi",
    /// One of Plait's own outer packets was routed into the tunnel.
    Loop = "loop",
    /// The key has sealed all that it safely can, and the rekey has not come.
    KeySpent = "key_spent",
    /// The kernel refused to send it.
    Send = "send",
    /// The kernel refused it on the tunnel's interface.
    Interface = "interface",
}

/// A count for each reason, shared between threads.
#[derive(Debug, Default)]
pub struct Drops([AtomicU64; NAMES.len()]);

impl Drops {
    pub fn add(&self, reason: Dropped, packets: usize) {
        self.0[reason as usize].fetch_add(packets as u64, Relaxed);
    }

    /// The reasons that have occurred.
    pub fn by_name(&self) -> BTreeMap<String, u64> {
        let counts = NAMES.iter().zip(&self.0).map(|(name, count)| (*name, count.load(Relaxed)));
        counts.filter(|(_, count)| *count > 0).map(|(name, count)| (name.to_owned(), count)).collect()
    }
}
