//! Whether a site carries what it should. `status --wait`, /healthz and the metrics all judge by this.

use plait_control::failure::RefusalKind;

use crate::{
    api::{ChannelStatus, PeerStatus, Status, WarningKind},
    show,
};

impl Status {
    /// All that is not carried. A revoked peer will never come up, and counts only if there is no other.
    pub fn faults(&self) -> Vec<String> {
        let others = self.peers.iter().any(|peer| !peer.revoked);
        let peers =
            self.peers.iter().filter(|peer| !(peer.revoked && others || peer.direct)).filter_map(PeerStatus::fault);
        self.own_faults().chain(peers).collect()
    }

    /// For a load balancer, which must not take a hub out for one dead branch: half of the peers are enough,
    /// and one hub is.
    pub fn health(&self) -> Result<(), String> {
        if let Some(fault) = self.own_faults().next() {
            return Err(fault);
        }
        let has_hub = self.peers.iter().any(|peer| peer.hub && peer.fault().is_none());
        let is_spare = |peer: &PeerStatus| has_hub && peer.hub && peer.fault().is_some();
        let peers = || self.peers.iter().filter(|peer| !peer.revoked && !peer.direct && !is_spare(peer));
        let (faults, all): (Vec<_>, _) = (peers().filter_map(PeerStatus::fault).collect(), peers().count());
        // It answers strangers, so it names nobody.
        if 2 * faults.len() > all {
            Err(format!("{} of {all} peers are down or degraded", faults.len()))
        } else {
            Ok(())
        }
    }

    fn own_faults(&self) -> impl Iterator<Item = String> {
        let stops_traffic = |kind| matches!(kind, WarningKind::Kernel | WarningKind::Revoked);
        self.warnings.iter().filter(move |warning| stops_traffic(warning.kind)).map(|warning| warning.message.clone())
    }
}

impl PeerStatus {
    pub fn fault(&self) -> Option<String> {
        let failing = self.channels.iter().filter(|channel| channel.is_failing()).map(|channel| &channel.state.name);
        match (self.up, self.degraded) {
            (false, _) => Some(self.name.clone()),
            (true, true) => Some(format!("{} (channel {})", self.name, show::list(failing))),
            (true, false) => None,
        }
    }
}

impl ChannelStatus {
    /// It carries nothing, and no revocation says that it should not.
    pub fn is_failing(&self) -> bool {
        self.refused_kind.map_or(!self.state.up, |kind| kind != RefusalKind::Revoked)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status(json: Value) -> Status {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn a_hub_is_healthy_while_half_of_its_peers_are() {
        let (well, down) = (json!({"up": true}), json!({"up": false}));
        let (degraded, revoked) = (json!({"up": true, "degraded": true}), json!({"revoked": true}));
        for (peers, healthy) in [
            (json!([]), true),
            (json!([well, down]), true),
            (json!([well, revoked, revoked]), true),
            (json!([{"up": true, "hub": true}, {"hub": true}, {"hub": true}]), true),
            (json!([{"up": true, "direct": true}, {"hub": true}]), false),
            (json!([degraded]), false),
            (json!([well, down, degraded]), false),
        ] {
            assert_eq!(status(json!({"peers": peers})).health().is_ok(), healthy, "{peers}");
        }
        let unrouted = status(json!({"peers": [well], "warnings": [{"kind": "kernel", "message": "cannot route"}]}));
        assert_eq!(
            (unrouted.health(), unrouted.faults()),
            (Err("cannot route".into()), vec!["cannot route".to_owned()])
        );
    }

    #[test]
    fn only_a_revocation_excuses_a_channel() {
        let failing = |json| serde_json::from_value::<ChannelStatus>(json).unwrap().is_failing();
        assert!(!failing(json!({"up": true})) && !failing(json!({"refused_kind": "revoked"})));
        assert!(failing(json!({"up": false})) && failing(json!({"up": true, "refused_kind": "below_min_cipher"})));
    }
}
