//! What must hold of a file's `[[access]]` tables.

use std::collections::{BTreeSet, HashSet};

use plait_core::policy::access::{AccessRule, MAX_RULES, MAX_TERMS, Selector};
use plait_pki::{Credentials, Name};

use super::Config;
use super::check::{Checked, at_most, fault, no_such};

/// Each end that the rules name, with the keys and indexes that lead to it.
pub fn selectors(rules: &[AccessRule]) -> impl Iterator<Item = (impl Fn() -> String, &Selector)> {
    rules.iter().enumerate().flat_map(|(number, rule)| {
        [("from", &rule.from), ("to", &rule.to)].into_iter().flat_map(move |(key, ends)| {
            ends.iter().enumerate().map(move |(index, end)| (move || format!("access.{number}.{key}.{index}"), end))
        })
    })
}

impl Config {
    /// A warning for each site and tag in the rules that stands for nobody.
    pub fn idle_selectors(&self, credentials: &Credentials) -> BTreeSet<String> {
        let peers = self.peers.iter().map(|peer| &peer.name).chain(credentials.self_enrolled().map(|(name, _)| name));
        let (sites, tags) =
            (HashSet::<_>::from_iter(peers.chain([&self.site.name]).map(Name::as_str)), self.tags(credentials));
        let idle = selectors(&self.access).map(|(_, end)| end).filter(|end| match end {
            Selector::Site(site) => !sites.contains(site.as_str()),
            Selector::Tag(tag) => !tags.contains(tag.as_str()),
            _ => false,
        });
        idle.map(|end| format!("an access rule names {end}, which stands for no site")).collect()
    }

    /// Those that some site has.
    pub fn tags<'a>(&'a self, credentials: &'a Credentials) -> HashSet<&'a str> {
        let in_file = self.peers.iter().flat_map(|peer| &peer.tags).chain(&self.site.tags);
        let signed = credentials.directory().0.values().filter(|_| !credentials.is_authority());
        let others = signed.chain(credentials.self_enrolled().map(|(_, site)| site)).flat_map(|site| &site.tags);
        in_file.chain(others).map(Name::as_str).collect()
    }
}

pub(super) fn rules(rules: &[AccessRule]) -> Checked {
    at_most(MAX_RULES, "access", rules.len())?;
    let mut terms = 0;
    for (number, rule) in rules.iter().enumerate() {
        for (key, count) in [("from", rule.from.len()), ("to", rule.to.len()), ("allow", rule.allow.len())] {
            terms += count;
            let at = format!("access.{number}.{key}");
            if count == 0 {
                return fault(at, format!("with an empty `{key}`, this rule allows nothing; for all, write [\"any\"]"));
            }
            if terms > MAX_TERMS {
                return fault(at, format!("the rules have more than {MAX_TERMS} items in all, which is the limit"));
            }
        }
    }
    selectors(rules).try_for_each(|(at, end)| match end {
        Selector::Site(name) | Selector::Tag(name) => {
            name.parse::<Name>().map(drop).or_else(|error| fault(at(), error.to_string()))
        }
        _ => Ok(()),
    })
}

/// A site that a rule in force names may since have been removed, and that must stop no reload.
pub(super) fn sites(config: &Config, credentials: &Credentials) -> Checked {
    let in_force = credentials.documents().access().unwrap_or_default();
    let peers = config.peers.iter().map(|peer| &peer.name).chain(credentials.self_enrolled().map(|(name, _)| name));
    let present: Vec<_> = peers.chain([&config.site.name]).map(Name::as_str).collect();
    let named = selectors(&in_force).filter_map(|(_, end)| site(end));
    let known: HashSet<_> = named.chain(present.iter().copied()).collect();
    let mut named = selectors(&config.access).filter_map(|(at, end)| Some((at, site(end)?)));
    match named.find(|(_, name)| !known.contains(name)) {
        Some((at, name)) => fault(at(), no_such("site", name, present.into_iter())),
        None => Ok(()),
    }
}

fn site(end: &Selector) -> Option<&str> {
    if let Selector::Site(name) = end { Some(name) } else { None }
}
