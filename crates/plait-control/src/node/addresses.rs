//! The addresses of one path's first hop, and the race between them (RFC 8305).
//!
//! Each address is tried and backs off by itself, so a dead one delays the others only by its head start.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use plait_sys::happy_eyeballs::{ATTEMPT_DELAY, interleave};

use super::{
    local::LocalSite,
    time::{Alarm, Now, backoff},
};
use crate::failure::LinkFailureKind;

/// The first and the longest pause after an attempt that found nobody, which costs a packet or two.
const UNREACHABLE_BACKOFF: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// After a refusal, which costs a handshake.
const REFUSED_BACKOFF: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(10)];
/// After this many failures in a row, a metered path's pauses are this many times longer.
const METERED_SLOWDOWN: u32 = 30;
/// Of one name, beside the last good one. It also bounds the attempts under way.
const MAX_ADDRESSES: usize = 16;

#[derive(Default)]
pub(super) struct Addresses {
    /// The first is in use.
    list: Vec<Address>,
    /// Where the path's last link was made.
    last_good: Option<SocketAddr>,
    /// The attempts under way, by serial.
    attempts: Vec<(u64, SocketAddr)>,
    /// When the last attempt's head start ends.
    next_attempt_at: Option<Instant>,
}

struct Address {
    socket: SocketAddr,
    /// Whether the name's last answer had it.
    listed: bool,
    retry_at: Option<Instant>,
    began: Option<Instant>,
    misses: u32,
    refusals: u32,
}

impl Addresses {
    pub fn new(addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self { list: addresses.into_iter().take(MAX_ADDRESSES).map(Address::new).collect(), ..Self::default() }
    }

    /// From [`Self::to_remember`]. The lookup gets a head start on them, so that a name that has moved is followed.
    pub fn remembered(addresses: Vec<SocketAddr>, now: Instant) -> Self {
        let last_good = addresses.first().copied();
        Self { last_good, next_attempt_at: Some(now + ATTEMPT_DELAY), ..Self::new(addresses) }
    }

    /// The last good address, then the others in an order that does not change. An interface's index may not outlast
    /// a boot, so addresses that have one are left out.
    pub fn to_remember(&self) -> Vec<SocketAddr> {
        let lasts = |address: &SocketAddr| !matches!(address, SocketAddr::V6(v6) if v6.scope_id() != 0);
        let mut addresses: Vec<_> = self.iter().filter(lasts).collect();
        addresses.sort_by_key(|address| (Some(*address) != self.last_good, *address));
        addresses
    }

    pub fn iter(&self) -> impl Iterator<Item = SocketAddr> {
        self.list.iter().map(|address| address.socket)
    }

    pub fn in_use(&self) -> Option<SocketAddr> {
        self.iter().next()
    }

    /// Takes up a lookup's answer. The last good address stays, as a last resort if the answer lacks it, or in its place
    /// while it is `linked`: a resolver behind the tunnel may know only addresses that are behind the tunnel too.
    pub fn handle_answer(&mut self, answer: Vec<SocketAddr>, linked: bool) {
        let mut answer = interleave(answer);
        answer.truncate(MAX_ADDRESSES);
        // Resolvers shuffle their answers, so the order in which addresses are tried is kept here.
        self.list.iter_mut().for_each(|known| known.listed = answer.contains(&known.socket));
        self.list.retain(|known| known.listed || Some(known.socket) == self.last_good);
        for socket in answer {
            if self.get(socket).is_none() {
                self.list.push(Address::new(socket));
            }
        }
        if !linked {
            self.list.sort_by_key(|address| !address.listed);
        }
        self.handle_lookup_end();
    }

    pub fn handle_lookup_end(&mut self) {
        self.next_attempt_at.take_if(|_| self.attempts.is_empty());
    }

    pub fn rotate(&mut self) {
        if self.list.len() > 1 {
            self.list.rotate_left(1);
        }
    }

