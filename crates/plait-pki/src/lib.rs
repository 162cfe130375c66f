//! Who belongs to a network, and how they prove it.
//!
//! A [`Store`] is a site's folder of keys and certificates. [`Store::load`] gives [`Credentials`], a snapshot that
//! [`Tls`] builds configurations from, and that says who is at the other end. On the site that made the network,
//! [`Store::authority`] also admits, renews and revokes members.
//!
//! ```text
//! join:   Authority::invite -> Token -> Store::join_request -> Authority::enrol -> Grant -> Store::finish_join
//! renew:  Credentials::renew_at -> Store::request -> Authority::renew -> Grant -> Store::install
//! revoke: Authority::revoke -> Credentials::revocations -> any peer -> Store::accept_revocations
//! change: Authority::publish -> Documents::updates_since -> any peer -> Store::accept_documents
//! ```
//!
//! Nothing here uses the network, and the time is always an argument. A CA's key in a token signs through
//! [`plait_pkcs11`], so a program that may meet one must serve as its helper.

#![forbid(unsafe_code)]

mod authority;
mod certificate;
mod company;
mod credentials;
mod directory;
mod disk;
mod document;
mod documents;
mod encoding;
mod enrolment;
mod error;
mod export;
pub mod features;
pub mod files;
mod folder;
mod key;
mod name;
pub mod pem;
mod registry;
mod renewals;
mod revocation;
mod root;
mod seal;
mod signed_map;
mod signer;
mod store;
mod tls;
mod token;
mod trust;
mod write_back;

pub use authority::{Authority, CaStatus, Invitation, OpenToken, Rotation, Successor};
pub use certificate::Certificate;
pub use company::{CompanyCa, CompanyKey};
pub use credentials::{Caller, Credentials, Lapsed, Proof, Verified};
pub use directory::{Declared, Directory, Owners, Role, Site, Welcome};
pub use document::{Document, SignedTable};
pub use documents::{Documents, MAX_KINDS, Updates, Versions};
pub use encoding::Digest;
pub use enrolment::{Claim, Grant, JoinRequest, Request};
pub use error::{Error, Refusal};
pub use folder::Revision;
pub use name::{Identity, InvalidName, Name};
pub use registry::{Member, MemberState, Policy, Terms};
pub use signed_map::Update;
pub use store::Store;
pub use tls::{Clock, Tls, classical_key_exchange, explain, is_about_certificate, join_client, no_server_name};
pub use token::{InvalidToken, Token};
