//! Gives up what the daemon does not need.
