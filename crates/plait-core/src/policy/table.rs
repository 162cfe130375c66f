//! The channel table: which classes of traffic exist, and how each is carried.

use std::{fmt, str::FromStr};

use plait_crypto::Cipher;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    policy::rule::Rule,
    units::{Invalid, Share, Size, serde_as_text},
    wire::headers::UDP,
};

pub const MAX_CHANNELS: usize = 32;
pub const MAX_RULES: usize = 1024;
pub const MAX_LANES: u8 = 32;
pub const MAX_WEIGHT: u32 = 1000;
pub const PRIORITIES: u8 = 8;

/// One `[[channel]]`. Unknown fields are ignored, so that a table from a later release still serves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Channel {
    pub name: String,
    pub cipher: Cipher,
    pub priority: u8,
    /// Empty on the one channel that takes the rest.
    #[serde(rename = "match")]
    pub rules: Vec<Rule>,
    pub min_rate: Option<Share>,
    pub max_rate: Option<Share>,
    pub priority_rate: Option<Share>,
    pub weight: u32,
    /// In order of preference; empty for all.
    pub paths: Vec<String>,
    pub multipath: Multipath,
    pub lanes: u8,
    pub dscp: Option<u8>,
    #[serde(skip_serializing_if = "Repair::is_auto")]
    pub repair: Repair,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub demote_after: Option<Size>,
}

impl Default for Channel {
    fn default() -> Self {
        Self {
            name: String::new(),
            cipher: Cipher::default(),
            priority: 5,
            rules: Vec::new(),
            min_rate: None,
            max_rate: None,
            priority_rate: None,
            weight: 1,
            paths: Vec::new(),
            multipath: Multipath::Failover,
            lanes: 1,
            dscp: None,
            repair: Repair::Auto,
            demote_after: None,
        }
    }
}

/// How a channel uses several paths.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Multipath {
    Failover,
    Balance,
    Bond,
    Duplicate,
}

impl Multipath {
    /// Whether packets carry order numbers, and pass through a reorder buffer.
    pub fn is_ordered(self) -> bool {
        matches!(self, Self::Bond | Self::Duplicate)
    }
}

impl FromStr for Multipath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        [Self::Failover, Self::Balance, Self::Bond, Self::Duplicate]
            .into_iter()
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Invalid::new(text, "failover, balance, bond or duplicate"))
    }
}

impl fmt::Display for Multipath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failover => "failover",
            Self::Balance => "balance",
            Self::Bond => "bond",
            Self::Duplicate => "duplicate",
        })
    }
}

serde_as_text!(Multipath);

/// Whether a channel's lost packets are sent again: `"auto"` or `false`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    Auto,
    Off,
}

impl Repair {
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

impl Serialize for Repair {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if self.is_auto() { to.serialize_str("auto") } else { to.serialize_bool(false) }
    }
}

