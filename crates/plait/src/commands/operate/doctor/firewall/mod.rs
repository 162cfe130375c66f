//! Finds a firewall that lets no connection through the tunnel, or none in to Plait's port.

pub mod iptables;
pub mod nft;
pub mod ruleset;

use std::io::ErrorKind;

use ipnet::IpNet;
use plait_sys::netlink::{Host, Interface};
use serde_json::Value;

use self::ruleset::{End, Packet, Table};
use super::{diagnosis::Diagnosis, tool};
use crate::config::Config;

pub(super) fn check(diagnosis: &mut Diagnosis, config: &Config, forwarded: &[IpNet], host: &Host) {
    let interface = config.site.interface.as_deref().filter(|_| !forwarded.is_empty());
    let port = config.site.listen.map(|listen| listen.port());
    if interface.is_none() && port.is_none() {
        return;
    }
    let ruleset =
        tool::output("nft", &["--json", "list", "ruleset"]).and_then(|text| Ok(serde_json::from_str::<Value>(&text)?));
    // nft shows iptables' rules too, except for those of its legacy back end.
    let saved = tool::output(if ruleset.is_ok() { "iptables-legacy-save" } else { "iptables-save" }, &[]);
    let tables = ruleset.iter().flat_map(nft::tables).chain(saved.iter().map(|saved| iptables::filter_table(saved)));
    for table in tables {
        if let Some(interface) = interface {
            check_forward(diagnosis, &table, interface, &crossings(config, interface, forwarded, host));
        }
        if let Some(port) = port.filter(|_| table.family != "ip6") {
            check_input(diagnosis, &table, port);
        }
    }
    if let (Err(error), Err(_)) = (ruleset, saved) {
        let why = if error.kind() == ErrorKind::NotFound { "`nft` is not installed" } else { "reading it needs root" };
        diagnosis.skip(format!("the firewall: {why}"));
    }
}

/// For each family that is forwarded, a packet that opens a connection from the tunnel.
fn crossings(config: &Config, interface: &str, forwarded: &[IpNet], host: &Host) -> Vec<Packet> {
    let crossing = |is_ipv4: bool| {
        let of_family = |network: &&IpNet| network.addr().is_ipv4() == is_ipv4;
        let behind: Vec<_> = forwarded.iter().filter(of_family).copied().collect();
        let remote = config.peers.iter().flat_map(|peer| peer.routes.iter().chain(&peer.learn)).filter(of_family);
        let is_connected =
            |own: &&Interface| own.addresses.iter().any(|address| ruleset::overlap(&[address.network], &behind));
        let routed = host
            .interfaces
            .iter()
            .filter(|own| own.has_router && !host.interfaces.iter().any(|own| is_connected(&own)));
        let inner = host.interfaces.iter().filter(is_connected).chain(routed).map(|own| own.name.clone());
        let inner = inner.chain(config.site.transit.then(|| interface.to_owned())).collect();
        let from = End { interfaces: vec![interface.into()], networks: remote.copied().collect() };
        (!behind.is_empty()).then(|| Packet {
            is_ipv4,
            is_new: true,
            from,
            to: End { interfaces: inner, networks: behind.clone() },
            port: None,
        })
    };
    [true, false].into_iter().filter_map(crossing).collect()
}

/// A firewall that lets only one side open connections is as its owner wants it.
fn check_forward(diagnosis: &mut Diagnosis, table: &Table, interface: &str, crossings: &[Packet]) {
    for chain in table.hooked("forward") {
        let opens = |first: &Packet| table.may_pass(chain, first) && table.may_pass(chain, &first.reversed(false));
        if crossings.iter().all(|inward| opens(inward) || opens(&inward.reversed(true))) {
            continue;
        }
        let (docker, Table { family, name, .. }) = (table.chains.contains_key("DOCKER-USER"), table);
        let fix = match name.as_deref() {
            Some("firewalld") => {
                format!("firewall-cmd --permanent --zone=trusted --add-interface={interface}; firewall-cmd --reload")
            }
            Some(name) if !docker => ["iifname", "oifname"]
                .map(|side| format!("nft insert rule {family} {name} {chain} {side} {interface} accept"))
                .join("; "),
            _ => {
                let (program, chain) = (
                    if family == "ip6" { "ip6tables" } else { "iptables" },
                    if docker { "DOCKER-USER" } else { chain },
                );
                ["-i", "-o"].map(|side| format!("{program} -I {chain} {side} {interface} -j ACCEPT")).join("; ")
            }
        };
        let (place, culprit) = (table.describe(chain), if docker { " (Docker sets that)" } else { "" });
        let cause = format!(
            "{place} drops forwarded packets{culprit}, and lets no connection through {interface} with its answers"
        );
        diagnosis.fault("firewall", cause, fix);
    }
}

