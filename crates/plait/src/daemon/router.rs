//! Follows the control plane's routes: into the kernel, to `on_change`, and onto the disk.

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, Stream, StreamExt, stream, stream::BoxStream};
use ipnet::IpNet;
use plait_control::{Control, node::HostRoutes, routing::Routing};
use tokio::{
    sync::{Mutex, OwnedMutexGuard, watch},
    time::sleep,
};

use super::{hook::Hook, keeper::Keeper, settings};
use crate::{
    api::{Warning, WarningKind},
    config::Config,
    folder::Folder,
    guard::{
        self, Guard, Kernel, Outcome,
        stored::{Guarded, Learned, Stored},
    },
    show,
};

/// The least time between two readings of the kernel, which bounds the cost of a fight with a network manager.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(100);
/// The least time between two passes, so that a hub's peers are dealt with in batches when they all come at once.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// How long an interface may outlast the takeover in which it was replaced.
const FORMER_TIMEOUT: Duration = Duration::from_secs(2);

/// `None` once stopped.
#[derive(Clone)]
pub struct Router(Arc<Mutex<Option<State>>>);

/// An interface that has its addresses and its guards.
pub struct Interface {
    name: String,
    guard: Guard,
    listen: Option<SocketAddr>,
    stored: Keeper<Guarded>,
    events: Option<BoxStream<'static, ()>>,
    /// The site's earlier interface, while its routes are still there.
    former: Option<String>,
}

/// While it is held, this process changes no route and stores none.
pub struct RouterHold(OwnedMutexGuard<Option<State>>);

#[derive(Clone, Default)]
pub struct RouteReport {
    pub warnings: Vec<Warning>,
    /// The networks that are guarded though no peer has them.
    pub retired: Vec<IpNet>,
    /// What an upgrade left outside.
    pub inherited: Vec<IpNet>,
}

struct State {
    control: Control,
    changes: watch::Receiver<()>,
    interface: Option<Interface>,
    addresses: Vec<IpNet>,
    /// Addresses of a file that is not yet in force.
    coming: Vec<IpNet>,
    /// Whether the kernel may have other than what this site gave it.
    dirty: bool,
    report: RouteReport,
    hook: Hook,
    on_change: Vec<String>,
    learned: Keeper<Learned>,
}

impl Interface {
    /// Comes before any socket, so that one can listen on the tunnel's address, and none sends before the guards stand.
    pub async fn set_up(name: &str, index: u32, config: &Config, learned: &Learned, folder: &Folder) -> Result<Self> {
        let mut interface = Self::open(name, index, config, None, folder).await?;
        let routing = settings::at_rest(folder, config, &learned.peers)?;
        interface
            .guard
            .kernel
            .refresh(&routing.addresses)
            .await
            .with_context(|| format!("cannot set up the interface {name}"))?;
        interface.follow(&routing).await;
        if let Some(old) = interface.former.take() {
            guard::lift(&old).await.with_context(|| format!("cannot remove the routes of {old}"))?;
        }
        Ok(interface)
    }

    /// Changes no address or route. `inherited` are the addresses that an earlier process has given the interface.
    pub async fn open(
        name: &str,
        index: u32,
        config: &Config,
        inherited: Option<Vec<IpNet>>,
        folder: &Folder,
    ) -> Result<Self> {
        let (before, context) = (Guarded::load(folder), || format!("cannot set up the interface {name}"));
        let mut guard = Guard::open(name, Some(index), before.guards.clone()).await.with_context(context)?;
        inherited.into_iter().for_each(|addresses| guard.kernel.inherit_addresses(addresses));
        let events = Some(guard.kernel.monitor().with_context(context)?.boxed());
        let (former, stored) =
            (before.interface.clone().filter(|old| old != name), Keeper::start(folder.clone(), before));
        Ok(Self { name: name.into(), guard, listen: config.site.listen, stored, events, former })
    }

    async fn follow(&mut self, routing: &Routing) -> Outcome {
        let outcome = self.guard.follow(routing, self.listen).await;
        self.stored.set(Guarded {
            interface: Some(self.name.clone()),
            lifted: false,
            guards: self.guard.guards.clone(),
        });
        outcome
    }
}

