use std::{fs, thread};

use anyhow::Result;
use plait_lab::{Signal, eventually};
use serde_json::json;

use super::{events, linked};
use crate::{authority, exits_with, site};

#[test]
fn each_change_is_recorded_once_however_it_came_into_force() -> Result<()> {
    let mut cloud = authority("")?;
    cloud.run("set data priority=1")?;
    cloud.up()?;
    cloud.set("channel.data", "priority = 2")?;
    cloud.run("set data priority=3")?;
    cloud.run("set data priority=3")?;
    cloud.set("channel.data", "priority = 4")?;
    cloud.run("reload")?;
    cloud.set("channel.data", "priority = 99")?;
    exits_with(&cloud, "reload", 2, "priority")?;
    cloud.set("channel.data", "priority = 6")?;
    cloud.daemon()?.signal(Signal::HUP)?;
    eventually("the signal is heard", || Ok(cloud.run("events")?.contains("priority: 4 -> 6")))?;
    cloud.kill()?;
    cloud.set("channel.data", "priority = 7")?;
    cloud.up()?;

    let mut told = Vec::new();
    for event in events(&cloud, "changed")? {
        assert!(event["user"].is_string(), "{event}");
        let changes = event["changes"].as_array().into_iter().flatten();
        let changes = changes.filter(|change| change["key"] == "channel.data.priority");
        told.extend(changes.map(|change| json!([event["command"], change["new"]])));
    }
    let expected = json!([["init", 5], ["set", 1], ["edit", 2], ["set", 3], ["reload", 4], ["SIGHUP", 6], ["up", 7]]);
    assert_eq!(json!(told), expected);
    assert_eq!(events(&cloud, "reload_failed")?.len(), 1);
    Ok(())
}

#[test]
fn commands_at_the_same_time_are_each_named_for_their_own_change() -> Result<()> {
    let mut cloud = authority("")?;
    cloud.up()?;
    thread::scope(|scope| {
        for number in 1..=6 {
            let mut invite = cloud.command(["invite", &format!("site{number}")]);
            invite.env("SSH_CONNECTION", format!("192.0.2.{number} 50000 192.0.2.99 22")).env("SUDO_USER", "ann");
            scope.spawn(|| cloud.host.run(invite).unwrap());
        }
    });
    let mut invited = events(&cloud, "changed")?;
    invited.retain(|event| event["command"] == "invite");
    assert_eq!(invited.len(), 6);
    for event in invited {
        let site = event["from"].as_str().unwrap_or_default().replace("192.0.2.", "site");
        assert_eq!(event["changes"][0]["new"], site);
        assert_eq!(event["user"] == "ann", rustix::process::getuid().is_root());
    }
    Ok(())
}

#[test]
fn events_are_recorded_whatever_the_log_shows_and_hold_no_password() -> Result<()> {
    let (cloud, mut office) = linked()?;
    office.stop()?;
    office.set("peer.cloud.path.main", "proxy = 'http://me:hunter2@127.0.0.1:1'")?;
    office.up_with(office.command(["--log", "error", "up"]))?;
    eventually("both starts are recorded", || Ok(events(&office, "started")?.len() == 2))?;
    office.kill()?;
    let shown = office.run("events")? + &office.run("events --json")?;
    assert!(shown.contains("http://***@127.0.0.1:1") && shown.contains("stopped") && !shown.contains("hunter2"));
    assert!(!office.log().contains("is up"));

    let said = cloud.attempt("revoke office")?.stderr;
    cloud.run("revoke office")?;
    assert!(!String::from_utf8(said)?.contains("DEBUG"));
    let [revoked] = &events(&cloud, "revoked")?[..] else { panic!("{}", cloud.run("events")?) };
    assert!(revoked["site"] == "office" && revoked["user"].is_string());
    assert!(events(&cloud, "joined")?[0].get("user").is_none());
    Ok(())
}

#[test]
fn a_folder_with_no_site_stays_empty_and_a_bad_journal_stops_nothing() -> Result<()> {
    let nobody = site("nobody")?;
    for command in ["events", "set data priority=1", "revoke north", "backup -o -", "restore -"] {
        exits_with(&nobody, command, 2, "")?;
    }
    assert_eq!(fs::read_dir(nobody.folder())?.count(), 0);

    let mut cloud = authority("")?;
    fs::remove_dir_all(cloud.folder().join("events"))?;
    fs::write(cloud.folder().join("events"), "")?;
    assert!(String::from_utf8(cloud.attempt("set data priority=1")?.stderr)?.contains("not recorded"));
    cloud.up()?;
    cloud.run("set data priority=2")?;
    eventually("doctor tells of the loss", || Ok(cloud.run("doctor")?.contains("events were not recorded")))
}
