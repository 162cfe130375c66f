//! `tunnel`: iperf3 through a VPN, with a probe that times round trips beside it.

mod iperf;
mod openvpn;
pub mod plait;
pub mod wireguard;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use plait_crypto::Cipher;

use super::Better::{Higher, Lower, Neither};
use super::{BUFFER, BuiltIn, CLIENT_BOUND, Context, DELAY, FLOW_RATE, MTU, Metric, Need, RATE, Rig, SIMULATED_LINK};
use super::{Sample, Side, cipher, percent_of_a_core, whole_seconds};
use crate::host::{Host, PATIENCE, Process, Usage};
use crate::jobs::Job;
use crate::jobs::traffic::{Delays, Sighting};
use crate::plan::axis::{Axis, Kind, Settings};
use crate::run::testbed::{Bed, Wire};

/// DNS, which Plait's default channels count as `ops`.
const PROBE_PORT: u16 = 53;

pub const PACE: Axis = Axis::optional("pace", Kind::Rate, "Plait's `rate` for the path; by default auto");

pub static TOOL: BuiltIn = BuiltIn {
    name: "tunnel",
    about: "TCP or UDP through a VPN, and the delay that small packets meet beside it",
    axes: &[
        Axis::new("vpn", Kind::Choice(&["plait", "wireguard-go", "openvpn", "none"]), "plait", "none: the bare link"),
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

/// A VPN that is up between a bed's two hosts.
pub struct Tunnel {
    pub bed: Rc<Bed>,
    /// The server's address inside the tunnel.
    pub inside: IpAddr,
    daemons: Vec<Process>,
}

/// What sets one tunnel apart from the others that are up at the same time.
struct Names {
    /// Of the interface, and of the files.
    name: String,
    port: u16,
    /// The server's and the client's, in the range that RFC 2544 keeps for benchmarks.
    addresses: [Ipv4Addr; 2],
}

fn needs(settings: &Settings) -> Vec<Need> {
    let vpn: &[&str] = match settings.text("vpn") {
        "plait" => &["plait"],
        "wireguard-go" => &["wireguard-go", "wg", "ip"],
        "openvpn" => &["openvpn", "openssl"],
        _ => &[],
    };
    Need::on_both(&[vpn, &["iperf3"]].concat())
}

fn prepare(context: &Context) -> Result<Rig> {
    let settings = context.settings.clone();
    let bed = context.testbed.bed(context.wire(), settings.maybe_number("mtu"))?;
    let cipher: Option<Cipher> = settings.get("cipher").map(str::parse).transpose()?;
    let tunnel = match settings.text("vpn") {
        "plait" => plait::start(context, bed, &plait::Changes { cipher, ..Default::default() })?.0,
        "wireguard-go" => wireguard::start(context, bed, cipher)?,
        "openvpn" => openvpn::start(context, bed, cipher)?,
        _ => Tunnel { inside: bed.address, bed, daemons: Vec::new() },
    };
    tunnel.check(!tunnel.daemons.is_empty() && cipher != Some(Cipher::IntegrityOnly))?;

    let echo = SocketAddr::new(tunnel.inside, PROBE_PORT);
    let idle = {
        let _server = tunnel.respond(Vec::new(), Some(echo))?;
        let probe = Job::Probe { to: echo, after: Duration::ZERO, duration: Duration::from_millis(100) };
        tunnel.bed.client.spawn(tunnel.bed.client.job(&probe))?.result::<Delays>(PATIENCE)?.least
    };
    let simulated = context.wire() != Wire::default();
    Ok(Box::new(move |duration| Ok(measure(&tunnel, &settings, idle, duration)?.noting(simulated, SIMULATED_LINK))))
}

fn measure(tunnel: &Tunnel, settings: &Settings, idle: Option<f64>, duration: Duration) -> Result<Sample> {
    let client = &tunnel.bed.client;
    tunnel.bed.claim()?;
    let echo = SocketAddr::new(tunnel.inside, PROBE_PORT);
    let _echo = tunnel.respond(Vec::new(), Some(echo))?;
    let (settle, seconds) = (settle_seconds(settings), whole_seconds(duration));
    // iperf3 takes some round trips to begin.
    let after = Duration::from_secs(settle) + 10 * settings.time(DELAY.name);
    let probe = Job::Probe { to: echo, after, duration: Duration::from_secs(seconds) };
    let ((flow, probe), usage, elapsed) = tunnel.metered(|| {
        let flow = iperf::start(tunnel, settings, settle, seconds)?;
        let probe = client.spawn(client.job(&probe))?;
        Ok((flow.finish()?, probe))
    })?;
    let delays: Delays = probe.result(PATIENCE)?;
    let packet = settings.maybe_number("packet");
    let daemons = !tunnel.daemons.is_empty();
    Ok(Sample::default()
        .with("packets_per_s", packet.map(|size| flow.bits_per_second / (8 * size) as f64))
        .with("throughput", flow.bits_per_second)
        .with("added_delay_p95", delays.p95.zip(idle).map(|(loaded, idle)| loaded - idle))
        .with("latency_p50", delays.p50)
        .with("latency_p95", delays.p95)
        .with("latency_p99", delays.p99)
        .with("probe_loss", delays.lost_percent)
        .with("cpu", daemons.then(|| percent_of_a_core(usage.cpu, elapsed)))
        .with("memory", daemons.then_some(usage.peak_bytes as f64))
        .noting(flow.client_bound, CLIENT_BOUND))
}

fn settle_seconds(settings: &Settings) -> u64 {
    settings.time("settle").as_secs_f64().ceil() as u64
}

impl Tunnel {
    /// Starts a server that sends the test payload on `ports`, and echoes UDP.
    pub fn respond(&self, ports: Vec<u16>, echo: Option<SocketAddr>) -> Result<Process> {
        let host = &self.bed.server;
        let server = host.spawn(host.job(&Job::Respond { address: self.inside, ports, echo }))?;
        server.until("start", || Ok(!server.output()?.stdout.is_empty()))?;
        Ok(server)
    }

    /// Checks that a known payload arrives intact and, if the tunnel should hide it, that the wire never shows it.
    pub fn check(&self, secret: bool) -> Result<()> {
        let (client, port) = (&self.bed.client, self.bed.server.free_port()?);
        let _server = self.respond(vec![port], None)?;
        let job = Job::Watch { from: SocketAddr::new(self.inside, port), wire: secret.then_some(self.bed.address) };
        let sighting = client.spawn(client.job(&job))?.result::<Sighting>(PATIENCE);
        self.daemons.iter().try_for_each(Process::check_alive)?;
        let sighting = sighting.context("the tunnel does not carry a known payload")?;
        ensure!(!secret || sighting != Sighting::Plain, "invalid: the payload crossed the wire in the clear");
        ensure!(!secret || sighting != Sighting::Absent, "invalid: the payload did not cross the wire in UDP");
        Ok(())
    }

    /// Does `work`. Also returns the CPU that both ends used, the larger one's peak memory, and the time it took.
    pub fn metered<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Usage, Duration)> {
        let usage = || {
            self.daemons.iter().try_fold(Usage::default(), |sum, daemon| {
                let one = daemon.usage()?;
                anyhow::Ok(Usage { cpu: sum.cpu + one.cpu, peak_bytes: sum.peak_bytes.max(one.peak_bytes), ..sum })
            })
        };
        let (before, started) = (usage()?, Instant::now());
        let outcome = work();
        let elapsed = started.elapsed();
        self.daemons.iter().try_for_each(Process::check_alive)?;
        let after = usage()?;
        Ok((outcome?, Usage { cpu: after.cpu.saturating_sub(before.cpu), ..after }, elapsed))
    }
}

impl Names {
    fn new(context: &Context, bed: &Bed) -> Result<Self> {
        let serial = context.testbed.serial();
        let name = format!("pb{:x}-{}", std::process::id(), serial % 10_000);
        let addresses = [1, 2].map(|host| Ipv4Addr::new(198, 18, serial as u8, host));
        Ok(Self { name, port: bed.server.free_port()?, addresses })
    }

    /// The name at one end. The ends differ, because both may share a file system.
    fn at(&self, side: Side) -> String {
        format!("{}{}", self.name, ["s", "c"][side as usize])
    }
}

/// The two ends of a bed, the server first.
fn ends(bed: &Bed) -> [(Side, &Host); 2] {
    [(Side::Server, &bed.server), (Side::Client, &bed.client)]
}

fn require_root(bed: &Bed) -> Result<()> {
    match ends(bed).into_iter().find(|(_, host)| !host.facts().root || !host.facts().tun) {
        Some((_, host)) => super::skip(format!("a tunnel needs root and /dev/net/tun on the {}", host.role())),
        None => Ok(()),
    }
}
