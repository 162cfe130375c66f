//! Single values, as the file and the command line write them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::str::FromStr;

use ipnet::IpNet;
use plait_control::zone::ZonedAddress;
use plait_core::api::{Bind, Transport};
use plait_core::policy::access::Selector;
use plait_core::units::Rate;
use plait_data::MAX_WORKERS;
use plait_pki::{Directory, InvalidName, Name};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Value;
use url::Host;

/// `HOST:PORT`, where the host is a name, an IPv4 address, or an IPv6 address in brackets, with its interface if it is
/// link-local.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    text: String,
    port: u16,
}

impl Endpoint {
    pub fn port(&self) -> u16 {
        self.port
    }

    /// `None` if the host is a name. It has no interface, which need not exist yet.
    pub fn address(&self) -> Option<SocketAddr> {
        self.text.parse().ok().or_else(|| ZonedAddress::parse(&self.text).map(|zoned| (zoned.ip, zoned.port).into()))
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let invalid =
            || format!("{text:?} is not HOST:PORT, such as \"vpn.example.com:7443\" or \"[2001:db8::1]:7443\"");
        let (host, port) = text.rsplit_once(':').ok_or_else(invalid)?;
        let port = port.parse().ok().filter(|port| *port != 0).ok_or_else(invalid)?;
        match (text.parse::<SocketAddr>(), Host::parse(host)) {
            (Ok(address), _) if address.ip().is_unspecified() => {
                Err(format!("{text:?} cannot be dialled: give the name or address by which other sites reach this one"))
            }
            (Ok(address), _) => Ok(Self { text: address.to_string(), port }),
            (_, Ok(Host::Domain(name))) if rustls::pki_types::DnsName::try_from(name.as_str()).is_ok() => {
                Ok(Self { text: format!("{name}:{port}"), port })
            }
            _ => match ZonedAddress::parse(text) {
                Some(zoned) if zoned.ip.is_unicast_link_local() => {
                    interface_name(&zoned.interface).map(|_| Self { text: zoned.to_string(), port })
                }
                Some(_) => Err(format!("{text:?} names an interface, which only a link-local address may do")),
                None => Err(invalid()),
            },
        }
    }
}

plait_core::deserialize_from_str!(Endpoint);

impl Deref for Endpoint {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A path's rates, where `None` is "auto". Up is from the dialler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct PathRate {
    pub up: Option<Rate>,
    pub down: Option<Rate>,
}

impl TryFrom<Value> for PathRate {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        const FORMS: &str = "write \"auto\", \"100mbit\" or { up = \"20mbit\", down = \"100mbit\" }";
        let one = |value: Option<&Value>| match value {
            None => Ok(None),
            Some(Value::String(text)) if is_auto(text) => Ok(None),
            Some(Value::String(text)) => text.parse::<Rate>().map(Some).map_err(|error| error.to_string()),
            Some(_) => Err(format!("this is not a rate: {FORMS}")),
        };
        let Value::Table(both) = &value else { return one(Some(&value)).map(|rate| Self { up: rate, down: rate }) };
        match both.keys().find(|key| !["up", "down"].contains(&key.as_str())) {
            Some(key) => Err(format!("unknown key `{key}`: {FORMS}")),
            None => Ok(Self { up: one(both.get("up"))?, down: one(both.get("down"))? }),
        }
    }
}

/// `SITE/SERVICE`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Target {
    pub peer: Name,
    pub service: Name,
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse =
            |(peer, service): (&str, &str)| Some(Self { peer: peer.parse().ok()?, service: service.parse().ok()? });
        let target = text.trim().split_once('/').and_then(parse);
        target.ok_or_else(|| format!("{text:?} is not SITE/SERVICE, such as \"cloud/postgres\""))
    }
}

/// Whom a service or a share admits: `SITE`, or as access rules write it, `site:SITE` or `tag:TAG`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grantee {
    Site(Name),
    Tag(Name),
}

impl Grantee {
    pub fn covers(&self, peer: &str, directory: &Directory) -> bool {
        match self {
            Self::Site(name) => name == peer,
            Self::Tag(tag) => directory.get(peer).is_some_and(|site| site.tags.contains(tag)),
        }
    }
}

impl FromStr for Grantee {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        match text.parse() {
            Ok(Selector::Tag(tag)) => tag.parse().map(Self::Tag),
            Ok(Selector::Site(site)) => site.parse().map(Self::Site),
            _ => text.trim().parse().map(Self::Site),
        }
    }
}

plait_core::deserialize_from_str!(Grantee);

/// A network, or a single address.
pub fn parse_network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| format!("{text:?} is not a network, such as \"192.168.1.0/24\""))?;
    if network != network.trunc() {
        let (whole, host) = (network.trunc(), IpNet::from(network.addr()));
        return Err(format!(
            "{text:?} has host bits set: write \"{whole}\" for the network, or \"{host}\" for the host"
        ));
    }
    Ok(network)
}

