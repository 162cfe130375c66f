//! Revocation, replacement, renewal and restoring from a backup.

use std::{fs, process::Command, thread, time::Duration};

use anyhow::Result;
use plait_lab::{CLOUD, Echo, OFFICE, Probe, eventually};

use crate::{ECHO, admit, cannot_reach, reaches, sees, star, start_authority, status};

#[test]
#[ignore = "needs root"]
fn a_revoked_site_is_out_when_the_command_returns_even_with_a_bad_file_and_stays_out() -> Result<()> {
    let (_switch, [mut cloud, mut office]) = star(["cloud", "office"])?;
    let _echoes = [Echo::start(&cloud.host, ECHO)?, Echo::start(&cloud.host, 53)?];
    start_authority(&mut cloud, "")?;
    admit(&cloud, &mut office, "")?;
    reaches(&office.host, CLOUD)?;

    cloud.run("revoke office --channel data")?;
    assert!(cannot_reach(&office.host, CLOUD));
    eventually("ops still serves", || Probe::once(&office.host, (CLOUD, 53), 100))?;
    office.wait()?;

    let good = fs::read(cloud.file())?;
    cloud.append("[nonsense]")?;
    cloud.run("revoke office")?;
    assert!(!Probe::once(&office.host, (CLOUD, 53), 100).unwrap_or(false));
    eventually("the office is told", || Ok(status(&office)?["warnings"][0]["kind"] == "revoked"))?;
    fs::write(cloud.file(), good)?;
    for site in [&mut cloud, &mut office] {
        site.kill()?;
        site.up()?;
    }
    eventually("it is refused", || Ok(office.log().contains("refuses this site's certificate: it is revoked")))?;
    assert!(!office.peer()?.up);
    eventually("it knows why", || Ok(status(&office)?["peers"][0]["last_error_kind"] == "certificate"))
}

#[test]
#[ignore = "needs root"]
fn a_gateway_is_replaced_under_its_own_name_and_address() -> Result<()> {
    let (_switch, [mut cloud, mut old, mut new]) = star(["cloud", "office", "office"])?;
    let _echo = Echo::start(&new.host, ECHO)?;
    start_authority(&mut cloud, "")?;
    admit(&cloud, &mut old, "")?;
    admit(&cloud, &mut new, "--replace")?;
    reaches(&cloud.host, OFFICE)?;
    sees(&old, "cloud", false)
}

#[test]
#[ignore = "needs root"]
fn certificates_are_renewed_and_a_site_whose_own_have_lapsed_comes_back() -> Result<()> {
    let (_switch, [mut cloud, mut office]) = star(["cloud", "office"])?;
    let _echo = Echo::start(&cloud.host, ECHO)?;
    start_authority(&mut cloud, "cert_lifetime = '9s'")?;
    admit(&cloud, &mut office, "")?;
    let first = status(&office)?["cert_expiry"].as_i64();
    eventually("it renews", || Ok(status(&office)?["cert_expiry"].as_i64() > first))?;

    office.stop()?;
    cloud.stop()?;
    thread::sleep(Duration::from_secs(10));
    office.up()?;
    assert_eq!(status(&office)?["warnings"][0]["kind"], "cert_expiry");
    cloud.up()?;
    reaches(&office.host, CLOUD)
}

#[test]
#[ignore = "needs root"]
fn a_copy_of_a_running_authoritys_folder_restores_it() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let backup = tempfile::tempdir()?;
    let copy = |from: &std::path::Path, to: &std::path::Path| Command::new("cp").arg("-aT").args([from, to]).status();
    let priority = |site: &plait_lab::Site, wanted| {
        eventually("the table arrives", || Ok(site.peer()?.channel("data")?.priority == wanted))
    };
    start_authority(&mut cloud, "")?;
    admit(&cloud, &mut north, "")?;
    admit(&cloud, &mut south, "")?;
    assert!(copy(cloud.folder(), backup.path())?.success());
    cloud.run("revoke south")?;
    cloud.run("set data priority=3")?;
    priority(&north, 3)?;

    cloud.kill()?;
    fs::remove_dir_all(cloud.folder())?;
    assert!(copy(backup.path(), cloud.folder())?.success());
    cloud.up()?;
    priority(&north, 5)?;
    eventually("the revocation comes back", || Ok(status(&cloud)?["peers"][1]["revoked"] == true))?;
    cloud.run("set data priority=2")?;
    priority(&north, 2)?;
    sees(&cloud, "south", false)
}
