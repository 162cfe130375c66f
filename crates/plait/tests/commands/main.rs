//! The commands that set up and operate a site, run as a user runs them.

mod cloud;
mod doctor;
mod files;
mod manage;
mod running;

use std::fs;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, ensure};
use plait_lab::{Host, Site};

const PLAIT: &str = env!("CARGO_BIN_EXE_plait");

/// A site on this machine, which needs no root.
fn site(name: &str) -> Result<Site> {
    Site::new(PLAIT, &Host::local(name)?)
}

/// On a loopback address that no other test has.
fn endpoint() -> String {
    static SERIAL: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("{}:17443", Ipv4Addr::new(127, high, low, SERIAL.fetch_add(1, Ordering::Relaxed)))
}

/// An authority with no interface.
fn authority(options: &str) -> Result<Site> {
    let (cloud, endpoint) = (site("cloud")?, endpoint());
    cloud.init(&endpoint, &format!("--no-interface {options}"))?;
    cloud.set("site", &format!("listen = '{endpoint}'"))?;
    Ok(cloud)
}

fn text(site: &Site) -> Result<String> {
    Ok(fs::read_to_string(site.file())?)
}

/// The command must end with `status`, say `words` on standard error, and leave the file as it was.
fn exits_with(site: &Site, command: &str, status: i32, words: &str) -> Result<()> {
    let before = text(site).ok();
    let output = site.attempt(command)?;
    let said = String::from_utf8(output.stderr)?;
    ensure!(output.status.code() == Some(status) && said.contains(words), "{command}: {}: {said}", output.status);
    ensure!(text(site).ok() == before, "{command} changed the file");
    Ok(())
}

fn json(site: &Site, command: &str) -> Result<serde_json::Value> {
    Ok(serde_json::from_slice(&site.attempt(command)?.stdout)?)
}
