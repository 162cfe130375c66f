//! Commands against running sites, on loopback.

use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::Result;
use plait_core::api::Features;
use plait_lab::{Site, eventually};
use plait_pki::{Policy, Store};
use serde_json::json;

use crate::{authority, exits_with, json, site, text};

fn linked() -> Result<(Site, Site)> {
    let (mut cloud, mut office) = (authority("--route 10.20.0.0/16")?, site("office")?);
    cloud.up()?;
    cloud.admit(&office, "--route 192.168.1.0/24", "--no-interface")?;
    office.up()?;
    office.wait()?;
    cloud.wait()?;
    Ok((cloud, office))
}

#[test]
fn a_failed_join_blocks_nothing_and_a_good_one_can_be_repeated() -> Result<()> {
    let (mut cloud, office) = (authority("--route 10.20.0.0/16")?, site("office")?);
    let [wrong, join] = ["north", "office --route 192.168.1.0/24"]
        .map(|invite| format!("join {}", cloud.run(&format!("invite {invite}")).unwrap().trim()));
    exits_with(&office, &wrong, 1, "cannot join cloud")?;
    cloud.up()?;
    office.run(&join)?;
    let file: toml::Table = text(&office)?.parse()?;
    let file = serde_json::to_value(file)?;
    assert_eq!(
        file["site"],
        json!({"name": "office", "address": ["10.213.0.3/16"], "routes": ["192.168.1.0/24"], "managed": true})
    );
    assert_eq!(file["peer"][0]["routes"], json!(["10.213.0.1/32", "10.20.0.0/16"]));
    office.run("check")?;

    exits_with(&site("thief")?, &join, 1, "already been used")?;
    exits_with(&cloud, "invite office", 0, "--replace")?;
    exits_with(&cloud, &wrong, 2, "--dir")?;
    cloud.stop()?;
    exits_with(&office, &join, 0, "already joined")?;
    exits_with(&office, &wrong, 2, "--dir")?;
    exits_with(&office, "init office --endpoint a:1", 2, "--dir")?;
    exits_with(&office, "invite north", 2, "run it on cloud")?;
    office.append("[[channel]]\nname = 'mine'")?;
    exits_with(&office, "check", 2, "channels are set on the authority")
}

#[test]
fn a_peer_declared_by_hand_joins_with_what_the_file_says() -> Result<()> {
    let (mut cloud, office) = (authority("")?, site("office")?);
    cloud.append("[[peer]]\nname = 'office'\nroutes = ['192.168.7.0/24', '10.213.4.4']")?;
    cloud.up()?;
    let before = text(&cloud)?;
    cloud.admit(&office, "", "")?;
    assert_eq!(text(&cloud)?, before);
    let file = text(&office)?;
    assert!(
        file.contains(r#"address = ["10.213.4.4/16"]"#) && file.contains(r#"routes = ["192.168.7.0/24"]"#),
        "{file}"
    );
    Ok(())
}

#[test]
fn status_shows_the_link_and_waits_for_it() -> Result<()> {
    let (cloud, office) = linked()?;
    eventually("every channel has its path", || Ok(!office.run("status")?.contains("down")))?;
    let shown = office.run("status")?;
    let row = |first: &str| {
        shown.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).find(|row| row.first() == Some(&first))
    };
    assert!(shown.starts_with("office: member of cloud") && shown.contains("cloud: up"), "{shown}");
    assert_eq!(row("main").unwrap()[1], "up");
    assert_eq!(row("sync").unwrap()[1..5], ["up", "aes-256-gcm", "1", "main"]);

    for absent in ["a", "b", "c", "d"] {
        cloud.run(&format!("invite {absent}"))?;
    }
    assert!(cloud.run("status")?.contains("1 of 5 peers up"));
    exits_with(&cloud, "status --wait 1s", 1, "a, b, c, d")?;
    exits_with(&cloud, "status ofice", 2, "did you mean office")?;
    cloud.run("status office --wait 15s")?;
    assert_eq!(json(&cloud, "sites --json")?["sites"][5]["up"], true);
    Ok(())
}

#[test]
fn set_and_explain_agree_across_the_network() -> Result<()> {
    let (cloud, office) = linked()?;
    let explain = "explain udp 192.168.1.9 10.20.0.5:5060 --json";
    assert_eq!(json(&office, explain)?["channel"], "data");
    cloud.run("set voice match=udp/5060 priority=0")?;
    eventually("the new channel is used", || {
        let explanation = json(&office, explain)?;
        Ok([&explanation["channel"], &explanation["rule"], &explanation["paths"][0]] == ["voice", "udp/5060", "main"])
    })?;
    exits_with(&office, "explain tcp 192.168.1.9 203.0.113.1:80", 1, "no peer has a route")?;
    exits_with(&office, "explain tcp 172.16.0.1 10.20.0.5:80", 1, "cloud would drop")?;
    exits_with(&office, "explain tcp 192.168.1.9 10.20.0.5", 2, "needs a port")?;
    exits_with(&office, "top", 2, "terminal")?;

    office.set("site", "rekey_afer = '1m'")?;
    exits_with(&office, "reload", 2, "did you mean `rekey_after`")?;
    office.wait()
}

