//! The servers under test, each with resumption off and one suite and key exchange.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use anyhow::Result;

use super::suite::Suite;
use super::{Case, client};
use crate::host::{Command, Host, Process, command};
use crate::message::skip;
use crate::testbed::HostPair;
use crate::tools::interface::Context;
use crate::tools::keys;

/// HAProxy serves a page out of one buffer, and every connection gets a buffer that large.
const LARGEST_HAPROXY_PAGE: u64 = 4 << 20;

pub struct Server {
    pub process: Process,
    pub target: client::Target,
    pub upstream: Option<Rc<Upstream>>,
}

/// The plain web server behind a proxy.
pub struct Upstream {
    pub process: Process,
    pub endpoint: SocketAddr,
}

/// Starts a server and checks it, or finds one that an earlier case has left running.
pub fn start(context: &Context, case: &Case) -> Result<Rc<Server>> {
    let Case { pair, suite, cores, .. } = case;
    let (settings, host) = (&context.settings, &pair.server);
    let (program, direct) = (settings.text("server"), settings.text("topology") == "direct");
    let page = (program == "haproxy" && direct).then(|| settings.number("size"));
    if page.is_some_and(|size| size > LARGEST_HAPROXY_PAGE) {
        return skip("HAProxy serves no page over 4 MiB by itself");
    } else if program == "plait" && direct {
        return skip("plait proxy serves no pages by itself");
    } else if program == "plait" {
        check_plait_offers(suite)?;
    }

    let key = format!("{:?}", (program, direct, page, suite, cores, &context.env, pair.id));
    context.testbed.shared(key, || {
        let upstream = if direct { None } else { Some(upstream(context, pair, cores)?) };
        let endpoint = pair.endpoint(host.free_port()?);
        let certificate = keys::certificate(host, &suite.cert)?;
        let to = upstream.as_ref().map(|upstream| upstream.endpoint);
        let config = Config { host, suite, certificate, endpoint, to, workers: cores.len() };
        let command = match (program, to) {
            ("plait", Some(to)) => config.plait(to),
            ("haproxy", _) => config.haproxy(page)?,
            _ => config.nginx(context)?,
        };
        Server::run(context, case, command, endpoint, upstream)
    })
}

pub fn check_plait_offers(suite: &Suite) -> Result<()> {
    if suite.uses_group() && ["GCM", "CHACHA20"].iter().any(|aead| suite.cipher.contains(aead)) {
        return Ok(());
    }
    skip("plait proxy offers only suites with ECDHE, and GCM or ChaCha20")
}

impl Server {
    /// Runs `command`, which is to listen on `endpoint`, and checks it.
    pub fn run(
        context: &Context,
        case: &Case,
        command: Command,
        endpoint: SocketAddr,
        upstream: Option<Rc<Upstream>>,
    ) -> Result<Self> {
        let Case { pair, suite, cores, .. } = case;
        let process = pair.server.serve(command.env(&context.env).on(cores), endpoint.port())?;
        let target = client::Target { endpoint, configuration: client::configure(pair, suite)? };
        let checked = client::check(pair, &target, suite);
        // If the server has died, its output explains more than the client's.
        process.check_alive().and(checked)?;
        Ok(Self { process, target, upstream })
    }
}

/// It runs without the setup's variables, and on other cores than the proxy's if there are any.
pub fn upstream(context: &Context, pair: &HostPair, taken: &[usize]) -> Result<Rc<Upstream>> {
    let host = &pair.server;
    let cores: Vec<_> = host.facts().cores.iter().copied().filter(|core| !taken.contains(core)).collect();
    context.testbed.shared(format!("upstream {:?}", (&cores, pair.id)), || {
        let endpoint = SocketAddr::from((Ipv4Addr::LOCALHOST, host.free_port()?));
        let http =
            format!("sendfile on; server {{ listen {endpoint} backlog=4096; root {:?}; }}", host.memory_path(""));
        let command = nginx(host, endpoint.port(), cores.len().clamp(1, taken.len()), "", &http)?;
        Ok(Upstream { process: host.serve(command.on(&cores), endpoint.port())?, endpoint })
    })
}

