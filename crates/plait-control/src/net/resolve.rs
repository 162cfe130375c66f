//! Looks up the names of endpoints.

use plait_core::policy::route::PeerId;
use tokio::net::lookup_host;

use super::Control;

impl Control {
    pub(super) async fn resolve(self, peer: PeerId, name: String) {
        let found = lookup_host(&name).await.map(Iterator::collect).map_err(|error| error.to_string());
        self.with(|state, now| state.node.handle_addresses(peer, &name, found, now));
    }
}
