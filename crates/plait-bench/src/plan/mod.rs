//! Plans: what to measure, and under which setups.

pub mod matrix;
mod read;

use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::axis::{self, ENDS, GATEWAY_TO_GATEWAY};
use crate::metric::Metric;
use crate::plan_file::{Hosts, Setup};
use crate::tools::Tool;

pub const BUILT_IN: [(&str, &str); 10] = [
    ("quick", include_str!("../../plans/quick.toml")),
    ("peers", include_str!("../../plans/peers.toml")),
    ("links", include_str!("../../plans/links.toml")),
    ("split", include_str!("../../plans/split.toml")),
    ("priority", include_str!("../../plans/priority.toml")),
    ("hef", include_str!("../../plans/hef.toml")),
    ("tls", include_str!("../../plans/tls.toml")),
    ("adaptive", include_str!("../../plans/adaptive.toml")),
    ("offload", include_str!("../../plans/offload.toml")),
    ("pipeline", include_str!("../../plans/pipeline.toml")),
];

/// A plan that has passed every check that needs no host.
pub struct Plan {
    pub text: String,
    pub outline: Outline,
    pub hosts: Option<Hosts>,
    pub setups: IndexMap<String, Setup>,
    /// The tool of each of the outline's tests.
    pub tools: Vec<Tool>,
}

/// What a report needs of a plan. It is stored with the results, so a new field needs a default.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outline {
    pub title: String,
    pub about: String,
    pub tests: Vec<Test>,
    pub figures: Vec<Figure>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Test {
    pub name: String,
    pub tool: String,
    /// Every axis with its values, and last the setups.
    pub matrix: IndexMap<String, Vec<String>>,
    /// For each coordinate whose values are compared, the one that the others are compared with.
    pub baselines: Point,
    pub metrics: Vec<Metric>,
    /// The metrics that findings and charts are about. If empty, the first that a case gives.
    pub leading: Vec<String>,
    pub repeat: u32,
    pub duration: Duration,
    pub warmup: Duration,
}

/// A result to show first, perhaps beside a published one.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Figure {
    pub what: String,
    pub published: Option<String>,
    pub test: String,
    pub metric: String,
    /// Selects cases.
    pub of: Point,
    /// If not empty, each case is divided by the one that differs from it in these coordinates.
    pub over: Point,
    pub percent: bool,
    pub note: String,
}

/// A value for each of some coordinates.
pub type Point = IndexMap<String, String>;

/// What the command line changes in a plan.
#[derive(Clone, Debug, Default, clap::Args, Deserialize, Serialize)]
pub struct Overrides {
    /// Time every case this many times
    #[arg(long, value_name = "N", value_parser = axis::repeat)]
    pub repeat: Option<u32>,
    /// Time each run for this long, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = axis::duration)]
    pub duration: Option<Duration>,
    /// Warm each case up for this long; 0s turns it off
    #[arg(long, value_name = "TIME", value_parser = axis::time)]
    pub warmup: Option<Duration>,
    /// Use the crypto card behind this OpenSSL provider in place of the simulated one
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
}

impl Overrides {
    pub fn or(self, earlier: Self) -> Self {
        Self {
            repeat: self.repeat.or(earlier.repeat),
            duration: self.duration.or(earlier.duration),
            warmup: self.warmup.or(earlier.warmup),
            provider: self.provider.or(earlier.provider),
        }
    }
}

impl Test {
    pub fn metric(&self, name: &str) -> Option<&Metric> {
        self.metrics.iter().find(|metric| metric.name == name)
    }

    /// Its name, and the ends between which it ran if those are the same for all its cases.
    pub fn title(&self) -> String {
        // Results without that axis were measured between the gateways. The metric tells these tools from a user's.
        let is = |tool, metric| self.tool == tool && self.metric(metric).is_some();
        match self.matrix.get(ENDS.name).map(Vec::as_slice) {
            Some([ends]) => format!("{}, {ends}", self.name),
            None if is("tunnel", "probe_loss") || is("transfer", "time_first") => {
                format!("{}, {GATEWAY_TO_GATEWAY}", self.name)
            }
            _ => self.name.clone(),
        }
    }

    /// Names a point by the coordinates that this test varies, leaving out those for which `omit` holds.
    pub fn label(&self, point: &Point, omit: impl Fn(&str) -> bool) -> String {
        let varies = |name: &str| self.matrix.get(name).is_some_and(|values| values.len() > 1);
        let shown = point.iter().filter(|(name, _)| varies(name) && !omit(name));
        shown.map(|(name, value)| coordinate(name, value)).collect::<Vec<_>>().join(", ")
    }
}

/// A value as a reader wants it: a name speaks for itself, and a number needs its axis.
pub fn coordinate(name: &str, value: &str) -> String {
    let named = value.starts_with(char::is_alphabetic) && !["none", "auto", "true", "false"].contains(&value);
    if named { value.to_owned() } else { format!("{name} {value}") }
}

/// The first of `stem`, `stem-2`, `stem-3` and so on that is free.
pub fn unique_name(stem: &str, is_free: impl FnMut(&String) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    std::iter::once(stem.to_owned()).chain(numbered).find(is_free).expect("numbers never end")
}
