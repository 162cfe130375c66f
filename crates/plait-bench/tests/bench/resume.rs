//! Runs that are cut short, taken up again, or read by a later release.

use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::Result;
use plait_lab::eventually;
use rustix::process::{Pid, Signal, kill_process};

use crate::{SCORE, Workdir, assert_says};

/// Starts a run whose sixth call hangs, with a child of its own, and returns that child's folder in /proc.
fn start_and_hang() -> Result<(Workdir, Child, String)> {
    let hang = "if test $(wc -l <calls) = 6; then sleep 600 & echo $! >pid; wait; fi; test $0";
    let dir = Workdir::new(&SCORE.replace("test $0", hang))?;
    let run = dir.command("run plan.toml --out out").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    eventually("the tool hangs", || Ok(dir.read("pid").ends_with('\n')))?;
    let sleeper = format!("/proc/{}", dir.read("pid").trim());
    Ok((dir, run, sleeper))
}

fn restore(dir: &Workdir, folder: &str, dump: &str) -> Result<()> {
    std::fs::create_dir(dir.path(folder))?;
    Ok(rusqlite::Connection::open(dir.path(folder).join("results.sqlite"))?.execute_batch(dump)?)
}

/// A zombie has ended too; only init can reap it.
fn has_ended(process: &str) -> bool {
    Path::new(process).join("exe").read_link().is_err()
}

#[test]
fn ctrl_c_leaves_a_report_and_no_process_and_resume_repeats_nothing() -> Result<()> {
    let (dir, mut run, sleeper) = start_and_hang()?;
    assert_says(&dir.run(1, "--resume")?, "another run is writing to out");
    kill_process(Pid::from_child(&run), Signal::INT)?;
    assert_eq!(run.wait()?.code(), Some(130));
    eventually("the tool's child ends", || Ok(has_ended(&sleeper)))?;
    assert!(dir.left_nothing_behind());
    assert_eq!(dir.rows("score")?.len(), 5);
    assert_says(&dir.read("out/report.html"), "2 cases unfinished");

    dir.run(0, "--resume")?;
    assert_eq!((dir.rows("score")?.len(), dir.read("calls").lines().count()), (8, 9));
    Ok(())
}

#[test]
fn a_run_that_is_killed_keeps_its_results_and_leaves_nothing_else() -> Result<()> {
    let (dir, mut run, sleeper) = start_and_hang()?;
    run.kill()?;
    run.wait()?;
    eventually("the agent tidies up", || Ok(has_ended(&sleeper) && dir.left_nothing_behind()))?;
    dir.expect(0, "report out")?;
    assert_eq!(dir.rows("score")?.len(), 5);
    Ok(())
}

#[test]
fn results_are_never_overwritten_or_mixed_with_another_plans() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.run(0, "--duration 2s")?;
    let before = dir.read("out/results.csv");
    assert_says(&dir.run(2, "")?, "pass --resume");
    assert_says(&dir.run(2, "--resume --duration 3s")?, "cannot resume");
    dir.write("plan.toml", &SCORE.replace("GAIN = 3", "GAIN = 4"))?;
    assert_says(&dir.run(2, "--resume")?, "cannot resume");
    dir.expect(0, "report out")?;
    assert_eq!(dir.read("out/results.csv"), before);

    // More values and more runs only add, and the duration is remembered.
    dir.write("plan.toml", &SCORE.replace("[10, 20]", "[5, 10, 20]"))?;
    dir.run(0, "--resume --repeat 3")?;
    assert_eq!((dir.rows("score")?.len(), dir.read("calls").lines().count()), (18, 18));
    Ok(())
}

#[test]
fn version_1_of_the_database_still_opens_and_resumes() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    restore(&dir, "out", include_str!("samples/results-1.sql"))?;
    assert_says(
        &dir.expect(0, "report out")?,
        "card is better than plain: 3.00× (3.00 to 3.00), 30.0 points against 10.0",
    );
    dir.run(0, "--resume")?;
    assert_eq!((dir.rows("score")?.len(), dir.read("calls").lines().count()), (8, 4));
    Ok(())
}

#[test]
fn a_tunnel_result_that_names_no_ends_is_one_between_gateways() -> Result<()> {
    let plan = "repeat = 1\nduration = '1s'\nwarmup = '0s'\n[[test]]\ntool = 'tunnel'\nmatrix = { vpn = 'none' }";
    let dir = Workdir::new(plan)?;
    for folder in ["out", "old"] {
        restore(&dir, folder, include_str!("samples/tunnel-1.sql"))?;
    }
    assert_says(&dir.expect(0, "report out")?, "tunnel, gateway-to-gateway, throughput");
    assert!(dir.read("out/results.csv").starts_with("setup,tool,vpn,run,metric,value,unit\n"));
    assert_says(&dir.run(2, "--resume")?, "cannot resume");

    dir.write("plan.toml", &plan.replace("'none'", "'none', ends = ['lan-to-lan', 'gateway-to-gateway']"))?;
    dir.run(0, "--resume --only ends=gateway-to-gateway")?;
    assert_eq!(dir.cells("throughput", &["ends"])?, ["gateway-to-gateway"]);
    assert_says(&dir.expect(0, "compare old out")?, "Of 1 result");
    let relabel = "UPDATE cases SET point = replace(point, 'gateway-to-gateway', 'lan-to-lan')";
    rusqlite::Connection::open(dir.path("out/results.sqlite"))?.execute(relabel, [])?;
    assert_says(&dir.expect(1, "compare old out")?, "no measured case in common");
    Ok(())
}
