//! The status of a site as Prometheus metrics.

use std::{collections::BTreeSet, fmt};

use plait_core::{
    api::{ChannelSnapshot, Encapsulation, Pacing, PathSnapshot},
    drops::Dropped,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::api::{PeerStatus, Status};

/// These are shown from zero, since Prometheus cannot see the first increase of a series that appears with it.
const COMMON_DROPS: [Dropped; 9] = {
    use Dropped::*;
    [Replay, Auth, Source, Destination, Channel, Access, Queue, NoPath, TooBig]
};

/// A name, its help, and how to read its value.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);
type Counter<T> = (&'static str, &'static str, fn(&T) -> u64);
type Labels = Vec<(&'static str, String)>;

const SITE: &[Gauge<Status>] = &[
    ("uptime_seconds", "How long the site has run", |site| Some(site.uptime_s as f64)),
    ("cert_expiry_timestamp_seconds", "When the site's first certificate expires", |site| {
        Some(site.cert_expiry as f64)
    }),
    ("ca_expiry_timestamp_seconds", "When the CA expires", |site| Some(site.ca_expiry as f64)),
    ("crl_stale_timestamp_seconds", "When the revocation list goes stale", |site| Some(site.crl_next_update as f64)),
    ("crl_number", "The number of the revocation list", |site| Some(site.crl_number as f64)),
    ("table_number", "The number of the channel table", |site| Some(site.table_number as f64)),
    ("warnings", "How many warnings plait status shows", |site| Some(site.warnings.len() as f64)),
];

const PEER: &[Gauge<PeerStatus>] = &[
    ("peer_up", "1 if a path is up and every permitted channel has keys", |peer| Some(peer.up.into())),
    ("peer_degraded", "1 if the peer is up, but a channel that is not revoked is not", |peer| {
        Some(peer.degraded.into())
    }),
    ("peer_linked", "1 if the control connection stands", |peer| Some(peer.linked.into())),
    ("peer_revoked", "1 if the peer is revoked", |peer| Some(peer.revoked.into())),
    ("peer_clock_skew_seconds", "How far the peer's clock is ahead", |peer| peer.clock_skew_s),
    ("peer_cert_expiry_timestamp_seconds", "When the peer's certificate expires", |peer| {
        Some(peer.cert_expiry? as f64)
    }),
];

const PATH: &[Gauge<PathSnapshot>] = &[
    ("path_up", "1 if the path works in both directions", |path| Some(path.up.into())),
    ("path_tcp", "1 if the path runs over TCP", |path| Some((path.transport == Encapsulation::Tcp).into())),
    ("path_rtt_seconds", "The round-trip time", |path| Some(path.rtt_ms? / 1e3)),
    ("path_base_rtt_seconds", "The round-trip time with no queue", |path| Some(path.base_rtt_ms? / 1e3)),
    ("path_loss_ratio", "The share of packets lost, in the worse direction", |path| Some(path.loss)),
    ("path_loss_after_repair_ratio", "The share that repair did not make good", |path| path.loss_after_repair),
    ("path_degraded", "1 if channels avoid the path for its loss or delay", |path| {
        Some(path.degraded.is_some().into())
    }),
    ("path_far_rate_bits_per_second", "The peer's pace, if it is paced", |path| {
        Some(path.far.as_ref()?.rate_bps? as f64)
    }),
    ("path_far_queue_delay_seconds", "How long packets wait in the peer's queues", |path| {
        Some(path.far.as_ref()?.queue_ms / 1e3)
    }),
    ("path_mtu_bytes", "The largest inner packet that fits whole", |path| Some(path.mtu as f64)),
    ("path_rate_bits_per_second", "The pace of sending, if it is paced", |path| Some(path.rate_bps? as f64)),
    ("path_offload_fallback", "1 if UDP offload failed on the path", |path| Some(path.offload_fallback.into())),
];

const CHANNEL: &[Gauge<ChannelSnapshot>] = &[
    ("channel_up", "1 if the channel has keys and a path", |channel| Some(channel.up.into())),
    ("channel_priority", "The priority, from 0 (first) to 7", |channel| Some(channel.priority.into())),
    ("channel_active_paths", "How many paths carry the channel", |channel| Some(channel.active_paths.len() as f64)),
    ("channel_queue_delay_seconds", "How long packets wait in this site's queue", |channel| {
        Some(channel.queue_ms / 1e3)
    }),
];

const CHANNEL_COUNTS: &[Counter<ChannelSnapshot>] = &[
    ("channel_tx_bytes", "Inner bytes sent, streams included", |channel| channel.tx_bytes),
    ("channel_rx_bytes", "Inner bytes received, streams included", |channel| channel.rx_bytes),
    ("channel_tx_split_packets", "Packets too large for their path, and sent in parts", |channel| channel.tx_split),
    ("channel_tx_resent_packets", "Packets sent again, on request or as a copy", |channel| channel.tx_resent),
    ("channel_rx_repaired_packets", "Lost packets that came on request", |channel| channel.rx_repaired),
    ("channel_rx_lost_packets", "Numbered packets that never came", |channel| channel.rx_lost),
    ("channel_rekeys", "Completed changes of keys", |channel| channel.rekeys),
];

/// OpenMetrics text.
pub fn render(status: &Status) -> String {
    let mut registry = Registry::with_prefix("plait");
    registry.register_collector(Box::new(Scrape(status.clone())));
    let mut text = String::new();
    text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Scrape(Status);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (site, out) = (&self.0, &mut encoder);
        let (mut peers, mut paths, mut channels) = (Vec::new(), Vec::new(), Vec::new());
        for peer in &site.peers {
            let labels = with(&[], "peer", &peer.name);
            paths.extend(peer.paths.iter().map(|path| (with(&labels, "path", &path.name), path)));
            channels.extend(peer.channels.iter().map(|one| (with(&labels, "channel", &one.state.name), one)));
            peers.push((labels, peer));
        }
        let states: Vec<_> = channels.iter().map(|(labels, channel)| (labels.clone(), &channel.state)).collect();

        let about = with(&with(&with(&[], "site", &site.site), "authority", &site.authority), "version", &site.version);
        family(out, "site_info", "The site's name, authority and release", [(about, ConstGauge::new(1))])?;
        gauges(out, SITE, &[(Labels::new(), site)])?;
        gauges(out, PEER, &peers)?;
        gauges(out, PATH, &paths)?;
        let about = paths.iter().map(|(labels, path)| {
            let far = path.far.as_ref().map_or(Pacing::Unknown, |far| far.pacing);
            (
                with(&with(labels, "pacing", &path.pacing.to_string()), "far_pacing", &far.to_string()),
                ConstGauge::new(1),
            )
        });
        family(out, "path_info", "What sets the pace, at this end and at the peer's", about)?;
        let far_drops = peers.iter().filter_map(|(labels, peer)| {
            let drops = peer.paths.iter().filter_map(|path| Some(path.far.as_ref()?.drops)).max()?;
            Some((labels.clone(), ConstCounter::new(drops)))
        });
        family(out, "peer_far_drops", "Packets for this site that the peer's queues dropped", far_drops)?;
        gauges(out, CHANNEL, &states)?;
        for (name, help, read) in CHANNEL_COUNTS {
            family(
                out,
                name,
                help,
                states.iter().map(|(labels, state)| (labels.clone(), ConstCounter::new(read(state)))),
            )?;
        }
        let refused =
            channels.iter().map(|(labels, one)| (labels.clone(), ConstGauge::new(i64::from(one.refused.is_some()))));
        family(out, "channel_refused", "1 if either site will not key the channel", refused)?;
        let failing =
            channels.iter().map(|(labels, one)| (labels.clone(), ConstGauge::new(i64::from(one.is_failing()))));
        family(out, "channel_failing", "1 if the channel carries nothing, and is not revoked", failing)?;
        let kinds: BTreeSet<_> = site.warnings.iter().map(|warning| warning.kind).collect();
        let kinds = kinds.iter().map(|kind| (with(&[], "kind", &kind.to_string()), ConstGauge::new(1)));
        family(out, "warning", "1 for each kind of warning that plait status shows", kinds)?;
        let dropped = [(Labels::new(), ConstCounter::new(site.log_dropped))];
        family(out, "log_dropped_lines", "Lines that the log's reader did not take", dropped)?;
        let lost = [(Labels::new(), ConstCounter::new(site.events_lost))];
        family(out, "events_lost", "Events that the disk did not take", lost)?;
        let about = states.iter().map(|(labels, state)| {
            (
                with(&with(labels, "cipher", state.cipher.name()), "limited_by", &state.limited_by.to_string()),
                ConstGauge::new(1),
            )
        });
        family(out, "channel_info", "The channel's cipher, and what limits its rate", about)?;
        family(out, "drops", "Packets dropped, by reason", drops(site, &states))?;
        site.card.as_ref().map_or(Ok(()), |status| card(out, status))
    }
}

fn drops(site: &Status, channels: &[(Labels, &ChannelSnapshot)]) -> Vec<(Labels, ConstCounter)> {
    let series = |labels: &[_], reason: &Dropped, count: u64| {
        (with(labels, "reason", &reason.to_string()), ConstCounter::new(count))
    };
    let mut all: Vec<_> = site.plane.drops.iter().map(|(reason, count)| series(&[], reason, *count)).collect();
    for (labels, channel) in channels {
        let none_yet = COMMON_DROPS.iter().filter(|reason| !channel.drops.contains_key(reason));
        all.extend(none_yet.map(|reason| series(labels, reason, 0)));
        all.extend(channel.drops.iter().map(|(reason, count)| series(labels, reason, *count)));
    }
    all
}

fn card(out: &mut DescriptorEncoder, card: &serde_json::Value) -> fmt::Result {
    let labels = with(&[], "backend", card["name"].as_str().unwrap_or_default());
    let serving = ConstGauge::new(i64::from(card["serving"] == true));
    family(out, "card_serving", "1 if the crypto card is in use", [(labels.clone(), serving)])?;
    for (name, help) in
        [("requests", "Messages given to the crypto card"), ("faults", "How often the card was dropped")]
    {
        let count = ConstCounter::new(card["counters"][name].as_u64().unwrap_or(0));
        family(out, &format!("card_{name}"), help, [(labels.clone(), count)])?;
    }
    Ok(())
}

fn gauges<T>(out: &mut DescriptorEncoder, gauges: &[Gauge<T>], items: &[(Labels, &T)]) -> fmt::Result {
    gauges.iter().try_for_each(|(name, help, read)| {
        let series = items.iter().filter_map(|(labels, item)| Some((labels.clone(), ConstGauge::new(read(item)?))));
        family(out, name, help, series)
    })
}

fn family<M: EncodeMetric>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels, M)>,
) -> fmt::Result {
    let mut series = series.into_iter().peekable();
    let Some((labels, first)) = series.peek() else { return Ok(()) };
    let mut encoder = out.encode_descriptor(name, help, None, first.metric_type())?;
    if labels.is_empty() {
        return first.encode(encoder);
    }
    series.try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(&labels)?))
}

