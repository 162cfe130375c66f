//! A certificate's key in a PKCS#11 token, and what happens while the token is away.
//!
//! After one failure the key is *down*: handshakes that need it fail at once, and a thread tries the token until it is
//! back. So a token that hangs holds up no other certificate, and one that returns is noticed with no client's help.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use plait_core::throttle::Throttle;
use plait_crypto::pool;
use plait_pkcs11::{Error, Key, Uri};
use prometheus_client::metrics::counter::Counter;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use rustls_pki_types::{CertificateDer, SubjectPublicKeyInfoDer};

use super::Access;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The pool's threads that may wait for one key. Further handshakes stay in the pool's queue while the token makes
/// progress, and are refused once it has made none for [`STALL`].
const MAX_WAITING: usize = 32;
const STALL: Duration = Duration::from_secs(1);

/// The keys in use, so that tables and reloads share a session with the token.
pub struct Tokens {
    keys: Mutex<Vec<Weak<Shared>>>,
    signatures: Counter,
}

#[derive(Clone)]
pub struct TokenKey(Arc<Shared>);

struct Shared {
    key: Key,
    signatures: Counter,
    state: Mutex<State>,
    answered: Condvar,
}

struct State {
    fault: Option<Error>,
    is_probed: bool,
    log: Throttle,
    waiting: usize,
    /// When the token last answered, or was first asked after a rest.
    progressed: Instant,
}

impl Tokens {
    pub fn new(signatures: Counter) -> Self {
        Self { keys: Mutex::default(), signatures }
    }

    /// A key that is new is tried, which may block. If its token is away, the key comes with the reason.
    pub fn key(
        &self,
        uri: &Uri,
        leaf: &CertificateDer<'_>,
        access: &Access,
    ) -> Result<(TokenKey, Option<Error>), Error> {
        let access = access.clone();
        let key = Key::new(uri.clone(), leaf, move |uri| access.token(uri))?;
        let mut keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner);
        keys.retain(|known| known.strong_count() > 0);
        let is_same = |known: &Arc<Shared>| known.key.uri() == uri && known.key.public_key() == key.public_key();
        if let Some(known) = keys.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok((TokenKey(known), None));
        }
        let fault = match key.check() {
            Err(error @ (Error::Mismatch | Error::UnsupportedKey)) => return Err(error),
            tried => tried.err(),
        };
        let log = Throttle::new(1, LOG_INTERVAL);
        let state = State { fault, is_probed: false, log, waiting: 0, progressed: Instant::now() }.into();
        let shared = Arc::new(Shared { key, signatures: self.signatures.clone(), state, answered: Condvar::new() });
        keys.push(Arc::downgrade(&shared));
        let key = TokenKey(shared);
        let fault = key.fault();
        Ok((key, fault))
    }
}

impl TokenKey {
    /// Why the key is down, if it is. Asking starts the search for its token.
    pub fn fault(&self) -> Option<Error> {
        let mut state = self.state();
        if state.fault.is_some() && !state.is_probed {
            let key = Arc::downgrade(&self.0);
            state.is_probed = thread::Builder::new().name("plait-token".into()).spawn(move || probe(&key)).is_ok();
        }
        state.fault.clone()
    }

    fn sign(&self, scheme: SignatureScheme, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.enter()?;
        let signature = pool::waiting(|| self.0.key.sign_with(scheme, message));
        let mut state = self.state();
        (state.waiting, state.progressed) = (state.waiting - 1, Instant::now());
        drop(state);
        self.0.answered.notify_all();
        signature.inspect(|_| _ = self.0.signatures.inc()).inspect_err(|error| self.fail(error))
    }

    fn enter(&self) -> Result<(), Error> {
        if let Some(fault) = self.fault() {
            return Err(fault);
        }
        let mut state = self.state();
        while state.waiting >= MAX_WAITING {
            let stalled = || Error::Unavailable(format!("{MAX_WAITING} handshakes wait for the token already"));
            let patience = STALL.checked_sub(state.progressed.elapsed()).ok_or_else(stalled)?;
            state = self.0.answered.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner).0;
        }
        if state.waiting == 0 {
            state.progressed = Instant::now();
        }
        state.waiting += 1;
        Ok(())
    }

    fn fail(&self, error: &Error) {
        let mut state = self.state();
        state.fault = Some(error.clone());
        if state.log.allow(Instant::now()).is_some() {
            tracing::error!("cannot sign with {}: {error}", self.0.key.uri());
        }
        drop(state);
        self.fault();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends when the token is back, or nothing uses the key any more.
fn probe(key: &Weak<Shared>) {
    loop {
        thread::sleep(PROBE_INTERVAL);
        let Some(key) = key.upgrade().map(TokenKey) else { return };
        match key.0.key.check() {
            Err(error) => key.fail(&error),
            Ok(()) => {
                let mut state = key.state();
                (state.fault, state.is_probed, state.log) = (None, false, Throttle::new(1, LOG_INTERVAL));
                return tracing::info!("signing with {} again", key.0.key.uri());
            }
        }
    }
}

impl SigningKey for TokenKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = self.0.key.choose_scheme(offered)?.scheme();
        Some(Box::new(TokenSigner { key: self.clone(), scheme }))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        self.0.key.public_key()
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.key.algorithm()
    }
}

impl fmt::Debug for TokenKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.key.fmt(f)
    }
}

#[derive(Debug)]
struct TokenSigner {
    key: TokenKey,
    scheme: SignatureScheme,
}

impl Signer for TokenSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        self.key.sign(self.scheme, message).map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}
