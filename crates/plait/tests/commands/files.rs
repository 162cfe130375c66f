//! Commands with no site running.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use plait_lab::Signal;
use serde_json::json;

use crate::{authority, exits_with, json, site, text};

#[test]
fn init_can_be_repeated_even_after_edits_but_not_contradicted() -> Result<()> {
    let cloud = site("cloud")?;
    let init = "init cloud --endpoint cloud.example.com:7443 --route 10.20.0.0/16";
    assert_eq!(cloud.run(init)?, "", "there is no result to print");
    cloud.set("site", "routes = ['10.20.0.0/16', '10.21.0.0/16']")?;
    let keys = fs::read(cloud.folder().join("pki/site.json"))?;
    exits_with(&cloud, init, 0, "already")?;
    exits_with(&cloud, &init.replace("init cloud", "init hub"), 2, "`name`")?;
    exits_with(&cloud, &init.replace("7443", "443"), 2, "`endpoint`")?;
    exits_with(&cloud, &init.replace("10.20.", "10.30."), 2, "`routes`")?;
    assert_eq!(fs::read(cloud.folder().join("pki/site.json"))?, keys);
    cloud.run("check").map(drop)
}

#[test]
fn init_keeps_a_proxys_tables() -> Result<()> {
    let cloud = site("cloud")?;
    let proxy = "# ours\n[[proxy]]\nlisten = '[::]:443'\nto = '127.0.0.1:80'\ncerts = [{ cert = 'a.pem' }]";
    fs::create_dir_all(cloud.folder())?;
    fs::write(cloud.file(), proxy)?;
    cloud.init("cloud.example.com:7443", "")?;
    assert!(text(&cloud)?.starts_with(proxy));
    cloud.run(&format!("check --file {}", cloud.file().display()))?;
    exits_with(&cloud, "check", 2, "a.pem")
}

#[test]
fn a_command_before_init_says_what_to_do_and_makes_nothing() -> Result<()> {
    let nobody = site("nobody")?;
    for command in ["invite office", "sites", "revoke office", "set data priority=1", "check"] {
        exits_with(&nobody, command, 2, "plait init")?;
    }
    for command in ["status", "reload", "top", "explain tcp 10.0.0.1 10.0.0.2:80", "status --wait 1s"] {
        exits_with(&nobody, command, 1, "not running")?;
    }
    exits_with(&nobody, "join plait1_AAAA", 2, "cut short")?;
    exits_with(&nobody, "init a/b --endpoint a:1", 2, "not a name")?;
    exits_with(&nobody, "init a --endpoint a:1 --route 10.0.0.1/8", 2, "10.0.0.0/8")?;
    assert!(!nobody.folder().join("pki").exists());
    Ok(())
}

#[test]
fn invite_hands_out_free_addresses_of_each_family() -> Result<()> {
    let cloud = authority("--address 10.9.0.2/29 --address fd00::1/64")?;
    let token = cloud.run("invite a --route 192.168.1.0/24")?;
    assert!(token.starts_with("plait1_") && token.lines().count() == 1);
    cloud.run("invite b --address 10.9.0.3")?;
    cloud.run("invite c")?;
    exits_with(&cloud, "invite d --address 10.9.0.4", 2, "belongs to c")?;
    let sites = &json(&cloud, "sites --json")?["sites"];
    assert_eq!(sites[1]["address"], json!(["10.9.0.1/29", "fd00::2/64"]));
    assert_eq!((&sites[1]["routes"], &sites[1]["state"]), (&json!(["192.168.1.0/24"]), &json!("invited")));
    assert_eq!(sites[2]["address"], json!(["10.9.0.3/29"]));
    assert_eq!(sites[3]["address"], json!(["10.9.0.4/29", "fd00::3/64"]));
    cloud.run("invite d")?;
    cloud.run("invite e")?;
    exits_with(&cloud, "invite f", 2, "no free address")
}

#[test]
fn invite_refuses_an_overlap_by_name() -> Result<()> {
    let cloud = authority("--route 10.20.0.0/16 --route 0.0.0.0/0")?;
    cloud.run("invite north --route 192.168.1.0/24")?;
    for route in ["192.168.1.0/24", "192.168.1.128/25 --preference 1", "192.168.0.0/16", "10.213.0.2/32"] {
        exits_with(&cloud, &format!("invite south --route {route}"), 2, "north")?;
    }
    exits_with(&cloud, "invite south --route 10.20.1.0/24", 2, "cloud")?;
    exits_with(&cloud, "invite cloud", 2, "own name")?;
    cloud.run("invite south --route 192.168.1.0/24 --preference 1")?;
    cloud.run("invite south --route 172.16.0.0/24")?;
    assert!(text(&cloud)?.contains("172.16.0.0/24"));
    exits_with(&cloud, "invite south --route 10.20.1.0/24", 2, "cloud")
}

#[test]
fn a_member_may_be_the_way_to_everything_else() -> Result<()> {
    let cloud = authority("--route 10.20.0.0/16")?;
    cloud.run("invite north --route 192.168.1.0/24")?;
    cloud.run("invite exit --route 0.0.0.0/0")?;
    cloud.run("invite south --route 192.168.2.0/24")?;
    exits_with(&cloud, "invite other --route 0.0.0.0/0", 2, "exit")
}

