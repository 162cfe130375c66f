//! What the proxy tells Prometheus.

use std::net::SocketAddr;

use plait_crypto::Engine;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::certificates::{Certificates, Expiry};
use super::usage::UsageCollector;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    open: Family<Labels, Gauge>,
    accepted: Family<Labels, Counter>,
    handshakes: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
    received: Family<Labels, Counter>,
    sent: Family<Labels, Counter>,
    expiry: Family<Labels, Gauge>,
    crl_expiry: Family<Labels, Gauge>,
    token_up: Family<Labels, Gauge>,
    acme_failures: Family<Labels, Gauge>,
    acme_next_order: Family<Labels, Gauge>,
    acme_saved: Gauge,
    pub token_signatures: Counter,
    pub reload_ok: Gauge,
    pub draining: Gauge,
}

/// One listener's share of the metrics, which outlives reloads.
pub struct Counters {
    pub open: Gauge,
    pub accepted: Counter,
    pub full_handshakes: Counter,
    pub resumed_handshakes: Counter,
    pub received: Counter,
    pub sent: Counter,
    failures: [Counter; Failure::NAMES.len()],
}

#[derive(Clone, Copy)]
pub enum Failure {
    Limit,
    SourceLimit,
    Handshake,
    HandshakeTimeout,
    Backend,
    IdleTimeout,
    Reset,
}

impl Failure {
    const NAMES: [&str; 7] =
        ["limit", "source_limit", "handshake", "handshake_timeout", "backend", "idle_timeout", "reset"];
}

impl Metrics {
    pub fn new(engine: &Engine) -> Self {
        let all = Self::default();
        let mut registry = Registry::with_prefix("plait_proxy");
        registry.register("open_connections", "Clients connected now", all.open.clone());
        registry.register("connections", "Clients that have connected", all.accepted.clone());
        registry.register("handshakes", "Completed TLS handshakes", all.handshakes.clone());
        registry.register("failures", "Connections that were refused or ended early", all.failures.clone());
        registry.register("rx_bytes", "Plain bytes from clients", all.received.clone());
        registry.register("tx_bytes", "Plain bytes to clients", all.sent.clone());
        registry.register("cert_expiry_timestamp_seconds", "When a certificate expires", all.expiry.clone());
        registry.register("crl_expiry_timestamp_seconds", "When a revocation list expires", all.crl_expiry.clone());
        registry.register("token_up", "0 while a certificate's token cannot sign", all.token_up.clone());
        registry.register("acme_failures", "Attempts that have failed in a row", all.acme_failures.clone());
        registry.register("acme_next_order_timestamp_seconds", "When an order is due", all.acme_next_order.clone());
        registry.register("acme_saved", "0 while the ACME state cannot be written", all.acme_saved.clone());
        registry.register("reload_ok", "0 if the last reload was refused", all.reload_ok.clone());
        registry.register("draining", "1 after SIGTERM", all.draining.clone());
        let usage = UsageCollector { engine: engine.clone(), token_signatures: all.token_signatures.clone() };
        registry.register_collector(Box::new(usage));
        Self { registry, ..all }
    }

    pub fn listener(&self, listen: SocketAddr) -> Counters {
        let labels = vec![("listen", listen.to_string())];
        let and = |name, value: &str| [&labels[..], &[(name, value.to_owned())]].concat();
        Counters {
            open: self.open.get_or_create_owned(&labels),
            accepted: self.accepted.get_or_create_owned(&labels),
            full_handshakes: self.handshakes.get_or_create_owned(&and("kind", "full")),
            resumed_handshakes: self.handshakes.get_or_create_owned(&and("kind", "resumed")),
            received: self.received.get_or_create_owned(&labels),
            sent: self.sent.get_or_create_owned(&labels),
            failures: Failure::NAMES.map(|reason| self.failures.get_or_create_owned(&and("reason", reason))),
        }
    }

    pub fn loaded<'a>(&self, revocation_lists: impl Iterator<Item = &'a Expiry>) {
        self.reload_ok.set(1);
        self.crl_expiry.clear();
        for Expiry { file, unix_time } in revocation_lists {
            self.crl_expiry.get_or_create(&vec![("crl", file.display().to_string())]).set(*unix_time);
        }
    }

    /// Certificates and their tokens change between reloads, so they are looked at for each scrape.
    pub fn observe<'a>(&self, tables: impl Iterator<Item = &'a Certificates>, acme_is_saved: bool) {
        self.acme_saved.set(acme_is_saved.into());
        for family in [&self.expiry, &self.token_up, &self.acme_failures, &self.acme_next_order] {
            family.clear();
        }
        for certificates in tables {
            for loaded in certificates.listed() {
                let labels = vec![("cert", loaded.expiry.file.display().to_string())];
                self.expiry.get_or_create(&labels).set(loaded.expiry.unix_time);
                if let Some(token) = &loaded.token {
                    self.token_up.get_or_create(&labels).set(token.fault().is_none().into());
                }
            }
            if let Some(managed) = certificates.ordered() {
                let (labels, report) = (vec![("cert", format!("acme:{}", managed.settings().names))], managed.report());
                self.expiry.get_or_create(&labels).set(report.expires.unwrap_or(0) as i64);
                self.acme_failures.get_or_create(&labels).set(report.failures.into());
                self.acme_next_order.get_or_create(&labels).set(report.next_order as i64);
            }
        }
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}

impl Counters {
    pub fn failed(&self, reason: Failure) {
        self.failures[reason as usize].inc();
    }
}
