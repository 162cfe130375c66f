//! The network as the authority's commands see it, and how they change a site's place in it.
//!
//! A site that was invited by name has its place in the file. One that joined with a reusable token has it in the store.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Context;
use ipnet::IpNet;
use plait_pki::{Credentials, Directory, Member, MemberState, Name, Owners, Site, Welcome};

use super::outside::spare_uplinks;
use super::shared::{apply, authority_config, authority_credentials};
use crate::api::{self, Client};
use crate::config::edit::{Draft, FileLock};
use crate::config::{Config, ListedRoute, MAX_ROUTES, MAX_TAGS, no_such, overlap};
use crate::daemon::settings;
use crate::failure::usage;
use crate::folder::Folder;
use crate::guard::stored::{Guarded, Stored};

/// Holds the file's lock, so commands that run at the same time take turns.
pub struct Network<'a> {
    folder: &'a Folder,
    lock: FileLock,
    pub credentials: Credentials,
    pub config: Config,
    /// Every site, the authority and revoked ones included.
    pub sites: Directory,
    pub members: Vec<Member>,
}

impl<'a> Network<'a> {
    pub fn open(folder: &'a Folder) -> anyhow::Result<Self> {
        authority_credentials(folder)?;
        let lock = FileLock::wait(&folder.file())?;
        let (credentials, config) = authority_config(folder)?;
        let mut sites =
            Directory(credentials.self_enrolled().map(|(name, site)| (name.clone(), site.clone())).collect());
        sites.0.extend(settings::declared(&config).sites.0);
        let members = folder.store().authority().members(SystemTime::now())?;
        Ok(Self { folder, lock, credentials, config, sites, members })
    }

    pub fn site(&self, name: &str) -> anyhow::Result<Site> {
        let unknown = || usage(no_such("site", name, self.sites.0.keys().map(Name::as_str)));
        self.sites.get(name).cloned().ok_or_else(unknown)
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == *name)
    }

    /// Gives `site` a route, or another mapping for one that it has.
    pub fn add_route(&self, route: ListedRoute, name: &Name, site: &mut Site) -> anyhow::Result<()> {
        if !site.networks().any(|own| own == route.network) {
            self.check_route(route.network, name, site)?;
            site.routes.push(route.network);
        }
        let Some(mapping) = route.mapping.filter(|mapping| !site.mappings.contains(mapping)) else { return Ok(()) };
        if !site.routes.contains(&route.network) {
            return Err(usage(format!("{} is the address of {name} inside the tunnel", route.network.addr())));
        }
        site.mappings.retain(|earlier| earlier.network != mapping.network);
        site.mappings.push(mapping);
        for (other, theirs) in self.sites.0.iter().filter(|(other, _)| *other != name) {
            if let Some(hidden) = theirs.routes.iter().find(|hidden| overlap(**hidden, mapping.real)) {
                eprintln!(
                    "warning: {name}'s own LAN hides {hidden} of {other} from it; for the two to talk, map that too"
                );
            }
        }
        Ok(())
    }

    /// Refuses a network that would take traffic from another site. A standby has the same one, under another preference.
    /// Only a hub can stand by for the authority.
    fn check_route(&self, route: IpNet, name: &Name, own: &Site) -> anyhow::Result<()> {
        let (mut others, authority) = (Owners::default(), &self.config.site.name);
        for (other, site) in self.sites.0.iter().filter(|(other, _)| *other != name) {
            let may_stand_by = match (name == authority, other == authority) {
                (true, _) => site.is_hub(),
                (_, true) => own.is_hub(),
                _ => self.config.peer(other).is_some(),
            };
            if may_stand_by && site.preference == own.preference && site.routes.contains(&route) {
                return Err(usage(format!("{other} already has {route}: for a standby, give another --preference")));
            }
            others.add(other, site.routes.iter().copied().filter(|theirs| !(may_stand_by && *theirs == route)));
            // The authority's own networks may hold the tunnel's.
            if *name != self.config.site.name || route.prefix_len() == route.max_prefix_len() {
                others.add(other, site.address.iter().map(|address| address.addr().into()));
            }
        }
        match others.overlapping(route) {
            Some((theirs, other)) => Err(usage(format!(
                "{route} overlaps {theirs}, which is behind {other}; if these are two LANs, give this one a free \
                 network to be known by, as NET={route}"
            ))),
            None => Ok(()),
        }
    }

    /// The addresses and networks that a new address of this site's must avoid.
    pub fn taken(&self, newcomer: &Name) -> Owners<'_> {
        let mut owners = Owners::default();
        for (name, site) in &self.sites.0 {
            let is_own = *name == self.config.site.name;
            owners.add(name, site.networks().take(if is_own { site.address.len() } else { usize::MAX }));
        }
        // A member that has been cut from the file, but not revoked, keeps its address.
        let holds = |member: &&Member| member.state != MemberState::Revoked && member.name != *newcomer;
        for member in self.members.iter().filter(holds) {
            let address = Welcome::of(member).address;
            owners.add(&member.name, address.iter().map(|address| address.addr().into()));
        }
        owners
    }

    /// Gives a site this place, and says whether that is a change. [`Self::apply`] puts it in force.
    pub fn place(&mut self, name: &Name, new: Site) -> anyhow::Result<bool> {
        let old = self.sites.get(name).cloned();
        if old.as_ref() == Some(&new) {
            return Ok(false);
        }
        if new.routes.len() > MAX_ROUTES || new.tags.len() > MAX_TAGS {
            return Err(usage(format!("a site may have {MAX_ROUTES} routes and {MAX_TAGS} tags")));
        }
        let has_joined = |member: &&Member| matches!(member.state, MemberState::Active | MemberState::Lapsed);
        let needed = &new.requires().0 - &old.as_ref().map(Site::requires).unwrap_or_default().0;
        if let Some(missing) =
            self.member(name).filter(has_joined).and_then(|it| needed.difference(&it.features.0).next())
        {
            return Err(usage(format!("{name} runs a release that lacks the feature {missing}: upgrade it first")));
        }
        self.folder.store().authority().check_keys(SystemTime::now()).context("nothing was changed")?;
        let peer = Some(name.as_str()).filter(|_| *name != self.config.site.name);
        if old.is_some() && peer.is_some_and(|peer| self.config.peer(peer).is_none()) {
            self.folder.store().authority().amend(name, new.clone(), SystemTime::now())?;
        } else {
            let mut draft = self.lock.draft()?;
            if old.is_none() {
                draft.add_peer(name);
            }
            edit(&mut draft, peer, &old.unwrap_or_default(), &new)?;
            let spared = spare_uplinks(&mut draft, &self.lock, Guarded::load(self.folder).guards)?;
            self.save(&draft)?;
            spared.inspect(|note| eprintln!("{note}"));
        }
        self.sites.0.insert(name.clone(), new);
        Ok(true)
    }

    pub fn remove_from_file(&mut self, name: &Name) -> anyhow::Result<()> {
        let mut draft = self.lock.draft()?;
        draft.remove_peer(name)?;
        self.save(&draft)
    }

    fn save(&mut self, draft: &Draft) -> anyhow::Result<()> {
        self.config = self.lock.check_for(&draft.text(), &self.credentials).context("nothing was changed")?;
        self.lock.save(&draft.text())
    }

    /// Has the running site take up the changes, and says whether there is one.
    pub fn apply(self) -> anyhow::Result<bool> {
        drop(self.lock);
        apply(self.folder).context("the change is stored, but the running site has not applied it")
    }
}

