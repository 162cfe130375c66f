//! The TCP connections that carry a path's channels where UDP does not pass.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::backoff::Backoff;
use crate::{
    context::Context,
    io::{Action, SocketId},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Carriers {
    /// By channel.
    open: BTreeMap<String, Carrier>,
    /// When to ask for those that are missing.
    retries: BTreeMap<String, Backoff>,
}

pub struct Carrier {
    pub socket: SocketId,
    pub writable: bool,
    pub since: Instant,
    /// When it was last known to work.
    pub heard: Instant,
}

impl Carriers {
    pub fn get(&self, channel: &str) -> Option<&Carrier> {
        self.open.get(channel)
    }

    /// Each with its channel.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Carrier)> {
        self.open.iter()
    }

    pub fn find(&mut self, socket: SocketId) -> Option<&mut Carrier> {
        self.open.values_mut().find(|carrier| carrier.socket == socket)
    }

    pub fn handle_heard(&mut self, channel: &str, now: Instant) {
        self.open.get_mut(channel).into_iter().for_each(|carrier| carrier.heard = now);
    }

    pub fn insert(&mut self, channel: &str, socket: SocketId, cx: &mut Context, now: Instant) {
        self.close(|name, _| name == channel, cx);
        self.open.insert(channel.to_owned(), Carrier { socket, writable: false, since: now, heard: now });
        self.retries.insert(channel.to_owned(), Backoff::new(now + FIRST_RETRY, FIRST_RETRY));
    }

    pub fn close(&mut self, which: impl Fn(&str, &Carrier) -> bool, cx: &mut Context) {
        for (_, carrier) in self.open.extract_if(.., |channel, carrier| which(channel, carrier)) {
            cx.act(Action::Close(carrier.socket));
        }
    }

    /// Closes and forgets those of every channel that is not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(&str) -> bool, cx: &mut Context) {
        self.close(|channel, _| !wanted(channel), cx);
        self.retries.retain(|channel, _| wanted(channel));
    }

    /// The timer for asking for a channel's carrier.
    pub fn retry(&mut self, channel: &str, now: Instant) -> &mut Backoff {
        self.retries.entry(channel.to_owned()).or_insert(Backoff::new(now, FIRST_RETRY))
    }

    /// New keys show that the peer is there, so a long wait ends.
    pub fn handle_keys(&mut self, now: Instant) {
        for retry in self.retries.values_mut().filter(|retry| retry.wait > 2 * FIRST_RETRY) {
            *retry = Backoff::new(now, FIRST_RETRY);
        }
    }
}
