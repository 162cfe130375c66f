//! What a site and its authority say to each other. These types are part of the wire protocol.

use std::collections::BTreeMap;

use plait_core::api::Features;
use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::encoding::Bytes;
use crate::features;
use crate::name::Name;
use crate::token::Secret;

pub(crate) const MAX_CHANNELS: usize = 256;

/// A PKCS #10 request for the site's key, and one for each channel's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub(crate) site: Bytes,
    pub(crate) channels: BTreeMap<Name, Bytes>,
}

/// Holds a token's secret: send it only on a connection made with [`crate::join_client`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub(crate) secret: Secret,
    pub(crate) request: Request,
    /// The joining site's.
    #[serde(default, deserialize_with = "features::deserialize", skip_serializing_if = "features::is_empty")]
    pub features: Features,
}

/// The authority's answer to either request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub(crate) roots: Vec<Bytes>,
    pub(crate) site: Bytes,
    pub(crate) channels: Vec<Bytes>,
    pub(crate) revocations: Vec<Document>,
    pub(crate) table: Option<Document>,
    /// The channels that the site may have. A joining site learns them here, and asks again with a key for each.
    pub offered: Vec<Name>,
    /// For a joining site, [`crate::Invitation::welcome`].
    #[serde(default)]
    pub welcome: serde_json::Value,
}

impl Grant {
    /// Whether a certificate came for every channel on offer.
    pub fn is_complete(&self) -> bool {
        self.channels.len() >= self.offered.len()
    }
}
