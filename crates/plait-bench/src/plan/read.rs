//! From a plan's text to a checked plan. Every refusal names its line.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use toml::Spanned;

use super::{BUILT_IN, Figure, Outline, Overrides, Plan, Point, Test};
use crate::axis::{self, ENDS, LAN_TO_LAN, SETUP};
use crate::message::UsageError;
use crate::plan_file::{self, File, Hosts, Setup, Text};
use crate::tools::own::Own;
use crate::tools::{self, Tool};

const MAX_CASES: usize = 100_000;
/// The other columns of results.csv, and the placeholders of a user's command.
const RESERVED: [&str; 9] = [SETUP, "tool", "run", "metric", "value", "unit", "duration", "address", "port"];

impl Plan {
    /// Reads the file `name`, or else the built-in plan of that name.
    pub fn load(name: &Path, overrides: &Overrides) -> Result<Self> {
        let built_in = BUILT_IN.iter().find(|(known, _)| name.as_os_str().eq_ignore_ascii_case(known));
        let text = match built_in {
            Some((_, text)) if !name.is_file() => (*text).to_owned(),
            _ => std::fs::read_to_string(name).map_err(|error| {
                let names = BUILT_IN.map(|(name, _)| name).join(", ");
                UsageError(format!("cannot read the plan {}: {error}\nThe built-in plans are {names}.", name.display()))
            })?,
        };
        let title = name.file_stem().unwrap_or_default().to_string_lossy();
        Self::parse(&text, &title, overrides).with_context(|| format!("in {}", name.display()))
    }

    /// Checks a plan's text. `title` serves if the plan gives none.
    pub fn parse(text: &str, title: &str, overrides: &Overrides) -> Result<Self, UsageError> {
        plan(text, title, overrides).map_err(|error| UsageError(format!("{error:#}").trim_end().to_owned()))
    }
}

fn plan(text: &str, title: &str, overrides: &Overrides) -> Result<Plan> {
    let file: File = toml_edit::de::from_str(text)?;
    let reader = Reader { text, file: &file, overrides };
    ensure!(!file.test.is_empty(), "the plan has no [[test]]");

    let mut setups = IndexMap::new();
    for (name, setup) in &file.setup {
        reader.at(setup, check_setup).with_context(|| format!("setup {name:?}"))?;
        setups.insert(name.clone(), setup.get_ref().clone());
    }
    if setups.is_empty() {
        setups.insert("default".to_owned(), Setup::default());
    }
    let names: Vec<_> = setups.keys().cloned().collect();
    let baseline = match &file.baseline {
        Some(name) => reader.at(name, |name| choose("setup", &name.0, &names))?,
        None => names[0].clone(),
    };
    if let Some(hosts) = &file.hosts {
        reader.at(hosts, check_hosts)?;
    }

    let (mut tests, mut tools) = (Vec::<Test>::new(), Vec::new());
    let mut cases = 0_usize;
    for written in &file.test {
        let tool = reader.tool(written)?;
        let test = reader.test(written, &tool, &tests, &names, &baseline)?;
        cases = cases.saturating_add(test.matrix.values().map(Vec::len).fold(1, usize::saturating_mul));
        ensure!(cases <= MAX_CASES, "the plan has more than {MAX_CASES} cases; split it");
        tests.push(test);
        tools.push(tool);
    }
    let figures = file.figure.iter().map(|written| reader.at(written, |written| figure(written, &tests, &tools)));
    let outline = Outline {
        title: file.title.clone().unwrap_or_else(|| title.to_owned()),
        about: file.about.clone(),
        figures: figures.collect::<Result<_>>()?,
        tests,
    };
    Ok(Plan { text: text.to_owned(), outline, hosts: file.hosts.map(Spanned::into_inner), setups, tools })
}

struct Reader<'a> {
    text: &'a str,
    file: &'a File,
    overrides: &'a Overrides,
}