impl<'de> Deserialize<'de> for Repair {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = r#"expected "auto" or false"#)]
        enum Written {
            Switch(bool),
            Word(String),
        }
        let word = match Written::deserialize(from)? {
            Written::Switch(on) => on.to_string(),
            Written::Word(word) => word,
        };
        match word.trim().to_ascii_lowercase().as_str() {
            "auto" | "true" => Ok(Self::Auto),
            "false" | "off" => Ok(Self::Off),
            _ => Err(serde::de::Error::custom(Invalid::new(&word, r#""auto" or false"#))),
        }
    }
}

/// Channels that were checked together. Its serde form is the list of channels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Channel>", into = "Vec<Channel>")]
pub struct Table {
    channels: Vec<Channel>,
    rest: usize,
    /// A bit for each TCP port that some rule names, then for each UDP port; and the same for those named singly.
    named: Vec<u64>,
    single: Vec<u64>,
}

#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the rule \"{rule}\" of channel {} never matches, because channel {by} comes first and takes that traffic", channel.name)]
pub struct Shadowed<'a> {
    pub channel: &'a Channel,
    pub rule: &'a Rule,
    /// The channel that it would have to come before.
    pub by: &'a str,
}

/// What is wrong with a table, and where.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct TableError {
    /// The index of the channel at fault, and its key; `None` if it is the table as a whole.
    pub at: Option<(usize, &'static str)>,
    pub message: String,
}

impl Table {
    pub fn new(channels: Vec<Channel>) -> Result<Self, TableError> {
        let whole = |message| TableError { at: None, message };
        if channels.len() > MAX_CHANNELS {
            return Err(whole(format!("there are {} channels; the limit is {MAX_CHANNELS}", channels.len())));
        }
        let rules = || channels.iter().flat_map(|channel| &channel.rules);
        if rules().count() > MAX_RULES {
            return Err(whole(format!("there are {} match rules; the limit is {MAX_RULES}", rules().count())));
        }
        for (index, channel) in channels.iter().enumerate() {
            channel.check(&channels[..index]).map_err(|(key, problem)| TableError {
                at: Some((index, key)),
                message: format!("channel {:?}: {problem}", channel.name),
            })?;
        }
        let rest = channels.iter().position(|channel| channel.rules.is_empty());
        let rest = rest.ok_or_else(|| whole("one channel must have no `match`, to take the rest".to_owned()))?;
        let (mut named, mut single) = (vec![0; 2 * 65_536 / 64], vec![0; 2 * 65_536 / 64]);
        for (protocol, ports) in rules().filter_map(|rule| rule.protocol.zip(rule.ports.clone())) {
            let is_single = ports.len() == 1;
            for bit in ports.map(|port| port_bit(protocol, port)) {
                named[bit / 64] |= 1 << (bit % 64);
                single[bit / 64] |= u64::from(is_single) << (bit % 64);
            }
        }
        Ok(Self { channels, rest, named, single })
    }

    pub fn channels(&self) -> &[Channel] {
        &self.channels
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.channels.iter().position(|channel| channel.name == name)
    }

    pub fn channel(&self, name: &str) -> Option<&Channel> {
        self.position(name).map(|index| &self.channels[index])
    }

    /// The index of the channel that takes what no rule matches.
    pub fn rest(&self) -> usize {
        self.rest
    }

    /// The rules that never decide, because earlier channels take all their packets.
    pub fn shadowed(&self) -> Vec<Shadowed<'_>> {
        let mut shadowed = Vec::new();
        for (index, channel) in self.channels.iter().enumerate() {
            let is_covered = |rule: &Rule, last: usize| {
                rule.is_covered_by(self.channels[..last].iter().flat_map(|earlier| &earlier.rules))
            };
            for rule in channel.rules.iter().filter(|rule| is_covered(rule, index)) {
                let last = (0..index).find(|last| is_covered(rule, last + 1)).unwrap_or(0);
                shadowed.push(Shadowed { channel, rule, by: &self.channels[last].name });
            }
        }
        shadowed
    }

    /// If rules name this TCP or UDP port, the fewest ports that one of them names.
    pub fn narrowest_range(&self, protocol: u8, port: u16) -> Option<usize> {
        let bit = port_bit(protocol, port);
        let has = |set: &[u64]| set[bit / 64] >> (bit % 64) & 1 == 1;
        if !has(&self.named) || has(&self.single) {
            return has(&self.single).then_some(1);
        }
        let rules =
            self.channels.iter().flat_map(|channel| &channel.rules).filter(|rule| rule.protocol == Some(protocol));
        rules
            .filter_map(|rule| rule.ports.as_ref())
            .filter(|ports| ports.contains(&port))
            .map(|ports| ports.len())
            .min()
    }
}

fn port_bit(protocol: u8, port: u16) -> usize {
    usize::from(protocol == UDP) << 16 | usize::from(port)
}

impl Channel {
    /// Whether a path that is open to `channels`, or to all, may carry it.
    pub fn may_use(&self, path: &str, channels: Option<&[String]>) -> bool {
        channels.is_none_or(|names| names.contains(&self.name))
            && (self.paths.is_empty() || self.paths.iter().any(|name| name == path))
    }

