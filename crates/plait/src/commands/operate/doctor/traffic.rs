//! Checks of traffic that does not go the way that the operator means.

use plait_control::failure::LinkFailureKind;

use super::diagnosis::Diagnosis;
use crate::api::{Indirect, Status};
use crate::show;

pub fn examine(diagnosis: &mut Diagnosis, status: &Status) {
    let (groups, hosts): (Vec<_>, Vec<_>) =
        status.plane.unrouted.iter().copied().partition(|address| address.is_multicast());
    if !hosts.is_empty() {
        diagnosis.warn(
            "unrouted",
            format!("traffic for {} is routed into the tunnel, and no peer may take it", show::list(&hosts)),
            "add its network to a peer's `permit` if BGP or OSPF brings the route, or else to its `routes`; \
             `ip route get ADDRESS` shows the route",
        );
    }
    if !groups.is_empty() {
        let cause =
            format!("OSPF's packets for {} are sent into the tunnel, and no peer may take them", show::list(&groups));
        diagnosis.warn("unrouted", cause, "give each peer that runs OSPF a `permit`");
    }
    for Indirect { site, reason, kind } in &status.indirect {
        let fix = match kind {
            Some(LinkFailureKind::Unreachable) => format!(
                "a firewall blocks UDP, or a NAT picks a new port for each destination, as AWS's NAT gateway does: give \
                 this site or {site} a `listen`, and open or forward that UDP port; `mesh = false` in [site] accepts it"
            ),
            _ => format!("run `plait doctor` on {site}; nothing, if that is meant"),
        };
        diagnosis.warn("mesh", format!("traffic with {site} goes through a hub, and not directly: {reason}"), fix);
    }
}