fn edit(draft: &mut Draft, peer: Option<&str>, old: &Site, new: &Site) -> anyhow::Result<()> {
    let [had, has] = [old, new].map(|site| ListedRoute::join(site.networks(), &site.mappings));
    let (was, is) = (BTreeSet::from_iter(&had), BTreeSet::from_iter(&has));
    let is_gone = |route: ListedRoute| was.contains(&route) && !is.contains(&route);
    draft.shorten_list(peer, "routes", |text| text.parse().is_ok_and(is_gone))?;
    draft.extend_list(peer, "routes", &Vec::from_iter(has.iter().filter(|route| !was.contains(route))))?;
    draft.shorten_list(peer, "tags", |tag| !new.tags.contains(tag.trim()))?;
    draft.extend_list(peer, "tags", &Vec::from_iter(&new.tags - &old.tags))?;
    let Some(peer) = peer else { return Ok(()) };
    if new.preference != old.preference {
        draft.set_preference(peer, new.preference)?;
    }
    if new.is_hub() && !old.is_hub() {
        draft.set_hub(peer)?;
    }
    if new.endpoints != old.endpoints {
        draft.set_endpoints(peer, &new.endpoints)?;
    }
    Ok(())
}

/// Has the running site take up what a command has written to the store, and says whether there is one.
pub fn refresh(folder: &Folder) -> anyhow::Result<bool> {
    match Client::new(folder.socket()).refresh() {
        Err(api::Error::NotRunning) => Ok(false),
        other => other.map(|()| true).context("the change is stored, but the running site has not confirmed it"),
    }
}

pub fn report(is_running: bool) {
    match is_running {
        true => eprintln!("The change is in force here, and on its way to every site."),
        false => eprintln!("The site is not running; the network follows when it starts."),
    }
}
