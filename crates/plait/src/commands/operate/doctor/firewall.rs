//! Finds a firewall that drops by default and makes no exception for Plait.
//!
//! It does not evaluate the rules. A table with any rule that lets the tunnel or the port in is taken to be as its
//! owner wants it.

use std::io::ErrorKind;

use ipnet::IpNet;
use serde_json::Value;

use super::{diagnosis::Diagnosis, tool};
use crate::config::Config;

pub fn check(diagnosis: &mut Diagnosis, config: &Config, forwarded: &[IpNet]) {
    let tunnel = config.site.interface.as_deref().filter(|_| !forwarded.is_empty()).map(|interface| Tunnel {
        interface,
        routes: config.peers.iter().flat_map(|peer| &peer.routes).chain(forwarded).copied().collect(),
    });
    let port = config.site.listen.map(|listen| listen.port());
    if tunnel.is_none() && port.is_none() {
        return;
    }
    let ruleset =
        tool::output("nft", &["--json", "list", "ruleset"]).and_then(|text| Ok(serde_json::from_str::<Value>(&text)?));
    if let Ok(ruleset) = &ruleset {
        let objects = ruleset["nftables"].as_array().map_or(&[][..], Vec::as_slice);
        let chains = objects.iter().filter_map(|object| Chain::new(object.get("chain")?, objects));
        for chain in chains.filter(Chain::drops_by_default) {
            match (chain.hook, &tunnel, port) {
                ("forward", Some(tunnel), _) if forwarded.iter().any(|network| chain.sees(network)) => {
                    chain.check_forward(diagnosis, tunnel);
                }
                ("input", _, Some(port)) if chain.family != "ip6" => chain.check_input(diagnosis, port),
                _ => {}
            }
        }
    }
    // nft shows iptables' rules too, except for those of its legacy back end.
    let program = if ruleset.is_ok() { "iptables-legacy-save" } else { "iptables-save" };
    let saved = tunnel.as_ref().map(|_| tool::output(program, &[]));
    if let (Some(Ok(saved)), Some(tunnel)) = (&saved, &tunnel) {
        check_iptables(diagnosis, saved, tunnel);
    }
    if let (Err(error), None | Some(Err(_))) = (ruleset, saved) {
        let why = if error.kind() == ErrorKind::NotFound { "`nft` is not installed" } else { "reading it needs root" };
        diagnosis.skip(format!("the firewall: {why}"));
    }
}

struct Tunnel<'a> {
    interface: &'a str,
    routes: Vec<IpNet>,
}

impl Tunnel<'_> {
    /// Whether a rule's word stands for the interface, or for addresses on either side of it.
    fn is_named_by(&self, word: &str) -> bool {
        let pattern = word.strip_suffix(['*', '+']).is_some_and(|start| self.interface.starts_with(start));
        let network = crate::config::parse_network(word).is_ok_and(|network| {
            self.routes
                .iter()
                .any(|route| route.contains(&network) && route.prefix_len() > 0 || network.contains(route))
        });
        word == self.interface || pattern || network
    }
}

struct Chain<'a> {
    family: &'a str,
    table: &'a str,
    name: &'a str,
    hook: &'a str,
    policy: &'a str,
    /// The whole ruleset.
    objects: &'a [Value],
}

impl<'a> Chain<'a> {
    fn new(chain: &'a Value, objects: &'a [Value]) -> Option<Self> {
        let [family, table, name, hook, policy] =
            ["family", "table", "name", "hook", "policy"].map(|key| chain[key].as_str());
        let chain = Self { family: family?, table: table?, name: name?, hook: hook?, policy: policy?, objects };
        ["ip", "ip6", "inet"].contains(&chain.family).then_some(chain)
    }

    fn sees(&self, network: &IpNet) -> bool {
        self.family == "inet" || (self.family == "ip") == network.addr().is_ipv4()
    }

    /// By the first rule with no condition, or else by its policy.
    fn drops_by_default(&self) -> bool {
        let own = self.in_table("rule").filter(|rule| rule["chain"] == self.name);
        let mut unconditional = own.filter(|rule| !has(rule, &["match", "xt", "vmap", "limit"]));
        match unconditional.find(|rule| has(rule, &["accept", "drop", "reject"])) {
            Some(rule) => !has(rule, &["accept"]),
            None => self.policy == "drop",
        }
    }

    fn check_forward(&self, diagnosis: &mut Diagnosis, tunnel: &Tunnel<'_>) {
        let names_tunnel = |value: &Value| match (value.as_str(), value["addr"].as_str()) {
            (Some(word), _) => tunnel.is_named_by(word),
            (_, Some(address)) => tunnel.is_named_by(&format!("{address}/{}", value["len"])),
            _ => false,
        };
        if self.exceptions().any(|object| any_part(object, &names_tunnel)) {
            return;
        }
        let (interface, Self { family, table, name, .. }) = (tunnel.interface, self);
        let docker = self.in_table("chain").any(|chain| chain["name"] == "DOCKER-USER");
        let fix = match *table {
            "firewalld" => {
                format!("firewall-cmd --permanent --zone=trusted --add-interface={interface}; firewall-cmd --reload")
            }
            _ if docker => iptables_fix(if *family == "ip6" { "ip6tables" } else { "iptables" }, true, interface),
            _ => ["iifname", "oifname"]
                .map(|side| format!("nft insert rule {family} {table} {name} {side} {interface} accept"))
                .join("; "),
        };
        diagnosis.fault(
            "firewall",
            forward_cause(&format!("chain {name} of table {family} {table}"), docker, interface),
            fix,
        );
    }

