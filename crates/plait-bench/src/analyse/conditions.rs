//! What a run was measured under, in a form that can be set beside another run's.

use std::collections::BTreeMap;

use humantime::format_duration;
use indexmap::IndexMap;

use crate::axis::{self, Axis, ENDS, Kind, Settings};
use crate::plan::matrix;
use crate::plan_file::{File, Text};
use crate::store::{Record, Results};
use crate::tools;

/// A test's name, and a point in it.
pub type Key = (String, BTreeMap<String, String>);

pub struct Conditions<'a> {
    results: &'a Results,
    /// None if this version cannot read the stored plan.
    plan: Option<File>,
}

impl<'a> Conditions<'a> {
    pub fn of(results: &'a Results) -> Self {
        Self { results, plan: toml_edit::de::from_str(&results.plan).ok() }
    }

    /// The same for two cases that measure the same, however a value is spelled and whether a default is written out.
    pub fn key(&self, record: &Record) -> Key {
        let is_own = |tool: &String| self.plan.as_ref().is_some_and(|plan| plan.tool.contains_key(tool));
        let test = self.results.test(&record.test).filter(|test| !is_own(&test.tool));
        let axes = test.and_then(|test| tools::built_in(&test.tool)).map_or(&[][..], |tool| tool.axes);
        let point = matrix::key(&record.point).into_iter().filter_map(|(name, value)| {
            // A result without `ends` did not run with today's default.
            let Some(axis) = axes.iter().find(|axis| axis.name == name && axis.name != ENDS.name) else {
                return Some((name.clone(), value.clone()));
            };
            let value = meaning(axis, value);
            axis.default.is_none_or(|default| meaning(axis, default) != value).then(|| (name.clone(), value))
        });
        (record.test.clone(), point.collect())
    }

    /// Everything but the axes that can move a result, by name.
    pub fn facts(&self) -> IndexMap<String, String> {
        let mut facts = IndexMap::new();
        let words = |command: &[Text]| format!("{:?}", Vec::from_iter(command.iter().map(|word| &word.0)));
        if let Some(plan) = &self.plan {
            for (name, setup) in &plan.setup {
                let setup = setup.get_ref();
                facts.extend(setup.env.iter().map(|(key, value)| (format!("setup {name}: {key}"), value.0.clone())));
                facts
                    .extend(setup.must_increase.as_deref().map(|c| (format!("setup {name}: must_increase"), words(c))));
            }
            for (name, tool) in &plan.tool {
                let tool = tool.get_ref();
                facts.insert(format!("tool {name}: command"), words(&tool.command));
                facts.extend(tool.server.as_deref().map(|server| (format!("tool {name}: server"), words(server))));
                for metric in &tool.metrics {
                    facts
                        .insert(format!("tool {name}: {}", metric.name), format!("{} {}", metric.pattern, metric.unit));
                }
            }
            if let Some(hosts) = plan.hosts.as_ref().map(|hosts| hosts.get_ref()) {
                for (role, host) in [("server", &hosts.server), ("client", &hosts.client)] {
                    facts.extend(host.ssh.clone().map(|ssh| (format!("{role}: ssh"), ssh)));
                    facts.extend(host.address.map(|address| (format!("{role}: address"), address.to_string())));
                }
            }
        }
        for test in &self.results.outline.tests {
            facts.insert(format!("{}: tool", test.name), test.tool.clone());
            facts.insert(
                format!("{}: runs", test.name),
                format!("{} of {}", test.repeat, format_duration(test.duration)),
            );
            facts.insert(format!("{}: warm-up", test.name), format_duration(test.warmup).to_string());
        }
        for machine in &self.results.machines {
            facts
                .extend(machine.facts.iter().map(|(name, value)| (format!("{}: {name}", machine.role), value.clone())));
        }
        facts
    }
}

/// One spelling for each amount.
fn meaning(axis: &Axis, value: &str) -> String {
    let Ok(value) = axis.read(value) else { return value.to_owned() };
    let settings = Settings([(axis.name.to_owned(), value.clone())].into());
    match axis.kind {
        Kind::Size(..) => settings.number(axis.name).to_string(),
        Kind::Rate => format!("{:?}", settings.rate(axis.name)),
        Kind::Time => format!("{:?}", axis::time(&value).ok()),
        _ => value,
    }
}
