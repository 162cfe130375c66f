use std::fs;

use anyhow::Result;
use plait_lab::{Signal, Site, eventually};
use serde_json::{Value, json};

use super::{events, linked};
use crate::{exits_with, json, text};

fn office_row(cloud: &Site) -> Result<Value> {
    Ok(json(cloud, "sites --json")?["sites"][1].take())
}

#[test]
fn the_authority_gets_a_members_own_answer_without_its_secrets() -> Result<()> {
    let (cloud, office) = linked()?;
    let status = json(&cloud, "status --site office --json")?;
    assert_eq!((&status["site"], &status["peers"][0]["name"]), (&json!("office"), &json!("cloud")));
    assert!(cloud.run("status --site office --wait 20s")?.contains("member of cloud"));
    assert!(cloud.run("status --site cloud")?.contains("the authority"));
    assert!(cloud.run("doctor --site office")?.contains("Not checked: what only root"));
    exits_with(&cloud, "status --site ofice", 2, "office")?;

    fs::write(office.file(), text(&office)? + "\nproxy = 'socks://me:hunter2@a:1' # PIN 4711\n")?;
    let found = cloud.attempt("doctor --site office --json")?;
    let said = String::from_utf8(found.stdout)?;
    assert!(found.status.code() == Some(1) && said.contains("plait.toml:"), "{said}");
    assert!(!said.contains("hunter2") && !said.contains("PIN"), "{said}");
    Ok(())
}

#[test]
fn a_member_may_not_ask() -> Result<()> {
    let (_cloud, office) = linked()?;
    for command in ["status --site cloud", "doctor --site cloud", "status --site office"] {
        exits_with(&office, command, 1, "only the authority")?;
    }
    Ok(())
}

#[test]
fn a_member_answers_nobody_but_its_own_authority() -> Result<()> {
    let (cloud, mut office) = linked()?;
    office.stop()?;
    let file = office.folder().join("pki/site.json");
    let mut stored: Value = serde_json::from_slice(&fs::read(&file)?)?;
    stored["authority"] = "north".into();
    fs::write(file, stored.to_string())?;
    office.append("[[peer]]\nname = 'north'\npath = [{ endpoint = '127.0.0.1:1' }]")?;
    office.up()?;
    eventually("it declines", || {
        Ok(String::from_utf8(cloud.attempt("status --site office")?.stderr)?.contains("only the authority may ask"))
    })?;
    eventually("that is recorded", || Ok(!events(&office, "inspection_refused")?.is_empty()))
}

#[test]
fn sites_shows_faults_outlasts_a_member_that_hangs_and_remembers_contacts() -> Result<()> {
    let (mut cloud, office) = linked()?;
    assert_eq!(office_row(&cloud)?["faults"], json!([]));
    office.set("site", "workers = 3")?;
    office.run("reload")?;
    assert!(office_row(&cloud)?["faults"][0].to_string().contains("site.workers"));
    assert!(cloud.run("sites")?.contains("needs a restart"));

    office.daemon()?.signal(Signal::STOP)?;
    let hung = office_row(&cloud)?;
    assert!(hung["faults"].is_null() && hung["unanswered"].is_string(), "{hung}");
    office.kill()?;
    eventually("the contact is stored", || Ok(cloud.folder().join("contacts.json").exists()))?;
    cloud.kill()?;
    let stopped = office_row(&cloud)?;
    cloud.up()?;
    for row in [stopped, office_row(&cloud)?] {
        assert!(row["release"] == env!("CARGO_PKG_VERSION") && row["last_contact"].is_i64(), "{row}");
    }
    exits_with(&cloud, "status --site office", 1, "office is down")?;
    assert_eq!(json(&cloud, "doctor --site office --json")?["healthy"], false);
    Ok(())
}
