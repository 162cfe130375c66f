//! A peer's share, behind a pool of streams.
//!
//! Each request goes to the stream with the least outstanding. A stream that fails is dialled again, and its requests
//! go to the others.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::BufReader;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::message::{Answer, Call, Reply, Request, VERSION};
use super::server::READ_AHEAD;
use super::tuner::MAX_STREAMS;
use super::{Cause, Event, Fault, Progress};
use crate::Duplex;
use crate::frame::{self, Buffer, BufferPool};
use crate::open::Refusal;

/// Many heartbeats long. A new stream may take another path.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// A peer that has not answered yet is more likely down than in an outage.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A request that has ended this many streams is not going to succeed.
const MAX_ATTEMPTS: usize = 50;

/// Opens one stream to the share.
pub type Dial = Arc<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Duplex>, Refusal>> + Send + Sync>;

pub struct Remote {
    pool: Arc<Pool>,
    least_delay_micros: AtomicU64,
    _streams: JoinSet<()>,
}

struct Pool {
    dial: Dial,
    retry_timeout: Duration,
    progress: Arc<Progress>,
    /// Of the peer's last answer.
    version: AtomicU32,
    wanted: watch::Sender<usize>,
    state: watch::Sender<State>,
}

struct State {
    open: Vec<Arc<Queue>>,
    /// When to give up, if no stream is open by then.
    retry_deadline: Instant,
    failure: Option<Fault>,
}

/// One open stream's requests. The engine's window and its limit on tasks bound them.
struct Queue {
    calls: mpsc::UnboundedSender<Queued>,
    load: AtomicUsize,
}

struct Queued {
    call: Arc<(Request, Buffer)>,
    reply: oneshot::Sender<Answer>,
}

impl Remote {
    /// Starts with one stream. An outage that lasts longer than `retry_timeout` fails every request.
    pub fn new(dial: Dial, retry_timeout: Duration, progress: Arc<Progress>) -> Arc<Self> {
        let retry_deadline = Instant::now() + retry_timeout.min(FIRST_CONTACT_TIMEOUT);
        let state = State { open: Vec::new(), retry_deadline, failure: None };
        let (wanted, state) = (watch::Sender::new(1), watch::Sender::new(state));
        let pool = Arc::new(Pool { dial, retry_timeout, progress, version: 0.into(), wanted, state });
        let streams = (0..MAX_STREAMS).map(|index| pool.clone().keep_open(index)).collect();
        Arc::new(Self { pool, least_delay_micros: u64::MAX.into(), _streams: streams })
    }

    pub(super) fn set_streams(&self, count: usize) {
        self.pool.wanted.send_if_modified(|wanted| std::mem::replace(wanted, count) != count);
    }

    /// Known once the peer has answered.
    pub(super) fn version(&self) -> u32 {
        self.pool.version.load(Relaxed)
    }

    /// The quickest answer so far.
    pub(super) fn round_trip(&self) -> Option<Duration> {
        Some(self.least_delay_micros.load(Relaxed)).filter(|&micros| micros != u64::MAX).map(Duration::from_micros)
    }

    pub(super) async fn call(&self, request: Request, data: Buffer) -> Result<Answer, Fault> {
        let expected = match &request {
            Request::Read { parts, .. } => parts.iter().map(|part| part.length as usize).sum(),
            _ => READ_AHEAD,
        };
        let (weight, call) = (data.len() + expected, Arc::new((request, data)));
        for _ in 0..MAX_ATTEMPTS {
            let load = Load::new(self.least_loaded().await?, weight);
            let ((reply, answer), sent) = (oneshot::channel(), Instant::now());
            // If the stream has just failed, `reply` is dropped here, and the request is tried again.
            let _ = load.queue.calls.send(Queued { call: call.clone(), reply });
            if let Ok(answer) = answer.await {
                self.least_delay_micros.fetch_min(sent.elapsed().as_micros() as u64, Relaxed);
                return Ok(answer);
            }
        }
        Err(Fault::new(Cause::Lost, "the connection to the peer keeps breaking"))
    }

