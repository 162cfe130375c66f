//! The metrics of who did the proxy's cryptography.

use std::fmt;

use plait_crypto::{Engine, Usage};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};

#[derive(Debug)]
pub struct UsageCollector {
    pub engine: Engine,
    /// Made by keys in PKCS#11 tokens, which the engine never sees.
    pub token_signatures: Counter,
}

impl Collector for UsageCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let usage = self.engine.usage();
        let by_backend = |pick: fn(&Usage) -> u64| usage.iter().map(|(name, usage)| (&name[..], pick(usage))).collect();
        let mut signatures: Vec<_> = by_backend(|usage| usage.signatures);
        signatures.push(("pkcs11", self.token_signatures.get()));
        let card = self.engine.card();
        let faults = card.iter().map(|card| (&card.name[..], card.counters.faults)).collect();
        for (name, help, counts) in [
            ("signatures", "Signatures made for handshakes.", signatures),
            ("sealed_bytes", "Bytes encrypted for clients.", by_backend(|usage| usage.sealed_bytes)),
            ("opened_bytes", "Bytes from clients decrypted.", by_backend(|usage| usage.opened_bytes)),
            ("card_faults", "How often a crypto card was dropped.", faults),
        ] {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (backend, count) in counts {
                ConstCounter::new(count).encode(family.encode_family(&[("backend", backend)])?)?;
            }
        }
        Ok(())
    }
}
