//! A user's own tool: a command, and patterns that find numbers in what it prints.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use regex::{Captures, Regex, RegexBuilder};

use super::interface::{Context, Runner, whole_seconds};
use super::need::Need;
use crate::axis::{self, Settings};
use crate::host::{Command, Output};
use crate::metric::{Metric, Sample};
use crate::plan_file::{OwnMetric, OwnTool, Text};
use crate::testbed::{LinkShape, Side};

/// How long a command may run, beyond three times the duration, unless its tool sets `timeout`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{([^{}]+)\}").expect("the pattern is valid"));

#[derive(Clone)]
pub struct Own {
    pub name: String,
    pub written: OwnTool,
    pub metrics: Vec<Metric>,
    patterns: Vec<Regex>,
    timeout: Option<Duration>,
}

impl Own {
    pub fn new(name: &str, written: &OwnTool, axes: &[&str]) -> Result<Self> {
        let commands = || std::iter::once(&written.command).chain(&written.server);
        ensure!(commands().all(|words| !words.is_empty()), "a command needs at least its program");
        check_placeholders(&commands().flatten().collect::<Vec<_>>(), axes)?;
        for package in &written.packages {
            let plain = package.starts_with(char::is_alphanumeric) && !package.contains([' ', '/']);
            ensure!(plain, "{package:?} is not the name of a package");
        }
        ensure!(!written.metrics.is_empty(), "it has no metrics");
        let (mut metrics, mut patterns) = (Vec::<Metric>::new(), Vec::new());
        for OwnMetric { name, pattern, unit, better } in written.metrics.clone() {
            ensure!(metrics.iter().all(|known| known.name != name), "two metrics are named {name:?}");
            let pattern = RegexBuilder::new(&pattern).multi_line(true).crlf(true).build()?;
            ensure!(pattern.captures_len() > 1, "the pattern of {name:?} needs a (group) around its number");
            patterns.push(pattern);
            metrics.push(Metric { name: name.into(), unit: unit.into(), better });
        }
        let timeout = written.timeout.as_ref().map(|timeout| axis::time(&timeout.0)).transpose()?;
        Ok(Self { name: name.to_owned(), written: written.clone(), metrics, patterns, timeout })
    }

    pub fn needs(&self, settings: &Settings) -> Vec<Need> {
        self.commands().map(|(side, words)| Need::own(side, &fill(&words[0].0, settings))).collect()
    }

    pub fn packages(&self) -> impl Iterator<Item = (Side, &str)> {
        self.commands().flat_map(|(side, _)| self.written.packages.iter().map(move |package| (side, package.as_str())))
    }

    fn commands(&self) -> impl Iterator<Item = (Side, &Vec<Text>)> {
        let side = if self.written.server.is_some() { Side::Client } else { Side::Server };
        std::iter::once((side, &self.written.command))
            .chain(self.written.server.iter().map(|words| (Side::Server, words)))
    }

    pub fn prepare(&self, context: &Context) -> Result<Runner> {
        let (mut settings, tool) = (context.settings.clone(), self.clone());
        settings.0.shift_remove(axis::SETUP);
        let command =
            |words: &[Text], settings: &Settings| Command::new(words.iter().map(|word| fill(&word.0, settings)));
        let (host, env, server) = match &self.written.server {
            None => (context.testbed.host(Side::Server)?, context.env.clone(), None),
            Some(words) => {
                let pair = context.testbed.pair(LinkShape::default(), None)?;
                let port = pair.server.free_port()?;
                settings.0.extend([("address".into(), pair.address.to_string()), ("port".into(), port.to_string())]);
                let server = pair.server.serve(command(words, &settings).env(&context.env), port)?;
                (pair.client.clone(), Default::default(), Some(server))
            }
        };
        Ok(Box::new(move |duration| {
            let mut settings = settings.clone();
            settings.0.insert("duration".to_owned(), whole_seconds(duration).to_string());
            let process = host.spawn(command(&tool.written.command, &settings).env(&env))?;
            let output = process.finish(tool.timeout.unwrap_or(3 * duration + DEFAULT_TIMEOUT))?.output;
            server.iter().try_for_each(|server| server.check_alive())?;
            tool.read(&output)
        }))
    }

    fn read(&self, output: &Output) -> Result<Sample> {
        let mut sample = Sample::default();
        for (metric, pattern) in self.metrics.iter().zip(&self.patterns) {
            // Tools print their progress first and their summary last.
            let last = |text| pattern.captures_iter(text).last();
            let Some(found) = last(&output.stdout).or_else(|| last(&output.stderr)) else {
                bail!("the pattern of {} matches nothing; the output ends: {}", metric.name, output.tail());
            };
            let text = found.iter().skip(1).flatten().next().map_or("", |group| group.as_str());
            let value = text.trim().parse::<f64>().ok();
            let value = value.with_context(|| format!("{} is {text:?}, not a number such as 1234.5", metric.name))?;
            sample = sample.with(&metric.name, value);
        }
        Ok(sample)
    }
}

/// Replaces each `{axis}` in one pass, so a value is never read as a placeholder. Other braces are the command's own.
fn fill(word: &str, settings: &Settings) -> String {
    PLACEHOLDER
        .replace_all(word, |found: &Captures| settings.get(&found[1]).unwrap_or(&found[0]).to_owned())
        .into_owned()
}

/// Braces may belong to awk or a shell. They are a typo only if they nearly name an axis that nothing else uses.
fn check_placeholders(words: &[&Text], axes: &[&str]) -> Result<()> {
    let used: Vec<_> =
        words.iter().flat_map(|word| PLACEHOLDER.captures_iter(&word.0)).map(|found| found[1].to_owned()).collect();
    for axis in axes.iter().filter(|axis| !used.iter().any(|name| name == *axis)) {
        let near = |name: &&String| {
            let likeness = strsim::normalized_damerau_levenshtein(&name.trim().to_lowercase(), &axis.to_lowercase());
            likeness >= 0.7 && !axes.contains(&name.as_str())
        };
        if let Some(name) = used.iter().find(near) {
            bail!("{{{name}}} names no axis; did you mean {{{axis}}}?");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tool(command: &str, pattern: &str) -> Result<Own> {
        let text = format!("command = {command}\nmetrics = [{{ name = 'm', pattern = '{pattern}' }}]");
        Own::new("t", &toml::from_str(&text)?, &["size"])
    }

    #[test]
    fn only_axes_are_filled_in_and_only_once() {
        let settings = Settings([("a".to_owned(), "{b}".to_owned()), ("b".to_owned(), "$1 x".to_owned())].into());
        assert_eq!(fill("{a}:{b}:{print $1}:{{b}}", &settings), "{b}:$1 x:{print $1}:{$1 x}");
    }

    #[test]
    fn a_misspelt_placeholder_is_refused_and_awk_is_not() {
        assert!(tool("['x', '{sise}']", "(.)").is_err_and(|error| error.to_string().contains("did you mean {size}")));
        assert!(tool("['awk', '{print}']", "(.)").is_ok());
    }

    #[test]
    fn the_last_match_counts_and_a_grouped_number_is_not_guessed_at() {
        let tool = tool("['x']", r"^rate (\S+)$").unwrap();
        let read = |stdout: &str| tool.read(&Output { stdout: stdout.to_owned(), stderr: "rate 9".to_owned() });
        assert_eq!(read("rate 1\r\nrate 2.5e3\r\n").unwrap().values, [("m".to_owned(), 2500.0)]);
        assert_eq!(read("").unwrap().values[0].1, 9.0);
        assert!(read("rate 1,234").is_err_and(|error| error.to_string().contains("\"1,234\"")));
    }
}
