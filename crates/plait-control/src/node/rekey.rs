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

use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{
    api::ChannelKeys,
    policy::table::{Channel, MAX_CHANNELS, Table},
};

use super::{
    Alarm,
    link::{Fault, Link},
    peer::Peer,
    round::{Handshake, lanes},
    site::{Site, backoff},
};
use crate::message::{Flight, Message, Reasons, Step, Text};

const ROUND_LIMIT: Duration = Duration::from_secs(60);
/// How long a new table waits for the certificates of its new channels, while the old one serves.
const CERTIFICATE_WAIT: Duration = Duration::from_secs(10);
/// The first and the longest pause after a handshake has failed.
const AFTER_FAILURE: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];

/// A link's rounds.
#[derive(Default)]
pub(super) struct Rounds {
    current: Option<Round>,
    /// The number of the table of the last finished round.
    pub table: Option<u64>,
    /// Why channels' last handshakes failed.
    pub failed: Reasons,
    failures: u32,
    retry_at: Option<Instant>,
    wait_until: Option<Instant>,
    /// On the listener: what it has asked for since the last round.
    asked: Vec<String>,
}

struct Round {
    table: Arc<Table>,
    number: u64,
    whole: bool,
    limit: Instant,
    failed: Reasons,
    stage: Stage,
}

enum Stage {
    Offered(BTreeMap<String, Handshake>),
    Answered(BTreeMap<String, Handshake>),
    Finished(Vec<ChannelKeys>),
    Done,
}

impl Rounds {
    pub fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// Something has changed that may let a failed handshake succeed.
    pub fn retry_now(&mut self) {
        self.retry_at = None;
    }

    fn begin(&mut self, table: Arc<Table>, failed: Reasons, stage: Stage, site: &Site) {
        let (number, limit) = (site.stance.table, site.now.mono + ROUND_LIMIT);
        self.current = Some(Round { table, number, whole: self.table != Some(number), limit, failed, stage });
    }
}

impl Peer {
    /// Begins a round, or asks for one, if any channel needs it.
    pub(super) fn advance_rounds(&mut self, link: &mut Link, site: &mut Site, alarm: &mut Alarm) -> Result<(), Fault> {
        let now = site.now;
        if let Some(round) = &link.rounds.current {
            return if alarm.passed(round.limit, now) { Err("a handshake went unanswered".into()) } else { Ok(()) };
        }
        let theirs = link.theirs.as_ref().filter(|theirs| theirs.table == site.stance.table);
        let (Some(table), Some(theirs)) = (site.table.clone(), theirs) else { return Ok(()) };
        let whole = link.rounds.table != Some(site.stance.table);
        let pending = |name| site.stance.pending.contains(name) || theirs.pending.contains(name);
        let agreed = table.channels().iter().filter(|channel| self.refusal(channel, site).is_none());
        let (waiting, ready): (Vec<_>, Vec<_>) = agreed.partition(|channel| pending(&channel.name));

        let resting = link.rounds.retry_at.is_some_and(|at| !alarm.passed(at, now));
        let rests = |channel: &Channel| resting && link.rounds.failed.contains_key(&channel.name);
        let due = ready.into_iter().filter(|channel| whole || (self.is_due(channel, site, alarm) && !rests(channel)));
        let due: Vec<_> = due.collect();
        if !link.dials() {
            let channels: Vec<_> = due.iter().map(|channel| channel.name.clone()).collect();
            if !whole && channels.iter().any(|name| !link.rounds.asked.contains(name)) {
                link.rounds.asked = channels.clone();
                link.send(Message::Rekey { channels }, site);
            }
            return Ok(());
        }
        if whole && !waiting.is_empty() && self.keys.can_send() && self.keys.table.as_ref() != Some(&table) {
            let until = *link.rounds.wait_until.get_or_insert(now.mono + CERTIFICATE_WAIT);
            if !alarm.passed(until, now) {
                return Ok(());
            }
        }
        if whole || !due.is_empty() {
            self.offer(&due, table.clone(), link, site);
            alarm.passed(now.mono + ROUND_LIMIT, now);
        }
        Ok(())
    }

    fn is_due(&self, channel: &Channel, site: &Site, alarm: &mut Alarm) -> bool {
        self.keys.current(&channel.name).is_none_or(|keys| {
            alarm.passed(keys.rekey_at, site.now)
                || site.credentials().channel_certificate(&channel.name) != Some(&keys.own)
                || keys.lanes != lanes(channel, &self.config.paths)
        })
    }

