//! The tunnel's addresses, routes and rules, and the host's own, over netlink.
//!
//! Routes go in a table of their own. Everything carries Plait's protocol number and that table's, so what an earlier
//! process left can be found again.

mod host;
mod route;
mod rule;

use std::{fs, io, net::IpAddr};

use futures_util::{Stream, StreamExt};
use ipnet::IpNet;
use rtnetlink::{
    Handle, LinkUnspec, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    },
    sys::AsyncSocket,
};

pub use self::{
    host::{Address, Host, Interface},
    route::{Route, Target},
    rule::{Action, Family, ForeignRule, Rule, Rules, Selector, Transport},
};

/// The protocol number of Plait's routes and rules.
pub const PROTOCOL: u8 = 112;
/// The firewall mark of outer packets, in the lowest byte. It has none of the bits that Kubernetes, Calico, Cilium or Tailscale test.
pub const MARK: u32 = 0x70;
const FIRST_TABLE: u32 = 7443;

/// The routing table of an interface: 7443 for plait0, 7444 for plait1, and a hash of any other name.
pub fn table_of(interface: &str) -> u32 {
    match interface.strip_prefix("plait").and_then(|number| number.parse::<u8>().ok()) {
        Some(number) => FIRST_TABLE + u32::from(number),
        None => {
            let hash = interface.bytes().fold(0_u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
            FIRST_TABLE * 1_000 + hash % 1_000
        }
    }
}

/// One tunnel interface and its routing table.
pub struct Netlink {
    handle: Handle,
    /// What the kernel's notices name as their cause, when that was a request from here.
    port: u32,
    interface: String,
    /// Zero while there is no such interface, and so no route into it.
    index: u32,
    table: u32,
}

impl Netlink {
    /// Needs a tokio runtime.
    pub fn open(interface: &str, index: Option<u32>) -> io::Result<Self> {
        check_release(&rustix::system::uname().release().to_string_lossy())?;
        let (mut connection, handle, _) = rtnetlink::new_connection()?;
        let socket = connection.socket_mut().socket_mut();
        // Lets the kernel filter a dump by table. One before 4.20 sends every table, which is only slower.
        _ = socket.set_netlink_get_strict_chk(true);
        let port = socket.bind_auto()?.port_number();
        tokio::spawn(connection);
        Ok(Self {
            handle,
            port,
            interface: interface.to_owned(),
            index: index.unwrap_or(0),
            table: table_of(interface),
        })
    }

    /// Yields whenever someone may have undone this site's work, or [`Netlink::host`] or [`Netlink::rules`] may have changed.
    pub fn monitor(&self) -> io::Result<impl Stream<Item = ()> + Unpin + use<>> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule, Link};
        let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule];
        let (connection, _, messages) = rtnetlink::new_multicast_connection(&groups)?;
        tokio::spawn(connection);
        let (port, table, index) = (self.port, self.table, self.index);
        Ok(messages.filter_map(move |(message, _)| {
            let matters = match message.payload {
                NetlinkPayload::InnerMessage(
                    RouteNetlinkMessage::NewRoute(route) | RouteNetlinkMessage::DelRoute(route),
                ) => {
                    let enters = host::hops(&route).any(|(interface, _)| interface == index);
                    message.header.port_number != port
                        && (route::table(&route) == table || host::is_default(&route) || enters)
                }
                // A link, an address or a rule, or else the socket overflowed.
                _ => true,
            };
            std::future::ready(matters.then_some(()))
        }))
    }

    /// Sets the interface up for a tunnel: no redirects, and no IPv6 chatter of the kernel's own.
    ///
    /// `gso_max_segs` must stay at its default: the kernel cuts a forwarded frame that exceeds it into single packets.
    pub fn prepare(&self) {
        for (family, key) in [
            ("ipv4", "send_redirects"),
            ("ipv4", "accept_redirects"),
            ("ipv6", "accept_redirects"),
            ("ipv6", "accept_ra"),
            ("ipv6", "autoconf"),
            ("ipv6", "router_solicitations"),
        ] {
            self.set(family, key, "0");
        }
        self.set("ipv6", "addr_gen_mode", "1");
    }

    /// A host may lack IPv6, and a container may not write these; the tunnel works without them.
    fn set(&self, family: &str, key: &str, value: &str) {
        let path = format!("/proc/sys/net/{family}/conf/{}/{key}", self.interface);
        if let Err(error) = fs::write(&path, value) {
            tracing::debug!("cannot set {path}: {error}");
        }
    }

    pub async fn bring_up(&self) -> io::Result<()> {
        self.handle.link().set(LinkUnspec::new_with_index(self.index).up().build()).execute().await.map_err(to_io)
    }

    pub async fn add_address(&self, address: IpNet) -> io::Result<()> {
        let mut request = self.handle.address().add(self.index, address.addr(), address.prefix_len()).replace();
        *request.message_mut() = self.address_message(address);
        request.execute().await.map_err(to_io)
    }

    pub async fn remove_address(&self, address: IpNet) -> io::Result<()> {
        self.handle.address().del(self.address_message(address)).execute().await.map_err(to_io)
    }

    fn address_message(&self, address: IpNet) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = family(address.addr());
        message.header.prefix_len = address.prefix_len();
        message.header.index = self.index;
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes = vec![AddressAttribute::Local(address.addr()), AddressAttribute::Address(address.addr())];
        message
    }
}

/// An older kernel would take the rules without their ports, and so let other traffic round the tunnel.
fn check_release(release: &str) -> io::Result<()> {
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    match numbers[..] < [4, 17][..] {
        true => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("the tunnel needs Linux 4.17, and this is {release}"),
        )),
        false => Ok(()),
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn to_io(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

/// Counts as success a failure that says the work was already done.
fn unless(done: i32, result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    result.map_err(to_io).or_else(|error| if error.raw_os_error() == Some(done) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interfaces_table_never_changes() {
        assert_eq!(["plait0", "plait3", "wan"].map(table_of), [7443, 7446, 7_443_476]);
    }

    #[test]
    fn a_kernel_without_ports_in_its_rules_is_refused() {
        let releases = ["3.10.0-1160.el7.x86_64", "4.9.0", "4.17-rc1", "4.18.0-553.el8", "6.1.0+"];
        assert_eq!(releases.map(|release| check_release(release).is_ok()), [false, false, true, true, true]);
    }
}
