//! One certificate as the server sees it, while its task replaces it from time to time.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustls::sign::CertifiedKey;
use rustls_pki_types::CertificateDer;

use crate::certificate::Certificate;
use crate::{Settings, lock, now, shown};

pub struct Managed {
    pub(crate) settings: Settings,
    /// The contents of `directory_ca`.
    pub(crate) roots: Option<Vec<CertificateDer<'static>>>,
    current: RwLock<Option<Certificate>>,
    pub(crate) progress: Mutex<Progress>,
}

#[derive(Default)]
pub(crate) struct Progress {
    pub failures: u32,
    pub next_order: u64,
    pub problem: Option<String>,
}

/// Times are seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub expires: Option<u64>,
    pub next_order: u64,
    /// Attempts that have failed since the last certificate came.
    pub failures: u32,
}

impl Managed {
    pub(crate) fn new(settings: Settings, roots: Option<Vec<CertificateDer<'static>>>) -> Self {
        Self { settings, roots, current: RwLock::default(), progress: Mutex::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What to show a client. An expired certificate is still shown, since the client's error then says what is wrong.
    pub fn key(&self) -> Option<Arc<CertifiedKey>> {
        self.read(|certificate| certificate.key.clone())
    }

    pub fn report(&self) -> Report {
        let Progress { failures, next_order, .. } = *lock(&self.progress);
        Report { expires: self.read(|certificate| certificate.life.not_after), next_order, failures }
    }

    /// Fails while there is no certificate that a client would accept.
    pub fn health(&self) -> Result<(), String> {
        let names = &self.settings.names;
        let fault = match self.report().expires {
            Some(expires) if expires >= now() => return Ok(()),
            Some(expires) => format!("the certificate for {names} expired at {}", shown(expires)),
            None => format!("there is no certificate for {names} yet"),
        };
        Err(lock(&self.progress).problem.iter().fold(fault, |fault, problem| format!("{fault}: {problem}")))
    }

    pub(crate) fn serve(&self, certificate: Certificate) {
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = Some(certificate);
    }

    fn read<T>(&self, part: impl FnOnce(&Certificate) -> T) -> Option<T> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(part)
    }
}

impl fmt::Debug for Managed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Managed").field("settings", &self.settings).finish_non_exhaustive()
    }
}