    fn offer(&self, due: &[&Channel], table: Arc<Table>, link: &mut Link, site: &mut Site) {
        let (mut handshakes, mut step) = (BTreeMap::new(), Step::default());
        for channel in due {
            let begun = self.handshake(channel, link, site);
            if let Some(mut handshake) = step.note(&channel.name, begun) {
                step.channels.push(handshake.speak());
                handshakes.insert(channel.name.clone(), handshake);
            }
        }
        link.rounds.wait_until = None;
        link.rounds.begin(table, step.failed, Stage::Offered(handshakes), site);
        link.ask(Message::Offer { table: site.stance.table, channels: step.channels }, site);
    }

    fn handshake(&self, channel: &Channel, link: &Link, site: &mut Site) -> Result<Handshake, String> {
        Handshake::new((self.id, self.name()), link.dials(), channel, lanes(channel, &self.config.paths), site)
    }

    pub(super) fn handle_round(&mut self, message: Message, link: &mut Link, site: &mut Site) -> Result<(), Fault> {
        let Some(mut round) = link.rounds.current.take() else {
            return match message {
                Message::Offer { table, channels } if !link.dials() => self.answer(table, channels, link, site),
                _ => Err("a handshake message out of turn".into()),
            };
        };
        match (mem::replace(&mut round.stage, Stage::Done), message) {
            // The stance that explains it has come already. If it has not, offering again at once would be a loop.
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
                round.failed.extend(step.failed.into_iter().take(MAX_CHANNELS));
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
            _ => return Err("a handshake message out of turn".into()),
        }
        link.rounds.current = Some(round);
        Ok(())
    }

    fn answer(&self, number: u64, flights: Vec<Flight>, link: &mut Link, site: &mut Site) -> Result<(), Fault> {
        let Some(table) = site.table.clone().filter(|_| number == site.stance.table) else {
            link.send(Message::Decline, site);
            return Ok(());
        };
        let (mut handshakes, mut step) = (BTreeMap::new(), Step::default());
        for flight in flights {
            let fresh = !handshakes.contains_key(&flight.channel) && !step.failed.contains_key(&flight.channel);
            let channel = table.channel(&flight.channel).filter(|_| fresh).ok_or("an offer of an unknown channel")?;
            let begun = self.refusal(channel, site).map_or_else(|| self.handshake(channel, link, site), Err);
            let heard = begun.and_then(|mut handshake| handshake.hear(flight).map(|()| handshake));
            if let Some(mut handshake) = step.note(&channel.name, heard) {
                step.channels.push(handshake.speak());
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
        site: &mut Site,
    ) -> (Vec<ChannelKeys>, Step) {
        let (mut keys, mut reply) = (Vec::new(), Step::default());
        for (name, mut handshake) in handshakes {
            let flight = heard.channels.iter().position(|flight| flight.channel == name);
            let flight = flight.map(|index| heard.channels.swap_remove(index));
            let finished = flight.ok_or_else(|| heard.failed.remove(&name).unwrap_or_default().0).and_then(|flight| {
                handshake.hear(flight)?;
                Ok((handshake.speak(), handshake.finish(&link.secret, site)?))
            });
            if let Some((flight, outcome)) = reply.note(&name, finished) {
                reply.channels.push(flight);
                keys.push(self.keys.receive_with(outcome, &round.table, site));
            }
        }
        round.failed.extend(reply.failed.clone());
        (keys, reply)
    }

    fn conclude(&mut self, round: Round, link: &mut Link, site: &mut Site) {
        self.keys.confirm(site);
        self.handle_keyed(site);
        let rounds = &mut link.rounds;
        rounds.table = Some(round.number);
        rounds.asked.clear();
        let unmended = |name: &String| self.keys.current(name).is_none_or(|keys| keys.rekey_at <= site.now.mono);
        rounds.failed.retain(|name, _| !round.whole && unmended(name));
        if !round.failed.is_empty() {
            rounds.failures += 1;
            rounds.retry_at = Some(site.jitter(backoff(AFTER_FAILURE[0], rounds.failures, AFTER_FAILURE[1])));
        } else if rounds.failed.is_empty() {
            rounds.failures = 0;
        }
        for (channel, why) in round.failed.into_iter().filter(|(name, _)| round.table.channel(name).is_some()) {
            self.complain(format!("the handshake of channel {channel} failed: {}", why.0), site);
            rounds.failed.insert(channel, why);
        }
    }
}

impl Step {
    /// Passes a success on, and notes a failure.
    fn note<T>(&mut self, channel: &str, result: Result<T, String>) -> Option<T> {
        result.map_err(|why| self.failed.insert(channel.to_owned(), Text(why))).ok()
    }
}
