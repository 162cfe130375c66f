//! What one side of a link passes on to the other: the authority's documents, and the routes that it carries.

use std::{collections::BTreeSet, sync::Arc};

use ipnet::IpNet;
use plait_core::api::{Feature, Features};
use plait_pki::Versions;

use super::local::LocalSite;
use crate::message::{MAX_ROUTES, Message, SiteState};

/// What has been sent on a link.
#[derive(Default)]
pub(super) struct Gossip {
    table: u64,
    revocations: Vec<u64>,
    documents: Versions,
    /// The versions that were last sent whole, on request.
    resent: Versions,
    routes: Option<Announced>,
}

/// A peer is told all of a site's announcement but its own routes.
struct Announced {
    all: Arc<BTreeSet<IpNet>>,
    theirs: Vec<IpNet>,
}

impl Gossip {
    /// The documents that the peer lacks.
    pub fn documents(&mut self, theirs: &SiteState, takes_maps: bool, site: &LocalSite) -> Vec<Message> {
        let (credentials, ours, mut messages) = (site.credentials(), &site.state, Vec::new());
        if takes_maps && self.documents != ours.documents {
            // From what the peer has said, and not from what it was sent, so that these can be taken in any order.
            let updates = credentials.documents().updates_since(&theirs.documents);
            messages.extend((!updates.is_empty()).then_some(Message::Documents { updates }));
            self.documents.clone_from(&ours.documents);
        }
        // A list with a lower number is worth showing too: after a restore, it may say more than a newer one.
        if self.revocations != ours.revocations {
            if !ours.revocations.iter().all(|number| theirs.revocations.contains(number)) {
                messages.push(Message::Revocations { documents: credentials.revocations() });
            }
            self.revocations.clone_from(&ours.revocations);
        }
        if let Some(table) = credentials.table().filter(|_| ours.stored > theirs.stored.max(self.table)) {
            messages.push(Message::Table { document: table.document().clone() });
        }
        self.table = ours.stored;
        messages
    }

    /// The whole of the signed maps, for a peer whose own the changes did not fit. Asking again gets nothing.
    pub fn resend(&mut self, site: &LocalSite) -> Option<Message> {
        if self.resent == site.state.documents {
            return None;
        }
        self.resent.clone_from(&site.state.documents);
        Some(Message::Documents { updates: site.credentials().documents().updates_since(&Versions::new()) })
    }

    /// `theirs` are the peer's own routes.
    pub fn routes(&mut self, theirs: &[IpNet], takes_changes: bool, site: &LocalSite) -> Option<Message> {
        if self.routes.as_ref().is_some_and(|sent| Arc::ptr_eq(&sent.all, &site.announcement) && sent.theirs == theirs)
        {
            return None;
        }
        let new = Announced { all: site.announcement.clone(), theirs: theirs.to_vec() };
        let message =
            match self.routes.as_ref().filter(|old| takes_changes && old.all.len().max(new.all.len()) <= MAX_ROUTES) {
                Some(old) => old.changes_to(&new),
                None => Some(Message::Routes {
                    routes: new.all.iter().filter(|route| !theirs.contains(route)).copied().take(MAX_ROUTES).collect(),
                }),
            };
        self.routes = Some(new);
        message
    }
}

impl Announced {
    fn has(&self, route: &IpNet) -> bool {
        self.all.contains(route) && !self.theirs.contains(route)
    }

    fn changes_to(&self, new: &Self) -> Option<Message> {
        let touched = self.all.symmetric_difference(&new.all).chain(&self.theirs).chain(&new.theirs);
        let changed: BTreeSet<_> = touched.filter(|route| self.has(route) != new.has(route)).copied().collect();
        let (added, removed) = changed.iter().partition(|route| new.has(route));
        (!changed.is_empty()).then_some(Message::RouteChanges { added, removed })
    }
}

/// Whether two sites exchange signed maps, and routes by their changes.
pub(super) fn share_directory(theirs: &Features, site: &LocalSite) -> bool {
    theirs.has(Feature::Directory) && site.features.has(Feature::Directory)
}
