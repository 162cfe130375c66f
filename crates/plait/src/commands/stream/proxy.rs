//! `plait proxy`: its flags, its privileges, its signals, and what it tells systemd.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, io};

use anyhow::Context;
use plait_core::units::Span;
use plait_crypto::Engine;
use plait_stream::proxy::{
    self, Access, Backend, CertificateFiles, KeySource, Proxy, ProxyProtocol, Settings, TlsVersion, acme, broker,
};
use plait_sys::privileges;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{Contents, Source};
use crate::failure::usage;
use crate::folder::Folder;
use crate::{Global, systemd};

/// Whom root becomes, if the package has made this user.
const USER: &CStr = c"plait-proxy";

/// Apart from a site's state, whose folder belongs to another user.
const SYSTEM_STATE: &str = "/var/lib/plait-proxy";

/// Set for the copy of the command that serves as its broker.
const BROKER_VARIABLE: &str = "PLAIT_PROXY_BROKER";

#[derive(clap::Args)]
#[command(after_help = "With no --listen, the proxy serves the [[proxy]] tables of plait.toml.\n\
    SIGHUP takes up new certificates and settings; SIGTERM lets open connections finish.")]
pub struct Args {
    /// Accept TLS here
    #[arg(long, value_name = "ADDR", requires_all = ["to", "certificates"])]
    listen: Option<SocketAddr>,
    /// Send the plain text to this HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR", requires = "listen")]
    to: Option<Backend>,
    /// A certificate chain in PEM; repeat it for more names. The first is the default
    #[arg(long, value_name = "FILE", requires = "listen", group = "certificates")]
    cert: Vec<PathBuf>,
    /// The key of each --cert, as a file or a pkcs11: URI, unless those files hold their keys
    #[arg(long, value_name = "KEY", requires = "listen", conflicts_with = "acme_names")]
    key: Vec<PathBuf>,
    /// In place of --cert: order a certificate for these names by ACME, and keep it fresh
    #[arg(long, value_name = "NAMES", requires_all = ["listen", "acme_agree"], group = "certificates", value_delimiter = ',')]
    acme_names: Vec<acme::Name>,
    /// Accept the terms of service of the ACME CA
    #[arg(long, requires = "acme_names", conflicts_with = "cert")]
    acme_agree: bool,
    /// The ACME CA's directory [default: Let's Encrypt's]
    #[arg(long, value_name = "URL", requires = "acme_names", conflicts_with = "cert")]
    acme_directory: Option<acme::Directory>,
    /// Trust these roots for the directory, in place of the system's
    #[arg(long, value_name = "FILE", requires = "acme_names", conflicts_with = "cert")]
    acme_directory_ca: Option<PathBuf>,
    /// An email address at which the ACME CA may reach you
    #[arg(long, value_name = "EMAIL", requires = "acme_names", conflicts_with = "cert", value_delimiter = ',')]
    acme_contact: Vec<acme::Contact>,
    /// Keep ACME's keys and certificates here [default: $STATE_DIRECTORY, --dir, or for root /var/lib/plait-proxy]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Protocols to offer, best first, such as h2,http/1.1
    #[arg(long, value_name = "NAMES", requires = "listen", value_delimiter = ',', value_parser = Settings::parse_protocol)]
    alpn: Vec<String>,
    /// The oldest TLS to accept: 1.2 (the default) or 1.3
    #[arg(long, value_name = "VERSION", requires = "listen")]
    min_tls: Option<TlsVersion>,
    /// The cipher suites to accept, best first, by their IANA names
    #[arg(long, value_name = "NAMES", requires = "listen", value_delimiter = ',')]
    ciphers: Vec<String>,
    /// Require a client certificate from one of these authorities
    #[arg(long, value_name = "FILE", requires = "listen")]
    client_ca: Option<PathBuf>,
    /// Refuse the client certificates that these revocation lists name
    #[arg(long, value_name = "FILE", requires = "client_ca")]
    client_crl: Option<PathBuf>,
    /// Tell the back end who the client is: v1, v2 or v2-tls
    #[arg(long, value_name = "VERSION", requires = "listen")]
    proxy_protocol: Option<ProxyProtocol>,
    /// Make every client do a full handshake
    #[arg(long, requires = "listen")]
    no_resumption: bool,
    /// Refuse clients past this many [default: 20000]
    #[arg(long, value_name = "N", requires = "listen")]
    max_connections: Option<NonZeroUsize>,
    /// Time for a client's handshake [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "listen")]
    handshake_timeout: Option<Span>,
    /// Time for reaching the back end [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "listen")]
    connect_timeout: Option<Span>,
    /// Close a connection that is silent for this long [default: 1h]
    #[arg(long, value_name = "DURATION", requires = "listen")]
    idle_timeout: Option<Span>,
    /// Time for open connections after SIGTERM [default: 30s]
    #[arg(long, value_name = "DURATION", requires = "listen")]
    drain_timeout: Option<Span>,
    /// Serve /metrics and /healthz here
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
    /// The number of threads [default: one for each core]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroU16>,
}

