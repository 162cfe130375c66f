//! `cipher`: one cipher in memory, on a back end of Plait's engine or through `openssl speed`.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use plait_crypto::Cipher;

use super::interface::{BuiltIn, CORES, Context, Runner, percent_of_a_core, whole_seconds};
use super::need::Need;
use super::openssl::Openssl;
use crate::axis::{Axis, Kind, Settings};
use crate::host::{COMMAND_TIMEOUT, Command, Host, command};
use crate::message::skip;
use crate::metric::Better::{Higher, Neither};
use crate::metric::{Metric, Sample};
use crate::testbed::Side;
use crate::workloads::Workload;
use crate::workloads::engine::{self, Check, Speed};

pub const ENGINE_CIPHERS: &[&str] =
    &["aes-128-gcm", "aes-192-gcm", "aes-256-gcm", "chacha20-poly1305", "integrity-only"];
const BACKENDS: &[&str] = &["auto", "aws-lc", "ring", "ipsec-mb", "openssl"];
const CIPHERS: &[&str] =
    &["aes-128-gcm", "aes-192-gcm", "aes-256-gcm", "chacha20-poly1305", "integrity-only", "aes-128-cbc", "aes-256-cbc"];

pub static TOOL: BuiltIn = BuiltIn {
    name: "cipher",
    about: "One cipher in memory, on a back end of Plait's engine or by openssl speed",
    axes: &[
        Axis::new("backend", Kind::Choice(BACKENDS), "auto", "auto dispatches"),
        Axis::new("cipher", Kind::Choice(CIPHERS), "aes-256-gcm", "CBC is OpenSSL's alone"),
        Axis::new("size", Kind::Size(16, 16 << 20), "16KiB", "of a message"),
        CORES,
    ],
    metrics: &[Metric::new("throughput", "B/s", Higher), Metric::new("cpu", "%", Neither)],
    networked: false,
    needs: |settings| {
        Vec::from_iter((settings.text("backend") == "openssl").then(|| Need::known(Side::Server, "openssl")))
    },
    preparation: Duration::from_millis(30),
    time: |settings, duration| match settings.text("backend") {
        "openssl" => Duration::from_secs(whole_seconds(duration)),
        _ => duration + Duration::from_millis(30),
    },
    prepare,
};

fn prepare(context: &Context) -> Result<Runner> {
    let (settings, host) = (&context.settings, context.testbed.host(Side::Server)?);
    let cores = host.first_cores(settings.number("cores"))?;
    let (name, size) = (settings.text("cipher").to_owned(), settings.number("size"));
    if settings.text("backend") != "openssl" {
        let Ok(cipher) = name.parse() else { return skip(format!("the engine has no {name}")) };
        let work = engine::Work { cipher, size: size as usize, backend: backend(settings), card: None };
        return on_engine(host, work, Command::default().env(&context.env).on(&cores));
    } else if name == Cipher::IntegrityOnly.name() {
        return skip("openssl speed has no AES-256-GMAC");
    }
    let openssl = Openssl { host, base: command!["openssl"].env(&context.env).on(&cores) };
    openssl.check_cipher(&name)?;
    Ok(Box::new(move |duration| {
        let (rates, finished) = openssl.speed(command!["-bytes", size, "-evp", name], "+F:", duration)?;
        let sample = Sample::default().with("throughput", *rates.first().context("openssl speed gave no rate")?);
        Ok(sample.with("cpu", percent_of_a_core(finished.cpu, finished.elapsed)))
    }))
}

pub fn backend(settings: &Settings) -> Option<String> {
    Some(settings.text("backend").to_owned()).filter(|backend| backend != "auto")
}

/// Times the engine in a process of its own, with the variables and cores of `place`.
pub fn on_engine(host: Host, work: engine::Work, place: Command) -> Result<Runner> {
    let start = move |workload: Workload| host.spawn(host.workload(&workload).env(&place.env).on(&place.cores));
    match start(Workload::CheckEngine(work.clone()))?.result(COMMAND_TIMEOUT)? {
        Check::Unavailable(reason) => return skip(reason),
        Check::Sealed(digest) => {
            ensure!(digest == engine::right_answer(&work)?, "invalid: the engine gives a wrong answer")
        }
    }
    Ok(Box::new(move |duration| {
        let speed: Speed = start(Workload::TimeEngine(work.clone(), duration))?.result(duration + COMMAND_TIMEOUT)?;
        Ok(Sample::default()
            .with("throughput", speed.bytes_per_second)
            .with("cpu", speed.cpu_percent)
            .with("card_share", speed.card_percent)
            .with("driver_threads", speed.concurrency.map(|concurrency| concurrency.threads as f64))
            .with("in_flight", speed.concurrency.map(|concurrency| concurrency.depth as f64)))
    }))
}
