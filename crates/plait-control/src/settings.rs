//! What the control plane needs of plait.toml.

use std::{fmt, str::FromStr, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use plait_core::api::{Bind, Transport};
use plait_core::policy::translate::Mapping;
use plait_core::units::Rate;
use plait_crypto::Cipher;
use url::Url;

use crate::routing::Networks;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    /// Whether the site [follows](Settings::follow) the directory.
    pub managed: bool,
    /// Inside the tunnel, each with its network's length.
    pub addresses: Vec<IpNet>,
    /// The site's own addresses, each as a host route, and the networks behind it.
    pub local: Vec<IpNet>,
    /// The real addresses of some of those.
    pub mappings: Vec<Mapping>,
    /// Networks that never go through the tunnel; `None` if the file does not say.
    pub outside: Option<Vec<IpNet>>,
    pub unconfirmed: Unconfirmed,
    /// Whether it has no tunnel interface, and so carries only streams.
    pub no_interface: bool,
    /// Whether it is the authority, or the directory makes it a further hub.
    pub is_hub: bool,
    pub transit: bool,
    /// Whether members that talk get direct links; `None` leaves that to the directory.
    pub mesh: Option<bool>,
    /// Every network in the directory, if there is a mesh or a further hub.
    pub listed: Networks,
    pub rate: Option<Rate>,
    pub failback_after: Duration,
    pub rekey_after: Duration,
    pub min_cipher: Cipher,
    pub peers: Vec<PeerSettings>,
}

/// The networks that the directory has added since the authority last answered.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unconfirmed {
    pub networks: Vec<IpNet>,
    /// Whether they have been taken back.
    pub withdrawn: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerSettings {
    pub name: String,
    pub routes: Vec<IpNet>,
    pub learn: Vec<IpNet>,
    /// What may pass to and from it, though it gets no route.
    pub permit: Vec<IpNet>,
    /// As the directory says.
    pub is_hub: bool,
    /// On a hub: this site's own networks that the peer has too.
    pub shared: Vec<IpNet>,
    pub preference: u32,
    /// Empty if only the peer dials.
    pub paths: Vec<PathSettings>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PathSettings {
    pub name: String,
    /// `HOST:PORT`.
    pub endpoint: String,
    /// Further endpoints that the directory lists for the peer.
    pub alternates: Vec<String>,
    /// Those that it no longer lists, which serve only while no listed one answers.
    pub fallbacks: Vec<String>,
    pub bind: Option<Bind>,
    pub proxy: Option<Proxy>,
    pub transport: Transport,
    /// From the dialler; `None` is "auto".
    pub up: Option<Rate>,
    pub down: Option<Rate>,
    pub channels: Option<Vec<String>>,
    pub metered: bool,
}

impl Settings {
    /// What the host must keep out of the tunnel.
    pub(crate) fn local_and_real(&self) -> Vec<IpNet> {
        self.local.iter().copied().chain(self.mappings.iter().map(|mapping| mapping.real)).collect()
    }

    pub(crate) fn permitted(&self) -> Vec<IpNet> {
        self.peers.iter().flat_map(|peer| &peer.permit).copied().collect()
    }

    /// Whether members have a choice of hubs, as this site sees it.
    pub(crate) fn has_several_hubs(&self) -> bool {
        self.peers.iter().filter(|peer| peer.is_hub).nth(usize::from(!self.is_hub)).is_some()
    }

    pub(crate) fn binds(&self) -> Vec<Bind> {
        self.peers.iter().flat_map(|peer| &peer.paths).filter_map(|path| path.bind.clone()).collect()
    }
}

impl PathSettings {
    /// The `HOST:PORT` that this site connects to. Behind a proxy, the endpoint's name is the proxy's to resolve.
    pub fn first_hop(&self) -> &str {
        self.proxy.as_ref().map_or(&self.endpoint, |proxy| &proxy.address)
    }

    /// Whether connections are made in the same way on both.
    pub(crate) fn dials_like(&self, other: &Self) -> bool {
        (&self.endpoint, &self.bind, &self.proxy) == (&other.endpoint, &other.bind, &other.proxy)
    }
}

/// An HTTP proxy, from `http://[USER:PASSWORD@]HOST[:PORT]`.
#[derive(Clone, PartialEq)]
pub struct Proxy {
    pub(crate) address: String,
    /// In base 64, as Basic authentication wants them.
    pub(crate) credentials: Option<String>,
}

/// It does not quote the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("a proxy is written \"http://HOST:PORT\" or \"http://USER:PASSWORD@HOST:PORT\"")]
pub struct InvalidProxy;

impl Proxy {
    /// Masks the password in a line that may hold a proxy's URL, valid or not. The line keeps its length.
    pub fn hide_password(line: &str) -> String {
        let Some((start, end)) = line.rsplit_once('@') else { return line.to_owned() };
        let Some((kept, password)) = start.rsplit_once(':') else { return line.to_owned() };
        format!("{kept}:{}@{end}", "*".repeat(password.chars().count()))
    }
}

impl FromStr for Proxy {
    type Err = InvalidProxy;

    fn from_str(text: &str) -> Result<Self, InvalidProxy> {
        let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http").ok_or(InvalidProxy)?;
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or(InvalidProxy)?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let credentials = (pair != ":").then(|| BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>()));
        Ok(Self { address: format!("{host}:{port}"), credentials })
    }
}

plait_core::deserialize_from_str!(Proxy);

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxys_credentials_are_decoded_and_never_shown() {
        let proxy: Proxy = "http://ann:p%40ss@[2001:db8::1]:3128".parse().unwrap();
        assert_eq!(proxy.credentials, Some(BASE64_STANDARD.encode("ann:p@ss")));
        assert_eq!(format!("{proxy:?}"), "http://[2001:db8::1]:3128");
        assert_eq!("http://proxy".parse::<Proxy>().unwrap(), Proxy { address: "proxy:80".into(), credentials: None });
        assert!("socks5://proxy:1080".parse::<Proxy>().is_err());
    }
}
