//! The plan's `[[figure]]` tables, worked out from the results.

use super::statistics::{Change, Estimate};
use super::{Cases, words};
use crate::plan::Figure;
use crate::store::{Record, Results};

/// A figure's value with its interval, or why there is none.
pub fn ours(results: &Results, figure: &Figure) -> String {
    work_out(results, figure).unwrap_or_else(|| "not measured".to_owned())
}

fn work_out(results: &Results, figure: &Figure) -> Option<String> {
    let cases = Cases::of(results, results.test(&figure.test)?);
    let metric = cases.test.metric(&figure.metric)?;
    let selected = |record: &&Record| figure.of.iter().all(|(name, value)| record.point.get(name) == Some(value));
    let records = cases.records.iter().copied().filter(selected);
    let over_cases = |count: usize| if count > 1 { format!(", over {count} cases") } else { String::new() };

    if figure.over.is_empty() {
        let means: Vec<_> = records.filter_map(|record| record.mean(metric)).collect();
        let mean =
            if means.len() > 1 { Estimate::mean(means.iter().map(|mean| mean.value)) } else { *means.first()? };
        return Some(mean.show(&metric.unit) + &over_cases(means.len()));
    }
    let comparisons: Vec<_> = records.filter_map(|record| cases.compare(record, &figure.over, metric)).collect();
    let (change, sides) = match comparisons.as_slice() {
        [one] => {
            let [new, old] =
                [one.record.mean(metric)?, one.baseline.mean(metric)?].map(|m| words::quantity(m.value, &metric.unit));
            (one.change, format!(": {new} against {old}"))
        }
        many => {
            let ratios: Vec<_> = many.iter().filter_map(|one| one.change.ratio()).collect();
            ratios.first()?;
            (Change::Ratio(Estimate::geometric_mean(ratios.iter().copied())), over_cases(ratios.len()))
        }
    };
    Some(match change {
        Change::Ratio(ratio) if figure.percent => {
            ratio.show_range(|r| format!("{:+.0}%", 100.0 * (r - 1.0)), "") + &sides
        }
        _ => change.show(&metric.unit) + &sides,
    })
}
