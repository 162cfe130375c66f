//! `https`: wrk against a TLS server, or against a TLS proxy in front of a plain nginx.

mod client;
pub mod offload;
mod server;
pub mod suite;

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::interface::{BuiltIn, CLIENT_BOUND, CORES, Context, MTU, Runner, percent_of_a_core};
use super::keys;
use super::need::Need;
use crate::axis::{Axis, Kind, Settings};
use crate::host::Process;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::{Metric, Sample};
use crate::testbed::{HostPair, LinkShape, Side};
use client::Load;
use server::Server;
use suite::Suite;

const SHARED_CORES: &str = "the client ran on the server's cores, for want of others";

const CERT: Axis = Axis::optional("cert", Kind::Choice(keys::KINDS), "by default, one that fits the cipher");
const CIPHER: Axis = Axis::new("cipher", Kind::Suite, "TLS_AES_128_GCM_SHA256", "a suite, by OpenSSL's name");
const GROUP: Axis = Axis::new("group", Kind::Choice(&["X25519", "P-256", "P-384"]), "X25519", "the key exchange");
const SIZE: Axis = Axis::new("size", Kind::Size(0, 1 << 30), "140KB", "of the page");
const CONNECTION: Axis =
    Axis::new("connection", Kind::Choice(&["close", "keep-alive"]), "close", "close: a full handshake per request");
const CONNECTIONS: Axis = Axis::new("connections", Kind::Count(1, 10_000), "32", "open at once");

pub static TOOL: BuiltIn = BuiltIn {
    name: "https",
    about: "A TLS server or proxy under load",
    axes: &[
        Axis::new("topology", Kind::Choice(&["direct", "proxy"]), "proxy", "whether the server has the page itself"),
        Axis::new("server", Kind::Choice(&["nginx", "haproxy", "plait"]), "nginx", "what terminates TLS"),
        CERT,
        CIPHER,
        GROUP,
        SIZE,
        CONNECTION,
        CONNECTIONS,
        CORES,
        MTU,
    ],
    metrics: &[
        Metric::new("connections_per_s", "/s", Higher),
        Metric::new("throughput", "bit/s", Higher),
        Metric::new("requests_per_s", "/s", Higher),
        Metric::new("requests_per_cpu_s", "/CPU-s", Higher),
        Metric::new("cores_for_10gbit", "cores", Lower),
        Metric::new("latency_p50", "ms", Lower),
        Metric::new("latency_p90", "ms", Lower),
        Metric::new("latency_p99", "ms", Lower),
        Metric::new("cpu", "%", Neither),
        Metric::new("client_cpu", "%", Neither),
    ],
    networked: true,
    needs,
    preparation: Duration::from_millis(30),
    time: |_, duration| duration + Duration::from_millis(30),
    prepare,
};

fn needs(settings: &Settings) -> Vec<Need> {
    let upstream = (settings.text("topology") == "proxy").then_some("nginx");
    let servers =
        upstream.into_iter().chain([settings.text("server")]).map(|program| Need::known(Side::Server, program));
    servers.chain(Need::on_both(&["openssl"])).chain([Need::known(Side::Client, "wrk")]).collect()
}

fn prepare(context: &Context) -> Result<Runner> {
    let case = Case::new(context)?;
    let server = server::start(context, &case)?;
    Ok(Box::new(move |duration| measure(&case, &server, duration)))
}

/// All but the server.
struct Case {
    pair: Rc<HostPair>,
    suite: Suite,
    /// The server's.
    cores: Vec<usize>,
    load: Load,
}

impl Case {
    fn new(context: &Context) -> Result<Self> {
        let settings = &context.settings;
        let suite = Suite::new(settings, &context.testbed.host(Side::Client)?)?;
        let pair = context.testbed.pair(LinkShape::default(), settings.maybe_number("mtu"))?;
        let (cores, client_cores) = pair.cores(settings.number("cores"))?;
        let (size, close) = (settings.number("size"), settings.text("connection") == "close");
        pair.server.payload(size)?;
        let load = Load { size, close, connections: settings.number("connections"), cores: client_cores };
        Ok(Self { pair, suite, cores, load })
    }
}

fn measure(case: &Case, server: &Server, duration: Duration) -> Result<Sample> {
    let (Case { pair, load, .. }, cores) = (case, case.cores.len());
    let shared =
        pair.server.shares_machine_with(&pair.client) && load.cores.iter().any(|core| case.cores.contains(core));
    pair.apply_mtu()?;
    let cpu =
        |process: Option<&Process>| process.map_or(Ok(Duration::ZERO), |process| process.usage().map(|used| used.cpu));
    let both =
        || anyhow::Ok((cpu(Some(&server.process))?, cpu(server.upstream.as_ref().map(|upstream| &upstream.process))?));
    let before = both()?;
    let outcome = client::load(pair, &server.target, load, duration);
    server.process.check_alive()?;
    let (summary, client_cpu) = outcome?;
    let after = both()?;
    let (server_cpu, upstream_cpu) = (after.0.saturating_sub(before.0), after.1.saturating_sub(before.1));

    let busy = |cpu: Duration, cores: usize| percent_of_a_core(cpu, summary.elapsed) / cores as f64;
    let beside_client = if pair.server.shares_machine_with(&pair.client) { upstream_cpu } else { Duration::ZERO };
    let client_busy = busy(client_cpu + beside_client, load.cores.len()).max(busy(client_cpu, load.threads()));
    let rate = summary.requests as f64 / summary.elapsed.as_secs_f64();
    let per_cpu_second = summary.requests as f64 / server_cpu.as_secs_f64();
    let bits = 8.0 * load.size as f64;
    Ok(Sample::default()
        .with("connections_per_s", load.close.then_some(rate))
        .with("throughput", rate * bits)
        .with("requests_per_s", rate)
        .with("requests_per_cpu_s", per_cpu_second)
        .with("cores_for_10gbit", (load.size > 0).then(|| 1e10 / (per_cpu_second * bits)))
        .with("latency_p50", summary.latency_ms[0])
        .with("latency_p90", summary.latency_ms[1])
        .with("latency_p99", summary.latency_ms[2])
        .with("cpu", busy(server_cpu, 1))
        .with("client_cpu", busy(client_cpu, 1))
        .noting(client_busy > 85.0 && busy(server_cpu, cores) < (client_busy - 5.0).min(90.0), CLIENT_BOUND)
        .noting(shared, SHARED_CORES)
        .noting(summary.errors > 0, "some requests, under 1%, met socket errors"))
}
