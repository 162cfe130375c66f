//! The proxy with keys in a SoftHSM token, whose files and PIN are root's.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use plait_lab::{Host, Process, Signal, Site, eventually};
use rustix::process::{Pid, kill_process};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};

use crate::web::{TABLE, Web, echo};
use crate::{PLAIT, assert_fails};

const PIN: &str = "hunter2hunter2";
const SIGNATURES: &str = r#"signatures_total{backend="pkcs11"}"#;

/// The token has the keys of `ec.pem` for a.test and `rsa.pem` for b.test. The key of `file.pem`, for c.test, is a file.
fn web() -> Result<Web> {
    let web = Web::new()?;
    fs::create_dir(web.path("tokens"))?;
    fs::write(web.path("softhsm2.conf"), format!("directories.tokendir = {}\n", web.path("tokens").display()))?;
    fs::write(web.path("pin"), format!("{PIN}\n"))?;
    web.run(&format!("softhsm2-util --init-token --free --label lab --pin {PIN} --so-pin 5678"))?;
    for (file, name, id) in [("ec", "a.test", "01"), ("rsa", "b.test", "02")] {
        web.issue(file, name, file == "rsa")?;
        web.run(&format!("softhsm2-util --import {file}.key --token lab --label {file} --id {id} --pin {PIN}"))?;
        fs::remove_file(web.path(&format!("{file}.key")))?;
    }
    web.issue("file", "c.test", false)?;
    Ok(web)
}

fn uri(web: &Web, object: &str) -> String {
    let query = format!("module-path=/usr/lib/softhsm/libsofthsm2.so&pin-source=file:{}", web.path("pin").display());
    format!("pkcs11:token=lab;object={object}?{query}")
}

fn configure(web: &Web, in_token: &[&str], in_files: &[&str]) -> Result<()> {
    let tokens = in_token.iter().map(|file| format!("{{ cert = '{file}.pem', key = '{}' }}", uri(web, file)));
    let files = in_files.iter().map(|file| format!("{{ cert = '{file}.pem', key = '{file}.key' }}"));
    web.configure(&format!("workers = 1\ncerts = [{}]", tokens.chain(files).collect::<Vec<_>>().join(", ")))
}

fn children(parent: u32) -> Result<Vec<u32>> {
    let is_child = |process: &u32| {
        fs::read_to_string(format!("/proc/{process}/status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{parent}\n")))
    };
    Ok(fs::read_dir("/proc")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(is_child)
        .collect())
}

/// They are the children of the broker.
fn helpers(proxy: &Process) -> Result<Vec<u32>> {
    children(*children(proxy.id())?.first().context("there is no broker")?)
}

