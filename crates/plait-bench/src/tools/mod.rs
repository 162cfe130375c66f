//! Tools. Each prepares a case, checks that it works, and hands back a rig that times it.

mod adaptive;
mod aes_steps;
mod cipher;
mod copy;
pub mod https;
mod keys;
mod openssl;
pub mod own;
mod seal;
mod sign;
mod transfer;
mod tunnel;

use std::borrow::Cow;
use std::time::Duration;

use anyhow::Result;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::host::{Command, Host, command};
use crate::plan::axis::{Axis, Kind, Settings};
use crate::plan::matrix::Case;
use crate::run::testbed::{Testbed, Wire};

pub static BUILT_IN: [&BuiltIn; 9] = [
    &https::TOOL,
    &tunnel::TOOL,
    &cipher::TOOL,
    &sign::TOOL,
    &transfer::TOOL,
    &copy::TOOL,
    &seal::TOOL,
    &adaptive::TOOL,
    &aes_steps::TOOL,
];

pub const CLIENT_BOUND: &str = "the client was the bottleneck, so the server can do more than this";
const SIMULATED_LINK: &str = "the link is simulated";

const CORES: Axis = Axis::new("cores", Kind::Count(1, 1024), "1", "cores for the program under test");
const MTU: Axis = Axis::optional("mtu", Kind::Count(1280, 65535), "of the link; by default as it is");
const DELAY: Axis = Axis::new("delay", Kind::Time, "0s", "simulates a link with this delay each way");
const RATE: Axis = Axis::optional("rate", Kind::Rate, "simulates a link with this rate");
const FLOW_RATE: Axis = Axis::optional("flow_rate", Kind::Rate, "simulates a link that caps each flow");
const BUFFER: Axis = Axis::new("buffer", Kind::Time, "100ms", "the queue of a simulated link");

pub enum Tool {
    BuiltIn(&'static BuiltIn),
    Own(own::Own),
}

pub struct BuiltIn {
    pub name: &'static str,
    pub about: &'static str,
    pub axes: &'static [Axis],
    /// The most telling first.
    pub metrics: &'static [Metric],
    /// Whether it needs a server and a client.
    networked: bool,
    needs: fn(&Settings) -> Vec<Need>,
    /// About how long it takes to prepare a case.
    preparation: Duration,
    /// About how long a run takes that was asked to last so long.
    time: fn(&Settings, Duration) -> Duration,
    prepare: fn(&Context) -> Result<Rig>,
}

/// Times one run of about the given length. It owns the case's servers, which end with it.
pub type Rig = Box<dyn Fn(Duration) -> Result<Sample>>;

pub struct Context<'a> {
    pub settings: Settings,
    /// The setup's variables, for the programs under test alone.
    pub env: IndexMap<String, String>,
    pub testbed: &'a Testbed<'a>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Metric {
    pub name: Cow<'static, str>,
    pub unit: Cow<'static, str>,
    pub better: Better,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Server,
    Client,
}

/// A program that a case needs on one side.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    pub side: Side,
    pub program: String,
    pub source: Source,
    pub version_flag: Option<&'static str>,
    path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Package(Cow<'static, str>),
    Advice(&'static str),
}

/// Why a case cannot run here. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Skip(reason.into()).into())
}

pub fn built_in(name: &str) -> Option<&'static BuiltIn> {
    BUILT_IN.into_iter().find(|tool| tool.name == name)
}

pub fn first_cores(host: &Host, count: u64) -> Result<Vec<usize>> {
    let cores = &host.facts().cores;
    match cores.get(..count as usize) {
        Some(cores) => Ok(cores.to_vec()),
        None => skip(format!("it asks for more cores than the {} that there are", cores.len())),
    }
}

impl Tool {
    pub fn name(&self) -> &str {
        match self {
            Self::BuiltIn(tool) => tool.name,
            Self::Own(own) => &own.name,
        }
    }

    /// Empty for a user's tool, which takes any axis.
    pub fn axes(&self) -> &[Axis] {
        match self {
            Self::BuiltIn(tool) => tool.axes,
            Self::Own(_) => &[],
        }
    }

    /// Checks an axis's value and spells it as the results will. A user's tool gets its values as they were written.
    pub fn spell(&self, axis: &str, value: &str) -> Result<String> {
        self.axes().iter().find(|known| known.name == axis).map_or(Ok(value.to_owned()), |axis| axis.read(value))
    }

    pub fn metrics(&self) -> &[Metric] {
        match self {
            Self::BuiltIn(tool) => tool.metrics,
            Self::Own(own) => &own.metrics,
        }
    }

    pub fn is_networked(&self) -> bool {
        match self {
            Self::BuiltIn(tool) => tool.networked,
            Self::Own(own) => own.written.server.is_some(),
        }
    }

    pub fn needs(&self, settings: &Settings) -> Vec<Need> {
        match self {
            Self::BuiltIn(tool) => (tool.needs)(settings),
            Self::Own(own) => own.needs(settings),
        }
    }

    pub fn preparation(&self) -> Duration {
        match self {
            Self::BuiltIn(tool) => tool.preparation,
            Self::Own(_) => Duration::ZERO,
        }
    }

    pub fn time(&self, settings: &Settings, duration: Duration) -> Duration {
        match self {
            Self::BuiltIn(tool) => (tool.time)(settings, duration),
            Self::Own(_) => duration,
        }
    }

