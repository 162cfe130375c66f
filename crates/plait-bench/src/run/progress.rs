//! Progress and the time left: a bar on a terminal, and a line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::analyse::words;

const LINE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    last_line: Option<Instant>,
    cases: usize,
    finished: usize,
    /// The expected time of all the work, and of the part that is done.
    total: Duration,
    done: Duration,
}

impl Progress {
    pub fn new(cases: usize, total: Duration) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::new(1000).with_style(style);
        Self { bar, started: Instant::now(), last_line: None, cases, finished: 0, total, done: Duration::ZERO }
    }

    pub fn show(&mut self, doing: &str) {
        let line = format!("{} of {} cases, {} left: {doing}", self.finished, self.cases, words::time(self.left()));
        if !self.bar.is_hidden() {
            self.bar.set_position((1000.0 * self.done.div_duration_f64(self.total)) as u64);
            self.bar.set_message(line);
        } else if self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            eprintln!("{line}");
        }
    }

    pub fn say(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{line}"));
    }

    /// Counts work that was expected to take `expected`.
    pub fn advance(&mut self, expected: Duration) {
        self.done += expected;
    }

    /// Ends a case. `unused` is its expected time that was never spent.
    pub fn finish_case(&mut self, unused: Duration) {
        self.finished += 1;
        self.total = self.total.saturating_sub(unused);
    }

    /// The estimate, scaled by how well it has held so far. The margin keeps the first moments from swinging it.
    fn left(&self) -> Duration {
        let margin = self.total / 20 + Duration::from_millis(1);
        let pace = (self.started.elapsed() + margin).div_duration_f64(self.done + margin);
        self.total.saturating_sub(self.done).mul_f64(pace)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
