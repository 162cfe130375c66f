//! results.csv: one row for each measurement.

use std::collections::BTreeSet;

use anyhow::Result;
use indexmap::IndexSet;

use crate::axis::SETUP;
use crate::plan::unique_name;
use crate::store::Results;

pub fn csv(results: &Results) -> Result<Vec<u8>> {
    let tests = &results.outline.tests;
    let axes: IndexSet<_> = tests.iter().flat_map(|test| test.matrix.keys()).filter(|axis| *axis != SETUP).collect();
    let mut writer = csv::Writer::from_writer(Vec::new());
    let header = [SETUP, "tool"].into_iter().chain(axes.iter().map(|axis| axis.as_str()));
    // Last, so that every other column keeps its place. A user's axis may have the name already.
    let which = (tests.len() > 1).then(|| unique_name("test", |name| !axes.contains(&name)));
    writer.write_record(header.chain(["run", "metric", "value", "unit"]).chain(which.as_deref()).map(inert))?;
    for test in tests {
        let name = which.as_ref().map(|_| inert(&test.name));
        for record in results.measured(test) {
            let point = axes.iter().map(|&axis| record.point.get(axis).map_or("", String::as_str));
            let case: Vec<_> = [record.point[SETUP].as_str(), &test.tool].into_iter().chain(point).map(inert).collect();
            for run in record.values.values().flat_map(|runs| runs.keys()).collect::<BTreeSet<_>>() {
                for (metric, value) in record.values.iter().filter_map(|(metric, runs)| Some((metric, runs.get(run)?)))
                {
                    let unit = test.metric(metric).map_or("", |metric| &metric.unit);
                    let measurement = [run.to_string(), inert(metric), value.to_string(), inert(unit)];
                    writer.write_record(case.iter().chain(&measurement).chain(&name))?;
                }
            }
        }
    }
    Ok(writer.into_inner()?)
}

/// Keeps a spreadsheet from taking text for a formula. A negative number is still a number.
fn inert(text: &str) -> String {
    let formula = text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let negative = text.starts_with('-') && text.parse::<f64>().is_ok_and(f64::is_finite);
    if formula && !negative { format!("'{text}") } else { text.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_become_text_and_numbers_stay() {
        let cells = ["=1+1", " @SUM(A1)", "-1+1", "+7", "\tx", "-inf", "-2.5", "a=b"].map(inert);
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-1+1", "'+7", "'\tx", "'-inf", "-2.5", "a=b"]);
    }
}
