//! plait-bench, driven as a user drives it.

mod browser;
mod built_in;
mod compare;
mod hosts;
mod own_tool;
mod page;
mod resume;
mod serve;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use anyhow::{Result, ensure};
use tempfile::TempDir;

const BENCH: &str = env!("CARGO_BIN_EXE_plait-bench");

/// A tool whose score is its size times the setup's GAIN. It logs each call, and fails at the size that FAILING names.
const SCORE: &str = r#"
repeat = 2
warmup = "0s"
baseline = "plain"
[setup.plain]
env = { GAIN = 1 }
[setup.card]
env = { GAIN = 3 }
[[test]]
tool = "mine"
matrix = { size = [10, 20] }
[tool.mine]
command = ["sh", "-c", 'echo "$GAIN/$0" >> calls; test $0 != "$FAILING" && echo "score $(($0 * GAIN))"', "{size}"]
metrics = [{ name = "score", pattern = 'score (\d+)', unit = "points", better = "higher" }]
"#;

type Row = HashMap<String, String>;

/// A folder to work in. It also serves as TMPDIR, so that whatever a run leaves behind shows.
struct Workdir(TempDir);

impl Workdir {
    fn new(plan: &str) -> Result<Self> {
        let dir = Self(tempfile::tempdir()?);
        fs::create_dir(dir.path("tmp"))?;
        dir.write("plan.toml", plan)?;
        Ok(dir)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.path(name), text)?)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Makes shell scripts of these names, and returns a PATH on which they come first.
    fn programs(&self, scripts: &[(&str, &str)]) -> Result<String> {
        fs::create_dir(self.path("bin"))?;
        for (name, script) in scripts {
            // By another process: one that a parallel test forks could hold this one's descriptor, and block the exec.
            let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\"; chmod +x \"$0\"";
            Command::new("sh").args(["-c", write]).arg(self.path("bin").join(name)).arg(script).status()?;
        }
        Ok(format!("{}:{}", self.path("bin").display(), std::env::var("PATH")?))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(BENCH);
        command.args(arguments.split_whitespace()).current_dir(&self.0).env("TMPDIR", self.path("tmp"));
        command
    }

    /// Returns all that the program printed, if it exits with `status`.
    fn expect(&self, status: i32, arguments: &str) -> Result<String> {
        printed(status, self.command(arguments).output()?)
    }

    fn run(&self, status: i32, options: &str) -> Result<String> {
        self.expect(status, &format!("run plan.toml --out out {options}"))
    }

    /// The rows of results.csv that are of one metric.
    fn rows(&self, metric: &str) -> Result<Vec<Row>> {
        let rows: Vec<Row> =
            csv::Reader::from_path(self.path("out/results.csv"))?.deserialize().collect::<Result<_, _>>()?;
        Ok(rows.into_iter().filter(|row| row["metric"] == metric).collect())
    }

    /// Some columns of those rows, joined by spaces.
    fn cells(&self, metric: &str, columns: &[&str]) -> Result<Vec<String>> {
        let cells = |row: &Row| columns.iter().map(|column| row[*column].as_str()).collect::<Vec<_>>().join(" ");
        Ok(self.rows(metric)?.iter().map(cells).collect())
    }

    fn left_nothing_behind(&self) -> bool {
        fs::read_dir(self.path("tmp")).is_ok_and(|mut entries| entries.next().is_none())
    }
}

fn printed(status: i32, output: Output) -> Result<String> {
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.code() == Some(status), "{}, not {status}:\n{text}", output.status);
    Ok(text)
}

#[track_caller]
fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}
