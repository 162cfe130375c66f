//! Whole sites on virtual time.

mod access;
mod bad_links;
mod clones;
mod directory;
mod faults;
mod features;
mod fleet;
mod hubs;
mod links;
mod mesh;
mod monitor;
mod names;
mod overhead;
mod paths;
mod priority;
mod rate;
mod rekey;
mod repair;
mod rotation;
mod schedules;
mod setup;
mod store;
mod takeover;
