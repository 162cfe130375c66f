//! Threads for the costly steps of handshakes, so that those of open connections never wait behind a signature.
//!
//! Only so many tasks compute at once. One that waits for a card or a token gives up its turn, so such a device can have
//! many requests in flight.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use tokio::sync::oneshot;

use crate::lock;

/// The threads beyond one for each turn, and so the requests that devices can have in flight.
const MAX_WAITING: usize = 256;

/// For each turn. A core signs about as many with RSA-2048 before their clients time out.
const MAX_QUEUED: usize = 8192;

/// A thread that has had no work for this long ends.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

thread_local! {
    static POOL: OnceCell<Pool> = const { OnceCell::new() };
}

/// Clones share one pool. It has no threads while it has no work.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    turns: usize,
    state: Mutex<State>,
    called: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// Threads that compute, or have been called to.
    running: usize,
    /// Threads that sleep, and have not been called.
    idle: usize,
    /// Calls that no sleeping thread has answered yet.
    calls: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} handshakes are waiting already")]
    Full(usize),
    #[error("no thread could be started for handshakes: {0}")]
    NoThread(io::Error),
    #[error("a handshake panicked")]
    Panicked,
}

impl Pool {
    /// Lets `turns` tasks compute at once.
    pub fn new(turns: usize) -> Self {
        Self(Arc::new(Shared { turns: turns.max(1), state: Mutex::default(), called: Condvar::new() }))
    }

    /// Queues `task` at once. If the result is dropped before its turn, it never runs.
    ///
    /// Nobody is woken for a result that is not being polled, which spares a caller that has something else to wait for.
    pub fn spawn<T, F>(&self, task: F) -> Result<impl Future<Output = Result<T, Error>> + use<T, F>, Error>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.submit(Box::new(move || {
            if !reply.is_closed() {
                let _ = reply.send(task());
            }
        }))?;
        Ok(async { answer.await.map_err(|_| Error::Panicked) })
    }

    fn submit(&self, task: Box<dyn FnOnce() + Send>) -> Result<(), Error> {
        let mut state = self.state();
        if state.queue.len() >= MAX_QUEUED * self.0.turns {
            return Err(Error::Full(state.queue.len()));
        }
        state.queue.push_back(task);
        self.call_thread(state)
    }

    /// Finds a thread for the queue, if there is a turn for it. If none can be had at all, the last task is refused.
    fn call_thread(&self, mut state: MutexGuard<'_, State>) -> Result<(), Error> {
        if state.queue.is_empty() || state.running >= self.0.turns {
            return Ok(());
        }
        if state.idle > 0 {
            (state.idle, state.calls, state.running) = (state.idle - 1, state.calls + 1, state.running + 1);
            drop(state);
            self.0.called.notify_one();
        } else if state.threads < self.0.turns + MAX_WAITING {
            let pool = self.clone();
            match thread::Builder::new().name("plait-handshake".to_owned()).spawn(move || pool.serve()) {
                Ok(_) => (state.threads, state.running) = (state.threads + 1, state.running + 1),
                Err(error) if state.threads == 0 => {
                    state.queue.pop_back();
                    return Err(Error::NoThread(error));
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn serve(&self) {
        POOL.with(|pool| drop(pool.set(self.clone())));
        // Otherwise it would take the core from the thread that calls it, which has more connections to serve.
        let _ = plait_sys::scheduling::never_preempt();
        let mut state = self.state();
        loop {
            // A task that has waited goes on without a turn, so there may be too many.
            while state.running <= self.0.turns
                && let Some(task) = state.queue.pop_front()
            {
                drop(state);
                // The caller learns of it from the reply that is dropped.
                let _ = catch_unwind(AssertUnwindSafe(task));
                state = self.state();
            }
            (state.running, state.idle) = (state.running - 1, state.idle + 1);
            let called = self.0.called.wait_timeout_while(state, KEEP_ALIVE, |state| state.calls == 0);
            state = called.unwrap_or_else(PoisonError::into_inner).0;
            if state.calls == 0 {
                (state.threads, state.idle) = (state.threads - 1, state.idle - 1);
                return;
            }
            state.calls -= 1;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

/// Runs `wait`, which sleeps on a device, while another task has this one's turn. Off a pool it only runs it.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    struct Away(Pool);

    impl Drop for Away {
        fn drop(&mut self) {
            self.0.state().running += 1;
        }
    }

    let _away = POOL.with(|pool| pool.get().cloned()).map(|pool| {
        let mut state = pool.state();
        state.running -= 1;
        // This thread exists, so no task is refused.
        let _ = pool.call_thread(state);
        Away(pool)
    });
    wait()
}

/// Whether other tasks wait for this one's turn.
pub(crate) fn has_backlog() -> bool {
    POOL.with(|pool| pool.get().is_some_and(|pool| !pool.state().queue.is_empty()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::sync::{Barrier, mpsc};

    use tokio::task::JoinSet;

    use super::*;

    #[tokio::test]
    async fn no_more_tasks_compute_than_there_are_turns() {
        let (pool, now, mut tasks) = (Pool::new(2), Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for _ in 0..50 {
            let now = now.clone();
            let task = move || {
                now.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_micros(200));
                now.fetch_sub(1, SeqCst)
            };
            tasks.spawn(pool.spawn(task).unwrap());
        }
        assert!(tasks.join_all().await.into_iter().all(|at_once| at_once.unwrap() <= 2));
    }

    #[tokio::test]
    async fn tasks_that_wait_for_a_device_do_so_together() {
        let (pool, all, mut tasks) = (Pool::new(1), Arc::new(Barrier::new(40)), JoinSet::new());
        for _ in 0..40 {
            let all = all.clone();
            tasks.spawn(pool.spawn(move || waiting(|| all.wait())).unwrap());
        }
        assert!(tokio::time::timeout(Duration::from_secs(30), tasks.join_all()).await.is_ok());
    }

    #[tokio::test]
    async fn a_full_queue_refuses_at_once_and_a_task_whose_caller_left_is_skipped() {
        let (pool, ran) = (Pool::new(1), Arc::new(AtomicUsize::new(0)));
        let ((release, held), (started, running)) = (mpsc::channel::<()>(), oneshot::channel());
        pool.submit(Box::new(move || _ = (started.send(()), held.recv()))).unwrap();
        running.await.unwrap();
        for _ in 0..MAX_QUEUED {
            let ran = ran.clone();
            drop(pool.spawn(move || ran.fetch_add(1, SeqCst)).unwrap());
        }
        assert!(matches!(pool.spawn(|| ()), Err(Error::Full(MAX_QUEUED))));
        drop(release);
        std::iter::repeat_with(|| pool.spawn(|| ())).find_map(Result::ok).unwrap().await.unwrap();
        assert_eq!(ran.load(SeqCst), 0);
    }

    #[tokio::test]
    async fn a_panic_costs_no_turn() {
        let pool = Pool::new(1);
        assert!(matches!(
            pool.spawn(|| waiting(|| panic!("on purpose"))).unwrap().await,
            Err::<(), _>(Error::Panicked)
        ));
        assert_eq!(pool.spawn(|| 7).unwrap().await.unwrap(), 7);
    }
}
