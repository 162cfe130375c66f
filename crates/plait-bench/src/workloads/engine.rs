//! Plait's engine, checked and timed.

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use aws_lc_rs::{aead, digest};
use plait_crypto::measure::{self, Load};
use plait_crypto::{Cipher, Concurrency, Engine, Error, Job, Settings, TAG_LEN, Tuning};
use plait_simcard::Behaviour;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::clock::cpu_time;
use super::payload;
use crate::message::{Skip, skip};

/// Large messages go in smaller batches, so that a batch stays in the cache as a real one would.
const BATCH_BYTES: usize = 2 << 20;
/// A new engine takes some twenty batches to find the card's share.
const WARMUP: Duration = Duration::from_millis(100);

#[derive(Clone, Deserialize, Serialize)]
pub struct Work {
    pub cipher: Cipher,
    pub size: usize,
    pub backend: Option<String>,
    pub card: Option<CardWork>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct CardWork {
    pub device: Device,
    pub mode: Mode,
    /// As the axis of this name has it.
    pub mechanisms: String,
    /// The requests for one thread to keep in flight, in place of the MM search.
    pub in_flight: Option<usize>,
    /// Keeps the calibration from one run to the next.
    pub cache: PathBuf,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Device {
    Provider(String),
    Simulated(Behaviour),
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Mode {
    Cpu,
    Card,
    Both,
}

#[derive(Deserialize, Serialize)]
pub enum Check {
    Unavailable(String),
    /// The digest of a known batch, sealed.
    Sealed(Vec<u8>),
}

#[derive(Deserialize, Serialize)]
pub struct Speed {
    pub bytes_per_second: f64,
    /// None beside a simulated card, whose thread would count.
    pub cpu_percent: Option<f64>,
    pub card_percent: Option<f64>,
    #[serde(rename = "staffing")]
    pub concurrency: Option<Concurrency>,
}

pub fn check(work: &Work) -> Result<Check> {
    let (engine, _card) = match start(work) {
        Ok(started) => started,
        Err(error) => return error.downcast().map(|Skip(reason)| Check::Unavailable(reason)),
    };
    let (mut buffer, mut jobs) = known_batch(work);
    engine.key(work.cipher, payload::at(0, work.cipher.key_len()))?.seal(&mut buffer, &mut jobs);
    ensure_sound(&engine)?;
    Ok(Check::Sealed(digest::digest(&digest::SHA256, &buffer).as_ref().to_vec()))
}

/// What [`check`] must give, by aws-lc directly.
pub fn right_answer(work: &Work) -> Result<Vec<u8>> {
    let (mut buffer, jobs) = known_batch(work);
    for job in jobs {
        let aad = buffer[job.aad].to_vec();
        let tag = reference(
            work.cipher,
            payload::at(0, work.cipher.key_len()),
            job.nonce,
            &aad,
            &mut buffer[job.text.clone()],
        )?;
        buffer[job.text.end..][..TAG_LEN].copy_from_slice(&tag);
    }
    Ok(digest::digest(&digest::SHA256, &buffer).as_ref().to_vec())
}

/// Encrypts `text` in place with aws-lc, and returns the tag.
pub fn reference(cipher: Cipher, key: &[u8], nonce: [u8; 12], aad: &[u8], text: &mut [u8]) -> Result<Vec<u8>> {
    let algorithm = match cipher {
        Cipher::Aes128Gcm => &aead::AES_128_GCM,
        Cipher::Aes192Gcm => &aead::AES_192_GCM,
        Cipher::Aes256Gcm | Cipher::IntegrityOnly => &aead::AES_256_GCM,
        Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
    };
    let key = aead::LessSafeKey::new(aead::UnboundKey::new(algorithm, key)?);
    let tag = key.seal_in_place_separate_tag(aead::Nonce::assume_unique_for_key(nonce), aead::Aad::from(aad), text)?;
    Ok(tag.as_ref().to_vec())
}

pub fn time(work: &Work, duration: Duration) -> Result<Speed> {
    let (engine, _card) = start(work)?;
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads = match &work.card {
        // Callers only wait, so the card needs a second batch to work on while the first is collected.
        Some(card) if card.mode == Mode::Card => 2 * cores,
        _ => engine.workers(),
    };
    let load = Load { cipher: work.cipher, size: work.size, batch: batch(work), threads, duration };
    if work.card.as_ref().is_some_and(|card| card.mode == Mode::Both) {
        measure::throughput(&engine, &Load { duration: WARMUP, ..load });
    }
    let requests_before = engine.card().map_or(0, |card| card.counters.requests);
    let (started, cpu_before) = (Instant::now(), cpu_time());
    let bytes_per_second = measure::throughput(&engine, &load);
    let (elapsed, cpu) = (started.elapsed(), cpu_time() - cpu_before);
    ensure_sound(&engine)?;

    let simulated = work.card.as_ref().is_some_and(|card| matches!(card.device, Device::Simulated(_)));
    let status = engine.card();
    // Each thread also seals one batch before it starts its clock.
    let all = bytes_per_second * duration.as_secs_f64() / work.size as f64 + (threads * load.batch) as f64;
    let on_card = |requests: u64| 100.0 * (requests as f64 / all).min(1.0);
    Ok(Speed {
        bytes_per_second,
        cpu_percent: (!simulated).then(|| 100.0 * cpu.div_duration_f64(elapsed)),
        card_percent: status.as_ref().map(|status| on_card(status.counters.requests - requests_before)),
        concurrency: status.and_then(|status| Some(status.calibration?.concurrency)),
    })
}

fn start(work: &Work) -> Result<(Engine, Option<plait_simcard::Card>)> {
    let mut settings = Settings { backend: work.backend.clone(), ..Settings::default() };
    let mut tuning = Tuning { ciphers: vec![work.cipher], ..Tuning::default() };
    let mut simulated = None;
    if let Some(card) = &work.card {
        let provider = match &card.device {
            Device::Provider(name) => name.clone(),
            Device::Simulated(behaviour) => {
                // A calibration is kept under its provider's path, and each process's copy has another.
                let link = card.cache.join("simcard.so");
                fs::create_dir_all(&card.cache)?;
                _ = fs::remove_file(&link);
                std::os::unix::fs::symlink(simulated.insert(simulate(*behaviour)?).provider(), &link)?;
                link.display().to_string()
            }
        };
        match card.mode {
            Mode::Cpu => {}
            Mode::Card => settings.backend = Some(format!("provider:{provider}")),
            Mode::Both => settings.provider = Some(provider),
        }
        settings.cache = Some(card.cache.clone());
        tune(&mut tuning, card);
    }
    let engine = match Engine::with_tuning(&settings, &tuning) {
        Err(error @ Error::Unavailable { .. }) => return skip(error.to_string()),
        other => other?,
    };
    match work.backend.as_ref().filter(|_| work.card.is_none()) {
        Some(backend) if engine.chosen(work.cipher, work.size) != *backend => {
            skip(format!("{backend} has no {}", work.cipher))
        }
        _ => Ok((engine, simulated)),
    }
}

fn tune(tuning: &mut Tuning, card: &CardWork) {
    tuning.concurrency = card.in_flight.map(|depth| Concurrency { threads: 1, depth });
    match card.mechanisms.as_str() {
        "no-filter" => tuning.filter = false,
        "no-aggregation" => tuning.aggregate = false,
        "no-coalescing" => tuning.coalesce = false,
        "no-overflow" => tuning.overflow = false,

        // With no search: a driver on every core, each with a few requests.
        "no-search" => {
            let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(64);
            tuning.concurrency = Some(Concurrency { threads, depth: 4 });
        }
        _ => {}
    }
}

/// The simulated card is a thread. It gets the last core, and in every mode the engine keeps to the others.
fn simulate(behaviour: Behaviour) -> Result<plait_simcard::Card> {
    let mut cores = sched_getaffinity(None)?;
    if cores.count() < 2 {
        return skip("the simulated card needs a core of its own");
    }
    let last = (0..CpuSet::MAX_CPU).rfind(|&core| cores.is_set(core)).context("there is no core")?;
    cores.unset(last);
    sched_setaffinity(None, &cores)?;
    plait_simcard::Card::install(Behaviour { core: Some(last), ..behaviour })
        .or_else(|error| skip(format!("{error:#}")))
}

/// The engine hides a card's faults by redoing its work, which is right in service and wrong in a measurement.
fn ensure_sound(engine: &Engine) -> Result<()> {
    match engine.card().filter(|card| card.fault.is_some() || card.counters.faults > 0) {
        Some(card) => bail!("invalid: the card was dropped: {}", card.fault.unwrap_or_default()),
        None => Ok(()),
    }
}

fn batch(work: &Work) -> usize {
    (BATCH_BYTES / work.size).clamp(1, measure::BATCH)
}

fn known_batch(work: &Work) -> (Vec<u8>, Vec<Job>) {
    let stride = 8 + work.size + TAG_LEN;
    let mut buffer = Vec::new();
    payload::write(&mut buffer, (stride * batch(work)) as u64).expect("a vector takes any write");
    let job = |index: usize| {
        let (start, end) = (index * stride, (index + 1) * stride - TAG_LEN);
        let text = if work.cipher == Cipher::IntegrityOnly { end } else { start + 8 };
        Job { nonce: [index as u8; 12], aad: start..text, text: text..end, ok: false }
    };
    (buffer, (0..batch(work)).map(job).collect())
}