impl Reader<'_> {
    fn at<T, U>(&self, value: &Spanned<T>, read: impl FnOnce(&T) -> Result<U>) -> Result<U> {
        let line = self.text.bytes().take(value.span().start).filter(|&byte| byte == b'\n').count() + 1;
        read(value.get_ref()).with_context(|| format!("line {line}"))
    }

    fn tool(&self, test: &plan_file::Test) -> Result<Tool> {
        let own = self.file.tool.keys().cloned();
        let known: Vec<_> = own.chain(tools::BUILT_IN.iter().map(|tool| tool.name.to_owned())).collect();
        let name = self.at(&test.tool, |name| choose("tool", name, &known))?;
        match self.file.tool.get(&name) {
            Some(own) => {
                let axes: Vec<_> = test.matrix.keys().map(String::as_str).collect();
                self.at(own, |own| Own::new(&name, own, &axes).with_context(|| format!("tool {name:?}"))).map(Tool::Own)
            }
            None => Ok(Tool::BuiltIn(tools::built_in(&name).expect("the name was chosen from these"))),
        }
    }

    fn test(
        &self,
        test: &plan_file::Test,
        tool: &Tool,
        earlier: &[Test],
        setups: &[String],
        base: &str,
    ) -> Result<Test> {
        let mut matrix = IndexMap::new();
        for (axis, values) in &test.matrix {
            self.at(values, |values| {
                let (axis, values) = read_axis(tool, axis, &values.0)?;
                ensure!(matrix.insert(axis.clone(), values).is_none(), "the axis {axis} is given twice");
                Ok(())
            })?;
        }
        if tool.axes().iter().any(|axis| axis.name == ENDS.name) {
            matrix.entry(ENDS.name.to_owned()).or_insert_with(|| vec![LAN_TO_LAN.to_owned()]);
        }
        if let Some(provider) = &self.overrides.provider
            && let Some(axis) = tool.axes().iter().find(|axis| axis.name == "provider")
        {
            matrix.insert(axis.name.to_owned(), vec![axis.read(provider).context("--provider")?]);
        }
        let chosen = match &test.setups {
            Some(names) => {
                self.at(names, |names| distinct(names.0.iter().map(|name| choose("setup", name, setups))))?
            }
            None => setups.to_vec(),
        };

        let mut baselines = Point::new();
        if let Some(baseline) = &test.baseline {
            baselines = self.at(baseline, |baseline| point(baseline, &matrix, tool))?;
        }
        if chosen.len() > 1 {
            let baseline = chosen.iter().find(|name| *name == base).unwrap_or(&chosen[0]);
            baselines.insert(SETUP.to_owned(), baseline.clone());
        }
        matrix.insert(SETUP.to_owned(), chosen);

        let metrics = tool.metrics().to_vec();
        let known: Vec<_> = metrics.iter().map(|metric| metric.name.to_string()).collect();
        let leading = match (&test.metrics, tool) {
            (Some(names), _) => {
                self.at(names, |names| distinct(names.0.iter().map(|n| choose("metric", n, &known))))?
            }
            (None, Tool::Own(_)) => known,
            (None, Tool::BuiltIn(_)) => Vec::new(),
        };

        let (file, overrides) = (self.file, self.overrides);
        let repeat = overrides.repeat.or(self.inherit(&test.repeat, &file.repeat, axis::repeat)?).unwrap_or(5);
        let duration = overrides.duration.or(self.inherit(&test.duration, &file.duration, axis::duration)?);
        let duration = duration.unwrap_or(Duration::from_secs(10));
        let warmup = overrides.warmup.or(self.inherit(&test.warmup, &file.warmup, axis::time)?);
        let warmup = warmup.unwrap_or((duration / 4).min(Duration::from_secs(2)));
        let name = self.name(test, tool, earlier)?;
        Ok(Test { name, tool: tool.name().to_owned(), matrix, baselines, metrics, leading, repeat, duration, warmup })
    }

    fn name(&self, test: &plan_file::Test, tool: &Tool, earlier: &[Test]) -> Result<String> {
        let free = |name: &String| earlier.iter().all(|test| test.name != *name);
        let Some(name) = &test.name else { return Ok(super::unique_name(tool.name(), free)) };
        self.at(name, |name| {
            ensure!(free(name), "another test is already named {name:?}");
            Ok(name.clone())
        })
    }

    /// A test's own value, or else the plan's.
    fn inherit<T>(
        &self,
        own: &Option<Spanned<Text>>,
        shared: &Option<Spanned<Text>>,
        read: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        own.as_ref().or(shared.as_ref()).map(|value| self.at(value, |value| read(&value.0))).transpose()
    }
}

