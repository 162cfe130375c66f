//! Reads what `nft --json list ruleset` prints.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::Value;

use super::ruleset::{Chain, Rule, Table, Test, Verdict};
use crate::config::parse_network;

pub fn tables(ruleset: &Value) -> Vec<Table> {
    let objects = ruleset["nftables"].as_array().map_or(&[][..], Vec::as_slice);
    let tables = objects.iter().filter_map(|object| {
        let (family, name) = (object["table"]["family"].as_str()?, object["table"]["name"].as_str()?);
        let of_kind = |kind: &'static str| {
            let all = objects.iter().filter_map(move |object| object.get(kind));
            all.filter(move |object| object["family"] == family && object["table"] == name)
        };
        let sets = Sets(of_kind("set").chain(of_kind("map")).collect());
        let mut table = Table { family: family.into(), name: Some(name.into()), chains: Default::default() };
        for chain in of_kind("chain") {
            let (hook, drops_by_default) = (chain["hook"].as_str().map(str::to_owned), chain["policy"] == "drop");
            table.chains.insert(chain["name"].as_str()?.into(), Chain { hook, drops_by_default, rules: Vec::new() });
        }
        for rule in of_kind("rule") {
            table.chains.get_mut(rule["chain"].as_str()?)?.rules.extend(sets.rules(rule));
        }
        ["ip", "ip6", "inet"].contains(&family).then_some(table)
    });
    tables.collect()
}

/// A table's named sets and maps.
struct Sets<'a>(Vec<&'a Value>);

impl Sets<'_> {
    /// A verdict map gives one rule for each of its entries.
    fn rules(&self, rule: &Value) -> Vec<Rule> {
        let mut tests = Vec::new();
        for statement in rule["expr"].as_array().into_iter().flatten() {
            if let Some(verdict) = verdict(statement) {
                return vec![Rule { tests, verdict }];
            } else if let Some(map) = statement.get("vmap") {
                let entry = |entry: &&Value| {
                    let own = tests_of(&map["key"], &[&entry[0]]).into_iter().map(|test| (test, false));
                    Some(Rule { tests: tests.iter().cloned().chain(own).collect(), verdict: verdict(&entry[1])? })
                };
                return self.values(&map["data"]).iter().filter_map(entry).collect();
            } else if let Some(test) = statement.get("match") {
                let found = tests_of(&test["left"], &self.values(&test["right"]));
                let negated =
                    |test_of: &Test| test["op"] == "!=" && !(found.len() > 1 && matches!(test_of, Test::Protocol(_)));
                let is_plain = ["==", "!=", "in"].iter().any(|known| test["op"] == *known);
                tests.extend(
                    found.iter().map(|found| (if is_plain { found.clone() } else { Test::Other }, negated(found))),
                );
            } else if ["limit", "quota"].iter().any(|kind| statement.get(kind).is_some()) || is_opaque(statement) {
                tests.push((Test::Other, false));
            }
        }
        Vec::new()
    }

    fn values<'a>(&'a self, value: &'a Value) -> Vec<&'a Value> {
        let named = value.as_str().and_then(|name| name.strip_prefix('@'));
        match named.and_then(|name| self.0.iter().find(|set| set["name"] == name)) {
            Some(set) => set["elem"].as_array().into_iter().flatten().collect(),
            None => value["set"].as_array().or(value.as_array()).map_or(vec![value], |values| values.iter().collect()),
        }
    }
}

/// An iptables match, whose details nft does not show.
fn is_opaque(statement: &Value) -> bool {
    statement.get("xt").is_some_and(|xt| xt["type"] != "target" && xt["name"] != "comment")
}

fn verdict(statement: &Value) -> Option<Verdict> {
    let (kind, details) = statement.as_object()?.iter().next()?;
    let target = || details["target"].as_str().map(str::to_owned);
    match kind.as_str() {
        "accept" | "queue" => Some(Verdict::Accept),
        "drop" | "reject" => Some(Verdict::Drop),
        "xt" if details["name"] == "REJECT" => Some(Verdict::Drop),
        "return" => Some(Verdict::Return),
        "jump" => target().map(Verdict::Jump),
        "goto" => target().map(Verdict::Goto),
        _ => None,
    }
}

fn tests_of(key: &Value, values: &[&Value]) -> Vec<Test> {
    let names = || values.iter().map(|value| value.as_str().map(str::to_owned)).collect::<Option<_>>();
    let networks = || values.iter().copied().map(network).collect::<Option<_>>();
    let field = [&key["meta"]["key"], &key["ct"]["key"], &key["payload"]["field"]].into_iter().find_map(Value::as_str);
    let test = match field.unwrap_or_default() {
        "iif" | "iifname" => names().map(Test::InInterface),
        "oif" | "oifname" => names().map(Test::OutInterface),
        "saddr" => networks().map(Test::Source),
        "daddr" => networks().map(Test::Destination),
        "state" => names().map(Test::State),
        "l4proto" | "protocol" if key["meta"]["key"] != "protocol" => names().map(Test::Protocol),
        "dport" => values.iter().copied().map(ports).collect::<Option<_>>().map(Test::DestinationPort),
        _ => None,
    };
    let implied =
        key["payload"]["protocol"].as_str().filter(|protocol| ["tcp", "udp", "icmp", "icmpv6"].contains(protocol));
    implied
        .map(|protocol| Test::Protocol(vec![protocol.into()]))
        .into_iter()
        .chain([test.unwrap_or(Test::Other)])
        .collect()
}

fn network(value: &Value) -> Option<IpNet> {
    let prefix = || Some(format!("{}/{}", value["prefix"]["addr"].as_str()?, value["prefix"]["len"]));
    parse_network(&value.as_str().map(str::to_owned).or_else(prefix)?).ok()
}

fn ports(value: &Value) -> Option<RangeInclusive<u16>> {
    let end = |index: usize| u16::try_from(value.as_u64().or(value["range"][index].as_u64())?).ok();
    Some(end(0)?..=end(1)?)
}
