//! Reads what `iptables-save` prints.

use super::ruleset::{Chain, Rule, Table, Test, Verdict};
use crate::config::parse_network;

pub fn filter_table(saved: &str) -> Table {
    let mut table = Table { family: "ip".into(), name: None, chains: Default::default() };
    for line in saved.lines().skip_while(|line| *line != "*filter").take_while(|line| *line != "COMMIT") {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["-A", chain, ref words @ ..] => table.chains.entry(chain.into()).or_default().rules.extend(rule(words)),
            [name, policy, ..] if name.starts_with(':') => {
                let hook = (policy != "-").then(|| name[1..].to_lowercase());
                table
                    .chains
                    .insert(name[1..].into(), Chain { hook, drops_by_default: policy == "DROP", rules: Vec::new() });
            }
            _ => {}
        }
    }
    table
}

fn rule(words: &[&str]) -> Option<Rule> {
    let mut tests = Vec::new();
    for (index, option) in words.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let value = words.get(index + 1).copied().unwrap_or_default();
        let names = || value.split(',').map(str::to_owned).collect();
        let networks = || parse_network(value).ok().map(|network| vec![network]);
        let range = |ports: &str| {
            let (first, last) = ports.split_once(':').unwrap_or((ports, ports));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let test = match *option {
            "-j" | "-g" => {
                let verdict = match value {
                    "ACCEPT" => Verdict::Accept,
                    "DROP" | "REJECT" => Verdict::Drop,
                    "RETURN" => Verdict::Return,
                    chain if *option == "-g" => Verdict::Goto(chain.into()),
                    // A target such as LOG is taken for a chain with no rules.
                    chain => Verdict::Jump(chain.into()),
                };
                return Some(Rule { tests, verdict });
            }
            "-m" | "--comment" => continue,
            "-i" => Test::InInterface(names()),
            "-o" => Test::OutInterface(names()),
            "-s" => networks().map_or(Test::Other, Test::Source),
            "-d" => networks().map_or(Test::Other, Test::Destination),
            "-p" => Test::Protocol(names()),
            "--ctstate" | "--state" => Test::State(names()),
            "--dport" | "--dports" => {
                value.split(',').map(range).collect::<Option<_>>().map_or(Test::Other, Test::DestinationPort)
            }
            _ => Test::Other,
        };
        tests.push((test, index > 0 && words[index - 1] == "!"));
    }
    None
}
