//! Measures a channel's rate each way, and its delay at rest and under each load.
//!
//! Rates are counted where the bytes arrive, after a warm-up, so that neither buffers nor slow start show in them.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::Duplex;
use crate::open::{Refusal, Role};

/// The most that each direction may be measured for.
pub const MAX_DURATION: Duration = Duration::from_secs(60);
/// The longest test, with its warm-ups and pauses.
const SERVE_TIMEOUT: Duration = Duration::from_secs(2 * MAX_DURATION.as_secs() + 30);
const WARM_UP: Duration = Duration::from_millis(1500);
/// Lets one direction's queues empty before the other is measured.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const IDLE_DURATION: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_millis(50);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
const CHUNK: usize = 256 * 1024;

pub struct Results {
    pub up: LoadResult,
    pub down: LoadResult,
    pub idle_delay: Duration,
}

pub struct LoadResult {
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
    timeout(SERVE_TIMEOUT, play).await?
}

pub async fn measure<S: Duplex>(
    open: impl AsyncFn(Role) -> Result<S, Refusal>,
    streams: usize,
    duration: Duration,
) -> Result<Results, Refusal> {
    let mut echo = open(Role::Echo).await?;
    let idle_delay = median_delay(&mut echo, IDLE_DURATION).await.map_err(Refusal::temporary)?;
    let mut load = async |role| {
        let streams = try_join_all((0..streams).map(|_| open(role))).await?;
        under_load(streams, role, &mut echo, duration).await.map_err(Refusal::temporary)
    };
    let down = load(Role::Source).await?;
    sleep(DRAIN_TIME).await;
    Ok(Results { up: load(Role::Sink).await?, down, idle_delay })
}

async fn under_load(
    streams: Vec<impl Duplex>,
    role: Role,
    echo: &mut impl Duplex,
    duration: Duration,
) -> io::Result<LoadResult> {
    let arrived = AtomicU64::new(0);
    let load = try_join_all(streams.into_iter().map(|stream| load(stream, role, &arrived)));
    let observe = async {
        sleep(WARM_UP).await;
        let (start, before) = (Instant::now(), arrived.load(Relaxed));
        let delay = median_delay(echo, duration).await?;
        let bits = 8.0 * (arrived.load(Relaxed) - before) as f64;
        Ok(LoadResult { bits_per_second: bits / start.elapsed().as_secs_f64(), delay })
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
        timeout(PING_TIMEOUT, echo.read_u8()).await??;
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
