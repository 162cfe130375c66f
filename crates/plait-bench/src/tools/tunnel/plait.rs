//! Two Plait sites on two gateways, set up with the commands that a user would type.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use plait_crypto::Cipher;
use serde_json::Value;
use toml_edit::{DocumentMut, Item, value};

use super::topology::{Addressing, PACE, Tunnel, require_root};
use crate::host::{Command, Host, Process, command};
use crate::testbed::{HostPair, Side};
use crate::tools::interface::Context;

/// The client's name for the server.
pub const SERVER: &str = "server";

/// How the sites differ from what `init` and `join` write.
#[derive(Default)]
pub struct Changes {
    /// For the channel that takes what no rule matches.
    pub cipher: Option<Cipher>,
    pub without_repair: bool,
    /// Arrays of tables that replace those of the same name in the server's file.
    pub server_tables: String,
    /// No interface, and so no need for root.
    pub streams_only: bool,
}

struct Gateway<'a> {
    host: &'a Host,
    /// `plait --dir DIR`
    plait: Command,
    file: String,
}

/// Returns the tunnel, and the command that speaks to the client's site.
pub fn start(context: &Context, pair: Rc<HostPair>, changes: &Changes) -> Result<(Tunnel, Command)> {
    if !changes.streams_only {
        require_root(&pair)?;
    }
    let addressing = Addressing::new(context, &pair)?;
    let [server, client] = pair.sides().map(|(side, host)| {
        let plait = command!["plait", "--dir", host.path(&addressing.at(side))].env(&context.env);
        Gateway { host, plait, file: format!("{}/plait.toml", addressing.at(side)) }
    });
    let no_interface = changes.streams_only.then_some("--no-interface");
    let networks = |side| {
        let route = addressing.lan(side).map(|lan| format!("--route={lan}"));
        command!["--address", format!("{}/24", addressing.address(side))].args(route).words
    };
    let interface = |file: &mut DocumentMut, side| {
        if !changes.streams_only {
            file["site"]["interface"] = value(addressing.at(side));
        }
    };

    let (endpoint, mut changed) = (pair.endpoint(addressing.port), None);
    server.run(command!["init", SERVER, "--endpoint", endpoint].args(networks(Side::Server)).args(no_interface))?;
    server.edit(|file| {
        interface(file, Side::Server);
        let any =
            if endpoint.is_ipv4() { SocketAddr::from((Ipv4Addr::UNSPECIFIED, addressing.port)) } else { endpoint };
        file["site"]["listen"] = value(any.to_string());
        for (name, tables) in changes.server_tables.parse::<DocumentMut>()?.iter() {
            file[name] = tables.clone();
        }
        let channels = file["channel"].as_array_of_tables_mut().context("init wrote no channels")?;
        let rest = channels.iter_mut().find(|channel| !channel.contains_key("match"));
        let rest = rest.context("no channel takes the rest")?;
        if changes.without_repair {
            rest["repair"] = value(false);
        }
        if let Some(cipher) = changes.cipher {
            rest["cipher"] = value(cipher.name());
            changed = rest["name"].as_str().map(|name| (name.to_owned(), cipher));
        }
        permit(file, changes.cipher);
        Ok(())
    })?;
    let server_daemon = server.up()?;

    let token = server.run(command!["invite", "client"].args(networks(Side::Client)))?;
    client.host.run(client.plait.clone().args(["join", "-"]).args(no_interface).input(token))?;
    client.edit(|file| {
        interface(file, Side::Client);
        if let Some(rate) = context.settings.rate(PACE.name) {
            let path = file.get_mut("peer").and_then(|peers| peers.get_mut(0)?.get_mut("path")?.get_mut(0));
            path.context("join wrote no path")?["rate"] = value(format!("{}kbit", rate / 1000));
        }
        permit(file, changes.cipher);
        Ok(())
    })?;
    let daemons = vec![client.up()?, server_daemon];

    for site in [&client, &server] {
        let status = site.run(command!["status", "--json", "--wait", "30s"]);
        daemons.iter().try_for_each(|daemon| daemon.check_alive())?;
        let status: Value = serde_json::from_str(&status?)?;
        for channel in status["peers"][0]["channels"].as_array().context("status lists no channels")? {
            let agreed = changed
                .as_ref()
                .is_none_or(|(name, cipher)| channel["name"] != **name || channel["cipher"] == cipher.name());
            ensure!(channel["up"] == true && agreed, "invalid: a channel is down or has another cipher: {channel}");
        }
    }
    let plait = client.plait;
    Ok((Tunnel::new(context, pair, &addressing, daemons)?, plait))
}

/// Lowers a site's `min_cipher`, where the cipher asked for is below the default.
fn permit(file: &mut DocumentMut, cipher: Option<Cipher>) {
    if let Some(cipher @ Cipher::IntegrityOnly) = cipher {
        file["site"]["min_cipher"] = Item::from(cipher.name());
    }
}

impl Gateway<'_> {
    fn run(&self, arguments: Command) -> Result<String> {
        self.host.run(self.plait.clone().args(arguments.words))
    }

    fn edit(&self, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<()> {
        let mut file = self.host.read(self.host.path(&self.file))?.parse()?;
        change(&mut file)?;
        self.host.write(&self.file, file.to_string()).map(drop)
    }

    fn up(&self) -> Result<Process> {
        let daemon = self.host.spawn(self.plait.clone().arg("up"))?;
        daemon.until("start", || Ok(self.run(command!["status"]).is_ok()))?;
        Ok(daemon)
    }
}
