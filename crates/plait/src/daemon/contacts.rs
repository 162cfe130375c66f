//! Each member's release, and when it was last heard from. The authority keeps them over a restart.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use plait_control::{Control, node::NodeReport};
use plait_core::text::excerpt;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::keeper::Keeper;
use crate::{api::Contact, folder::Folder, guard::stored::Stored, show};

const MIN_LOOK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// How stale the stored times may be. A new member or release is stored at once.
const SAVE_INTERVAL: Duration = Duration::from_secs(600);

/// One for each peer in the file that has ever linked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contacts {
    pub members: BTreeMap<String, Contact>,
}

impl Stored for Contacts {
    const FILE: &str = "contacts.json";

    fn damaged() -> Self {
        Self::default()
    }
}

pub struct Tracker(Mutex<State>);

struct State {
    contacts: Contacts,
    saved: Instant,
    keeper: Option<Keeper<Contacts>>,
}

/// A peer's name, its release if it has linked since the start, and whether it answers probes now.
type Sighting<'a> = (&'a str, Option<&'a str>, bool);

impl Tracker {
    pub fn start(folder: &Folder) -> Self {
        let contacts = Contacts::load(folder);
        let keeper = Some(Keeper::start(folder.clone(), contacts.clone()));
        Self(Mutex::new(State { contacts, saved: Instant::now(), keeper }))
    }

    pub async fn follow(&self, control: &Control) -> Infallible {
        let mut changes = control.watch_routing();
        loop {
            _ = timeout(MAX_LOOK_INTERVAL, changes.changed()).await;
            self.update(&control.report());
            sleep(MIN_LOOK_INTERVAL).await;
        }
    }

    pub fn update(&self, report: &NodeReport) -> Contacts {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let members = report.peers.iter().filter(|_| report.credentials.is_authority());
        let sightings = members.map(|peer| (&*peer.name, peer.release.as_deref(), peer.reachable));
        let is_news = state.contacts.update(sightings, show::unix(SystemTime::now()));
        if let Some(keeper) = state.keeper.as_ref().filter(|_| is_news || state.saved.elapsed() >= SAVE_INTERVAL) {
            keeper.set(state.contacts.clone());
            state.saved = Instant::now();
        }
        state.contacts.clone()
    }

    /// Undoes [`Self::stop`].
    pub fn resume(&self, folder: &Folder) {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.keeper.get_or_insert_with(|| Keeper::start(folder.clone(), state.contacts.clone()));
    }

    /// The result ends the last write.
    pub fn stop(&self, report: &NodeReport) -> impl Future<Output = ()> + use<> {
        let contacts = self.update(report);
        let keeper = self.0.lock().unwrap_or_else(PoisonError::into_inner).keeper.take();
        async move {
            if let Some(keeper) = keeper {
                keeper.set(contacts);
                keeper.stop().await;
            }
        }
    }
}

impl Contacts {
    /// Says whether more than the times changed.
    fn update<'a>(&mut self, sightings: impl Iterator<Item = Sighting<'a>>, now: i64) -> bool {
        let (mut earlier, mut is_news) = (std::mem::take(&mut self.members), false);
        for (name, release, is_heard) in sightings {
            let mut contact = earlier.remove(name).unwrap_or_default();
            let release = release.map(excerpt).filter(|release| contact.release.as_ref() != Some(release));
            is_news |= release.is_some();
            contact.last_contact = (is_heard || release.is_some()).then_some(now).or(contact.last_contact);
            contact.release = release.or(contact.release);
            self.members.extend(contact.last_contact.map(|_| (name.to_owned(), contact)));
        }
        is_news || !earlier.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_release_or_a_removal_is_worth_a_write_and_silence_keeps_the_last_time() {
        let mut contacts = Contacts::default();
        let mut see = |sightings: &[Sighting<'_>], now| {
            let is_news = contacts.update(sightings.iter().copied(), now);
            (is_news, contacts.members.get("north").and_then(|north| north.last_contact))
        };
        assert_eq!(see(&[("north", None, false)], 10), (false, None));
        assert_eq!(see(&[("north", Some("1"), false)], 20), (true, Some(20)));
        assert_eq!(see(&[("north", Some("1"), true)], 30), (false, Some(30)));
        assert_eq!(see(&[("north", Some("1"), false)], 40), (false, Some(30)));
        assert_eq!(see(&[("north", None, false)], 50), (false, Some(30)), "after a restart");
        assert_eq!(see(&[("north", Some("2"), true)], 60), (true, Some(60)));
        assert_eq!(see(&[], 70), (true, None));
    }
}
