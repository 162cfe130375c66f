//! Traffic between hosts, on threads of this process. All of it is checked on arrival, and stops when dropped.

pub mod bulk;
pub mod echo;
pub mod queries;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, panic};

use anyhow::{Context, Result};
use socket2::SockRef;

use crate::{Host, WAIT_TIMEOUT};

/// Round-trip times.
#[derive(Clone, Default)]
pub struct Times(Vec<Duration>);

impl Times {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The time that `percent` of the round trips stayed within.
    pub fn percentile(&self, percent: usize) -> Result<Duration> {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        let rank = (sorted.len() * percent).div_ceil(100).max(1);
        sorted.get(rank - 1).copied().context("nothing was answered")
    }
}

impl fmt::Debug for Times {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = [0, 50, 100].map(|percent| self.percentile(percent).unwrap_or_default());
        write!(formatter, "{least:.1?} to {most:.1?}, median {median:.1?}")
    }
}

/// A TCP listener on `host`.
pub fn listen(host: &Host, address: impl Into<SocketAddr>) -> Result<TcpListener> {
    let address = address.into();
    host.enter(|| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}")))
}

/// Both ends of a connection from `client` to `address`, which leads to `listener`.
fn connect(client: &Host, address: SocketAddr, listener: &TcpListener) -> Result<[TcpStream; 2]> {
    let dialled = client.enter(|| {
        TcpStream::connect_timeout(&address, WAIT_TIMEOUT).with_context(|| format!("cannot connect to {address}"))
    })?;
    SockRef::from(listener).set_read_timeout(Some(WAIT_TIMEOUT))?;
    let (accepted, _) = listener.accept().with_context(|| format!("nothing came through {address}"))?;
    accepted.set_read_timeout(None)?;
    Ok([dialled, accepted])
}

/// A thread that is asked to stop when its handle is dropped.
struct Worker<T> {
    stop: Stop,
    thread: Option<JoinHandle<Result<T>>>,
}

#[derive(Clone, Default)]
struct Stop(Arc<AtomicBool>);

impl Stop {
    fn ask(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl<T: Send + 'static> Worker<T> {
    fn start(name: &str, work: impl FnOnce(Stop) -> Result<T> + Send + 'static) -> Result<Self> {
        let stop = Stop::default();
        let seen = stop.clone();
        Ok(Self { stop, thread: Some(thread::Builder::new().name(name.to_owned()).spawn(|| work(seen))?) })
    }

    fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn finish(&mut self) -> Result<T> {
        self.stop.ask();
        let thread = self.thread.take().context("already finished")?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.stop.ask();
    }
}
