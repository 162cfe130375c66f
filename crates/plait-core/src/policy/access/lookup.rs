//! Finds the first rule that allows a connection.
//!
//! Each distinct selector has the set of the rules that name it. A lookup unites the sets of those that hold each end,
//! and intersects the two. No tag is expanded into its networks, so memory is the rules' size plus the sites'.

use std::{collections::BTreeMap, hash::BuildHasher, net::IpAddr};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use rustc_hash::FxBuildHasher;

use super::{Access, AccessRule, MAX_RULES, MAX_TERMS, Selector, Service, SiteNetworks, packet::Connection};
use crate::wire::headers::{ICMP, TCP, UDP, icmp_for};

/// The rules, ready to be looked up. Whatever they do not allow is refused, even if there are none.
#[derive(Debug)]
pub struct AccessPolicy {
    rules: Vec<AccessRule>,
    any: Mentions,
    networks: JointPrefixMap<IpNet, Mentions>,
    /// For each site and tag that a rule names.
    groups: Vec<Mentions>,
    owners: JointPrefixMap<IpNet, Owners>,
    /// The rules that name a protocol's port by itself, and those with any wider service.
    ports: BTreeMap<(u8, u16), RuleSet>,
    wide: RuleSet,
}

/// The rules that name a selector.
#[derive(Debug, Default)]
struct Mentions {
    from: RuleSet,
    to: RuleSet,
}

/// The words of a [`Bits`] that are not zero, each with its index.
#[derive(Debug, Default)]
struct RuleSet(Vec<(usize, u64)>);

/// A bit for each rule.
type Bits = [u64; MAX_RULES.div_ceil(64)];

/// The sites that list a network.
#[derive(Debug, Default)]
struct Owners {
    /// Indexes into [`AccessPolicy::groups`].
    groups: Vec<u32>,
    site: SiteKey,
}

/// Stands for a site under any policy. Two sites that get the same key share a quota, and nothing else.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SiteKey(pub u32);

impl AccessPolicy {
    /// Rules past [`MAX_RULES`] or [`MAX_TERMS`] allow nothing.
    pub fn new(rules: &[AccessRule], sites: &[SiteNetworks]) -> Self {
        let mut terms = 0;
        let fits = |rule: &&AccessRule| {
            terms += rule.from.len() + rule.to.len() + rule.allow.len();
            terms <= MAX_TERMS
        };
        let rules = &rules[..rules.iter().take(MAX_RULES).take_while(fits).count()];
        let (any, networks, groups, owners, ports, wide) = Default::default();
        let mut policy = Self { rules: rules.to_vec(), any, networks, groups, owners, ports, wide };
        let mut names = Names::default();
        for (index, rule) in rules.iter().enumerate() {
            rule.from.iter().for_each(|selector| policy.mentions(selector, &mut names).from.push(index));
            rule.to.iter().for_each(|selector| policy.mentions(selector, &mut names).to.push(index));
            for service in &rule.allow {
                match service.protocol.zip(service.ports.as_ref().filter(|ports| ports.start() == ports.end())) {
                    Some((protocol, ports)) => policy.ports.entry((protocol, *ports.start())).or_default().push(index),
                    None => policy.wide.push(index),
                }
            }
        }
        policy.add_sites(sites, &names);
        policy
    }

    /// `port` is the destination's, and counts for TCP and UDP only.
    pub fn explain(&self, protocol: u8, source: IpAddr, destination: IpAddr, port: u16) -> Access {
        match self.first_match(&Connection { source, destination, protocol, ports: (0, port) }) {
            Some(index) => Access::Allowed { rule: index + 1, text: self.rules[index].to_string() },
            None => Access::Refused,
        }
    }

    pub(super) fn allows(&self, connection: &Connection) -> bool {
        self.first_match(connection).is_some()
    }

    pub(super) fn site_of(&self, address: IpAddr) -> SiteKey {
        self.owners.get_lpm(&address.into()).map_or_else(SiteKey::default, |(_, owners)| owners.site)
    }

