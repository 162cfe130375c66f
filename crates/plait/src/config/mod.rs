//! plait.toml.
//!
//! `de` reads the document into the tables of `schema`, and `values` and `route` the single values in them. `check` and `access` compare those
//! with each other, and `source` points at the line at fault. `edit` changes the file.

mod access;
mod check;
mod de;
pub mod edit;
mod route;
mod schema;
mod source;
mod values;

pub use self::access::selectors;
pub use self::check::{MAX_ROUTES, MAX_TAGS, no_such};
pub use self::route::{ListedRoute, overlap};
pub use self::schema::{Config, Contents, Peer, PeerPath, Service, Share};
pub use self::source::{Error, Source};
pub use self::values::{Endpoint, Grantee, Target, parse_address, parse_network};

#[cfg(test)]
mod tests;
