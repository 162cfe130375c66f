//! Whole sites in network namespaces, driven through the `plait` program.
//!
//! These tests assert behaviour and never speed, so they wait for what they expect and hold on a loaded machine.

/// Ends a test that lacks root or one of the named programs.
macro_rules! require {
    (root $(, $program:literal)*) => {
        if !plait_lab::needs::root() $(|| !plait_lab::needs::program($program))* {
            return Ok(());
        }
    };
}

mod changes;
mod demo;
mod faults;
mod fixtures;
mod paths;
mod priority;
mod transports;
mod tunnel;
