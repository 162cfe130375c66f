//! `adaptive`: the engine on the CPU, on a card, and on both, with its mechanisms switched off one at a time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use anyhow::Result;
use plait_simcard::Behaviour;

use super::cipher::{ENGINE_CIPHERS, backend, on_engine};
use super::interface::{BuiltIn, Context, Runner};
use crate::axis::{Axis, Kind, Settings};
use crate::host::Command;
use crate::metric::Better::{Higher, Neither};
use crate::metric::Metric;
use crate::testbed::Side;
use crate::workloads::engine::{CardWork, Device, Mode, Work};

const MECHANISMS: &[&str] = &["all", "no-filter", "no-aggregation", "no-coalescing", "no-overflow", "no-search"];

pub const MODE: Axis = Axis::new("mode", Kind::Choice(&["cpu", "card", "both"]), "both", "what does the work");
pub const BACKEND: Axis =
    Axis::new("backend", Kind::Choice(&["auto", "aws-lc", "ring", "ipsec-mb"]), "auto", "the CPU's library");
pub const PROVIDER: Axis =
    Axis::optional("provider", Kind::Lower, "an OpenSSL 3 provider; by default the card is simulated");
pub const CARD_COST: Axis =
    Axis::new("card_cost", Kind::Time, "200ns", "CPU time for each request to the simulated card");
pub const CARD_LATENCY: Axis =
    Axis::new("card_latency", Kind::Time, "10us", "before the simulated card starts on a request");
pub const CARD_SERVICE: Axis =
    Axis::new("card_service", Kind::Time, "0s", "the simulated card's time for each request, beside the cipher's");

pub static TOOL: BuiltIn = BuiltIn {
    name: "adaptive",
    about: "Plait's engine on the CPU, on a crypto card, and on both",
    axes: &[
        MODE,
        Axis::new("mechanisms", Kind::Choice(MECHANISMS), "all", "those that are on"),
        Axis::new("cipher", Kind::Choice(ENGINE_CIPHERS), "aes-256-gcm", "one of the engine's"),
        BACKEND,
        Axis::new("size", Kind::Size(16, 64 << 10), "16KiB", "of a request"),
        Axis::optional("depth", Kind::Count(1, 256), "requests in flight on one driver; by default the MM search's"),
        PROVIDER,
        CARD_COST,
        CARD_LATENCY,
        CARD_SERVICE,
    ],
    metrics: &[
        Metric::new("throughput", "B/s", Higher),
        Metric::new("card_share", "%", Neither),
        Metric::new("driver_threads", "", Neither),
        Metric::new("in_flight", "", Neither),
        Metric::new("cpu", "%", Neither),
    ],
    networked: false,
    needs: |_| Vec::new(),
    preparation: Duration::from_millis(300),
    time: |_, duration| duration + Duration::from_millis(30),
    prepare,
};

pub fn device(settings: &Settings) -> Device {
    match settings.get("provider") {
        Some(name) => Device::Provider(name.to_owned()),
        None => Device::Simulated(Behaviour {
            submit_ns: settings.time("card_cost").as_nanos() as u64,
            latency_us: settings.time("card_latency").as_micros() as u64,
            service_us: settings.time("card_service").as_micros() as u64,
            ..Behaviour::default()
        }),
    }
}

pub fn mode(settings: &Settings) -> Mode {
    match settings.text("mode") {
        "cpu" => Mode::Cpu,
        "card" => Mode::Card,
        _ => Mode::Both,
    }
}

fn prepare(context: &Context) -> Result<Runner> {
    let (settings, host) = (&context.settings, context.testbed.host(Side::Server)?);
    let (device, mode) = (device(settings), mode(settings));
    let simulated = matches!(device, Device::Simulated(_));
    let (mechanisms, in_flight) =
        (settings.text("mechanisms").to_owned(), settings.maybe_number("depth").map(|n| n as usize));
    // A calibration covers every size, so cases that differ only in that share one.
    let others: Vec<_> = settings.0.iter().filter(|(axis, _)| *axis != "size").collect();
    let cache =
        host.path(&format!("calibration-{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(others))).into();
    let card = Some(CardWork { device, mode, mechanisms, in_flight, cache });
    let work = Work {
        cipher: settings.text("cipher").parse()?,
        size: settings.number("size") as usize,
        backend: backend(settings),
        card,
    };
    let runner = on_engine(host, work, Command::default().env(&context.env))?;
    Ok(Box::new(move |duration| Ok(runner(duration)?.noting(simulated, "the card is simulated, on a core of its own"))))
}
