//! The files that `init` and `join` write.

use ipnet::IpNet;
use plait_pki::Welcome;
use toml_edit::Value;

use crate::config::edit::list;
use crate::config::{Endpoint, ListedRoute};

const CHANNELS: &str = include_str!("channels.toml");
/// RFC 1918, 6598 and 4193.
const PRIVATE_RANGES: [&str; 5] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];

pub struct SiteSection<'a> {
    pub name: &'a str,
    pub address: &'a [IpNet],
    pub routes: &'a [ListedRoute],
    pub no_interface: bool,
}

impl SiteSection<'_> {
    pub fn as_authority(&self, endpoint: &Endpoint) -> String {
        let listen = listen(endpoint.port());
        let endpoint = line("endpoint", &**endpoint, "what tokens tell new sites to dial");
        format!("{}{listen}{endpoint}\n{CHANNELS}", self.start())
    }

    pub fn as_member(&self, authority: &str, welcome: &Welcome, endpoint: &Endpoint, proxy: Option<&str>) -> String {
        [
            self.start(),
            welcome.listen.map(listen).unwrap_or_default(),
            line("managed", true, "the authority adds and removes routes and endpoints"),
            "\n[[peer]]\n".into(),
            line("name", authority, "the authority, which sets the channels"),
            format!("routes = {}\n", list(&welcome.authority_routes)),
            "# Routes to other sites that it announces are taken if they lie inside these.\n".into(),
            format!("learn = {}\n", list(PRIVATE_RANGES)),
            "\n# A way to reach it. Add one for each uplink, in order of preference.\n[[peer.path]]\n".into(),
            format!("name = \"main\"\nendpoint = {}\n", Value::from(&**endpoint)),
            proxy.map(|proxy| format!("proxy = {}\n", Value::from(proxy.trim()))).unwrap_or_default(),
        ]
        .concat()
    }

    fn start(&self) -> String {
        let interface = line("interface", false, "no tunnel and no root: forwards and copies only");
        [
            "# `plait check` validates this file, and `plait reload` applies it.\n\n[site]\n".into(),
            format!("name = {}\n", Value::from(self.name)),
            line("address", list(self.address), "inside the tunnel"),
            line("routes", list(self.routes), "the networks behind this site"),
            if self.no_interface { interface } else { String::new() },
        ]
        .concat()
    }
}

fn listen(port: u16) -> String {
    line("listen", format!("[::]:{port}"), "TCP and UDP: open both in the firewall")
}

fn line(key: &str, value: impl Into<Value>, comment: &str) -> String {
    format!("{:38} # {comment}\n", format!("{key} = {}", value.into()))
}
