//! Five sites, each with a LAN, and each on its own emulated link to one router.
//!
//! North and south link directly. West takes no part in the mesh, so its traffic crosses a hub.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use plait_lab::{Host, Link, PORT, Shape, Site, lan};
use serde_json::Value;

use crate::datagrams;
use crate::ledger::Ledger;

pub const NAMES: [&str; 5] = ["cloud", "spare", "north", "south", "west"];
pub const CLOUD: usize = 0;
pub const SPARE: usize = 1;
pub const NORTH: usize = 2;
pub const SOUTH: usize = 3;
pub const WEST: usize = 4;
/// North's second link. Every other link has its site's index.
pub const LTE: usize = 5;

const GOOD: Shape = Shape::new().delay_ms(2).mbit(100);
const BAD: Shape =
    Shape { loss: 0.01, loss_burst: 2.0, jitter: Duration::from_millis(3), ..Shape::new().delay_ms(15).mbit(20) };
const WORSE: Shape = Shape { loss: 0.02, duplicate: 0.01, ..Shape::new().delay_ms(30).mbit(10) };
pub const SHAPES: [Shape; 6] = [GOOD, GOOD, BAD, BAD, BAD, WORSE];

/// The channel of the numbered datagrams. It does not encrypt, so the ledger can tell them apart on the links.
const COUNTED: &str = "counted";

/// While a peer is down, its networks' guards refuse their traffic, and Plait never sees it.
const REFUSED: &str = "refused by a guard";
const IP_AND_UDP: u64 = 28;

fn nft(host: &Host, script: &str) -> Result<String> {
    let mut command = Command::new("nft");
    command.args(["--json", script]);
    host.run(command)
}

/// Counts the numbered datagrams before they are routed, and after, since the kernel does not count a refusal.
fn count_refusals(host: &Host) -> Result<()> {
    let chain = |hook| {
        let rule = format!("udp dport {} counter name at_{hook}", datagrams::PORT);
        format!("add counter t at_{hook}; add chain t at_{hook} {{ type filter hook {hook} priority 0; {rule}; }}")
    };
    nft(host, &format!("add table t; {}; {}", chain("prerouting"), chain("forward"))).map(drop)
}

/// How many there were since this was last called.
pub fn take_refusals(host: &Host) -> Result<u64> {
    let counters: Value = serde_json::from_str(&nft(host, "reset counters")?)?;
    let count = |place: usize| {
        let field = |name| counters["nftables"][place]["counter"][name].as_u64().context("nft has no such counter");
        // One packet may be several datagrams that Plait has joined, under one header.
        anyhow::Ok((field("bytes")? - IP_AND_UDP * field("packets")?) / datagrams::SIZE as u64)
    };
    Ok(count(1)?.saturating_sub(count(2)?))
}

pub struct Network {
    pub sites: Vec<Site>,
    /// One behind each site, at [`desk_address`].
    pub desks: Vec<Host>,
    pub links: Vec<Link>,
    /// What each site's counters read last, by peer and reason.
    counters: Vec<BTreeMap<(String, String), u64>>,
}

pub fn desk_address(site: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 20, site as u8, 9)
}

/// The site's end of a link. The router's is one lower.
fn outer_address(link: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, 4 * link as u8 + 2)
}

impl Network {
    pub fn start(program: &Path, ledger: &Ledger) -> Result<Self> {
        let router = Host::new("router")?;
        router.sysctl("net.ipv4.ip_forward", "1")?;
        let sites = NAMES.iter().map(|name| Site::new(program, &Host::new(name)?)).collect::<Result<Vec<_>>>()?;
        let desks = sites.iter().enumerate().map(|(index, site)| lan(&site.host, &format!("10.20.{index}")));
        let desks = desks.collect::<Result<_>>()?;
        let mut network = Self { counters: vec![BTreeMap::new(); sites.len()], sites, desks, links: Vec::new() };
        for site in (0..NAMES.len()).chain([NORTH]) {
            network.add_link(site, &router, ledger)?;
        }
        network.sites.iter().try_for_each(|site| count_refusals(&site.host))?;
        network.enrol()?;
        Ok(network)
    }

