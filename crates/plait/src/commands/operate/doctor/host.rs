//! Checks of the host: sysctls, routes and the counters of its network cards.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use plait_core::api::Bind;
use plait_sys::netlink::{MARK, Rules};
use rustix::fs::Access;
use rustix::io::Errno;
use serde_json::Value;

use super::{diagnosis::Diagnosis, firewall, tool};
use crate::api::Status;
use crate::config::{Config, Peer, PeerPath};
use crate::forwarding::{self, is_local, sysctl};
use crate::guard::{self, rules};

const TUN: &str = "/dev/net/tun";

/// What stops traffic.
pub fn blockers(diagnosis: &mut Diagnosis, config: &Config, status: Option<&Status>) {
    match rustix::fs::access(TUN, Access::READ_OK | Access::WRITE_OK) {
        // A site that runs has its interface, whoever is asking.
        _ if config.site.interface.is_none() || status.is_some() => {}
        Ok(()) => {}
        Err(Errno::NOENT) => {
            diagnosis.fault(
                "tun",
                format!("there is no {TUN}"),
                format!("modprobe tun; give a container --device {TUN}"),
            );
        }
        Err(_) => {
            diagnosis.fault("tun", format!("this user may not open {TUN}"), format!("chmod 666 {TUN}, as udev does"))
        }
    }
    let forwarded = forwarding::networks(config);
    for fault in forwarding::faults(&forwarded) {
        let (key, advertised) =
            (fault.key, "; an uplink that is set up by router advertisements then needs accept_ra=2");
        let caveat = if fault.network.addr().is_ipv6() { advertised } else { "" };
        let fix = format!("sysctl -w {key}=1, and put {key}=1 in /etc/sysctl.d/90-plait.conf{caveat}");
        diagnosis.fault("forwarding", fault.to_string(), fix);
    }
    let survey = config.site.interface.as_deref().map(guard::survey).transpose();
    let (host, rules) = survey
        .inspect_err(|error| diagnosis.fault("kernel", error.to_string(), "use a later kernel"))
        .ok()
        .flatten()
        .unwrap_or_default();
    routing_rules(diagnosis, &rules);
    firewall::check(diagnosis, config, &forwarded, &host);
    for peer in &config.peers {
        for path in &peer.paths {
            let in_use = || {
                let running = status?.peers.iter().find(|running| peer.name == *running.name)?;
                running.paths.iter().find(|running| path.name == *running.name)?.remote
            };
            egress(
                diagnosis,
                peer,
                path,
                path.endpoint.address().or_else(in_use).map(|remote| remote.ip().to_canonical()),
            );
        }
    }
}

fn routing_rules(diagnosis: &mut Diagnosis, present: &Rules) {
    let fix =
        format!("have the program that adds it give it a priority above {}; `ip rule` shows it", rules::LOOKUP + 1);
    for rule in rules::earlier(present) {
        diagnosis.fault("rule", rules::blame(rule), &fix);
    }
    for rule in rules::overtaken(present) {
        let cause = format!(
            "{} was put before Plait's, which has moved ahead of it, but can do so only while the site runs",
            rules::describe(rule)
        );
        diagnosis.warn("rule", cause, &fix);
    }
}

/// Whether a path's packets can leave, and their answers come in. `remote` is unknown until a name has been resolved.
fn egress(diagnosis: &mut Diagnosis, peer: &Peer, path: &PeerPath, remote: Option<IpAddr>) {
    let name = format!("path {} to {}", path.name, peer.name);
    let interface = match &path.bind {
        None => return,
        Some(Bind::Address(address)) if is_local(*address) => return,
        Some(Bind::Address(address)) => {
            let cause = format!("{name} is bound to {address}, which is not an address of this host");
            return diagnosis.fault("bind", cause, "correct `bind`; if the address changes, name the interface there");
        }
        Some(Bind::Interface(interface)) => interface,
    };
    let link = match ip(&["link", "show", "dev", interface]) {
        Ok(link) => link,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return diagnosis.skip("routes: `ip` is not installed".into());
        }
        Err(_) => {
            let cause = format!("{name} is bound to {interface}, and there is no such interface");
            return diagnosis.fault("bind", cause, "correct `bind`; `ip -brief link` lists the interfaces");
        }
    };
    let has = |flag: &str| link["flags"].as_array().is_some_and(|flags| flags.iter().any(|found| found == flag));
    if !has("UP") || has("NO-CARRIER") {
        let cause = format!("{name} is bound to {interface}, which is down");
        return diagnosis.fault("bind", cause, format!("ip link set {interface} up, and check its cable or modem"));
    }
    let Some(remote) = remote.filter(|_| path.proxy.is_none()) else { return };
    let (target, mark) = (remote.to_string(), MARK.to_string());
    // With no route, Linux takes the peer for a neighbour, which is right only on a link that has no addressing.
    if !has("NOARP") && ip(&["route", "get", "fibmatch", &target, "oif", interface, "mark", &mark]).is_err() {
        let default = if remote.is_ipv4() { "ip route add default" } else { "ip -6 route add default" };
        return diagnosis.fault(
            "route",
            format!("{name} is bound to {interface}, which has no route to {remote}"),
            format!("{default} via GATEWAY dev {interface} metric 2000, with that uplink's gateway"),
        );
    }
    let back = ip(&["route", "get", &target, "oif", interface, "mark", &mark])
        .and_then(|out| ip(&["route", "get", &target, "from", out["prefsrc"].as_str().unwrap_or("0"), "mark", &mark]));
    if let Some(preferred) = back.as_ref().ok().and_then(|back| back["dev"].as_str())
        && preferred != interface
        && remote.is_ipv4()
        && is_strict(interface)
    {
        diagnosis.fault(
            "rp_filter",
            format!(
                "{name}: strict rp_filter drops answers on {interface}, as the route to {remote} is by {preferred}"
            ),
            format!("sysctl -w net/ipv4/conf/{interface}/rp_filter=2"),
        );
    }
}

