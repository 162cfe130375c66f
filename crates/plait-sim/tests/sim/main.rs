//! Whole sites on virtual time.

mod faults;
mod features;
mod fleet;
mod links;
mod monitor;
mod paths;
mod priority;
mod rate;
mod rekey;
mod schedules;
mod setup;
