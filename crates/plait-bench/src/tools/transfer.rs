//! `transfer`: one payload, in equal parts, each on a Plait channel of its own.

use std::time::Duration;

use anyhow::Result;

use super::interface::{BUFFER, BuiltIn, Context, DELAY, FLOW_RATE, RATE, Runner, percent_of_a_core, transfer_time};
use super::tunnel::plait;
use super::tunnel::topology::{self, PACE};
use crate::axis::{Axis, ENDS, Kind, Settings};
use crate::host::COMMAND_TIMEOUT;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::{Metric, Reading, Sample};
use crate::workloads::Workload;
use crate::workloads::traffic::Arrival;

pub static TOOL: BuiltIn = BuiltIn {
    name: "transfer",
    about: "One payload in equal parts, each on a Plait channel of its own",
    axes: &[
        Axis::new("channels", Kind::Count(1, 15), "1", "one TCP connection on each"),
        Axis::new("size", Kind::Size(1000, 1 << 40), "100MB", "of all the parts together"),
        Axis::new("priority", Kind::Choice(&["equal", "first"]), "equal", "first: 0 for one channel, 5 for the rest"),
        ENDS,
        PACE,
        DELAY,
        RATE,
        FLOW_RATE,
        BUFFER,
    ],
    metrics: &[
        Metric::new("time", "s", Lower),
        Metric::new("time_first", "s", Lower),
        Metric::new("throughput", "bit/s", Higher),
        Metric::new("cpu", "%", Neither),
        Metric::new("cpu_time", "s", Lower),
    ],
    networked: true,
    needs: |settings| topology::needs(settings, &["plait"]),
    preparation: Duration::from_secs(1),
    time,
    prepare,
};

fn time(settings: &Settings, _: Duration) -> Duration {
    transfer_time(settings, settings.number("channels"), 3_000_000_000)
}

fn prepare(context: &Context) -> Result<Runner> {
    let settings = &context.settings;
    let pair = context.testbed.pair(context.link_shape(), None)?;
    let mut ports = Vec::new();
    for _ in 0..settings.number("channels") {
        ports.push(pair.server.free_port()?);
    }
    let channel = |(index, port): (usize, &u16)| {
        let priority = if index == 0 && settings.text("priority") == "first" { 0 } else { 5 };
        // Exactly one channel takes whatever no rule matches.
        let rule = if index + 1 < ports.len() { format!("match = ['tcp/{port}']") } else { String::new() };
        format!("[[channel]]\nname = 'part{}'\ncipher = 'aes-256-gcm'\npriority = {priority}\n{rule}\n", index + 1)
    };
    let changes =
        plait::Changes { server_tables: ports.iter().enumerate().map(channel).collect(), ..Default::default() };
    let (tunnel, _) = plait::start(context, pair, &changes)?;
    let server = tunnel.respond(ports.clone(), None)?;
    tunnel.check(true)?;

    let each = settings.number("size") / ports.len() as u64;
    let timeout = 10 * time(settings, Duration::ZERO) + COMMAND_TIMEOUT;
    let workload = Workload::Fetch { address: tunnel.address, ports, each };
    Ok(Box::new(move |_| {
        server.check_alive()?;
        let (arrivals, cost) = tunnel.metered(|| tunnel.client.run_workload::<Vec<Arrival>>(&workload, timeout))?;
        let seconds = arrivals.iter().map(|arrival| arrival.seconds).fold(0.0, f64::max);
        let mut sample = Sample::default()
            .with("time", seconds)
            .with("time_first", arrivals[0].seconds)
            .with("throughput", 8.0 * (each * arrivals.len() as u64) as f64 / seconds)
            .with("cpu", percent_of_a_core(cost.cpu, cost.elapsed))
            .with("cpu_time", cost.cpu.as_secs_f64());
        for (index, arrival) in arrivals.iter().enumerate() {
            sample.timeline.extend(arrival.rates.iter().map(|&(seconds, rate)| Reading {
                quantity: "Rate, Mbit/s".to_owned(),
                line: format!("channel {}", index + 1),
                seconds,
                value: rate / 1e6,
            }));
        }
        Ok(sample)
    }))
}
