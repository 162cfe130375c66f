//! `offload`: wrk against `plait proxy`, whose engine runs on the CPU, on a crypto card, or on both.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use plait_simcard::Behaviour;
use toml::toml;

use super::server::{self, Server};
use super::{CERT, CIPHER, CONNECTION, CONNECTIONS, Case, GROUP, SIZE, measure};
use crate::axis::{Axis, Kind};
use crate::host::{COMMAND_TIMEOUT, command};
use crate::message::skip;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::Metric;
use crate::testbed::Side;
use crate::tools::adaptive::{self, BACKEND, CARD_COST, CARD_LATENCY, CARD_SERVICE, MODE, PROVIDER};
use crate::tools::interface::{BuiltIn, CORES, Context, MTU, Runner};
use crate::tools::keys;
use crate::tools::need::Need;
use crate::workloads::Workload;
use crate::workloads::engine::{Device, Mode};
use crate::workloads::scrape::Usage;

pub static TOOL: BuiltIn = BuiltIn {
    name: "offload",
    about: "Plait's TLS proxy on the CPU, on a crypto card, and on both",
    axes: &[
        MODE,
        BACKEND,
        CERT,
        CIPHER,
        GROUP,
        SIZE,
        CONNECTION,
        CONNECTIONS,
        PROVIDER,
        CARD_COST,
        CARD_LATENCY,
        CARD_SERVICE,
        Axis::new("card_signature", Kind::Time, "0s", "the simulated card's least time for each signature"),
        CORES,
        MTU,
    ],
    metrics: &[
        Metric::new("throughput", "bit/s", Higher),
        Metric::new("requests_per_s", "/s", Higher),
        Metric::new("card_share", "%", Neither),
        Metric::new("card_signatures", "%", Neither),
        Metric::new("latency_p50", "ms", Lower),
        Metric::new("latency_p99", "ms", Lower),
        Metric::new("client_cpu", "%", Neither),
    ],
    networked: true,
    needs: |_| {
        let programs = [(Side::Server, "nginx"), (Side::Server, "plait"), (Side::Client, "wrk")];
        programs
            .map(|(side, program)| Need::known(side, program))
            .into_iter()
            .chain(Need::on_both(&["openssl"]))
            .collect()
    },
    preparation: Duration::from_millis(300),
    time: |_, duration| duration + Duration::from_millis(50),
    prepare,
};

struct Proxy {
    server: Server,
    metrics: SocketAddr,
    /// At the end of its last run.
    usage: Cell<Usage>,
}

fn prepare(context: &Context) -> Result<Runner> {
    let (case, settings) = (Case::new(context)?, &context.settings);
    server::check_plait_offers(&case.suite)?;
    // One proxy, and so one calibration, serves every load.
    let of_load = [SIZE.name, CONNECTION.name, CONNECTIONS.name];
    let others: Vec<_> = settings.0.iter().filter(|(axis, _)| !of_load.contains(&axis.as_str())).collect();
    let key = format!("offload {:?}", (others, &context.env, case.pair.id));
    let proxy = context.testbed.shared(key, || start(context, &case))?;
    let simulated = settings.get(PROVIDER.name).is_none();
    Ok(Box::new(move |duration| {
        let sample = measure(&case, &proxy.server, duration)?;
        let after: Usage = case.pair.server.run_workload(&Workload::Scrape(proxy.metrics), COMMAND_TIMEOUT)?;
        // The engine hides a card's faults by redoing its work, which is right in service and wrong in a measurement.
        ensure!(after.faults == 0, "invalid: the card was dropped: {}", proxy.server.process.output()?.tail());
        let before = proxy.usage.replace(after);
        Ok(sample
            .with("card_share", after.sealed_bytes.percent_since(before.sealed_bytes))
            .with("card_signatures", after.signatures.percent_since(before.signatures).filter(|_| case.load.close))
            .noting(simulated, "the card is simulated, on a core that the proxy does not use"))
    }))
}

fn start(context: &Context, case: &Case) -> Result<Proxy> {
    let (settings, host) = (&context.settings, &case.pair.server);
    let upstream = server::upstream(context, &case.pair, &case.cores)?;
    let endpoint = case.pair.endpoint(host.free_port()?);
    let metrics = SocketAddr::from((Ipv4Addr::LOCALHOST, host.free_port()?));
    let folder = format!("proxy-{}", endpoint.port());
    host.run(command!["mkdir", "-m", "711", host.path(&folder)])?;
    let mut command = command!["plait", "--dir", host.path(&folder), "proxy"];

    let provider = match adaptive::device(settings) {
        Device::Provider(name) => name,
        Device::Simulated(behaviour) => {
            let Some(&core) = host.facts().cores.iter().rfind(|core| !case.cores.contains(core)) else {
                return skip("the simulated card needs a core that the proxy does not use");
            };
            let signature = settings.time("card_signature").as_micros() as u64;
            let behaviour =
                Behaviour { core: Some(core), sleeps: true, rsa_us: signature, ecdsa_us: signature, ..behaviour };
            command = command.var(plait_simcard::VARIABLE, serde_json::to_string(&behaviour)?);
            let copy = Workload::CopyCard(host.path(&folder).into());
            host.run_workload::<Result<String, String>>(&copy, COMMAND_TIMEOUT)?.or_else(skip)?
        }
    };
    let library = settings.text(BACKEND.name);
    let engine = match adaptive::mode(settings) {
        Mode::Cpu => toml! { backend = library },
        Mode::Card => toml! { backend = (format!("provider:{provider}")) },
        Mode::Both => toml! { backend = library provider = provider },
    };
    let [listen, to, monitor] = [endpoint, upstream.endpoint, metrics].map(|address| address.to_string());
    let (cert, workers) = (keys::certificate(host, &case.suite.cert)?, case.cores.len() as i64);
    let file = toml! {
        engine = engine
        [[proxy]]
        listen = listen
        to = to
        metrics = monitor
        certs = [{ cert = cert }]
        workers = workers
        resumption = false
    };
    host.write(&format!("{folder}/plait.toml"), file.to_string())?;
    Ok(Proxy {
        server: Server::run(context, case, command, endpoint, Some(upstream))?,
        metrics,
        usage: Cell::default(),
    })
}
