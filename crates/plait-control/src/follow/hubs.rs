//! What follows from the directory's hubs: every member links to each, and each takes every member.

use std::collections::HashSet;

use plait_core::api::Feature;
use plait_pki::{Directory, Role, Site};

use crate::settings::{PathSettings, PeerSettings, Settings};

impl Settings {
    /// The peers that the file does not list, with no routes yet. A site that has yet to join has no features.
    pub(super) fn peers_for_hubs(&self, directory: &Directory, own: &str) -> Vec<PeerSettings> {
        let listed: HashSet<_> = self.peers.iter().map(|peer| peer.name.as_str()).chain([own]).collect();
        let is_authority =
            |peer: &&PeerSettings| directory.get(&peer.name).is_some_and(|it| it.role == Role::Authority);
        let Some(authority) = self.peers.iter().find(is_authority) else { return Vec::new() };
        let is_hub = directory.get(own).is_some_and(Site::is_hub);
        let wanted = directory.0.iter().filter(|(name, site)| {
            (is_hub || site.is_hub()) && site.features.has(Feature::Hubs) && !listed.contains(name.as_str())
        });
        let describe = |(name, site): (&plait_pki::Name, &Site)| PeerSettings {
            name: name.to_string(),
            preference: site.preference,
            learn: if site.is_hub() { authority.learn.clone() } else { Vec::new() },
            paths: if site.is_hub() { paths_like(&authority.paths, &site.endpoints) } else { Vec::new() },
            ..PeerSettings::default()
        };
        wanted.map(describe).collect()
    }

    /// Takes up what the authority has decided for the whole network.
    pub(super) fn follow_role(&mut self, directory: &Directory, own: &Site) {
        let authority = directory.0.values().find(|site| site.role == Role::Authority);
        let [transit, mesh] = authority.map(|site| [site.transit, site.mesh]).unwrap_or_default();
        self.is_hub = own.is_hub();
        self.transit |= self.is_hub && transit && !self.no_interface;
        self.mesh = Some(mesh && self.mesh != Some(false) && !self.no_interface);
    }

    pub(super) fn mark_hubs(&mut self, directory: &Directory) {
        for peer in &mut self.peers {
            peer.is_hub = directory.get(&peer.name).is_some_and(Site::is_hub);
            if self.is_hub {
                peer.shared = peer.routes.extract_if(.., |route| self.local.contains(route)).collect();
            }
        }
        if self.mesh == Some(true) || self.has_several_hubs() {
            self.listed = directory.0.values().flat_map(Site::networks).collect();
        }
    }
}

/// A hub is reached over the same uplinks as the authority, and under the same names, which channels may list.
fn paths_like(models: &[PathSettings], endpoints: &[String]) -> Vec<PathSettings> {
    let plain = [PathSettings { name: "main".into(), ..PathSettings::default() }];
    let models = if models.is_empty() { &plain } else { models };
    let with =
        |(model, endpoint): (&PathSettings, &String)| PathSettings { endpoint: endpoint.clone(), ..model.clone() };
    models.iter().zip(endpoints.iter().cycle()).map(with).collect()
}
