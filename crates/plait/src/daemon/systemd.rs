//! What systemd is told. Outside a unit of `Type=notify`, all this does nothing.

use std::{convert::Infallible, time::Duration};

use plait_control::Control;
use plait_data::Plane;
use sd_notify::NotifyState;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

pub fn reloading() {
    let now = NotifyState::monotonic_usec_now();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog for as long as both planes answer.
pub async fn watchdog(plane: &Plane, control: &Control) -> Infallible {
    let mut microseconds = 0;
    if !sd_notify::watchdog_enabled(false, &mut microseconds) {
        return std::future::pending().await;
    }
    loop {
        plane.sync().await;
        let peers = control.routing().peers;
        let up = peers.values().filter(|peer| peer.up).count();
        notify(&[NotifyState::Watchdog, NotifyState::Status(&format!("{up} of {} peers up", peers.len()))]);
        tokio::time::sleep(Duration::from_micros(microseconds) / 3).await;
    }
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}
