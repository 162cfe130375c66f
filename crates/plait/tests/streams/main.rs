//! Forwards, copies and the proxy, driven through the `plait` program.

mod acme;
mod copies;
mod forwards;
mod proxy;
mod tokens;
mod web;

const PLAIT: &str = env!("CARGO_BIN_EXE_plait");

/// Checks that a command ended with `status`, and said `message`.
#[track_caller]
fn assert_fails(done: std::process::Output, status: i32, message: &str) {
    let said = String::from_utf8_lossy(&done.stderr);
    assert!(done.status.code() == Some(status) && said.contains(message), "{}: {said}", done.status);
}
