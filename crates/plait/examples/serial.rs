//! What each kind of thread costs a site with several workers, and so how far more cores can take it:
//! `cargo build --release && cargo run --release --example serial`, as root, with iperf3.
//!
//! The dispatcher is the one thread that all traffic passes, so one second of its time is the site's ceiling. It is
//! woken less often for each packet the busier it is, so a ceiling that is projected from a light load is too low.

use std::{collections::BTreeMap, env, process::Command, time::Duration};

use anyhow::{Context, Result};
use plait_lab::{Host, Pair, eventually, lan};
use serde_json::Value;

const THREADS: [&str; 3] = ["plait-dispatch", "plait-recv", "plait-send"];
const SECONDS: u32 = 10;
/// A name, iperf3's options, and the bytes of payload that times are given for.
const LOADS: [(&str, &str, f64); 3] =
    [("1 TCP flow", "-C cubic", 1000.0), ("16 TCP flows", "-C cubic -P16", 1000.0), ("UDP", "-u -b0 -l64", 64.0)];

fn main() -> Result<()> {
    let program = env::current_exe()?.parent().context("the example has no folder")?.with_file_name("plait");
    let mut pair = Pair::cabled(program)?;
    let (server, desk) = (lan(&pair.cloud.host, "10.20.0")?, lan(&pair.office.host, "192.168.1")?);
    pair.enrol("--route 10.20.0.0/24", "--route 192.168.1.0/24")?;
    pair.set_both("workers = 2")?;
    pair.up()?;
    let _server = server.spawn(iperf("-s"))?;
    eventually("iperf3 listens", || Ok(desk.run(iperf("-c 10.20.0.9 -n 1")).is_ok()))?;

    println!("load          bytes  site      ns: dispatcher  receivers  senders  serial share  ceiling, a second");
    for (name, options, unit) in LOADS {
        let sites = [("sends", pair.office.daemon()?), ("receives", pair.cloud.daemon()?)];
        let before = [sites[0].1.cpu_by_thread()?, sites[1].1.cpu_by_thread()?];
        let units = transfer(&desk, options)? / unit;
        for ((role, daemon), before) in sites.into_iter().zip(before) {
            let after = daemon.cpu_by_thread()?;
            let of = |times: &BTreeMap<String, Duration>, thread| times.get(thread).copied().unwrap_or_default();
            let [serial, receivers, senders] =
                THREADS.map(|thread| (of(&after, thread) - of(&before, thread)).as_nanos() as f64 / units);
            let share = 100.0 * serial / (serial + receivers + senders);
            let (packets, gbit) = (1e3 / serial, 8.0 * unit / serial);
            let ceiling =
                if unit < 1000.0 { format!("{packets:.1} million packets") } else { format!("{gbit:.0} Gbit") };
            println!(
                "{name:13} {unit:5}  {role:9} {serial:14.0} {receivers:10.0} {senders:8.0} {share:12.0}%  {ceiling}"
            );
        }
    }
    Ok(())
}

/// Returns the bytes of payload that arrived.
fn transfer(from: &Host, options: &str) -> Result<f64> {
    let report: Value = serde_json::from_str(&from.run(iperf(&format!("-J -c 10.20.0.9 -t {SECONDS} {options}")))?)?;
    report["end"]["sum_received"]["bytes"].as_f64().context("iperf3 gave no count")
}

fn iperf(options: &str) -> Command {
    let mut command = Command::new("iperf3");
    command.args(options.split(' '));
    command
}
