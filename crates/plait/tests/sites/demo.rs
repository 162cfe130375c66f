//! `plait demo`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use plait_lab::Host;

use crate::fixtures::*;

/// Runs the demo, checks that it shows every channel and leaves no file, and returns what it printed.
fn demo(host: &Host, options: &[&str]) -> Result<String> {
    let (mut demo, temporary) = (Command::new(PLAIT), tempfile::tempdir()?);
    demo.arg("demo").args(options).env("TMPDIR", temporary.path()).env("PATH", "");
    let shown = host.run(demo)?;
    for channel in ["ops", "sync", "data"] {
        assert!(shown.lines().any(|line| line.trim().starts_with(channel) && line.contains("aes-256-gcm")), "{shown}");
    }
    assert_eq!(fs::read_dir(temporary.path())?.count(), 0);
    Ok(shown)
}

#[test]
#[ignore = "needs root"]
fn the_demo_measures_a_real_link_and_leaves_nothing() -> Result<()> {
    let host = Host::new("newcomer")?;
    let interfaces = || host.run(command("cat /proc/net/dev"));
    let before = interfaces()?;
    let shown = demo(&host, &[])?;
    let delay = |row| -> Result<f64> {
        let figure = shown.lines().find_map(|line| line.trim().strip_prefix(row)?.split_whitespace().next());
        Ok(figure.with_context(|| format!("no row {row}: {shown}"))?.parse()?)
    };
    for row in ["no backup", "backup, one plain queue", "backup, three channels", "lossy, three channels"] {
        assert!(delay(row)? >= 20.0, "quicker than the link itself: {shown}");
    }
    // A queue shared with the backup adds 200 ms. Priority must save most of that, in the same run.
    assert!(delay("backup, three channels")? < delay("backup, one plain queue")? / 3.0, "{shown}");
    assert_eq!(interfaces()?, before);
    Ok(())
}

#[test]
fn the_demo_needs_no_privilege_on_loopback() -> Result<()> {
    assert!(demo(&Host::local("newcomer")?, &["--no-interface"])?.contains("loopback"));
    Ok(())
}
