//! The limit of every list in a peer's messages. Those in certificate requests, grants and features are plait-pki's.

use plait_core::{
    api::MAX_PATHS,
    policy::table::{MAX_CHANNELS, MAX_LANES},
};
use plait_pki::MAX_KINDS;

use super::{Flight, MAX_FIRST_MESSAGE, MAX_MESSAGE, MAX_RELAYED, MAX_ROUTES, Message, Step};

/// The longest message that holds no document, routes or reply.
const MAX_PLAIN_MESSAGE: usize = 1 << 20;
/// A path may list channels that the table does not have yet, or no longer has.
const MAX_PATH_CHANNELS: usize = 256;
const MAX_NAME: usize = 255;
const MAX_REVOCATION_LISTS: usize = 16;
/// In one turn of one channel's handshake.
const MAX_TLS: usize = 64 << 10;

impl Message {
    /// `size` is that of its JSON.
    pub(super) fn check_limits(&self, size: usize) -> Result<(), String> {
        at_most(self.max_size(), "bytes", size)?;
        match self {
            Self::State(state) => {
                names(MAX_CHANNELS, state.refused.keys())?;
                names(MAX_CHANNELS, state.pending.iter())?;
                at_most(MAX_KINDS, "kinds of document", state.documents.len())?;
                at_most(MAX_REVOCATION_LISTS, "revocation lists", state.revocations.len())
            }
            Self::Paths { paths } => {
                at_most(MAX_PATHS, "paths", paths.len())?;
                paths.iter().flat_map(|path| &path.channels).try_for_each(|list| names(MAX_PATH_CHANNELS, list.iter()))
            }
            Self::Routes { routes } => at_most(MAX_ROUTES, "routes", routes.len()),
            Self::RouteChanges { added, removed } => at_most(MAX_ROUTES, "routes", added.len().max(removed.len())),
            Self::Reach { lost, found } => at_most(MAX_ROUTES, "routes", lost.len().max(found.len())),
            Self::Relay { segment, .. } | Self::Relayed { segment, .. } => at_most(MAX_RELAYED, "bytes", segment.len()),
            Self::Documents { updates } => at_most(MAX_KINDS, "kinds of document", updates.len()),
            Self::Revocations { documents } => at_most(MAX_REVOCATION_LISTS, "revocation lists", documents.len()),
            Self::Rekey { channels } => names(MAX_CHANNELS, channels.iter()),
            Self::Offer { channels, .. } => flights(channels),
            Self::Answer(step) | Self::Finish(step) | Self::Done(step) => {
                let Step { channels, failed } = step;
                flights(channels).and(names(MAX_CHANNELS, failed.keys()))
            }
            Self::CallBack { channel, path, .. } => names(2, [channel, path].into_iter()),
            Self::Open(opening) => names(1, [&opening.path].into_iter()),
            _ => Ok(()),
        }
    }

    fn max_size(&self) -> usize {
        match self {
            Self::Table { .. }
            | Self::Revocations { .. }
            | Self::Granted { .. }
            | Self::Routes { .. }
            | Self::RouteChanges { .. }
            | Self::Reach { .. }
            | Self::Documents { .. }
            | Self::Reply { .. }
            | Self::Unknown => MAX_MESSAGE,
            // A thousand of them may be in hand at once.
            Self::Request { .. } => MAX_FIRST_MESSAGE,
            _ => MAX_PLAIN_MESSAGE,
        }
    }
}

fn flights(flights: &[Flight]) -> Result<(), String> {
    names(MAX_CHANNELS, flights.iter().map(|flight| &flight.channel))?;
    flights.iter().try_for_each(|flight| {
        at_most(MAX_TLS, "bytes of TLS", flight.tls.len())?;
        at_most(MAX_PATHS * usize::from(MAX_LANES), "SPIs", flight.spis.len())
    })
}

fn names<'a>(limit: usize, mut names: impl ExactSizeIterator<Item = &'a String>) -> Result<(), String> {
    at_most(limit, "channels", names.len())?;
    names.try_for_each(|name| at_most(MAX_NAME, "bytes in a name", name.len()))
}

fn at_most(limit: usize, what: &str, count: usize) -> Result<(), String> {
    if count > limit { Err(format!("a message has {count} {what}; the limit is {limit}")) } else { Ok(()) }
}
