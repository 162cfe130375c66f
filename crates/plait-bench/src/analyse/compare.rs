//! Two runs side by side.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::statistics::Change;
use super::{Cases, Verdict, words};
use crate::plan::matrix;
use crate::store::{Record, Results};

pub struct SideBySide {
    pub rows: Vec<Row>,
    /// What differs between the machines and the settings: a name, and its value in each run.
    pub differences: IndexMap<String, [String; 2]>,
    /// The measured cases that only the first, and only the second, has.
    pub unmatched: [usize; 2],
}

pub struct Row {
    pub case: String,
    pub metric: String,
    pub first: String,
    pub second: String,
    /// Of the second against the first.
    pub change: String,
    pub verdict: Verdict,
    pub outcome: String,
}

impl SideBySide {
    pub fn new(first: &Results, second: &Results, all_metrics: bool) -> Self {
        let measured = second.records.iter().filter(|record| !record.values.is_empty());
        let mut others: HashMap<_, _> =
            measured.map(|record| ((&record.test, matrix::key(&record.point)), record)).collect();
        let (mut rows, mut unmatched) = (Vec::new(), 0);
        for test in &first.outline.tests {
            let cases = Cases::of(first, test);
            let metrics = if all_metrics { cases.measured_metrics().collect() } else { cases.leading() };
            for old in &cases.records {
                let Some(new) = others.remove(&(&old.test, matrix::key(&old.point))) else {
                    unmatched += 1;
                    continue;
                };
                for metric in &metrics {
                    let same_unit = second.test(&test.name).and_then(|test| test.metric(&metric.name));
                    let runs =
                        |record: &Record| Some(Vec::from_iter(record.values.get(&*metric.name)?.values().copied()));
                    let Some((new_runs, old_runs)) = runs(new).zip(runs(old)) else { continue };
                    if same_unit.is_none_or(|other| other.unit != metric.unit) {
                        continue;
                    }
                    let change = Change::unpaired(&new_runs, &old_runs);
                    let verdict = Verdict::of(change, metric.better);
                    let [first, second] =
                        [old, new].map(|record| record.mean(metric).map(|mean| mean.show(&metric.unit)));
                    rows.push(Row {
                        case: matrix::name(test, &old.point),
                        metric: metric.name.to_string(),
                        first: first.unwrap_or_default(),
                        second: second.unwrap_or_default(),
                        change: change.show(&metric.unit),
                        outcome: verdict.describe(metric),
                        verdict,
                    });
                }
            }
        }
        Self { rows, differences: differences(first, second), unmatched: [unmatched, others.len()] }
    }

    pub fn summary(&self) -> String {
        let count = |wanted: &[Verdict]| self.rows.iter().filter(|row| wanted.contains(&row.verdict)).count();
        let mut text = format!(
            "Of {}, the second run is better in {}, worse in {}, and not clearly different in {}.",
            words::count(self.rows.len(), "result"),
            count(&[Verdict::Better]),
            count(&[Verdict::Worse]),
            count(&[Verdict::Unclear, Verdict::LooksBetter, Verdict::LooksWorse]),
        );
        for (count, run) in self.unmatched.into_iter().zip(["first", "second"]).filter(|(count, _)| *count > 0) {
            text += &format!(" Only the {run} has {}.", words::count(count, "other case"));
        }
        text
    }
}

fn differences(first: &Results, second: &Results) -> IndexMap<String, [String; 2]> {
    let facts = |results: &Results| -> IndexMap<String, String> {
        let machines = results.machines.iter().flat_map(|machine| {
            machine.facts.iter().map(|(name, value)| (format!("{}: {name}", machine.role), value.clone()))
        });
        let tests = results.outline.tests.iter().map(|test| {
            (
                format!("{}: runs", test.name),
                format!("{} of {}", test.repeat, humantime::format_duration(test.duration)),
            )
        });
        machines.chain(tests).collect()
    };
    let (first, second) = (facts(first), facts(second));
    let names = first.keys().chain(second.keys()).filter(|name| first.get(*name) != second.get(*name));
    names
        .map(|name| (name.clone(), [&first, &second].map(|facts| facts.get(name).cloned().unwrap_or_default())))
        .collect()
}
