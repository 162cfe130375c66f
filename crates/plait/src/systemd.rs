//! What systemd is told. Outside a unit of `Type=notify`, all this does nothing.

use std::{convert::Infallible, time::Duration};

use sd_notify::NotifyState;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

pub fn reloading() {
    let now = NotifyState::monotonic_usec_now();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

pub fn reloaded(applied: bool) {
    notify(&[NotifyState::Ready, NotifyState::Status(if applied { "" } else { "The last reload was refused" })]);
}

pub fn status(text: &str) {
    notify(&[NotifyState::Status(text)]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog for as long as this is polled and `check` returns.
pub async fn watchdog<F: Future<Output = ()>>(check: impl Fn() -> F) -> Infallible {
    let mut microseconds = 0;
    if !sd_notify::watchdog_enabled(false, &mut microseconds) {
        return std::future::pending().await;
    }
    loop {
        check().await;
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(microseconds) / 3).await;
    }
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
