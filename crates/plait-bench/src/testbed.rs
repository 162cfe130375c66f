//! Where cases run: namespaces on this machine, or the plan's two hosts. All of it is made on first use.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use plait_lab::Shape;
use serde_json::Value;

use crate::host::{Host, command, ssh};
use crate::message::skip;
use crate::plan_file::Hosts;

pub const INTERFACE: &str = "wan0";
/// The server's and the client's, between namespaces.
pub const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

type ShapeAndMtu = (LinkShape, Option<u64>);

pub struct Testbed<'a> {
    remote: Option<&'a Hosts>,
    with_plait: bool,
    hosts: RefCell<Option<[Host; 2]>>,
    pairs: RefCell<HashMap<ShapeAndMtu, Rc<HostPair>>>,
    shared: RefCell<HashMap<String, Rc<dyn Any>>>,
    serial: Cell<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Server,
    Client,
}

/// What lies between server and client. The default is a plain cable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkShape {
    /// Each way.
    pub delay: Duration,
    pub rate: Option<u64>,
    pub flow_rate: Option<u64>,
    pub buffer: Duration,
}

/// A server and a client that reaches it.
pub struct HostPair {
    /// No other host pair has had it.
    pub id: u32,
    pub server: Host,
    pub client: Host,
    pub address: IpAddr,
    /// The MTU that cases on this pair ask for, where the interfaces are real and other host pairs share them.
    mtu: Option<u64>,
    real: bool,
    /// If it is simulated.
    pub link: Option<plait_lab::Link>,
}

impl<'a> Testbed<'a> {
    /// `with_plait` says whether remote hosts need a copy of `plait`.
    pub fn new(remote: Option<&'a Hosts>, with_plait: bool) -> Self {
        let (hosts, pairs, shared, serial) = Default::default();
        Self { remote, with_plait, hosts, pairs, shared, serial }
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// A host outside any namespace. One that was lost is reached anew.
    pub fn host(&self, side: Side) -> Result<Host> {
        let mut hosts = self.hosts.borrow_mut();
        if hosts.iter().flatten().any(Host::is_lost) {
            self.shared.take();
            self.pairs.take();
            *hosts = None;
        }
        let hosts = match (&mut *hosts, self.remote) {
            (Some(hosts), _) => hosts,
            (none, Some(remote)) => none.insert([
                ssh::connect("server", &remote.server, self.with_plait)?,
                ssh::connect("client", &remote.client, self.with_plait)?,
            ]),
            (none, None) => {
                let machine = Host::local("machine", None)?;
                none.insert([machine.clone(), machine])
            }
        };
        Ok(hosts[side as usize].clone())
    }

    /// A new host on one side's machine, in an empty network namespace that ends with it.
    pub fn new_namespace(&self, side: Side) -> Result<Host> {
        let remote = self.remote.map(|hosts| [&hosts.server, &hosts.client][side as usize]);
        let role = ["server's LAN host", "client's LAN host"][side as usize];
        ssh::new_namespace(role, remote, &self.host(side)?).with_context(|| format!("cannot make the {role}"))
    }

    /// Each distinct host: two if the plan names them, else this machine.
    pub fn machines(&self) -> Result<Vec<Host>> {
        let sides = [Side::Server, Side::Client].into_iter().take(if self.is_remote() { 2 } else { 1 });
        sides.map(|side| self.host(side)).collect()
    }

    pub fn pair(&self, shape: LinkShape, mtu: Option<u64>) -> Result<Rc<HostPair>> {
        let (server, client) = (self.host(Side::Server)?, self.host(Side::Client)?);
        let known = self.pairs.borrow().get(&(shape, mtu)).cloned();
        let pair = match (known.filter(|pair| !pair.server.is_lost() && !pair.client.is_lost()), self.remote) {
            (Some(pair), _) => pair,
            (None, None) if shape != LinkShape::default() && !server.facts().tun => {
                return skip("a simulated link needs /dev/net/tun");
            }
            (None, None) => Rc::new(HostPair::in_namespaces(self.serial(), shape, mtu)?),
            (None, Some(_)) if shape != LinkShape::default() => {
                return skip("a link can be simulated only between namespaces, and the plan names hosts");
            }
            (None, Some(remote)) => {
                let address = remote.server.address.expect("the plan was checked");
                Rc::new(HostPair { id: self.serial(), server, client, address, mtu, real: true, link: None })
            }
        };
        self.pairs.borrow_mut().insert((shape, mtu), Rc::clone(&pair));
        pair.apply_mtu()?;
        Ok(pair)
    }

    /// Something that successive cases can share, such as a server. `key` must say all that sets it apart.
    pub fn shared<T: Any>(&self, key: String, make: impl FnOnce() -> Result<T>) -> Result<Rc<T>> {
        if let Some(known) = self.shared.borrow().get(&key).and_then(|known| Rc::clone(known).downcast().ok()) {
            return Ok(known);
        }
        let made = Rc::new(make()?);
        self.shared.borrow_mut().insert(key, made.clone());
        Ok(made)
    }

    /// Ends the shared things and the host pairs that no case holds.
    pub fn drop_unused(&self) {
        self.shared.borrow_mut().retain(|_, thing| Rc::strong_count(thing) > 1);
        self.pairs.borrow_mut().retain(|_, pair| Rc::strong_count(pair) > 1);
    }

    /// Makes later cases start servers of their own, since a failed case may have broken these.
    pub fn forget_shared(&self) {
        self.shared.take();
    }

    /// A number that no other caller gets, for naming files and interfaces.
    pub fn serial(&self) -> u32 {
        self.serial.replace(self.serial.get() + 1)
    }
}

impl HostPair {
    fn in_namespaces(id: u32, shape: LinkShape, mtu: Option<u64>) -> Result<Self> {
        let (server, client) = match (plait_lab::Host::new("server"), plait_lab::Host::new("client")) {
            (Ok(server), Ok(client)) => (server, client),
            (Err(error), _) | (_, Err(error)) => return skip(format!("{error:#}; run as root, or name two [hosts]")),
        };
        let addresses = ADDRESSES.map(|address| format!("{address}/24"));
        let ends = ((&server, addresses[0].as_str()), (&client, addresses[1].as_str()));
        let link = if shape == LinkShape::default() {
            plait_lab::cable(INTERFACE, ends.0, ends.1).map(|()| None)?
        } else {
            Some(plait_lab::Link::new(INTERFACE, ends.0, ends.1, shape.into())?)
        };
        if let Some(mtu) = mtu {
            server.set_mtu(INTERFACE, mtu.try_into()?)?;
            client.set_mtu(INTERFACE, mtu.try_into()?)?;
        }
        let (server, client) = (Host::local("server", Some(&server))?, Host::local("client", Some(&client))?);
        Ok(Self { id, server, client, address: ADDRESSES[0].into(), mtu: None, real: false, link })
    }

