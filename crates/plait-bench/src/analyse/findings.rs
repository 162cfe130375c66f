//! What a run found, in plain sentences. Every case that is worse than its baseline is named.

use std::collections::HashSet;
use std::ptr;

use indexmap::IndexMap;

use super::statistics::Estimate;
use super::{Cases, Comparison, Verdict, words};
use crate::metric::{Better, Metric};
use crate::plan::{coordinate, matrix};
use crate::store::{Record, Results, State};

pub struct Finding {
    pub sentence: String,
    /// The cases that it is about, where a reader needs them named.
    pub details: Vec<String>,
    pub bad: bool,
}

pub fn findings(results: &Results) -> Vec<Finding> {
    let mut findings = Vec::new();
    for test in &results.outline.tests {
        let cases = Cases::of(results, test);
        for metric in cases.leading() {
            let contenders = cases.contenders().filter(|_| metric.better != Better::Neither);
            let compared: Vec<_> =
                contenders.filter_map(|(axis, value)| against_baseline(&cases, axis, value, metric)).collect();
            findings.extend(if compared.is_empty() { Vec::from_iter(range(&cases, metric)) } else { compared });
        }
        findings.extend(cases.contenders().filter_map(|(axis, value)| side_effects(&cases, axis, value)));
    }
    findings
}

/// Cases that gave no result or a doubtful one, grouped by their reason.
pub fn caveats(results: &Results) -> Vec<Finding> {
    let mut groups = IndexMap::<(usize, &str, &str), Vec<String>>::new();
    for record in &results.records {
        let name =
            results.test(&record.test).map_or_else(|| record.test.clone(), |test| matrix::name(test, &record.point));
        let ending = match record.state {
            State::Failed => Some((0, " failed", record.reason.as_str())),
            State::Waiting => Some((1, " unfinished", "--resume goes on from here")),
            State::Skipped => Some((3, " skipped", record.reason.as_str())),
            State::Done => None,
        };
        for key in record.notes.iter().map(|note| (2, "", note.as_str())).chain(ending) {
            groups.entry(key).or_default().push(name.clone());
        }
    }
    groups.sort_by_key(|(rank, ..), _| *rank);
    let finding = |((rank, what, reason), details): (_, Vec<String>)| Finding {
        sentence: format!("{}{what}: {reason}", words::count(details.len(), "case")),
        details,
        bad: rank == 0,
    };
    groups.into_iter().map(finding).collect()
}

fn against_baseline(cases: &Cases, axis: &str, value: &str, metric: &Metric) -> Option<Finding> {
    let all = cases.against_baseline(axis, value, metric);
    let (contender, baseline) = (coordinate(axis, value), coordinate(axis, &cases.test.baselines[axis]));
    let opening = format!("{}, {}: {contender}", cases.test.title(), metric.name);
    let bad = all.iter().any(|comparison| comparison.verdict.is_bad());
    if let [one] = all.as_slice() {
        let than = if one.verdict == Verdict::Unclear { "from" } else { "than" };
        let sentence = format!(
            "{opening} is {} {than} {baseline}: {}.",
            one.verdict.describe(metric),
            detail(cases, axis, one, metric)
        );
        return Some(Finding { sentence, details: Vec::new(), bad });
    }
    let verdicts = [Verdict::Better, Verdict::LooksBetter, Verdict::Unclear, Verdict::LooksWorse, Verdict::Worse];
    let part = |verdict: Verdict| {
        let these: Vec<_> = all.iter().filter(|comparison| comparison.verdict == verdict).collect();
        let span = span(these.iter().filter_map(|comparison| comparison.change.ratio()));
        (!these.is_empty()).then(|| format!("{} in {}{span}", verdict.describe(metric), these.len()))
    };
    let parts: Vec<_> = verdicts.into_iter().filter_map(part).collect();
    let never = if bad { String::new() } else { format!("; clearly {} in none", Verdict::Worse.describe(metric)) };
    let mut losses: Vec<_> = all.iter().filter(|comparison| comparison.verdict.is_bad()).collect();
    losses.sort_by(|a, b| b.change.offset().value.abs().total_cmp(&a.change.offset().value.abs()));
    let loss = |one: &Comparison| format!("{}: {}", one.verdict.describe(metric), detail(cases, axis, one, metric));
    let sentence = format!("{opening} against {baseline}, in {} cases: {}{never}.", all.len(), parts.join("; "));
    (!all.is_empty()).then(|| Finding { sentence, details: losses.into_iter().map(loss).collect(), bad })
}

/// Clear losses in the other metrics, in cases that the leading metric does not already show as lost.
fn side_effects(cases: &Cases, axis: &str, value: &str) -> Option<Finding> {
    let leading = cases.leading();
    let losses =
        |metric| cases.against_baseline(axis, value, metric).into_iter().filter(|one| one.verdict == Verdict::Worse);
    let lost: HashSet<_> =
        leading.iter().flat_map(|metric| losses(metric)).map(|one| ptr::from_ref(one.record)).collect();
    let (mut names, mut details) = (indexmap::IndexSet::new(), Vec::new());
    for metric in cases.measured_metrics() {
        for one in losses(metric).filter(|one| !lost.contains(&ptr::from_ref(one.record))) {
            names.insert(&*metric.name);
            details.push(format!("{}: {}", metric.name, detail(cases, axis, &one, metric)));
        }
    }
    let (contender, baseline) = (coordinate(axis, value), coordinate(axis, &cases.test.baselines[axis]));
    let names = Vec::from_iter(names).join(", ");
    let sentence = format!("{}: {contender} is worse than {baseline} in {names}.", cases.test.title());
    (!details.is_empty()).then_some(Finding { sentence, details, bad: true })
}

/// For a metric on which nothing is compared.
fn range(cases: &Cases, metric: &Metric) -> Option<Finding> {
    let mut means: Vec<_> = cases.records.iter().filter_map(|record| Some((record.mean(metric)?, *record))).collect();
    means.sort_by(|a, b| a.0.value.total_cmp(&b.0.value));
    let show = |(mean, record): &(Estimate, &Record)| {
        in_brackets(mean.show(&metric.unit), &cases.test.label(&record.point, |_| false))
    };
    let values = match means.as_slice() {
        [] => return None,
        [only] => show(only),
        [least, .., most] => format!("from {} to {}", show(least), show(most)),
    };
    Some(Finding {
        sentence: format!("{}, {}: {values}.", cases.test.title(), metric.name),
        details: Vec::new(),
        bad: false,
    })
}

fn detail(cases: &Cases, axis: &str, one: &Comparison, metric: &Metric) -> String {
    let [new, old] = [one.record, one.baseline]
        .map(|record| record.mean(metric).map(|mean| words::quantity(mean.value, &metric.unit)).unwrap_or_default());
    let text = format!("{}, {new} against {old}", one.change.show(&metric.unit));
    in_brackets(text, &cases.test.label(&one.record.point, |name| name == axis))
}

fn in_brackets(text: String, label: &str) -> String {
    if label.is_empty() { text } else { format!("{text} [{label}]") }
}

/// Such as " (1.20× to 4.10×)".
fn span(ratios: impl Iterator<Item = f64>) -> String {
    let ends = ratios.fold(None, |ends: Option<(f64, f64)>, ratio| {
        Some(ends.map_or((ratio, ratio), |(least, most)| (least.min(ratio), most.max(ratio))))
    });
    match ends.map(|(least, most)| (words::number(least), words::number(most))) {
        None => String::new(),
        Some((least, most)) if least == most => format!(" ({least}×)"),
        Some((least, most)) => format!(" ({least}× to {most}×)"),
    }
}
