//! The proxy against Pebble, in a namespace from which no other CA can be reached.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use plait_lab::{Host, Process, Signal, Site, eventually};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::TLS13;
use serde_json::json;

use crate::web::{TABLE, Web, echo};
use crate::{PLAIT, assert_fails};

const MONTH: u64 = 30 * 86_400;
const FLAGS: &str = "--listen 127.0.0.1:8443 --to 127.0.0.1:8080 --metrics 127.0.0.1:9000 \
    --acme-names a.test --acme-agree --acme-directory https://ca.test:14000/dir";

fn web() -> Result<Web> {
    let web = Web::new()?;
    fs::write(web.path("hosts"), "127.0.0.1 localhost ca.test a.test b.test\n127.0.0.2 elsewhere.test\n")?;
    fs::set_permissions(web.path("hosts"), fs::Permissions::from_mode(0o644))?;
    web.site.host.cover("/etc/hosts", web.path("hosts"))?;
    web.issue("ca", "ca.test", false)?;
    Ok(web)
}

fn acme(names: &[&str], port: u16) -> String {
    let directory = format!("directory = 'https://ca.test:{port}/dir', directory_ca = 'root.pem'");
    format!("acme = {{ names = {names:?}, agree = true, {directory}, contact = 'ops@a.test' }}")
}

struct Pebble(Process);

impl Pebble {
    /// Its certificates live for `seconds`, and clients trust them from now on.
    fn start(web: &mut Web, port: u16, seconds: u64) -> Result<Self> {
        let settings = json!({"pebble": {
            "listenAddress": format!("127.0.0.1:{port}"), "managementListenAddress": format!("127.0.0.1:{}", port + 1),
            "certificate": "ca.pem", "privateKey": "ca.key", "tlsPort": 8443, "certificateValidityPeriod": seconds,
        }});
        fs::write(web.path("pebble.json"), settings.to_string())?;
        let line = "env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 PEBBLE_AUTHZREUSE=0 pebble -config pebble.json";
        let pebble = web.site.host.spawn(web.command(line))?;
        eventually("Pebble listens", || Ok(web.dial(port).is_ok() && web.dial(port + 1).is_ok()))?;
        let (mut management, mut root) = (web.open(web.client(&TLS13)?, "ca.test", port + 1)?, Vec::new());
        management.write_all(b"GET /roots/0 HTTP/1.0\r\n\r\n")?;
        management.read_to_end(&mut root)?;
        web.roots.add(CertificateDer::from_pem_slice(&root)?)?;
        Ok(Self(pebble))
    }

    fn orders(&self) -> usize {
        self.0.stdout().matches("Added order").count()
    }
}

fn await_certificate(web: &Web, proxy: &Process, name: &str) -> Result<CertificateDer<'static>> {
    eventually("it has a certificate", || web.shown(name).map(|_| true))
        .map_err(|error| error.context(proxy.stderr()))?;
    web.shown(name)
}

