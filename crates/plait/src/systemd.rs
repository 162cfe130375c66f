//! What systemd is told. Outside a unit of `Type=notify`, all this does nothing.

use std::{convert::Infallible, env, process, time::Duration};

use sd_notify::NotifyState;

pub fn is_supervised() -> bool {
    env::var_os("NOTIFY_SOCKET").is_some()
}

/// From here on, systemd listens to that process and not to this one.
pub fn hand_over_to(process: u32) {
    notify(&[NotifyState::Watchdog, NotifyState::MainPid(process)]);
}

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
    // A successor has no `WATCHDOG_PID`, since its number was not known before it started.
    let is_ours = env::var("WATCHDOG_PID").ok().is_none_or(|pid| pid.parse() == Ok(process::id()));
    let interval =
        env::var("WATCHDOG_USEC").ok().and_then(|text| text.parse().ok()).filter(|usec| is_ours && *usec > 0);
    let Some(microseconds) = interval else { return std::future::pending().await };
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