    /// Only a warning, since a rule may let peers in by their address or interface.
    fn check_input(&self, diagnosis: &mut Diagnosis, port: u16) {
        let names_port = |value: &Value| {
            let range = value["range"][0].as_u64().zip(value["range"][1].as_u64());
            *value == port || range.is_some_and(|(first, last)| (first..=last).contains(&port.into()))
        };
        if !self.exceptions().any(|object| any_part(object, &names_port)) {
            let Self { family, table, name, .. } = self;
            diagnosis.warn(
                "firewall",
                format!("chain {name} of table {family} {table} drops input by default, and no rule names port {port}"),
                format!("nft insert rule {family} {table} {name} meta l4proto '{{ tcp, udp }}' th dport {port} accept"),
            );
        }
    }

    /// The table's rules that may lead to acceptance, and its sets and maps.
    fn exceptions(&self) -> impl Iterator<Item = &'a Value> {
        let rules = self.in_table("rule").filter(|rule| has(rule, &["accept", "jump", "goto", "vmap"]));
        rules.map(|rule| &rule["expr"]).chain(self.in_table("set").chain(self.in_table("map")).map(|set| &set["elem"]))
    }

    fn in_table(&self, kind: &'static str) -> impl Iterator<Item = &'a Value> {
        let objects = self.objects.iter().filter_map(move |object| object.get(kind));
        objects.filter(|object| object["family"] == self.family && object["table"] == self.table)
    }
}

fn has(rule: &Value, statements: &[&str]) -> bool {
    rule["expr"].as_array().into_iter().flatten().any(|found| statements.iter().any(|name| found.get(name).is_some()))
}

fn any_part(value: &Value, test: &impl Fn(&Value) -> bool) -> bool {
    test(value)
        || match value {
            Value::Array(items) => items.iter().any(|item| any_part(item, test)),
            Value::Object(fields) => fields.iter().any(|(key, field)| key != "counter" && any_part(field, test)),
            _ => false,
        }
}

fn check_iptables(diagnosis: &mut Diagnosis, saved: &str, tunnel: &Tunnel<'_>) {
    let mut accepting = saved.lines().filter(|rule| rule.ends_with("-j ACCEPT"));
    let open =
        accepting.any(|rule| rule == "-A FORWARD -j ACCEPT" || rule.split(' ').any(|word| tunnel.is_named_by(word)));
    if saved.contains(":FORWARD DROP") && !open {
        let docker = saved.contains(":DOCKER-USER");
        let cause = forward_cause("iptables' FORWARD chain", docker, tunnel.interface);
        diagnosis.fault("firewall", cause, iptables_fix("iptables", docker, tunnel.interface));
    }
}

fn forward_cause(chain: &str, docker: bool, interface: &str) -> String {
    let culprit = if docker { " (Docker sets that)" } else { "" };
    format!("{chain} drops forwarded packets by default{culprit}, and no rule lets {interface} through")
}

fn iptables_fix(program: &str, docker: bool, interface: &str) -> String {
    let chain = if docker { "DOCKER-USER" } else { "FORWARD" };
    ["-i", "-o"].map(|side| format!("{program} -I {chain} {side} {interface} -j ACCEPT")).join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_policy_is_a_fault_until_a_rule_names_the_tunnel() {
        let tunnel = Tunnel { interface: "plait0", routes: vec!["10.20.0.0/16".parse().unwrap()] };
        let docker = "*filter\n:FORWARD DROP [0:0]\n:DOCKER-USER - [0:0]\n-A FORWARD -i docker0 -j ACCEPT\n";
        let fixes = |extra: &str| {
            let mut diagnosis = Diagnosis::default();
            check_iptables(&mut diagnosis, &format!("{docker}{extra}"), &tunnel);
            diagnosis.findings.into_iter().map(|finding| finding.fix).collect::<Vec<_>>()
        };
        assert_eq!(
            fixes(""),
            ["iptables -I DOCKER-USER -i plait0 -j ACCEPT; iptables -I DOCKER-USER -o plait0 -j ACCEPT"]
        );
        assert_eq!(fixes("-A DOCKER-USER -i plait1 -j ACCEPT").len(), 1);
        for rule in ["-i plait0", "-i plait+", "-s 10.20.5.0/24", "-d 10.0.0.0/8"] {
            assert!(fixes(&format!("-A DOCKER-USER {rule} -j ACCEPT")).is_empty(), "{rule}");
        }
    }
}