    pub fn prepare(&self, context: &Context) -> Result<Rig> {
        match self {
            Self::BuiltIn(tool) => (tool.prepare)(context),
            Self::Own(own) => own.prepare(context),
        }
    }
}

impl<'a> Context<'a> {
    pub fn new(case: &Case, testbed: &'a Testbed<'a>) -> Self {
        let env = case.setup.env.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
        Self { settings: case.settings(), env, testbed }
    }

    /// The link that the `delay`, `rate`, `flow_rate` and `buffer` axes describe.
    fn wire(&self) -> Wire {
        let settings = &self.settings;
        let (rate, flow_rate) = (settings.rate(RATE.name), settings.rate(FLOW_RATE.name));
        let wire = Wire { delay: settings.time(DELAY.name), rate, flow_rate, buffer: Duration::ZERO };
        if wire == Wire::default() { wire } else { Wire { buffer: settings.time(BUFFER.name), ..wire } }
    }
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Server { Self::Client } else { Self::Server }
    }
}

impl Metric {
    const fn new(name: &'static str, unit: &'static str, better: Better) -> Self {
        Self { name: Cow::Borrowed(name), unit: Cow::Borrowed(unit), better }
    }
}

impl Sample {
    fn with(mut self, metric: &str, value: impl Into<Option<f64>>) -> Self {
        self.values.extend(value.into().map(|value| (metric.to_owned(), value)));
        self
    }

    fn noting(mut self, applies: bool, note: &str) -> Self {
        self.notes.extend(applies.then(|| note.to_owned()));
        self
    }
}

impl Need {
    /// One of the programs that the built-in tools use.
    fn known(side: Side, program: &str) -> Self {
        let package = |name| Source::Package(Cow::Borrowed(name));
        let (source, version_flag) = match program {
            "plait" => (Source::Advice("put it beside plait-bench, or on the PATH"), Some("--version")),
            "wireguard-go" => (Source::Advice(tunnel::wireguard::HOW_TO_INSTALL), Some("--version")),
            "age" => (package("age"), Some("--version")),
            "age-keygen" => (package("age"), None),
            "haproxy" => (package("haproxy"), Some("-v")),
            "ip" => (package("iproute2"), None),
            "iperf3" => (package("iperf3"), Some("--version")),
            "nginx" => (package("nginx"), Some("-v")),
            "openssl" => (package("openssl"), Some("version")),
            "openvpn" => (package("openvpn"), Some("--version")),
            "ssh" => (package("openssh-client"), Some("-V")),
            "sshd" => (package("openssh-server"), None),
            "unshare" => (package("util-linux"), None),
            "wg" => (package("wireguard-tools"), None),
            "wrk" => (package("wrk"), Some("--version")),
            _ => return Self::own(side, program),
        };
        Self { side, program: program.to_owned(), source, version_flag, path: None }
    }

    fn on_both(programs: &[&str]) -> Vec<Self> {
        programs
            .iter()
            .flat_map(|program| [Side::Server, Side::Client].map(|side| Self::known(side, program)))
            .collect()
    }

    /// A program that the plan names.
    pub fn own(side: Side, program: &str) -> Self {
        let source = Source::Advice("it is not on the PATH; --install adds what the tool's `packages` names");
        Self { side, program: program.to_owned(), source, version_flag: None, path: None }
    }

    /// Looks on a setup's own PATH, if it has one. That holds for the server's side.
    pub fn on_path(self, path: Option<String>) -> Self {
        Self { path: path.filter(|_| self.side == Side::Server), ..self }
    }

    pub fn command(&self) -> Command {
        self.path.iter().fold(command![self.program], |command, path| command.var("PATH", path))
    }
}

impl Source {
    pub fn package(&self) -> Option<&str> {
        match self {
            Self::Package(name) => Some(name),
            Self::Advice(_) => None,
        }
    }
}

/// For programs that take whole seconds.
fn whole_seconds(duration: Duration) -> u64 {
    (duration.as_secs_f64().ceil() as u64).max(1)
}

/// CPU time as a percentage of one core.
fn percent_of_a_core(cpu: Duration, elapsed: Duration) -> f64 {
    100.0 * cpu.div_duration_f64(elapsed)
}

/// About how long `size` bytes take over the case's link, in `flows` flows, at no more than `ceiling` bits a second.
fn transfer_time(settings: &Settings, flows: u64, ceiling: u64) -> Duration {
    let caps = [settings.rate(RATE.name), settings.rate(FLOW_RATE.name).map(|rate| rate.saturating_mul(flows))];
    let rate = caps.into_iter().flatten().fold(ceiling, u64::min);
    Duration::from_secs_f64(9.0 * settings.number("size") as f64 / rate as f64) + 8 * settings.time(DELAY.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_is_a_valid_value() {
        for axis in BUILT_IN.iter().flat_map(|tool| tool.axes) {
            assert!(axis.default.is_none_or(|default| axis.read(default).unwrap() == default), "{}", axis.name);
        }
    }

    #[test]
    fn the_manual_names_every_axis_and_metric() {
        let manual = include_str!("../../../../docs/bench.md");
        for tool in BUILT_IN {
            let names = tool.axes.iter().map(|axis| axis.name).chain(tool.metrics.iter().map(|metric| &*metric.name));
            for name in names.chain([tool.name]) {
                assert!(manual.contains(&format!("`{name}`")), "{}: {name}", tool.name);
            }
        }
    }
}
