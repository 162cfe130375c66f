//! Rounds: the handshakes of one or more channels, run side by side.
//!
//! ```text
//! dialler                         listener
//!             Offer    ->
//!          <- Answer
//! receives    Finish   ->         receives, sends
//! sends    <- Done
//!             Switched ->         (each side then forgets its old keys, five seconds later)
//! ```
//!
//! Only the dialler begins a round, so two never cross; the listener asks for one with `Rekey`. A side sends under a key
//! only once the other receives under it, and forgets none until the other has stopped using it, so a link may break at
//! any step with no packet lost. The first round of a link or of a table is *whole*: it switches all channels at once.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use plait_core::{
    api::ChannelKeys,
    policy::table::{Channel, Table},
};

use super::state::Peer;
use crate::{
    failure::{
        LinkFailure,
        LinkFailureKind::{Protocol, Unreachable},
    },
    message::{Flight, Message, Step, Text},
    node::{
        handshake::{Handshake, lanes},
        link::Link,
        local::LocalSite,
        round::{ROUND_TIMEOUT, Round, Stage},
        time::{Alarm, backoff},
    },
};

/// How long a new table waits for the certificates of its new channels, while the old one serves.
const CERTIFICATE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first and the longest pause after a handshake has failed.
const HANDSHAKE_BACKOFF: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];

impl Peer {
    /// Begins a round, or asks for one, if any channel needs it.
    pub(super) fn advance_rounds(
        &mut self,
        link: &mut Link,
        site: &mut LocalSite,
        alarm: &mut Alarm,
    ) -> Result<(), LinkFailure> {
        let now = site.now;
        if let Some(round) = &link.rounds.current {
            return if alarm.passed(round.deadline, now) {
                Err(LinkFailure::new(Unreachable, "a handshake went unanswered"))
            } else {
                Ok(())
            };
        }
        let theirs = link.theirs.as_ref().filter(|theirs| theirs.table == site.state.table);
        let (Some(table), Some(theirs)) = (site.table.clone(), theirs) else { return Ok(()) };
        let whole = link.rounds.table != Some(site.state.table);
        let pending = |name| site.state.pending.contains(name) || theirs.pending.contains(name);
        let agreed = table.channels().iter().filter(|channel| self.refusal(channel, site).is_none());
        let (waiting, ready): (Vec<_>, Vec<_>) = agreed.partition(|channel| pending(&channel.name));

        let backing_off = link.rounds.retry_at.is_some_and(|at| !alarm.passed(at, now));
        let backs_off = |channel: &Channel| backing_off && link.rounds.failed.contains_key(&channel.name);
        let mut due = Vec::new();
        for channel in ready {
            if whole || (self.is_due(channel, site, alarm) && !backs_off(channel)) {
                due.push(channel);
            }
        }
        if !link.dials() {
            let channels: Vec<_> = due.iter().map(|channel| channel.name.clone()).collect();
            if !whole && channels.iter().any(|name| !link.rounds.asked.contains(name)) {
                link.rounds.asked = channels.clone();
                link.send(Message::Rekey { channels }, site);
            }
            return Ok(());
        }
        if whole && !waiting.is_empty() && self.keys.can_send() && self.keys.table.as_ref() != Some(&table) {
            let until = *link.rounds.wait_until.get_or_insert(now.mono + CERTIFICATE_TIMEOUT);
            if !alarm.passed(until, now) {
                return Ok(());
            }
        }
        if whole || !due.is_empty() {
            self.offer(&due, table.clone(), link, site);
            alarm.passed(now.mono + ROUND_TIMEOUT, now);
        }
        Ok(())
    }

    fn is_due(&self, channel: &Channel, site: &LocalSite, alarm: &mut Alarm) -> bool {
        self.keys.current(&channel.name).is_none_or(|keys| {
            alarm.passed(keys.rekey_at, site.now)
                || site.credentials().channel_certificate(&channel.name) != Some(&keys.own)
                || keys.lanes != lanes(channel, &self.config.paths)
        })
    }

    fn offer(&self, due: &[&Channel], table: Arc<Table>, link: &mut Link, site: &mut LocalSite) {
        let (mut handshakes, mut step) = (BTreeMap::new(), Step::default());
        for channel in due {
            let begun = self.handshake(&table, channel, link, site);
            if let Some(mut handshake) = step.note(&channel.name, begun) {
                step.channels.push(handshake.write_flight());
                handshakes.insert(channel.name.clone(), handshake);
            }
        }
        link.rounds.wait_until = None;
        link.rounds.begin(table, step.failed, Stage::Offered(handshakes), site);
        link.ask(Message::Offer { table: site.state.table, channels: step.channels }, site);
    }

    fn handshake(
        &self,
        table: &Table,
        channel: &Channel,
        link: &Link,
        site: &mut LocalSite,
    ) -> Result<Handshake, String> {
        Handshake::new((self.id, self.name()), link.dials(), table, channel, lanes(channel, &self.config.paths), site)
    }

