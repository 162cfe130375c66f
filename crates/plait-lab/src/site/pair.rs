//! The usual two sites.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;

use crate::{Host, Link, Shape, Site, cable};

/// The sites' addresses inside the tunnel.
pub const CLOUD: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 1);
pub const OFFICE: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 2);
/// Their addresses on wan0.
pub const CLOUD_WAN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const OFFICE_WAN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// Where the cloud listens.
pub const PORT: u16 = 7443;

/// `office` dials `cloud`, the authority.
pub struct Pair {
    pub cloud: Site,
    pub office: Site,
}

impl Pair {
    /// Two new hosts with nothing between them.
    pub fn apart(program: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            cloud: Site::new(&program, &Host::new("cloud")?)?,
            office: Site::new(&program, &Host::new("office")?)?,
        })
    }

    /// Two new hosts, whose wan0 is a veth pair.
    pub fn cabled(program: impl AsRef<Path>) -> Result<Self> {
        let pair = Self::apart(program)?;
        cable(
            "wan0",
            (&pair.office.host, &format!("{OFFICE_WAN}/24")),
            (&pair.cloud.host, &format!("{CLOUD_WAN}/24")),
        )?;
        Ok(pair)
    }

    /// Two new hosts, whose wan0 is an emulated link. Its forward direction is from the office to the cloud.
    pub fn linked(program: impl AsRef<Path>, shape: Shape) -> Result<(Self, Link)> {
        let pair = Self::apart(program)?;
        let (office, cloud) = (format!("{OFFICE_WAN}/24"), format!("{CLOUD_WAN}/24"));
        let link = Link::new("wan0", (&pair.office.host, &office), (&pair.cloud.host, &cloud), shape)?;
        Ok((pair, link))
    }

    /// Gives an enrolled pair a second emulated link, wan1, and a path over it with that `name`.
    pub fn add_path(&self, name: &str, shape: Shape) -> Result<Link> {
        let link =
            Link::new("wan1", (&self.office.host, "198.51.100.2/24"), (&self.cloud.host, "198.51.100.1/24"), shape)?;
        let keys = format!("endpoint = '198.51.100.1:{PORT}'\nbind = 'wan1'");
        self.office.set(&format!("peer.{}.path.{name}", self.cloud.name()), &keys)?;
        Ok(link)
    }

    /// Runs `init`, `invite` and `join`. Both sites are left stopped, so that their files can be edited.
    pub fn enrol(&mut self, init_options: &str, invite_options: &str) -> Result<()> {
        self.enrol_at(&format!("{CLOUD_WAN}:{PORT}"), init_options, invite_options, "")
    }

    pub fn enrol_at(&mut self, endpoint: &str, init: &str, invite: &str, join: &str) -> Result<()> {
        self.cloud.init(endpoint, init)?;
        self.cloud.up()?;
        self.cloud.admit(&self.office, invite, join)?;
        self.cloud.stop()
    }

    /// Sets `keys` in the `[site]` table of both files.
    pub fn set_both(&self, keys: &str) -> Result<()> {
        self.cloud.set("site", keys)?;
        self.office.set("site", keys)
    }

    /// Starts both sites, and waits until each sees the other up.
    pub fn up(&mut self) -> Result<()> {
        self.cloud.up()?;
        self.office.up()?;
        self.office.wait()?;
        self.cloud.wait()
    }
}
