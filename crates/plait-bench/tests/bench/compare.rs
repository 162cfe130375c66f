//! Telling runs, and tests, apart.

use anyhow::Result;

use crate::{SCORE, Workdir, assert_says, printed};

#[test]
fn a_metric_with_no_better_direction_differs_only_if_it_changed() -> Result<()> {
    let plan = SCORE.replace("higher", "neither");
    let dir = Workdir::new(&plan)?;
    dir.run(0, "")?;
    assert_eq!(dir.expect(0, "compare out out")?.matches("not clearly different").count(), 5);
    dir.write("plan.toml", &plan.replace("GAIN = 3", "GAIN = 4"))?;
    dir.expect(0, "run plan.toml --out later")?;
    assert_says(&dir.expect(0, "compare out later")?, "not clearly different in 2. It differs in 2");
    Ok(())
}

#[test]
fn changed_conditions_and_failed_cases_are_shown() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.run(0, "")?;
    dir.write("plan.toml", &SCORE.replace("GAIN = 3", "GAIN = 4"))?;
    printed(1, dir.command("run plan.toml --out later --warmup 10ms").env("FAILING", "20").output()?)?;
    let text = dir.expect(0, "compare out later")?.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in ["setup card: GAIN 3 4", "mine: warm-up 0s 10ms", "mine (size 20, setup card) measured failed"] {
        assert_says(&text, expected);
    }
    Ok(())
}

#[test]
fn failed_cases_are_shown_when_no_other_is_left() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.run(0, "")?;
    printed(1, dir.command("run plan.toml --out later --only size=20").env("FAILING", "20").output()?)?;
    let text = dir.expect(1, "compare out later")?.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_says(&text, "no measured case in common");
    assert_says(&text, "mine (size 20, setup card) measured failed");
    Ok(())
}

#[test]
fn a_default_matches_the_same_value_written_out() -> Result<()> {
    let plan = "repeat = 1\nduration = '10ms'\n[[test]]\ntool = 'cipher'\nmatrix = { size = '1KiB' }";
    let dir = Workdir::new(plan)?;
    dir.run(0, "")?;
    dir.write("plan.toml", &plan.replace("'1KiB'", "1024, cores = 1"))?;
    dir.expect(0, "run plan.toml --out later")?;
    assert_says(&dir.expect(0, "compare out later")?, "Of 1 result");
    Ok(())
}

#[test]
fn the_table_of_several_tests_names_each_in_its_last_column() -> Result<()> {
    let plan = format!("{SCORE}[[test]]\nname = '=again'\ntool = 'mine'\nmatrix = {{ size = 10 }}");
    let dir = Workdir::new(&plan)?;
    dir.run(0, "--repeat 1 --only setup=card")?;
    assert_says(&dir.read("out/results.csv"), "setup,tool,size,run,metric,value,unit,test\n");
    assert_eq!(dir.cells("score", &["test"])?, ["mine", "mine", "'=again"]);

    let dir = Workdir::new(&plan.replace("size = 10", "size = 10, test = 'axis'"))?;
    dir.run(0, "--repeat 1 --only setup=card --only size=10")?;
    assert_eq!(dir.cells("score", &["test", "test-2"])?, [" mine", "axis '=again"]);
    Ok(())
}