    async fn least_loaded(&self) -> Result<Arc<Queue>, Fault> {
        let mut changes = self.pool.state.subscribe();
        let state = changes.wait_for(|state| state.failure.is_some() || !state.open.is_empty()).await;
        let state = state.map_err(Fault::other)?;
        match (&state.failure, state.open.iter().min_by_key(|queue| queue.load.load(Relaxed))) {
            (None, Some(queue)) => Ok(queue.clone()),
            (failure, _) => Err(failure.clone().unwrap_or_else(Fault::unexpected)),
        }
    }
}

/// A request's weight on its stream, which is taken off even if the request is abandoned.
struct Load {
    queue: Arc<Queue>,
    weight: usize,
}

impl Load {
    fn new(queue: Arc<Queue>, weight: usize) -> Self {
        queue.load.fetch_add(weight, Relaxed);
        Self { queue, weight }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.queue.load.fetch_sub(self.weight, Relaxed);
    }
}

impl Pool {
    /// Keeps stream number `index` open for as long as that many are wanted.
    async fn keep_open(self: Arc<Self>, index: usize) {
        let (mut wanted, mut backoff) = (self.wanted.subscribe(), MIN_BACKOFF);
        while wanted.wait_for(|&wanted| index < wanted).await.is_ok() {
            let refusal = match timeout(STALL_TIMEOUT, (self.dial)()).await {
                Ok(Ok(stream)) => match self.run(stream, index).await {
                    Ok(()) => continue,
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        Refusal::permanent(format_args!("the peer sent a bad message: {error}"))
                    }
                    Err(error) => {
                        backoff = MIN_BACKOFF;
                        Refusal::temporary(error)
                    }
                },
                Ok(Err(refusal)) => refusal,
                Err(_) => Refusal::temporary("the peer does not answer"),
            };
            let timed_out = |state: &State| state.open.is_empty() && Instant::now() >= state.retry_deadline;
            if !refusal.temporary || timed_out(&self.state.borrow()) {
                self.state.send_modify(|state| _ = state.failure.get_or_insert(Fault::new(Cause::Lost, refusal)));
                return;
            }
            sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    /// Returns when the stream fails, or when it is no longer wanted and has answered all that it was given.
    async fn run(&self, stream: Box<dyn Duplex>, index: usize) -> io::Result<()> {
        let (from, mut to) = tokio::io::split(stream);
        let (calls, mut queued) = mpsc::unbounded_channel::<Queued>();
        let queue = Arc::new(Queue { calls, load: 0.into() });
        let awaited = Mutex::new(HashMap::new());
        let awaited = || awaited.lock().unwrap_or_else(PoisonError::into_inner);
        let send = async {
            let mut id = 0;
            while let Some(Queued { call, reply }) = queued.recv().await {
                id += 1;
                awaited().insert(id, reply);
                frame::write(&mut to, &Call { id, request: &call.0, version: VERSION }, &call.1).await?;
            }
            Ok(())
        };
        let receive = async {
            let (mut from, buffers) = (BufReader::with_capacity(READ_AHEAD, from), BufferPool::default());
            loop {
                let (Reply { id, response, version, not_kept }, data) =
                    frame::read(&mut from, &buffers, Some(STALL_TIMEOUT)).await?;
                if let Some(caller) = awaited().remove(&id) {
                    self.version.store(version, Relaxed);
                    let _ = caller.send(Answer { response, data, not_kept });
                }
            }
        };
        let retire = async {
            let _ = self.wanted.subscribe().wait_for(|&wanted| index >= wanted).await;
            self.withdraw(&queue);
            while queue.load.load(Relaxed) > 0 {
                sleep(MIN_BACKOFF).await;
            }
        };
        self.state.send_modify(|state| state.open.push(queue.clone()));
        let result: io::Result<()> = tokio::select! {
            result = send => result,
            result = receive => result,
            () = retire => Ok(()),
        };
        if let (true, Err(error)) = (self.withdraw(&queue), &result) {
            self.progress.notify(Event::Interrupted(error));
        }
        result
    }

    /// True if that was the last stream.
    fn withdraw(&self, queue: &Arc<Queue>) -> bool {
        self.state.send_if_modified(|state| {
            let removed = state.open.extract_if(.., |open| Arc::ptr_eq(open, queue)).count() > 0;
            let last = removed && state.open.is_empty();
            if last {
                state.retry_deadline = Instant::now() + self.retry_timeout;
            }
            last
        })
    }
}
