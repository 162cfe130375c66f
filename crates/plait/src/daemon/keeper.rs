//! Keeps a changing value on disk, apart from whoever changes it, so that a slow or full disk delays no route.

use std::time::Duration;

use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use crate::{folder::Folder, guard::stored::Stored};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long the last write may delay a stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Keeper<T> {
    value: watch::Sender<T>,
    fault: watch::Receiver<Option<String>>,
    task: JoinHandle<()>,
}

impl<T: Stored + Clone + PartialEq + Send + Sync + 'static> Keeper<T> {
    /// `stored` is what the disk has.
    pub fn start(folder: Folder, stored: T) -> Self {
        let ((value, changes), (report, fault)) = (watch::channel(stored), watch::channel(None));
        Self { value, fault, task: tokio::spawn(keep(folder, changes, report)) }
    }

    pub fn set(&self, value: T) {
        if *self.value.borrow() != value {
            self.value.send_replace(value);
        }
    }

    /// Why the value is not on disk.
    pub fn fault(&self) -> Option<String> {
        self.fault.borrow().clone()
    }

    pub async fn stop(self) {
        drop(self.value);
        _ = timeout(STOP_TIMEOUT, self.task).await;
    }
}

async fn keep<T: Stored + Clone + Send + Sync + 'static>(
    folder: Folder,
    mut changes: watch::Receiver<T>,
    fault: watch::Sender<Option<String>>,
) {
    let mut pending = changes.changed().await.is_ok();
    while pending {
        let (value, folder) = (changes.borrow_and_update().clone(), folder.clone());
        let error = spawn_blocking(move || value.save(&folder)).await.ok().and_then(Result::err);
        let message = error.map(|error| format!("{error:#}; it holds in memory, and is tried again"));
        if let Some(message) = message.as_ref().filter(|_| fault.borrow().is_none()) {
            tracing::warn!("{message}");
        }
        let wait = if message.is_some() { RETRY_INTERVAL } else { Duration::MAX };
        fault.send_replace(message);
        pending = !matches!(timeout(wait, changes.changed()).await, Ok(Err(_)));
    }
}
