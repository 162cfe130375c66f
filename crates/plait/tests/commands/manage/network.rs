//! Routes, tags, rules, tokens and the CA, as a rollout script changes them.

use std::fs;

use anyhow::Result;
use plait_lab::{Site, eventually};
use serde_json::{Value, json};

use super::{events, linked};
use crate::{authority, exits_with, json, site, text};

fn row(cloud: &Site, name: &str) -> Result<Value> {
    let sites = json(cloud, "sites --json")?;
    Ok(sites["sites"].as_array().into_iter().flatten().find(|row| row["name"] == name).cloned().unwrap_or_default())
}

fn join(site: &Site, token: &str, options: &str) -> Result<String> {
    site.run(&format!("join {} --no-interface {options}", token.trim()))
}

#[test]
fn a_rollout_script_can_be_run_again() -> Result<()> {
    let (mut cloud, north, worker) = (authority("")?, site("north")?, site("worker")?);
    cloud.up()?;
    let group = cloud.run("invite --reusable --uses 1 --routes-within 172.16.0.0/12 --tag worker")?;
    let script = || -> Result<_> {
        join(&north, &cloud.run("invite north --route 192.168.1.0/24 --tag branch")?, "")?;
        join(&worker, &group, "--name worker --route 172.16.1.0/24")?;
        for command in [
            "route add cloud 10.20.0.0/16",
            "route add worker 172.16.2.0/24",
            "tag add worker gpu",
            "tag add cloud hub",
        ] {
            cloud.run(command)?;
        }
        cloud.run("route remove north 192.168.7.0/24")?;
        let number = json(&cloud, "status --json")?["directory_number"].clone();
        Ok((
            [text(&cloud)?, text(&north)?, text(&worker)?],
            number,
            events(&cloud, "joined")?.len(),
            events(&north, "joined")?,
        ))
    };
    assert_eq!(script()?, script()?);
    let worker = row(&cloud, "worker")?;
    assert_eq!(
        (&worker["routes"], &worker["tags"]),
        (&json!(["172.16.1.0/24", "172.16.2.0/24"]), &json!(["gpu", "worker"]))
    );
    assert!(!text(&cloud)?.contains("worker"), "a group leaves the file alone");
    let receipt = cloud.run("invite north")?;
    exits_with(&site("north")?, &format!("join {}", receipt.trim()), 1, "plait invite north --replace")
}

#[test]
fn a_removed_site_that_joins_again_gives_up_what_is_now_anothers() -> Result<()> {
    let (mut cloud, north) = (authority("")?, site("north")?);
    cloud.up()?;
    let own = || anyhow::Ok(serde_json::to_value(text(&north)?.parse::<toml::Table>()?)?["site"].take());
    join(&north, &cloud.run("invite north --route 192.168.1.0/24 --route 192.168.2.0/24")?, "")?;
    let before = text(&north)?;
    join(&north, &cloud.run("invite north --replace")?, "")?;
    assert_eq!((text(&north)?, &own()?["address"]), (before, &json!(["10.213.0.2/16"])));

    cloud.run("remove north")?;
    cloud.run("invite south --route 192.168.1.0/24")?;
    join(&north, &cloud.run("invite north --route 192.168.2.0/23")?, "")?;
    assert_eq!([&own()?["address"], &own()?["routes"]], [&json!(["10.213.0.3/16"]), &json!(["192.168.2.0/24"])]);
    Ok(())
}

