//! Narrows the paths that a channel may use down to those that it should.

use std::time::{Duration, Instant};

use crate::{
    path::{Path, congestion::Coverage},
    policy::table::Channel,
};

/// A path joins a bond only if it is at most so much slower than the best.
const BOND_DELAY: Duration = Duration::from_millis(150);
/// Paths are alike only if their loss is this close.
const LIKE_LOSS: f64 = 1e-4;
/// Traffic leaves a crowded path for one that is this many times quicker.
const CLEARLY_QUICKER: f64 = 1.25;

pub struct Choice<'a> {
    paths: &'a [Path],
    /// In order of preference.
    chosen: Vec<usize>,
}

impl<'a> Choice<'a> {
    /// `index` is the channel's place in the table.
    pub fn usable(channel: &Channel, index: usize, paths: &'a [Path]) -> Self {
        let usable = |path: &Path| path.is_up() && path.has_keys(index) && path.config.carries(channel);
        let mut chosen: Vec<_> = (0..paths.len()).filter(|path| usable(&paths[*path])).collect();
        chosen.sort_by_key(|path| channel.paths.iter().position(|name| *name == paths[*path].config.name));
        Self { paths, chosen }
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a Path> + Clone {
        self.chosen.iter().map(|path| &self.paths[*path])
    }

    pub fn into_paths(self) -> Vec<usize> {
        self.chosen
    }

    /// A channel that had to take a path during its hold-down keeps it. For the others, the hold-down goes on.
    pub fn keep_settled(&mut self, active: &[usize], failback: Duration, now: Instant) {
        self.keep_best(|index, path| {
            (path.liveness.hold_down(failback, now).is_some() && !active.contains(&index), path.config.metered)
        });
    }

    /// Every channel avoids loss, and an urgent one also a queue that it can get round.
    pub fn keep_sound(&mut self, is_urgent: bool, active: &[usize]) {
        self.keep_best(|_, path| path.grade.is_lossy());
        let quickest = self.iter().filter(|path| path.grade.crowded_rtt().is_none()).map(Path::rtt).min();
        let Some(quickest) = quickest.filter(|_| is_urgent) else { return };
        self.keep_best(|index, path| {
            let margin = if active.contains(&index) { CLEARLY_QUICKER } else { 1.0 };
            path.grade.crowded_rtt().is_some_and(|rtt| rtt > quickest.mul_f64(margin))
        });
    }

    /// Keeps the paths that add to a bond, quickest first, and returns how many of them are alike.
    ///
    /// One flow feels the loss of every path, so a path whose loss is not repaired takes more than it gives.
    pub fn keep_bonded(&mut self, repairs: bool) -> usize {
        self.keep_best(|_, path| path.grade.is_lossy());
        self.keep_best(|_, path| path.finder.is_lossy() && !(repairs && path.coverage() == Coverage::All));
        self.keep_best(|_, path| path.over_tcp());
        let paths = self.paths;
        self.chosen.sort_by_key(|path| paths[*path].base_rtt());
        let Some(best) = self.iter().next() else { return 0 };
        self.chosen.retain(|path| paths[*path].base_rtt() <= best.base_rtt() + BOND_DELAY);
        let near = best.rtt() + best.base_rtt() / 8 + Duration::from_millis(2);
        self.iter()
            .take_while(|path| path.rtt() <= near && path.outward_loss() <= best.outward_loss() + LIKE_LOSS)
            .count()
    }

    fn keep_best<T: Ord>(&mut self, cost: impl Fn(usize, &Path) -> T) {
        let (paths, best) = (self.paths, self.chosen.iter().map(|path| cost(*path, &self.paths[*path])).min());
        self.chosen.retain(|path| Some(cost(*path, &paths[*path])) == best);
    }
}