fn signal_helpers(proxy: &Process, signal: Signal) -> Result<()> {
    helpers(proxy)?
        .into_iter()
        .filter_map(|helper| Pid::from_raw(helper as i32))
        .for_each(|helper| _ = kill_process(helper, signal));
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and softhsm2"]
fn both_kinds_of_key_sign_for_both_versions_and_the_pin_stays_with_the_helpers() -> Result<()> {
    let web = web()?;
    // The server's own certificate need not come first.
    fs::write(web.path("ec.pem"), [fs::read(web.path("root.pem"))?, fs::read(web.path("ec.pem"))?].concat())?;
    let keys = format!("--cert ec.pem --key {} --cert rsa.pem --key {}", uri(&web, "ec"), uri(&web, "rsa"));
    let flags = format!("--listen 127.0.0.1:8443 --to 127.0.0.1:8080 --metrics 127.0.0.1:9000 {keys}");
    let proxy = web.start_as(web.command(&format!("plait --log trace proxy {flags}")))?;
    for name in ["a.test", "b.test"] {
        for version in [&TLS12, &TLS13] {
            echo(&mut web.open(web.client(version)?, name, 8443)?)?;
        }
    }
    assert_eq!(web.metric(SIGNATURES)?, 4);

    let sessions = helpers(&proxy)?;
    assert!(web.reload(&proxy)? && web.connect("a.test").is_ok());
    assert_eq!((helpers(&proxy)?, sessions.len()), (sessions.clone(), 2));
    let shown =
        |process, part| Ok::<_, anyhow::Error>(fs::read(format!("/proc/{process}/{part}"))?.escape_ascii().to_string());
    for process in [sessions, children(proxy.id())?, vec![proxy.id()]].concat() {
        assert!(!shown(process, "cmdline")?.contains(PIN) && !shown(process, "environ")?.contains(PIN));
    }
    assert!(!proxy.stderr().contains(PIN) && !shown(proxy.id(), "maps")?.contains("softhsm"));
    Ok(())
}

#[test]
#[ignore = "needs root, openssl and softhsm2"]
fn a_token_that_is_away_stops_only_its_own_handshakes_until_it_returns() -> Result<()> {
    let web = web()?;
    web.issue("twin", "b.test", false)?;
    configure(&web, &["ec", "rsa"], &["file", "twin"])?;
    let [rsa, twin] = ["rsa.pem", "twin.pem"].map(|file| CertificateDer::from_pem_file(web.path(file)).unwrap());
    let (there, away) = (web.path("tokens"), web.path("away"));

    fs::rename(&there, &away)?;
    fs::create_dir(&there)?;
    let proxy = web.start()?;
    assert!(web.connect("a.test").is_err() && web.shown("b.test")? == twin && web.is_healthy()?);
    eventually("it says why", || Ok(proxy.stderr().contains("ec.pem cannot sign: no token matches")))?;
    fs::rename(&away, &there)?;
    eventually("it is found", || {
        Ok(web.metric("token_up")? == 1 && web.connect("a.test").is_ok() && web.shown("b.test")? == rsa)
    })?;

    let mut open = web.connect("a.test")?;
    fs::rename(&there, &away)?;
    fs::create_dir(&there)?;
    // SoftHSM serves a session from memory, where a real token's would end.
    signal_helpers(&proxy, Signal::KILL)?;
    for _ in 0..30 {
        assert!(web.connect("a.test").is_err());
    }
    echo(&mut open)?;
    assert!(web.connect("c.test").is_ok() && web.reload(&proxy)?);
    let complaint = format!("cannot sign with {}: no token matches", uri(&web, "ec"));
    assert!((1..10).contains(&proxy.stderr().matches(&complaint).count()), "{}", proxy.stderr());
    assert!(
        web.get("/metrics")?
            .lines()
            .any(|line| line.starts_with("plait_proxy_token_up") && line.ends_with("ec.pem\"} 0"))
    );

    configure(&web, &["ec"], &[])?;
    assert!(web.reload(&proxy)? && web.get("/healthz")?.contains("no token matches"));
    fs::rename(&away, &there)?;
    eventually("it is found with no client's help", || web.is_healthy())?;
    web.connect("a.test").map(drop)
}

#[test]
#[ignore = "needs root, openssl and softhsm2"]
fn a_token_that_hangs_takes_few_threads_and_holds_up_no_other_certificate() -> Result<()> {
    let web = web()?;
    configure(&web, &["ec"], &["file"])?;
    let proxy = web.start()?;
    signal_helpers(&proxy, Signal::STOP)?;
    let greet = |_| {
        let mut stream = web.open(web.client(&TLS13)?, "a.test", 8443)?;
        stream.conn.write_tls(&mut stream.sock)?;
        stream.sock.flush()?;
        Ok(stream)
    };
    let waiting = (0..100).map(greet).collect::<Result<Vec<_>>>()?;
    web.connect("c.test")?;
    assert!(fs::read_dir(format!("/proc/{}/task", proxy.id()))?.count() < 50);
    signal_helpers(&proxy, Signal::CONT)?;
    drop(waiting);
    eventually("it signs again", || web.connect("a.test").map(|_| true))
}

#[test]
#[ignore = "needs root, openssl and softhsm2"]
fn a_wrong_pin_is_reported_and_the_right_one_taken_up() -> Result<()> {
    let web = web()?;
    configure(&web, &["ec"], &[])?;
    let check = || web.site.host.attempt(web.command("plait --dir . check"), "");
    assert!(check()?.status.success());
    fs::write(web.path("pin"), "wrong-pin")?;
    assert_fails(check()?, 2, "ec.pem cannot sign: the token refused the PIN");

    let proxy = web.start()?;
    assert!(web.connect("a.test").is_err() && web.get("/healthz")?.contains("refused the PIN"));
    fs::write(web.path("pin"), PIN)?;
    eventually("it logs in", || web.connect("a.test").map(|_| true))?;
    assert!(!proxy.stderr().contains("wrong-pin"));

    for (from, to, message) in [
        ("object=ec", "object=rsa", "does not match the certificate"),
        ("object=ec", "object=lost", "no private key that matches"),
        ("token=lab", "token=lost", "no token matches"),
        ("libsofthsm2", "lost", "lost.so"),
    ] {
        web.configure(&format!("certs = [{{ cert = 'ec.pem', key = '{}' }}]", uri(&web, "ec").replace(from, to)))?;
        assert_fails(check()?, 2, message);
        assert!(!web.reload(&proxy)? && web.connect("a.test").is_ok());
    }
    Ok(())
}

#[test]
#[ignore = "needs root, openssl, softhsm2 and setpriv"]
fn as_packaged_a_helper_reads_roots_pin() -> Result<()> {
    let web = web()?;
    configure(&web, &["ec"], &[])?;
    // SoftHSM writes to its token even to sign.
    web.run("chown -R 65534 tokens")?;
    let proxy = web.start_as(web.as_packaged("--dir . proxy"))?;
    web.connect("a.test").with_context(|| proxy.stderr())?;
    assert_eq!(web.metric(SIGNATURES)?, 1);
    Ok(())
}

#[test]
fn a_pin_in_the_uri_is_refused_and_not_repeated() -> Result<()> {
    let site = Site::new(PLAIT, &Host::local("web")?)?;
    for start in ["pkcs11:", "pkcs11;", ""] {
        let uri = format!("{start}object=key?module-path=/p.so&pin-value={PIN}");
        fs::write(site.file(), format!("{TABLE}certs = [{{ cert = 'a', key = '{uri}' }}]"))?;
        for arguments in ["check".into(), format!("proxy --listen 127.0.0.1:0 --to web:80 --cert a --key {uri}")] {
            let done = site.attempt(&arguments)?;
            assert!(!String::from_utf8_lossy(&done.stderr).contains(PIN));
            assert_fails(done, 2, "pin-source=file:");
        }
    }
    Ok(())
}
