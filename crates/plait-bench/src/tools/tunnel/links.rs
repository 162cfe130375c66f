//! `links`: a VPN on a simulated link that loses, polices, changes or is shared.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Link, Policer, Shape};

use super::iperf::{self, Load};
use super::topology::Tunnel;
use super::{PROBE_PORT, VPN, settle_seconds};
use crate::axis::{Axis, ENDS, Kind, Settings};
use crate::host::COMMAND_TIMEOUT;
use crate::message::skip;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::{Metric, Sample};
use crate::tools::interface::{BUFFER, BuiltIn, Context, DELAY, RATE, Runner, whole_seconds};
use crate::workloads::Workload;
use crate::workloads::traffic::{Arrival, Delays};

/// PostgreSQL, which Plait's default channels count as `sync`.
const SYNC_PORT: u16 = 5432;
const TROUBLES: &[&str] =
    &["none", "trace-loss", "loss", "bursts", "policer", "shallow", "neighbour", "narrow-uplink", "changing"];
/// The shares of its rate that a changing link goes through, and how long each lasts.
const CHANGES: [f64; 10] = [0.6, 0.9, 0.4, 0.7, 1.2, 0.5, 0.8, 1.1, 0.6, 0.9];
const CHANGE_INTERVAL: Duration = Duration::from_secs(2);
/// The transfers of one run, with `size`.
const TRANSFERS: u32 = 20;

pub static TOOL: BuiltIn = BuiltIn {
    name: "links",
    about: "A VPN on a simulated link that loses, polices, changes or is shared",
    axes: &[
        VPN,
        ENDS,
        Axis::new("trouble", Kind::Choice(TROUBLES), "none", "loss is 1%, trace-loss 0.1%, and bursts 2% in fours"),
        Axis::new("load", Kind::Choice(&["one", "race"]), "one", "race: a database's flow against four others"),
        Axis::optional("size", Kind::Size(1000, 100_000_000), "times transfers of this size, in place of the load"),
        Axis::new("repair", Kind::Choice(&["auto", "off"]), "auto", "Plait's, for the channel that takes the rest"),
        Axis::new("settle", Kind::Time, "10s", "the start of each run that is not counted"),
        Axis { default: Some("10ms"), ..DELAY },
        Axis { default: Some("50mbit"), ..RATE },
        Axis { default: Some("200ms"), ..BUFFER },
    ],
    metrics: &[
        Metric::new("throughput", "bit/s", Higher),
        Metric::new("sync_share", "%", Higher),
        Metric::new("other_throughput", "bit/s", Neither),
        Metric::new("added_delay_p95", "ms", Lower),
        Metric::new("probe_loss", "%", Lower),
        Metric::new("time", "s", Lower),
    ],
    networked: true,
    needs: super::needs,
    preparation: Duration::from_secs(2),
    time: |settings, duration| match settings.get("size") {
        Some(_) => 20 * TRANSFERS * settings.time(DELAY.name),
        None => Duration::from_secs(whole_seconds(duration) + settle_seconds(settings) + 1),
    },
    prepare,
};

fn prepare(context: &Context) -> Result<Runner> {
    let (settings, clean) = (context.settings.clone(), Shape::from(context.link_shape()));
    let (tunnel, idle) = super::start(context)?;
    Ok(Box::new(move |duration| {
        let Some(link) = &tunnel.pair.link else { return skip("it needs a simulated link") };
        // Other cases share the link, and each VPN comes up on a clean one.
        add_trouble(link, settings.text("trouble"), clean);
        let sample = match settings.maybe_number("size") {
            Some(size) => time_transfers(&tunnel, size),
            None => measure(&tunnel, link, &settings, idle, duration),
        };
        link.set(|shape| *shape = clean);
        sample
    }))
}

fn add_trouble(link: &Link, trouble: &str, clean: Shape) {
    let policer = clean.rate.map(|rate| Policer { rate, burst: Duration::from_millis(10) });
    link.set(|shape| {
        *shape = match trouble {
            "trace-loss" => Shape { loss: 0.001, ..clean },
            "loss" => Shape { loss: 0.01, ..clean },
            "bursts" => Shape { loss: 0.02, loss_burst: 4.0, ..clean },
            "policer" => Shape { rate: None, policer, ..clean },
            "shallow" => clean.buffer_ms(3),
            _ => clean,
        }
    });
    if trouble == "narrow-uplink" {
        link.set_backward(|shape| shape.rate = clean.rate.map(|rate| rate / 15));
    }
}

fn measure(tunnel: &Tunnel, link: &Link, settings: &Settings, idle: Option<f64>, duration: Duration) -> Result<Sample> {
    let (settle, seconds, trouble) = (settle_seconds(settings), whole_seconds(duration), settings.text("trouble"));
    let (load, is_race) = (Load { flows: 1, settle, seconds, ..Load::default() }, settings.text("load") == "race");
    let echo = SocketAddr::new(tunnel.address, PROBE_PORT);
    let _echo = tunnel.respond(Vec::new(), Some(echo))?;
    let other = match trouble {
        "neighbour" => Some(iperf::start(&Tunnel::between_gateways(tunnel.pair.clone()), load)?),
        "narrow-uplink" => Some(iperf::start(tunnel, Load { is_down: true, flows: 2, ..load })?),
        _ => None,
    };
    let sync = is_race.then(|| iperf::start(tunnel, Load { port: Some(SYNC_PORT), ..load })).transpose()?;
    let data = iperf::start(tunnel, Load { flows: if is_race { 4 } else { 1 }, ..load })?;
    let (after, duration) = (Duration::from_secs(settle), Duration::from_secs(seconds));
    let probe = tunnel.client.spawn(tunnel.client.workload(&Workload::Probe { to: echo, after, duration }))?;
    if let Some(rate) = settings.rate(RATE.name).filter(|_| trouble == "changing") {
        for share in CHANGES.iter().cycle().take((after + duration).div_duration_f64(CHANGE_INTERVAL) as usize) {
            link.set(|shape| shape.rate = Some((rate as f64 * share) as u64));
            thread::sleep(CHANGE_INTERVAL);
            crate::interrupt::check()?;
        }
    }
    let rate = |flow: iperf::Running| flow.finish().map(|flow| flow.bits_per_second);
    let (data, sync, other) = (rate(data)?, sync.map(rate).transpose()?, other.map(rate).transpose()?);
    let delays: Delays = probe.result(COMMAND_TIMEOUT)?;
    Ok(Sample::default()
        .with("throughput", data + sync.unwrap_or(0.0))
        .with("sync_share", sync.map(|sync| 100.0 * sync / (sync + data)))
        .with("other_throughput", other)
        .with("added_delay_p95", delays.p95.zip(idle).map(|(loaded, idle)| loaded - idle))
        .with("probe_loss", delays.lost_percent))
}

/// The mean time, from the first SYN to the last byte.
fn time_transfers(tunnel: &Tunnel, size: u64) -> Result<Sample> {
    let ports = vec![tunnel.pair.server.free_port()?];
    let _server = tunnel.respond(ports.clone(), None)?;
    let (fetch, mut seconds) = (Workload::Fetch { address: tunnel.address, ports, each: size }, 0.0);
    for _ in 0..TRANSFERS {
        let timeout = COMMAND_TIMEOUT + Duration::from_secs(size / 10_000);
        seconds += tunnel.client.run_workload::<Vec<Arrival>>(&fetch, timeout)?[0].seconds;
    }
    Ok(Sample::default().with("time", seconds / f64::from(TRANSFERS)))
}