fn read_axis(tool: &Tool, name: &str, values: &[String]) -> Result<(String, Vec<String>)> {
    let name = match tool {
        Tool::BuiltIn(tool) => {
            choose("axis", name, &tool.axes.iter().map(|axis| axis.name.to_owned()).collect::<Vec<_>>())?
        }
        Tool::Own(_) if RESERVED.contains(&name) => bail!("an axis cannot be named {name}; that name has another use"),
        Tool::Own(_) => name.to_owned(),
    };
    let values =
        distinct(values.iter().map(|value| tool.spell(&name, value))).with_context(|| format!("axis {name}"))?;
    Ok((name, values))
}

fn figure(written: &plan_file::Figure, tests: &[Test], tools: &[Tool]) -> Result<Figure> {
    let name = choose("test", &written.test, &tests.iter().map(|test| test.name.clone()).collect::<Vec<_>>())?;
    let (test, tool) = tests.iter().zip(tools).find(|(test, _)| test.name == name).expect("it was chosen from these");
    let metrics: Vec<_> = test.metrics.iter().map(|metric| metric.name.to_string()).collect();
    Ok(Figure {
        what: written.what.clone(),
        published: written.published.clone(),
        test: name,
        metric: choose("metric", &written.metric, &metrics)?,
        of: point(&written.of, &test.matrix, tool)?,
        over: point(&written.over, &test.matrix, tool)?,
        percent: written.percent,
        note: written.note.clone(),
    })
}

/// Checks that each coordinate and its value occur in `matrix`.
fn point(written: &IndexMap<String, Text>, matrix: &IndexMap<String, Vec<String>>, tool: &Tool) -> Result<Point> {
    let axes: Vec<_> = matrix.keys().cloned().collect();
    let coordinate = |(axis, value): (&String, &Text)| {
        let axis = choose("axis", axis, &axes)?;
        let value = choose(&axis, &tool.spell(&axis, &value.0)?, &matrix[&axis])?;
        Ok((axis, value))
    };
    written.iter().map(coordinate).collect()
}

fn check_setup(setup: &Setup) -> Result<()> {
    for name in setup.env.keys() {
        ensure!(!name.is_empty() && !name.contains(['=', '\0', ' ']), "{name:?} cannot name a variable");
    }
    ensure!(setup.must_increase.as_ref().is_none_or(|command| !command.is_empty()), "must_increase names no command");
    Ok(())
}

fn check_hosts(hosts: &Hosts) -> Result<()> {
    ensure!(hosts.server.address.is_some(), "the server needs `address`: the one at which the client reaches it");
    for destination in [&hosts.server.ssh, &hosts.client.ssh].into_iter().flatten() {
        let destination = destination.trim();
        ensure!(
            !destination.is_empty() && !destination.starts_with('-') && !destination.contains(' '),
            "ssh = {destination:?} must be one destination, such as \"user@lab1\"; options go in `ssh_options`"
        );
    }
    Ok(())
}

/// The known name that `name` means, whatever its case and the spaces around it.
fn choose(what: &str, name: &str, known: &[String]) -> Result<String> {
    let exact = known.iter().find(|known| *known == name);
    let found = exact.or_else(|| known.iter().find(|known| known.trim().eq_ignore_ascii_case(name.trim())));
    found.cloned().ok_or_else(|| {
        let near = known.iter().find(|known| strsim::damerau_levenshtein(known, name) <= 2);
        let hint = near.map(|near| format!("did you mean {near:?}? ")).unwrap_or_default();
        anyhow!("unknown {what} {name:?}; {hint}choose from: {}", known.join(", "))
    })
}

