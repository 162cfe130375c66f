//! `check` and `run`.

mod prepare;
mod progress;
mod session;
mod version;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};

use self::prepare::Trust;
use crate::analyse::words;
use crate::interrupt::{self, Interrupted};
use crate::message::{UsageError, say};
use crate::plan::matrix::Case;
use crate::plan::{Overrides, Plan};
use crate::report;
use crate::store::{State, Store};
use crate::testbed::{Side, Testbed};

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    what: Selection,
    /// Also run the plan's ssh commands, to check its hosts, and the programs on a setup's PATH, for their versions
    #[arg(long)]
    connect: bool,
}

#[derive(clap::Args)]
struct Selection {
    /// A file, or a name that `plait-bench plans` lists, such as quick
    plan: PathBuf,
    /// Install the packages that are missing
    #[arg(long)]
    install: bool,
    /// Take only the cases with this test, tool, setup or axis value, such as cores=1; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = filter)]
    only: Vec<(String, String)>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    what: Selection,
    /// The folder for the results
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Keep what DIR has measured, and do the rest
    #[arg(long)]
    resume: bool,
    /// Stop when the parent, which has this process id, ends
    #[arg(long, hide = true)]
    parent: Option<i32>,
}

/// Unless it is asked to, this runs nothing that the plan names, so that it is safe on a plan from anyone.
pub fn check(Check { what: options, connect }: &Check) -> Result<ExitCode> {
    let plan = Plan::load(&options.plan, &options.overrides)?;
    let groups = select(plan.groups(), &options.only)?;
    let cases: Vec<_> = groups.iter().flatten().collect();
    let trust = if *connect { Trust::Plan } else { Trust::HostOnly };
    if trust == Trust::HostOnly
        && plan.hosts.iter().any(|hosts| hosts.server.ssh.is_some() || hosts.client.ssh.is_some())
    {
        say(&summary(&plan, &cases, usize::MAX));
        say("\nThe plan is valid. Its hosts were not checked: `check --connect` runs its ssh commands to reach them.");
        return Ok(ExitCode::SUCCESS);
    }
    let testbed = testbed(&plan, &cases);
    let problems = problems(&testbed, &cases, options.install, trust)?;
    let cores = testbed.host(Side::Server)?.facts().cores.len();

    say(&summary(&plan, &cases, cores));
    for machine in prepare::record(&testbed, &cases, trust)? {
        say(&format!("\nThe {}:", machine.role));
        machine.facts.iter().for_each(|(name, value)| say(&format!("  {name}: {value}")));
    }
    problems.iter().for_each(|problem| eprintln!("error: {problem}"));
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The number of cases, and the time that they will take on a server with this many cores.
fn summary(plan: &Plan, cases: &[&Case], cores: usize) -> String {
    let total = |cases: Vec<&Case>| {
        let fitting: Vec<_> = cases.iter().filter(|case| case.fits(cores)).collect();
        let time: Duration = fitting.iter().map(|case| case.expected_time(case.test.repeat)).sum();
        let unfit = match cases.len() - fitting.len() {
            0 => String::new(),
            count => format!("; {count} will be skipped for want of cores"),
        };
        format!("{}, {}{unfit}", words::count(cases.len(), "case"), words::time(time))
    };
    let mut lines = vec![format!("{}: {}", plan.outline.title, total(cases.to_vec()))];
    for test in &plan.outline.tests {
        let own = cases.iter().copied().filter(|case| case.test.name == test.name).collect();
        lines.push(format!("  {}: {}", test.name, total(own)));
    }
    lines.join("\n")
}

pub fn run(options: &Run) -> Result<ExitCode> {
    let Run { what, out, resume, parent } = options;
    if let Some(parent) = *parent {
        set_parent_process_death_signal(Some(Signal::INT))?;
        ensure!(getppid() == Pid::from_raw(parent.max(0)), "the page that started this run has ended");
    }
    let mut overrides = what.overrides.clone();
    if *resume && Store::exists(out) {
        overrides = overrides.or(Store::read(out)?.overrides()?);
    }
    let plan = Plan::load(&what.plan, &overrides)?;
    let all = plan.groups();
    let groups = select(all.clone(), &what.only)?;
    let cases: Vec<_> = groups.iter().flatten().collect();
    let mut store = Store::write(out, *resume)?;
    store.adopt(&plan, all.iter().flatten(), &overrides)?;

    interrupt::catch()?;
    let outcome = measure(&plan, &groups, &cases, &mut store, what.install, out);
    let results = store.results()?;
    report::publish(&results, out)?;
    match outcome {
        Err(error) if error.is::<Interrupted>() => {
            eprintln!("Interrupted. Run it again with --resume to go on.");
            Ok(ExitCode::from(130))
        }
        Err(error) => Err(error),
        Ok(()) if results.count(State::Failed) > 0 => Ok(ExitCode::FAILURE),
        Ok(()) => Ok(ExitCode::SUCCESS),
    }
}

fn measure(
    plan: &Plan,
    groups: &[Vec<Case>],
    cases: &[&Case],
    store: &mut Store,
    install: bool,
    out: &Path,
) -> Result<()> {
    if install {
        // Before any user namespace, in which sudo would not work.
        problems(&testbed(plan, cases), cases, true, Trust::Plan)?;
    }
    let networked = plan.hosts.is_none() && cases.iter().any(|case| case.tool.is_networked());
    // The lab covers /dev/shm, and would hide results that are kept there.
    if networked && !rustix::process::geteuid().is_root() && !out.canonicalize()?.starts_with("/dev/shm") {
        _ = plait_lab::isolate().inspect_err(|error| eprintln!("warning: {error:#}"));
    }
    let testbed = testbed(plan, cases);
    problems(&testbed, cases, false, Trust::Plan)?.iter().for_each(|problem| eprintln!("warning: {problem}"));
    store.record_machines(prepare::record(&testbed, cases, Trust::Plan)?)?;
    session::run(plan, groups, &testbed, store, out)
}

fn testbed<'a>(plan: &'a Plan, cases: &[&Case]) -> Testbed<'a> {
    let mut needs = cases.iter().flat_map(|case| case.tool.needs(&case.settings()));
    Testbed::new(plan.hosts.as_ref(), needs.any(|need| need.program == "plait"))
}

