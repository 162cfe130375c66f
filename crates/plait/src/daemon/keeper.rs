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
    /// The value of the last write that has ended, well or not.
    tried: watch::Receiver<T>,
    task: JoinHandle<()>,
}

impl<T: Stored + Clone + PartialEq + Send + Sync + 'static> Keeper<T> {
    /// `stored` is what the disk has.
    pub fn start(folder: Folder, stored: T) -> Self {
        let ((done, tried), (report, fault)) = (watch::channel(stored.clone()), watch::channel(None));
        let (value, changes) = watch::channel(stored);
        Self { value, fault, tried, task: tokio::spawn(keep(folder, changes, done, report)) }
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

    /// Waits until the value is on disk, or else says why it is not. Nothing is written from then until it is set again.
    pub async fn flush(&self) -> Result<(), String> {
        let value = self.value.borrow().clone();
        _ = self.tried.clone().wait_for(|tried| *tried == value).await;
        self.fault().map_or(Ok(()), Err)
    }

    pub async fn stop(self) {
        drop(self.value);
        _ = timeout(STOP_TIMEOUT, self.task).await;
    }
}

async fn keep<T: Stored + Clone + Send + Sync + 'static>(
    folder: Folder,
    mut changes: watch::Receiver<T>,
    tried: watch::Sender<T>,
    fault: watch::Sender<Option<String>>,
) {
    let mut pending = changes.changed().await.is_ok();
    while pending {
        let (value, folder) = (changes.borrow_and_update().clone(), folder.clone());
        let saved = value.clone();
        let error = spawn_blocking(move || saved.save(&folder)).await.ok().and_then(Result::err);
        let message = error.map(|error| format!("{error:#}; it holds in memory, and is tried again"));
        if let Some(message) = message.as_ref().filter(|_| fault.borrow().is_none()) {
            tracing::warn!("{message}");
        }
        let wait = if message.is_some() { RETRY_INTERVAL } else { Duration::MAX };
        fault.send_replace(message);
        tried.send_replace(value);
        pending = !matches!(timeout(wait, changes.changed()).await, Ok(Err(_)));
    }
}
