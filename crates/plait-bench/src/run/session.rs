//! The timing itself: group by group, prepare and check each case, warm it up, and let the cases take turns.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::prepare;
use super::progress::Progress;
use crate::host::Command;
use crate::interrupt;
use crate::message::{Skip, skip};
use crate::metric::{CORE_LOAD, Reading, Sample};
use crate::plan::Plan;
use crate::plan::matrix::Case;
use crate::store::{State, Store};
use crate::testbed::{Side, Testbed};
use crate::tools::interface::Runner;

pub const ERROR_LOG: &str = "errors.log";

struct Session<'a> {
    testbed: &'a Testbed<'a>,
    store: &'a mut Store,
    out: &'a Path,
    progress: Progress,
}

/// A case with runs still to do.
struct Task<'a> {
    case: &'a Case<'a>,
    id: i64,
    /// The runs that are stored.
    runs: u32,
    /// Its expected time that is not yet spent.
    left: Duration,
    runner: Option<Runner>,
}

pub fn run<'a>(
    plan: &Plan,
    groups: &[Vec<Case>],
    testbed: &'a Testbed<'a>,
    store: &'a mut Store,
    out: &'a Path,
) -> Result<()> {
    let cores = testbed.host(Side::Server)?.facts().cores.len();
    let mut work = Vec::new();
    for group in groups {
        let mut tasks = Vec::new();
        for case in group {
            let (id, runs) = store.progress(&case.identity(plan))?;
            if runs < case.test.repeat {
                let left = if case.fits(cores) { case.expected_time(case.test.repeat - runs) } else { Duration::ZERO };
                tasks.push(Task { case, id, runs, left, runner: None });
            }
        }
        work.push(tasks);
    }
    let progress = Progress::new(work.iter().flatten().count(), work.iter().flatten().map(|task| task.left).sum());
    let mut session = Session { testbed, store, out, progress };
    work.into_iter().try_for_each(|tasks| session.group(tasks))
}

impl Session<'_> {
    fn group(&mut self, mut tasks: Vec<Task>) -> Result<()> {
        for task in &mut tasks {
            self.progress.show(&task.case.name());
            match self.prepare(task.case) {
                Ok(runner) => task.runner = Some(runner),
                Err(error) => self.abort_case(task, error)?,
            }
        }
        tasks.retain(|task| task.runner.is_some());
        let Some(test) = tasks.first().map(|task| task.case.test) else { return Ok(()) };
        self.testbed.drop_unused();

        for task in &mut tasks {
            if let Some(runner) = &task.runner
                && !test.warmup.is_zero()
                && let Err(error) = runner(test.warmup)
            {
                self.abort_case(task, error)?;
            } else {
                self.spend(task, task.case.expected_time(0));
            }
        }
        for run in 1..=test.repeat {
            for task in tasks.iter_mut().filter(|task| task.runs < run) {
                self.time(task)?;
            }
            // The first run of a round may meet colder caches, so each case takes that place in turn.
            tasks.rotate_left(1);
        }
        Ok(())
    }

    fn prepare(&self, case: &Case) -> Result<Runner> {
        interrupt::check()?;
        let server = self.testbed.host(Side::Server)?;
        if let Some(arch) = case.setup.arch.as_ref().filter(|arch| **arch != server.facts().arch) {
            return skip(format!("the setup is for {arch}, and the {} is {}", server.role(), server.facts().arch));
        }
        prepare::require(self.testbed, case)?;
        case.tool.prepare(&case.context(self.testbed))
    }

    fn time(&mut self, task: &mut Task) -> Result<()> {
        let Some(runner) = &task.runner else { return Ok(()) };
        let (case, test) = (task.case, task.case.test);
        self.progress.show(&format!("{}, run {}", case.name(), task.runs + 1));
        match self.sample(case, runner) {
            Ok(sample) => {
                task.runs += 1;
                self.store.add_run(task.id, task.runs, &sample, task.runs == test.repeat)?;
                self.spend(task, case.tool.time(&case.settings(), test.duration));
                if task.runs == test.repeat {
                    self.progress.finish_case(task.left);
                }
                Ok(())
            }
            Err(error) => self.abort_case(task, error),
        }
    }

    fn sample(&self, case: &Case, runner: &Runner) -> Result<Sample> {
        let machines = self.testbed.machines()?;
        let length = case.tool.time(&case.settings(), case.test.duration);
        let interval = (length / 20).clamp(Duration::from_millis(50), Duration::from_secs(1));
        let before = self.counter(case)?;
        machines.iter().try_for_each(|host| host.start_sampling(interval))?;
        let sample = runner(case.test.duration);
        let mut loads = Vec::new();
        for host in &machines {
            loads.push(host.stop_sampling());
        }
        let mut sample = sample?;
        if let Some((before, after)) = before.zip(self.counter(case)?) {
            ensure!(after > before, "invalid: the device was not used; must_increase read {before}, then {after}");
        }
        for (host, load) in machines.iter().zip(loads) {
            let owner = if machines.len() > 1 { format!("{} ", host.role()) } else { String::new() };
            sample.timeline.extend(load?.into_iter().map(|load| Reading {
                quantity: CORE_LOAD.to_owned(),
                line: format!("{owner}core {}", load.core),
                seconds: load.seconds,
                value: load.percent,
            }));
        }
        for (metric, value) in &sample.values {
            ensure!(value.is_finite(), "{metric} came out as {value}");
        }
        Ok(sample)
    }

    /// The sum of the numbers that the setup's `must_increase` prints, so that one command can cover several devices.
    fn counter(&self, case: &Case) -> Result<Option<f64>> {
        let Some(words) = &case.setup.must_increase else { return Ok(None) };
        let command = Command::new(words.iter().map(|word| &word.0)).env(&case.context(self.testbed).env);
        let printed = self.testbed.host(Side::Server)?.run(command).context("must_increase")?;
        let words = printed.split(|c: char| c.is_whitespace() || ":=".contains(c));
        let sum = words.filter_map(|word| word.parse::<f64>().ok()).filter(|n| n.is_finite()).reduce(|a, b| a + b);
        sum.context("must_increase printed no number").map(Some)
    }

    fn spend(&mut self, task: &mut Task, expected: Duration) {
        self.progress.advance(expected.min(task.left));
        task.left = task.left.saturating_sub(expected);
    }

    /// Ends a case with its reason. Only Ctrl-C, or a store that cannot be written, ends the run.
    fn abort_case(&mut self, task: &mut Task, error: anyhow::Error) -> Result<()> {
        interrupt::check()?;
        task.runner = None;
        self.progress.finish_case(task.left);
        if let Some(Skip(reason)) = error.downcast_ref() {
            return self.store.end(task.id, State::Skipped, reason);
        }
        self.testbed.forget_shared();
        let line = format!("{} failed: {error:#}", task.case.name());
        self.progress.say(&line);
        let mut log = OpenOptions::new().create(true).append(true).open(self.out.join(ERROR_LOG))?;
        writeln!(log, "{} {line}", humantime::format_rfc3339_seconds(SystemTime::now()))?;
        self.store.end(task.id, State::Failed, &format!("{error:#}"))
    }
}
