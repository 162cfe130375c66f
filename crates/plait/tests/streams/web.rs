//! A host with an echo server behind `plait proxy`, and a TLS client for it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use plait_lab::{Host, Process, Signal, Site, WAIT_TIMEOUT, eventually};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
    StreamOwned, SupportedProtocolVersion,
};

use crate::PLAIT;

/// A `[[proxy]]` table without its certificates.
pub const TABLE: &str = "[[proxy]]\nlisten = '127.0.0.1:8443'\nto = '127.0.0.1:8080'\nmetrics = '127.0.0.1:9000'\n";

pub type Stream = StreamOwned<ClientConnection, TcpStream>;

pub struct Web {
    pub site: Site,
    pub roots: RootCertStore,
    reached: Arc<AtomicUsize>,
}

impl Web {
    /// Its folder is root's alone, and has the authority `root.pem`.
    pub fn new() -> Result<Self> {
        let site = Site::new(PLAIT, &Host::new("web")?)?;
        fs::set_permissions(site.folder(), fs::Permissions::from_mode(0o700))?;
        let (echo, reached) = (site.host.enter(|| Ok(TcpListener::bind("127.0.0.1:8080")?))?, Arc::default());
        let mut web = Self { site, roots: RootCertStore::empty(), reached: Arc::clone(&reached) };
        thread::spawn(move || {
            for client in echo.incoming().map_while(Result::ok) {
                reached.fetch_add(1, Relaxed);
                thread::spawn(move || io::copy(&mut &client, &mut &client));
            }
        });
        web.run("openssl req -x509 -nodes -newkey ed25519 -subj /CN=root -keyout root.key -out root.pem")?;
        web.roots.add(CertificateDer::from_pem_file(web.path("root.pem"))?)?;
        Ok(web)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.site.folder().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace().map(|word| if word == "plait" { PLAIT } else { word });
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(self.site.folder()).env_remove("STATE_DIRECTORY");
        command.env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        command
    }

    pub fn run(&self, line: &str) -> Result<String> {
        self.site.host.run(self.command(line))
    }

    /// Writes `FILE.pem` and `FILE.key`.
    pub fn issue(&self, file: &str, name: &str, is_rsa: bool) -> Result<()> {
        let kind = if is_rsa { "rsa:2048" } else { "ec -pkeyopt ec_paramgen_curve:P-256" };
        let leaf = format!("-subj /CN={name} -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE");
        let files = format!("-CA root.pem -CAkey root.key -keyout {file}.key -out {file}.pem");
        self.run(&format!("openssl req -x509 -nodes -newkey {kind} {leaf} {files}")).map(drop)
    }

    pub fn configure(&self, keys: &str) -> Result<()> {
        Ok(fs::write(self.site.file(), format!("{TABLE}{keys}\n"))?)
    }

    pub fn start(&self) -> Result<Process> {
        self.start_as(self.command("plait --dir . proxy"))
    }

    pub fn start_as(&self, command: Command) -> Result<Process> {
        let proxy = self.site.host.spawn(command)?;
        eventually("it listens", || Ok(!proxy.is_running() || self.get("/healthz").is_ok()))?;
        ensure!(proxy.is_running(), "{}", proxy.stderr());
        Ok(proxy)
    }

    /// With the user and the capabilities that the packaged unit gives.
    pub fn as_packaged(&self, arguments: &str) -> Command {
        let unit = include_str!("../../../../packaging/systemd/plait-proxy.service");
        let granted = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
        let granted = granted.to_lowercase().replace("cap_", "+").replace(' ', ",");
        let rights =
            format!("--reuid=65534 --regid=65534 --clear-groups --inh-caps {granted} --ambient-caps {granted}");
        self.command(&format!("setpriv {rights} plait {arguments}"))
    }

    /// Says whether the reload was accepted.
    pub fn reload(&self, proxy: &Process) -> Result<bool> {
        let counts = || ["reloaded", "reload was refused"].map(|outcome| proxy.stderr().matches(outcome).count());
        let before = counts();
        proxy.signal(Signal::HUP)?;
        eventually("it reloads", || Ok(counts() != before))?;
        Ok(counts()[0] > before[0])
    }

    pub fn dial(&self, port: u16) -> Result<TcpStream> {
        let socket = self.site.host.enter(|| Ok(TcpStream::connect(("127.0.0.1", port))?))?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(socket)
    }

    pub fn get(&self, page: &str) -> Result<String> {
        let (mut socket, mut response) = (self.dial(9000)?, String::new());
        write!(socket, "GET {page} HTTP/1.1\r\n\r\n")?;
        socket.read_to_string(&mut response)?;
        Ok(response)
    }

    pub fn is_healthy(&self) -> Result<bool> {
        Ok(self.get("/healthz")?.starts_with("HTTP/1.1 200"))
    }

    /// The value on the first line that starts so, after `plait_proxy_`.
    pub fn metric(&self, start: &str) -> Result<u64> {
        let all = self.get("/metrics")?;
        let line = all.lines().find(|line| line.starts_with(&format!("plait_proxy_{start}")));
        Ok(line.and_then(|line| line.rsplit(' ').next()).with_context(|| format!("no {start} in {all}"))?.parse()?)
    }

    /// How many connections the back end has had.
    pub fn reached(&self) -> usize {
        self.reached.load(Relaxed)
    }

    pub fn client(&self, version: &'static SupportedProtocolVersion) -> Result<ClientConfig> {
        let provider = Arc::new(default_provider());
        let verifier =
            WebPkiServerVerifier::builder_with_provider(self.roots.clone().into(), provider.clone()).build()?;
        let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[version])?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(Patient(verifier))).with_no_client_auth())
    }

    pub fn open(&self, config: ClientConfig, name: &str, port: u16) -> Result<Stream> {
        Ok(StreamOwned::new(ClientConnection::new(config.into(), name.to_owned().try_into()?)?, self.dial(port)?))
    }

    /// A connection that has been to the back end and back.
    pub fn connect(&self, name: &str) -> Result<Stream> {
        let mut stream = self.open(self.client(&rustls::version::TLS13)?, name, 8443)?;
        echo(&mut stream).map(|()| stream)
    }

    /// The certificate that a client gets for `name`, and accepts.
    pub fn shown(&self, name: &str) -> Result<CertificateDer<'static>> {
        Ok(self.connect(name)?.conn.peer_certificates().context("no certificate")?[0].clone())
    }
}

pub fn echo(stream: &mut Stream) -> Result<()> {
    let mut answer = [0; 5];
    stream.write_all(b"hello")?;
    stream.read_exact(&mut answer)?;
    ensure!(&answer == b"hello", "the echo is garbled");
    Ok(())
}

/// Overlooks expiry, since a loaded machine may outlast a certificate that lives for seconds.
#[derive(Debug)]
struct Patient(Arc<WebPkiServerVerifier>);

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Patient {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        match self.0.verify_server_cert(leaf, chain, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
                self.0.verify_server_cert(leaf, chain, name, ocsp, not_after)
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.0.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        self.0.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
