//! Follows the control plane's routes: into the kernel, to `on_change`, and onto the disk.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use ipnet::IpNet;
use plait_control::{Control, routing::Routing};
use plait_pki::files;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::{hook::Hook, kernel::Kernel};
use crate::config::Config;

/// A network manager makes its changes in a burst; this lets it finish, and bounds the cost of a fight with one.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// The least time between two passes, so that a hub's peers are dealt with in batches when they all come at once.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const LEARNED_FILE: &str = "learned.json";

/// `None` once stopped.
#[derive(Clone)]
pub struct Router(Arc<Mutex<Option<State>>>);

struct State {
    control: Control,
    changes: watch::Receiver<()>,
    /// `None` on a site with no interface.
    kernel: Option<Kernel>,
    addresses: Vec<IpNet>,
    /// Whether the kernel may have other than what this site gave it.
    dirty: bool,
    warnings: Vec<String>,
    hook: Hook,
    on_change: Vec<String>,
    learned: watch::Sender<Learned>,
}

/// The routes that each peer has announced. They are stored so that they are `unreachable`, not forgotten, at the next start.
type Learned = BTreeMap<String, Vec<IpNet>>;

#[derive(Serialize, Deserialize)]
struct LearnedFile {
    version: u32,
    peers: Learned,
}

/// Peers announce their routes again on every link, so a file that cannot be read is no loss.
pub fn load_learned(state: &Path) -> Learned {
    let stored = fs::read(state.join(LEARNED_FILE)).ok();
    stored.and_then(|json| serde_json::from_slice::<LearnedFile>(&json).ok()).map(|file| file.peers).unwrap_or_default()
}

impl Router {
    /// `index` is the interface's, if there is one.
    pub async fn start(control: Control, config: &Config, index: Option<u32>, folder: &Path) -> Result<Self> {
        let site = &config.site;
        let (mut kernel, mut events) = (None, stream::pending().boxed());
        if let Some((name, index)) = site.interface.as_deref().zip(index) {
            let context = || format!("cannot set up the interface {name}");
            let opened = Kernel::open(name, index, site.listen.map(|at| at.port())).await.with_context(context)?;
            events = opened.monitor().with_context(context)?.boxed();
            kernel = Some(opened);
        }
        let (changes, learned) = (control.watch_routing(), watch::Sender::new(load_learned(folder)));
        tokio::spawn(store(folder.join(LEARNED_FILE), learned.subscribe()));
        let router = Self(Arc::new(Mutex::new(Some(State {
            control,
            changes: changes.clone(),
            kernel,
            addresses: Vec::new(),
            dirty: true,
            warnings: Vec::new(),
            hook: Hook::start(site.name.to_string()),
            on_change: Vec::new(),
            learned,
        }))));
        router.reload(config).await;
        tokio::spawn(router.clone().follow(changes, events));
        Ok(router)
    }

    pub async fn reload(&self, config: &Config) {
        self.reconcile(|state| {
            (state.addresses, state.on_change) = (config.site.address.clone(), config.site.on_change.clone());
            state.dirty = true;
        })
        .await;
    }

    /// Returns once the kernel has the control plane's present routes, with what could not be done.
    pub async fn sync(&self) -> Vec<String> {
        self.reconcile(|_| ()).await
    }

    /// With `clean`, removes every route and rule.
    pub async fn stop(&self, clean: bool) {
        let Some(State { kernel, hook, .. }) = self.0.lock().await.take() else { return };
        if let Some(mut kernel) = kernel.filter(|_| clean) {
            _ = kernel.refresh(&[]).await;
            kernel.apply(&Routing::default()).await.iter().for_each(|fault| tracing::warn!("{fault}"));
        }
        hook.stop().await;
    }

    async fn follow(self, mut changes: watch::Receiver<()>, mut events: impl Stream<Item = ()> + Unpin) {
        let mut debounce = std::pin::pin!(sleep(DEBOUNCE));
        let mut dirty = false;
        loop {
            tokio::select! {
                Ok(()) = changes.changed() => {
                    self.sync().await;
                    sleep(MIN_INTERVAL).await;
                }
                Some(()) = events.next(), if !dirty => {
                    dirty = true;
                    debounce.set(sleep(DEBOUNCE));
                }
                () = &mut debounce, if dirty => {
                    while let Some(Some(())) = events.next().now_or_never() {}
                    self.reconcile(|state| state.dirty = std::mem::take(&mut dirty)).await;
                }
                else => return,
            }
        }
    }

    async fn reconcile(&self, change: impl FnOnce(&mut State)) -> Vec<String> {
        let mut state = self.0.lock().await;
        let Some(state) = state.as_mut() else { return Vec::new() };
        change(state);
        if state.dirty || state.changes.has_changed().unwrap_or_default() {
            state.changes.mark_unchanged();
            state.apply(state.control.routing()).await;
        }
        state.warnings.clone()
    }
}

impl State {
    async fn apply(&mut self, routing: Routing) {
        let dirty = std::mem::take(&mut self.dirty);
        if let Some(kernel) = &mut self.kernel {
            let refreshed = if dirty { kernel.refresh(&self.addresses).await } else { Ok(()) };
            self.dirty = refreshed.is_err();
            let mut warnings = kernel.apply(&routing).await;
            warnings.extend(refreshed.err().map(|error| format!("cannot read the kernel's routes: {error}")));
            warnings.iter().filter(|warning| !self.warnings.contains(warning)).for_each(|new| tracing::warn!("{new}"));
            self.warnings = warnings;
        }
        let up = routing.peers.iter().filter(|(_, peer)| peer.up).map(|(name, _)| name.clone());
        self.hook.update(&self.on_change, up.collect());
        let learned = routing.peers.into_iter().map(|(name, peer)| (name, peer.learned));
        let learned: Learned = learned.filter(|(_, routes)| !routes.is_empty()).collect();
        if *self.learned.borrow() != learned {
            self.learned.send_replace(learned);
        }
    }
}

/// Apart from the router, so that a slow disk delays no route.
async fn store(path: PathBuf, mut learned: watch::Receiver<Learned>) {
    while learned.changed().await.is_ok() {
        let (file, path) = (LearnedFile { version: 1, peers: learned.borrow_and_update().clone() }, path.clone());
        let write = move || files::replace(&path, &serde_json::to_vec(&file)?, 0o644);
        if let Ok(Err(error)) = spawn_blocking(write).await {
            tracing::warn!("cannot store the learnt routes in {LEARNED_FILE}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_learnt_routes_are_read_and_a_damaged_file_is_no_obstacle() {
        let folder = tempfile::tempdir().unwrap();
        let loaded =
            |json: &str| fs::write(folder.path().join(LEARNED_FILE), json).map(|()| load_learned(folder.path()));
        let learned = loaded(r#"{"version":1,"peers":{"cloud":["10.3.0.0/16"]}}"#).unwrap();
        assert_eq!(learned["cloud"], ["10.3.0.0/16".parse::<IpNet>().unwrap()]);
        assert!(loaded("{").unwrap().is_empty());
    }
}
