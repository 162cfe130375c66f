//! A TCP connection between two sites, for a link or a carrier. It delivers in order, and tries again while it cannot.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use plait_control::node::{Candidate, LinkId};
use plait_core::io::SocketId;

use crate::{
    agenda::Timer,
    link::{DOWN, Link, UP},
};

/// The ends of a connection. A direction goes by the end that sends.
pub const DIALLER: usize = 0;
pub const LISTENER: usize = 1;
const MIN_RTO: Duration = Duration::from_millis(200);
/// An idle connection finds that it is dead after about this long, and one with data after Linux's 15 retries.
pub const KEEPALIVE: Duration = Duration::from_secs(30);
const DATA_TIMEOUT: Duration = Duration::from_secs(924);
/// What a carrier may have unsent.
const NOT_SENT: f64 = 32e3;

/// What an end is to its site.
pub enum Role {
    /// The listener's end of a link, until the dialler's hello arrives.
    Accepted(Box<Candidate>),
    /// The listener's end while its node makes the candidate wait, with what has arrived meanwhile.
    Waiting(Vec<Segment>),
    Link(LinkId),
    Carrier(SocketId),
    Closed,
}

pub enum Segment {
    Message(String),
    /// ESP packets, each after its length.
    Packets(Vec<u8>),
    Keepalive,
    /// With the reason that the other end is to give.
    Close(String),
}

pub enum Outcome {
    Arrived(Segment),
    /// The sender has given up.
    TimedOut,
}

pub struct Connection {
    /// All by end.
    pub sites: [usize; 2],
    pub roles: [Role; 2],
    pub directions: [Direction; 2],
    links: [usize; 2],
    /// It does not outlive its NAT's address.
    renumbered: u8,
}

#[derive(Default)]
pub struct Direction {
    pub timer: Timer,
    /// Whether the sender was told that it has no room.
    pub blocked: bool,
    /// Each with when it was written, and when it arrives if nothing is lost.
    queue: VecDeque<(Instant, Instant, Segment)>,
    sent_by: Option<Instant>,
    /// After a loss: when to try again, and how long was waited.
    retry: Option<(Instant, Duration)>,
}

impl Connection {
    pub fn new(ends: [usize; 2], roles: [Role; 2], links: &[Link]) -> Self {
        let (sites, renumbered) = (ends.map(|link| links[link].site), links[ends[DIALLER]].renumbered);
        Self { sites, roles, directions: Default::default(), links: ends, renumbered }
    }

    pub fn write(&mut self, from: usize, segment: Segment, links: &[Link], now: Instant) {
        let bits = if let Segment::Packets(bytes) = &segment { 8.0 * bytes.len() as f64 } else { 0.0 };
        let (rate, direction) = (self.rate(from, links), &mut self.directions[from]);
        let sent = direction.sent_by.unwrap_or(now).max(now) + Duration::from_secs_f64(bits / rate);
        direction.sent_by = Some(sent);
        direction.queue.push_back((now, sent + delay(self.links, from, links), segment));
    }

    /// Whether a carrier's end has room for more.
    pub fn has_room(&self, from: usize, links: &[Link], now: Instant) -> bool {
        let direction = &self.directions[from];
        let unsent = direction.sent_by.map_or(Duration::ZERO, |sent| sent.saturating_duration_since(now));
        direction.retry.is_none() && unsent.as_secs_f64() * self.rate(from, links) < 8.0 * NOT_SENT
    }

    pub fn poll(&mut self, from: usize, links: &[Link], random: &mut fastrand::Rng, now: Instant) -> Option<Outcome> {
        self.poll_timeout(from).filter(|due| *due <= now)?;
        let hops = hops(self.links, from).map(|(link, direction)| links[link].shapes[direction].loss);
        let lost = hops.into_iter().any(|loss| random.f64() < loss);
        let passes =
            passes(self.links, from, links) && !lost && links[self.links[DIALLER]].renumbered == self.renumbered;
        let (round_trip, direction) = (2 * delay(self.links, from, links), &mut self.directions[from]);
        if passes {
            direction.retry = None;
            return direction.queue.pop_front().map(|(.., segment)| Outcome::Arrived(segment));
        }
        let (written, _, segment) = direction.queue.front()?;
        let is_keepalive = matches!(segment, Segment::Keepalive);
        if now >= *written + if is_keepalive { KEEPALIVE } else { DATA_TIMEOUT } {
            direction.queue.clear();
            return Some(Outcome::TimedOut);
        }
        let longest = Duration::from_secs(if is_keepalive { 5 } else { 120 });
        let wait = direction.retry.map_or(MIN_RTO + round_trip, |(_, waited)| (2 * waited).min(longest));
        direction.retry = Some((now + wait, wait));
        None
    }

    pub fn poll_timeout(&self, from: usize) -> Option<Instant> {
        let direction = &self.directions[from];
        let (_, arrival, _) = direction.queue.front()?;
        Some(direction.retry.map_or(*arrival, |(retry, _)| retry.max(*arrival)))
    }

    fn rate(&self, from: usize, links: &[Link]) -> f64 {
        let rates =
            hops(self.links, from).into_iter().filter_map(|(link, direction)| links[link].shapes[direction].rate);
        rates.min().map_or(f64::MAX, |rate| rate as f64)
    }
}

/// Whether TCP passes between two links, from the end `from`.
pub fn passes(ends: [usize; 2], from: usize, links: &[Link]) -> bool {
    !links[ends[1 - from]].blocked_sites.contains(&links[ends[from]].site)
        && hops(ends, from).into_iter().all(|(link, direction)| !links[link].cut[direction] && !links[link].blocks_tcp)
}

pub fn delay(ends: [usize; 2], from: usize, links: &[Link]) -> Duration {
    hops(ends, from).into_iter().map(|(link, direction)| links[link].shapes[direction].delay).sum()
}

fn hops(ends: [usize; 2], from: usize) -> [(usize, usize); 2] {
    [(ends[from], UP), (ends[1 - from], DOWN)]
}

/// Whether a control message is of this type.
pub fn is_of(kind: &str, json: &str) -> bool {
    json.starts_with(&format!(r#"{{"type":"{kind}""#))
}
