//! Many connections' records on a simulated card.

use std::time::Duration;

use plait_crypto::{Concurrency, Counters, Engine, Plan, Tuning, Usage};
use plait_simcard::{Behaviour, Card, Fault};
use tokio::task::JoinSet;

use crate::card::{CIPHER, fixed, settings, with};
use crate::{Messages, TIMEOUT, key};

struct Server {
    card: Card,
    engine: Engine,
}

impl Server {
    fn new(tuning: Tuning) -> Self {
        let card = Card::install(Behaviour::default()).unwrap();
        Self { engine: Engine::with_tuning(&settings(&card), &tuning).unwrap(), card }
    }

    /// Each connection has a key of its own, and its records must come out as they do in software.
    async fn seal(&self, connections: u64, records: usize, size: usize) {
        self.each(connections, records, size, async |key, mut plain, sealed| {
            key.seal(&mut plain.buffer, &mut plain.jobs).await;
            assert!(plain.buffer == sealed.buffer);
        })
        .await;
    }

    /// The first record of each is forged.
    async fn open(&self, connections: u64, records: usize) {
        self.each(connections, records, 2000, async |key, plain, mut sealed| {
            sealed.forge(0);
            key.open(&mut sealed.buffer, &mut sealed.jobs).await;
            let opened: Vec<_> =
                sealed.texts().into_iter().zip(&sealed.jobs).map(|(text, job)| text.filter(|_| job.ok)).collect();
            assert!(opened[0].is_none() && opened[1..] == plain.texts()[1..]);
        })
        .await;
    }

