//! Keeps the tunnel's networks off every other way out. The daemon and the commands that run without it share this.
//!
//! `stored` is what outlives a process, `rules` says which routes and rules a plan calls for, and `kernel` makes it so.

mod kernel;
pub mod rules;
pub mod stored;

use std::{io, net::SocketAddr};

use ipnet::IpNet;
use plait_control::{
    name_servers,
    routing::{Guards, Plan, Routing},
};
use plait_sys::netlink::{Host, Netlink, Rules, Target};

pub use self::kernel::Kernel;
use crate::api::{Warning, WarningKind};

pub struct Guard {
    pub kernel: Kernel,
    pub guards: Guards,
}

#[derive(Default)]
pub struct Outcome {
    pub plan: Plan,
    pub warnings: Vec<Warning>,
}

impl Guard {
    /// `index` is the interface's, if this process has made it.
    pub async fn open(interface: &str, index: Option<u32>, mut guards: Guards) -> io::Result<Self> {
        let kernel = Kernel::open(interface, index).await?;
        // In case the disk was full when they came, or the process was killed.
        guards.adopt(kernel.routes().filter(|route| route.target == Target::Unreachable).map(|route| route.network));
        Ok(Self { kernel, guards })
    }

    /// Follows the site's routes and the host's interfaces as they are now. `listen` is where the site takes callers.
    pub async fn follow(&mut self, routing: &Routing, listen: Option<SocketAddr>) -> Outcome {
        self.guards.update(routing, self.kernel.host());
        self.guards.update_lans(routing, self.kernel.host());
        self.enforce(routing, listen).await
    }

    /// Has the kernel guard what is remembered.
    pub async fn enforce(&mut self, routing: &Routing, listen: Option<SocketAddr>) -> Outcome {
        let mut plan = self.guards.plan(routing, self.kernel.host());
        if plan.tunnelled.iter().any(|(network, up)| network.prefix_len() <= 1 && network.addr().is_ipv4() && !up) {
            let mut looking_up = routing.clone();
            looking_up.endpoints.extend(name_servers(&self.guards.guarded()));
            plan.endpoints = self.guards.plan(&looking_up, self.kernel.host()).endpoints;
        }
        let user = rustix::process::geteuid().as_raw();
        let rules = rules::rules(&plan, self.kernel.rules(), listen, user);
        let mut warnings = self.kernel.apply(&rules::routes(&plan), &rules).await;
        let advice = plan.warnings.iter().map(|message| Warning::new(WarningKind::Route, message));
        let earlier =
            rules::earlier(self.kernel.rules()).map(|rule| Warning::new(WarningKind::Rule, rules::blame(rule)));
        warnings.extend(advice.chain(earlier));
        Outcome { plan, warnings }
    }
}

/// Removes every route and rule of an interface, unless it exists, and so is some other site's.
pub async fn lift(interface: &str) -> anyhow::Result<()> {
    let mut kernel = Kernel::open(interface, None).await?;
    if kernel.host().tunnel.is_some() {
        return Ok(());
    }
    first_fault(kernel.apply(&Default::default(), &Default::default()).await)
}

/// Fails if the kernel refused something.
pub fn first_fault(warnings: Vec<Warning>) -> anyhow::Result<()> {
    let fault = warnings.into_iter().find(|warning| warning.kind == WarningKind::Kernel);
    fault.map_or(Ok(()), |fault| Err(anyhow::anyhow!(fault.message)))
}

/// For a command. It starts no thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Reads the host's interfaces and rules, which needs no privilege.
pub fn survey(interface: &str) -> anyhow::Result<(Host, Rules)> {
    block_on(async {
        let netlink = Netlink::open(interface, None)?;
        Ok((netlink.host().await?, netlink.rules().await?))
    })
}

/// What the site would make of this host if it started now, and what `outside` would need for the uplinks' networks.
pub fn foresee(mut guards: Guards, routing: &Routing, host: &Host) -> (Plan, Vec<IpNet>) {
    guards.update(routing, host);
    guards.update_lans(routing, host);
    (guards.plan(routing, host), guards.captured_uplinks(routing, host))
}
