//! What a person does: enrol, start, stop and reload sites, and send traffic.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use plait_control::{
    settings::PeerSettings,
    store::{NetworkConfig, StoreRequest, StoreWorker},
};
use plait_lab::Shape;
use plait_pki::{Authority, Declared, Invitation, Policy, Token};

use super::{CLOUD, DAY, World};
use crate::{
    host::{Flow, FlowId, Route, Traffic},
    link::Link,
    site::{Site, listen_address, path, table},
    tcp::Role,
};

const FIRST_TABLE: &str = r#"[{"name": "ops", "match": ["udp/53"], "priority": 0}, {"name": "data"}]"#;

impl World {
    /// The authority, with channels `ops` and `data`, and members that dial it on the path `main`. None runs yet.
    pub fn new(members: &[&str]) -> Self {
        Self::with_lifetime(members, 90 * DAY, 90 * DAY)
    }

    /// The same, with `cert_lifetime` and `renew_grace` in seconds.
    pub fn with_lifetime(members: &[&str], lifetime: u64, grace: u64) -> Self {
        Self::seeded(0, members, lifetime, grace)
    }

    pub fn seeded(seed: u64, members: &[&str], lifetime: u64, grace: u64) -> Self {
        let mut world = Self::empty(seed);
        world.add_site("cloud");
        let [cert_lifetime, renew_grace] = [lifetime, grace].map(Duration::from_secs);
        let policy =
            Policy { cert_lifetime, renew_grace, channels: ["ops", "data"].map(|name| name.parse().unwrap()).into() };
        let (now, cloud) = (world.now(CLOUD).wall, &mut world.sites[CLOUD]);
        cloud.store.init(&"cloud".parse().unwrap(), &policy, now).unwrap();
        let (requires, declared) = Default::default();
        cloud.network = Some(NetworkConfig { policy, table: table(FIRST_TABLE), requires, declared });
        StoreWorker::new(cloud.store.clone(), cloud.network.clone()).maintain(now).unwrap();
        for name in members {
            world.enrol(name, false);
        }
        world
    }

    /// The cloud and the office, running and keyed.
    pub fn pair() -> Self {
        Self::new(&["office"]).running()
    }

    /// Starts every site, and runs for a second.
    pub fn running(mut self) -> Self {
        (0..self.sites.len()).for_each(|site| self.start(site));
        self.run(1.0);
        self
    }

    pub fn enrol(&mut self, name: &str, replace: bool) -> usize {
        let (number, now) = (self.add_site(name), self.now(CLOUD).wall);
        let (cloud, store) = (&self.sites[CLOUD], &self.sites[number].store);
        let (endpoints, valid_for, welcome) = (vec!["cloud:7443".into()], Duration::from_secs(60), Default::default());
        let invitation = Invitation { site: name.parse().unwrap(), endpoints, valid_for, replace, welcome };
        let token = cloud.store.authority().invite(&invitation, now).unwrap();
        let request = store.join_request(&token, &cloud.network.as_ref().unwrap().policy.channels).unwrap();
        store.finish_join(&token, &cloud.store.authority().enrol(&request, now).unwrap().1, now).unwrap();
        self.list(number, CLOUD, true);
        if !replace {
            self.list(CLOUD, number, false);
        }
        number
    }

    /// Makes a member a further hub.
    pub fn promote(&mut self, site: usize) {
        let (name, endpoints) = (self.sites[site].name.clone(), vec![path("main", site).endpoint]);
        self.sites[site].listens = true;
        self.declare(|declared| {
            let entry = declared.sites.0.get_mut(name.as_str()).unwrap();
            (entry.role, entry.endpoints) = (plait_pki::Role::Hub, endpoints);
        });
    }

    /// Loses everything between two sites, or no longer does.
    pub fn sever(&mut self, a: usize, b: usize, is_severed: bool) {
        for (site, other) in [(a, b), (b, a)] {
            for link in self.links.iter_mut().filter(|link| link.site == site) {
                _ = if is_severed { link.blocked_sites.insert(other) } else { link.blocked_sites.remove(&other) };
            }
        }
    }

    /// Adds `other` to the settings of `site`.
    pub fn list(&mut self, site: usize, other: usize, dials: bool) {
        let (name, routes) = (self.sites[other].name.clone(), self.sites[other].settings.local.clone());
        let paths = dials.then(|| path("main", other)).into_iter().collect();
        let learn = if other == CLOUD { vec!["10.0.0.0/8".parse().unwrap()] } else { Vec::new() };
        self.sites[site].settings.peers.push(PeerSettings { name, routes, learn, paths, ..PeerSettings::default() });
    }

    pub fn start(&mut self, site: usize) {
        self.update_policy(site);
        let now = self.now(site);
        self.sites[site].start(&mut self.random, now);
        self.input(site, |_, _| ());
    }

    /// The kernel closes a killed process's connections.
    pub fn kill(&mut self, site: usize) {
        self.sites[site].process = None;
        for connection in 0..self.connections.len() {
            if let Some(end) = self.connections[connection].sites.iter().position(|owner| *owner == site) {
                self.hang_up(connection, end, "closed");
            }
        }
    }

    /// A site loses power, and its peers are told nothing.
    pub fn crash(&mut self, site: usize) {
        self.sites[site].process = None;
        for connection in &mut self.connections {
            if let Some(end) = connection.sites.iter().position(|owner| *owner == site) {
                connection.roles[end] = Role::Closed;
            }
        }
    }

