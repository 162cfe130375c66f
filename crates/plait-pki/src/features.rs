//! Lists of features that come from another site, and how they are compared.

use plait_core::api::Features;
use serde::{Deserialize, Deserializer, de::Error};

use crate::error::at_most;
use crate::name::Name;

const MAX_FEATURES: usize = 256;

/// For `deserialize_with`. A bad list is refused whole: cutting it short would leave two sites disagreeing on what they share.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Features, D::Error> {
    let names = Vec::<Name>::deserialize(deserializer)?;
    at_most(MAX_FEATURES, "features", names.len()).map_err(D::Error::custom)?;
    Ok(Features(names.iter().map(Name::to_string).collect()))
}

/// For `skip_serializing_if`, so that what lists no feature is written as the first release wrote it.
pub fn is_empty(features: &Features) -> bool {
    features.0.is_empty()
}

/// The error holds the required features that are missing.
pub(crate) fn require(required: &Features, present: &Features) -> Result<(), Features> {
    let missing = Features(&required.0 - &present.0);
    if is_empty(&missing) { Ok(()) } else { Err(missing) }
}
