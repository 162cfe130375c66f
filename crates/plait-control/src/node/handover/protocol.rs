//! Who may do what in a takeover, with no socket or clock.
//!
//! ```text
//! old                                        new
//!                               <- Begin
//! pauses its control plane       Site ->     reads the store, and makes its node, sockets and threads
//!                               <- Ready
//! freezes its data plane       Traffic ->    imports
//!                              <- Imported
//! consumes its sealers             Go ->     seals
//!                              <- Serving
//! lets go of everything          Done ->     takes over the kernel's routes
//! ```
//!
//! Two processes never seal under one key. The new one seals only after `Go`, or if the connection ends between
//! `Traffic` and `Go` with no `Abort`. The old one seals after `Traffic` only if neither can happen any more.

use super::Note;

/// How a step has ended.
#[derive(Debug, Clone, Copy)]
pub enum Outcome<'a> {
    Heard(&'a Note),
    /// The other process has closed the connection, between two frames.
    Closed,
    /// The same, inside a frame.
    Torn,
    /// The step could not be done, or the other process is late or talks nonsense.
    Failed,
    /// `Abort` is written, or follows a frame that can never be whole.
    Warned,
}

/// What the old process does next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Old {
    #[default]
    Listen,
    /// And sends `Site`.
    Pause,
    /// And sends `Traffic`.
    Freeze,
    /// Consumes its sealers, and then sends `Go`.
    Surrender,
    Abort {
        exported: bool,
        surrendered: bool,
    },
    /// It goes on serving, with its keys or else with new ones.
    Resume {
        has_keys: bool,
    },
    Retire,
}

/// What the new process does next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum New {
    /// Sends `Begin`.
    #[default]
    Begin,
    /// And sends `Ready`.
    Prepare,
    /// And sends `Imported`.
    Import,
    /// And sends `Serving`.
    Serve,
    /// The site is this process's alone.
    Settle,
    /// The old process has died, and left too little: start as if there had been none.
    StartAfresh,
    /// It ends, and undoes nothing on the host.
    GiveUp,
}

impl Old {
    pub fn next(self, outcome: Outcome<'_>) -> Self {
        let (exported, surrendered) = (matches!(self, Self::Freeze | Self::Surrender), self == Self::Surrender);
        match (self, outcome) {
            (Self::Resume { .. } | Self::Retire, _) => self,
            (Self::Listen, Outcome::Heard(Note::Begin(_))) => Self::Pause,
            (Self::Pause, Outcome::Heard(Note::Ready)) => Self::Freeze,
            (Self::Freeze, Outcome::Heard(Note::Imported)) => Self::Surrender,
            (Self::Surrender, Outcome::Heard(Note::Serving)) => Self::Retire,
            (Self::Abort { surrendered, .. }, Outcome::Warned | Outcome::Closed) => {
                Self::Resume { has_keys: !surrendered }
            }
            // Unwarned, the new process would take the end of the connection for this one's death.
            (Self::Abort { exported, .. }, _) => Self::Resume { has_keys: !exported },
            (_, Outcome::Closed | Outcome::Torn) => Self::Resume { has_keys: !surrendered },
            _ => Self::Abort { exported, surrendered },
        }
    }
}

impl New {
    pub fn next(self, outcome: Outcome<'_>) -> Self {
        match (self, outcome) {
            (Self::Settle | Self::StartAfresh | Self::GiveUp, _) => self,
            (_, Outcome::Heard(Note::Abort(_))) => Self::GiveUp,
            (Self::Begin, Outcome::Heard(Note::Site(_))) => Self::Prepare,
            (Self::Prepare, Outcome::Heard(Note::Traffic(_))) => Self::Import,
            (Self::Import, Outcome::Heard(Note::Go) | Outcome::Closed) => Self::Serve,
            (Self::Serve, _) => Self::Settle,
            (Self::Begin | Self::Prepare, Outcome::Closed | Outcome::Torn) => Self::StartAfresh,
            _ => Self::GiveUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_process_that_could_not_warn_the_new_one_gives_up_the_keys_that_it_exported() {
        let resume = |step: Old, abort| step.next(Outcome::Failed).next(abort);
        assert_eq!(resume(Old::Pause, Outcome::Failed), Old::Resume { has_keys: true });
        assert_eq!(resume(Old::Freeze, Outcome::Warned), Old::Resume { has_keys: true });
        assert_eq!(resume(Old::Freeze, Outcome::Failed), Old::Resume { has_keys: false });
        assert_eq!(resume(Old::Surrender, Outcome::Warned), Old::Resume { has_keys: false });
    }

    #[test]
    fn only_go_or_a_clean_end_lets_the_new_process_seal() {
        for outcome in
            [Outcome::Torn, Outcome::Failed, Outcome::Heard(&Note::Abort(String::new())), Outcome::Heard(&Note::Done)]
        {
            assert_eq!(New::Import.next(outcome), New::GiveUp, "{outcome:?}");
        }
        assert_eq!(New::Prepare.next(Outcome::Heard(&Note::Go)), New::GiveUp);
    }
}
