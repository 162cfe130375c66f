//! A site's settings, as they follow from its own file and the directory.
//!
//! The directory adds networks and endpoints, and takes back only those that it gave. Whatever else the file says
//! stands, and wins where the two cannot both hold.

mod hubs;

use std::collections::{BTreeSet, HashSet};

use ipnet::IpNet;
use plait_pki::{Credentials, Directory, Site};

use crate::{
    routing::Networks,
    settings::{PathSettings, PeerSettings, Settings, Unconfirmed},
};

impl Settings {
    /// Under the directory that `credentials` hold.
    pub fn in_force(&self, credentials: &Credentials) -> Self {
        match credentials.is_authority() {
            true => self.with_members(credentials.directory(), credentials.site()),
            false if self.managed => self.follow(credentials.directory(), credentials.site()),
            false => self.clone(),
        }
    }

    /// A managed member's, had its own networks and the authority's stayed as they were when it last `confirmed` them.
    pub fn as_confirmed(&self, credentials: &Credentials, confirmed: &Directory) -> Self {
        let mut directory = Directory::clone(credentials.directory());
        for name in [credentials.site(), credentials.authority()] {
            let Site { address, routes, mappings, former_routes, former_mappings, .. } =
                confirmed.get(name).cloned().unwrap_or_default();
            directory.0.entry(name.clone()).and_modify(|site| {
                *site = Site { address, routes, mappings, former_routes, former_mappings, ..site.clone() }
            });
        }
        let earlier = self.follow(&directory, credentials.site());
        let kept: BTreeSet<_> = earlier.networks().collect();
        let networks = self.in_force(credentials).networks().filter(|network| !kept.contains(network)).collect();
        Self { unconfirmed: Unconfirmed { networks, withdrawn: false }, ..earlier }
    }

    /// The authority's peers are those of its file, and those that joined with a reusable token.
    fn with_members(&self, directory: &Directory, own: &str) -> Self {
        let listed: HashSet<_> = self.peers.iter().map(|peer| peer.name.as_str()).chain([own]).collect();
        let others = directory.0.iter().filter(|(name, _)| !listed.contains(name.as_str()));
        let others = others.map(|(name, site)| PeerSettings {
            name: name.to_string(),
            routes: site.networks().collect(),
            preference: site.preference,
            ..PeerSettings::default()
        });
        let mut settings =
            Self { peers: self.peers.iter().cloned().chain(others).collect(), is_hub: true, ..self.clone() };
        settings.mark_hubs(directory);
        settings
    }

    /// What a member named `own` makes of the directory, if it follows it.
    pub fn follow(&self, directory: &Directory, own: &str) -> Self {
        let (mut settings, none) = (self.clone(), Site::default());
        let entry = |name: &str| directory.get(name).unwrap_or(&none);
        let added = self.peers_for_hubs(directory, own);
        settings.peers.extend(added);
        let own = entry(own);
        settings.follow_role(directory, own);
        settings.addresses.retain(|address| !own.former_routes.contains(&address.addr().into()));
        drop_former(&mut settings.local, own);
        settings.peers.iter_mut().for_each(|peer| drop_former(&mut peer.routes, entry(&peer.name)));
        // A network that a hub stands by for is its own too.
        let is_shared = |route: &IpNet| own.is_hub() && own.routes.contains(route);
        for peer in &mut settings.peers {
            peer.routes.retain(|route| !is_shared(route));
        }

        let stated = |peer: &PeerSettings| Vec::from_iter(peer.routes.iter().map(|route| (*route, peer.preference)));
        let stated: BTreeSet<_> = settings.peers.iter().flat_map(stated).collect();
        let is_a_peers = |network: &IpNet| stated.range((*network, 0)..=(*network, u32::MAX)).next().is_some();
        let mut local = Networks::from_iter(settings.local.iter().copied());
        for peer in &mut settings.peers {
            let site = entry(&peer.name);
            let is_own =
                |network| local.narrowest_over(network).is_some_and(|own| own.prefix_len() > 0 || own == network);
            let is_new = |new: &IpNet| {
                is_shared(new)
                    || !is_own(*new) && !stated.contains(&(*new, peer.preference)) && !peer.permit.contains(new)
            };
            let new = site.networks().filter(is_new);
            peer.routes.extend(new);
            peer.paths = peer.paths.iter().map(|path| follow_endpoints(path, &peer.paths, site)).collect();
        }
        let is_new =
            |address: &&IpNet| !local.0.contains(&address.addr().into()) && !is_a_peers(&address.addr().into());
        settings.addresses.extend(own.address.iter().filter(is_new));
        for network in own.networks().filter(|network| !is_a_peers(network)) {
            if local.0.insert(network) {
                settings.local.push(network);
            }
        }
        settings.follow_mappings(own);
        settings.mark_hubs(directory);
        settings
    }

    /// The file's own mapping of a network wins, unless the directory once gave that one.
    fn follow_mappings(&mut self, own: &Site) {
        self.mappings.retain(|mapping| !own.former_mappings.contains(mapping));
        for given in &own.mappings {
            if self.mappings.iter().all(|known| known.network != given.network && known.real != given.real) {
                self.mappings.push(*given);
            }
        }
        self.mappings.retain(|mapping| self.local.contains(&mapping.network));
        let reals: Networks = self.mappings.iter().map(|mapping| mapping.real).collect();
        self.peers.iter_mut().for_each(|peer| peer.routes.retain(|route| !reals.covers(*route)));
    }

    /// The site's own networks, and then its peers'.
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.local.iter().chain(self.peers.iter().flat_map(|peer| &peer.routes)).copied()
    }
}

fn drop_former(routes: &mut Vec<IpNet>, site: &Site) {
    let former: HashSet<_> = site.former_routes.iter().collect();
    routes.retain(|route| !former.contains(route));
}

/// A path follows the peer's endpoints if its own is one of them, or was. It leaves those of other paths to them, since
/// two paths to one endpoint would be one path.
fn follow_endpoints(path: &PathSettings, all: &[PathSettings], site: &Site) -> PathSettings {
    let is_listed = site.endpoints.contains(&path.endpoint);
    if !is_listed && !site.former_endpoints.contains(&path.endpoint) {
        return path.clone();
    }
    let is_free = |endpoint: &&String| all.iter().all(|other| other.endpoint != **endpoint);
    let own = [&path.endpoint].into_iter().filter(|_| is_listed);
    let mut listed: Vec<_> = own.chain(site.endpoints.iter().filter(is_free)).cloned().collect();
    if listed.is_empty() {
        listed.clone_from(&site.endpoints);
    }
    let Some((endpoint, alternates)) = listed.split_first() else { return path.clone() };
    let fallbacks = site.former_endpoints.iter().filter(|former| **former == path.endpoint || is_free(former));
    PathSettings {
        endpoint: endpoint.clone(),
        alternates: alternates.to_vec(),
        fallbacks: fallbacks.cloned().collect(),
        ..path.clone()
    }
}

#[cfg(test)]
mod tests;