/// No order is due for a week at least, so none is on its way.
fn assert_settled(web: &Web) -> Result<()> {
    let soon = std::time::UNIX_EPOCH.elapsed()?.as_secs() + 7 * 86_400;
    assert!(web.metric("acme_next_order")? > soon && web.metric("cert_expiry")? > soon && web.is_healthy()?);
    assert_eq!((web.metric("acme_failures")?, web.metric("acme_saved")?), (0, 1));
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and pebble"]
fn a_certificate_is_ordered_once_and_again_only_for_other_names_or_another_ca() -> Result<()> {
    let mut web = web()?;
    let pebble = Pebble::start(&mut web, 14000, MONTH)?;
    web.configure(&acme(&["a.test"], 14000))?;
    let proxy = web.start()?;
    let first = await_certificate(&web, &proxy, "a.test")?;
    let state = fs::metadata(web.path("acme.json"))?;
    assert_eq!((state.uid(), state.mode() & 0o777), (0, 0o600));

    web.configure(&acme(&["A.Test."], 14000))?;
    assert!(web.reload(&proxy)?);
    assert_settled(&web)?;
    proxy.stop(Signal::KILL)?;
    let proxy = web.start()?;
    assert_eq!((web.shown("a.test")?, pebble.orders()), (first.clone(), 1));
    assert_settled(&web)?;

    // The old certificate serves until the new one has come.
    pebble.0.signal(Signal::STOP)?;
    web.configure(&acme(&["a.test", "b.test"], 14000))?;
    assert!(web.reload(&proxy)? && web.shown("a.test")? == first);
    pebble.0.signal(Signal::CONT)?;
    let second = await_certificate(&web, &proxy, "b.test")?;

    let other = Pebble::start(&mut web, 15000, MONTH)?;
    web.configure(&acme(&["a.test", "b.test"], 15000))?;
    assert!(web.reload(&proxy)?);
    eventually("the other CA's is served", || Ok(web.shown("a.test")? != second))?;
    assert_eq!((pebble.orders(), other.orders()), (2, 1));
    assert!(!proxy.stderr().contains("PRIVATE KEY"));
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and pebble"]
fn a_renewal_under_load_loses_no_connection() -> Result<()> {
    let mut web = web()?;
    let _pebble = Pebble::start(&mut web, 14000, 4)?;
    web.configure(&acme(&["a.test"], 14000))?;
    let proxy = web.start()?;
    await_certificate(&web, &proxy, "a.test")?;
    // Those before the first certificate.
    let failed = || web.metric(r#"failures_total{listen="127.0.0.1:8443",reason="handshake"}"#);
    let failed_before = failed()?;
    let (mut open, mut seen, is_done) = (web.connect("a.test")?, HashSet::new(), AtomicBool::new(false));
    thread::scope(|scope| {
        let load = || {
            while !is_done.load(Relaxed) {
                web.connect("a.test").unwrap();
                thread::sleep(Duration::from_millis(2));
            }
        };
        (0..3).for_each(|_| drop(scope.spawn(load)));
        let renewed = eventually("it has renewed twice", || {
            seen.insert(web.shown("a.test")?);
            Ok(seen.len() >= 3)
        });
        is_done.store(true, Relaxed);
        renewed
    })?;
    echo(&mut open)?;
    assert_eq!(failed()?, failed_before);
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and pebble"]
fn a_ca_that_is_down_is_reported_and_waited_for() -> Result<()> {
    let mut web = web()?;
    web.configure(&acme(&["a.test"], 14000))?;
    let proxy = web.start()?;
    eventually("it says why", || Ok(web.get("/healthz")?.contains("no certificate for a.test yet: ca.test:14000")))?;
    eventually("it logs it", || Ok(proxy.stderr().contains("cannot get a certificate for a.test")))?;
    assert!(!web.is_healthy()? && web.connect("a.test").is_err());

    let pebble = Pebble::start(&mut web, 14000, 4)?;
    await_certificate(&web, &proxy, "a.test")?;
    pebble.0.stop(Signal::KILL)?;
    eventually("the renewal fails", || Ok(web.metric(r#"acme_failures{cert="acme:a.test"}"#)? > 0))?;
    let old = web.shown("a.test")?;
    eventually("it expires", || Ok(web.get("/healthz")?.contains("the certificate for a.test expired")))?;

    // This one knows nothing of the account.
    let _pebble = Pebble::start(&mut web, 14000, MONTH)?;
    eventually("it renews", || Ok(web.shown("a.test")? != old && web.metric("acme_failures")? == 0))?;
    assert_settled(&web)
}

#[test]
#[ignore = "needs root, openssl and pebble"]
fn any_listener_answers_a_pending_challenge_and_the_back_end_hears_nothing() -> Result<()> {
    let mut web = web()?;
    let pebble = Pebble::start(&mut web, 14000, MONTH)?;
    let strict = "certs = [{ cert = 'ca.pem', key = 'ca.key' }]\nalpn = ['h2']\nclient_ca = 'root.pem'\n";
    web.configure(&format!("{strict}{}{}", TABLE.replace("8443", "8444"), acme(&["a.test"], 14000)))?;
    let _proxy = web.start()?;
    eventually("it has its certificate", || web.is_healthy())?;
    assert!(pebble.0.stdout().contains("set VALID by completed challenge"));

    let mut validator = web.client(&TLS13)?;
    validator.alpn_protocols = vec![b"http/1.1".into(), b"acme-tls/1".into()];
    for port in [8443, 8444] {
        let error = echo(&mut web.open(validator.clone(), "a.test", port)?).unwrap_err();
        assert!(!error.to_string().contains("certificate"), "{error}");
    }
    echo(&mut web.open(web.client(&TLS13)?, "a.test", 8444)?)?;
    assert_eq!(web.reached(), 1);
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and pebble"]
fn a_name_that_leads_elsewhere_is_named_with_the_cas_reason() -> Result<()> {
    let mut web = web()?;
    let _pebble = Pebble::start(&mut web, 14000, MONTH)?;
    web.configure(&acme(&["a.test", "elsewhere.test"], 14000))?;
    let proxy = web.start()?;
    eventually("it says why", || Ok(proxy.stderr().contains("the CA could not validate elsewhere.test")))?;
    assert!(proxy.stderr().contains("127.0.0.2:8443") && !web.is_healthy()?, "{}", proxy.stderr());
    Ok(())
}

#[test]
#[ignore = "needs root, openssl, pebble and setpriv"]
fn the_state_is_kept_as_packaged_and_by_an_ordinary_user() -> Result<()> {
    let mut web = web()?;
    let pebble = Pebble::start(&mut web, 14000, MONTH)?;
    let state = tempfile::tempdir()?;
    web.configure(&acme(&["a.test"], 14000))?;
    let start = || {
        let mut command = web.as_packaged("--dir . proxy");
        command.env("STATE_DIRECTORY", state.path());
        web.start_as(command)
    };
    // While the folder is root's, nothing is ordered.
    let proxy = start()?;
    eventually("it says why", || Ok(web.get("/healthz")?.contains("acme.json: Permission denied")))?;
    assert_eq!((web.metric("acme_saved")?, pebble.orders()), (0, 0));
    chown(state.path(), Some(65534), Some(65534))?;
    let first = await_certificate(&web, &proxy, "a.test")?;
    proxy.stop(Signal::TERM)?;
    let proxy = start()?;
    assert_eq!((web.shown("a.test")?, pebble.orders()), (first, 1));
    proxy.stop(Signal::TERM)?;

    // With flags, no broker, and the system's roots.
    for (from, to) in [(PLAIT.into(), "program"), (web.path("root.pem"), "roots.pem")] {
        let to = state.path().join(to);
        fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop))?;
        fs::set_permissions(to, fs::Permissions::from_mode(0o755))?;
    }
    for _ in 0..2 {
        let mut command =
            web.command(&format!("setpriv --reuid=65534 --regid=65534 --clear-groups ./program proxy {FLAGS}"));
        command.current_dir(state.path()).env("HOME", state.path()).env_remove("XDG_STATE_HOME");
        command.env("SSL_CERT_FILE", "roots.pem");
        let proxy = web.start_as(command)?;
        await_certificate(&web, &proxy, "a.test")?;
        proxy.stop(Signal::TERM)?;
    }
    assert!(pebble.orders() == 2 && state.path().join(".local/state/plait/acme.json").exists());
    Ok(())
}

#[test]
fn check_contacts_no_ca_and_says_what_is_wrong() -> Result<()> {
    let (site, ca) = (Site::new(PLAIT, &Host::local("web")?)?, TcpListener::bind("127.0.0.1:0")?);
    let directory = format!("directory = 'https://{}/dir'", ca.local_addr()?);
    let check = |keys: &str| {
        fs::write(site.file(), format!("{TABLE}{}", keys.replace("CA", &directory)))?;
        site.attempt("check")
    };
    assert!(check("acme = { names = ['a.test'], agree = true, CA }")?.status.success());
    for (keys, message) in [
        ("", "needs `certs` or `acme`"),
        ("acme = { names = ['a.test'], CA }", "`agree = true` is needed"),
        ("acme = { names = ['*.a.test'], agree = true, CA }", "plait.toml:5:19: no certificate can be ordered"),
        ("acme = { names = ['a.test'], agree = true, CA, directory_ca = 'lost.pem' }", "lost.pem: No such file"),
        ("acme = { names = ['a.test'], agree = true, CA }\ncerts = [{ cert = 'a' }]", "only one of them"),
    ] {
        assert_fails(check(keys)?, 2, message);
    }
    let flags = format!("proxy --listen 127.0.0.1:0 --to web:80 --acme-directory https://{}/dir", ca.local_addr()?);
    for (more, message) in [
        ("--acme-names a.test", "--acme-agree"),
        ("--acme-names a.test,*.a.test --acme-agree", "wildcard"),
        ("--acme-names a.test --acme-agree --cert a", "cannot be used with"),
    ] {
        assert_fails(site.attempt(&format!("{flags} {more}"))?, 2, message);
    }
    ca.set_nonblocking(true)?;
    assert!(ca.accept().is_err() && !site.folder().join("acme.json").exists());
    Ok(())
}
