//! Brings the kernel's addresses, routes and rules in line with what the site wants.

use std::{collections::BTreeSet, io};

use futures_util::Stream;
use ipnet::IpNet;
use plait_control::routing::{Plan, Routing};
use plait_sys::netlink::{Bypass, Family, Netlink, Route, Rule, Target, Transport};

const DNS: u16 = 53;

pub struct Kernel {
    netlink: Netlink,
    /// The port that the site listens on.
    port: Option<u16>,
    /// The tunnel's addresses that are this site's to remove. Any that the user adds are left alone.
    addresses: Vec<IpNet>,
    /// The addresses of the host's other interfaces.
    attached: Vec<IpNet>,
    routes: BTreeSet<Route>,
    rules: BTreeSet<Rule>,
    address_faults: Vec<String>,
}

impl Kernel {
    pub async fn open(interface: &str, index: u32, port: Option<u16>) -> io::Result<Self> {
        let netlink = Netlink::open(interface, index)?;
        netlink.prepare();
        // The kernel has given it a link-local address, which is not wanted.
        let addresses = netlink.addresses().await?.tunnel;
        let (routes, rules) = Default::default();
        Ok(Self { netlink, port, addresses, attached: Vec::new(), routes, rules, address_faults: Vec::new() })
    }

    pub fn monitor(&self) -> io::Result<impl Stream<Item = ()> + Unpin + use<>> {
        self.netlink.monitor()
    }

    /// Gives the interface its addresses, and reads what the kernel really has.
    pub async fn refresh(&mut self, wanted: &[IpNet]) -> io::Result<()> {
        self.netlink.bring_up().await?;
        for address in self.addresses.iter().filter(|address| !wanted.contains(address)) {
            // It may have gone already.
            _ = self.netlink.remove_address(*address).await;
        }
        self.addresses = wanted.to_vec();
        self.address_faults.clear();
        let found = self.netlink.addresses().await?;
        for address in wanted.iter().filter(|address| !found.tunnel.contains(address)) {
            if let Err(error) = self.netlink.add_address(*address).await {
                self.address_faults.push(format!("cannot add the address {address}: {}", cause(*address, &error)));
            }
        }
        // The host's own addresses are in the local table, which comes first anyway.
        self.attached = found.others.into_iter().filter(|own| own.prefix_len() < own.max_prefix_len()).collect();
        (self.routes, self.rules) = (self.netlink.routes().await?, self.netlink.rules().await?);
        Ok(())
    }

    /// Adds before it removes, so that nothing leaks between the two. Returns what could not be done.
    pub async fn apply(&mut self, routing: &Routing) -> Vec<String> {
        let plan = routing.plan(&self.attached);
        let (routes, rules) = (routes(&plan), rules(&plan, self.port));
        let mut faults = [plan.warnings, self.address_faults.clone()].concat();
        for rule in &rules - &self.rules {
            match self.netlink.add_rule(rule).await {
                Ok(()) => drop(self.rules.insert(rule)),
                Err(error) => faults.push(format!("cannot add a routing rule: {error}")),
            }
        }
        for route in &routes - &self.routes {
            match self.netlink.add_route(route).await {
                Ok(()) => drop(self.routes.insert(route)),
                Err(error) => faults.push(format!("cannot route {}: {}", route.network, cause(route.network, &error))),
            }
        }
        for route in (&self.routes - &routes).into_iter().rev() {
            match self.netlink.remove_route(route).await {
                Ok(()) => drop(self.routes.remove(&route)),
                Err(error) => faults.push(format!("cannot remove the route to {}: {error}", route.network)),
            }
        }
        for rule in (&self.rules - &rules).into_iter().rev() {
            match self.netlink.remove_rule(rule).await {
                Ok(()) => drop(self.rules.remove(&rule)),
                Err(error) => faults.push(format!("cannot remove a routing rule: {error}")),
            }
        }
        faults.dedup();
        faults
    }
}

fn cause(network: IpNet, error: &io::Error) -> String {
    let no_ipv6 = [libc::EACCES, libc::EAFNOSUPPORT, libc::EOPNOTSUPP].map(Some).contains(&error.raw_os_error());
    if no_ipv6 && network.addr().is_ipv6() { "IPv6 is off on this host".into() } else { error.to_string() }
}

fn routes(plan: &Plan) -> BTreeSet<Route> {
    let route = |target| move |network: &IpNet| Route { target, network: *network };
    let up = plan.tunnelled.iter().filter(|(_, up)| **up).map(|(network, _)| network);
    let guards = plan.tunnelled.keys().map(route(Target::Unreachable));
    plan.excluded.iter().map(route(Target::Throw)).chain(guards).chain(up.map(route(Target::Tunnel))).collect()
}

fn rules(plan: &Plan, port: Option<u16>) -> BTreeSet<Rule> {
    let mut rules = BTreeSet::new();
    for family in plan.tunnelled.keys().map(|network| Family::of(network.addr())).collect::<BTreeSet<_>>() {
        rules.extend([Rule::GotoTarget(family), Rule::Bypass(family, Bypass::Marked), Rule::Lookup(family)]);
        for transport in [Transport::Tcp, Transport::Udp] {
            let endpoints = plan.endpoints.iter().filter(|endpoint| Family::of(endpoint.ip()) == family);
            let bypasses = (endpoints.map(|endpoint| Bypass::To(transport, (endpoint.ip(), endpoint.port()).into())))
                .chain(port.map(|port| Bypass::FromPort(transport, port)))
                .chain(plan.bypass_dns.then_some(Bypass::ToPort(transport, DNS)));
            rules.extend(bypasses.map(|bypass| Rule::Bypass(family, bypass)));
        }
    }
    rules
}