fn distinct(values: impl Iterator<Item = Result<String>>) -> Result<Vec<String>> {
    let mut seen = indexmap::IndexSet::new();
    for value in values {
        if let Some(twice) = seen.replace(value?) {
            bail!("{twice:?} is listed twice");
        }
    }
    ensure!(!seen.is_empty(), "the list is empty");
    Ok(seen.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        Plan::parse(text, "plan", &Overrides::default()).err().expect("the plan is refused").0
    }

    #[test]
    fn every_built_in_plan_is_valid() {
        for (name, text) in BUILT_IN {
            let plan = Plan::parse(text, name, &Overrides::default()).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(!plan.outline.about.is_empty(), "{name}");
        }
    }

    #[test]
    fn a_plan_saved_on_windows_and_typed_loosely_means_the_same() {
        let clean = "duration = \"2s\"\nbaseline = \"b\"\n[setup.a]\n[setup.b]\n[[test]]\ntool = \"https\"\n\
                     matrix = { server = [\"nginx\"], size = [\"140KB\"], cores = [1] }\n";
        let loose = "\u{feff}duration = \"2 S\"\r\nbaseline = \"B \"\r\n[setup.a]\r\n[setup.b]\r\n[[test]]\r\n\
                     tool = \" HTTPS\"\r\nmatrix = { Server = \"NGINX\", size = [\"140 kb\"], cores = [\"1\"] }\r\n";
        let outline = |text| serde_json::to_string(&plan(text, "", &Overrides::default()).unwrap().outline).unwrap();
        assert_eq!(outline(loose), outline(clean));
    }

    #[test]
    fn a_refusal_names_the_line_and_the_cure() {
        for (text, expected) in [
            ("[[test]]\ntool = \"htps\"", "line 2: unknown tool \"htps\"; did you mean \"https\"?"),
            ("[[test]]\ntool = \"https\"\n\nmatrix = { core = [1] }", "line 4: unknown axis \"core\"; did you mean"),
            ("[[test]]\ntool = \"https\"\nmatrix = { size = [\"1kb\", \"1KB\"] }", "\"1KB\" is listed twice"),
            ("[[test]]\ntool = \"https\"\nmatrix = { size = [] }", "line 3: axis size: the list is empty"),
            ("duration = 10\n[[test]]\ntool = \"https\"", "line 1: \"10\" is not a duration"),
            ("repeat = 0\n[[test]]\ntool = \"https\"", "line 1: repeat must be"),
            ("baseline = \"x\"\n[setup.card]\n[[test]]\ntool = \"https\"", "line 1: unknown setup \"x\""),
            ("\nrepeats = 3", "line 2"),
            ("[[test]]\ntool = \"https\"\nmatrix = { size = [[1]] }", "line 3"),
            ("repeat = 3", "no [[test]]"),
            (
                "[hosts]\nserver = { ssh = \"-oProxyCommand=x\", address = \"::1\" }\nclient = {}\n[[test]]\ntool = \"https\"",
                "options go in `ssh_options`",
            ),
        ] {
            assert!(refusal(text).contains(expected), "{text}\n{}", refusal(text));
        }
    }

    #[test]
    fn a_matrix_too_large_to_run_is_refused_before_it_is_expanded() {
        let values = format!("{:?}", (1..100).collect::<Vec<_>>());
        let axes: Vec<_> = (0..12).map(|axis| format!("a{axis} = {values}")).collect();
        let tool = "[tool.t]\ncommand = [\"true\"]\nmetrics = [{ name = \"m\", pattern = \"(.)\" }]";
        let text = format!("[[test]]\ntool = \"t\"\nmatrix = {{ {} }}\n{tool}", axes.join(", "));
        assert!(refusal(&text).contains("more than 100000 cases"));
    }

    #[test]
    fn a_damaged_plan_never_panics() {
        let mut random = fastrand::Rng::with_seed(7);
        for round in 0..400 {
            let mut bytes = BUILT_IN[round % BUILT_IN.len()].1.as_bytes().to_vec();
            let (at, from) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            bytes[at] = bytes[from];
            if let Err(refusal) = Plan::parse(&String::from_utf8_lossy(&bytes), "", &Overrides::default()) {
                assert!(refusal.0.contains("line"), "{refusal}");
            }
        }
    }
}
