//! Before any timing: what the plan needs, what is missing, and a record of the machines.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;

use super::version;
use crate::axis::Kind;
use crate::host::{Command, Host, command};
use crate::message::skip;
use crate::plan::matrix::Case;
use crate::store::Machine;
use crate::testbed::{LinkShape, Side, Testbed};
use crate::tools::Tool;
use crate::tools::https::suite::check_suite;
use crate::tools::need::{Need, Source};

struct PackageManager {
    program: &'static str,
    /// Asks whether a package is installed.
    query: &'static str,
    /// The last of these commands takes the packages.
    install: &'static [&'static str],
}

const APT_INSTALL: &str = "env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends";
const MANAGERS: [PackageManager; 3] = [
    PackageManager {
        program: "apt-get",
        query: "dpkg-query --show --showformat=${Status}",
        install: &["apt-get update", APT_INSTALL],
    },
    PackageManager { program: "dnf", query: "rpm --query --whatprovides", install: &["dnf install -y"] },
    PackageManager { program: "apk", query: "apk info --installed", install: &["apk add"] },
];
const INSTALL_TIMEOUT: Duration = Duration::from_secs(1800);
const OFFLOADS: [(&str, &str); 6] = [
    ("tx-checksumming", "checksums"),
    ("tcp-segmentation-offload", "TSO"),
    ("generic-segmentation-offload", "GSO"),
    ("tx-udp-segmentation", "UDP GSO"),
    ("generic-receive-offload", "GRO"),
    ("tls-hw-tx-offload", "TLS"),
];

/// Whether a program that the plan chooses may be run, to learn its version.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    Plan,
    HostOnly,
}

/// Something that the plan needs and a host lacks.
pub struct Missing {
    host: Host,
    /// `None` for a package that the plan names for its own tool.
    program: Option<String>,
    source: Source,
}

pub fn missing(testbed: &Testbed, cases: &[&Case]) -> Result<Vec<Missing>> {
    let mut missing = missing_programs(testbed, needs(cases).into_iter().filter(|need| !need.is_optional))?;
    let mut packages = indexmap::IndexSet::new();
    for case in cases {
        if let Tool::Own(own) = case.tool {
            packages.extend(own.packages());
        }
    }
    for (side, package) in packages {
        let host = testbed.host(side)?;
        let Some(manager) = manager(&host)? else { continue };
        let answer = host.run(Command::new(manager.query.split(' ')).arg(package));
        if !answer.is_ok_and(|status| !status.contains("not-installed") && !status.contains("config-files")) {
            let key = (host.role().to_owned(), format!("package {package}"));
            missing.insert(key, Missing { host, program: None, source: Source::Package(package.to_owned().into()) });
        }
    }
    Ok(missing.into_values().collect())
}

/// The TLS suites that the plan names and the client's OpenSSL lacks. Only a host can tell that one is misspelt.
pub fn unknown_suites(testbed: &Testbed, cases: &[&Case]) -> Result<Vec<String>> {
    let client = testbed.host(Side::Client)?;
    let mut suites = indexmap::IndexSet::new();
    for case in cases {
        let axes = case.tool.axes().iter().filter(|axis| matches!(axis.kind, Kind::Suite));
        suites.extend(axes.filter_map(|axis| case.point.get(axis.name)));
    }
    let mut faults = Vec::new();
    if client.has(command!["openssl"])? {
        for suite in suites {
            faults.extend(check_suite(&client, suite).err().as_ref().map(ToString::to_string));
        }
    }
    Ok(faults)
}

/// The programs that are too old for the plan.
pub fn outdated(testbed: &Testbed, cases: &[&Case], trust: Trust) -> Result<Vec<String>> {
    too_old(testbed, runnable_needs(cases, trust).into_iter().filter(|need| !need.is_optional))
}

fn too_old(testbed: &Testbed, needs: impl Iterator<Item = Need>) -> Result<Vec<String>> {
    let mut faults = indexmap::IndexSet::new();
    for need in needs {
        let Some(oldest) = need.oldest else { continue };
        let host = testbed.host(need.side)?;
        let checked = host.once(&format!("{need:?}"), || match version::ask(&host, &need) {
            Some(found) if version::is_older(&found, oldest) => {
                let cure = if let Source::Advice(advice) = need.source { format!(": {advice}") } else { String::new() };
                bail!("the {} needs {} {oldest} or later, and has {found:?}{cure}", host.role(), need.program)
            }
            _ => Ok(()),
        });
        faults.extend(checked.err().as_ref().map(ToString::to_string));
    }
    Ok(faults.into_iter().collect())
}

/// Fails, naming the cure, if a program that `case` needs is missing or too old. For an optional one, it skips the case.
pub fn require(testbed: &Testbed, case: &Case) -> Result<()> {
    for need in needs(&[case]) {
        let missing = missing_programs(testbed, [need.clone()].into_iter())?.into_values().next();
        let fault = match missing {
            Some(missing) => Some(missing.to_string()),
            None => too_old(testbed, [need.clone()].into_iter())?.pop(),
        };
        match fault {
            Some(fault) if need.is_optional => return skip(fault),
            Some(fault) => bail!("{fault}"),
            None => {}
        }
    }
    Ok(())
}

