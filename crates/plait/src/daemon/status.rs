//! Puts the two planes' reports together, for `status` and the metrics.

use std::time::SystemTime;

use plait_control::node::{NodeReport, PeerReport};
use plait_core::{
    api::{ChannelSnapshot, PeerSnapshot},
    policy::table::{Channel, Table},
};
use plait_stream::http::Monitored;

use super::{
    router::RouteReport,
    settings::{in_force, restart_warning},
    state::Daemon,
    warnings::{first_to_expire, warnings},
};
use crate::{
    api::{ChannelStatus, Indirect, PeerStatus, Status, Warning, WarningKind},
    events, forwarding, log,
    show::unix,
};

impl Daemon {
    pub(super) async fn status(&self) -> Status {
        let (report, mut snapshot) = (self.control.report(), self.plane.snapshot().await);
        // After the report, so that a peer shown as up has its routes.
        let RouteReport { warnings: routes, retired, inherited } = self.router.sync().await;
        let keys = self.needs_restart.borrow().clone();
        let restart = (!keys.is_empty()).then(|| Warning::new(WarningKind::Restart, restart_warning(&keys)));
        let config = in_force(self.config.borrow().clone(), &report.credentials);
        let forwarding = forwarding::faults(&forwarding::networks(&config));
        let forwarding = forwarding.iter().map(|fault| Warning::new(WarningKind::Forwarding, fault));
        let warnings = warnings(&report, SystemTime::now()).into_iter().chain(routes).chain(restart).chain(forwarding);
        let deaf = (report.is_hub && !self.is_authority() && self.first.site.listen.is_none()).then(|| {
            Warning::new(
                WarningKind::Directory,
                "this site is a hub, and no member can dial it: add `listen` to [site]",
            )
        });
        let warnings = self.trial_warning().into_iter().chain(deaf).chain(warnings).collect();
        let cert_expiry = unix(first_to_expire(&report).expires());
        let NodeReport { credentials, table, peers, features, missing_features, managed, indirect, .. } = report;
        let mut described = Vec::new();
        for peer in peers {
            let seen = snapshot.peers.remove(&peer.id).unwrap_or_default();
            described.push(describe(peer, seen, table.as_deref()));
        }
        Status {
            site: credentials.site().to_string(),
            authority: credentials.authority().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            features,
            missing_features,
            managed,
            directory_number: credentials.documents().directory_number(),
            access_rules: credentials.documents().access().map(|rules| rules.len()),
            uptime_s: self.started.elapsed().as_secs(),
            interface: self.first.site.interface.clone(),
            cert_expiry,
            ca_expiry: unix(credentials.ca_expires()),
            table_number: credentials.table().map_or(0, |table| table.number()),
            crl_number: credentials.revocations().first().map_or(0, |list| list.number()),
            crl_next_update: unix(credentials.revocations_stale_at()),
            warnings,
            guarded: retired,
            inherited_outside: inherited,
            log_dropped: log::dropped(),
            events_lost: events::lost(),
            card: self.engine.card().and_then(|card| serde_json::to_value(card).ok()),
            peers: described,
            indirect: Vec::from_iter(indirect.into_iter().map(|(site, why)| Indirect {
                site,
                kind: Some(why.kind),
                reason: why.message,
            })),
            plane: snapshot.site,
        }
    }
}

impl Monitored for Daemon {
    async fn metrics(&self) -> String {
        crate::metrics::render(&self.status().await)
    }

    async fn health(&self) -> Result<(), String> {
        self.status().await.health()
    }
}

fn describe(mut peer: PeerReport, mut seen: PeerSnapshot, table: Option<&Table>) -> PeerStatus {
    let describe = |channel: &Channel| {
        let state =
            seen.channels.iter().find(|state| state.name == channel.name).cloned().unwrap_or_else(|| ChannelSnapshot {
                name: channel.name.clone(),
                cipher: channel.cipher,
                priority: channel.priority,
                ..ChannelSnapshot::default()
            });
        let refusal = peer.refused.get(&channel.name);
        ChannelStatus { state, refused: refusal.map(ToString::to_string), refused_kind: refusal.map(|why| why.kind) }
    };
    let channels: Vec<_> = table.iter().flat_map(|table| table.channels()).map(describe).collect();
    for path in seen.paths.iter_mut().filter(|path| !path.up) {
        path.last_error = peer.path_errors.remove(&path.name).or(path.last_error.take());
    }
    let up = peer.reachable && channels.iter().all(|channel| channel.state.keyed || channel.refused.is_some());
    PeerStatus {
        up,
        // What a direct link cannot carry goes through a hub.
        degraded: up && !peer.is_direct && channels.iter().any(ChannelStatus::is_failing),
        name: peer.name,
        dials: peer.dials,
        hub: peer.is_hub,
        direct: peer.is_direct,
        linked: peer.linked,
        revoked: peer.revoked,
        last_error_kind: peer.last_error.as_ref().map(|why| why.kind),
        last_error: peer.last_error.map(|why| why.message),
        version: peer.release,
        features: peer.features,
        managed: peer.managed,
        departs: peer.departs,
        clock_skew_s: peer.skew_ms.map(|skew| skew as f64 / 1000.0),
        cert_expiry: peer.expires.map(unix),
        min_cipher: peer.min_cipher,
        preference: peer.preference,
        routes: peer.routes,
        learned: peer.learned,
        paths: seen.paths,
        channels,
    }
}
