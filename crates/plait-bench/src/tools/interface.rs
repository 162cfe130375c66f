//! What a tool is given and what it returns, with the axes and estimates that several tools share.

use std::time::Duration;

use anyhow::Result;
use indexmap::IndexMap;

use super::need::Need;
use crate::axis::{Axis, Kind, Settings};
use crate::metric::{Metric, Sample};
use crate::testbed::{LinkShape, Testbed};

pub const CLIENT_BOUND: &str = "the client was the bottleneck, so the server can do more than this";

pub const CORES: Axis = Axis::new("cores", Kind::Count(1, 1024), "1", "cores for the program under test");
pub const MTU: Axis = Axis::optional("mtu", Kind::Count(1280, 65535), "of the link; by default as it is");
pub const DELAY: Axis = Axis::new("delay", Kind::Time, "0s", "simulates a link with this delay each way");
pub const RATE: Axis = Axis::optional("rate", Kind::Rate, "simulates a link with this rate");
pub const FLOW_RATE: Axis = Axis::optional("flow_rate", Kind::Rate, "simulates a link that caps each flow");
pub const BUFFER: Axis = Axis::new("buffer", Kind::Time, "100ms", "the queue of a simulated link");

pub struct BuiltIn {
    pub name: &'static str,
    pub about: &'static str,
    pub axes: &'static [Axis],
    /// The most important first.
    pub metrics: &'static [Metric],
    /// Whether it needs a server and a client.
    pub networked: bool,
    pub needs: fn(&Settings) -> Vec<Need>,
    /// About how long it takes to prepare a case.
    pub preparation: Duration,
    /// About how long a run takes that was asked to last so long.
    pub time: fn(&Settings, Duration) -> Duration,
    pub prepare: fn(&Context) -> Result<Runner>,
}

/// Times one run of about the given length. It owns the case's servers, which end with it.
pub type Runner = Box<dyn Fn(Duration) -> Result<Sample>>;

pub struct Context<'a> {
    pub settings: Settings,
    /// The setup's variables, for the programs under test alone.
    pub env: IndexMap<String, String>,
    pub testbed: &'a Testbed<'a>,
}

impl Context<'_> {
    /// The link that the `delay`, `rate`, `flow_rate` and `buffer` axes describe; a plain cable for a tool without them.
    pub fn link_shape(&self) -> LinkShape {
        let settings = &self.settings;
        let (rate, flow_rate) = (settings.rate(RATE.name), settings.rate(FLOW_RATE.name));
        let delay = settings.get(DELAY.name).map_or(Duration::ZERO, |_| settings.time(DELAY.name));
        let shape = LinkShape { delay, rate, flow_rate, buffer: Duration::ZERO };
        if shape == LinkShape::default() { shape } else { LinkShape { buffer: settings.time(BUFFER.name), ..shape } }
    }
}

/// For programs that take whole seconds.
pub fn whole_seconds(duration: Duration) -> u64 {
    (duration.as_secs_f64().ceil() as u64).max(1)
}

/// CPU time as a percentage of one core.
pub fn percent_of_a_core(cpu: Duration, elapsed: Duration) -> f64 {
    100.0 * cpu.div_duration_f64(elapsed)
}

/// About how long `size` bytes take over the case's link, in `flows` flows, at no more than `ceiling` bits a second.
pub fn transfer_time(settings: &Settings, flows: u64, ceiling: u64) -> Duration {
    let caps = [settings.rate(RATE.name), settings.rate(FLOW_RATE.name).map(|rate| rate.saturating_mul(flows))];
    let rate = caps.into_iter().flatten().fold(ceiling, u64::min);
    Duration::from_secs_f64(9.0 * settings.number("size") as f64 / rate as f64) + 8 * settings.time(DELAY.name)
}
