//! Which charts a test gets, and what is in each.

use indexmap::{IndexMap, IndexSet};

use crate::analyse::statistics::Estimate;
use crate::analyse::{Cases, words};
use crate::metric::{Better, Metric};
use crate::plan::{Test, coordinate};
use crate::store::{Record, Results};

/// The colours that can be told apart.
pub const MAX_SERIES: usize = 10;
const BARS_ON_A_PAGE: usize = 36;
/// The report's tables have every case, however many there are.
const MAX_PAGES: usize = 20;
const MAX_TIMELINES: usize = 2;

pub struct Chart {
    /// For its file.
    pub name: String,
    pub title: String,
    /// What the values are, with their unit.
    pub quantity: String,
    pub shape: Shape,
    pub series: Vec<Series>,
}

/// A chart that has been drawn.
pub struct Picture {
    pub test: String,
    pub title: String,
    pub png: Vec<u8>,
    /// For its file.
    pub stem: String,
    /// The words that the chart shows as [1], [2] and so on.
    pub key: Vec<String>,
}

pub enum Shape {
    /// A row of bars for each label, and perhaps a line at the value that means no change.
    Bars {
        rows: Vec<String>,
        even: Option<f64>,
    },
    /// A step for each label, along the axis of this name.
    Steps {
        axis: String,
        labels: Vec<String>,
    },
    Seconds,
}

pub struct Series {
    pub name: String,
    /// Each with its row, step or time.
    pub points: Vec<(f64, Estimate)>,
}

pub fn of(results: &Results, test: &Test) -> Vec<Chart> {
    let cases = Cases::of(results, test);
    let mut charts = Vec::new();
    for metric in cases.leading() {
        let records: Vec<_> = cases.records.iter().filter_map(|record| Some((*record, record.mean(metric)?))).collect();
        if records.len() > BARS_ON_A_PAGE {
            charts.extend(overview(&cases, metric));
        }
        match steps(test, metric, &records) {
            Some(chart) => charts.push(chart),
            None => charts.extend(bars(test, metric, &records)),
        }
    }
    charts.extend(timelines(&cases));
    charts
}

/// Lines along an axis of several numbers, if the other coordinates make few enough of them.
fn steps(test: &Test, metric: &Metric, records: &[(&Record, Estimate)]) -> Option<Chart> {
    let numeric =
        |values: &Vec<String>| values.len() >= 4 && values.iter().all(|value| value.starts_with(char::is_numeric));
    let (axis, labels) =
        test.matrix.iter().filter(|(_, values)| numeric(values)).max_by_key(|(_, values)| values.len())?;
    let place = |record: &Record| labels.iter().position(|label| *label == record.point[axis]).unwrap_or_default();
    let shape = Shape::Steps { axis: axis.clone(), labels: labels.clone() };
    let chart =
        chart(test, metric, records, shape, |record| (test.label(&record.point, |name| name == axis), place(record)));
    (chart.series.len() <= MAX_SERIES).then_some(chart)
}

fn bars(test: &Test, metric: &Metric, records: &[(&Record, Estimate)]) -> Vec<Chart> {
    let compared: usize = test.baselines.keys().map(|axis| test.matrix[axis].len()).product();
    let in_series = |name: &str| compared <= MAX_SERIES && test.baselines.contains_key(name);
    let mut rows = IndexMap::<String, Vec<(&Record, Estimate)>>::new();
    for &(record, mean) in records {
        rows.entry(test.label(&record.point, in_series)).or_default().push((record, mean));
    }
    let rows = Vec::from_iter(rows);
    let widest = rows.iter().map(|(_, records)| records.len()).max().unwrap_or(1);
    let pages = rows.chunks(BARS_ON_A_PAGE / widest);
    let count = pages.len();
    let page = |(number, rows): (usize, &[(String, Vec<_>)])| {
        let labels: Vec<_> = rows.iter().map(|(label, _)| label.clone()).collect();
        let records: Vec<_> = rows.iter().flat_map(|(_, records)| records.clone()).collect();
        let mut chart = chart(test, metric, &records, Shape::Bars { rows: labels.clone(), even: None }, |record| {
            let row = labels.iter().position(|label| *label == test.label(&record.point, in_series));
            (test.label(&record.point, |name| !in_series(name)), row.unwrap_or_default())
        });
        if count > 1 {
            chart.title += &format!(", part {} of {count}", number + 1);
        }
        chart
    };
    pages.enumerate().take(MAX_PAGES).map(page).collect()
}

