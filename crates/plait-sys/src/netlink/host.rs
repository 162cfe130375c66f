//! The host's own interfaces.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
};

use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::{
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::{LinkAttribute, LinkFlags},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
};

use super::{Netlink, PROTOCOL, route::destination, to_io};

const MAX_NEXT_HOPS: usize = 65_536;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    /// The addresses on the tunnel's interface; `None` if there is no such interface.
    pub tunnel: Option<Vec<IpNet>>,
    /// The others.
    pub interfaces: Vec<Interface>,
    /// Other programs' routes into the tunnel that name a gateway, lowest metric first.
    pub next_hops: Vec<(IpNet, IpAddr)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Interface {
    pub name: String,
    /// Up, and with a carrier.
    pub is_up: bool,
    pub is_loopback: bool,
    pub addresses: Vec<Address>,
    /// Whether a default route, in any table, leaves by it.
    pub has_default_route: bool,
    /// The gateways of those routes.
    pub gateways: BTreeSet<IpAddr>,
    /// Whether any route through a gateway leaves by it.
    pub has_router: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Address {
    pub own: IpAddr,
    /// What it connects the host to: its subnet, or the other end of a point-to-point link.
    pub network: IpNet,
    /// Whether it has a lifetime, as one from DHCP or a router advertisement does.
    pub is_leased: bool,
}

impl Netlink {
    pub async fn host(&self) -> io::Result<Host> {
        let mut interfaces = BTreeMap::<u32, Interface>::new();
        let mut links = std::pin::pin!(self.handle.link().get().execute());
        while let Some(link) = links.try_next().await.map_err(to_io)? {
            let interface = interfaces.entry(link.header.index).or_default();
            interface.is_up = link.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
            interface.is_loopback = link.header.flags.contains(LinkFlags::Loopback);
            for attribute in link.attributes {
                if let LinkAttribute::IfName(name) = attribute {
                    interface.name = name;
                }
            }
        }
        let mut addresses = std::pin::pin!(self.handle.address().get().execute());
        while let Some(message) = addresses.try_next().await.map_err(to_io)? {
            interfaces.entry(message.header.index).or_default().addresses.extend(address(&message));
        }
        let mut next_hops = Vec::new();
        self.each_route(None, |route| {
            note_route(route, &mut interfaces);
            let gateways = hops(route).filter(|(index, _)| *index == self.index).filter_map(|(_, gateway)| gateway);
            let hops = gateways.filter_map(|gateway| Some((metric(route), destination(route)?, gateway)));
            next_hops.extend(hops.take(MAX_NEXT_HOPS - next_hops.len()));
        })
        .await?;
        next_hops.sort();
        let next_hops = next_hops.into_iter().map(|(_, network, gateway)| (network, gateway)).collect();

        let mut interfaces: Vec<_> = interfaces.into_values().collect();
        let tunnel = interfaces.extract_if(.., |interface| interface.name == self.interface).next();
        let with_length = |address: &Address| IpNet::new(address.own, address.network.prefix_len()).ok();
        Ok(Host {
            tunnel: tunnel.map(|tunnel| tunnel.addresses.iter().filter_map(with_length).collect()),
            interfaces,
            next_hops,
        })
    }
}

/// A half counts too, since a pair of them is the usual way to override a default route.
pub(super) fn is_default(route: &RouteMessage) -> bool {
    route.header.destination_prefix_length <= 1
}

fn address(message: &AddressMessage) -> Option<Address> {
    let (mut own, mut connected) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => own = Some(*address),
            AddressAttribute::Address(address) => connected = Some(*address),
            _ => {}
        }
    }
    let network = IpNet::new(connected.or(own)?, message.header.prefix_len).ok()?.trunc();
    let is_leased = !message.header.flags.contains(AddressHeaderFlags::Permanent);
    Some(Address { own: own.or(connected)?, network, is_leased })
}

fn note_route(route: &RouteMessage, interfaces: &mut BTreeMap<u32, Interface>) {
    for (index, gateway) in hops(route) {
        let Some(interface) = interfaces.get_mut(&index) else { continue };
        interface.has_router |= gateway.is_some();
        interface.has_default_route |= is_default(route);
        interface.gateways.extend(gateway.filter(|_| is_default(route)));
    }
}

/// The interfaces and gateways of another program's route.
pub(super) fn hops(route: &RouteMessage) -> impl Iterator<Item = (u32, Option<IpAddr>)> {
    let gateway = |attributes: &[RouteAttribute]| {
        attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(address)) => Some(IpAddr::V4(*address)),
            RouteAttribute::Gateway(RouteAddress::Inet6(address)) => Some(IpAddr::V6(*address)),
            _ => None,
        })
    };
    let counts = route.header.kind == RouteType::Unicast && u8::from(route.header.protocol) != PROTOCOL;
    route.attributes.iter().filter(move |_| counts).flat_map(move |attribute| match attribute {
        RouteAttribute::Oif(index) => vec![(*index, gateway(&route.attributes))],
        RouteAttribute::MultiPath(hops) => {
            hops.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))).collect()
        }
        _ => Vec::new(),
    })
}

fn metric(route: &RouteMessage) -> Option<u32> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Priority(metric) => Some(*metric),
        _ => None,
    })
}
