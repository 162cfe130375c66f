//! Whether this host passes packets on to the networks behind it.

use std::{fmt, fs, net::IpAddr, net::UdpSocket, path::Path};

use ipnet::IpNet;

use crate::config::{Config, ListedRoute};

/// A sysctl that is off, and a network that needs it.
pub struct Fault {
    pub key: &'static str,
    pub network: IpNet,
}

/// The networks whose packets this host passes on.
pub fn networks(config: &Config) -> Vec<IpNet> {
    let is_own = |route: &IpNet| route.prefix_len() == route.max_prefix_len() && is_local(route.addr());
    let listed = ListedRoute::join(config.site.routes.iter().copied(), &config.site.mappings);
    let behind = listed.iter().map(ListedRoute::real).filter(|route| !is_own(route));
    let through = config.peers.iter().filter(|_| config.site.transit).flat_map(|peer| &peer.routes);
    behind.chain(through.copied()).filter(|_| config.site.interface.is_some()).collect()
}

pub fn faults(networks: &[IpNet]) -> Vec<Fault> {
    let check = |(is_ipv4, key): (bool, &'static str)| {
        let network = *networks.iter().find(|network| network.addr().is_ipv4() == is_ipv4)?;
        (sysctl(&key.replace('.', "/")) == Some(0)).then_some(Fault { key, network })
    };
    [(true, "net.ipv4.ip_forward"), (false, "net.ipv6.conf.all.forwarding")].into_iter().filter_map(check).collect()
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is 0, so this host passes nothing on to {}", self.key, self.network)
    }
}

pub fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

pub fn sysctl(path: &str) -> Option<u64> {
    fs::read_to_string(Path::new("/proc/sys").join(path)).ok()?.trim().parse().ok()
}
