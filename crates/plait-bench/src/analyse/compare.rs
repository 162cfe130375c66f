//! Two runs side by side.

use std::collections::{HashMap, VecDeque};

use indexmap::IndexMap;

use super::conditions::Conditions;
use super::statistics::Change;
use super::{Cases, Verdict, words};
use crate::plan::matrix;
use crate::store::{Record, Results};

pub struct SideBySide {
    pub rows: Vec<Row>,
    /// What differs between the machines and the settings: a name, and its value in each run.
    pub differences: IndexMap<String, [String; 2]>,
    /// The cases that only one run has measured, or neither: a name, and its fate in each run.
    pub left_out: IndexMap<String, [String; 2]>,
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
        let conditions = [first, second].map(Conditions::of);
        let mut others = HashMap::<_, VecDeque<_>>::new();
        for record in second.records.iter().filter(|record| !record.values.is_empty()) {
            others.entry(conditions[1].key(record)).or_default().push_back(record);
        }
        let (mut rows, mut unmatched) = (Vec::new(), 0);
        for test in &first.outline.tests {
            let cases = Cases::of(first, test);
            let metrics = if all_metrics { cases.measured_metrics().collect() } else { cases.leading() };
            for old in &cases.records {
                let Some(new) = others.get_mut(&conditions[0].key(old)).and_then(VecDeque::pop_front) else {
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
        let unmatched = [unmatched, others.values().map(VecDeque::len).sum()];
        Self {
            rows,
            differences: differences(&conditions),
            left_out: left_out([first, second], &conditions),
            unmatched,
        }
    }

    pub fn summary(&self) -> String {
        if self.rows.is_empty() {
            return "The two runs have no measured case in common: a test's name, setup, axes, ends and units must match."
                .to_owned();
        }
        let count = |wanted: &[Verdict]| self.rows.iter().filter(|row| wanted.contains(&row.verdict)).count();
        let mut text = format!(
            "Of {}, the second run is better in {}, worse in {}, and not clearly different in {}.",
            words::count(self.rows.len(), "result"),
            count(&[Verdict::Better]),
            count(&[Verdict::Worse]),
            count(&[Verdict::Unclear, Verdict::LooksBetter, Verdict::LooksWorse, Verdict::LooksDifferent]),
        );
        if let changed @ 1.. = count(&[Verdict::Different]) {
            text += &format!(" It differs in {changed} where neither direction is better.");
        }
        for (count, run) in self.unmatched.into_iter().zip(["first", "second"]).filter(|(count, _)| *count > 0) {
            text += &format!(" Only the {run} has {}.", words::count(count, "other case"));
        }
        text
    }
}

fn left_out(runs: [&Results; 2], conditions: &[Conditions; 2]) -> IndexMap<String, [String; 2]> {
    const MEASURED: &str = "measured";
    let mut fates = IndexMap::new();
    for (side, results) in runs.into_iter().enumerate() {
        for record in &results.records {
            let Some(test) = results.test(&record.test) else { continue };
            let (_, fate) = fates.entry(conditions[side].key(record)).or_insert_with(|| {
                let point: Vec<_> = record.point.iter().map(|(axis, value)| format!("{axis} {value}")).collect();
                (format!("{} ({})", test.name, point.join(", ")), ["not in the plan"; 2].map(str::to_owned))
            });
            fate[side] = match (record.values.is_empty(), record.reason.as_str()) {
                (false, _) => MEASURED.to_owned(),
                (true, "") => record.state.to_string(),
                (true, reason) => format!("{}: {}", record.state, reason.lines().next().unwrap_or_default()),
            };
        }
    }
    fates.into_values().filter(|(_, fate)| *fate != [MEASURED; 2]).collect()
}

fn differences(conditions: &[Conditions; 2]) -> IndexMap<String, [String; 2]> {
    let [first, second] = conditions.each_ref().map(Conditions::facts);
    let names = first.keys().chain(second.keys()).filter(|name| first.get(*name) != second.get(*name));
    let values =
        |name: &String| [&first, &second].map(|facts| facts.get(name).map_or("not set", String::as_str).to_owned());
    names.map(|name| (name.clone(), values(name))).collect()
}
