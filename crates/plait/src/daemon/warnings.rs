//! What in the control plane's report needs a person's attention.

use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_seconds as date;
use plait_control::node::NodeReport;
use plait_pki::{Certificate, Refusal};

use crate::{
    api::{CA_NOTICE, Warning, WarningKind},
    show,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Certificates are backdated five minutes, so this leaves some margin.
const MAX_SKEW_MS: u64 = 60_000;

/// Of the certificates that are in use, and so should be renewed.
pub fn first_to_expire(report: &NodeReport) -> &Certificate {
    let (credentials, site) = (&report.credentials, report.credentials.certificate());
    let channels = report.table.iter().flat_map(|table| table.channels()).map(|channel| channel.name.as_str());
    let held = channels.filter(|name| !credentials.is_revoked(site, name));
    let held = held.filter_map(|name| credentials.channel_certificate(name));
    held.chain([site]).min_by_key(|certificate| certificate.expires()).unwrap_or(site)
}

pub fn warnings(report: &NodeReport, now: SystemTime) -> Vec<Warning> {
    let (credentials, mut warnings) = (&report.credentials, Vec::new());
    let mut warn = |kind, message| warnings.push(Warning { kind, message });
    let (site, authority, first) = (credentials.site(), credentials.authority(), first_to_expire(report));
    let (expires, issued) = (first.expires(), first.issued());
    // Renewal is due after a day or a third of the lifetime, so by now it has failed for a while.
    let overdue = issued + (first.lifetime() * 2 / 3).min(7 * DAY);
    match credentials.recheck(first, now) {
        Err(Refusal::Revoked(_)) => {
            warn(
                WarningKind::Revoked,
                format!("this site is revoked; to admit it again, run `plait invite {site} --replace` on {authority}"),
            );
        }
        Err(Refusal::NotYetValid(_)) => {
            warn(
                WarningKind::Clock,
                format!("this site's certificate was issued at {}: correct this machine's clock", date(issued)),
            );
        }
        Err(Refusal::Expired(_)) => warn(
            WarningKind::CertExpiry,
            format!(
                "this site's certificate expired at {}; check the clock and the link to {authority}, and past \
                 renew_grace run `plait invite {site} --replace` there",
                date(expires)
            ),
        ),
        _ if now > overdue => warn(
            WarningKind::CertExpiry,
            format!(
                "this site's certificate expires at {} and is not being renewed; check the link to {authority}",
                date(expires)
            ),
        ),
        _ => {}
    }
    if now + CA_NOTICE > credentials.ca_expires() {
        let expires = date(credentials.ca_expires());
        warn(WarningKind::CaExpiry, format!("the network's CA expires at {expires}; make a new network before then"));
    }
    if now > credentials.revocations_stale_at() {
        let issued = date(credentials.revocations_issued());
        warn(
            WarningKind::CrlStale,
            format!(
                "the revocation list dates from {issued}, so later revocations are unknown here; check the link to {authority}"
            ),
        );
    }
    if !report.missing_features.0.is_empty() {
        let missing = show::list(&report.missing_features.0);
        warn(
            WarningKind::Table,
            format!("the new channel table needs {missing}, which this release lacks; upgrade this site"),
        );
    } else if report.table_outdated {
        warn(WarningKind::Table, "the channel table is from a later release; upgrade this site".into());
    }
    for peer in report.peers.iter().filter(|peer| peer.linked) {
        if let Some(skew) = peer.skew_ms.filter(|skew| skew.unsigned_abs() > MAX_SKEW_MS) {
            let (seconds, way) = (skew.unsigned_abs() / 1000, if skew > 0 { "ahead of" } else { "behind" });
            warn(
                WarningKind::Clock,
                format!("the clock of {} is {seconds} s {way} this site's; run NTP on both", peer.name),
            );
        }
    }
    warnings
}
