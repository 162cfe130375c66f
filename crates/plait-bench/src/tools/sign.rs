//! `sign`: the private-key operation of a TLS handshake, by `openssl speed`.

use std::time::Duration;

use anyhow::{Context as _, Result};

use super::interface::{BuiltIn, CORES, Context, Runner, whole_seconds};
use super::need::Need;
use super::openssl::Openssl;
use crate::axis::{Axis, Kind};
use crate::host::command;
use crate::metric::Better::Higher;
use crate::metric::{Metric, Sample};
use crate::testbed::Side;

const KEYS: &[&str] = &["rsa-1024", "rsa-2048", "rsa-3072", "rsa-4096", "ecdsa-p256", "ecdsa-p384"];

pub static TOOL: BuiltIn = BuiltIn {
    name: "sign",
    about: "Signatures, by openssl speed",
    axes: &[Axis::new("key", Kind::Choice(KEYS), "rsa-2048", "its kind and size"), CORES],
    metrics: &[Metric::new("signatures_per_s", "/s", Higher), Metric::new("verifications_per_s", "/s", Higher)],
    networked: false,
    needs: |_| vec![Need::known(Side::Server, "openssl")],
    preparation: Duration::from_millis(200),
    time: |_, duration| Duration::from_secs(2 * whole_seconds(duration)),
    prepare,
};

fn prepare(context: &Context) -> Result<Runner> {
    let (kind, host) = (context.settings.text("key"), context.testbed.host(Side::Server)?);
    let cores = host.first_cores(context.settings.number("cores"))?;
    let key = super::keys::certificate(&host, kind)?;
    let openssl = Openssl { host: host.clone(), base: command!["openssl"].env(&context.env).on(&cores) };

    // Signed under the setup, and verified without it.
    let (message, signature) = (host.payload(1000)?, host.path("signature"));
    openssl.run(command!["dgst", "-sha256", "-sign", key, "-out", signature, message])?;
    host.run(command!["openssl", "dgst", "-sha256", "-prverify", key, "-signature", signature, message])
        .context("invalid: a signature does not verify")?;

    let (algorithm, tag) = (kind.replace('-', ""), if kind.starts_with("rsa") { "+F2:" } else { "+F4:" });
    Ok(Box::new(move |duration| {
        let (rates, _) = openssl.speed(command![algorithm], tag, duration)?;
        let [sign, verify, ..] = rates[..] else { anyhow::bail!("openssl speed gave no rates") };
        Ok(Sample::default().with("signatures_per_s", sign).with("verifications_per_s", verify))
    }))
}