struct Config<'a> {
    host: &'a Host,
    suite: &'a Suite,
    certificate: String,
    endpoint: SocketAddr,
    to: Option<SocketAddr>,
    workers: usize,
}

impl Config<'_> {
    fn plait(&self, to: SocketAddr) -> Command {
        let Self { endpoint, certificate, workers, .. } = self;
        command!["plait", "proxy", "--listen", endpoint, "--to", to, "--cert", certificate, "--key", certificate]
            .args(["--workers", &workers.to_string(), "--no-resumption"])
    }

    fn nginx(&self, context: &Context) -> Result<Command> {
        let Self { host, suite, certificate, endpoint, .. } = self;
        let (upstream, content) = match self.to {
            None => (String::new(), format!("root {:?};", host.memory_path(""))),
            Some(to) => (
                format!("upstream pages {{ server {to}; keepalive 256; keepalive_requests 1000000000; }}"),
                "location / {
                    proxy_pass http://pages; proxy_http_version 1.1; proxy_set_header Connection \"\";
                    proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 8 64k;
                }"
                .to_owned(),
            ),
        };
        let cipher = if suite.is_tls13() { "ssl_conf_command Ciphersuites" } else { "ssl_ciphers" };
        let http = format!(
            "{upstream} server {{
                listen {endpoint} ssl reuseport backlog=4096;
                ssl_certificate {certificate:?}; ssl_certificate_key {certificate:?};
                ssl_protocols {}; {cipher} {}; ssl_ecdh_curve {};
                ssl_session_cache off; ssl_session_tickets off;
                {content}
            }}",
            suite.protocol(),
            suite.cipher,
            suite.group,
        );
        // nginx clears its workers' environment of all but what it is told to keep.
        let keep: String = context.env.keys().map(|name| format!("env {name:?};\n")).collect();
        nginx(host, endpoint.port(), self.workers, &keep, &http)
    }

    fn haproxy(&self, page: Option<u64>) -> Result<Command> {
        let Self { host, suite, certificate, endpoint, workers, .. } = self;
        let (mut buffer, mut content) = (65_536, String::new());
        if let Some(to) = self.to {
            content = format!("mode tcp\nserver pages {to}");
        } else if let Some(page) = page {
            buffer = buffer.max(page + 16_384);
            content += "mode http\n";
            for size in [page, client::CHECK_SIZE] {
                let file = if size > 0 {
                    format!("content-type text/plain file {:?}", host.payload(size)?)
                } else {
                    String::new()
                };
                content += &format!("http-request return status 200 {file} if {{ path /{size} }}\n");
            }
        }
        let (ciphers, protocol) = (if suite.is_tls13() { "ciphersuites" } else { "ciphers" }, suite.protocol());
        let (cipher, group) = (&suite.cipher, &suite.group);
        // Left alone, HAProxy 2.6 picks P-384, which costs several times as much as X25519.
        let text = format!(
            "global
                nbthread {workers}
                tune.bufsize {buffer}
                tune.ssl.cachesize 0
            listen bench
                timeout connect 10s
                timeout client 1m
                timeout server 1m
                bind {endpoint} ssl crt {certificate:?} no-tls-tickets curves {group} {ciphers} {cipher} \
                    ssl-min-ver {protocol} ssl-max-ver {protocol}
                {content}\n"
        );
        Ok(command!["haproxy", "-db", "-f", host.write(&format!("haproxy-{}.cfg", endpoint.port()), text)?])
    }
}

fn nginx(host: &Host, port: u16, workers: usize, top: &str, http: &str) -> Result<Command> {
    let (temporary, pid) = (host.path("nginx"), host.path(&format!("nginx-{port}.pid")));
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let paths = kinds.map(|kind| format!("{kind}_temp_path {temporary:?};\n")).concat();
    // A user namespace has no other user to become.
    let user = if host.facts().confined { "user root;" } else { "" };
    let text = format!(
        "daemon off; {user} pid {pid:?}; error_log stderr; worker_processes {workers}; worker_rlimit_nofile 32768;
        {top}
        events {{ worker_connections 24000; }}
        http {{ access_log off; keepalive_requests 1000000000; {paths} {http} }}\n"
    );
    Ok(command!["nginx", "-e", "stderr", "-c", host.write(&format!("nginx-{port}.conf"), text)?])
}
