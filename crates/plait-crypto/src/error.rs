//! Why an engine or a key could not be made.

use crate::Cipher;
use crate::backend::LIBRARIES;

/// Why an engine or a key could not be made. All but `KeyLength` are faults of the settings.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a key for {cipher} has {} bytes, not {len}", cipher.key_len())]
    KeyLength { cipher: Cipher, len: usize },
    #[error(
        "unknown back end {:?}; the back ends are auto, {} and provider:NAME",
        .0,
        LIBRARIES.join(", ")
    )]
    UnknownBackend(String),
    #[error("the back end {name} cannot be used here: {reason}")]
    Unavailable { name: String, reason: String },
    #[error("the OpenSSL provider {name:?} cannot be used: {reason}")]
    Provider { name: String, reason: String },
    #[error("the back end is provider:{backend}, but the provider is {provider:?}; set only one")]
    TwoProviders { backend: String, provider: String },
}
