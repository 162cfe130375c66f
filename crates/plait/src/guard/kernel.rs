//! Brings the kernel's addresses, routes and rules in line with what the site wants.

use std::{collections::BTreeSet, io};

use futures_util::Stream;
use ipnet::IpNet;
use plait_sys::netlink::{Family, Host, Netlink, Route, Rule, Rules, Target};

use crate::api::{Warning, WarningKind};

pub struct Kernel {
    netlink: Netlink,
    /// The tunnel's addresses that are this site's to remove. Any that the user adds are left alone.
    addresses: Vec<IpNet>,
    host: Host,
    routes: BTreeSet<Route>,
    rules: Rules,
    address_faults: Vec<Warning>,
}

impl Kernel {
    /// `index` is the interface's, if this process has made it.
    pub async fn open(interface: &str, index: Option<u32>) -> io::Result<Self> {
        let (netlink, (addresses, host, routes, rules, address_faults)) =
            (Netlink::open(interface, index)?, Default::default());
        let mut kernel = Self { netlink, addresses, host, routes, rules, address_faults };
        if index.is_some() {
            kernel.netlink.prepare();
        }
        kernel.read().await?;
        // The kernel has given it a link-local address, which is not wanted.
        kernel.addresses = kernel.host.tunnel.clone().unwrap_or_default();
        Ok(kernel)
    }

    /// After a takeover, only the addresses that the earlier process gave the interface are this site's to remove.
    pub fn inherit_addresses(&mut self, addresses: Vec<IpNet>) {
        self.addresses = addresses;
    }

    pub fn monitor(&self) -> io::Result<impl Stream<Item = ()> + Unpin + use<>> {
        self.netlink.monitor()
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter()
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Reads what the kernel really has, and gives the interface its addresses.
    pub async fn refresh(&mut self, wanted: &[IpNet]) -> io::Result<()> {
        self.netlink.bring_up().await?;
        for address in self.addresses.iter().filter(|address| !wanted.contains(address)) {
            // It may have gone already.
            _ = self.netlink.remove_address(*address).await;
        }
        self.addresses = wanted.to_vec();
        self.address_faults.clear();
        self.read().await?;
        let present = self.host.tunnel.get_or_insert_default();
        for address in wanted {
            if present.contains(address) {
                continue;
            }
            match self.netlink.add_address(*address).await {
                Ok(()) => present.push(*address),
                Err(error) => self.address_faults.push(fault(
                    format!("add the address {address}"),
                    Family::of(address.addr()),
                    &error,
                )),
            }
        }
        Ok(())
    }

    /// Adds before it removes, so that nothing leaks between the two. Returns what could not be done.
    pub async fn apply(&mut self, routes: &BTreeSet<Route>, rules: &BTreeSet<Rule>) -> Vec<Warning> {
        let mut faults = self.address_faults.clone();
        for rule in rules - &self.rules.own {
            match self.netlink.add_rule(rule).await {
                Ok(()) => drop(self.rules.own.insert(rule)),
                // Where there is no IPv6, there is none to guard.
                Err(error) if lacks_ipv6(rule.family, &error) => {}
                Err(error) => faults.push(fault("add a routing rule".into(), rule.family, &error)),
            }
        }
        for route in routes - &self.routes {
            let family = Family::of(route.network.addr());
            match self.netlink.add_route(route).await {
                Ok(()) => drop(self.routes.insert(route)),
                Err(error) if lacks_ipv6(family, &error) && route.target != Target::Tunnel => {}
                Err(error) => faults.push(fault(format!("route {}", route.network), family, &error)),
            }
        }
        for route in (&self.routes - routes).into_iter().rev() {
            match self.netlink.remove_route(route).await {
                Ok(()) => drop(self.routes.remove(&route)),
                Err(error) => faults.push(fault(
                    format!("remove the route to {}", route.network),
                    Family::of(route.network.addr()),
                    &error,
                )),
            }
        }
        for rule in (&self.rules.own - rules).into_iter().rev() {
            match self.netlink.remove_rule(rule).await {
                Ok(()) => drop(self.rules.own.remove(&rule)),
                Err(error) => faults.push(fault("remove a routing rule".into(), rule.family, &error)),
            }
        }
        faults.dedup();
        faults
    }

    async fn read(&mut self) -> io::Result<()> {
        (self.host, self.routes, self.rules) =
            (self.netlink.host().await?, self.netlink.routes().await?, self.netlink.rules().await?);
        Ok(())
    }
}

fn lacks_ipv6(family: Family, error: &io::Error) -> bool {
    family == Family::V6
        && [libc::EACCES, libc::EAFNOSUPPORT, libc::EOPNOTSUPP].map(Some).contains(&error.raw_os_error())
}

/// A host that has turned IPv6 off does not expect it to be carried.
fn fault(attempt: String, family: Family, error: &io::Error) -> Warning {
    match lacks_ipv6(family, error) {
        true => Warning::new(WarningKind::Route, format!("cannot {attempt}: IPv6 is off on this host")),
        false => Warning::new(WarningKind::Kernel, format!("cannot {attempt}: {error}")),
    }
}
