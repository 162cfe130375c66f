//! Signatures on the card.
//!
//! Each kind and size of key is measured, served and dropped on its own, and apart from the ciphers: a card has separate
//! engines for them, and many a card has only one or the other. Every signature is verified before it is used, since a
//! wrong one by RSA gives the key away.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aws_lc_rs::digest::digest;
use aws_lc_rs::signature::UnparsedPublicKey;
use rustix::time::{ClockId, clock_gettime};
use rustls::SignatureScheme;
use rustls::sign::{Signer, SigningKey};

use super::calibration::GAIN;
use super::counters::AtomicCounters;
use super::device::Device;
use super::openssl::PrivateKey;
use super::pool::DriverPool;
use super::request::{Fault, Operation, Request};
use super::retry::Retry;
use crate::job::Batch;
use crate::scheme::{Method, Scheme};
use crate::{Concurrency, TAG_LEN, Tuning, lock, pool};

/// That of RSA-8192.
const MAX_SIGNATURE_LEN: usize = 1024;

/// The card is given no more at once than it signs in this time, and nothing if one signature takes longer.
const MAX_DELAY: Duration = Duration::from_millis(20);

/// The signatures that a trial has in flight.
const TRIAL_DEPTH: u32 = 8;

/// A scheme for each kind of key, with which the card is tried.
const TRIAL_SCHEMES: [SignatureScheme; 4] = {
    use SignatureScheme::*;
    [RSA_PSS_SHA256, ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384, ECDSA_NISTP521_SHA512]
};

/// A private key that the card can use.
pub(crate) struct CardKey {
    pair: Arc<Pair>,
    kind: Arc<Kind>,
}

struct Pair {
    private: Arc<PrivateKey>,
    /// A SubjectPublicKeyInfo.
    public: Vec<u8>,
}

/// The card's service for keys of one algorithm and size.
pub(super) struct Kind {
    device: Arc<Device>,
    counters: Arc<AtomicCounters>,
    /// The first such key, with which the card is tried.
    sample: Arc<Pair>,
    scheme: Scheme,
    software: Box<dyn Signer>,
    /// `None` while the card is dropped, and when it is of no use.
    service: Mutex<Option<Arc<Service>>>,
    retry: Arc<Retry>,
}

struct Service {
    pool: DriverPool,
    plan: Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Plan {
    depth: usize,
    /// Whether the card also takes a signature for which the CPU has time.
    first_choice: bool,
}

/// For one signature.
#[derive(Clone, Copy)]
struct Costs {
    software: Duration,
    /// The host's time in handing it to the card, and in checking it.
    host: Duration,
    /// The wait for it alone.
    latency: Duration,
    /// What each further one in flight adds.
    service: Duration,
}

impl Costs {
    fn plan(self, tuning: &Tuning) -> Option<Plan> {
        let forced = tuning.plan.is_some();
        let pays = self.host.mul_f64(GAIN) < self.software && self.latency <= MAX_DELAY;
        let depth = (MAX_DELAY.div_duration_f64(self.service) as usize).clamp(1, Concurrency::MAX.depth);
        (forced || pays).then_some(Plan { depth, first_choice: forced || self.latency < self.software })
    }
}

impl CardKey {
    /// `None` if the provider has no such algorithm. `der` is PKCS#1, SEC1 or PKCS#8.
    pub(super) fn new(
        device: &Arc<Device>,
        counters: &Arc<AtomicCounters>,
        kinds: &mut Vec<Arc<Kind>>,
        der: &[u8],
        software: &dyn SigningKey,
    ) -> Option<Self> {
        let signer = software.choose_scheme(&TRIAL_SCHEMES)?;
        let scheme = Scheme::named(signer.scheme())?;
        let private = Arc::new(PrivateKey::load(device.provider, scheme.method, der)?);
        let pair = Arc::new(Pair { private, public: software.public_key()?.to_vec() });
        let alike =
            |kind: &&Arc<Kind>| (kind.scheme.name, kind.sample.public.len()) == (scheme.name, pair.public.len());
        if let Some(kind) = kinds.iter().find(alike) {
            return Some(Self { pair, kind: Arc::clone(kind) });
        }
        let kind = Arc::new(Kind {
            device: Arc::clone(device),
            counters: Arc::clone(counters),
            sample: Arc::clone(&pair),
            scheme,
            software: signer,
            service: Mutex::default(),
            retry: Retry::new(device),
        });
        if let Err(fault) = kind.enable() {
            kind.retry_after(&fault);
        }
        kinds.push(Arc::clone(&kind));
        Some(Self { pair, kind })
    }

    /// `None` leaves it to the CPU.
    pub fn sign(&self, scheme: SignatureScheme, message: &[u8]) -> Option<Vec<u8>> {
        let service =
            lock(&self.kind.service).clone().filter(|service| service.plan.first_choice || pool::has_backlog())?;
        let scheme = Scheme::named(scheme)?;
        let reserved = match service.pool.reserve(1, false) {
            None if !self.kind.device.tuning.overflow => pool::waiting(|| service.pool.reserve(1, true)),
            reserved => reserved,
        };
        let Some(reservation) = reserved else {
            self.kind.counters.overflowed.fetch_add(1, Relaxed);
            return None;
        };
        let pending = reservation.submit(self.pair.request(scheme, message));
        let signed = pool::waiting(|| pending.wait()).and_then(|done| self.pair.verified(scheme, message, &done));
        if let Err(fault) = &signed {
            self.kind.counters.redone.fetch_add(1, Relaxed);
            // Every caller that was waiting meets the same fault, perhaps after the card is back.
            if lock(&self.kind.service).take_if(|current| Arc::ptr_eq(current, &service)).is_some() {
                self.kind.retry_after(fault);
            }
        }
        signed.ok()
    }
}

impl Pair {
    fn request(&self, scheme: Scheme, message: &[u8]) -> Request {
        let mut batch = Batch::default();
        batch.push([0; 12], digest(scheme.hash.algorithm(), message).as_ref(), &[0; MAX_SIGNATURE_LEN + TAG_LEN]);
        Request { operation: Operation::Sign { key: Arc::clone(&self.private), scheme }, batch }
    }