pub fn run(args: &Args, global: &Global) -> anyhow::Result<()> {
    // The folder depends on the user, who is about to change.
    let file = args.listen.is_none().then(|| global.folder()).transpose()?.map(|folder| folder.file());
    let file = file.as_deref();
    let own = Access::direct(args.state_folder(global));
    if env::var_os(BROKER_VARIABLE).is_some() {
        return run_broker(args, file, &own);
    }
    let started = Arc::new(args.settings(file, &own)?);
    let access = drop_privileges(own).context("cannot drop privileges")?;
    crate::log::detach()?;
    let engine = engine(&started)?;
    let workers = workers(&started).map_or(engine.workers(), |named| named.get().into());
    super::runtime::block_on(workers, async {
        // Until these exist, a signal would kill the process.
        let [hangup, terminate, interrupt] =
            [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let (mut hangup, mut terminate, mut interrupt) = (hangup?, terminate?, interrupt?);
        let mut stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };

        let mut proxy = Proxy::start(&started.proxies, access.clone(), engine).map_err(classify)?;
        // It runs among the connections, so it stops if their threads do.
        tokio::spawn(systemd::watchdog(|| async {}));
        systemd::ready();
        loop {
            tokio::select! {
                _ = hangup.recv() => {
                    systemd::reloading();
                    let (settings, started) = (args.settings(file, &access), started.clone());
                    // A new token may take seconds to answer, and this thread may be the one that serves connections.
                    proxy = tokio::task::spawn_blocking(move || {
                        reload(&mut proxy, settings, &started);
                        proxy
                    })
                    .await?;
                }
                () = stop() => break,
            }
        }
        systemd::stopping();
        tokio::select! {
            left = proxy.drain() => if left > 0 {
                tracing::warn!("closing {left} connections that outlasted drain_timeout");
            },
            () = stop() => tracing::warn!("stopping at once, on a second signal"),
        }
        Ok(())
    })
}

/// Leaves any right beyond listening with a broker.
fn drop_privileges(mut access: Access) -> io::Result<Access> {
    if privileges::exceeds_listening()? {
        let mut broker = Command::new(env::current_exe()?);
        broker.args(env::args_os().skip(1)).env(BROKER_VARIABLE, "1");
        access = Access::through(broker)?;
    }
    privileges::confine_to_listening(USER)?;
    Ok(access)
}

fn run_broker(args: &Args, file: Option<&Path>, own: &Access) -> anyhow::Result<()> {
    privileges::confine_to_file_access().context("cannot drop privileges")?;
    // A terminal or a service manager signals both processes, and this one must last while the other drains.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let tables = || args.settings(file, own).map(|read| read.proxies).map_err(io::Error::other);
    Ok(broker::serve(io::stdout().as_fd(), file, own, tables)?)
}

/// A site's provider need not be within the reach of the proxy's user, so beside a `[site]` the proxy does without it.
fn engine(settings: &Contents) -> anyhow::Result<Engine> {
    match Engine::new(&settings.engine) {
        Err(error) if settings.config.is_some() => {
            tracing::error!("{error}; the proxy does without it");
            let reserve_cores = settings.engine.reserve_cores;
            Ok(Engine::new(&plait_crypto::Settings { reserve_cores, ..Default::default() })?)
        }
        engine => engine.map_err(usage),
    }
}

fn read_settings(access: &Access, file: &Path) -> anyhow::Result<Contents> {
    let source = match access.is_brokered() {
        // The broker has read the file too, and refuses one that is too large or not valid.
        true => Source::new(file, io::read_to_string(access.open(file)?)?),
        false => Source::read(file)?,
    };
    Ok(source.contents()?)
}