    pub fn sides(&self) -> [(Side, &Host); 2] {
        [(Side::Server, &self.server), (Side::Client, &self.client)]
    }

    pub fn endpoint(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    /// Gives real interfaces this host pair's MTU, or their own if it asks for none. The agents put theirs back at the end.
    pub fn apply_mtu(&self) -> Result<()> {
        if !self.real || self.mtu.is_none() && !self.client.has_changed("mtu") && !self.server.has_changed("mtu") {
            return Ok(());
        }
        for (host, interface) in self.interfaces()? {
            let shown: Value =
                serde_json::from_str(&host.run(command!["ip", "-j", "link", "show", "dev", interface])?)?;
            let now = shown[0]["mtu"].as_u64().context("ip shows no MTU")?;
            let set = |mtu: u64| command!["ip", "link", "set", "dev", interface, "mtu", mtu];
            match self.mtu {
                Some(mtu) if mtu != now => {
                    if let Err(error) = host.change("mtu", set(mtu), set(now)) {
                        crate::interrupt::check()?;
                        return skip(format!("the {} cannot give {interface} that MTU: {error}", host.role()));
                    }
                }
                Some(_) => {}
                None => host.restore("mtu")?,
            }
        }
        Ok(())
    }

    /// The interface by which each of the two reaches the other.
    pub fn interfaces(&self) -> Result<[(&Host, String); 2]> {
        let route = |host: &Host, to: &str, field: &str| -> Result<String> {
            let routes: Value = serde_json::from_str(&host.run(command!["ip", "-j", "route", "get", to])?)?;
            Ok(routes[0][field].as_str().with_context(|| format!("no route to {to}"))?.to_owned())
        };
        let address = self.address.to_string();
        let back = route(&self.server, &route(&self.client, &address, "prefsrc")?, "dev")?;
        Ok([(&self.server, back), (&self.client, route(&self.client, &address, "dev")?)])
    }

    /// The cores for a server that gets `count` of them, and those for its client.
    pub fn cores(&self, count: u64) -> Result<(Vec<usize>, Vec<usize>)> {
        let server = self.server.first_cores(count)?;
        let mut client = self.client.facts().cores.clone();
        if self.server.shares_machine_with(&self.client) && client.iter().any(|core| !server.contains(core)) {
            client.retain(|core| !server.contains(core));
        }
        Ok((server, client))
    }
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Server { Self::Client } else { Self::Server }
    }
}

impl From<LinkShape> for Shape {
    fn from(LinkShape { delay, rate, flow_rate, buffer }: LinkShape) -> Self {
        Self { delay, rate, flow_rate, buffer, ..Self::new() }
    }
}
