//! The addresses that endpoints' names last had, kept on disk so that a site can link while its resolver is out of reach.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownEndpoint {
    pub peer: String,
    pub path: String,
    /// The path's first hop, as `HOST:PORT`.
    pub name: String,
    /// The last good one first.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KnownEndpoints {
    pub endpoints: Vec<KnownEndpoint>,
}
