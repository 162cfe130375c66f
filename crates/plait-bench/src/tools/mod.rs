//! Tools. Each prepares a case, checks that it works, and hands back a runner that times it.

mod adaptive;
mod aes_steps;
mod cipher;
mod copy;
pub mod https;
pub mod interface;
mod keys;
pub mod need;
mod openssl;
pub mod own;
mod seal;
mod sign;
mod transfer;
mod tunnel;

use std::time::Duration;

use anyhow::Result;

use crate::axis::{Axis, Settings};
use crate::metric::Metric;
use crate::testbed::LinkShape;
use interface::{BuiltIn, Context, Runner};
use need::Need;

pub static BUILT_IN: [&BuiltIn; 11] = [
    &https::TOOL,
    &tunnel::TOOL,
    &tunnel::links::TOOL,
    &cipher::TOOL,
    &sign::TOOL,
    &transfer::TOOL,
    &copy::TOOL,
    &seal::TOOL,
    &adaptive::TOOL,
    &https::offload::TOOL,
    &aes_steps::TOOL,
];

pub enum Tool {
    BuiltIn(&'static BuiltIn),
    Own(own::Own),
}

pub fn built_in(name: &str) -> Option<&'static BuiltIn> {
    BUILT_IN.into_iter().find(|tool| tool.name == name)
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

    pub fn prepare(&self, context: &Context) -> Result<Runner> {
        match self {
            Self::BuiltIn(tool) => {
                let (runner, simulated) = ((tool.prepare)(context)?, context.link_shape() != LinkShape::default());
                Ok(Box::new(move |duration| Ok(runner(duration)?.noting(simulated, "the link is simulated"))))
            }
            Self::Own(own) => own.prepare(context),
        }
    }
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
