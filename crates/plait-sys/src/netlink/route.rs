//! Routes in the tunnel's table.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::{
    AddressFamily,
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteScope, RouteType},
};

use super::{Netlink, PROTOCOL, family, to_io, unless};

/// Sorted by target first, which is the order to add them in: no moment then captures or leaks anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub target: Target,
    pub network: IpNet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// Leaves the network to the tables that follow.
    Throw,
    /// Stands behind the tunnel's route, and outlives the interface.
    Unreachable,
    Tunnel,
}

impl Netlink {
    pub async fn routes(&self) -> io::Result<BTreeSet<Route>> {
        let mut routes = BTreeSet::new();
        self.each_route(Some(self.table), |message| routes.extend(self.parse(message))).await?;
        Ok(routes)
    }

    /// Visits the routes of one table, or of all.
    pub(super) async fn each_route(&self, table: Option<u32>, mut visit: impl FnMut(&RouteMessage)) -> io::Result<()> {
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            request.attributes.extend(table.map(RouteAttribute::Table));
            let mut dump = std::pin::pin!(self.handle.route().get(request).execute());
            while let Some(message) = dump.next().await {
                match message.map_err(to_io) {
                    Ok(message) => visit(&message),
                    // A table does not exist until it has a route.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    pub async fn add_route(&self, route: Route) -> io::Result<()> {
        self.handle.route().add(self.route_message(route)).replace().execute().await.map_err(to_io)
    }

    pub async fn remove_route(&self, route: Route) -> io::Result<()> {
        unless(libc::ESRCH, self.handle.route().del(self.route_message(route)).execute().await)
    }

    fn route_message(&self, Route { target, network }: Route) -> RouteMessage {
        let (kind, scope, metric) = match target {
            Target::Throw => (RouteType::Throw, RouteScope::Universe, 10),
            // The kernel looks for a new route's gateway among link-scoped routes alone. A peer may be one; a LAN's router
            // that a peer's network covers must not be taken for one.
            Target::Tunnel if network.prefix_len() == network.max_prefix_len() => {
                (RouteType::Unicast, RouteScope::Link, 100)
            }
            Target::Tunnel => (RouteType::Unicast, RouteScope::Universe, 100),
            Target::Unreachable => (RouteType::Unreachable, RouteScope::Universe, 1000),
        };
        let mut message = RouteMessage::default();
        message.header.address_family = family(network.addr());
        message.header.destination_prefix_length = network.prefix_len();
        (message.header.protocol, message.header.kind, message.header.scope) = (PROTOCOL.into(), kind, scope);
        message.attributes = vec![
            RouteAttribute::Table(self.table),
            RouteAttribute::Destination(network.network().into()),
            RouteAttribute::Priority(metric),
        ];
        message.attributes.extend((target == Target::Tunnel).then_some(RouteAttribute::Oif(self.index)));
        message
    }

    fn parse(&self, message: &RouteMessage) -> Option<Route> {
        let header = &message.header;
        let target = match header.kind {
            _ if table(message) != self.table || u8::from(header.protocol) != PROTOCOL => return None,
            RouteType::Throw => Target::Throw,
            RouteType::Unreachable => Target::Unreachable,
            RouteType::Unicast => Target::Tunnel,
            _ => return None,
        };
        Some(Route { target, network: destination(message)? })
    }
}

pub(super) fn destination(message: &RouteMessage) -> Option<IpNet> {
    let address = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(IpAddr::V4(*address)),
        RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => None,
    });
    let everything = match message.header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    IpNet::new(address.unwrap_or(everything), message.header.destination_prefix_length).ok()
}

pub(super) fn table(message: &RouteMessage) -> u32 {
    let wide = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Table(table) => Some(*table),
        _ => None,
    });
    wide.unwrap_or(message.header.table.into())
}
