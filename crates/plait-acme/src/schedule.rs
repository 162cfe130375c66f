//! When to order, and when to ask the CA for its advice. It has no clock, and does no I/O.

use std::ops::Range;

use crate::Time;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// While no order gets as far as the CA's books, no limit of the CA's is used up.
const UNREACHED: Backoff = Backoff { first: 1, factor: 2, most: 10 * MINUTE };
/// Let's Encrypt allows five failed validations of a name in an hour.
const REFUSED: Backoff = Backoff { first: 15, factor: 4, most: 6 * HOUR };
/// Near a certificate's end the back-off shrinks, but not below this.
const URGENT_RETRY: u64 = 15 * MINUTE;
const MAX_RETRY_AFTER: u64 = 7 * DAY;

/// Let's Encrypt issues five certificates a week for the same names. This holds whatever the clock or the CA say.
const MIN_SPACING: u64 = 36 * HOUR;

/// How long an order waits for a store that cannot be written. Without the wait, each restart would order again.
const STORE_PATIENCE: u64 = HOUR;

/// RFC 9773, section 4.3.
const ADVICE_INTERVAL: Range<u64> = HOUR..DAY;
const ADVICE_RETRY: u64 = 6 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life {
    pub not_before: Time,
    pub not_after: Time,
    /// By this host's clock.
    pub obtained: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Order,
    AskAdvice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// The attempt ended before it had placed an order.
    Unreached,
    Refused,
}

pub struct Schedule {
    random: fastrand::Rng,
    held: Option<Held>,
    /// Failures in a row, by [`Setback`].
    failures: [u32; 2],
    retry_at: Time,
    unwritable_since: Option<Time>,
}

struct Held {
    life: Life,
    renew_at: Time,
    window: Option<Range<Time>>,
    ask_at: Time,
}

impl Schedule {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { random, held: None, failures: [0; 2], retry_at: 0, unwritable_since: None }
    }

    /// Takes up a certificate for the very names and CA that are wanted, whether it is new or from the store.
    pub fn handle_certificate(&mut self, mut life: Life, now: Time) {
        if life.obtained > now {
            life.obtained = life.not_before.min(now);
        }
        let span = life.span();
        let renew_at = life.not_after.saturating_sub(span / 3 + self.random.u64(..=span / 30));
        self.held = Some(Held { life, renew_at, window: None, ask_at: now });
        (self.failures, self.retry_at) = ([0; 2], 0);
    }

    /// `retry_after` is how long the CA has asked to be left alone.
    pub fn handle_failure(&mut self, setback: Setback, retry_after: Option<u64>, now: Time) {
        let failures = &mut self.failures[setback as usize];
        let mut delay = if setback == Setback::Refused { REFUSED } else { UNREACHED }.delay(*failures);
        *failures = failures.saturating_add(1);
        if let Some(left) = self.life_left(now) {
            delay = delay.min((left / 4).max(URGENT_RETRY));
        }
        delay = delay.max(retry_after.unwrap_or(0).min(MAX_RETRY_AFTER));
        self.retry_at = now + delay + self.random.u64(..=delay.min(DAY) / 4);
    }

    /// Says whether an order that is due may go ahead, given whether the store has just taken a write.
    pub fn handle_store(&mut self, is_writable: bool, now: Time) -> bool {
        if is_writable {
            self.unwritable_since = None;
            return true;
        }
        let since = *self.unwritable_since.get_or_insert(now);
        let patience = self.life_left(since).map_or(STORE_PATIENCE, |left| STORE_PATIENCE.min(left / 2));
        if now >= since + patience {
            return true;
        }
        self.handle_failure(Setback::Unreached, None, now);
        self.retry_at = self.retry_at.min(since + patience);
        false
    }

    /// The window in which the CA would like the renewal, and how soon to ask again. `None` if it gave no answer.
    pub fn handle_advice(&mut self, advice: Option<(Range<Time>, u64)>, now: Time) {
        let Some(held) = &mut self.held else { return };
        held.ask_at = now + ADVICE_RETRY;
        let Some((window, interval)) = advice.filter(|(window, _)| !window.is_empty()) else { return };
        held.ask_at = now + interval.clamp(ADVICE_INTERVAL.start, ADVICE_INTERVAL.end);
        if held.window.as_ref() != Some(&window) {
            // No advice takes away the time for a few retries.
            let latest = held.life.not_after.saturating_sub(held.life.span() / 10);
            held.renew_at = self.random.u64(window.clone()).min(latest);
            held.window = Some(window);
        }
    }

    pub fn poll(&self) -> (Time, Step) {
        match &self.held {
            Some(held) if held.ask_at.max(self.retry_at) < self.order_at() => {
                (held.ask_at.max(self.retry_at), Step::AskAdvice)
            }
            _ => (self.order_at(), Step::Order),
        }
    }

    pub fn order_at(&self) -> Time {
        let due = |held: &Held| held.renew_at.max(held.life.obtained + (held.life.span() / 3).clamp(1, MIN_SPACING));
        self.held.as_ref().map_or(0, due).max(self.retry_at)
    }

    pub fn failures(&self) -> u32 {
        self.failures[0].saturating_add(self.failures[1])
    }

    /// Whether the order should name the certificate that it replaces (RFC 9773, section 5). A CA may refuse an order
    /// for that alone, so it is left out after a refusal.
    pub fn names_predecessor(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.window.is_some()) && self.failures[Setback::Refused as usize] == 0
    }

    fn life_left(&self, now: Time) -> Option<u64> {
        self.held.as_ref()?.life.not_after.checked_sub(now)
    }
}

