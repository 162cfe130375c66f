//! One `[[proxy]]` table of plait.toml.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use plait_core::units::{deserialize_span, seconds};
use plait_pkcs11::{InvalidUri, Uri};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::Backend;

/// Where one listener accepts TLS, and where its plain text goes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    pub to: Backend,
    /// Chosen by SNI; the first is the default.
    #[serde(default, deserialize_with = "certificates")]
    pub certs: Vec<CertificateFiles>,
    /// In place of `certs`.
    pub acme: Option<plait_acme::Settings>,
    /// In order of preference.
    #[serde(default, deserialize_with = "protocols")]
    pub alpn: Vec<String>,
    #[serde(default)]
    pub min_tls: TlsVersion,
    /// IANA names, in order of preference. Empty for all that rustls has, AES-128-GCM first.
    #[serde(default)]
    pub ciphers: Vec<String>,
    /// If set, every client must show a certificate that one of these authorities issued.
    pub client_ca: Option<PathBuf>,
    pub client_crl: Option<PathBuf>,
    pub proxy_protocol: Option<ProxyProtocol>,
    #[serde(default = "default_resumption")]
    pub resumption: bool,
    #[serde(default = "default_max_connections")]
    pub max_connections: NonZeroUsize,
    #[serde(default = "seconds::<10>", deserialize_with = "deserialize_span")]
    pub handshake_timeout: Duration,
    #[serde(default = "seconds::<10>", deserialize_with = "deserialize_span")]
    pub connect_timeout: Duration,
    #[serde(default = "seconds::<3600>", deserialize_with = "deserialize_span")]
    pub idle_timeout: Duration,
    /// How long open connections may go on after SIGTERM.
    #[serde(default = "seconds::<30>", deserialize_with = "deserialize_span")]
    pub drain_timeout: Duration,
    /// Threads are shared by all tables, so the largest number counts. One for each core by default.
    pub workers: Option<NonZeroU16>,
    /// Where /metrics and /healthz are served, for all tables.
    pub metrics: Option<SocketAddr>,
}

impl Settings {
    /// The settings of a table that has only the required keys.
    pub fn new(listen: SocketAddr, to: Backend, certs: Vec<CertificateFiles>) -> Self {
        Self {
            listen,
            to,
            certs,
            acme: None,
            alpn: Vec::new(),
            min_tls: TlsVersion::default(),
            ciphers: Vec::new(),
            client_ca: None,
            client_crl: None,
            proxy_protocol: None,
            resumption: default_resumption(),
            max_connections: default_max_connections(),
            handshake_timeout: seconds::<10>(),
            connect_timeout: seconds::<10>(),
            idle_timeout: seconds::<3600>(),
            drain_timeout: seconds::<30>(),
            workers: None,
            metrics: None,
        }
    }

    /// What no single key shows.
    pub fn check(&self) -> Result<(), &'static str> {
        match (self.certs.is_empty(), &self.acme) {
            (true, None) => Err("a proxy needs `certs` or `acme`"),
            (false, Some(_)) => Err("`acme` takes the place of `certs`; give only one of them"),
            _ => Ok(()),
        }
    }

    /// Takes relative paths to start from `folder`, the one that holds plait.toml.
    pub fn resolve_paths(&mut self, folder: &Path) {
        let certs = self.certs.iter_mut().flat_map(|files| match &mut files.key {
            Some(KeySource::File(key)) => [Some(&mut files.cert), Some(key)],
            _ => [Some(&mut files.cert), None],
        });
        let directory_ca = self.acme.as_mut().and_then(|acme| acme.directory_ca.as_mut());
        for path in certs.chain([self.client_ca.as_mut(), self.client_crl.as_mut(), directory_ca]).flatten() {
            *path = folder.join(&*path);
        }
        if let Backend::Unix(path) = &mut self.to {
            *path = folder.join(&*path);
        }
    }

    /// Every file that the table names, but for a token's module and PIN, which only its helper opens.
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let certs = self.certs.iter().flat_map(|files| match &files.key {
            Some(KeySource::File(key)) => [Some(&files.cert), Some(key)],
            _ => [Some(&files.cert), None],
        });
        let directory_ca = self.acme.as_ref().and_then(|acme| acme.directory_ca.as_ref());
        certs.chain([self.client_ca.as_ref(), self.client_crl.as_ref(), directory_ca]).flatten()
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = &Uri> {
        self.certs
            .iter()
            .filter_map(|files| if let Some(KeySource::Token(uri)) = &files.key { Some(uri) } else { None })
    }

    /// Checks the name of an ALPN protocol (RFC 7301, section 3.1).
    pub fn parse_protocol(text: &str) -> Result<String, String> {
        match text.len() {
            1..=255 => Ok(text.to_owned()),
            _ => Err("the name of an ALPN protocol has 1 to 255 bytes".into()),
        }
    }
}