    /// The address to dial now, if one is due and `not_before` has come.
    pub fn poll_due(&self, not_before: Instant, now: Now, alarm: &mut Alarm) -> Option<SocketAddr> {
        let idle = |address: &&Address| self.attempts.iter().all(|(_, socket)| *socket != address.socket);
        let next = self.list.iter().filter(idle).min_by_key(|address| address.retry_at)?;
        let due = [next.retry_at, self.next_attempt_at].into_iter().flatten().fold(not_before, Instant::max);
        (self.attempts.len() <= MAX_ADDRESSES && alarm.passed(due, now)).then_some(next.socket)
    }

    pub fn begin(&mut self, serial: u64, address: SocketAddr, now: Instant) {
        self.attempts.push((serial, address));
        self.get(address).into_iter().for_each(|address| address.began = Some(now));
        self.next_attempt_at = Some(now + ATTEMPT_DELAY);
    }

    /// Ends an attempt, and says whether it was still wanted. The next need not wait any longer.
    pub fn finish(&mut self, serial: u64) -> bool {
        let wanted = self.attempts.extract_if(.., |(known, _)| *known == serial).count() > 0;
        self.next_attempt_at.take_if(|_| wanted);
        wanted
    }

    /// Abandons the attempts under way, and says whether there were any. The next race starts in order again.
    pub fn stop(&mut self, now: Instant) -> bool {
        self.list.iter_mut().for_each(|address| _ = address.retry_at.take_if(|at| *at <= now));
        let racing = !std::mem::take(&mut self.attempts).is_empty();
        self.next_attempt_at.take_if(|_| racing);
        racing
    }

    pub fn succeed(&mut self, socket: SocketAddr) {
        let known = self.list.extract_if(.., |address| address.socket == socket).next();
        let known = known.unwrap_or(Address { listed: false, ..Address::new(socket) });
        self.list.retain(|address| address.listed);
        self.list.insert(0, Address { misses: 0, ..known });
        self.last_good = Some(socket);
    }

    pub fn fail(&mut self, socket: SocketAddr, kind: LinkFailureKind, metered: bool, site: &mut LocalSite) {
        let Some(address) = self.get(socket) else { return };
        let (count, [first, most]) = match kind {
            LinkFailureKind::Unreachable => (&mut address.misses, UNREACHABLE_BACKOFF),
            _ => (&mut address.refusals, REFUSED_BACKOFF),
        };
        *count = count.saturating_add(1);
        let slowdown = if metered && *count > METERED_SLOWDOWN { METERED_SLOWDOWN } else { 1 };
        let pause = backoff(first, *count, most) * slowdown;
        // An attempt that has timed out has paused already, between its SYNs.
        let has_paused =
            kind == LinkFailureKind::Unreachable && address.began.is_some_and(|at| at + pause < site.now.mono);
        address.retry_at = Some(if has_paused { site.now.mono } else { site.jitter(pause) });
    }

    pub fn reset_backoff(&mut self) {
        for address in &mut self.list {
            (address.misses, address.refusals, address.retry_at) = (0, 0, None);
        }
    }

    fn get(&mut self, socket: SocketAddr) -> Option<&mut Address> {
        self.list.iter_mut().find(|address| address.socket == socket)
    }
}

impl Address {
    fn new(socket: SocketAddr) -> Self {
        Self { socket, listed: true, retry_at: None, began: None, misses: 0, refusals: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_answer_of_one_family_does_not_crowd_out_the_other() {
        let v6 = |last: u16| SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, last], 7443));
        let v4 = SocketAddr::from(([192, 0, 2, 1], 7443));
        let mut addresses = Addresses::default();
        addresses.handle_answer((0..40).map(v6).chain([v4]).collect(), false);
        let order: Vec<_> = addresses.iter().collect();
        assert_eq!((&order[..3], order.len()), (&[v6(0), v4, v6(1)][..], MAX_ADDRESSES));
    }
}