fn with(labels: &[(&'static str, String)], key: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(key, value.to_owned())]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn figures_come_in_base_units_and_names_stay_inside_their_labels() {
        let status = json!({"site": "office", "cert_expiry": 1_900_000_000, "plane": {"drops": {"no_route": 4}},
            "peers": [{"name": "cloud", "up": true,
                "paths": [{"name": "main", "up": true, "rtt_ms": 20.5, "pacing": "policer", "loss_after_repair": 0.001,
                    "far": {"pacing": "contested", "queue_ms": 40.0, "drops": 7}}, {"name": "a\"} 1\n\\"}],
                "channels": [{"name": "sync", "tx_bytes": 5000, "queue_ms": 250.0, "drops": {"replay": 2}}]}]});
        let text = render(&serde_json::from_value(status).unwrap());
        for line in [
            r#"plait_cert_expiry_timestamp_seconds 1900000000.0"#,
            r#"plait_path_up{peer="cloud",path="main"} 1.0"#,
            r#"plait_path_up{peer="cloud",path="a\"} 1\n\\"} 0.0"#,
            r#"plait_path_rtt_seconds{peer="cloud",path="main"} 0.0205"#,
            r#"plait_path_info{peer="cloud",path="main",pacing="policer",far_pacing="contested"} 1"#,
            r#"plait_path_loss_after_repair_ratio{peer="cloud",path="main"} 0.001"#,
            r#"plait_path_far_queue_delay_seconds{peer="cloud",path="main"} 0.04"#,
            r#"plait_peer_far_drops_total{peer="cloud"} 7"#,
            r#"plait_channel_tx_bytes_total{peer="cloud",channel="sync"} 5000"#,
            r#"plait_channel_queue_delay_seconds{peer="cloud",channel="sync"} 0.25"#,
            r#"plait_drops_total{reason="no_route"} 4"#,
            r#"plait_drops_total{peer="cloud",channel="sync",reason="replay"} 2"#,
            r#"plait_drops_total{peer="cloud",channel="sync",reason="auth"} 0"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
        assert!(!text.contains("plait_path_rate_bits_per_second"), "a path that is not paced has no rate");
        assert!(text.ends_with("# EOF\n"));
    }
}
