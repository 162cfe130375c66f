//! Offloading, through real OpenSSL async jobs, to a simulated card.

use std::time::{Duration, Instant};
use std::{fs, thread};

use plait_crypto::{CardStatus, Cipher, Concurrency, Counters, Engine, Key, Plan, Settings, Tuning};
use plait_simcard::{Behaviour, Card, Fault};

use crate::{Messages, TIMEOUT, key};

pub const CIPHER: Cipher = Cipher::Aes256Gcm;

struct Rig {
    card: Card,
    engine: Engine,
    key: Key,
}

impl Rig {
    fn new(behaviour: Behaviour, tuning: Tuning) -> Self {
        let card = Card::install(behaviour).unwrap();
        let engine = Engine::with_tuning(&settings(&card), &tuning).unwrap();
        Self { card, key: key(&engine, CIPHER, 0), engine }
    }

    /// A card that serves, and then goes wrong.
    fn faulty(fault: Fault, tuning: Tuning) -> Self {
        let rig = Self::new(Behaviour::default(), tuning);
        rig.wait_until_serving();
        rig.card.set(with(fault)).unwrap();
        rig
    }

    /// Seals `count` messages, which must come out as they do in software.
    fn seal(&self, count: usize, size: usize) {
        let (plain, sealed) = reference(count, size);
        assert!(plain.sealed(&self.key).buffer == sealed.buffer);
    }

    /// Opens `count` messages, of which those in `forged` must be refused and the rest come out whole.
    fn open(&self, count: usize, forged: &[usize]) {
        let (plain, mut sealed) = reference(count, 2000);
        let mut expected = plain.texts();
        for &index in forged {
            sealed.forge(index);
            expected[index] = None;
        }
        assert!(sealed.opened(&self.key) == expected);
    }

    fn status(&self) -> CardStatus {
        self.engine.card().unwrap()
    }

    fn counters(&self) -> Counters {
        self.status().counters
    }

    fn assert_dropped(&self, reason: &str) {
        let status = self.status();
        assert!(!status.serving && status.fault.as_ref().unwrap().contains(reason), "{status:?}");
        assert!(!self.engine.chosen(CIPHER, 2000).contains("provider"));
    }

    fn wait_until_serving(&self) {
        let start = Instant::now();
        while !self.status().serving {
            assert!(start.elapsed() < TIMEOUT, "{:?}", self.status());
            thread::sleep(Duration::from_millis(5));
        }
    }
}

pub fn settings(card: &Card) -> Settings {
    Settings { provider: Some(card.provider().to_owned()), ..Settings::default() }
}

/// Nothing is measured, so that nothing depends on the machine's load.
pub fn fixed() -> Tuning {
    Tuning {
        ciphers: vec![CIPHER],
        concurrency: Some(Concurrency { threads: 1, depth: 16 }),
        plan: Some(Plan { min_size: 1000, min_batch_bytes: 4000, percent: 100 }),
        timeout: TIMEOUT,
        retry_after: TIMEOUT,
        ..Tuning::default()
    }
}

pub fn with(fault: Fault) -> Behaviour {
    Behaviour { fault: Some(fault), ..Behaviour::default() }
}

