//! Throwaway keys and certificates, made on the host that uses them.

use anyhow::Result;

use crate::host::{Command, Host, command};

pub const KINDS: &[&str] = &["rsa-2048", "rsa-3072", "rsa-4096", "ecdsa-p256", "ecdsa-p384"];

/// The path of a file that holds a key of this kind and its self-signed certificate.
pub fn certificate(host: &Host, kind: &str) -> Result<String> {
    let name = format!("{kind}.pem");
    host.once(&name, || {
        let new: Command = match kind.strip_prefix("ecdsa-p") {
            Some(bits) => command!["-newkey", "ec", "-pkeyopt", format!("ec_paramgen_curve:P-{bits}")],
            None => command!["-newkey", kind.replace('-', ":")],
        };
        let request = command!["openssl", "req", "-x509", "-nodes", "-days", 365, "-keyout", "-"].args(new.words);
        let names = ["-subj", "/CN=bench.test", "-addext", "subjectAltName=DNS:bench.test"];
        host.write(&name, host.run(request.args(names))?).map(drop)
    })?;
    Ok(host.path(&name))
}
