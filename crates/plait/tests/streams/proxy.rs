use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Host, Signal, Site, eventually};

use crate::{PLAIT, assert_fails};

const TIMEOUT: Duration = Duration::from_secs(60);

fn openssl(site: &Site, line: &str) -> Command {
    let mut command = Command::new("openssl");
    command.args(line.split(' ')).current_dir(site.folder());
    command
}

fn certificate(site: &Site, name: &str, make_key: &str) -> Result<()> {
    site.host.run(openssl(site, make_key))?;
    site.host.run(openssl(site, &format!("req -x509 -key key.pem -subj /CN={name} -out cert.pem"))).map(drop)
}

fn get(site: &Site, page: &str) -> Result<String> {
    let (mut socket, mut response) = (site.host.enter(|| Ok(TcpStream::connect("127.0.0.1:9000")?))?, String::new());
    write!(socket, "GET {page} HTTP/1.1\r\n\r\n")?;
    socket.read_to_string(&mut response)?;
    Ok(response)
}

/// No thread is root's, or has any capability but `CAP_NET_BIND_SERVICE`.
fn assert_unprivileged(process: u32) -> Result<()> {
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let status = fs::read_to_string(thread?.path().join("status"))?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace();
        assert!(["Uid:", "Gid:", "Groups:"].into_iter().flat_map(field).all(|id| id != "0"), "{status}");
        assert_eq!(u64::from_str_radix(field("CapPrm:").next().unwrap(), 16)? & !(1 << 10), 0, "{status}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root and openssl"]
fn the_proxy_serves_openssl_reloads_drains_and_tells_systemd() -> Result<()> {
    let site = Site::new(PLAIT, &Host::new("web")?)?;
    certificate(&site, "sec1", "ecparam -name prime256v1 -genkey -out key.pem")?;
    let table = "[[proxy]]\nlisten = '127.0.0.1:443'\nto = 'unix:web'\nmetrics = '127.0.0.1:9000'\n\
        proxy_protocol = 'v1'\ncerts = [{ cert = 'cert.pem', key = 'key.pem' }]\n";
    fs::write(site.file(), table)?;
    // Only root can reach the keys and the server.
    fs::set_permissions(site.folder(), fs::Permissions::from_mode(0o700))?;
    let web = UnixListener::bind(site.folder().join("web"))?;
    // As systemd's is, it is open to every user.
    let notify = tempfile::Builder::new().make(|path| UnixDatagram::bind(path))?;
    fs::set_permissions(notify.path(), fs::Permissions::from_mode(0o777))?;
    let systemd = notify.as_file();
    systemd.set_read_timeout(Some(TIMEOUT))?;
    let hear = |state: &str| loop {
        let mut message = [0; 256];
        systemd.recv(&mut message)?;
        if String::from_utf8_lossy(&message).contains(state) {
            return anyhow::Ok(());
        }
    };
    let mut command = Command::new("sh");
    command.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" --dir "$1" proxy"#, PLAIT]).arg(site.folder());
    command.env("NOTIFY_SOCKET", notify.path()).env("WATCHDOG_USEC", "3000000");
    let proxy = site.host.spawn(command)?;
    hear("READY=1")?;
    hear("WATCHDOG=1")?;
    assert_unprivileged(proxy.id())?;
    let connect = || {
        let client = site.host.spawn(openssl(&site, "s_client -ign_eof -connect 127.0.0.1:443"))?;
        let (mut server, mut header) = (web.accept()?.0, [0; 20]);
        server.read_exact(&mut header)?;
        assert_eq!(&header, b"PROXY TCP4 127.0.0.1");
        anyhow::Ok((client, server))
    };
    let old = connect()?;

    certificate(&site, "pkcs1", "genrsa -traditional -out key.pem 2048")?;
    proxy.signal_group(Signal::HUP)?;
    hear("RELOADING=1")?;
    hear("READY=1")?;
    let new = connect()?;
    assert!(get(&site, "/metrics")?.contains("plait_proxy_open_connections{listen=\"127.0.0.1:443\"} 2\n"));
    assert!(get(&site, "/healthz")?.starts_with("HTTP/1.1 200"));

    proxy.signal(Signal::TERM)?;
    hear("STOPPING=1")?;
    assert!(get(&site, "/healthz")?.starts_with("HTTP/1.1 503"));
    for ((client, mut server), name) in [(old, "sec1"), (new, "pkcs1")] {
        server.write_all(b"the last words")?;
        server.shutdown(std::net::Shutdown::Write)?;
        let shown = String::from_utf8(client.finish(TIMEOUT)?.stdout)?;
        assert!(shown.contains("the last words") && shown.contains(name), "{shown}");
    }
    assert!(proxy.wait(TIMEOUT)?.success());
    Ok(())
}

#[test]
#[ignore = "needs root, openssl, setpriv and iproute2"]
fn as_packaged_it_reads_roots_keys_and_listens_on_an_address_that_comes_later() -> Result<()> {
    let site = Site::new(PLAIT, &Host::new("web")?)?;
    certificate(&site, "web", "ecparam -name prime256v1 -genkey -out key.pem")?;
    fs::set_permissions(site.folder(), fs::Permissions::from_mode(0o700))?;
    let web = site.host.enter(|| Ok(TcpListener::bind("127.0.0.1:8080")?))?;
    let unit = include_str!("../../../../packaging/systemd/plait-proxy.service");
    let granted = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
    let granted = granted.to_lowercase().replace("cap_", "+").replace(' ', ",");
    let mut command = Command::new("setpriv");
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps",
        &granted,
        "--ambient-caps",
        &granted,
    ]);
    command
        .arg(PLAIT)
        .args("proxy --listen 100.64.0.1:443 --to 127.0.0.1:8080 --cert cert.pem --key key.pem".split(' '));
    command.current_dir(site.folder());
    let proxy = site.host.spawn(command)?;
    eventually("it listens", || Ok(proxy.stderr().contains("the proxy is listening") || !proxy.is_running()))?;
    assert!(proxy.stderr().contains("does not have 100.64.0.1 yet"), "{}", proxy.stderr());
    assert_unprivileged(proxy.id())?;

    let mut ip = Command::new("ip");
    ip.args(["address", "add", "100.64.0.1/32", "dev", "lo"]);
    site.host.run(ip)?;
    let client = openssl(&site, "s_client -ign_eof -connect 100.64.0.1:443");
    let _client = plait_lab::Process::start(&site.host, client, "half an upload", true)?;
    let mut server = web.accept()?.0;
    server.read_exact(&mut [0; 14])?;
    // The server must not take what it has for the whole.
    proxy.stop(Signal::KILL)?;
    assert_eq!(server.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    Ok(())
}

#[test]
fn a_proxy_that_cannot_serve_says_why() -> Result<()> {
    let site = Site::new(PLAIT, &Host::local("web")?)?;
    fs::write(site.file(), "")?;
    for (flags, message) in [
        ("", "[[proxy]]"),
        ("--listen 127.0.0.1:0", "--cert"),
        ("--listen 127.0.0.1:0 --to web --cert a", "HOST:PORT"),
        ("--listen 127.0.0.1:0 --to web:80 --cert missing.pem", "missing.pem: No such file"),
        ("--listen 127.0.0.1:0 --to web:80 --cert a --cert b --key a", "one --key for each"),
    ] {
        assert_fails(site.attempt(format!("proxy {flags}").trim())?, 2, message);
    }
    Ok(())
}