impl Life {
    /// CAs date a certificate back, by up to an hour, which is no part of the time that it serves.
    fn span(&self) -> u64 {
        let is_within = (self.not_before..self.not_after).contains(&self.obtained);
        self.not_after.saturating_sub(if is_within { self.obtained } else { self.not_before })
    }
}

struct Backoff {
    first: u64,
    factor: u64,
    most: u64,
}

impl Backoff {
    fn delay(&self, earlier_failures: u32) -> u64 {
        self.first.saturating_mul(self.factor.saturating_pow(earlier_failures)).min(self.most)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const START: Time = 1_800_000_000;

    fn empty(seed: u64) -> Schedule {
        Schedule::new(fastrand::Rng::with_seed(seed))
    }

    fn holding(seed: u64, span: u64) -> Schedule {
        let mut schedule = empty(seed);
        schedule.handle_certificate(Life { not_before: START - HOUR, not_after: START + span, obtained: START }, START);
        schedule
    }

    /// The times of the attempts up to `end`, when every one fails.
    fn attempts(schedule: &mut Schedule, setback: Setback, end: Time) -> Vec<Time> {
        let mut times = Vec::new();
        while let now = schedule.order_at().max(START)
            && now < end
        {
            times.push(now);
            schedule.handle_failure(setback, None, now);
        }
        times
    }

    #[test]
    fn renewal_comes_with_a_third_of_the_life_left_and_hosts_spread_out() {
        for span in [10 * MINUTE, DAY, 6 * DAY, 90 * DAY] {
            let left: HashSet<_> = (0..50).map(|seed| START + span - holding(seed, span).order_at()).collect();
            assert!(left.iter().all(|left| (span / 3..=span * 11 / 30).contains(left)) && left.len() > 10, "{left:?}");
        }
    }

    #[test]
    fn a_ca_that_is_down_is_tried_soon_and_then_every_few_minutes() {
        let times = attempts(&mut empty(1), Setback::Unreached, START + 30 * DAY);
        let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!((times[0], &gaps[..2]), (START, &[1, 2][..]));
        assert!(gaps[10..].iter().all(|gap| (10 * MINUTE..13 * MINUTE).contains(gap)));
    }

    #[test]
    fn no_hour_has_more_than_five_refused_orders() {
        for seed in 0..50 {
            for mut schedule in [empty(seed), holding(seed, DAY), holding(seed, 90 * DAY)] {
                let times = attempts(&mut schedule, Setback::Refused, START + 100 * DAY);
                assert!(times[1] - times[0] < 20);
                assert!(times.windows(6).all(|six| six[5] - six[0] > HOUR), "{times:?}");
                assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 8 * HOUR));
            }
        }
    }

    #[test]
    fn attempts_come_closer_as_the_certificate_runs_out() {
        let times = attempts(&mut holding(1, 90 * DAY), Setback::Refused, START + 90 * DAY);
        assert!(times.iter().filter(|&&time| time > START + 90 * DAY - 2 * HOUR).count() >= 4);
    }

    #[test]
    fn the_cas_wish_for_a_pause_is_kept_up_to_a_week_and_success_forgets_it() {
        for (asked, kept) in [(3 * HOUR, 3 * HOUR), (u64::MAX, 7 * DAY)] {
            let mut schedule = empty(1);
            schedule.handle_failure(Setback::Unreached, Some(asked), START);
            assert!((kept..=kept * 5 / 4).contains(&(schedule.order_at() - START)) && schedule.failures() == 1);
            schedule.handle_certificate(Life { not_before: START, not_after: START + HOUR, obtained: START }, START);
            assert!(schedule.order_at() < START + HOUR && schedule.failures() == 0);
        }
    }

    #[test]
    fn a_wrong_clock_causes_no_run_of_orders_and_no_missed_renewal() {
        let life = |obtained| Life { not_before: START, not_after: START + 90 * DAY, obtained };
        let (mut schedule, ahead) = (empty(1), START + 400 * DAY);
        schedule.handle_certificate(life(ahead), ahead);
        assert!(5 * (schedule.order_at() - ahead) > 7 * DAY);
        // The clock was put right, and the certificate is read from the store.
        schedule.handle_certificate(life(ahead), START + DAY);
        assert!((START + 56 * DAY..=START + 60 * DAY).contains(&schedule.order_at()));
    }

    #[test]
    fn the_cas_window_moves_the_renewal_within_bounds() {
        let mut schedule = holding(1, 90 * DAY);
        assert_eq!((schedule.poll(), schedule.names_predecessor()), ((START, Step::AskAdvice), false));
        let window = START + 20 * DAY..START + 22 * DAY;
        schedule.handle_advice(Some((window.clone(), 0)), START);
        let chosen = schedule.order_at();
        assert!(window.contains(&chosen) && schedule.poll() == (START + HOUR, Step::AskAdvice));
        // Drawing again at each answer would favour the start of the window.
        for advice in [Some((window, HOUR)), None, Some((START..START, HOUR))] {
            schedule.handle_advice(advice, START + HOUR);
            assert_eq!(schedule.order_at(), chosen);
        }
        schedule.handle_advice(Some((START + 95 * DAY..START + 96 * DAY, HOUR)), START);
        assert_eq!(schedule.order_at(), START + 81 * DAY);
        schedule.handle_advice(Some((0..1, HOUR)), START + 2 * DAY);
        assert_eq!((schedule.poll(), schedule.names_predecessor()), ((START + MIN_SPACING, Step::Order), true));
        schedule.handle_failure(Setback::Refused, None, START + 2 * DAY);
        assert!(!schedule.names_predecessor());
    }

    #[test]
    fn an_order_waits_for_the_store_but_not_until_the_certificate_expires() {
        for (mut schedule, wait) in
            [(empty(1), HOUR..HOUR + 1), (holding(1, 90 * DAY), HOUR..HOUR + 1), (holding(1, HOUR), 600..661)]
        {
            let due = schedule.order_at().max(START);
            let mut now = due;
            while !schedule.handle_store(false, now) {
                now = schedule.order_at();
            }
            assert!(wait.contains(&(now - due)), "{}", now - due);
            assert!(schedule.handle_store(true, now) && !schedule.handle_store(false, now));
        }
    }
}
