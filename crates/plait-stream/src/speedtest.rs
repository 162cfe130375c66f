//! Measures a channel's rate each way, and its delay at rest and under each load.
//!
//! Rates are counted where the bytes arrive, after a warm-up, so that neither buffers nor slow start show in them.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::Duplex;
use crate::open::Refusal;

/// The most that each direction may be measured for.
pub const LONGEST: Duration = Duration::from_secs(60);
const SERVED_FOR: Duration = Duration::from_secs(300);
const WARM_UP: Duration = Duration::from_millis(1500);
/// Lets one direction's queues empty before the other is measured.
const REST: Duration = Duration::from_secs(1);
const AT_REST_FOR: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(15);
const CHUNK: usize = 256 * 1024;

/// What the serving side does on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Sends without end.
    Source,
    /// Discards what it gets. Every 10 ms or more it says how much that was, as 8 big-endian bytes.
    Sink,
    /// Returns what it gets.
    Echo,
}

pub struct Measured {
    pub up: Loaded,
    pub down: Loaded,
    pub idle_delay: Duration,
}

pub struct Loaded {
    pub bits_per_second: f64,
    /// The median round trip.
    pub delay: Duration,
}

pub async fn serve(mut stream: impl Duplex, role: Role) -> io::Result<()> {
    let play = async {
        match role {
            Role::Source => flood(&mut stream).await,
            Role::Sink => sink(&mut stream).await,
            Role::Echo => {
                let (mut from, mut to) = tokio::io::split(stream);
                tokio::io::copy(&mut from, &mut to).await.map(drop)
            }
        }
    };
    timeout(SERVED_FOR, play).await?
}

pub async fn measure<S: Duplex>(
    open: impl AsyncFn(Role) -> Result<S, Refusal>,
    streams: usize,
    duration: Duration,
) -> Result<Measured, Refusal> {
    let mut echo = open(Role::Echo).await?;
    let idle_delay = median_delay(&mut echo, AT_REST_FOR).await.map_err(Refusal::passing)?;
    let mut load = async |role| {
        let streams = try_join_all((0..streams).map(|_| open(role))).await?;
        under_load(streams, role, &mut echo, duration).await.map_err(Refusal::passing)
    };
    let down = load(Role::Source).await?;
    sleep(REST).await;
    Ok(Measured { up: load(Role::Sink).await?, down, idle_delay })
}

async fn under_load(
    streams: Vec<impl Duplex>,
    role: Role,
    echo: &mut impl Duplex,
    duration: Duration,
) -> io::Result<Loaded> {
    let arrived = AtomicU64::new(0);
    let load = try_join_all(streams.into_iter().map(|stream| load(stream, role, &arrived)));
    let observe = async {
        sleep(WARM_UP).await;
        let (start, before) = (Instant::now(), arrived.load(Relaxed));
        let delay = median_delay(echo, duration).await?;
        let bits = 8.0 * (arrived.load(Relaxed) - before) as f64;
        Ok(Loaded { bits_per_second: bits / start.elapsed().as_secs_f64(), delay })
    };
    tokio::select! {
        ended = load => Err(ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())),
        loaded = observe => loaded,
    }
}

/// Ends only by failing.
async fn load(stream: impl Duplex, role: Role, arrived: &AtomicU64) -> io::Result<()> {
    let (mut from, mut to) = tokio::io::split(stream);
    let count = async {
        let mut buffer = vec![0; CHUNK];
        loop {
            let bytes = match role {
                Role::Sink => from.read_u64().await?.min(u32::MAX.into()),
                _ => read_some(&mut from, &mut buffer).await?,
            };
            arrived.fetch_add(bytes, Relaxed);
        }
    };
    tokio::select! {
        failed = count => failed,
        failed = flood(&mut to), if role == Role::Sink => failed,
    }
}

async fn median_delay(echo: &mut impl Duplex, duration: Duration) -> io::Result<Duration> {
    let (end, mut delays) = (Instant::now() + duration, Vec::new());
    while delays.is_empty() || Instant::now() < end {
        let sent = Instant::now();
        echo.write_u8(0).await?;
        echo.flush().await?;
        timeout(PATIENCE, echo.read_u8()).await??;
        delays.push(sent.elapsed());
        sleep(PING_INTERVAL).await;
    }
    delays.sort();
    Ok(delays[delays.len() / 2])
}

async fn flood(to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let zeros = vec![0; CHUNK];
    loop {
        to.write_all(&zeros).await?;
        tokio::task::yield_now().await;
    }
}

async fn sink(stream: &mut impl Duplex) -> io::Result<()> {
    let (mut buffer, mut told, mut untold) = (vec![0; CHUNK], Instant::now(), 0);
    loop {
        untold += read_some(stream, &mut buffer).await?;
        if told.elapsed() >= Duration::from_millis(10) {
            stream.write_u64(std::mem::take(&mut untold)).await?;
            stream.flush().await?;
            told = Instant::now();
        }
    }
}

async fn read_some(from: &mut (impl AsyncRead + Unpin), buffer: &mut [u8]) -> io::Result<u64> {
    match from.read(buffer).await? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        read => Ok(read as u64),
    }
}
