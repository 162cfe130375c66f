//! Spreads a channel's flows over paths, for `balance`.

use std::time::{Duration, Instant};

const BUCKETS: usize = 512;
/// After this silence a flow can move with nothing reordered.
const IDLE: Duration = Duration::from_millis(500);

/// Gives each new flow the path with the fewest flows for its rate. A hash would often put a few flows on one path.
pub struct Balancer {
    /// Each bucket's path, when it was last used, and its bytes since it began.
    flows: Box<[Option<(usize, Instant, usize)>; BUCKETS]>,
}

impl Default for Balancer {
    fn default() -> Self {
        Self { flows: Box::new([None; BUCKETS]) }
    }
}

impl Balancer {
    /// `paths` has the index of each path in use, and its rate on any common scale.
    pub fn choose(&mut self, flow: u32, bytes: usize, paths: &[(usize, f64)], now: Instant) -> Option<usize> {
        let bucket = flow as usize % BUCKETS;
        if let Some((path, at, total)) = &mut self.flows[bucket]
            && now < *at + IDLE
            && paths.iter().any(|(usable, _)| usable == path)
        {
            (*at, *total) = (now, total.saturating_add(bytes));
            return Some(*path);
        }
        let load = |&(path, rate): &(usize, f64)| {
            let live = self.flows.iter().flatten().filter(|(on, at, _)| *on == path && now < *at + IDLE);
            // A flow that has only just begun may yet be a large one, but most are not.
            (1.0 + live.map(|(.., total)| if *total > 100_000 { 1.0 } else { 0.5 }).sum::<f64>()) / rate
        };
        let (path, _) = paths.iter().map(|path| (path.0, load(path))).min_by(|a, b| a.1.total_cmp(&b.1))?;
        self.flows[bucket] = Some((path, now, bytes));
        Some(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_spread_by_rate_stay_put_and_leave_a_dead_path() {
        let (mut balancer, now, paths) = (Balancer::default(), Instant::now(), [(0, 60.0), (1, 30.0)]);
        let mut place =
            |paths: &[_]| (0..9).map(|flow| balancer.choose(flow, 1 << 20, paths, now).unwrap()).collect::<Vec<_>>();
        let first = place(&paths);
        assert_eq!(first.iter().sum::<usize>(), 3);
        assert_eq!(place(&[(0, 1.0), (1, 99.0)]), first);
        assert_eq!(place(&paths[1..]), [1; 9]);
    }
}
