//! From stored runs to comparisons: each case against the one that differs from it only in being the baseline.

pub mod compare;
mod conditions;
pub mod figures;
pub mod findings;
pub mod statistics;
pub mod words;

use std::collections::{BTreeMap, HashMap};

use crate::metric::{Better, Metric};
use crate::plan::{Point, Test};
use crate::store::{Record, Results};
use statistics::{Change, Estimate};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Better,
    Worse,
    /// The interval includes no change.
    Unclear,
    /// A clear change in a metric that has no better direction.
    Different,
    /// One run each, so there is no interval.
    LooksBetter,
    LooksWorse,
    LooksDifferent,
}

pub struct Comparison<'a> {
    pub record: &'a Record,
    pub baseline: &'a Record,
    pub change: Change,
    pub verdict: Verdict,
}

/// A test's measured cases, to be found by their coordinates.
pub struct Cases<'a> {
    pub test: &'a Test,
    pub records: Vec<&'a Record>,
    index: HashMap<BTreeMap<&'a String, &'a String>, &'a Record>,
}

impl<'a> Cases<'a> {
    pub fn of(results: &'a Results, test: &'a Test) -> Self {
        let records: Vec<_> = results.measured(test).collect();
        Self { test, index: records.iter().map(|record| (record.point.iter().collect(), *record)).collect(), records }
    }

    /// The metrics that findings and charts are about.
    pub fn leading(&self) -> Vec<&'a Metric> {
        let first_of =
            |record: &Record| self.test.metrics.iter().find(|metric| record.values.contains_key(&*metric.name));
        let leads = |metric: &&Metric| match self.test.leading.as_slice() {
            [] => self.records.iter().any(|record| first_of(record).is_some_and(|first| first.name == metric.name)),
            names => names.iter().any(|name| *name == metric.name),
        };
        self.measured_metrics().filter(leads).collect()
    }

    pub fn measured_metrics(&self) -> impl Iterator<Item = &'a Metric> {
        self.test
            .metrics
            .iter()
            .filter(|metric| self.records.iter().any(|record| record.values.contains_key(&*metric.name)))
    }

    /// Compares `record` with the case that differs from it in `changes`.
    pub fn compare(&self, record: &'a Record, changes: &Point, metric: &Metric) -> Option<Comparison<'a>> {
        let mut point: BTreeMap<_, _> = record.point.iter().collect();
        point.extend(changes);
        let index: &HashMap<BTreeMap<&String, &String>, &'a Record> = &self.index;
        let baseline = *index.get(&point).filter(|baseline| baseline.point != record.point)?;
        let (new, old) = (record.values.get(&*metric.name)?, baseline.values.get(&*metric.name)?);
        let pairs: Vec<_> = new.iter().filter_map(|(run, new)| Some((*new, *old.get(run)?))).collect();
        let change = (!pairs.is_empty()).then(|| Change::paired(&pairs))?;
        Some(Comparison { record, baseline, change, verdict: Verdict::of(change, metric.better) })
    }

    /// Every case whose `axis` is `value`, against that axis's baseline.
    pub fn against_baseline(&self, axis: &str, value: &str, metric: &Metric) -> Vec<Comparison<'a>> {
        let baseline = Point::from([(axis.to_owned(), self.test.baselines[axis].clone())]);
        let contenders = self.records.iter().filter(|record| record.point[axis] == value);
        contenders.filter_map(|record| self.compare(record, &baseline, metric)).collect()
    }

    /// Each axis that is compared, with each of its values but the baseline.
    pub fn contenders(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let test = self.test;
        test.baselines.iter().rev().flat_map(|(axis, baseline)| {
            test.matrix[axis]
                .iter()
                .filter(move |value| *value != baseline)
                .map(|value| (axis.as_str(), value.as_str()))
        })
    }
}

impl Record {
    pub fn mean(&self, metric: &Metric) -> Option<Estimate> {
        self.values.get(&*metric.name).map(|runs| Estimate::mean(runs.values().copied()))
    }
}

impl Verdict {
    pub fn of(change: Change, better: Better) -> Self {
        let offset = change.offset();
        let good = (offset.value > 0.0) == (better == Better::Higher);
        match offset.interval {
            _ if offset.value == 0.0 => Self::Unclear,
            Some((low, high)) if low <= 0.0 && high >= 0.0 => Self::Unclear,
            Some(_) if better == Better::Neither => Self::Different,
            None if better == Better::Neither => Self::LooksDifferent,
            Some(_) if good => Self::Better,
            Some(_) => Self::Worse,
            None if good => Self::LooksBetter,
            None => Self::LooksWorse,
        }
    }

    pub fn is_bad(self) -> bool {
        matches!(self, Self::Worse | Self::LooksWorse)
    }

    /// Speeds and times are faster or slower; anything else is better or worse.
    pub fn describe(self, metric: &Metric) -> String {
        let speed = metric.unit.ends_with("/s") || ["s", "ms", "us", "µs", "ns"].contains(&&*metric.unit);
        let (good, bad) = if speed { ("faster", "slower") } else { ("better", "worse") };
        match self {
            Self::Better => good.to_owned(),
            Self::Worse => bad.to_owned(),
            Self::Different => "different".to_owned(),
            Self::LooksDifferent => "apparently different".to_owned(),
            Self::Unclear => "not clearly different".to_owned(),
            Self::LooksBetter => format!("apparently {good}"),
            Self::LooksWorse => format!("apparently {bad}"),
        }
    }
}
