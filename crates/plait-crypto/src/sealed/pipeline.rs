//! Read -> seal or open -> write, on blocks of chunks.
//!
//! Reading (of a regular file) and the cipher are parallel; writing is serial and in order. A
//! pipeline with a thread for each stage runs at the pace of its slowest, and moves every byte
//! between cores. So here each worker takes a block through all three, in its own cache. A block
//! that is done early is left for whoever writes the one before it, and its worker goes on.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use super::format::{CHUNK_LEN, Derived, HEADER_LEN, MAX_CHUNKS, SEALED_CHUNK_LEN};
use super::source::Source;
use super::version::Version;
use super::{Damage, Error};
use crate::job::Direction;
use crate::{Engine, Job, Key, TAG_LEN, lock};

/// The most memory in blocks, whatever the input and the number of workers.
const MEMORY: usize = 32 << 20;

/// Half a megabyte, which stays in a core's second-level cache.
const MAX_CHUNKS_IN_BLOCK: usize = 32;

/// Enough that a worker seldom waits for another that was interrupted.
const BLOCKS_PER_WORKER: usize = 4;

/// The most workers that are used. The memory that they share does not grow with their number.
pub const MAX_WORKERS: usize = 256;

/// How a file is sealed or opened.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The threads that work at once; by default, [`Engine::workers`].
    pub workers: Option<usize>,
    /// Bytes that the file is bound to, and that opening it needs. The commands leave it empty.
    pub context: &'a [u8],
    /// Told of each further number of input bytes that is done.
    pub progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

pub(super) struct Pipeline<'a, 'input> {
    key: Key,
    derived: &'a Derived,
    direction: Direction,
    source: Source<'input>,
    version: Option<Version<'input>>,
    progress: Option<&'a (dyn Fn(u64) + Sync)>,
    workers: usize,
    chunks_in_block: usize,
    queue: Mutex<WriteQueue>,
    freed: Condvar,
}

/// The state of the last stage.
#[derive(Default)]
struct WriteQueue {
    free: Vec<Block>,
    done: BTreeMap<u64, Block>,
    /// The block to be written next. It leaves `done` before this moves on, so only one worker writes.
    next: u64,
    plain_len: u64,
    outcome: Option<Result<(), Error>>,
}

/// Chunks, each with room for its tag.
#[derive(Default)]
struct Block {
    buffer: Vec<u8>,
    /// The chunks to be written.
    jobs: Vec<Job>,
    input_len: usize,
    /// Set if the file ends here, well or badly.
    end: Option<Result<(), Error>>,
}

impl<'a, 'input> Pipeline<'a, 'input> {
    pub fn new(
        engine: &Engine,
        derived: &'a Derived,
        direction: Direction,
        source: Source<'input>,
        options: &Options<'a>,
    ) -> Self {
        let workers = options.workers.unwrap_or_else(|| engine.workers()).clamp(1, MAX_WORKERS);
        let blocks = workers * BLOCKS_PER_WORKER;
        let free = (0..blocks).map(|_| Block::default()).collect();
        Self {
            key: engine.key(derived.cipher, &derived.secret).expect("the secret has the cipher's length"),
            derived,
            direction,
            source,
            version: None,
            progress: options.progress,
            workers,
            chunks_in_block: (MEMORY / blocks / SEALED_CHUNK_LEN).clamp(1, MAX_CHUNKS_IN_BLOCK),
            queue: Mutex::new(WriteQueue { free, ..WriteQueue::default() }),
            freed: Condvar::new(),
        }
    }

    /// Writes the last block only if the input is still of this version.
    pub fn requiring(self, version: Option<Version<'input>>) -> Self {
        Self { version, ..self }
    }

    /// Returns the length of the plaintext.
    pub fn run(self, output: &mut (dyn Write + Send)) -> Result<u64, Error> {
        let output = Mutex::new(output);
        // A small file, or a wrong one, is finished before any thread is started.
        if self.step(&output) {
            thread::scope(|scope| {
                let work = || {
                    let _guard = ExitGuard(&self.queue, &self.freed);
                    while self.step(&output) {}
                };
                // If the system refuses a thread, those that it gave do the work.
                for _ in 1..self.workers {
                    let _ = thread::Builder::new().spawn_scoped(scope, work);
                }
                work();
            });
        }
        let mut queue = lock(&self.queue);
        queue.outcome.take().expect("workers stop only at an outcome")?;
        lock(&output).flush().map_err(Error::Write)?;
        self.source.finish().map_err(Error::Read)?;
        Ok(queue.plain_len)
    }

