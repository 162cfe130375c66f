//! Whole sites in network namespaces, driven through the `plait` program.
//!
//! These tests assert behaviour and never speed, so they wait for what they expect and hold on a loaded machine.
//! They prove the I/O; plait-sim tests the decisions, with exact bounds.

mod bad_links;
mod changes;
mod demo;
mod faults;
mod fixtures;
mod guarantee;
mod guards;
mod paths;
mod priority;
mod surroundings;
mod takeover;
mod transports;
mod tunnel;