fn reference(count: usize, size: usize) -> (Messages, Messages) {
    let plain = Messages::random(count as u64, vec![(8, size); count]);
    (plain.clone(), plain.sealed(&key(&Engine::software(), CIPHER, 0)))
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn small_messages_and_small_batches_stay_on_the_cpu() {
    for (filter, requests) in [(true, 4), (false, 21)] {
        let rig = Rig::new(Behaviour::default(), Tuning { filter, ..fixed() });
        rig.seal(16, 900);
        rig.seal(1, 2000);
        rig.seal(4, 2000);
        assert_eq!(rig.counters().requests, requests);
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_batch_is_one_submission() {
    for (aggregate, submissions) in [(true, 1), (false, 12)] {
        let rig = Rig::new(Behaviour::default(), Tuning { aggregate, ..fixed() });
        rig.seal(12, 2000);
        assert_eq!((rig.counters().requests, rig.counters().submissions), (12, submissions));
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn completions_are_collected_in_groups_that_grow_with_the_load() {
    let slow = Behaviour { service_us: 1000, ..Behaviour::default() };
    let rig = Rig::new(slow, Tuning { coalesce_deadline: TIMEOUT, ..fixed() });
    for count in [4, 16] {
        let before = rig.counters().collections;
        rig.seal(count, 2000);
        // A late wake-up may wake the driver once more.
        assert!(rig.counters().collections - before <= 2, "{:?}", rig.counters());
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn the_cpu_takes_what_a_full_card_cannot() {
    for (overflow, requests, overflowed) in [(true, 16, 24), (false, 40, 0)] {
        let rig = Rig::new(Behaviour::default(), Tuning { overflow, ..fixed() });
        rig.seal(40, 2000);
        assert_eq!((rig.counters().requests, rig.counters().overflowed), (requests, overflowed));
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_caller_does_not_wait_for_a_card_that_another_has_filled() {
    let rig = Rig::faulty(Fault::Hang, fixed());
    thread::scope(|scope| {
        let first = scope.spawn(|| rig.seal(16, 2000));
        while rig.counters().requests == 0 && !first.is_finished() {
            thread::yield_now();
        }
        rig.seal(8, 2000);
        rig.card.set(Behaviour::default()).unwrap();
    });
    let Counters { requests, overflowed, faults, .. } = rig.counters();
    assert_eq!((requests, overflowed, faults), (16, 8, 0));
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn the_card_gets_only_its_share() {
    let plan = Some(Plan { percent: 25, ..Plan::EVERYTHING });
    let rig = Rig::new(Behaviour::default(), Tuning { plan, ..fixed() });
    rig.seal(32, 2000);
    assert_eq!((rig.counters().requests, rig.counters().overflowed), (8, 0));
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_signals_nothing_is_polled() {
    for coalesce in [true, false] {
        let behaviour = Behaviour { silent: true, latency_us: 500, ..Behaviour::default() };
        let rig = Rig::new(behaviour, Tuning { coalesce, ..fixed() });
        rig.seal(8, 2000);
        rig.open(8, &[]);
        assert_eq!((rig.counters().requests, rig.counters().faults), (16, 0));
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_seals_badly_is_dropped_and_nothing_is_lost() {
    for (fault, reason) in
        [(Fault::Error, "reported an error"), (Fault::CorruptText, "wrong result"), (Fault::CorruptTag, "wrong result")]
    {
        let rig = Rig::faulty(fault, fixed());
        rig.seal(10, 2000);
        rig.assert_dropped(reason);
        rig.seal(10, 2000);
        let Counters { requests, redone, faults, .. } = rig.counters();
        assert_eq!((requests, redone, faults), (10, 10, 1));
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_opens_badly_is_dropped_and_nothing_is_lost() {
    for (fault, reason) in [
        (Fault::Error, "refused a sound message"),
        (Fault::CorruptText, "wrong result"),
        (Fault::CorruptTag, "refused a sound message"),
        (Fault::SkipCheck, "accepted a forged message"),
    ] {
        let rig = Rig::faulty(fault, fixed());
        rig.open(10, &[]);
        rig.assert_dropped(reason);
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_checks_no_tags_lets_no_forgery_through() {
    let rig = Rig::faulty(Fault::SkipCheck, fixed());
    rig.open(10, &[0, 4, 9]);
    rig.assert_dropped("accepted a forged message");
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_checks_no_tag_on_an_empty_message_lets_no_forgery_through() {
    let ciphers = vec![Cipher::IntegrityOnly, CIPHER];
    let tuning = Tuning { ciphers, plan: Some(Plan::EVERYTHING), spot_check: false, ..fixed() };
    let rig = Rig::new(with(Fault::SkipEmptyCheck), tuning);
    assert_eq!(rig.status().calibration.unwrap().ciphers, [CIPHER]);
    let mut sealed = Messages::random(1, [(0, 2000), (0, 0), (2000, 0)]).sealed(&key(&Engine::software(), CIPHER, 0));
    sealed.forge(1);
    sealed.forge(2);
    assert_eq!(sealed.opened(&rig.key).iter().map(Option::is_some).collect::<Vec<_>>(), [true, false, false]);
    assert_eq!(rig.counters().requests, 1);
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_fault_in_the_middle_of_a_batch_loses_nothing() {
    for overflow in [true, false] {
        let rig = Rig::new(Behaviour::default(), Tuning { overflow, ..fixed() });
        rig.card.set(Behaviour { after: 20, ..with(Fault::Error) }).unwrap();
        rig.seal(50, 2000);
        rig.seal(50, 2000);
        rig.assert_dropped("reported an error");
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_forged_message_is_no_fault_of_the_card() {
    let rig = Rig::new(Behaviour::default(), fixed());
    rig.open(4, &[0, 1, 2, 3]);
    rig.open(10, &[7]);
    assert_eq!((rig.counters().requests, rig.counters().faults), (14, 0));
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_hung_card_is_dropped_and_its_late_answer_touches_nothing() {
    for fault in [Fault::Hang, Fault::Block] {
        let (timeout, retry_after) = (Duration::from_millis(300), Duration::from_millis(10));
        let rig = Rig::faulty(fault, Tuning { timeout, retry_after, ..fixed() });
        let (plain, sealed) = reference(10, 2000);
        let mut ours = plain.sealed(&rig.key);
        assert!(ours.buffer == sealed.buffer);
        rig.assert_dropped("did not answer");

        // The caller has moved on by the time the card wakes. Its queue is in order, so once it has
        // passed its tests again, it has finished the old requests.
        ours.buffer.fill(0);
        rig.card.set(Behaviour::default()).unwrap();
        rig.wait_until_serving();
        assert!(ours.buffer.iter().all(|&byte| byte == 0));
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_dropped_card_serves_again_once_it_is_well() {
    let retry_after = Duration::from_millis(1);
    let rig = Rig::faulty(Fault::CorruptText, Tuning { retry_after, ..fixed() });
    rig.seal(10, 2000);
    rig.assert_dropped("");
    rig.card.set(Behaviour::default()).unwrap();
    rig.wait_until_serving();
    rig.seal(10, 2000);
    assert_eq!((rig.counters().requests, rig.counters().faults), (20, 1));
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_card_that_is_wrong_from_the_start_gets_no_work_until_it_is_right() {
    for fault in [Fault::Error, Fault::CorruptText, Fault::CorruptTag, Fault::SkipCheck] {
        let retry_after = Duration::from_millis(1);
        let rig = Rig::new(with(fault), Tuning { retry_after, ..fixed() });
        rig.seal(10, 2000);
        rig.assert_dropped("");
        assert_eq!(rig.counters().requests, 0);
        rig.card.set(Behaviour::default()).unwrap();
        rig.wait_until_serving();
    }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_cipher_that_the_card_gets_wrong_stays_on_the_cpu() {
    // With no text, there is none to corrupt.
    let tuning = Tuning { ciphers: vec![Cipher::IntegrityOnly, CIPHER], ..fixed() };
    let rig = Rig::new(with(Fault::CorruptText), tuning);
    rig.seal(10, 2000);
    assert_eq!(rig.status().calibration.unwrap().ciphers, [Cipher::IntegrityOnly]);
    assert_eq!(rig.counters().requests, 0);
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn many_callers_get_right_answers_while_the_card_comes_and_goes() {
    let concurrency = Some(Concurrency { threads: 2, depth: 8 });
    let tuning = Tuning { concurrency, retry_after: Duration::from_millis(1), ..fixed() };
    let rig = Rig::new(Behaviour::default(), tuning);
    for after in [0, 15, 50] {
        rig.card.set(Behaviour { after, ..with(Fault::Error) }).unwrap();
        thread::scope(|scope| {
            for count in 5..9 {
                let rig = &rig;
                scope.spawn(move || {
                    while rig.status().serving {
                        rig.seal(count, 2000);
                        rig.open(count, &[1]);
                    }
                });
            }
        });
        rig.card.set(Behaviour::default()).unwrap();
        rig.wait_until_serving();
    }
    assert_eq!(rig.counters().faults, 3);
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_search_is_made_once_and_kept() {
    let (card, folder) = (Card::install(Behaviour::default()).unwrap(), tempfile::tempdir().unwrap());
    let settings = Settings { cache: Some(folder.path().join("new")), reserve_cores: usize::MAX, ..settings(&card) };
    let tuning = Tuning { concurrency: None, plan: None, ..fixed() };
    let calibrate =
        |tuning: &Tuning| Engine::with_tuning(&settings, tuning).unwrap().card().unwrap().calibration.unwrap();
    let first = calibrate(&tuning);
    assert_eq!(first.concurrency.threads, 1, "only one core is not reserved");
    assert!(first.trials.iter().any(|trial| trial.concurrency == first.concurrency));
    assert_eq!(calibrate(&tuning), first);

    let other = calibrate(&Tuning { ciphers: vec![Cipher::Aes128Gcm], ..fixed() });
    assert_eq!(other.ciphers, [Cipher::Aes128Gcm]);
    fs::write(folder.path().join("new/engine.json"), "{").unwrap();
    assert_eq!(calibrate(&fixed()).ciphers, [CIPHER]);
}