    fn add_link(&mut self, site: usize, router: &Host, ledger: &Ledger) -> Result<()> {
        let (index, host, ledger) = (self.links.len(), &self.sites[site].host, ledger.clone());
        let near = outer_address(index);
        let far = Ipv4Addr::from_bits(near.to_bits() - 1);
        let ends = [format!("{near}/30"), format!("{far}/30")];
        let link = Link::new(&format!("wan{index}"), (host, &ends[0]), (router, &ends[1]), SHAPES[index])?;
        link.capture(move |passage, frame| ledger.handle_frame(site, passage, frame))?;
        // Halves, since north's two links cannot both have the default route. A leak would take one of them.
        for network in if index == LTE { &["0.0.0.0/0"][..] } else { &["0.0.0.0/1", "128.0.0.0/1"] } {
            host.add_route(network, &far.to_string())?;
        }
        self.links.push(link);
        Ok(())
    }

    fn enrol(&mut self) -> Result<()> {
        // The ledger cannot see into a path over TCP.
        const PATH: &str = "transport = 'udp'";
        const SITE: &str = "rekey_after = '5s'\nfailback_after = '2s'\nmin_cipher = 'integrity-only'";
        let endpoint = |site| format!("{}:{PORT}", outer_address(site));
        let (cloud, members) = self.sites.split_first_mut().expect("there are five");
        cloud.init(&endpoint(CLOUD), "--route 10.20.0.0/24")?;
        cloud.set("site", &format!("{SITE}\ntransit = true\nmesh = true"))?;
        let keys = format!("cipher = 'integrity-only'\npriority = 1\nmatch = ['udp/{} 10.20.0.0/16']", datagrams::PORT);
        cloud.set(&format!("channel.{COUNTED}"), &keys)?;
        cloud.up()?;
        for (index, site) in (SPARE..).zip(members) {
            let hub = if index == SPARE { format!("--hub --endpoint {}", endpoint(SPARE)) } else { String::new() };
            cloud.admit(site, &format!("--route 10.20.{index}.0/24 {hub}"), "")?;
            site.set("site", SITE)?;
            site.set("peer.cloud.path.main", PATH)?;
            match index {
                NORTH => site.set(
                    "peer.cloud.path.lte",
                    &format!("{PATH}\nendpoint = '{}'\nbind = 'wan{LTE}'", endpoint(CLOUD)),
                )?,
                WEST => site.set("site", "mesh = false")?,
                _ => {}
            }
            site.up()?;
        }
        self.wait()
    }

    /// Waits until every site sees all of its peers up.
    pub fn wait(&self) -> Result<()> {
        self.sites.iter().try_for_each(Site::wait)
    }

    /// Tells the ledger of the drops that the sites have counted since this was last called.
    pub fn read_counters(&mut self, ledger: &Ledger) -> Result<()> {
        (0..self.sites.len()).try_for_each(|site| self.read_counters_of(site, ledger))
    }

    /// The same for their guards. No datagram may be under way, since it would be counted only before its routing.
    pub fn read_refusals(&self, ledger: &Ledger) -> Result<()> {
        for (index, site) in self.sites.iter().enumerate() {
            ledger.count_drops(index, REFUSED, take_refusals(&site.host)?);
        }
        Ok(())
    }

    /// Gives a site a new process, whose counters start over.
    pub fn replace(&mut self, site: usize, ledger: &Ledger, how: impl FnOnce(&mut Site) -> Result<()>) -> Result<()> {
        self.read_counters_of(site, ledger)?;
        self.counters[site].clear();
        how(&mut self.sites[site])
    }

    fn read_counters_of(&mut self, site: usize, ledger: &Ledger) -> Result<()> {
        let status = self.sites[site].status()?;
        let of_channels =
            status.peers.iter().filter_map(|peer| Some((&*peer.name, &peer.channel(COUNTED).ok()?.drops)));
        let mut counters = BTreeMap::new();
        for (peer, drops) in of_channels.chain([("", &status.plane.drops)]) {
            for (reason, &count) in drops {
                let key = (peer.to_owned(), reason.clone());
                // A direct link that was made anew counts from zero.
                let before = self.counters[site].get(&key).filter(|&&before| before <= count).unwrap_or(&0);
                ledger.count_drops(site, reason, count - before);
                counters.insert(key, count);
            }
        }
        self.counters[site] = counters;
        Ok(())
    }
}
