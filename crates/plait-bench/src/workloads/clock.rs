//! CPU time.

use std::time::Duration;

/// The CPU time that all of this process's threads have used.
pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
