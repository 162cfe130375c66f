//! What a run measures.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// The quantity of the readings that give each core's load.
pub const CORE_LOAD: &str = "CPU busy, %";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Metric {
    pub name: Cow<'static, str>,
    pub unit: Cow<'static, str>,
    pub better: Better,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    #[default]
    Higher,
    Lower,
    Neither,
}

/// What one run measured.
#[derive(Default)]
pub struct Sample {
    pub values: Vec<(String, f64)>,
    /// What a reader must know before trusting the values.
    pub notes: Vec<String>,
    pub timeline: Vec<Reading>,
}

/// One point of one line in a chart over time.
#[derive(Clone, Debug)]
pub struct Reading {
    pub quantity: String,
    pub line: String,
    pub seconds: f64,
    pub value: f64,
}

impl Metric {
    pub const fn new(name: &'static str, unit: &'static str, better: Better) -> Self {
        Self { name: Cow::Borrowed(name), unit: Cow::Borrowed(unit), better }
    }
}

impl Sample {
    pub fn with(mut self, metric: &str, value: impl Into<Option<f64>>) -> Self {
        self.values.extend(value.into().map(|value| (metric.to_owned(), value)));
        self
    }

    pub fn noting(mut self, applies: bool, note: &str) -> Self {
        self.notes.extend(applies.then(|| note.to_owned()));
        self
    }
}
