//! A pace for a path whose queue another host keeps full.
//!
//! There every TCP flow wins a part of the link for itself, so four backups would get four times what the database does.
//! While a channel that is ahead of others sends all that it can, the path is paced a little above that channel's own
//! rate. It never waits, and so competes freely; the others get what is left, and their queue forms in Plait.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(100);
/// The seconds over which a channel's present rate and its usual one are averaged.
const PRESENT: f64 = 0.5;
const USUAL: f64 = 4.0;
/// The pace is this many times the first channel's rate, which leaves it room to grow.
const HEADROOM: f64 = 1.35;
/// The pace keeps at least this share of what all channels got without it.
const LEAST: f64 = 0.3;
/// The shares of the traffic from which a channel counts as a transfer, and as in the way of one.
const BULK: f64 = 0.04;
const BUSY: f64 = 0.01;
/// A rate that has stayed within this share of its usual one for so long is the application's, and would not rise.
const STEADY: f64 = 0.1;
const STEADY_FOR: Duration = Duration::from_secs(20);

/// One channel on the path.
#[derive(Clone, Copy)]
pub struct Claim {
    /// Outer bytes, in all.
    pub sent: u64,
    pub rank: usize,
    pub weight: u32,
    pub is_capped: bool,
}

pub struct Yielding {
    began: Instant,
    updated: Instant,
    rates: Vec<Rates>,
    /// What all channels got together when they were last left alone.
    unpaced: f64,
    pace: Option<f64>,
}

struct Rates {
    sent: u64,
    present: f64,
    usual: f64,
    moved: Instant,
}

impl Yielding {
    pub fn new(claims: &[Claim], now: Instant) -> Self {
        let rates = claims.iter().map(|claim| Rates { sent: claim.sent, present: 0.0, usual: 0.0, moved: now });
        Self { began: now, updated: now, rates: rates.collect(), unpaced: 0.0, pace: None }
    }

    /// In bits per second.
    pub fn pace(&mut self, claims: &[Claim], now: Instant) -> Option<f64> {
        if now < self.updated + INTERVAL {
            return self.pace;
        }
        let (seconds, age) = ((now - self.updated).as_secs_f64(), (now - self.began).as_secs_f64());
        let weight = |memory: f64| (seconds / memory.min(age)).min(1.0);
        for (rates, claim) in self.rates.iter_mut().zip(claims) {
            let rate = 8.0 * (claim.sent - std::mem::replace(&mut rates.sent, claim.sent)) as f64 / seconds;
            rates.present += (rate - rates.present) * weight(PRESENT);
            rates.usual += (rate - rates.usual) * weight(USUAL);
            if (rates.present - rates.usual).abs() > STEADY * rates.usual {
                rates.moved = now;
            }
        }
        if self.pace.is_none() {
            self.unpaced = self.rates.iter().map(|rates| rates.usual).sum();
        }
        self.updated = now;
        self.pace = self.needed(claims, now).filter(|_| age >= PRESENT).map(|pace| pace.max(LEAST * self.unpaced));
        self.pace
    }

    pub fn is_pacing(&self) -> bool {
        self.pace.is_some()
    }

    /// The least pace at which the scheduler still gives the first transfer all that it sends, with room to spare.
    fn needed(&self, claims: &[Claim], now: Instant) -> Option<f64> {
        let total: f64 = self.rates.iter().map(|rates| rates.present).sum();
        let all = || claims.iter().zip(&self.rates);
        let transfers = all().filter(|(claim, rates)| {
            rates.present > BULK * total && !claim.is_capped && now < rates.moved + STEADY_FOR
        });
        let per_weight = |(claim, rates): (&Claim, &Rates)| (claim.rank, rates.present / f64::from(claim.weight));
        let (rank, rate) = transfers.map(per_weight).reduce(|best, other| if other < best { other } else { best })?;
        let rivals = || all().filter(|(claim, rates)| claim.rank >= rank && rates.present > BUSY * total);
        let weights: u32 = rivals().filter(|(claim, _)| claim.rank == rank).map(|(claim, _)| claim.weight).sum();
        let ahead: f64 = all().filter(|(claim, _)| claim.rank < rank).map(|(_, rates)| rates.present).sum();
        (rivals().count() > 1).then(|| ahead + HEADROOM * rate * f64::from(weights))
    }
}