#[test]
fn a_revoked_site_joins_again_in_place_while_it_runs() -> Result<()> {
    let (cloud, office) = linked()?;
    cloud.run("revoke office")?;
    eventually("the link is gone", || Ok(!cloud.peer()?.up))?;
    let before = text(&office)?;
    cloud.admit(&office, "--replace", "")?;
    assert_eq!(text(&office)?, before);
    cloud.wait()?;
    office.wait()
}

#[test]
fn features_are_shown_and_a_table_that_needs_an_unknown_one_is_named() -> Result<()> {
    let (cloud, mut office) = linked()?;
    let supported = json!(Features::supported());
    assert_eq!(json(&office, "status --json")?["peers"][0]["features"], supported);
    assert_eq!(json(&cloud, "sites --json")?["sites"][1]["features"], supported);
    cloud.stop()?;
    office.stop()?;

    // A later release signs a table, and the office is downgraded once it has stored it.
    let [signer, member] = [&cloud, &office].map(|site| Store::new(site.folder().join("pki")));
    let (now, teleport, day) = (SystemTime::now(), Features(["teleport".into()].into()), Duration::from_secs(86_400));
    let policy = Policy { cert_lifetime: day, renew_grace: day, channels: Vec::new() };
    signer.authority().record_features("office", teleport.clone(), now)?;
    signer.authority().maintain(&policy, br#"[{"name": "all"}]"#, &teleport, now)?;
    member.accept_table(signer.load()?.table().unwrap().document(), now)?;
    office.up()?;
    let status = json(&office, "status --json")?;
    assert_eq!(status["missing_features"], json!(["teleport"]));
    assert_eq!(status["peers"][0]["channels"][0]["name"], "ops", "the earlier table is in force");
    let finding = &json(&office, "doctor --json")?["findings"][0];
    assert!(finding["check"] == "table" && finding["cause"].to_string().contains("needs teleport"), "{finding}");
    Ok(())
}

#[test]
fn set_refuses_what_would_take_a_channel_down_on_a_member() -> Result<()> {
    let (cloud, _office) = linked()?;
    exits_with(&cloud, "set data paths=mian", 2, "did you mean main")?;
    cloud.set("site", "min_cipher = 'integrity-only'")?;
    cloud.run("reload")?;
    exits_with(&cloud, "set data cipher=integrity-only", 2, "`min_cipher` of office")?;
    cloud.run("set data paths=main").map(drop)
}

#[test]
fn a_channels_revocation_can_be_undone() -> Result<()> {
    let (cloud, office) = linked()?;
    cloud.run("revoke office --channel sync")?;
    eventually("it is down", || Ok(!office.peer()?.channel("sync")?.up))?;
    office.wait()?;
    cloud.run("revoke office --channel sync --undo")?;
    eventually("it is up", || Ok(office.peer()?.channel("sync")?.up))
}

#[test]
fn threads_that_a_burst_of_work_started_end() -> Result<()> {
    let mut cloud = authority("")?;
    cloud.set("engine", &format!("reserve_cores = {}", thread::available_parallelism()?.get() - 1))?;
    cloud.up()?;
    let tasks = format!("/proc/{}/task", cloud.daemon()?.id());
    let threads = || -> Result<usize> {
        let names = fs::read_dir(&tasks)?.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        Ok(names.filter(|name| name.trim() == "control").count())
    };
    // One for the core that is left, and the one that polls the store.
    let at_rest = 2;
    eventually("work on disk overlaps", || {
        thread::scope(|scope| {
            let commands = ["reload", "invite office --replace"].map(|command| scope.spawn(|| cloud.run(command)));
            commands.into_iter().try_for_each(|command| command.join().unwrap().map(drop))
        })?;
        Ok(threads()? > at_rest)
    })?;
    eventually("the spare threads end", || Ok(threads()? <= at_rest))
}

#[test]
#[ignore = "needs openssl"]
fn a_stranger_is_told_nothing_after_the_handshake() -> Result<()> {
    let mut cloud = authority("")?;
    cloud.up()?;
    let file: toml::Table = text(&cloud)?.parse()?;
    let endpoint = file["site"]["endpoint"].as_str().unwrap();
    let dial = ["s_client", "-brief", "-ign_eof", "-alpn", "plait/1", "-connect", endpoint];
    let output = std::process::Command::new("openssl").args(dial).output()?;
    assert!(String::from_utf8_lossy(&output.stderr).contains("CONNECTION ESTABLISHED"), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "");
    Ok(())
}
