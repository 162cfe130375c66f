//! The asking end of a helper's socket: one request at a time, each under a deadline.

use plait_crypto::scheme::Scheme;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, unavailable};
use crate::wire::{self, Request};
use crate::{RefusedPin, TIME_LIMIT, Uri};

/// A failure stands for this long, or for as long as it took. So a flood of handshakes starts no flood of helpers, and
/// those who waited behind a hung token do not each wait again.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

type Launch = Box<dyn Fn(&Uri) -> io::Result<OwnedFd> + Send + Sync>;

pub(crate) struct Client {
    pub uri: Uri,
    launch: Launch,
    /// `None` while a thread has its turn.
    state: Mutex<Option<State>>,
    free: Condvar,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Serving(OwnedFd),
    Failed(Error, Instant),
}

/// Hands the state on, even after a panic.
struct Turn<'a> {
    client: &'a Client,
    state: State,
}

impl Client {
    pub fn new(uri: Uri, launch: Launch) -> Self {
        Self { uri, launch, state: Mutex::new(Some(State::Idle)), free: Condvar::new() }
    }

    pub fn sign(&self, scheme: Scheme, digest: &[u8], is_good: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>, Error> {
        let mut turn = self.wait_for_turn()?;
        let start = Instant::now();
        if let State::Failed(error, until) = &turn.state
            && start < *until
        {
            return Err(error.clone());
        }
        let request = Request { scheme, digest: digest.to_vec(), refused: RefusedPin::all() }.encode();
        let ask = |helper: OwnedFd| match exchange(&helper, &request, start + TIME_LIMIT)? {
            signature if is_good(&signature) => Ok((helper, signature)),
            _ => Err(Error::Mismatch),
        };
        let ask_new = || {
            let helper = (self.launch)(&self.uri);
            ask(helper.map_err(|error| unavailable(format!("cannot start the PKCS#11 helper: {error}")))?)
        };
        let outcome = match std::mem::take(&mut turn.state) {
            // Its session may have ended long ago, with the token back in place since.
            State::Serving(helper) => match ask(helper) {
                Err(Error::Unavailable(_)) => ask_new(),
                outcome => outcome,
            },
            State::Idle | State::Failed(..) => ask_new(),
        };
        match outcome {
            Ok((helper, signature)) => {
                turn.state = State::Serving(helper);
                Ok(signature)
            }
            Err(error) => {
                if let Error::WrongPin(pin) = error {
                    pin.remember();
                }
                turn.state = State::Failed(error.clone(), Instant::now() + start.elapsed().max(LEAST_PAUSE));
                Err(error)
            }
        }
    }

    fn wait_for_turn(&self) -> Result<Turn<'_>, Error> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.free.wait_timeout_while(state, TIME_LIMIT, |state| state.is_none());
        let state = waited.unwrap_or_else(PoisonError::into_inner).0.take();
        Ok(Turn { client: self, state: state.ok_or(Error::Hung)? })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.client.state.lock().unwrap_or_else(PoisonError::into_inner) = Some(std::mem::take(&mut self.state));
        self.client.free.notify_one();
    }
}

fn exchange(helper: &OwnedFd, request: &[u8], deadline: Instant) -> Result<Vec<u8>, Error> {
    match wire::send(helper, request).and_then(|()| wire::receive(helper, Some(deadline))) {
        Ok(answer) => wire::decode_answer(&answer),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Error::Hung),
        Err(_) => Err(unavailable("the PKCS#11 helper ended without an answer: the token's module may have crashed")),
    }
}