    fn check(&self, earlier: &[Self]) -> Result<(), (&'static str, String)> {
        let require = |holds: bool, key, problem: &str| if holds { Ok(()) } else { Err((key, problem.to_owned())) };
        require(!self.name.is_empty(), "name", "it needs a name")?;
        require(earlier.iter().all(|other| other.name != self.name), "name", "the name is used twice")?;
        require(self.priority < PRIORITIES, "priority", "priority goes from 0 (first) to 7")?;
        require((1..=MAX_WEIGHT).contains(&self.weight), "weight", &format!("weight goes from 1 to {MAX_WEIGHT}"))?;
        require((1..=MAX_LANES).contains(&self.lanes), "lanes", &format!("lanes goes from 1 to {MAX_LANES}"))?;
        require(self.dscp.is_none_or(|dscp| dscp < 64), "dscp", "dscp goes from 0 to 63")?;
        let repeats = self.paths.iter().enumerate().any(|(index, path)| self.paths[..index].contains(path));
        require(!repeats, "paths", "a path is listed twice")?;
        if let Some(rest) = earlier.iter().find(|other| other.rules.is_empty() && self.rules.is_empty()) {
            return Err(("name", format!("it has no `match`, but {:?} already takes the rest", rest.name)));
        }
        let inverted = match (self.min_rate, self.max_rate) {
            (Some(Share::Rate(least)), Some(Share::Rate(most))) => least > most,
            (Some(Share::Percent(least)), Some(Share::Percent(most))) => least > most,
            _ => false,
        };
        require(!inverted, "min_rate", "min_rate is above max_rate")?;
        // A client picks its own source port, and so could steer any traffic onto the unencrypted channel.
        let open_port = self.rules.iter().find(|rule| rule.ports.is_some() && rule.networks.is_empty());
        match open_port.filter(|_| self.cipher == Cipher::IntegrityOnly) {
            Some(rule) => Err(("match", format!("it is integrity-only, so \"{rule}\" must name a network too"))),
            None => Ok(()),
        }
    }
}

impl TryFrom<Vec<Channel>> for Table {
    type Error = TableError;

    fn try_from(channels: Vec<Channel>) -> Result<Self, TableError> {
        Self::new(channels)
    }
}

impl From<Table> for Vec<Channel> {
    fn from(table: Table) -> Self {
        table.channels
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::headers::TCP;

    fn table(json: &str) -> Result<Table, TableError> {
        Table::new(serde_json::from_str(json).unwrap())
    }

    #[test]
    fn a_table_from_a_later_release_reads() {
        let table = table(r#"[{"name": "a", "match": ["udp/53"], "colour": "red"}, {"name": "b"}]"#).unwrap();
        assert_eq!((table.rest(), table.narrowest_range(UDP, 53), table.narrowest_range(TCP, 53)), (1, Some(1), None));
        assert_eq!(serde_json::from_str::<Table>(&serde_json::to_string(&table).unwrap()).unwrap(), table);
    }

    #[test]
    fn each_fault_names_its_channel_and_key() {
        for (second, key) in [
            (r#"{"name": "a", "match": ["icmp"]}"#, "name"),
            (r#"{"name": "b"}"#, "name"),
            (r#"{"name": "b", "match": ["icmp"], "priority": 8}"#, "priority"),
            (r#"{"name": "b", "match": ["icmp"], "lanes": 0}"#, "lanes"),
            (r#"{"name": "b", "match": ["icmp"], "min_rate": "9%", "max_rate": "8%"}"#, "min_rate"),
            (r#"{"name": "b", "match": ["tcp/443"], "cipher": "integrity-only"}"#, "match"),
        ] {
            assert_eq!(table(&format!(r#"[{{"name": "a"}}, {second}]"#)).unwrap_err().at, Some((1, key)));
        }
        assert_eq!(table(r#"[{"name": "a", "match": ["icmp"]}]"#).unwrap_err().at, None);
    }
}
