//! A loaded provider, with what is needed to test and measure it.

use std::sync::Arc;

use super::openssl::Provider;
use super::pool::DriverPool;
use super::request::{Fault, Request, Secret};
use crate::cpu::Cpu;
use crate::settings::PROVIDER_PREFIX;
use crate::{Cipher, Concurrency, Tuning, known_answers};

pub(crate) struct Device {
    pub(super) provider: &'static Provider,
    pub cpu: Arc<Cpu>,
    pub tuning: Tuning,
    pub cores: usize,
}

impl Device {
    pub fn name(&self) -> String {
        format!("{PROVIDER_PREFIX}{}", self.provider.name())
    }

    pub fn version(&self) -> &str {
        self.provider.version()
    }

    /// The ciphers for which the card gives the known answers. Some cards do GCM, but not with no text.
    pub(super) fn self_test(&self) -> Result<Vec<Cipher>, Fault> {
        let pool = self.test_pool(Concurrency { threads: 1, depth: 8 })?;
        let (mut sound, mut unsound) = (Vec::new(), Vec::new());
        for &cipher in self.tuning.ciphers.iter().filter(|&&cipher| self.provider.has(cipher)) {
            let secret = Secret::new(cipher, &known_answers::secret(cipher));
            let mut fault = None;
            let passed = known_answers::check(cipher, |direction, batch| {
                let done = pool.submit_to_first(Request::under(&secret, direction, batch)).wait();
                fault = done.as_ref().err().cloned();
                done.ok()
            });
            match fault {
                Some(hung @ Fault::Hung(_)) => return Err(hung),
                _ if passed => sound.push(cipher),
                fault => unsound.push((cipher, fault.unwrap_or(Fault::KnownAnswers))),
            }
        }
        if sound.is_empty()
            && let Some((_, fault)) = unsound.pop()
        {
            return Err(fault);
        }
        for (cipher, fault) in unsound {
            tracing::warn!("{} will not serve {cipher}: {fault}", self.name());
        }
        Ok(sound)
    }

    /// A pool for tests and measurements, whose work is not counted as service.
    pub(super) fn test_pool(&self, concurrency: Concurrency) -> Result<Arc<DriverPool>, Fault> {
        let tuning = Tuning { timeout: self.tuning.timeout, ..Tuning::default() };
        DriverPool::start(self.provider, concurrency, &tuning, &Arc::default()).map(Arc::new)
    }
}