    fn first_match(&self, connection: &Connection) -> Option<usize> {
        let [mut from, mut to, mut offered]: [Bits; 3] = [[0; _]; 3];
        self.holding(&connection.source.into()).for_each(|mentions| mentions.from.add_to(&mut from));
        self.holding(&connection.destination.into()).for_each(|mentions| mentions.to.add_to(&mut to));
        let by_port = self.ports.get(&(connection.protocol, connection.ports.1));
        by_port.into_iter().chain([&self.wide]).for_each(|rules| rules.add_to(&mut offered));
        for word in 0..self.rules.len().div_ceil(64) {
            let mut candidates = from[word] & to[word] & offered[word];
            while candidates != 0 {
                let index = word * 64 + candidates.trailing_zeros() as usize;
                if self.rules[index].allow.iter().any(|service| covers(service, connection)) {
                    return Some(index);
                }
                candidates &= candidates - 1;
            }
        }
        None
    }

    /// The selectors that hold an address.
    fn holding<'a>(&'a self, host: &'a IpNet) -> impl Iterator<Item = &'a Mentions> {
        let groups = self.owners.get_lpm(host).into_iter().flat_map(|(_, owners)| &owners.groups);
        groups.map(|group| &self.groups[*group as usize]).chain(self.networks.cover_values(host)).chain([&self.any])
    }

    fn mentions<'r>(&mut self, selector: &'r Selector, names: &mut Names<'r>) -> &mut Mentions {
        let entry = match selector {
            Selector::Any => return &mut self.any,
            Selector::Network(network) => return self.networks.entry(network.trunc()).or_default(),
            Selector::Site(name) => names.sites.entry(name),
            Selector::Tag(name) => names.tags.entry(name),
        };
        let group = *entry.or_insert_with(|| {
            self.groups.push(Mentions::default());
            self.groups.len() as u32 - 1
        });
        &mut self.groups[group as usize]
    }

    fn add_sites(&mut self, sites: &[SiteNetworks], names: &Names<'_>) {
        for site in sites {
            let tags = site.tags.iter().filter_map(|tag| names.tags.get(tag.as_str()));
            let groups: Vec<u32> = tags.chain(names.sites.get(site.name.as_str())).copied().collect();
            let key = SiteKey(FxBuildHasher.hash_one(&site.name) as u32);
            for network in &site.networks {
                let owners = self.owners.entry(network.trunc()).or_default();
                owners.groups.extend(&groups);
                owners.site = owners.site.max(key);
            }
        }
        for owners in self.owners.values_mut() {
            owners.groups.sort_unstable();
            owners.groups.dedup();
            owners.groups.shrink_to_fit();
        }
    }
}

/// Each named site's and tag's index in [`AccessPolicy::groups`].
#[derive(Default)]
struct Names<'r> {
    sites: BTreeMap<&'r str, u32>,
    tags: BTreeMap<&'r str, u32>,
}

impl RuleSet {
    /// Rules come in their order.
    fn push(&mut self, rule: usize) {
        match self.0.last_mut() {
            Some((word, bits)) if *word == rule / 64 => *bits |= 1 << (rule % 64),
            _ => {
                // Most selectors are in one rule, and there can be tens of thousands.
                self.0.reserve_exact(1);
                self.0.push((rule / 64, 1 << (rule % 64)));
            }
        }
    }

    fn add_to(&self, all: &mut Bits) {
        self.0.iter().for_each(|(word, bits)| all[*word] |= bits);
    }
}

fn covers(service: &Service, connection: &Connection) -> bool {
    let Connection { source, protocol, ports: (_, port), .. } = *connection;
    service.protocol.is_none_or(|named| protocol == if named == ICMP { icmp_for(source) } else { named })
        && service.ports.as_ref().is_none_or(|ports| matches!(protocol, TCP | UDP) && ports.contains(&port))
}
