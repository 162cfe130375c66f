//! What /metrics and /healthz answer.

use std::sync::{Arc, Mutex, PoisonError};

use futures_util::future::try_join_all;
use plait_crypto::Engine;

use super::connection::Frontend;
use super::metrics::Metrics;
use crate::http::Monitored;

pub struct Status {
    pub metrics: Metrics,
    frontends: Mutex<Vec<Arc<Frontend>>>,
}

impl Status {
    pub fn new(engine: &Engine) -> Self {
        Self { metrics: Metrics::new(engine), frontends: Mutex::default() }
    }

    pub fn loaded(&self, frontends: &[Arc<Frontend>]) {
        self.metrics.loaded(frontends.iter().flat_map(|frontend| frontend.crl_expiry()));
        *self.frontends.lock().unwrap_or_else(PoisonError::into_inner) = frontends.to_vec();
    }
}

impl Monitored for Status {
    async fn metrics(&self) -> String {
        // Held to the end, so that no other scrape clears the gauges meanwhile.
        let frontends = self.frontends.lock().unwrap_or_else(PoisonError::into_inner);
        let is_saved = frontends.iter().all(|frontend| frontend.services.acme.is_saved());
        self.metrics.observe(frontends.iter().map(|frontend| &*frontend.certificates), is_saved);
        self.metrics.encode()
    }

    async fn health(&self) -> Result<(), String> {
        if self.metrics.draining.get() != 0 {
            return Err("draining".into());
        }
        let frontends = self.frontends.lock().unwrap_or_else(PoisonError::into_inner).clone();
        try_join_all(frontends.iter().map(|frontend| frontend.health())).await.map(drop)
    }
}