/// `place` gives a record's series, and its row or step.
fn chart(
    test: &Test,
    metric: &Metric,
    records: &[(&Record, Estimate)],
    shape: Shape,
    place: impl Fn(&Record) -> (String, usize),
) -> Chart {
    let (divisor, unit) =
        words::scale(records.iter().map(|(_, mean)| mean.value.abs()).fold(0.0, f64::max), &metric.unit);
    let points = records.iter().map(|(record, mean)| {
        let (series, at) = place(record);
        (series, at as f64, mean.map(|value| value / divisor))
    });
    let in_name = unit.is_empty() || unit.starts_with('/') && metric.name.contains("_per_");
    let unit = if in_name { String::new() } else { format!(", {unit}") };
    let (name, quantity) = (metric.name.to_string(), format!("{}{unit}{}", metric.name, direction(metric)));
    Chart { title: format!("{}: {name}", test.title()), name, quantity, shape, series: series(points) }
}

/// For each value of each axis, the typical ratio to the baseline of the cases that have it.
fn overview(cases: &Cases, metric: &Metric) -> Option<Chart> {
    let test = cases.test;
    let (mut rows, mut points) = (IndexSet::new(), Vec::new());
    for (axis, contender) in cases.contenders().take(MAX_SERIES) {
        let comparisons = cases.against_baseline(axis, contender, metric);
        let series = format!("{} over {}", coordinate(axis, contender), coordinate(axis, &test.baselines[axis]));
        for (name, values) in test.matrix.iter().filter(|(name, values)| *name != axis && values.len() > 1) {
            for value in values {
                let these = comparisons.iter().filter(|comparison| comparison.record.point[name] == *value);
                let ratios: Vec<_> = these.filter_map(|comparison| comparison.change.ratio()).collect();
                if !ratios.is_empty() {
                    let (row, _) = rows.insert_full(coordinate(name, value));
                    points.push((series.clone(), row as f64, Estimate::geometric_mean(ratios)));
                }
            }
        }
    }
    (1..=2 * BARS_ON_A_PAGE).contains(&points.len()).then(|| Chart {
        name: format!("{}-overview", metric.name),
        title: format!("{}: {} against the baseline", test.title(), metric.name),
        quantity: format!("ratio: the geometric mean of the cases with this value{}", direction(metric)),
        shape: Shape::Bars { rows: rows.into_iter().collect(), even: Some(1.0) },
        series: series(points.into_iter()),
    })
}

/// The first run of the first cases, over time. The report's tables show every case's CPU in small.
fn timelines(cases: &Cases) -> Vec<Chart> {
    let mut charts = Vec::new();
    for record in cases.records.iter().filter(|record| record.timeline.len() >= 8).take(MAX_TIMELINES) {
        let label = cases.test.label(&record.point, |_| false);
        for quantity in record.timeline.iter().map(|reading| &reading.quantity).collect::<IndexSet<_>>() {
            let readings = record.timeline.iter().filter(|reading| reading.quantity == *quantity);
            let points =
                readings.map(|reading| (reading.line.clone(), reading.seconds, Estimate::mean([reading.value])));
            let what = quantity.split([' ', ',']).next().unwrap_or_default();
            charts.push(Chart {
                name: format!("{}-{label}", what.to_lowercase()),
                title: format!(
                    "{}: {what} over time{}{label}",
                    cases.test.title(),
                    if label.is_empty() { "" } else { ", " }
                ),
                quantity: quantity.clone(),
                shape: Shape::Seconds,
                series: series(points),
            });
        }
    }
    charts
}

fn series(points: impl Iterator<Item = (String, f64, Estimate)>) -> Vec<Series> {
    let mut series = IndexMap::<String, Vec<_>>::new();
    points.for_each(|(name, at, value)| series.entry(name).or_default().push((at, value)));
    series.into_iter().map(|(name, points)| Series { name, points }).collect()
}

fn direction(metric: &Metric) -> &'static str {
    match metric.better {
        Better::Higher => " (higher is better)",
        Better::Lower => " (lower is better)",
        Better::Neither => "",
    }
}