/// By the host's role and the program, since both sides may be one machine.
fn missing_programs(
    testbed: &Testbed,
    needs: impl Iterator<Item = Need>,
) -> Result<IndexMap<(String, String), Missing>> {
    let mut missing = IndexMap::new();
    for need in needs {
        let host = testbed.host(need.side)?;
        if !host.has(need.command())? {
            let key = (host.role().to_owned(), need.program.clone());
            missing.insert(key, Missing { host, program: Some(need.program), source: need.source });
        }
    }
    Ok(missing)
}

/// Installs the missing packages with each host's package manager, through `sudo -n` where the user is not root.
pub fn install(testbed: &Testbed, missing: &[Missing]) -> Result<()> {
    for host in testbed.machines()? {
        let here = missing.iter().filter(|missing| missing.host.role() == host.role());
        let packages: indexmap::IndexSet<_> = here.filter_map(|missing| missing.source.package()).collect();
        if packages.is_empty() {
            continue;
        }
        let steps = manager(&host)?.with_context(|| format!("the {} has no apt-get, dnf or apk", host.role()))?.install;
        eprintln!("Installing on the {}: {}", host.role(), Vec::from_iter(packages.iter().copied()).join(" "));
        for (index, step) in steps.iter().enumerate() {
            let sudo: &[&str] = if host.facts().root { &[] } else { &["sudo", "-n"] };
            let command =
                Command::new(sudo).args(step.split(' ')).args(packages.iter().filter(|_| index + 1 == steps.len()));
            host.spawn(command)?.finish(INSTALL_TIMEOUT).context("cannot install")?;
        }
    }
    Ok(())
}

pub fn record(testbed: &Testbed, cases: &[&Case], trust: Trust) -> Result<Vec<Machine>> {
    let needs = runnable_needs(cases, trust);
    let networked = cases.iter().any(|case| case.tool.is_networked());
    let pair = if networked { testbed.pair(LinkShape::default(), None).ok() } else { None };
    let interfaces = pair.as_ref().and_then(|pair| pair.interfaces().ok());
    let mut machines = Vec::new();
    for (index, host) in testbed.machines()?.into_iter().enumerate() {
        let mut facts: IndexMap<_, _> = host.machine()?.into_iter().collect();
        if let Some((host, interface)) = interfaces.as_ref().map(|both| &both[index]) {
            let place = if testbed.is_remote() { interface } else { "veth between namespaces" };
            facts.insert("Offloads".to_owned(), format!("{place}: {}", offloads(host, interface)));
        }
        facts.insert("plait-bench".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        for need in needs.iter().filter(|need| !testbed.is_remote() || need.side as usize == index) {
            if !facts.contains_key(&need.program)
                && let Some(version) = version::ask(&host, need)
            {
                facts.insert(need.program.clone(), version);
            }
        }
        machines.push(Machine { role: host.role().to_owned(), facts });
    }
    Ok(machines)
}

fn runnable_needs(cases: &[&Case], trust: Trust) -> Vec<Need> {
    needs(cases).into_iter().filter(|need| trust == Trust::Plan || !need.has_own_path()).collect()
}

fn needs(cases: &[&Case]) -> indexmap::IndexSet<Need> {
    let of = |case: &&Case| {
        let counter = case.setup.must_increase.iter().map(|command| Need::own(Side::Server, &command[0].0));
        let path = case.setup.env.get("PATH").map(|path| path.0.clone());
        let needs = case.tool.needs(&case.settings()).into_iter().chain(counter);
        needs.map(|need| need.on_path(path.clone())).collect::<Vec<_>>()
    };
    cases.iter().flat_map(of).collect()
}

fn manager(host: &Host) -> Result<Option<PackageManager>> {
    for manager in MANAGERS {
        if host.has(command![manager.program])? {
            return Ok(Some(manager));
        }
    }
    Ok(None)
}

fn offloads(host: &Host, interface: &str) -> String {
    let Ok(shown) = host.run(command!["ethtool", "--show-features", interface]) else {
        return "unknown without ethtool".to_owned();
    };
    let state = |(feature, name): (&str, &str)| {
        let on = shown.lines().any(|line| line.trim().starts_with(&format!("{feature}: on")));
        format!("{name} {}", if on { "on" } else { "off" })
    };
    OFFLOADS.map(state).join(", ")
}

impl std::fmt::Display for Missing {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the {} lacks ", self.host.role())?;
        match (&self.program, &self.source) {
            (None, source) => {
                write!(formatter, "the package {}; --install adds it", source.package().unwrap_or_default())
            }
            (Some(program), Source::Package(package)) => {
                write!(formatter, "{program}: install the package {package}, or pass --install")
            }
            (Some(program), Source::Advice(advice)) => write!(formatter, "{program}: {advice}"),
        }
    }
}