    /// Takes one block through the stages, and says whether there may be more.
    fn step(&self, output: &Mutex<&mut (dyn Write + Send)>) -> bool {
        // The memory comes before the number, or the block that all wait for could find none.
        let Some(mut block) = self.take_block() else {
            return false;
        };
        let number = self.read(&mut block);
        self.transform(number, &mut block);

        let mut queue = lock(&self.queue);
        queue.done.insert(number, block);
        while queue.outcome.is_none() {
            let next = queue.next;
            let Some(mut block) = queue.done.remove(&next) else {
                return true;
            };
            drop(queue);
            let written =
                self.check_input(&block).and_then(|()| self.write(&block, *lock(output)).map_err(Error::Write));
            queue = lock(&self.queue);
            queue.next += 1;
            queue.plain_len += block.jobs.iter().map(|job| job.text.len() as u64).sum::<u64>();
            if let Some(end) = written.map_or_else(|error| Some(Err(error)), |()| block.end.take()) {
                queue.outcome.get_or_insert(end);
            }
            queue.free.push(block);
            self.freed.notify_one();
        }
        false
    }

    fn take_block(&self) -> Option<Block> {
        let starved = |queue: &mut WriteQueue| queue.free.is_empty() && queue.outcome.is_none();
        let waited = self.freed.wait_while(lock(&self.queue), starved);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
        if queue.outcome.is_some() { None } else { queue.free.pop() }
    }

    /// Reads a block, lays out its jobs, and returns its number.
    fn read(&self, block: &mut Block) -> u64 {
        if block.buffer.is_empty() {
            block.buffer = vec![0; self.chunks_in_block * SEALED_CHUNK_LEN];
        }
        block.jobs.clear();
        let overhead = if self.direction == Direction::Open { TAG_LEN } else { 0 };
        let stride = CHUNK_LEN + overhead;
        let chunks = block.buffer.chunks_mut(SEALED_CHUNK_LEN);
        let mut parts: Vec<_> = chunks.map(|chunk| IoSliceMut::new(&mut chunk[..stride])).collect();
        let (number, read) = self.source.read_block(&mut parts);
        block.input_len = *read.as_ref().unwrap_or(&0);
        if let Err(error) = read {
            block.end = Some(Err(Error::Read(error)));
            return number;
        }

        for place in 0..self.chunks_in_block {
            let chunk = number * self.chunks_in_block as u64 + place as u64;
            let len = stride.min(block.input_len - place * stride);
            block.end = match len.checked_sub(overhead) {
                None => Some(Err(Error::Damaged(Damage::Truncated))),
                Some(_) if chunk >= MAX_CHUNKS => Some(Err(Error::TooLong)),
                Some(text_len) => {
                    let start = place * SEALED_CHUNK_LEN;
                    let nonce = self.derived.nonce(chunk);
                    block.jobs.push(Job { nonce, text: start..start + text_len, ..Job::default() });
                    (text_len < CHUNK_LEN).then_some(Ok(()))
                }
            };
            if block.end.is_some() {
                break;
            }
        }
        number
    }

    fn transform(&self, number: u64, block: &mut Block) {
        self.key.run_verified(self.direction, &mut block.buffer, &mut block.jobs);
        if self.direction == Direction::Seal {
            return;
        }
        if let Some(place) = block.jobs.iter().position(|job| !job.ok) {
            block.jobs.truncate(place);
            let chunk = number * self.chunks_in_block as u64 + place as u64;
            let offset = HEADER_LEN as u64 + chunk * SEALED_CHUNK_LEN as u64;
            block.end = Some(Err(Error::Damaged(Damage::Chunk { offset })));
        }
    }

    /// When the last block's turn comes, every block before it has been read.
    fn check_input(&self, block: &Block) -> Result<(), Error> {
        self.version.as_ref().filter(|_| block.end.is_some()).map_or(Ok(()), Version::check)
    }

    fn write(&self, block: &Block, output: &mut dyn Write) -> io::Result<()> {
        match self.direction {
            Direction::Seal => {
                output.write_all(&block.buffer[..block.jobs.last().map_or(0, |job| job.sealed().end)])?;
            }
            Direction::Open => {
                let texts = block.jobs.iter().filter(|job| !job.text.is_empty());
                let mut parts: Vec<_> = texts.map(|job| IoSlice::new(&block.buffer[job.text.clone()])).collect();
                write_all_vectored(output, &mut parts)?;
            }
        }
        if let Some(progress) = self.progress {
            progress(block.input_len as u64);
        }
        Ok(())
    }
}

/// Lets the other workers go when one leaves, even if a reader or a writer panicked in it.
struct ExitGuard<'a>(&'a Mutex<WriteQueue>, &'a Condvar);

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        let stopped = || Err(Error::Write(io::Error::other("a worker stopped")));
        lock(self.0).outcome.get_or_insert_with(stopped);
        self.1.notify_all();
    }
}

fn write_all_vectored(output: &mut dyn Write, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !parts.is_empty() {
        match output.write_vectored(parts) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(len) => IoSlice::advance_slices(&mut parts, len),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
