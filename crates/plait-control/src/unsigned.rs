//! What the authority owes while the token with its CA's key is away.

use std::time::{Duration, SystemTime};

use plait_pki::{Document, Error, MAX_KINDS, Updates};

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
    /// Keeps the highest number of each kind, whichever peer showed it.
    pub fn hold_documents(&mut self, shown: Updates) {
        let held = self.documents.get_or_insert_default();
        for (kind, update) in shown {
            let is_wanted = held.get(&kind).map_or(held.len() < MAX_KINDS, |old| old.number() < update.number());
            if is_wanted {
                held.insert(kind, update);
            }
        }
    }

    /// Has `accept` deal with what is `held`, and keeps it only if the token has failed again.
    pub fn settle<T>(held: &mut Option<T>, accept: impl FnOnce(&T) -> Result<bool, Error>) -> Result<(), Error> {
        let outcome = held.as_ref().map_or(Ok(false), accept);
        held.take_if(|_| !matches!(outcome, Err(Error::CaKey(_))));
        outcome.map(drop)
    }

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