/// What will make cases fail, after the missing packages are installed, if `install` asks for that.
fn problems(testbed: &Testbed, cases: &[&Case], install: bool, trust: Trust) -> Result<Vec<String>> {
    if install {
        prepare::install(testbed, &prepare::missing(testbed, cases)?)?;
    }
    let missing = prepare::missing(testbed, cases)?;
    let missing = missing.iter().map(ToString::to_string).collect();
    Ok([missing, prepare::outdated(testbed, cases, trust)?, prepare::unknown_suites(testbed, cases)?].concat())
}

/// Keeps the cases that, for each name in `only`, have one of its values.
fn select<'a>(mut groups: Vec<Vec<Case<'a>>>, only: &[(String, String)]) -> Result<Vec<Vec<Case<'a>>>> {
    let has = |case: &Case, name: &str, wanted: &str| {
        let value = match name {
            "test" => Some(&case.test.name),
            "tool" => Some(&case.test.tool),
            _ => case.point.get(name),
        };
        value.is_some_and(|value| value.eq_ignore_ascii_case(wanted))
    };
    let passes = |case: &Case, name: &str| only.iter().any(|(other, wanted)| other == name && has(case, name, wanted));
    groups.iter_mut().for_each(|group| group.retain(|case| only.iter().all(|(name, _)| passes(case, name))));
    groups.retain(|group| !group.is_empty());
    if groups.is_empty() {
        bail!(UsageError("no case of the plan passes --only".to_owned()));
    }
    Ok(groups)
}

fn filter(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as cores=1")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
