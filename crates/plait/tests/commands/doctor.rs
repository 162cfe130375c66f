//! Each fault is made in a namespace, found, and mended with the very command that `doctor` prints.

use std::process::Command;

use anyhow::{Context, Result};
use plait_lab::{Pair, Shape, Site, eventually, lan};
use serde_json::Value;

use crate::{PLAIT, authority, json};

fn shell(site: &Site, script: &str) -> Result<()> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    site.host.run(command).map(drop)
}

fn finding(site: &Site, check: &str) -> Result<Option<Value>> {
    let report = json(site, "doctor --json")?;
    Ok(report["findings"].as_array().context("no findings")?.iter().find(|finding| finding["check"] == check).cloned())
}

/// The fix, up to where its words begin.
fn mend(site: &Site, check: &str) -> Result<()> {
    let found = finding(site, check)?.with_context(|| format!("doctor finds no {check}"))?;
    let fix = found["fix"].as_str().unwrap_or_default();
    let command = [", and", ", with"].iter().fold(fix, |text, words| text.split(words).next().unwrap_or(text));
    shell(site, &command.replace("GATEWAY", "198.51.100.1"))?;
    assert_eq!(finding(site, check)?, None, "{fix}");
    Ok(())
}

#[test]
fn a_stopped_site_and_a_bad_file_are_findings() -> Result<()> {
    let cloud = authority("")?;
    cloud.set("site", "transit = 'yes'")?;
    assert_eq!(cloud.attempt("doctor")?.status.code(), Some(1));
    assert_eq!(json(&cloud, "doctor --json")?["healthy"], false);
    assert!(finding(&cloud, "file")?.is_some() && finding(&cloud, "running")?.is_some());
    Ok(())
}

#[test]
#[ignore = "needs root, nft, ip and sysctl"]
fn forwarding_and_firewalls_are_found_at_start_and_mended() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    let _desk = lan(&pair.office.host, "192.168.1")?;
    pair.enrol("", "--route 192.168.1.0/24")?;
    let chain = |family: &str, hook: &str, rules: &str| {
        format!("nft 'table {family} {hook}s {{ chain c {{ type filter hook {hook} priority 0; {rules}; }}; }}'")
    };
    shell(&pair.office, &chain("ip", "forward", "policy drop; iifname docker0 accept"))?;
    shell(&pair.office, &chain("ip6", "forward", "policy drop"))?;
    pair.office.host.sysctl("net.ipv4.ip_forward", "0")?;
    pair.up()?;
    let log = pair.office.log();
    assert!(log.contains("net.ipv4.ip_forward=1") && log.contains("drops forwarded packets"), "{log}");
    mend(&pair.office, "forwarding")?;
    mend(&pair.office, "firewall")?;
    shell(&pair.office, &chain("inet", "forward", "ct state established accept; counter reject"))?;
    mend(&pair.office, "firewall")?;
    // Rules that accept, but not the tunnel's traffic, or too late.
    let rules = "iifname plait0 ip daddr 172.31.0.0/16 accept; iifname lan0 tcp dport 25 accept; drop; accept";
    shell(&pair.office, &format!("nft flush ruleset; {}", chain("inet", "forward", rules)))?;
    mend(&pair.office, "firewall")?;
    shell(&pair.cloud, &chain("inet", "input", "policy drop; ct state established accept; tcp dport 22 accept"))?;
    mend(&pair.cloud, "firewall")?;
    eventually("all is well", || Ok(pair.office.attempt("doctor")?.status.success()))
}

#[test]
#[ignore = "needs root, nft, ip and sysctl"]
fn a_bound_interface_needs_to_exist_have_a_route_and_pass_rp_filter() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    let office = &pair.office;
    office.set("peer.cloud.path.lte", "endpoint = '192.0.2.1:7443'\nbind = 'wan1'")?;
    assert!(finding(office, "bind")?.context("no finding")?["cause"].to_string().contains("no such interface"));
    shell(office, "ip link add wan1 type veth peer name far; ip addr add 198.51.100.2/24 dev wan1")?;
    assert!(finding(office, "bind")?.context("no finding")?["cause"].to_string().contains("down"));
    shell(office, "ip link set far up; ip link set wan1 up")?;
    eventually("wan1 is up", || Ok(finding(office, "bind")?.is_none()))?;
    mend(office, "route")?;
    assert_eq!(finding(office, "rp_filter")?, None);
    office.host.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    mend(office, "rp_filter")
}

#[test]
#[ignore = "needs root, nft, ip and sysctl"]
fn blocked_udp_is_a_fault_unless_tcp_was_asked_for() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    shell(&pair.office, "nft 'table ip f { chain i { type filter hook input priority 0; udp sport 7443 drop; }; }'")?;
    pair.up()?;
    eventually(
        "it is a fault",
        || Ok(finding(&pair.office, "udp")?.is_some_and(|found| found["severity"] == "fault")),
    )?;
    pair.office.set("peer.cloud.path.main", "transport = 'tcp'")?;
    assert_eq!(finding(&pair.office, "udp")?, None);
    Ok(())
}

#[test]
#[ignore = "needs root, nft, ip and sysctl"]
fn a_narrow_path_is_a_warning() -> Result<()> {
    let (mut pair, _link) = Pair::linked(PLAIT, Shape::new().delay_ms(1))?;
    [&pair.cloud, &pair.office].into_iter().try_for_each(|site| site.host.set_mtu("wan0", 1280))?;
    pair.enrol("", "")?;
    pair.up()?;
    eventually("doctor sees it", || {
        Ok(finding(&pair.office, "mtu")?.is_some_and(|found| found["severity"] == "warning"))
    })
}
