//! Fuzz targets. Each takes any bytes, and panics only on a fault of Plait's.

#![forbid(unsafe_code)]

mod access;
mod acme;
mod callers;
mod certificates;
mod files;
mod handshake;
mod messages;
mod packets;
mod records;
mod ruleset;
mod takeover;
mod tokens;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "packet", run: packets::packet, seeds: packets::packet_seeds },
    Target { name: "probes", run: packets::probes, seeds: packets::probe_seeds },
    Target { name: "reorder", run: packets::reorder, seeds: packets::reorder_seeds },
    Target { name: "repair", run: packets::repair, seeds: packets::repair_seeds },
    Target { name: "firewall", run: access::firewall, seeds: access::firewall_seeds },
    Target { name: "rules", run: access::rules, seeds: access::rule_seeds },
    Target { name: "control", run: messages::control, seeds: messages::control_seeds },
    Target { name: "relay", run: messages::relay, seeds: messages::relay_seeds },
    Target { name: "identity", run: messages::identity, seeds: messages::identity_seeds },
    Target { name: "stranger", run: callers::stranger, seeds: callers::stranger_seeds },
    Target { name: "member", run: callers::member, seeds: callers::member_seeds },
    Target { name: "stream", run: messages::stream, seeds: messages::stream_seeds },
    Target { name: "sealed", run: messages::sealed, seeds: messages::sealed_seeds },
    Target { name: "pem", run: certificates::pem, seeds: certificates::pem_seeds },
    Target { name: "config", run: files::config, seeds: files::config_seeds },
    Target { name: "backup", run: files::backup, seeds: files::backup_seeds },
    Target { name: "handshake", run: handshake::handshake, seeds: handshake::handshake_seeds },
    Target { name: "records", run: records::records, seeds: records::record_seeds },
    Target { name: "acme", run: acme::acme, seeds: acme::acme_seeds },
    Target { name: "pkcs11", run: tokens::pkcs11, seeds: tokens::pkcs11_seeds },
    Target { name: "takeover", run: takeover::frame, seeds: takeover::frame_seeds },
    Target { name: "ruleset", run: ruleset::ruleset, seeds: ruleset::ruleset_seeds },
];
