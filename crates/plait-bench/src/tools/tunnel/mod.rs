//! `tunnel`: iperf3 through a VPN, with a probe that times round trips beside it.

mod iperf;
pub mod links;
mod nebula;
mod openvpn;
pub mod plait;
pub mod topology;
pub mod wireguard;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use plait_crypto::Cipher;

use super::cipher;
use super::interface::{
    BUFFER, BuiltIn, CLIENT_BOUND, Context, DELAY, FLOW_RATE, MTU, RATE, Runner, percent_of_a_core, whole_seconds,
};
use super::need::Need;
use crate::axis::{Axis, ENDS, Kind, Settings};
use crate::host::COMMAND_TIMEOUT;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::{Metric, Sample};
use crate::workloads::Workload;
use crate::workloads::traffic::Delays;
use topology::{PACE, Tunnel};
use wireguard::Implementation;

/// DNS, which Plait's default channels count as `ops`.
const PROBE_PORT: u16 = 53;

const VPN: Axis = Axis::new(
    "vpn",
    Kind::Choice(&["plait", "wireguard-go", "wireguard", "nebula", "openvpn", "none"]),
    "plait",
    "wireguard: the kernel's; none: the bare link",
);

pub static TOOL: BuiltIn = BuiltIn {
    name: "tunnel",
    about: "TCP or UDP through a VPN, and the delay that small packets meet beside it",
    axes: &[
        VPN,
        ENDS,
        Axis::optional("cipher", Kind::Choice(cipher::ENGINE_CIPHERS), "by default, each VPN's own choice"),
        Axis::new("flows", Kind::Count(1, 128), "1", "at once"),
        Axis::optional("packet", Kind::Size(16, 65_000), "floods UDP with this payload, in place of TCP"),
        Axis::new("direction", Kind::Choice(&["up", "down"]), "up", "up is from the client"),
        Axis::new("settle", Kind::Time, "0s", "the start of each run that is not counted"),
        PACE,
        MTU,
        DELAY,
        RATE,
        FLOW_RATE,
        BUFFER,
    ],
    metrics: &[
        Metric::new("packets_per_s", "/s", Higher),
        Metric::new("throughput", "bit/s", Higher),
        Metric::new("added_delay_p95", "ms", Lower),
        Metric::new("latency_p50", "ms", Lower),
        Metric::new("latency_p95", "ms", Lower),
        Metric::new("latency_p99", "ms", Lower),
        Metric::new("probe_loss", "%", Lower),
        Metric::new("cpu", "%", Neither),
        Metric::new("memory", "B", Lower),
    ],
    networked: true,
    needs,
    preparation: Duration::from_secs(1),
    time: |settings, duration| {
        let seconds = whole_seconds(duration) + settle_seconds(settings);
        Duration::from_secs(seconds) + Duration::from_millis(150) + 16 * settings.time(DELAY.name)
    },
    prepare,
};

fn needs(settings: &Settings) -> Vec<Need> {
    let vpn: &[&str] = match settings.text("vpn") {
        "plait" => &["plait"],
        "wireguard-go" => &["wireguard-go", "wg", "ip"],
        "wireguard" => &["wg", "ip"],
        "nebula" => &["nebula", "nebula-cert", "ip"],
        "openvpn" => &["openvpn", "openssl"],
        _ => &[],
    };
    topology::needs(settings, &[vpn, &["iperf3"]].concat())
}

fn prepare(context: &Context) -> Result<Runner> {
    let ((tunnel, idle), settings) = (start(context)?, context.settings.clone());
    Ok(Box::new(move |duration| measure(&tunnel, &settings, idle, duration)))
}

/// Returns the case's VPN, and its round trip when idle.
fn start(context: &Context) -> Result<(Tunnel, Option<f64>)> {
    let settings = &context.settings;
    let pair = context.testbed.pair(context.link_shape(), settings.maybe_number("mtu"))?;
    let cipher: Option<Cipher> = settings.get("cipher").map(str::parse).transpose()?;
    let without_repair = settings.get("repair") == Some("off");
    let tunnel = match settings.text("vpn") {
        "plait" => plait::start(context, pair, &plait::Changes { cipher, without_repair, ..Default::default() })?.0,
        "wireguard-go" => wireguard::start(context, pair, cipher, Implementation::Go)?,
        "wireguard" => wireguard::start(context, pair, cipher, Implementation::Kernel)?,
        "nebula" => nebula::start(context, pair, cipher)?,
        "openvpn" => openvpn::start(context, pair, cipher)?,
        _ => Tunnel::bare(context, pair)?,
    };
    tunnel.check(settings.text("vpn") != "none" && cipher != Some(Cipher::IntegrityOnly))?;

    let echo = SocketAddr::new(tunnel.address, PROBE_PORT);
    let _server = tunnel.respond(Vec::new(), Some(echo))?;
    let probe = Workload::Probe { to: echo, after: Duration::ZERO, duration: Duration::from_millis(100) };
    let idle = tunnel.client.run_workload::<Delays>(&probe, COMMAND_TIMEOUT)?.least;
    Ok((tunnel, idle))
}

fn measure(tunnel: &Tunnel, settings: &Settings, idle: Option<f64>, duration: Duration) -> Result<Sample> {
    let client = &tunnel.client;
    tunnel.pair.apply_mtu()?;
    let echo = SocketAddr::new(tunnel.address, PROBE_PORT);
    let _echo = tunnel.respond(Vec::new(), Some(echo))?;
    let (settle, seconds) = (settle_seconds(settings), whole_seconds(duration));
    // iperf3 takes some round trips to begin.
    let after = Duration::from_secs(settle) + 10 * settings.time(DELAY.name);
    let probe = Workload::Probe { to: echo, after, duration: Duration::from_secs(seconds) };
    let (flows, packet, is_down) =
        (settings.number("flows"), settings.maybe_number("packet"), settings.text("direction") == "down");
    let load = iperf::Load { port: None, flows, packet, is_down, settle, seconds };
    let ((flow, probe), cost) = tunnel.metered(|| {
        let flow = iperf::start(tunnel, load)?;
        let probe = client.spawn(client.workload(&probe))?;
        Ok((flow.finish()?, probe))
    })?;
    let delays: Delays = probe.result(COMMAND_TIMEOUT)?;
    let daemons = !tunnel.daemons.is_empty();
    Ok(Sample::default()
        .with("packets_per_s", packet.map(|size| flow.bits_per_second / (8 * size) as f64))
        .with("throughput", flow.bits_per_second)
        .with("added_delay_p95", delays.p95.zip(idle).map(|(loaded, idle)| loaded - idle))
        .with("latency_p50", delays.p50)
        .with("latency_p95", delays.p95)
        .with("latency_p99", delays.p99)
        .with("probe_loss", delays.lost_percent)
        .with("cpu", daemons.then(|| percent_of_a_core(cost.cpu, cost.elapsed)))
        .with("memory", daemons.then_some(cost.peak_bytes as f64))
        .noting(flow.client_bound, CLIENT_BOUND))
}

fn settle_seconds(settings: &Settings) -> u64 {
    settings.time("settle").as_secs_f64().ceil() as u64
}