impl Router {
    /// `told` are the peers that an earlier process has reported up.
    pub async fn start(
        control: Control,
        config: &Config,
        mut interface: Option<Interface>,
        learned: Keeper<Learned>,
        told: Vec<String>,
    ) -> Self {
        let former = interface.as_mut().and_then(|interface| interface.former.take());
        let events =
            interface.as_mut().and_then(|interface| interface.events.take()).unwrap_or(stream::pending().boxed());
        let changes = control.watch_routing();
        let router = Self(Arc::new(Mutex::new(Some(State {
            control,
            changes: changes.clone(),
            interface,
            addresses: Vec::new(),
            coming: Vec::new(),
            dirty: true,
            report: RouteReport::default(),
            hook: Hook::start(config.site.name.to_string(), told.into_iter().collect()),
            on_change: Vec::new(),
            learned,
        }))));
        router.reload(config).await;
        if let Some(old) = former
            && let Err(error) = lift_once_gone(&old).await
        {
            tracing::warn!("cannot remove the routes of {old}: {error:#}");
        }
        tokio::spawn(router.clone().follow_site(changes));
        tokio::spawn(router.clone().follow_kernel(events));
        router
    }

    pub async fn reload(&self, config: &Config) -> RouteReport {
        self.reconcile(|state| {
            (state.coming, state.on_change) = (Vec::new(), config.site.on_change.clone());
            state.dirty = true;
        })
        .await
    }

    /// Gives the interface these addresses too, until the next [`Router::reload`].
    pub async fn add_addresses(&self, addresses: &[IpNet]) -> RouteReport {
        self.reconcile(|state| {
            let new: Vec<_> =
                addresses.iter().filter(|new| state.addresses.iter().all(|old| old.addr() != new.addr())).collect();
            state.dirty |= !new.is_empty();
            state.coming.extend(new);
        })
        .await
    }

    /// Returns once the kernel has the control plane's present routes.
    pub async fn sync(&self) -> RouteReport {
        self.reconcile(|_| ()).await
    }

    /// Lifts the guards inside `network` that are no peer's, and returns them.
    pub async fn unguard(&self, network: IpNet) -> Vec<IpNet> {
        let mut lifted = Vec::new();
        self.reconcile(|state| {
            let routing = state.control.routing();
            lifted.extend(
                state.interface.iter_mut().flat_map(|interface| interface.guard.guards.lift(network, &routing)),
            );
            state.dirty = true;
        })
        .await;
        lifted
    }

    /// Leaves the guards, with every peer down. The result ends the rest, which may take some seconds.
    pub async fn stop(&self) -> impl Future<Output = ()> + use<> {
        let mut state = self.0.lock().await.take();
        if let Some(State { control, interface: Some(interface), .. }) = &mut state {
            let mut routing = control.routing();
            routing.peers.values_mut().for_each(|peer| peer.up = false);
            interface.listen = None;
            interface.follow(&routing).await;
        }
        async {
            let Some(State { interface, hook, learned, .. }) = state else { return };
            if let Some(interface) = interface {
                interface.stored.stop().await;
            }
            tokio::join!(learned.stop(), hook.stop());
        }
    }

    /// Waits until the routes are on disk, or says why they are not.
    pub async fn hold(&self) -> Result<RouterHold, String> {
        let hold = RouterHold(self.0.clone().lock_owned().await);
        if let Some(State { interface, learned, .. }) = &*hold.0 {
            learned.flush().await?;
            if let Some(interface) = interface {
                interface.stored.flush().await?;
            }
        }
        Ok(hold)
    }

    async fn follow_site(self, mut changes: watch::Receiver<()>) {
        while changes.changed().await.is_ok() {
            self.sync().await;
            sleep(MIN_INTERVAL).await;
        }
    }

