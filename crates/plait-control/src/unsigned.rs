//! What the authority owes while the token with its CA's key is away.

use std::time::{Duration, SystemTime};

use plait_pki::{Document, Error, Updates};

/// Each attempt starts a process, and may cost a network HSM a connection.
const RETRY_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Unsigned {
    /// Why the key cannot sign, and when that was last seen.
    fault: Option<(String, SystemTime)>,
    /// What a peer has shown to a restored authority, which must outnumber it. The peer will not show it again.
    pub table: Option<Document>,
    pub documents: Option<Updates>,
}

impl Unsigned {
    pub fn fault(&self) -> Option<String> {
        self.fault.as_ref().map(|(why, _)| why.clone())
    }

    pub fn is_due(&self, now: SystemTime) -> bool {
        self.fault.as_ref().is_some_and(|(_, at)| !now.duration_since(*at).is_ok_and(|since| since < RETRY_EVERY))
    }

    /// Says whether the token is to blame.
    pub fn note(&mut self, error: &Error, now: SystemTime) -> bool {
        let Error::CaKey(_) = error else { return false };
        match &mut self.fault {
            Some((why, _)) => *why = error.to_string(),
            None => {
                tracing::warn!(event = "ca_key_away", "{error}; renewals and changes wait for it");
                self.fault = Some((error.to_string(), now));
            }
        }
        true
    }

    /// As [`Self::note`], for an attempt at all that is owed.
    pub fn note_attempt(&mut self, error: &Error, now: SystemTime) -> bool {
        self.fault.iter_mut().for_each(|(_, at)| *at = now);
        self.note(error, now)
    }

    pub fn clear(&mut self) {
        if std::mem::take(self).fault.is_some() {
            tracing::info!(event = "ca_key_back", "the CA's key signs again");
        }
    }
}
