//! The suite, key exchange and certificate of a case.

use anyhow::{Result, ensure};

use crate::axis::Settings;
use crate::host::{Host, command};
use crate::message::skip;

const TLS13_SUITES: &str =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_CCM_SHA256";

/// What both ends are held to.
#[derive(Clone, Debug)]
pub struct Suite {
    pub cipher: String,
    pub group: String,
    pub cert: String,
}

/// Fails unless the client's OpenSSL has a suite of exactly this name. A class such as HIGH would pin nothing.
pub fn check_suite(client: &Host, name: &str) -> Result<()> {
    client.once(name, || {
        let listed =
            client.run(command!["openssl", "ciphers", "-ciphersuites", TLS13_SUITES, "ALL:COMPLEMENTOFALL"])?;
        let known = listed.trim().split(':').any(|known| known == name);
        ensure!(known, "OpenSSL has no suite named {name}; `openssl ciphers` lists them");
        Ok(())
    })
}

impl Suite {
    pub fn new(settings: &Settings, client: &Host) -> Result<Self> {
        let (cipher, group) = (settings.text("cipher").to_owned(), settings.text("group").to_owned());
        check_suite(client, &cipher)?;
        let (any, ecdsa) = (cipher.starts_with("TLS_"), cipher.contains("ECDSA"));
        let cert = settings.get("cert").unwrap_or(if any || ecdsa { "ecdsa-p256" } else { "rsa-2048" }).to_owned();
        if !any && ecdsa != cert.starts_with("ecdsa") {
            return skip(format!("{cipher} cannot use an {cert} certificate"));
        }
        Ok(Self { cipher, group, cert })
    }

    pub fn is_tls13(&self) -> bool {
        self.cipher.starts_with("TLS_")
    }

    pub fn protocol(&self) -> &'static str {
        if self.is_tls13() { "TLSv1.3" } else { "TLSv1.2" }
    }

    pub fn uses_group(&self) -> bool {
        self.is_tls13() || self.cipher.starts_with("ECDHE-")
    }
}