    fn verified(&self, scheme: Scheme, message: &[u8], done: &Batch) -> Result<Vec<u8>, Fault> {
        let signature = &done.buffer[done.jobs[0].text.clone()];
        let key = UnparsedPublicKey::new(scheme.verifier, &self.public);
        key.verify(message, signature).map(|()| signature.to_vec()).map_err(|_| Fault::WrongResult)
    }
}

impl Kind {
    /// Tests and measures the card, and puts it to work if that pays.
    fn enable(&self) -> Result<(), Fault> {
        let Device { provider, tuning, .. } = &*self.device;
        let Some(plan) = self.measure()?.plan(tuning) else {
            tracing::info!("{} saves the CPU nothing on {}, and will not make them", self.device.name(), self.name());
            return Ok(());
        };
        // A handshake is waiting for each, so none waits for a group.
        let tuning = Tuning { coalesce: false, ..tuning.clone() };
        let pool = DriverPool::start(provider, Concurrency { threads: 1, depth: plan.depth }, &tuning, &self.counters)?;
        tracing::info!("{} makes {}, up to {} at once", self.device.name(), self.name(), plan.depth);
        *lock(&self.service) = Some(Arc::new(Service { pool, plan }));
        Ok(())
    }

    fn retry_after(self: &Arc<Self>, fault: &Fault) {
        tracing::warn!("{} is dropped for {}, and the CPU makes them: {fault}", self.device.name(), self.name());
        self.counters.faults.fetch_add(1, Relaxed);
        self.retry.start(self, |kind| kind.enable().is_ok());
    }

    fn name(&self) -> String {
        let algorithm = if self.scheme.method == Method::Ecdsa { "ECDSA" } else { "RSA" };
        format!("{algorithm} signatures of {} bits", self.sample.private.bits())
    }

    /// Costs are the threads' own time, which other programs do not disturb.
    fn measure(&self) -> Result<Costs, Fault> {
        const MESSAGE: &[u8] = b"a trial of the card";
        let tuning = Tuning { coalesce: false, ..self.device.tuning.clone() };
        let concurrency = Concurrency { threads: 1, depth: TRIAL_DEPTH as usize };
        let pool = DriverPool::start(self.device.provider, concurrency, &tuning, &Arc::default())?;
        // How long `count` take together, and the time that this thread and the driver have then had in all.
        let sign = |count| {
            let (start, (reply, answers)) = (Instant::now(), crossbeam_channel::unbounded());
            for reply in (0..count).map(|_| reply.clone()) {
                pool.send(self.sample.request(self.scheme, MESSAGE), move |done| {
                    drop(reply.send((done, thread_time())))
                });
            }
            let mut driver = Duration::ZERO;
            for _ in 0..count {
                let done;
                (done, driver) = answers.recv_timeout(tuning.timeout).map_err(|_| Fault::Hung(tuning.timeout))?;
                self.sample.verified(self.scheme, MESSAGE, &done?)?;
            }
            Ok((start.elapsed(), driver + thread_time()))
        };
        // The first also loads the key.
        let (latency, (together, before), (again, after)) =
            (sign(1)?.0.min(sign(1)?.0).min(sign(1)?.0), sign(TRIAL_DEPTH)?, sign(TRIAL_DEPTH)?);
        let in_software = |_| {
            let start = thread_time();
            let _ = self.software.sign(MESSAGE);
            thread_time() - start
        };
        Ok(Costs {
            software: (0..4).map(in_software).min().unwrap_or_default(),
            host: (after - before) / TRIAL_DEPTH,
            latency,
            service: (together.min(again).saturating_sub(latency) / (TRIAL_DEPTH - 1)).max(Duration::from_nanos(1)),
        })
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(microseconds: [u64; 4], tuning: &Tuning) -> Option<(usize, bool)> {
        let [software, host, latency, service] = microseconds.map(Duration::from_micros);
        Costs { software, host, latency, service }.plan(tuning).map(|plan| (plan.depth, plan.first_choice))
    }

    #[test]
    fn a_card_signs_where_it_spares_the_cpu_and_keeps_no_client_waiting() {
        let usual = &Tuning::default();
        assert_eq!(plan([600, 40, 300, 25], usual), Some((256, true)));
        assert_eq!(plan([600, 40, 2000, 1500], usual), Some((13, false)));
        assert_eq!(plan([20, 70, 15, 5], usual), None, "checking ECDSA costs more than making it");
        assert_eq!(plan([600, 40, 50_000, 25], usual), None);
        let forced = &Tuning { plan: Some(crate::Plan::EVERYTHING), ..Tuning::default() };
        assert_eq!(plan([600, 700, 50_000, 50_000], forced), Some((1, true)));
    }
}