    /// Acts on the first notice at once, since a guard that someone removed lets traffic out until it is back.
    async fn follow_kernel(self, mut events: impl Stream<Item = ()> + Unpin) {
        while events.next().await.is_some() {
            while let Some(Some(())) = events.next().now_or_never() {}
            self.reconcile(|state| state.dirty = true).await;
            sleep(MIN_READ_INTERVAL).await;
        }
    }

    async fn reconcile(&self, change: impl FnOnce(&mut State)) -> RouteReport {
        let mut state = self.0.lock().await;
        let Some(state) = state.as_mut() else { return RouteReport::default() };
        change(state);
        if state.dirty || state.changes.has_changed().unwrap_or_default() {
            state.changes.mark_unchanged();
            state.apply(state.control.routing()).await;
        }
        let mut report = state.report.clone();
        let unstored =
            state.interface.as_ref().and_then(|interface| interface.stored.fault()).or(state.learned.fault());
        report.warnings.extend(unstored.map(|fault| Warning::new(WarningKind::Store, fault)));
        report
    }
}

impl RouterHold {
    /// The interface's addresses, and the peers that `on_change` knows to be up.
    pub fn export(&self) -> (Vec<IpNet>, Vec<String>) {
        self.0.as_ref().map(|state| (state.addresses.clone(), state.hook.up())).unwrap_or_default()
    }

    /// Leaves the kernel as it is, for good. The result ends the runs of `on_change` that are due.
    pub fn retire(mut self) -> impl Future<Output = ()> {
        let hook = self.0.take().map(|state| state.hook);
        async {
            if let Some(hook) = hook {
                hook.finish().await;
            }
        }
    }
}

/// The process that was taken over from closes it at about this time.
async fn lift_once_gone(interface: &str) -> Result<()> {
    let deadline = Instant::now() + FORMER_TIMEOUT;
    while Kernel::open(interface, None).await?.host().tunnel.is_some() && Instant::now() < deadline {
        sleep(MIN_INTERVAL).await;
    }
    guard::lift(interface).await
}

impl State {
    async fn apply(&mut self, routing: Routing) {
        let addresses = [&routing.addresses[..], &self.coming].concat();
        let dirty = std::mem::take(&mut self.dirty) || addresses != self.addresses;
        self.addresses = addresses;
        if let Some(interface) = &mut self.interface {
            let refreshed = if dirty { interface.guard.kernel.refresh(&self.addresses).await } else { Ok(()) };
            self.dirty = refreshed.is_err();
            let Outcome { plan, mut warnings } = interface.follow(&routing).await;
            let unread = refreshed.err().map(|error| format!("cannot read the kernel's routes: {error}"));
            warnings.extend(unread.map(|message| Warning::new(WarningKind::Kernel, message)));
            let report = RouteReport { warnings, retired: plan.retired, inherited: interface.guard.guards.inherited() };
            report.news(&self.report).iter().for_each(|news| tracing::warn!("{news}"));
            self.report = report;
            self.control.set_host_routes(HostRoutes { spared: plan.spared, next_hops: plan.next_hops });
        }
        let up = routing.peers.iter().filter(|(_, peer)| peer.up).map(|(name, _)| name.clone());
        self.hook.update(&self.on_change, up.collect());
        let learned = routing.peers.into_iter().map(|(name, peer)| (name, peer.learned));
        self.learned.set(Learned { peers: learned.filter(|(_, routes)| !routes.is_empty()).collect() });
    }
}

impl RouteReport {
    /// What the operator should hear, of all that has changed since `before`.
    pub fn news(&self, before: &Self) -> Vec<String> {
        let known: HashSet<_> = before.warnings.iter().map(|warning| &warning.message).collect();
        let warnings = self.warnings.iter().map(|warning| &warning.message).filter(|message| !known.contains(message));
        let retired: Vec<_> =
            self.retired.iter().filter(|network| before.retired.binary_search(network).is_err()).collect();
        let retired = (!retired.is_empty()).then(|| show::retired(&retired));
        let inherited =
            (!self.inherited.is_empty() && before.inherited.is_empty()).then(|| show::inherited(&self.inherited));
        warnings.cloned().chain(retired).chain(inherited).collect()
    }
}
