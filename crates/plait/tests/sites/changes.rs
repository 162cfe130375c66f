//! Changes on a live link, none of which may cost a packet.

use std::fs;

use anyhow::Result;
use plait_lab::{CLOUD, CLOUD_WAN, Host, OFFICE_WAN, PORT, Pair, Shape, Signal, Site, Switch, eventually, lan};

use crate::fixtures::*;

const VOICE: u16 = 5060;

fn running() -> Result<(Pair, plait_lab::Link)> {
    let (mut pair, link) = linked(Shape::new().delay_ms(10))?;
    pair.up()?;
    Ok((pair, link))
}

fn loses_nothing(pair: &Pair, port: u16, change: impl FnOnce() -> Result<()>) -> Result<()> {
    trips_across(&pair.office.host, &pair.cloud.host, port, change)?.ensure_whole()
}

#[test]
#[ignore = "needs root"]
fn set_changes_the_whole_network_and_keeps_the_files_comments() -> Result<()> {
    let (pair, _link) = running()?;
    pair.cloud.append("# ticket 1234")?;
    loses_nothing(&pair, ECHO, || {
        pair.cloud.run("set data cipher=chacha20-poly1305 priority=2 lanes=3")?;
        let follows =
            |channel: &plait_lab::status::Channel| channel.cipher == "chacha20-poly1305" && channel.priority == 2;
        until(&pair.office, "the office follows", |peer| peer.channel("data").map(follows)).map(drop)
    })?;
    assert!(fs::read_to_string(pair.cloud.file())?.contains("# ticket 1234"));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_flow_moves_to_a_new_channel_and_back() -> Result<()> {
    let (pair, _link) = running()?;
    loses_nothing(&pair, VOICE, || {
        pair.cloud.set("channel.voice", &format!("cipher = 'aes-128-gcm'\npriority = 0\nmatch = ['udp/{VOICE}']"))?;
        pair.cloud.run("reload")?;
        until(&pair.office, "the flow takes the new channel", |peer| {
            peer.channel("voice").map(|voice| voice.tx_bytes > 1000 && voice.rx_bytes > 1000)
        })?;
        pair.cloud.remove("channel.voice")?;
        pair.cloud.daemon()?.signal(Signal::HUP)?;
        until(&pair.office, "the channel is gone", |peer| Ok(peer.channel("voice").is_err())).map(drop)
    })
}

#[test]
#[ignore = "needs root"]
fn a_bad_file_changes_nothing() -> Result<()> {
    let (pair, _link) = running()?;
    loses_nothing(&pair, ECHO, || {
        pair.cloud.set("channel.data", "priority = 3")?;
        pair.cloud.set("channel.sync", "priorty = 2")?;
        assert!(refused(&pair.cloud, "reload", 2)?.contains("priorty"));
        let logged = pair.cloud.log().len();
        pair.cloud.daemon()?.signal(Signal::HUP)?;
        eventually("the log names the mistake", || Ok(pair.cloud.log()[logged..].contains("priorty")))
    })?;
    for site in [&pair.cloud, &pair.office] {
        assert_eq!(site.peer()?.channel("data")?.priority, 5);
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_key_that_needs_a_restart_is_named() -> Result<()> {
    let (pair, _link) = running()?;
    loses_nothing(&pair, ECHO, || {
        pair.office.set("site", "interface = 'other0'")?;
        let output = pair.office.attempt("reload")?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert!(said.contains("interface") && said.contains("restart"), "{said}");
        Ok(())
    })
}

#[test]
#[ignore = "needs root"]
fn a_new_rate_reaches_both_ends() -> Result<()> {
    let (pair, _link) = running()?;
    loses_nothing(&pair, ECHO, || {
        pair.office.set("peer.cloud.path.main", "rate = { up = '20mbit', down = '100mbit' }")?;
        pair.office.run("reload")?;
        for (site, rate) in [(&pair.office, 20_000_000), (&pair.cloud, 100_000_000)] {
            until(site, "the rate is in force", |peer| Ok(peer.path("main")?.rate_bps == Some(rate)))?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs root"]
fn a_path_is_added_and_removed() -> Result<()> {
    let (pair, _link) = running()?;
    let _lte = pair.add_path("lte", Shape::new().delay_ms(10))?;
    loses_nothing(&pair, ECHO, || {
        pair.office.run("reload")?;
        until(&pair.cloud, "the listener learns the path", |peer| Ok(peer.path("lte")?.up))?;
        pair.office.remove("peer.cloud.path.lte")?;
        pair.office.run("reload")?;
        until(&pair.cloud, "the listener forgets the path", |peer| Ok(peer.paths.len() == 1)).map(drop)
    })
}

#[test]
#[ignore = "needs root"]
fn a_route_is_added() -> Result<()> {
    let (pair, _link) = running()?;
    let server = lan(&pair.cloud.host, "10.20.0")?;
    loses_nothing(&pair, DNS, || {
        pair.cloud.set("site", "routes = ['10.20.0.0/16']")?;
        pair.office.set("peer.cloud", &format!("routes = ['{CLOUD}/32', '10.20.0.0/16']"))?;
        pair.cloud.run("reload")?;
        pair.office.run("reload")?;
        reaches(&pair.office.host, &server, [10, 20, 0, 9])
    })
}

#[test]
#[ignore = "needs root"]
fn a_peer_comes_and_goes_without_disturbing_another() -> Result<()> {
    let (mut pair, mut branch, mut switch) =
        (Pair::apart(PLAIT)?, Site::new(PLAIT, &Host::new("branch")?)?, Switch::new()?);
    switch.plug("wan0", (&pair.cloud.host, &format!("{CLOUD_WAN}/24")))?;
    switch.plug("wan0", (&pair.office.host, &format!("{OFFICE_WAN}/24")))?;
    switch.plug("wan0", (&branch.host, "192.0.2.3/24"))?;
    pair.enrol_at(&format!("{CLOUD_WAN}:{PORT}"), "", "", "")?;
    pair.up()?;
    loses_nothing(&pair, DNS, || {
        pair.cloud.admit(&branch, "", "")?;
        branch.up()?;
        reaches(&branch.host, &pair.cloud.host, CLOUD)?;
        pair.cloud.remove("peer.branch")?;
        pair.cloud.run("reload")?;
        assert!(pair.cloud.status()?.peer("branch").is_err());
        until(&branch, "the branch is shut out", |peer| Ok(!peer.up)).map(drop)
    })
}