    /// Another machine, with a copy of a site's store and settings.
    pub fn clone_site(&mut self, site: usize) -> usize {
        let number = self.add_site(&self.sites[site].name.clone());
        copy(self.sites[site].store.folder(), self.sites[number].store.folder());
        (self.sites[number].settings, self.sites[number].network) =
            (self.sites[site].settings.clone(), self.sites[site].network.clone());
        number
    }

    /// Edits a site's settings or the network's, and reloads the site if it runs.
    pub fn reload(&mut self, number: usize, edit: impl FnOnce(&mut Site)) {
        edit(&mut self.sites[number]);
        self.update_policy(number);
        let (now, site) = (self.now(number), &mut self.sites[number]);
        if !site.is_running() {
            return;
        }
        let response = site.worker.run(StoreRequest::Reconfigure(site.network.clone().map(Box::new)), now.wall);
        let (snapshot, settings) = (response.unwrap().snapshot.unwrap(), site.settings.clone());
        self.input(number, |node, now| {
            node.handle_snapshot(snapshot, now);
            node.handle_settings(settings, now);
        });
    }

    pub fn set_table(&mut self, json: &str) {
        self.reload(CLOUD, |cloud| cloud.network.as_mut().unwrap().table = table(json));
    }

    /// Edits what the authority's file says of tags, endpoints and access rules.
    pub fn declare(&mut self, edit: impl FnOnce(&mut Declared)) {
        self.update_policy(CLOUD);
        self.reload(CLOUD, |cloud| edit(&mut cloud.network.as_mut().unwrap().declared));
    }

    /// Does to the authority's store what a command would, and has the authority take that up.
    pub fn command<T>(&mut self, act: impl FnOnce(Authority<'_>, SystemTime) -> Result<T, plait_pki::Error>) -> T {
        let outcome = act(self.sites[CLOUD].store.authority(), self.now(CLOUD).wall).unwrap();
        self.reload(CLOUD, |_| ());
        outcome
    }

    /// A site that names itself, with a reusable token, and claims its usual network. The authority must be running.
    pub fn join_with(&mut self, token: &Token, name: &str) -> usize {
        let (number, now) = (self.add_site(name), self.now(CLOUD).wall);
        let (store, routes) = (self.sites[number].store.clone(), self.sites[number].settings.local.clone());
        let (token, cloud) = (token.clone().claiming(name.parse().unwrap(), routes), &mut self.sites[CLOUD]);
        let request = store.join_request(&token, &cloud.network.as_ref().unwrap().policy.channels).unwrap();
        let response = cloud.worker.run(StoreRequest::Enrol(request, listen_address(number).into()), now).unwrap();
        store.finish_join(&token, &response.grant.unwrap(), now).unwrap();
        self.input(CLOUD, |node, now| node.handle_snapshot(response.snapshot.unwrap(), now));
        self.list(number, CLOUD, true);
        number
    }

    pub fn revoke(&mut self, site: &str, channel: Option<&str>) {
        self.sites[CLOUD].store.authority().revoke(site, channel, self.now(CLOUD).wall).unwrap();
        self.reload(CLOUD, |_| ());
    }

    /// Starts a flow from a client behind one site to a service behind another.
    pub fn send(&mut self, from: usize, to: usize, traffic: Traffic) -> FlowId {
        self.add_flow(traffic, Route::Tunnel([from, to]))
    }

    /// Starts a flow of another host, which shares a site's link.
    pub fn send_beside(&mut self, site: usize, link: &str, traffic: Traffic) -> FlowId {
        let link = self.link_index(site, link);
        self.add_flow(traffic, Route::Beside(link))
    }

    pub fn stop(&mut self, flow: FlowId) {
        self.flows[flow.0].stopped = true;
    }

    fn add_flow(&mut self, traffic: Traffic, route: Route) -> FlowId {
        let id = FlowId(self.flows.len());
        self.flows.push(Flow::new(id, traffic, route, self.time));
        self.wake_flow(id.0);
        id
    }

    fn add_site(&mut self, name: &str) -> usize {
        let number = self.sites.len();
        self.sites.push_mut(Site::new(name, number)).links.push(self.links.len());
        self.links.push(Link::new(number, "listen", listen_address(number), Shape::new(), &mut self.random));
        number
    }

    /// What the daemon derives from the authority's file. Tags and endpoints stay as a test has set them.
    fn update_policy(&mut self, site: usize) {
        let Site { name, settings, network: Some(network), .. } = &mut self.sites[site] else { return };
        let NetworkConfig { policy, table, declared, .. } = network;
        policy.channels = table.channels().iter().map(|channel| channel.name.parse().unwrap()).collect();
        let mut known = std::mem::take(&mut declared.sites.0);
        let peers = settings.peers.iter().map(|peer| (&peer.name, &peer.routes, peer.preference));
        for (name, routes, preference) in peers.chain([(&*name, &settings.local, 0)]) {
            let entry = plait_pki::Site {
                routes: routes.clone(),
                preference,
                ..known.remove(name.as_str()).unwrap_or_default()
            };
            declared.sites.0.insert(name.parse().unwrap(), entry);
        }
        let own = declared.sites.0.get_mut(name.as_str()).unwrap();
        (own.transit, own.mesh) = (settings.transit, settings.mesh == Some(true));
    }
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy(&from, &to) } else { _ = fs::copy(from, to).unwrap() }
    }
}
