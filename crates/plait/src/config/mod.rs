//! plait.toml.
