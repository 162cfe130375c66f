//! From a plan's matrices to its cases.

use std::collections::BTreeMap;
use std::time::Duration;

use indexmap::IndexMap;
use serde_json::json;

use super::{Plan, Point, Test};
use crate::axis::{ENDS, GATEWAY_TO_GATEWAY, SETUP, Settings};
use crate::plan_file::Setup;
use crate::testbed::Testbed;
use crate::tools::Tool;
use crate::tools::interface::Context;

/// One tool, under one setup, with one value for each axis.
#[derive(Clone)]
pub struct Case<'a> {
    pub test: &'a Test,
    pub tool: &'a Tool,
    pub setup: &'a Setup,
    pub point: Point,
}

impl Plan {
    /// Every case, grouped with those that it is compared with. A group's cases take turns, so drift hits all alike.
    pub fn groups(&self) -> Vec<Vec<Case<'_>>> {
        let mut all = Vec::new();
        for (test, tool) in self.outline.tests.iter().zip(&self.tools) {
            let mut groups = IndexMap::<Vec<String>, Vec<Case>>::new();
            for point in points(&test.matrix) {
                let shared = point.iter().filter(|(name, _)| !test.baselines.contains_key(*name));
                let group = groups.entry(shared.map(|(_, value)| value.clone()).collect()).or_default();
                group.push(Case { test, tool, setup: &self.setups[&point[SETUP]], point });
            }
            all.extend(groups.into_values());
        }
        all
    }
}

/// Every combination, with the last coordinate varying fastest.
fn points(matrix: &IndexMap<String, Vec<String>>) -> Vec<Point> {
    matrix.iter().fold(vec![Point::new()], |points, (name, values)| {
        let with = |point: &Point, value: &String| {
            let mut point = point.clone();
            point.insert(name.clone(), value.clone());
            point
        };
        points.iter().flat_map(|point| values.iter().map(|value| with(point, value))).collect()
    })
}

impl Case<'_> {
    pub fn settings(&self) -> Settings {
        let defaults =
            self.tool.axes().iter().filter_map(|axis| Some((axis.name.to_owned(), axis.default?.to_owned())));
        Settings(defaults.chain(self.point.clone()).collect())
    }

    pub fn context<'a>(&self, testbed: &'a Testbed<'a>) -> Context<'a> {
        let env = self.setup.env.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
        Context { settings: self.settings(), env, testbed }
    }

    pub fn name(&self) -> String {
        name(self.test, &self.point)
    }

    /// Everything that decides what the case measures. Results are resumed only under the same identity.
    pub fn identity(&self, plan: &Plan) -> String {
        let own = match self.tool {
            Tool::Own(own) => Some((&own.written.command, &own.written.server, &own.written.metrics)),
            Tool::BuiltIn(_) => None,
        };
        let point = key(&self.point);
        let hosts = plan.hosts.as_ref().map(|hosts| (&hosts.server.ssh, hosts.server.address, &hosts.client.ssh));
        let (test, setup) = (self.test, self.setup);
        let milliseconds = test.duration.as_millis();
        json!([test.name, test.tool, own, point, setup.env, setup.must_increase, milliseconds, hosts]).to_string()
    }

    /// Whether a server with this many cores has enough.
    pub fn fits(&self, cores: usize) -> bool {
        let wanted = self.point.get("cores").filter(|_| matches!(self.tool, Tool::BuiltIn(_)));
        wanted.and_then(|wanted| wanted.parse().ok()).is_none_or(|wanted: usize| wanted <= cores)
    }

    /// About how long `runs` timed runs take, with the preparation and warm-up before them.
    pub fn expected_time(&self, runs: u32) -> Duration {
        let settings = self.settings();
        let warmup =
            if self.test.warmup.is_zero() { Duration::ZERO } else { self.tool.time(&settings, self.test.warmup) };
        self.tool.preparation() + warmup + self.tool.time(&settings, self.test.duration) * runs
    }
}

/// What matches a point with the same one in another run. Stored points without `ends` ran between the gateways.
pub fn key(point: &Point) -> BTreeMap<&String, &String> {
    point.iter().filter(|&(name, value)| name != ENDS.name || value != GATEWAY_TO_GATEWAY).collect()
}

/// A case's name in messages.
pub fn name(test: &Test, point: &Point) -> String {
    match test.label(point, |_| false) {
        label if label.is_empty() => test.title(),
        label => format!("{} ({label})", test.title()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Overrides;

    #[test]
    fn cases_that_are_compared_share_a_group() {
        let text = "[setup.a]\n[setup.b]\n[[test]]\ntool = \"tunnel\"\nbaseline = { vpn = \"openvpn\" }\n\
                    matrix = { vpn = [\"plait\", \"openvpn\"], flows = [1, 4] }";
        let plan = Plan::parse(text, "", &Overrides::default()).unwrap();
        let names: Vec<Vec<_>> = plan.groups().iter().map(|group| group.iter().map(Case::name).collect()).collect();
        let group = |flows| {
            [("plait", "a"), ("plait", "b"), ("openvpn", "a"), ("openvpn", "b")]
                .map(|(vpn, setup)| format!("tunnel, lan-to-lan ({vpn}, flows {flows}, {setup})"))
        };
        assert_eq!(names, [group(1), group(4)]);
    }
}
