//! Which cores there are, pinning to them, and how busy each is over time.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::protocol::CoreSample;

pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

/// Calls `start` on `cores` alone, so that a process it starts inherits them.
pub fn pinned<T>(cores: &[usize], start: impl FnOnce() -> T) -> Result<T> {
    if cores.is_empty() {
        return Ok(start());
    }
    let before = sched_getaffinity(None)?;
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    sched_setaffinity(None, &set)?;
    let started = start();
    sched_setaffinity(None, &before)?;
    Ok(started)
}

pub struct Sampler {
    stop: Sender<()>,
    thread: JoinHandle<Vec<CoreSample>>,
}

impl Sampler {
    pub fn start(interval: Duration, cores: &[usize]) -> Self {
        let (stop, stopped) = mpsc::channel();
        let cores = cores.to_vec();
        let thread = thread::spawn(move || {
            let read = || ticks(&std::fs::read_to_string("/proc/stat").unwrap_or_default());
            let (started, mut before, mut samples) = (Instant::now(), read(), Vec::new());
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let (seconds, now) = (started.elapsed().as_secs_f64(), read());
                samples.extend(cores.iter().filter_map(|core| {
                    let percent = now.get(core)?.busy_since(before.get(core)?)?;
                    Some(CoreSample { seconds, core: *core, percent })
                }));
                before = now;
            }
            samples
        });
        Self { stop, thread }
    }

    pub fn finish(self) -> Vec<CoreSample> {
        drop(self.stop);
        self.thread.join().unwrap_or_default()
    }
}

struct Ticks {
    busy: u64,
    all: u64,
}

impl Ticks {
    fn busy_since(&self, before: &Self) -> Option<f64> {
        let all = self.all.checked_sub(before.all).filter(|&all| all > 0)?;
        Some(100.0 * self.busy.saturating_sub(before.busy).min(all) as f64 / all as f64)
    }
}

fn ticks(stat: &str) -> BTreeMap<usize, Ticks> {
    let core = |line: &str| {
        let (core, fields) = line.strip_prefix("cpu")?.split_once(' ')?;
        // The fields after the eighth count guests, which the first two already include.
        let fields: Vec<u64> = fields.split_whitespace().take(8).filter_map(|field| field.parse().ok()).collect();
        let all = fields.iter().sum();
        Some((core.parse().ok()?, Ticks { busy: all - fields.get(3)? - fields.get(4)?, all }))
    };
    stat.lines().filter_map(core).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interrupts_count_as_busy_and_waiting_for_a_disk_does_not() {
        let before = ticks("cpu  9 9 9 9 9 9 9 9\ncpu3 10 0 10 10 10 0 0 0 0 0\n");
        let after = ticks("cpu  9 9 9 9 9 9 9 9\ncpu3 40 0 30 30 15 0 25 0 7 0\n");
        assert_eq!(after.keys().collect::<Vec<_>>(), [&3]);
        assert_eq!(after[&3].busy_since(&before[&3]), Some(75.0));
    }
}