/// The larger of the two settings counts, and 2 is loose.
fn is_strict(interface: &str) -> bool {
    ["all", interface].map(|name| sysctl(&format!("net/ipv4/conf/{name}/rp_filter"))).into_iter().max() == Some(Some(1))
}

/// What the kernel and the network cards have counted since boot.
pub fn counters(diagnosis: &mut Diagnosis) {
    let filtered = fs::read_to_string("/proc/net/netstat").ok().and_then(|text| netstat(&text, "IPReversePathFilter"));
    let strict: Vec<_> = names("/proc/sys/net/ipv4/conf").filter(|name| is_strict(name)).collect();
    if let Some(count) = filtered.filter(|count| *count > 0 && !strict.is_empty()) {
        diagnosis.warn(
            "rp_filter",
            format!(
                "strict rp_filter has dropped {count} packets since boot; it breaks traffic that returns another way"
            ),
            "sysctl -w net.ipv4.conf.all.rp_filter=2",
        );
    }
    for card in names("/sys/class/net").filter(|name| Path::new(&format!("/sys/class/net/{name}/device")).exists()) {
        match tool::output("ethtool", &["-S", &card]) {
            Ok(statistics) => allowances(diagnosis, &card, &statistics),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                diagnosis.skip("a cloud's allowance counters: `ethtool` is not installed".into());
            }
            Err(_) => {}
        }
    }
}

/// Amazon's ENA driver counts the packets that the cloud delayed or dropped for exceeding the instance's limits.
fn allowances(diagnosis: &mut Diagnosis, card: &str, statistics: &str) {
    for (counter, count) in statistics.lines().filter_map(|line| line.trim().split_once(": ")) {
        let Some(limit) = counter.strip_suffix("_allowance_exceeded").filter(|_| count != "0") else { continue };
        let fix = match limit {
            "bw_out" => "set `rate` in [site] just under the instance's baseline bandwidth, or use a larger instance",
            "bw_in" => "set the paths' `rate` just under the instance's baseline bandwidth, or use a larger instance",
            "conntrack" => "allow Plait's port from and to 0.0.0.0/0 in the security group, so that it is not tracked",
            "linklocal" => "cache DNS on this host: the limit is on its queries to the cloud's own services",
            _ => "use a larger instance type",
        };
        diagnosis.warn(
            "allowance",
            format!("the cloud has held back {count} packets on {card} since boot ({counter})"),
            fix,
        );
    }
}

/// The file has pairs of lines: names, then their values.
fn netstat(text: &str, counter: &str) -> Option<u64> {
    let mut pairs =
        text.lines().zip(text.lines().skip(1)).flat_map(|(names, values)| names.split(' ').zip(values.split(' ')));
    pairs.find(|(name, _)| *name == counter)?.1.parse().ok()
}

fn ip(arguments: &[&str]) -> std::io::Result<Value> {
    let mut answers: Value = serde_json::from_str(&tool::output("ip", &[&["-json"], arguments].concat())?)?;
    Ok(answers.get_mut(0).map(Value::take).unwrap_or_default())
}

fn names(folder: &str) -> impl Iterator<Item = String> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_allowance_that_was_exceeded_is_reported() {
        let mut diagnosis = Diagnosis::default();
        let statistics = "NIC statistics:\n     tx_timeout: 3\n     bw_in_allowance_exceeded: 0\n     \
                          bw_out_allowance_exceeded: 812\n     conntrack_allowance_available: 136812\n";
        allowances(&mut diagnosis, "ens5", statistics);
        let [finding] = &diagnosis.findings[..] else { panic!("{diagnosis:?}") };
        assert!(finding.cause.contains("812 packets on ens5") && finding.fix.contains("`rate` in [site]"));
    }

    #[test]
    fn a_counter_is_read_from_under_its_name() {
        let text = "TcpExt: SyncookiesSent IPReversePathFilter\nTcpExt: 1 7\nIpExt: InNoRoutes\nIpExt: 9\n";
        assert_eq!(
            ["IPReversePathFilter", "InNoRoutes", "Other"].map(|name| netstat(text, name)),
            [Some(7), Some(9), None]
        );
    }
}