/// Only a warning, since this site may dial its peers too.
fn check_input(diagnosis: &mut Diagnosis, table: &Table, port: u16) {
    for chain in table.hooked("input") {
        let call = |protocol| Packet {
            is_ipv4: true,
            is_new: true,
            from: End::default(),
            to: End::default(),
            port: Some((protocol, port)),
        };
        let closed: Vec<_> =
            ["tcp", "udp"].into_iter().filter(|protocol| !table.may_pass(chain, &call(protocol))).collect();
        let fix = match &table.name {
            _ if closed.is_empty() => continue,
            Some(name) => format!(
                "nft insert rule {} {name} {chain} meta l4proto '{{ tcp, udp }}' th dport {port} accept",
                table.family
            ),
            None => ["tcp", "udp"]
                .map(|protocol| format!("iptables -I {chain} -p {protocol} --dport {port} -j ACCEPT"))
                .join("; "),
        };
        diagnosis.warn(
            "firewall",
            format!("{} drops input to {} port {port}", table.describe(chain), closed.join(" and ")),
            fix,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(rules: &str) -> Vec<String> {
        let docker = "*nat\n:INPUT ACCEPT [0:0]\nCOMMIT\n*filter\n:INPUT ACCEPT [0:0]\n:FORWARD DROP [0:0]\n:DOCKER-USER - [0:0]\n\
            :UNUSED - [0:0]\n-A FORWARD -j DOCKER-USER\n-A FORWARD -i docker0 -j ACCEPT\n\
            -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n";
        let end = |interface: &str, network: &str| End {
            interfaces: vec![interface.into()],
            networks: vec![network.parse().unwrap()],
        };
        let (from, to) = (end("plait0", "10.20.0.0/16"), end("lan0", "192.168.1.0/24"));
        let (mut diagnosis, table) =
            (Diagnosis::default(), iptables::filter_table(&format!("{docker}{rules}\nCOMMIT\n")));
        check_forward(
            &mut diagnosis,
            &table,
            "plait0",
            &[Packet { is_ipv4: true, is_new: true, from, to, port: None }],
        );
        check_input(&mut diagnosis, &table, 7443);
        diagnosis.findings.into_iter().map(|finding| finding.fix).collect()
    }

    const ANSWERS: &str = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
    const OPEN: &str = "-A DOCKER-USER -i plait0 -j ACCEPT\n-A DOCKER-USER -o plait0 -j ACCEPT";

    #[test]
    fn dockers_policy_is_a_fault_until_connections_pass_with_their_answers() {
        assert_eq!(
            findings(""),
            ["iptables -I DOCKER-USER -i plait0 -j ACCEPT; iptables -I DOCKER-USER -o plait0 -j ACCEPT"]
        );
        assert!(findings(OPEN).is_empty());
        for rule in ["-i plait+", "-s 10.20.5.0/24 -p tcp --dport 5432", "-d 10.0.0.0/8", "-i lan0 ! -o wan0"] {
            assert_eq!(findings(&format!("-A DOCKER-USER {rule} -j ACCEPT")).len(), 1, "{rule} has no answers");
            assert!(findings(&format!("-A DOCKER-USER {rule} -j ACCEPT\n{ANSWERS}")).is_empty(), "{rule}");
        }
    }

    #[test]
    fn a_rule_that_is_never_reached_or_is_for_other_traffic_opens_nothing() {
        for rules in [
            "-A UNUSED -i plait0 -j ACCEPT",
            "-A DOCKER-USER -j RETURN\n-A DOCKER-USER -i plait0 -j ACCEPT",
            "-A DOCKER-USER -i plait0 -j DROP\n-A DOCKER-USER -i plait0 -j ACCEPT",
            "-A DOCKER-USER -i plait1 -j ACCEPT",
            "-A DOCKER-USER -i plait0 -o wan0 -j ACCEPT",
            "-A DOCKER-USER -p icmp -j ACCEPT",
        ] {
            assert_eq!(findings(&format!("{rules}\n{ANSWERS}")).len(), 1, "{rules}");
        }
    }

    #[test]
    fn the_port_must_be_open_for_both_protocols() {
        let closed =
            |rules: &str| findings(&format!("{OPEN}\n-A INPUT -i lo -j ACCEPT\n{rules}\n-A INPUT -j REJECT")).len();
        let tcp = "-A INPUT -p tcp -m tcp --dport 7443 -j ACCEPT";
        assert_eq!(
            [closed(""), closed(tcp), closed(&format!("{tcp}\n-A INPUT -p udp --dport 7000:8000 -j ACCEPT"))],
            [1, 1, 0]
        );
    }
}