#[test]
fn a_bad_route_or_rule_is_refused_with_its_cause_and_what_was_in_force_stays() -> Result<()> {
    let (cloud, office) = linked()?;
    cloud.run("route add office 192.168.1.0/24")?;
    join(
        &site("worker")?,
        &cloud.run("invite --reusable --routes-within 172.16.0.0/12")?,
        "--name worker --route 172.16.1.0/24",
    )?;
    for (command, words) in [
        ("route add cloud 192.168.0.0/16", "overlaps 192.168.1.0/24, which is behind office"),
        ("route add office 172.16.1.128/25", "which is behind worker"),
        ("route add worker 192.168.1.0/24", "office already has"),
        ("route add ofice 10.1.0.0/16", "did you mean office?"),
        ("route add office 10.1.0.1/16", "host bits"),
        ("route remove office 192.168.1.0/25", "office has 192.168.1.0/24"),
        ("route remove office 10.213.0.2", "the address of office"),
        ("invite other --address 10.213.0.3/16", "already belongs to worker"),
        ("invite other --uses 2", "cannot be used with"),
        ("remove ofice", "did you mean office?"),
        ("remove cloud", "is the authority"),
        ("tokens --revoke 1234", "no token with that id"),
    ] {
        exits_with(&cloud, command, 2, words)?;
    }
    exits_with(&office, "route add office 10.1.0.0/16", 2, "only the authority")?;

    cloud.append("[[access]]\nfrom = ['site:worker']\nto = ['any']\nallow = ['icmp']")?;
    cloud.run("reload")?;
    let (good, rule) =
        (text(&cloud)?, |from, allow| format!("[[access]]\nfrom = {from}\nto = ['any']\nallow = {allow}\n"));
    for (table, line, words) in [
        (rule("['site:ofice']", "['icmp']"), 2, "did you mean office?"),
        (rule("['branch']", "['icmp']"), 2, "\"tag:NAME\""),
        (rule("['10.0.0.1/8']", "['icmp']"), 2, "host bits"),
        (rule("[]", "['icmp']"), 2, "allows nothing"),
        (rule("['any']", "['tcp/70000']"), 4, "ports go from 1 to 65535"),
        (rule("['any']", "['tcp/22']\ndeny = ['udp']"), 5, "unknown key `deny`"),
        ("[[peer]]\nname = 'new'\nroutes = ['172.16.0.0/12']\n".into(), 3, "joined with a reusable token"),
    ] {
        fs::write(cloud.file(), format!("{good}{table}"))?;
        exits_with(&cloud, "reload", 2, &format!("plait.toml:{}:", good.lines().count() + line))?;
        exits_with(&cloud, "check", 2, words)?;
    }
    assert_eq!(json(&cloud, "status --json")?["access_rules"], 1);
    office.append(&rule("['any']", "['any']"))?;
    exits_with(&office, "reload", 2, "access rules are set on the authority")?;

    // A rule outlives its site, whose name no group may then take.
    fs::write(cloud.file(), good)?;
    cloud.run("remove worker")?;
    cloud.run("remove worker")?;
    exits_with(&cloud, "check", 0, "site:worker, which stands for no site")?;
    exits_with(&site("worker")?, &format!("join {} --name worker", cloud.run("invite --reusable")?.trim()), 1, "in use")
}

#[test]
fn a_share_admits_a_tag_for_as_long_as_the_site_has_it() -> Result<()> {
    let ((cloud, office), folder) = (linked()?, tempfile::tempdir()?);
    cloud.append(&format!("[[share]]\nname = 'logs'\ndir = {:?}\nread = ['tag:branch']", folder.path()))?;
    cloud.run("reload")?;
    let admits =
        |wanted| eventually("the share follows", || Ok(office.attempt("ls cloud:logs")?.status.success() == wanted));
    admits(false)?;
    cloud.run("tag add office branch")?;
    admits(true)?;
    cloud.run("tag remove office branch")?;
    admits(false)
}

#[test]
fn tokens_are_listed_without_their_secrets_and_a_revoked_one_admits_nobody() -> Result<()> {
    let (cloud, _office) = linked()?;
    let tokens = [cloud.run("invite north")?, cloud.run("invite --reusable")?];
    let listed = json(&cloud, "tokens --json")?;
    for open in listed["tokens"].as_array().unwrap() {
        for _ in 0..2 {
            cloud.run(&format!("tokens --revoke {}", open["id"].as_str().unwrap()))?;
        }
    }
    assert_eq!((events(&cloud, "token_revoked")?.len(), json(&cloud, "tokens --json")?), (2, json!({"tokens": []})));
    for token in tokens.iter().map(|token| token.trim()) {
        exits_with(&site("north")?, &format!("join {token} --name north"), 1, "does not know this token")?;
        assert!(!format!("{listed}{}", cloud.run("events --json")?).contains(&token[50..80]));
    }
    eventually("both are on record", || Ok(events(&cloud, "join_refused")?.len() == 2))
}

#[test]
fn the_ca_is_changed_by_two_commands_that_can_be_repeated() -> Result<()> {
    let (cloud, mut office) = linked()?;
    office.stop()?;
    let first = json(&cloud, "ca status --json")?["fingerprint"].clone();
    cloud.run("ca rotate")?;
    let started = json(&cloud, "ca status --json")?;
    cloud.run("ca rotate")?;
    assert_eq!((json(&cloud, "ca status --json")?, &started["old"]["fingerprint"]), (started.clone(), &first));
    exits_with(&cloud, "ca retire", 2, "office")?;
    office.up()?;
    eventually("it moves", || Ok(cloud.attempt("ca retire")?.status.success()))?;
    cloud.run("ca retire")?;
    assert_eq!((events(&cloud, "ca_retired")?.len(), &json(&cloud, "ca status --json")?["old"]), (1, &Value::Null));
    office.stop()?;
    office.up()?;
    office.wait()
}

#[test]
fn a_join_that_was_cut_short_is_no_obstacle_once_its_keys_are_revoked() -> Result<()> {
    let ((cloud, _office), worker) = (linked()?, site("worker")?);
    let token = cloud.run("invite --reusable")?;
    for _ in 0..3 {
        join(&worker, &token, "--name worker")?;
        fs::remove_file(worker.folder().join("pki/site.json"))?;
        fs::remove_file(worker.file())?;
        cloud.run("remove worker")?;
    }
    join(&worker, &token, "--name worker").map(drop)
}
