//! One string of a channel's `match` list.

use std::{fmt, net::IpAddr, ops::RangeInclusive, str::FromStr};

use ipnet::IpNet;

use crate::{
    units::{Invalid, serde_as_text},
    wire::headers::{ICMP, ICMPV6, TCP, UDP},
};

/// Terms that must all hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rule {
    /// [`ICMP`] stands for ICMPv6 too.
    pub protocol: Option<u8>,
    pub ports: Option<RangeInclusive<u16>>,
    /// Each must hold one end of the packet.
    pub networks: Vec<IpNet>,
    pub dscp: Option<u8>,
}

/// What rules are compared with.
#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub service_port: u16,
    pub dscp: u8,
}

impl Rule {
    pub fn holds(&self, facts: &Facts) -> bool {
        self.protocol.is_none_or(|protocol| protocol == fold_icmp(facts.protocol))
            && self.ports.as_ref().is_none_or(|ports| ports.contains(&facts.service_port))
            && self.dscp.is_none_or(|dscp| dscp == facts.dscp)
            && self.networks.iter().all(|net| net.contains(&facts.source) || net.contains(&facts.destination))
    }

    /// Whether these rules, between them, hold for every packet that this one does.
    pub fn is_covered_by<'a>(&self, others: impl Iterator<Item = &'a Self>) -> bool {
        let ports_of = |rule: &Self| rule.ports.clone().map_or((1, u16::MAX), RangeInclusive::into_inner);
        let is_as_wide = |other: &&Self| {
            other.protocol.is_none_or(|protocol| self.protocol == Some(protocol))
                && other.dscp.is_none_or(|dscp| self.dscp == Some(dscp))
                && other.networks.iter().all(|wide| self.networks.iter().any(|own| wide.contains(own)))
        };
        let mut ranges: Vec<_> = others.filter(is_as_wide).map(ports_of).collect();
        ranges.sort_unstable();
        let (first, last) = ports_of(self);
        let extend = |next: u32, (from, to): (u16, u16)| {
            if u32::from(from) <= next { next.max(u32::from(to) + 1) } else { next }
        };
        ranges.into_iter().fold(first.into(), extend) > last.into()
    }

    fn add(&mut self, term: &str) -> Result<(), &'static str> {
        let (word, value) = term.split_once('/').map_or((term, None), |(word, value)| (word, Some(value)));
        let protocol = match (word, value) {
            ("tcp", _) => TCP,
            ("udp", _) => UDP,
            ("icmp", None) => ICMP,
            ("proto", Some(number)) => fold_icmp(number.parse().or(Err("a rule: protocol numbers go from 0 to 255"))?),
            ("dscp", Some(number)) => {
                let dscp = number.parse().ok().filter(|dscp| *dscp < 64).ok_or("a rule: DSCP goes from 0 to 63")?;
                return self.dscp.replace(dscp).map_or(Ok(()), |_| Err("a rule: it can name only one DSCP"));
            }
            _ => return self.add_network(term),
        };
        if self.protocol.replace(protocol).is_some() {
            return Err("a rule: all its terms must hold, so give each protocol or port a string of its own");
        }
        if let ("tcp" | "udp", Some(ports)) = (word, value) {
            let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
            let ports = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| 0 < *first && first <= last);
            let (first, last) = ports.ok_or("a rule: ports go from 1 to 65535, and a range from low to high")?;
            self.ports = Some(first..=last);
        }
        Ok(())
    }

    fn add_network(&mut self, term: &str) -> Result<(), &'static str> {
        let network = term.parse().or_else(|_| term.parse::<IpAddr>().map(IpNet::from)).or(Err(
            "a rule such as \"tcp/5432\", \"udp/5000-5100\", \"icmp\", \"proto/47\", \"dscp/46\" or \"10.0.0.0/8\"",
        ))?;
        if self.networks.len() == 2 {
            return Err("a rule: a packet has two ends, so give further networks a string of their own");
        }
        self.networks.push(network.trunc());
        Ok(())
    }
}

fn fold_icmp(protocol: u8) -> u8 {
    if protocol == ICMPV6 { ICMP } else { protocol }
}

impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut rule = Self::default();
        for term in text.to_ascii_lowercase().split_whitespace() {
            rule.add(term).map_err(|expected| Invalid::new(text, expected))?;
        }
        if rule == Self::default() { Err(Invalid::new(text, "a rule: it is empty")) } else { Ok(rule) }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = match &self.ports {
            Some(ports) if ports.start() == ports.end() => format!("/{}", ports.start()),
            Some(ports) => format!("/{}-{}", ports.start(), ports.end()),
            None => String::new(),
        };
        let protocol = self.protocol.map(|protocol| match protocol {
            TCP => format!("tcp{ports}"),
            UDP => format!("udp{ports}"),
            ICMP => "icmp".to_owned(),
            other => format!("proto/{other}"),
        });
        let networks = self.networks.iter().map(IpNet::to_string);
        let dscp = self.dscp.map(|dscp| format!("dscp/{dscp}"));
        f.write_str(&protocol.into_iter().chain(networks).chain(dscp).collect::<Vec<_>>().join(" "))
    }
}

serde_as_text!(Rule);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_read_back_as_written() {
        for text in ["tcp/5432", "tcp/2379-2380", "udp", "icmp", "proto/47", "fd00::/64", "tcp/443 10.2.6.0/24 dscp/46"]
        {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        assert_eq!(" 10.0.0.7  TCP/22 ".parse::<Rule>().unwrap().to_string(), "tcp/22 10.0.0.7/32");
    }

    #[test]
    fn a_rule_is_covered_only_if_none_of_its_packets_escapes() {
        for (rule, others, covered) in [
            ("tcp/5432 10.20.9.0/24", "tcp/5432", true),
            ("tcp/10-19 dscp/46", "tcp/15-30,udp,tcp/1-14", true),
            ("icmp 10.1.0.0/16 10.2.0.0/16", "10.0.0.0/8", true),
            ("tcp/10-19", "tcp/10-14,tcp/16-19", false),
            ("tcp/5432", "tcp/5432 10.20.9.0/24,udp/5432,dscp/46", false),
            ("10.1.0.0/16", "tcp,udp,icmp,10.1.0.0/16 10.2.0.0/16", false),
            ("tcp", "tcp/22", false),
        ] {
            let others: Vec<Rule> = others.split(',').map(|other| other.parse().unwrap()).collect();
            assert_eq!(rule.parse::<Rule>().unwrap().is_covered_by(others.iter()), covered, "{rule}");
        }
    }

    #[test]
    fn a_rule_that_could_never_hold_is_refused() {
        for text in ["", "tcp/0", "tcp/9-8", "tcp/70000", "tcp/1 udp/1", "dscp/64", "icmp/8", "postgres"] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
