//! A host's interfaces, addresses and routes. Addresses and networks are text, such as "192.0.2.1/24".

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute, LinkMessage};
use rtnetlink::{Handle, LinkBridge, LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::Host;

impl Host {
    pub fn add_address(&self, interface: &str, address: &str) -> Result<()> {
        self.netlink(&format!("add {address} to {interface}"), async |netlink| {
            let address: IpNet = address.parse()?;
            let index = find(&netlink, interface).await?.header.index;
            Ok(netlink.address().add(index, address.addr(), address.prefix_len()).execute().await?)
        })
    }

    pub fn remove_address(&self, interface: &str, address: &str) -> Result<()> {
        self.netlink(&format!("remove {address} from {interface}"), async |netlink| {
            let address: IpNet = address.parse()?;
            let index = find(&netlink, interface).await?.header.index;
            let matching = netlink.address().get().set_link_index_filter(index).set_address_filter(address.addr());
            let mut found: Vec<_> = matching.execute().try_collect().await?;
            Ok(netlink.address().del(found.pop().context("no such address")?).execute().await?)
        })
    }

    /// Adds a route to `network` through `gateway`, or replaces it. The default route is "0.0.0.0/0" or "::/0".
    pub fn add_route(&self, network: &str, gateway: &str) -> Result<()> {
        self.netlink(&format!("route {network} through {gateway}"), async |netlink| {
            let network: IpNet = network.parse()?;
            let route =
                RouteMessageBuilder::<IpAddr>::new().destination_prefix(network.addr(), network.prefix_len())?;
            Ok(netlink.route().add(route.gateway(gateway.parse()?)?.build()).replace().execute().await?)
        })
    }

    pub fn set_mtu(&self, interface: &str, mtu: u32) -> Result<()> {
        self.change(interface, &format!("set an MTU of {mtu} on"), |link| link.mtu(mtu))
    }

    pub fn set_up(&self, interface: &str, up: bool) -> Result<()> {
        self.change(interface, "change the state of", |link| if up { link.up() } else { link.down() })
    }

    /// Bytes that `interface` has sent, link headers included.
    pub fn sent_bytes(&self, interface: &str) -> Result<u64> {
        self.netlink(&format!("read the counters of {interface}"), async |netlink| {
            let sent = find(&netlink, interface).await?.attributes.into_iter().find_map(|attribute| match attribute {
                LinkAttribute::Stats64(counters) => Some(counters.tx_bytes),
                _ => None,
            });
            sent.context("the kernel gave none")
        })
    }

    pub(crate) fn add_veth(&self, interface: &str, other: &Host, other_interface: &str) -> Result<()> {
        let far_end = LinkUnspec::new_with_name(other_interface).setns_by_fd(other.namespace()?.as_raw_fd()).build();
        let pair = LinkVeth::new(interface, other_interface).set_info_data(InfoData::Veth(InfoVeth::Peer(far_end)));
        let pair = pair.build();
        self.netlink(&format!("add the veth {interface}"), async |netlink| {
            Ok(netlink.link().add(pair).execute().await?)
        })
    }

    pub(crate) fn add_bridge(&self, bridge: &str) -> Result<()> {
        self.netlink(&format!("add the bridge {bridge}"), async |netlink| {
            Ok(netlink.link().add(LinkBridge::new(bridge).mcast_snooping(false).build()).execute().await?)
        })
    }

    pub(crate) fn add_to_bridge(&self, bridge: &str, interface: &str) -> Result<()> {
        let index = self.netlink("find the bridge", async |netlink| Ok(find(&netlink, bridge).await?.header.index))?;
        self.change(interface, "bridge", |link| link.controller(index).up())
    }

    pub(crate) fn add_neighbour(&self, interface: &str, address: IpAddr, hardware: [u8; 6]) -> Result<()> {
        self.netlink(&format!("add the neighbour {address}"), async |netlink| {
            let index = find(&netlink, interface).await?.header.index;
            Ok(netlink.neighbours().add(index, address).link_layer_address(&hardware).replace().execute().await?)
        })
    }

    fn change(
        &self,
        interface: &str,
        verb: &str,
        change: impl FnOnce(LinkMessageBuilder<LinkUnspec>) -> LinkMessageBuilder<LinkUnspec>,
    ) -> Result<()> {
        let message = change(LinkUnspec::new_with_name(interface)).build();
        self.netlink(&format!("{verb} {interface}"), async |netlink| Ok(netlink.link().set(message).execute().await?))
    }

    fn netlink<T: Send>(&self, what: &str, request: impl AsyncFnOnce(Handle) -> Result<T> + Send) -> Result<T> {
        self.namespace()?;
        self.enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
            let exchange = async {
                let (connection, handle, _) = rtnetlink::new_connection()?;
                tokio::spawn(connection);
                request(handle).await
            };
            runtime.block_on(exchange).with_context(|| format!("cannot {what}"))
        })
    }
}

async fn find(netlink: &Handle, interface: &str) -> Result<LinkMessage> {
    let mut found: Vec<_> = netlink.link().get().match_name(interface).execute().try_collect().await?;
    found.pop().context("no such interface")
}
