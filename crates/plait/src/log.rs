//! The way to standard error. A server must outlive its log's reader, so its lines wait in a queue, and are dropped and
//! counted when that is full or cannot be written.

use std::{
    io::{self, Write, stderr},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

/// Enough for a hub whose every peer comes up at once.
const MAX_WAITING: usize = 16_384;
/// How long the last lines may delay an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static WAITING: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes a whole line in each write, and never fails.
pub struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else {
            emit(line);
            return Ok(line.len());
        };
        WAITING.fetch_add(1, Relaxed);
        if queue.try_send(line.to_vec()).is_err() {
            WAITING.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From here on no line waits for the reader. This starts a thread, so drop privileges first.
pub fn detach() -> io::Result<()> {
    let (queue, lines) = mpsc::sync_channel(MAX_WAITING);
    thread::Builder::new().name("log".into()).spawn(|| drain(lines))?;
    _ = QUEUE.set(queue);
    Ok(())
}

pub fn dropped() -> u64 {
    DROPPED.load(Relaxed)
}

/// Gives the reader a moment to take what is waiting.
pub fn finish() {
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    while WAITING.load(Relaxed) > 0 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

fn drain(lines: Receiver<Vec<u8>>) {
    let mut reported = 0;
    for line in lines {
        // Once the reader has caught up, so that this line is not dropped too.
        if emit(&line) && WAITING.load(Relaxed) == 1 && dropped() > reported {
            let count = dropped() - reported;
            reported += count;
            tracing::warn!("{count} lines of the log were dropped, because they could not be written");
        }
        WAITING.fetch_sub(1, Relaxed);
    }
}

fn emit(line: &[u8]) -> bool {
    stderr().write_all(line).inspect_err(|_| _ = DROPPED.fetch_add(1, Relaxed)).is_ok()
}