    pub(super) fn handle_round(
        &mut self,
        message: Message,
        link: &mut Link,
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        let Some(mut round) = link.rounds.current.take() else {
            return match message {
                Message::Offer { table, channels } if !link.dials() => self.answer(table, channels, link, site),
                _ => Err(LinkFailure::new(Protocol, "a handshake message out of turn")),
            };
        };
        match (mem::replace(&mut round.stage, Stage::Done), message) {
            // Unless the peer's newer state has come already, wait for it: offering again at once would be a loop.
            (Stage::Offered(_), Message::Decline) => {
                link.theirs.take_if(|theirs| theirs.table == round.number);
                return Ok(());
            }
            (Stage::Offered(handshakes), Message::Answer(step)) => {
                let (keys, reply) = self.complete(handshakes, step, &mut round, link, site);
                round.stage = Stage::Finished(keys);
                link.ask(Message::Finish(reply), site);
            }
            (Stage::Answered(handshakes), Message::Finish(step)) => {
                let (keys, reply) = self.complete(handshakes, step, &mut round, link, site);
                self.keys.send_with(keys, &round.table, round.whole, site);
                link.ask(Message::Done(Step { channels: Vec::new(), ..reply }), site);
            }
            (Stage::Finished(mut keys), Message::Done(step)) => {
                round.failed.extend(step.failed);
                keys.retain(|keys| !round.failed.contains_key(&keys.channel));
                self.keys.send_with(keys, &round.table, round.whole, site);
                link.send(Message::Switched, site);
                self.conclude(round, link, site);
                return Ok(());
            }
            (Stage::Done, Message::Switched) => {
                self.conclude(round, link, site);
                return Ok(());
            }
            _ => return Err(LinkFailure::new(Protocol, "a handshake message out of turn")),
        }
        link.rounds.current = Some(round);
        Ok(())
    }

    fn answer(
        &self,
        number: u64,
        flights: Vec<Flight>,
        link: &mut Link,
        site: &mut LocalSite,
    ) -> Result<(), LinkFailure> {
        let Some(table) = site.table.clone().filter(|_| number == site.state.table) else {
            link.send(Message::Decline, site);
            return Ok(());
        };
        let (mut handshakes, mut step) = (BTreeMap::new(), Step::default());
        for flight in flights {
            let fresh = !handshakes.contains_key(&flight.channel) && !step.failed.contains_key(&flight.channel);
            let channel = table.channel(&flight.channel).filter(|_| fresh);
            let channel = channel.ok_or_else(|| LinkFailure::new(Protocol, "an offer of an unknown channel"))?;
            let begun = self
                .refusal(channel, site)
                .map_or_else(|| self.handshake(&table, channel, link, site), |why| Err(why.message));
            let heard = begun.and_then(|mut handshake| handshake.read_flight(flight).map(|()| handshake));
            if let Some(mut handshake) = step.note(&channel.name, heard) {
                step.channels.push(handshake.write_flight());
                handshakes.insert(channel.name.clone(), handshake);
            }
        }
        link.rounds.begin(table, step.failed.clone(), Stage::Answered(handshakes), site);
        link.ask(Message::Answer(step), site);
        Ok(())
    }

    /// Ends this side's handshakes and starts to receive under their keys. Returns the keys for sending, and the reply.
    fn complete(
        &mut self,
        handshakes: BTreeMap<String, Handshake>,
        mut heard: Step,
        round: &mut Round,
        link: &Link,
        site: &mut LocalSite,
    ) -> (Vec<ChannelKeys>, Step) {
        let (mut keys, mut reply) = (Vec::new(), Step::default());
        for (name, mut handshake) in handshakes {
            let flight = heard.channels.extract_if(.., |flight| flight.channel == name).next();
            let finished = flight.ok_or_else(|| heard.failed.remove(&name).unwrap_or_default().0).and_then(|flight| {
                handshake.read_flight(flight)?;
                Ok((handshake.write_flight(), handshake.finish(&link.secret, site)?))
            });
            if let Some((flight, outcome)) = reply.note(&name, finished) {
                reply.channels.push(flight);
                self.note_key_exchange(outcome.classical, site);
                keys.push(self.keys.receive_with(outcome, &round.table, site));
            }
        }
        round.failed.extend(reply.failed.clone());
        (keys, reply)
    }

    fn conclude(&mut self, round: Round, link: &mut Link, site: &mut LocalSite) {
        self.keys.confirm(site);
        self.handle_keyed(site);
        let rounds = &mut link.rounds;
        rounds.table = Some(round.number);
        rounds.asked.clear();
        let still_unkeyed = |name: &String| self.keys.current(name).is_none_or(|keys| keys.rekey_at <= site.now.mono);
        rounds.failed.retain(|name, _| !round.whole && still_unkeyed(name));
        if !round.failed.is_empty() {
            rounds.failures += 1;
            rounds.retry_at = Some(site.jitter(backoff(HANDSHAKE_BACKOFF[0], rounds.failures, HANDSHAKE_BACKOFF[1])));
        } else if rounds.failed.is_empty() {
            rounds.failures = 0;
        }
        for (channel, why) in round.failed.into_iter().filter(|(name, _)| round.table.channel(name).is_some()) {
            self.warn(
                LinkFailure::new(Protocol, format!("the handshake of channel {channel} failed: {}", why.0)),
                site,
            );
            rounds.failed.insert(channel, why);
        }
    }
}

impl Step {
    /// Passes a success on, and notes a failure.
    fn note<T>(&mut self, channel: &str, result: Result<T, String>) -> Option<T> {
        if let Err(why) = &result {
            self.failed.insert(channel.to_owned(), Text(why.clone()));
        }
        result.ok()
    }
}