/// A certificate chain in PEM, and its private key.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CertificateFiles {
    pub cert: PathBuf,
    /// Left out when `cert` holds the key too.
    pub key: Option<KeySource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub enum KeySource {
    File(PathBuf),
    Token(Uri),
}

impl TryFrom<PathBuf> for KeySource {
    type Error = InvalidUri;

    fn try_from(written: PathBuf) -> Result<Self, InvalidUri> {
        match written.to_str().filter(|text| Uri::is_uri(text)) {
            Some(uri) => uri.parse().map(Self::Token),
            None => Ok(Self::File(written)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TlsVersion {
    #[default]
    V1_2,
    V1_3,
}

impl FromStr for TlsVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "1.2" => Ok(Self::V1_2),
            "1.3" => Ok(Self::V1_3),
            _ => Err(format!("the TLS version is \"1.2\" or \"1.3\", not {text:?}")),
        }
    }
}

/// The header that tells the back end who the client is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyProtocol {
    V1,
    V2,
    /// Version 2 with the server name, the ALPN protocol and the client certificate's name. It is a choice of its own
    /// because some servers refuse a header that long.
    V2Tls,
}

impl FromStr for ProxyProtocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "v1" => Ok(Self::V1),
            "v2" => Ok(Self::V2),
            "v2-tls" => Ok(Self::V2Tls),
            _ => Err(format!("the PROXY protocol is \"v1\", \"v2\" or \"v2-tls\", not {text:?}")),
        }
    }
}

plait_core::deserialize_from_str!(TlsVersion, ProxyProtocol);

fn certificates<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<CertificateFiles>, D::Error> {
    let certs = Vec::deserialize(from)?;
    if certs.is_empty() {
        return Err(D::Error::custom("a proxy needs at least one certificate"));
    }
    Ok(certs)
}

fn protocols<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    names.iter().map(|name| Settings::parse_protocol(name).map_err(D::Error::custom)).collect()
}

fn default_resumption() -> bool {
    true
}

fn default_max_connections() -> NonZeroUsize {
    const { NonZeroUsize::new(20_000).unwrap() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINIMAL: &str = "listen = '[::]:443'\nto = '127.0.0.1:8080'\ncerts = [{ cert = 'both.pem' }]\n";

    #[test]
    fn the_file_and_the_flags_share_their_defaults() {
        let read: Settings = toml::from_str(MINIMAL).unwrap();
        assert_eq!(read, Settings::new(read.listen, read.to.clone(), read.certs.clone()));
    }

    #[test]
    fn letter_case_and_a_space_before_the_unit_do_not_matter() {
        let read: Settings = toml::from_str(&format!("{MINIMAL}proxy_protocol = 'V2'\nidle_timeout = '2 H'")).unwrap();
        assert_eq!((read.proxy_protocol, read.idle_timeout.as_secs()), (Some(ProxyProtocol::V2), 7200));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (line, cause) in [
            ("min_tls = '1.0'", "not \"1.0\""),
            ("alpn = ['']", "1 to 255"),
            ("idle_timeout = '0s'", "from 1s"),
            ("max_connections = 0", "nonzero"),
            ("idle = '1h'", "unknown field"),
        ] {
            let error = toml::from_str::<Settings>(&format!("{MINIMAL}{line}")).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn relative_paths_start_at_the_folder() {
        let mut read: Settings = toml::from_str(&format!("{MINIMAL}client_ca = '/ca.pem'")).unwrap();
        read.resolve_paths(Path::new("/etc/plait"));
        assert_eq!(read.certs[0].cert, Path::new("/etc/plait/both.pem"));
        assert_eq!(read.client_ca.unwrap(), Path::new("/ca.pem"));
    }

    #[test]
    fn a_key_is_a_file_or_a_token_whose_pin_is_no_file_of_the_proxys() {
        let uri = "pkcs11:object=key?module-path=/p.so&pin-source=file:/pin";
        let certs = format!("cert = 'a', key = 'a.key' }}, {{ cert = 'b', key = '{uri}'");
        let mut read: Settings = toml::from_str(&MINIMAL.replace("cert = 'both.pem'", &certs)).unwrap();
        read.resolve_paths(Path::new("/etc"));
        assert!(read.files().eq(["/etc/a", "/etc/a.key", "/etc/b"].map(Path::new)));
        assert!(read.tokens().map(Uri::as_str).eq([uri]));
    }
}
