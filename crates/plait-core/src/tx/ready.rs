//! The peers that are ready to send, in order of rank: they share the site's uplink and its CPU.

use std::collections::VecDeque;

use crate::tx::schedule::{FLOOR, MAX_TURN, RANKS};

/// Peers of one rank take turns, and each waiting rank gets its floor. The cost does not grow with their number.
pub struct ReadyPeers<T> {
    ranks: [VecDeque<T>; RANKS],
    owed: [f64; RANKS],
    last_turn: f64,
}

impl<T> Default for ReadyPeers<T> {
    fn default() -> Self {
        Self { ranks: Default::default(), owed: [0.0; RANKS], last_turn: MAX_TURN as f64 }
    }
}

impl<T> ReadyPeers<T> {
    pub fn is_empty(&self) -> bool {
        self.ranks.iter().all(VecDeque::is_empty)
    }

    pub fn push(&mut self, rank: usize, peer: T) {
        self.ranks[rank].push_back(peer);
    }

    pub fn pop(&mut self) -> Option<(usize, T)> {
        let waiting = || (0..RANKS).filter(|rank| !self.ranks[*rank].is_empty());
        let rank = waiting().find(|rank| self.owed[*rank] >= self.last_turn).or_else(|| waiting().next())?;
        Some((rank, self.ranks[rank].pop_front()?))
    }

    pub fn charge(&mut self, rank: usize, bytes: usize) {
        self.last_turn = bytes.max(1500) as f64;
        for (owed, peers) in self.owed.iter_mut().zip(&self.ranks) {
            *owed += if peers.is_empty() { 0.0 } else { FLOOR * bytes as f64 };
        }
        self.owed[rank] = (self.owed[rank] - bytes as f64).max(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rank_shares_the_site_and_the_last_keeps_its_floor() {
        let (mut ready, mut turns) = (ReadyPeers::default(), [0; 3]);
        [(6, 0), (2, 1), (2, 2)].into_iter().for_each(|(rank, peer)| ready.push(rank, peer));
        for _ in 0..5100 {
            let (rank, peer) = ready.pop().unwrap();
            turns[peer] += 1;
            ready.charge(rank, 6000);
            ready.push(rank, peer);
        }
        assert_eq!(turns, [100, 2500, 2500]);
    }
}
