//! Wires with no delay and no limit but the CPU's.

use anyhow::Result;

use crate::Host;

/// One end of a wire: a host, and its address there, such as "192.0.2.1/24".
pub type End<'a> = (&'a Host, &'a str);

/// Joins two hosts with a veth pair, named `interface` at both ends.
pub fn cable(interface: &str, a: End, b: End) -> Result<()> {
    a.0.add_veth(interface, b.0, interface)?;
    bring_up(interface, a)?;
    bring_up(interface, b)
}

/// A new host at PREFIX.9/24, whose default route is `gateway`'s lan0 at PREFIX.1. Turns forwarding on there.
pub fn lan(gateway: &Host, prefix: &str) -> Result<Host> {
    let host = Host::new(&format!("{gateway}-lan"))?;
    cable("lan0", (gateway, &format!("{prefix}.1/24")), (&host, &format!("{prefix}.9/24")))?;
    host.add_route("0.0.0.0/0", &format!("{prefix}.1"))?;
    gateway.sysctl("net.ipv4.ip_forward", "1")?;
    Ok(host)
}

/// A bridge in a namespace of its own. Dropping it unplugs everyone.
pub struct Switch {
    host: Host,
    ports: usize,
}

impl Switch {
    const BRIDGE: &str = "br0";

    pub fn new() -> Result<Self> {
        let host = Host::new("switch")?;
        host.add_bridge(Self::BRIDGE)?;
        Ok(Self { host, ports: 0 })
    }

    /// Gives a host an `interface` that leads to this switch.
    pub fn plug(&mut self, interface: &str, end: End) -> Result<()> {
        self.ports += 1;
        let port = format!("port{}", self.ports);
        self.host.add_veth(&port, end.0, interface)?;
        self.host.add_to_bridge(Self::BRIDGE, &port)?;
        bring_up(interface, end)
    }
}

pub(crate) fn bring_up(interface: &str, (host, address): End) -> Result<()> {
    host.add_address(interface, address)?;
    host.set_up(interface, true)
}
