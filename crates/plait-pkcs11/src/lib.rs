//! Signatures by keys that never leave a PKCS#11 token.
//!
//! A vendor's module is loaded only in a **helper** process, which serves one key over a socket pair. So a module that
//! hangs or crashes costs one signature, and a process that signs needs no right to the token or the PIN.
//!
//! ```text
//! Key::sign -> digest -> socket -> helper: module, token, PIN, object -> signature -> checked against the certificate
//! ```
//!
//! A helper ends at its first failure, and the next signature starts another. That is how a token which returns is found.
//!
//! # Use
//!
//! The program's `main` calls [`serve`] if [`is_helper`]. Then:
//!
//! ```no_run
//! # use std::sync::Arc;
//! # fn load(chain: Vec<rustls::pki_types::CertificateDer<'static>>) -> Result<(), Box<dyn std::error::Error>> {
//! let uri = "pkcs11:token=lab;object=key?module-path=/usr/lib/p.so&pin-source=file:/etc/pin".parse()?;
//! let key = plait_pkcs11::Key::new(uri, &chain[0], plait_pkcs11::launch)?;
//! key.check()?;
//! let certified = rustls::sign::CertifiedKey::new(chain, Arc::new(key));
//! # Ok(()) }
//! ```
//!
//! A process that has given up its rights, as the proxy does, asks its broker in place of [`launch`]:
//!
//! ```text
//! proxy:   Key::new(uri, &chain[0], move |uri| request(&broker, TOKEN, uri.as_str()))
//! broker:  TOKEN if the settings name that URI => plait_pkcs11::launch(uri), and pass the descriptor back
//! ```
//!
//! The URI is fixed when the helper starts. Whoever holds the socket can have that key sign, and can do nothing else.
//! Signing blocks for up to [`TIME_LIMIT`], and twice that behind other signatures, so keep it off an event loop.

#![forbid(unsafe_code)]

mod client;
mod error;
mod helper;
mod key;
pub mod pin;
mod public_key;
mod token;
mod uri;
pub mod wire;

use std::time::Duration;

pub use error::Error;
pub use helper::{is_helper, launch, launch_as, serve};
pub use key::Key;
pub use pin::RefusedPin;
pub use public_key::PublicKey;
pub use uri::{InvalidUri, Uri};

/// For one signature, with any login before it.
pub const TIME_LIMIT: Duration = Duration::from_secs(10);