#[test]
fn a_channel_that_would_carry_nothing_is_refused_until_it_goes_first() -> Result<()> {
    let cloud = authority("")?;
    exits_with(&cloud, "set pay match=tcp/5432", 2, "--before sync")?;
    exits_with(&cloud, "set pay match=tcp/5432 --before snyc", 2, "did you mean sync")?;
    cloud.run("set pay match=tcp/5432 --before sync")?;
    let file = text(&cloud)?;
    assert!(file.find("\"ops\"") < file.find("\"pay\"") && file.find("\"pay\"") < file.find("\"sync\""), "{file}");

    cloud.append("[[channel]]\nname = 'idle'\nmatch = ['tcp/22']")?;
    exits_with(&cloud, "check", 0, "idle")
}

#[test]
fn commands_at_the_same_time_lose_nothing() -> Result<()> {
    let cloud = &authority("")?;
    let commands = (0..8).map(|n| format!("invite b{n}")).chain(["set data weight=7".into(), "set ops lanes=3".into()]);
    thread::scope(|scope| {
        let running: Vec<_> = commands.map(|command| scope.spawn(move || cloud.run(&command))).collect();
        running.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
    })?;
    let file = text(cloud)?;
    assert!((2..10).all(|n| file.contains(&format!("10.213.0.{n}/32"))), "{file}");
    assert!(file.contains("weight = 7") && file.contains("lanes = 3"));
    Ok(())
}

#[test]
fn a_command_killed_at_any_moment_can_be_run_again() -> Result<()> {
    for step in 0..10 {
        let cloud = site("cloud")?;
        for command in ["init cloud --endpoint a:1", "invite office", "revoke office", "invite office --replace"] {
            let victim = cloud.host.spawn(cloud.command(command.split(' ')))?;
            thread::sleep(Duration::from_millis(3 * step));
            victim.stop(Signal::KILL)?;
            cloud.run(command)?;
        }
        cloud.run("check")?;
        assert_eq!(json(&cloud, "sites --json")?["sites"][1]["address"], json!(["10.213.0.2/16"]));
    }
    Ok(())
}

#[test]
fn set_keeps_comments_links_and_modes_and_refuses_a_bad_value() -> Result<()> {
    let cloud = authority("")?;
    let real = cloud.folder().join("managed.toml");
    fs::rename(cloud.file(), &real)?;
    fs::set_permissions(&real, fs::Permissions::from_mode(0o604))?;
    symlink(&real, cloud.file())?;
    let before = text(&cloud)?;
    cloud.run("set ops priority_rate=25%")?;
    assert_eq!(fs::read_to_string(&real)?, before.replace("\"10%\"", "\"25%\""));
    assert_eq!(real.metadata()?.mode() & 0o777, 0o604);

    exits_with(&cloud, "set data priority=1 cipher=rot13", 2, "rot13")?;
    exits_with(&cloud, "set dta priority=1", 2, "did you mean data")?;
    exits_with(&cloud, "set data priorty=1", 2, "did you mean `priority`")?;
    exits_with(&cloud, "set sync cipher=integrity-only", 2, "must name a network")?;
    exits_with(&cloud, "set data --remove", 2, "take the rest")
}

#[test]
fn a_broken_file_holds_up_no_revocation() -> Result<()> {
    let cloud = authority("")?;
    cloud.run("invite office")?;
    exits_with(&cloud, "revoke ofice", 2, "did you mean office")?;
    exits_with(&cloud, "revoke office --channel dta", 2, "did you mean data")?;
    exits_with(&cloud, "revoke cloud", 2, "authority")?;
    let good = text(&cloud)?;
    fs::write(cloud.file(), "[site")?;
    cloud.run("revoke office")?;
    fs::write(cloud.file(), good)?;
    assert_eq!(json(&cloud, "sites --json")?["sites"][1]["state"], "revoked");
    exits_with(&cloud, "invite office", 2, "--replace")
}

#[test]
fn check_compares_the_file_with_the_keys() -> Result<()> {
    let cloud = authority("")?;
    cloud.append("[[share]]\nname = 'backups'\ndir = 'missing'\nread = ['ghost']")?;
    exits_with(&cloud, "check", 0, "missing is not a folder")?;
    exits_with(&cloud, "check", 0, "ghost, which is not a [[peer]]")?;
    cloud.set("site", "name = 'hub'")?;
    exits_with(&cloud, "check", 2, "certificates are for cloud")?;
    fs::remove_file(cloud.folder().join("pki/keys/authority/site.key"))?;
    exits_with(&cloud, "check", 2, "site.key")?;
    cloud.run(&format!("check --file {}", cloud.file().display())).map(drop)
}

#[test]
#[ignore = "needs root"]
fn root_leaves_a_services_files_with_the_service() -> Result<()> {
    let cloud = authority("")?;
    let [store, members] = ["pki", "pki/members.json"].map(|name| cloud.folder().join(name));
    [&store, &members, &cloud.file()].into_iter().try_for_each(|path| chown(path, Some(1), Some(1)))?;
    cloud.run("invite office")?;
    assert_eq!([members.metadata()?.uid(), cloud.file().metadata()?.uid()], [1, 1]);
    chown(cloud.folder(), Some(1), Some(1))?;
    fs::set_permissions(cloud.folder(), fs::Permissions::from_mode(0o755))?;
    exits_with(&cloud, "up", 1, "even as root")
}

#[test]
fn every_command_has_a_man_page_and_completes() -> Result<()> {
    let nobody = site("nobody")?;
    nobody.run(&format!("manual {}", nobody.folder().display()))?;
    let completions = nobody.run("completions bash")?;
    for command in ["init", "up", "doctor", "proxy"] {
        assert!(fs::read_to_string(nobody.folder().join(format!("plait-{command}.1")))?.contains(".SH SYNOPSIS"));
        assert!(completions.contains(&format!("plait,{command})")));
    }
    Ok(())
}
