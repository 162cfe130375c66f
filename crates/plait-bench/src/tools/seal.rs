//! `seal`: a file in memory, encrypted to nowhere by `plait seal` or age.

use std::time::Duration;

use anyhow::{Context as _, Result};

use super::interface::{BuiltIn, Context, Runner, percent_of_a_core};
use super::need::Need;
use crate::axis::{Axis, Kind};
use crate::host::{COMMAND_TIMEOUT, Command, command};
use crate::message::skip;
use crate::metric::Better::{Higher, Lower, Neither};
use crate::metric::{Metric, Sample};
use crate::testbed::Side;
use crate::workloads::Workload;

/// Several chunks of either format, and a part of one.
const CHECK_SIZE: u64 = 1_000_003;

pub static TOOL: BuiltIn = BuiltIn {
    name: "seal",
    about: "A file in memory, encrypted to /dev/null",
    axes: &[
        Axis::new("program", Kind::Choice(&["plait", "age"]), "plait", "what encrypts"),
        Axis::new("size", Kind::Size(1, 1 << 40), "1GB", "of the file"),
        Axis::optional("cipher", Kind::Choice(&["aes-128-gcm", "aes-192-gcm", "aes-256-gcm"]), "Plait's alone"),
        Axis::optional("cores", Kind::Count(1, 1024), "by default, all"),
    ],
    metrics: &[
        Metric::new("throughput", "B/s", Higher),
        Metric::new("time", "s", Lower),
        Metric::new("cpu", "%", Neither),
    ],
    networked: false,
    needs: |settings| {
        let programs: &[&str] = if settings.text("program") == "age" { &["age", "age-keygen"] } else { &["plait"] };
        programs.iter().map(|program| Need::known(Side::Server, program)).collect()
    },
    preparation: Duration::from_millis(500),
    time: |settings, _| Duration::from_nanos(settings.number("size") / 2),
    prepare,
};

fn prepare(context: &Context) -> Result<Runner> {
    let (settings, host) = (&context.settings, context.testbed.host(Side::Server)?);
    let cores = host.first_cores(settings.maybe_number("cores").unwrap_or(0))?;
    let key = host.path(&format!("seal{}.key", context.testbed.serial()));
    let (seal, open) = match (settings.text("program"), settings.get("cipher")) {
        ("age", Some(_)) => return skip("age has only ChaCha20-Poly1305"),
        ("age", None) => {
            host.run(command!["age-keygen", "-o", key])?;
            (command!["age", "--encrypt", "--identity", key], command!["age", "--decrypt", "--identity", key])
        }
        (_, cipher) => {
            host.run(command!["plait", "keygen", "-o", key, "--cipher", cipher.unwrap_or("aes-256-gcm")])?;
            (command!["plait", "seal", "--key", key], command!["plait", "open", "--key", key])
        }
    };
    let between = |command: &Command, from: &str, to: &str| command.clone().args(["-o", to, from]);
    let seal = seal.env(&context.env).on(&cores);

    // Opened without the setup, so that a device that errs cannot undo its own error.
    let (sealed, opened) = (format!("{key}.sealed"), format!("{key}.opened"));
    host.run(between(&seal, &host.payload(CHECK_SIZE)?, &sealed))?;
    host.run(between(&open, &sealed, &opened))
        .and_then(|_| host.run(host.workload(&Workload::Consume { path: opened.into(), size: CHECK_SIZE })))
        .context("invalid: a sealed file does not open to what it was")?;

    let size = settings.number("size");
    let timed = between(&seal, &host.payload(size)?, "-").discarding_output();
    Ok(Box::new(move |_| {
        let finished = host.spawn(timed.clone())?.finish(COMMAND_TIMEOUT + Duration::from_nanos(100 * size))?;
        let seconds = finished.elapsed.as_secs_f64();
        let sample = Sample::default().with("throughput", size as f64 / seconds).with("time", seconds);
        Ok(sample.with("cpu", percent_of_a_core(finished.cpu, finished.elapsed)))
    }))
}
