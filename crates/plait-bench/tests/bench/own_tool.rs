//! A user's own tool, which needs neither root nor another program.

use anyhow::Result;

use crate::{SCORE, Workdir, assert_says, printed};

#[test]
fn setups_warm_up_and_take_turns_over_the_whole_matrix() -> Result<()> {
    let dir = Workdir::new(&SCORE.replace("warmup = \"0s\"", ""))?;
    assert_says(&dir.expect(0, "check plan.toml")?, "plan: 4 cases, about");
    assert_says(&dir.run(0, "")?, "card against plain, in 2 cases: better in 2 (3.00×); clearly worse in none.");
    let turns = "1/10 3/10 1/10 3/10 3/10 1/10 1/20 3/20 1/20 3/20 3/20 1/20 ";
    assert_eq!(dir.read("calls").replace('\n', " "), turns);
    assert!(
        dir.read("out/results.csv")
            .starts_with("setup,tool,size,run,metric,value,unit\nplain,mine,10,1,score,10,points\n")
    );
    assert_eq!(dir.cells("score", &["value"])?, ["10", "10", "30", "30", "20", "20", "60", "60"]);
    assert!(std::fs::read(dir.path("out/charts/mine-score.png"))?.starts_with(b"\x89PNG"));
    assert!(dir.left_nothing_behind());
    Ok(())
}

#[test]
fn where_the_device_loses_is_said_plainly() -> Result<()> {
    let dir = Workdir::new(&SCORE.replace("$0 * GAIN", "GAIN == 1 ? 160 : $0 * $0").replace("points", "B/s"))?;
    dir.run(0, "")?;
    let report = dir.read("out/report.html");
    assert_says(&report, "card against plain, in 2 cases: faster in 1 (2.50×); slower in 1 (0.625×).");
    assert_says(&report, "slower: 0.625× (0.625 to 0.625), 100 B/s against 160 B/s [size 10]");
    assert!(report.find("Findings") < report.find("<img"));
    Ok(())
}

#[test]
fn a_failed_case_spoils_no_other_and_is_tried_again() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    printed(1, dir.command("run plan.toml --out out").env("FAILING", "10").output()?)?;
    assert_eq!(dir.cells("score", &["size"])?, ["20"; 4]);
    assert_says(&dir.read("out/report.html"), "2 cases failed: sh exited with status 1");
    assert_says(&dir.read("out/errors.log"), "mine (size 10, card) failed");
    dir.run(0, "--resume")?;
    assert_eq!(dir.rows("score")?.len(), 8);
    Ok(())
}

#[test]
fn a_case_counts_only_if_the_devices_counter_rises() -> Result<()> {
    let counted = SCORE.replace("[setup.plain]", "[setup.plain]\nmust_increase = ['echo', 'requests: 7']");
    let dir = Workdir::new(&counted.replace("[setup.card]", "[setup.card]\nmust_increase = ['wc', '-l', 'calls']"))?;
    assert_says(&dir.run(1, "")?, "the device was not used; must_increase read 7, then 7");
    assert_eq!(dir.cells("score", &["setup"])?, ["card"; 4]);
    Ok(())
}

#[test]
fn a_users_text_stays_text() -> Result<()> {
    let text = "=1+1<script>x</script>;touch ran $(touch ran) {size}/../..";
    let plan = SCORE.replace("[10, 20] }", &format!("[10], '@label' = ['{text}', 'b'] }}\nname = '../{text}'"));
    let dir = Workdir::new(&plan.replace("\"{size}\"]", "\"{size}\", \"{@label}\"]").replace("$GAIN/$0", "$1"))?;
    dir.run(0, "")?;
    assert_eq!(dir.read("calls").lines().next(), Some(text));
    assert_eq!(dir.cells("score", &["'@label"])?[0], format!("'{text}"));
    assert!(!dir.read("out/report.html").contains("<script"));
    assert!(!dir.path("ran").exists());
    assert!(dir.path("out/charts").read_dir()?.count() > 0);
    Ok(())
}

#[test]
fn a_command_that_hangs_is_ended() -> Result<()> {
    let dir = Workdir::new(
        &SCORE.replace("[tool.mine]", "[tool.mine]\ntimeout = '100ms'").replace("test $0", "sleep 600; test $0"),
    )?;
    assert_says(&dir.run(1, "--only size=10 --only setup=card")?, "1 case failed: sh did not end within 100ms");
    Ok(())
}

#[test]
fn what_is_missing_is_named_and_installed_only_when_asked() -> Result<()> {
    let dir = Workdir::new(&SCORE.replace("command = [\"sh\"", "packages = ['gadget-tools']\ncommand = [\"gadget\""))?;
    // A package manager that knows one package, whose program is a shell.
    let path = dir.programs(&[
        ("apt-get", "case $* in *install*gadget-tools) ln -s /bin/sh bin/gadget; esac"),
        ("dpkg-query", "test -e bin/gadget && echo install ok installed"),
        ("sudo", "shift; exec \"$@\""),
    ])?;
    let bench = |status, arguments| printed(status, dir.command(arguments).env("PATH", &path).output()?);
    assert_says(&bench(1, "check plan.toml")?, "lacks the package gadget-tools");
    assert_says(&bench(1, "run plan.toml --out out")?, "4 cases failed: the machine lacks gadget");
    bench(0, "run plan.toml --out out --install")?;
    assert_eq!(dir.rows("score")?.len(), 8);
    Ok(())
}

#[test]
fn a_bad_plan_exits_2_and_writes_nothing() -> Result<()> {
    let dir = Workdir::new(&SCORE.replace("baseline = \"plain\"", "baseline = \"plane\""))?;
    assert_says(&dir.run(2, "")?, "line 4: unknown setup \"plane\"; did you mean \"plain\"?");
    assert_says(&dir.expect(2, "check quikc")?, "The built-in plans are quick, ");
    assert!(!dir.path("out").exists());
    Ok(())
}

#[test]
fn two_runs_are_compared_case_by_case() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.run(0, "")?;
    dir.write("plan.toml", &SCORE.replace("GAIN = 3", "GAIN = 6").replace("[10, 20]", "[10, 30]"))?;
    dir.expect(0, "run plan.toml --out later")?;
    let text = dir.expect(0, "compare out later --html both.html")?;
    assert_says(&text, "2.00× (2.00 to 2.00)");
    assert_says(&text, "better in 1, worse in 0, and not clearly different in 1. Only the first has 2 other cases.");
    assert_says(&dir.read("both.html"), "later against out");
    Ok(())
}
