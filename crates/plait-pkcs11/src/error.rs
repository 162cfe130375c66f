//! Why there is no signature.

use crate::{RefusedPin, TIME_LIMIT};

/// No text here holds a PIN.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The user's fault.
    #[error("the certificate's key is neither RSA of 2048 to 8192 bits, nor ECDSA on P-256, P-384 or P-521")]
    UnsupportedKey,
    #[error("the key in the token does not match the certificate")]
    Mismatch,
    #[error("the token refused the PIN; it is not tried again until the PIN's file changes")]
    WrongPin(RefusedPin),

    /// The token's or its module's, and it may pass.
    #[error("the token did not answer within {} s", TIME_LIMIT.as_secs())]
    Hung,
    #[error("{0}")]
    Unavailable(String),
}

pub(crate) fn unavailable(why: impl Into<String>) -> Error {
    Error::Unavailable(why.into())
}