/// An address, with the length of its network if that is longer than the address alone.
pub fn parse_address(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let address = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let address = address.map_err(|_| format!("{text:?} is not an address, such as \"10.213.0.2/16\""))?;
    let host = address.addr();
    let edge = host.is_ipv4() && address.prefix_len() < 31 && [address.network(), address.broadcast()].contains(&host);
    if edge || host.is_unspecified() || host.is_multicast() || host.is_loopback() {
        return Err(format!("{text:?} cannot be a site's address: give a host's, such as \"10.213.0.2/16\""));
    }
    Ok(address)
}

pub(super) fn networks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    // Each item is read by itself, so that an error points at it and not at the whole list.
    #[derive(Deserialize)]
    struct Item(#[serde(deserialize_with = "item")] IpNet);
    fn item<'de, D: Deserializer<'de>>(from: D) -> Result<IpNet, D::Error> {
        text(from, parse_network)
    }
    Ok(Vec::deserialize(from)?.into_iter().map(|Item(network)| network).collect())
}

pub(super) fn optional_networks<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<IpNet>>, D::Error> {
    networks(from).map(Some)
}

pub(super) fn addresses<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    Vec::<String>::deserialize(from)?.iter().map(|text| parse_address(text).map_err(D::Error::custom)).collect()
}

/// One, or a list.
pub(super) fn endpoints<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Endpoint>, D::Error> {
    let one = |value: &Value| match value {
        Value::String(text) => text.parse().map_err(D::Error::custom),
        _ => Err(D::Error::custom("write \"HOST:PORT\" in quotes, or a list of those")),
    };
    match Value::deserialize(from)? {
        Value::Array(values) => values.iter().map(one).collect(),
        value => one(&value).map(|endpoint| vec![endpoint]),
    }
}

pub(super) fn socket<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    text(from, |text| {
        let address = text.parse().ok().filter(|address: &SocketAddr| address.port() != 0);
        address.ok_or_else(|| format!("{text:?} is not ADDRESS:PORT, such as \"127.0.0.1:9743\" or \"[::]:7443\""))
    })
}

pub(super) fn optional_socket<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    socket(from).map(Some)
}

pub(super) fn default_interface() -> Option<String> {
    Some("plait0".into())
}

pub(super) fn interface<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(from)? {
        Value::Boolean(wanted) => Ok(default_interface().filter(|_| wanted)),
        Value::String(name) if name.trim().eq_ignore_ascii_case("false") => {
            Err(D::Error::custom("for no interface, write false without quotes"))
        }
        Value::String(name) => interface_name(name.trim()).map(Some).map_err(D::Error::custom),
        _ => Err(D::Error::custom("write an interface's name, such as \"plait0\", or false")),
    }
}

pub(super) fn bind<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Bind>, D::Error> {
    text(from, |text| text.parse().map(Bind::Address).or_else(|_| interface_name(text).map(Bind::Interface))).map(Some)
}

pub(super) fn workers<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    let count = match Value::deserialize(from)? {
        Value::String(text) if is_auto(&text) => return Ok(None),
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_integer().and_then(|count| count.try_into().ok()),
    };
    let count = count.filter(|count| (1..=MAX_WORKERS).contains(count));
    count.map(Some).ok_or_else(|| D::Error::custom(format!("workers is \"auto\", or a number from 1 to {MAX_WORKERS}")))
}

pub(super) fn transport<'de, D: Deserializer<'de>>(from: D) -> Result<Transport, D::Error> {
    text(from, |text| match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Transport::Auto),
        "udp" => Ok(Transport::Udp),
        "tcp" => Ok(Transport::Tcp),
        _ => Err(format!("{text:?} is not \"auto\", \"udp\" or \"tcp\"")),
    })
}

/// What Linux accepts, less `%`, which it would take for a pattern.
fn interface_name(name: &str) -> Result<String, String> {
    let plain = name.chars().all(|c| c.is_ascii_graphic() && !"/:%".contains(c));
    if plain && (1..libc::IFNAMSIZ).contains(&name.len()) && ![".", ".."].contains(&name) {
        return Ok(name.to_owned());
    }
    Err(format!("{name:?} is not an interface's name: that has 1 to 15 characters, and no space, '/', ':' or '%'"))
}

fn is_auto(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("auto")
}

fn text<'de, D: Deserializer<'de>, T>(from: D, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, D::Error> {
    parse(String::deserialize(from)?.trim()).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_endpoint_names_its_interface() {
        let endpoint: Endpoint = " [FE80::0:1%wan0.7]:7443".parse().unwrap();
        assert_eq!((&*endpoint, endpoint.address()), ("[fe80::1%wan0.7]:7443", "[fe80::1]:7443".parse().ok()));
        for bad in ["[2001:db8::1%wan0]:7443", "[fe80::1%]:7443", "[fe80::1%a b]:7443", "[fe80::1%wan0]:0"] {
            assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
        }
    }
}
