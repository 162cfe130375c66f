//! `plait explain`.

use std::io::{Write, stdout};
use std::net::{IpAddr, SocketAddr};

use anyhow::bail;
use plait_core::policy::access::Access;
use plait_core::text::printable;
use plait_core::wire::headers::{ICMP, ICMPV6, TCP, UDP};

use crate::api::{Client, Explanation};
use crate::failure::usage;
use crate::show;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  plait explain tcp 192.168.1.9 10.20.0.5:5432")]
pub struct Explain {
    /// The protocol
    #[arg(ignore_case = true)]
    protocol: Protocol,
    /// The address that the connection comes from
    #[arg(value_parser = end)]
    source: SocketAddr,
    /// Where it goes; ICMP needs no port
    #[arg(value_name = "DEST:PORT", value_parser = end)]
    destination: SocketAddr,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

impl Explain {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        let (source, destination) = (self.source.ip(), self.destination);
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(usage("the source and the destination must both be IPv4, or both IPv6"));
        }
        if destination.port() == 0 && self.protocol != Protocol::Icmp {
            return Err(usage(format!(
                "the destination needs a port, as in {}",
                SocketAddr::new(destination.ip(), 443)
            )));
        }
        let protocol = match self.protocol {
            Protocol::Tcp => TCP,
            Protocol::Udp => UDP,
            Protocol::Icmp if source.is_ipv4() => ICMP,
            Protocol::Icmp => ICMPV6,
        };
        let Some(explanation) = client.explain(protocol, source, destination)? else {
            bail!("no peer has a route to {}, so this traffic does not enter the tunnel", destination.ip());
        };
        if self.json {
            show::json(&explanation)?;
        } else {
            write!(stdout(), "{}", describe(&explanation))?;
        }
        if explanation.access == Access::Refused {
            bail!("this connection would be refused: no access rule allows it");
        }
        if explanation.paths.is_empty() {
            bail!("this traffic would be dropped: its channel has no keys, or no path that is up; try `plait doctor`");
        }
        if !explanation.source_is_ours {
            bail!("{} would drop this traffic: {source} is not in this site's `address` or `routes`", explanation.peer);
        }
        Ok(())
    }
}

fn describe(explanation: &Explanation) -> String {
    let rule = explanation.rule.as_deref().unwrap_or("none matches, so the channel is the one that takes the rest");
    let (channel, paths) =
        (explanation.channel.as_deref().unwrap_or(show::NONE), printable(&show::list(&explanation.paths)));
    let access = match &explanation.access {
        Access::NoRules => String::new(),
        Access::Allowed { rule, text } => format!("access   allowed by rule {rule}: {}\n", printable(text)),
        Access::Refused => "access   refused: no rule allows it\n".into(),
    };
    let (from, peer, route) = (if explanation.inbound { "from " } else { "" }, &explanation.peer, explanation.route);
    format!(
        "{access}rule     {rule}\nchannel  {channel}\npeer     {from}{peer}, by its route {route}\npath     {paths}\n"
    )
}

/// Port 0 stands for none.
fn end(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = |_| text.parse::<IpAddr>().map(|address| SocketAddr::new(address, 0));
    text.parse().or_else(bare).or(Err("write an address, such as 10.20.0.5, 10.20.0.5:5432 or [fd00::5]:5432"))
}
