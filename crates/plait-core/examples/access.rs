//! What access rules cost: `cargo run --release -p plait-core --example access`.
//!
//! Two sites seal and open real ESP in one thread, and the figures are its CPU time. No kernel takes a share of that,
//! so the rules' share is larger here than in a running site.

#![allow(clippy::disallowed_methods)]

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/access/network.rs"]
mod network;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use plait_core::{
    api::Command,
    policy::access::{AccessPolicy, AccessRule, MAX_PEER_FLOWS, MAX_RULES, MAX_TERMS, SiteNetworks},
    wire::headers::{ACK, SYN},
};
use rustix::time::{ClockId, clock_gettime};

use self::network::{Network, SEGMENT, lan, rule, tcp};

const RULES: usize = 1000;
const SITES: usize = 1000;
const FLOWS: usize = 100_000;
/// Each is a pair of networks of its own, since where their memory lies is worth a few percent.
const TRIALS: usize = 20;
/// Student's t for a 95% interval, with one degree of freedom less than [`TRIALS`].
const T_95: f64 = 2.093;
const ROUNDS: usize = 20;
/// The segments of a round, and the virtual time that each of them takes.
const SEGMENTS: usize = 4800;
const SEGMENT_TIME: Duration = Duration::from_micros(2);

/// A name, the flows that take turns, the segments of a frame, and the payload of each.
const LOADS: [(&str, usize, usize, usize); 3] = [
    ("bulk, 1 flow", 1, 48, SEGMENT),
    ("bulk, 16 flows", 16, 48, SEGMENT),
    ("64 bytes, all flows in turn", FLOWS, 1, 64),
];

fn main() {
    println!("rules  sites  terms  ms to compile");
    for (count, sites, width) in [(RULES, SITES, 1), (MAX_RULES, 4096, MAX_TERMS / MAX_RULES / 3)] {
        let (rules, all) = (rules(count, sites, width), self::sites(sites));
        let millis = 1e3 * cpu(|| drop(AccessPolicy::new(&rules, &all)));
        println!("{count:5}  {sites:5}  {:5}  {millis:.1}", 3 * width * count);
    }
    throughput();
    flood();
}

fn throughput() {
    let mut trials = LOADS.map(|_| Vec::new());
    for trial in 0..TRIALS {
        let mut networks = [false, true].map(|enforces| {
            let mut network = Network::new(2, true).star();
            if enforces {
                network.enforce(&[0, 1], &rules(RULES, SITES, 1), &sites(SITES));
            }
            connect(&mut network, 1, FLOWS);
            assert!(
                network.sites.iter().all(|site| site.tunnel.shared().firewall.flows() == FLOWS * enforces as usize)
            );
            network
        });
        for ((_, flows, segments, payload), times) in LOADS.into_iter().zip(&mut trials) {
            let mut total = [0.0; 2];
            for round in 0..ROUNDS {
                let (count, frame) =
                    (SEGMENTS / segments, |flow| tcp(client(1, flow), server(), ACK, 1, segments * payload));
                let frames: Vec<_> =
                    (0..count.min(flows)).map(|index| frame((round * count + index) % flows)).collect();
                for which in [0, 1].map(|turn| (turn + round + trial) % 2) {
                    total[which] += cpu(|| transfer(&mut networks[which], &frames, segments));
                }
            }
            times.push(total.map(|seconds| 1e9 * seconds / (ROUNDS * SEGMENTS) as f64));
        }
    }
    println!("\n{RULES} rules and {FLOWS} flows, at the sender and the receiver");
    println!("load                         ns a packet: no rules  rules  throughput lost, 95% interval");
    for ((name, ..), times) in LOADS.into_iter().zip(trials) {
        let mean = |of: &dyn Fn([f64; 2]) -> f64| times.iter().copied().map(of).sum::<f64>() / TRIALS as f64;
        let lost = |[without, with]: [f64; 2]| 100.0 * (1.0 - without / with);
        let (without, with, cost) = (mean(&|times| times[0]), mean(&|times| times[1]), mean(&lost));
        let margin = T_95 * (mean(&|times| (lost(times) - cost).powi(2)) / (TRIALS - 1) as f64).sqrt();
        println!("{name:41} {without:8.0} {with:6.0}  {cost:.1}% ± {margin:.1}");
    }
}