    async fn each<F: Future<Output = ()> + Send + 'static>(
        &self,
        connections: u64,
        records: usize,
        size: usize,
        task: impl Fn(plait_crypto::RecordKey, Messages, Messages) -> F,
    ) {
        let mut tasks = JoinSet::new();
        for seed in 0..connections {
            let (plain, mut secret) = (Messages::random(seed, vec![(5, size); records]), [0; 32]);
            fastrand::Rng::with_seed(seed).fill(&mut secret);
            let sealed = plain.clone().sealed(&key(&Engine::software(), CIPHER, seed));
            tasks.spawn(task(self.engine.record_key(CIPHER, &secret).unwrap(), plain, sealed));
        }
        tasks.join_all().await;
    }

    fn counters(&self) -> Counters {
        self.engine.card().unwrap().counters
    }

    /// By the card, and by the CPU.
    fn sealed_bytes(&self) -> (u64, u64) {
        let mut usage = self.engine.usage();
        let (_, Usage { sealed_bytes, .. }) = usage.pop().unwrap();
        (sealed_bytes, usage.iter().map(|(_, library)| library.sealed_bytes).sum())
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn records_too_few_for_the_card_alone_reach_it_together() {
    let server = Server::new(fixed());
    server.seal(1, 1, 2000).await;
    server.seal(12, 1, 900).await;
    assert_eq!((server.counters().requests, server.sealed_bytes()), (0, (0, 12_800)));
    server.seal(12, 1, 2000).await;
    assert_eq!((server.counters().requests, server.counters().submissions), (12, 1));
    assert_eq!(server.sealed_bytes(), (24_000, 12_800));
    server.open(4, 3).await;
    assert_eq!((server.counters().requests, server.counters().submissions, server.counters().faults), (24, 2, 0));
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn the_card_gets_its_share_of_all_connections_and_the_cpu_what_it_has_no_room_for() {
    let half = Some(Plan { percent: 50, ..fixed().plan.unwrap() });
    let server = Server::new(Tuning { plan: half, ..fixed() });
    server.seal(10, 1, 2000).await;
    assert_eq!(server.sealed_bytes(), (10_000, 10_000));

    // Four rounds of four are all that it takes, and it keeps them until the CPU has done the rest.
    let server = Server::new(Tuning { concurrency: Some(Concurrency { threads: 1, depth: 4 }), ..fixed() });
    server.card.set(with(Fault::Hang)).unwrap();
    let release = async {
        while server.counters().overflowed < 24 {
            tokio::task::yield_now().await;
        }
        server.card.set(Behaviour::default()).unwrap();
    };
    tokio::time::timeout(TIMEOUT, async { tokio::join!(server.seal(20, 2, 2000), release) }).await.unwrap();
    assert_eq!((server.counters().submissions, server.sealed_bytes()), (4, (32_000, 48_000)));
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_card_that_is_given_everything_is_waited_for() {
    let concurrency = Some(Concurrency { threads: 1, depth: 4 });
    let server = Server::new(Tuning { overflow: false, plan: Some(Plan::EVERYTHING), concurrency, ..fixed() });
    server.seal(10, 7, 2000).await;
    assert_eq!(server.sealed_bytes(), (140_000, 0));
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_fault_that_sets_in_anywhere_in_a_round_spoils_no_record() {
    for fault in [Fault::Error, Fault::CorruptText, Fault::CorruptTag] {
        for after in [0, 5, 11] {
            let [sealing, opening] = [(); 2].map(|()| Server::new(fixed()));
            for server in [&sealing, &opening] {
                server.card.set(Behaviour { after, ..with(fault) }).unwrap();
            }
            sealing.seal(4, 3, 2000).await;
            opening.open(4, 3).await;
            assert_eq!([sealing.counters().faults, opening.counters().faults], [1, 1], "{fault:?} after {after}");
            assert_eq!(sealing.sealed_bytes(), (0, 24_000));
        }
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_card_that_checks_no_tags_opens_no_forged_record() {
    let server = Server::new(fixed());
    server.card.set(with(Fault::SkipCheck)).unwrap();
    server.open(4, 3).await;
    assert!(server.engine.card().unwrap().fault.unwrap().contains("forged"));
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_stalled_card_holds_up_no_thread() {
    for fault in [Fault::Hang, Fault::Block] {
        let server = Server::new(fixed());
        server.card.set(with(fault)).unwrap();
        // Time passes only while every task sleeps.
        tokio::time::pause();
        let start = tokio::time::Instant::now();
        let small = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            server.seal(3, 1, 100).await;
            start.elapsed()
        };
        let ((), beside) = tokio::join!(server.seal(4, 3, 2000), small);
        assert!(beside < Duration::from_millis(5) && start.elapsed() >= fixed().timeout);
        assert!(server.engine.card().unwrap().fault.unwrap().contains("did not answer"));
        tokio::time::resume();
        server.card.set(Behaviour::default()).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_connection_that_is_polled_again_at_once_and_then_stops_is_gathered_and_holds_up_no_other() {
    let server = Server::new(fixed());
    let (key, mut left) = (server.engine.record_key(CIPHER, &[7; 32]).unwrap(), Messages::random(0, [(5, 2000); 2]));
    let mut stopped = Box::pin(key.seal(&mut left.buffer, &mut left.jobs));
    for _ in 0..3 {
        assert!(stopped.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending());
    }
    server.seal(3, 2, 2000).await;
    assert_eq!((server.counters().requests, server.counters().submissions, server.counters().faults), (8, 1, 0));
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn one_record_that_the_card_leaves_in_the_clear_is_never_taken() {
    let server = Server::new(fixed());
    server.card.set(Behaviour { after: 4, once: true, ..with(Fault::SkipText) }).unwrap();
    server.seal(4, 3, 2000).await;
    assert_eq!(server.counters().faults, 1);
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn callers_that_keep_finding_nobody_to_join_stop_waiting_and_still_notice_a_crowd() {
    let server = Server::new(fixed());
    let (key, mut waited) = (server.engine.record_key(CIPHER, &[7; 32]).unwrap(), 0);
    for seed in 0..100 {
        let mut alone = Messages::random(seed, [(5, 2000)]);
        let mut sealing = Box::pin(key.seal(&mut alone.buffer, &mut alone.jobs));
        if sealing.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending() {
            waited += 1;
            sealing.await;
        }
    }
    assert!(waited < 10, "{waited}");
    server.seal(60, 1, 2000).await;
    assert!(server.counters().requests >= 16, "{:?}", server.counters());
}