fn reload(proxy: &mut Proxy, settings: anyhow::Result<Contents>, started: &Contents) {
    let settings = settings.inspect_err(|_| proxy.reload_failed());
    let outcome = settings.and_then(|settings| Ok(proxy.reload(&settings.proxies).map(|()| settings)?));
    match &outcome {
        Ok(new) if workers(new) != workers(started) => {
            tracing::warn!("reloaded, but a change to `workers` needs a restart")
        }
        Ok(new) if new.engine != started.engine => tracing::warn!("reloaded, but a change to [engine] needs a restart"),
        Ok(_) => tracing::info!("reloaded"),
        Err(error) => tracing::error!("the reload was refused, and the old settings keep serving: {error:#}"),
    }
    systemd::reloaded(outcome.is_ok());
}

fn workers(settings: &Contents) -> Option<NonZeroU16> {
    settings.proxies.iter().filter_map(|table| table.workers).max()
}

fn classify(error: proxy::Error) -> anyhow::Error {
    if error.is_configuration() { usage(error) } else { error.into() }
}

impl Args {
    /// From `file`, or if there is none, from the flags.
    fn settings(&self, file: Option<&Path>, access: &Access) -> anyhow::Result<Contents> {
        let mut settings = file.map(|file| read_settings(access, file)).transpose()?.unwrap_or_default();
        settings
            .proxies
            .extend(self.listen.zip(self.to.clone()).map(|(listen, to)| self.table(listen, to)).transpose()?);
        if let Some(file) = file.filter(|_| settings.proxies.is_empty()) {
            return Err(usage(format_args!("{} has no [[proxy]] table; add one, or give --listen", file.display())));
        }
        for table in &mut settings.proxies {
            (table.workers, table.metrics) = (self.workers.or(table.workers), self.metrics.or(table.metrics));
        }
        Ok(settings)
    }

    /// `None` for a user with no home, who may have no use for it.
    fn state_folder(&self, global: &Global) -> Option<PathBuf> {
        let of_service = || env::split_paths(&env::var_os("STATE_DIRECTORY")?).next().filter(|path| path.is_absolute());
        let usual =
            |folder: Folder| if folder == Folder::system() { SYSTEM_STATE.into() } else { folder.state().into() };
        self.state_dir.clone().or_else(of_service).or_else(|| global.folder().ok().map(usual))
    }

    fn acme(&self) -> anyhow::Result<Option<acme::Settings>> {
        if self.acme_names.is_empty() {
            return Ok(None);
        }
        Ok(Some(acme::Settings {
            names: acme::Names::try_from(self.acme_names.clone()).map_err(usage)?,
            directory: self.acme_directory.clone().unwrap_or_default(),
            directory_ca: self.acme_directory_ca.clone(),
            contact: self.acme_contact.clone(),
        }))
    }

    fn table(&self, listen: SocketAddr, to: Backend) -> anyhow::Result<Settings> {
        if !self.key.is_empty() && self.key.len() != self.cert.len() {
            return Err(usage("give one --key for each --cert, or none"));
        }
        // Not left to clap, whose error would quote a URI that has a PIN in it.
        let keys = self.key.iter().cloned().map(KeySource::try_from).collect::<Result<Vec<_>, _>>().map_err(usage)?;
        let pair =
            |(index, cert): (usize, &PathBuf)| CertificateFiles { cert: cert.clone(), key: keys.get(index).cloned() };
        let defaults = Settings::new(listen, to, self.cert.iter().enumerate().map(pair).collect());
        Ok(Settings {
            acme: self.acme()?,
            alpn: self.alpn.clone(),
            min_tls: self.min_tls.unwrap_or(defaults.min_tls),
            ciphers: self.ciphers.clone(),
            client_ca: self.client_ca.clone(),
            client_crl: self.client_crl.clone(),
            proxy_protocol: self.proxy_protocol,
            resumption: !self.no_resumption,
            max_connections: self.max_connections.unwrap_or(defaults.max_connections),
            handshake_timeout: self.handshake_timeout.map_or(defaults.handshake_timeout, |span| span.0),
            connect_timeout: self.connect_timeout.map_or(defaults.connect_timeout, |span| span.0),
            idle_timeout: self.idle_timeout.map_or(defaults.idle_timeout, |span| span.0),
            drain_timeout: self.drain_timeout.map_or(defaults.drain_timeout, |span| span.0),
            ..defaults
        })
    }
}