fn transfer(network: &mut Network, frames: &[Vec<u8>], segments: usize) {
    let (before, at_once) = (network.sites[0].packets, 96 / segments);
    for (index, frame) in frames.iter().cycle().take(SEGMENTS / segments).enumerate() {
        network.queue(1, frame);
        if (index + 1) % at_once == 0 {
            network.wait(SEGMENT_TIME * (at_once * segments) as u32);
        }
    }
    assert_eq!(network.sites[0].packets - before, SEGMENTS, "some were lost");
}

/// Only the hub enforces, as if the flooding site had been taken over.
fn flood() {
    let (mut network, flood) = (Network::new(3, true).star(), 8 * MAX_PEER_FLOWS);
    let policy = Arc::new(AccessPolicy::new(&rules(RULES, SITES, 1), &sites(SITES)));
    network.command(0, Command::SetAccess(Some(policy.clone())));
    let firewall = network.sites[0].tunnel.shared().firewall.clone();
    let report = || println!("{} flows in {:.1} MiB", firewall.flows(), firewall.footprint() as f64 / 1048576.0);
    println!();
    connect(&mut network, 1, FLOWS);
    report();
    let reload = cpu(|| {
        network.command(0, Command::SetAccess(Some(policy)));
        network.wait(Duration::from_secs(1));
    });
    println!("checked against new rules in {:.0} ms", 1e3 * reload);
    assert_eq!(each(&mut network, (2, 0), flood, |flow| tcp(client(2, flow), server(), SYN, 0, 0)), flood);
    // A SYN-ACK passes by its flow or not at all.
    let left = each(&mut network, (0, 1), FLOWS, |flow| tcp(server(), client(1, flow), SYN | ACK, 0, 0));
    println!("after {flood} new flows from another peer, {left} of the {FLOWS} are left");
    report();
    assert_eq!(left, FLOWS);
}

fn connect(network: &mut Network, site: usize, flows: usize) {
    let arrived = [
        each(network, (site, 0), flows, |flow| tcp(client(site, flow), server(), SYN, 0, 0)),
        each(network, (0, site), flows, |flow| tcp(server(), client(site, flow), SYN | ACK, 0, 0)),
        each(network, (site, 0), flows, |flow| tcp(client(site, flow), server(), ACK, 1, 0)),
    ];
    assert_eq!(arrived, [flows; 3]);
}

/// Sends a packet of each flow, and returns how many arrived.
fn each(network: &mut Network, (from, to): (usize, usize), flows: usize, packet: impl Fn(usize) -> Vec<u8>) -> usize {
    let before = network.sites[to].packets;
    for flow in 0..flows {
        network.queue(from, &packet(flow));
        if flow % 64 == 63 || flow + 1 == flows {
            network.wait(64 * SEGMENT_TIME);
        }
    }
    network.sites[to].packets - before
}

fn client(site: usize, flow: usize) -> SocketAddr {
    ([10, site as u8, 0, flow as u8], 32_768 + (flow >> 8) as u16).into()
}

fn server() -> SocketAddr {
    ([10, 0, 0, 9], 5432).into()
}

/// Each has `width` terms in each list. Only the last allows the flows.
fn rules(count: usize, sites: usize, width: usize) -> Vec<AccessRule> {
    let rule_at = |index: usize| {
        let list =
            |term: &dyn Fn(usize) -> String| (index * width..).take(width).map(term).collect::<Vec<_>>().join(",");
        let from = list(&|term| format!("tag:group{}", term % 4));
        let to = list(&|term| match term % 3 {
            0 => format!("site:site{}", term % sites),
            1 => format!("10.0.{}.{}", term / 256, term % 256),
            _ => "tag:all".into(),
        });
        let allow = list(&|term| format!("tcp/{}-{}", 6000 + term, 6000 + term + term % 2));
        rule(&format!("{from} {to} {allow}"))
    };
    (1..count).map(rule_at).chain([rule("tag:all site:site0 tcp/5432")]).collect()
}

fn sites(count: usize) -> Vec<SiteNetworks> {
    let site = |index: usize| {
        let far = [format!("100.{}.{}.0/24", 64 + index / 256, index % 256), format!("fd01:{index:x}::/32")];
        SiteNetworks {
            name: format!("site{index}"),
            tags: vec!["all".into(), format!("group{}", index % 4)],
            networks: if index < 3 { lan(index) } else { far.map(|network| network.parse().unwrap()).into() },
        }
    };
    (0..count).map(site).collect()
}

/// The seconds of this thread's CPU time that `work` takes.
fn cpu(work: impl FnOnce()) -> f64 {
    let read = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let start = read();
    work();
    (read() - start).as_secs_f64()
}
