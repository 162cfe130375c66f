use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use plait_acme::{Client, Folder, Managed, State, Store};
use time::Duration;

use crate::ca::Ca;
use crate::{client, eventually, settings};

fn want(client: &Client, ca: &Ca, names: &[&str]) -> Arc<Managed> {
    client.certificate(&settings(&ca.directory(), names), Some(vec![ca.root.clone()])).unwrap()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// A folder, and whether its disk is full.
struct Disk<F>(Folder, F);

impl<F: Fn() -> bool + Send + Sync> Store for Disk<F> {
    fn load(&self) -> io::Result<State> {
        self.0.load()
    }

    fn save(&self, newer: &State) -> io::Result<State> {
        if self.1() { Err(io::Error::other("the disk is full")) } else { self.0.save(newer) }
    }
}

#[tokio::test]
async fn tables_with_the_same_names_share_one_order() {
    let (ca, folder) = (Ca::start().await, tempfile::tempdir().unwrap());
    let client = client(Folder(folder.path().into()));
    let first = want(&client, &ca, &["a.test", "b.test"]);
    assert!(Arc::ptr_eq(&first, &want(&client, &ca, &["B.test.", "a.test"])));
    let second = client.certificate(first.settings(), Some(vec![ca.root.clone(); 2])).unwrap();
    client.run([&first, &second]);
    eventually("both have it", || first.health().is_ok() && second.health().is_ok()).await;
    assert_eq!((ca.orders(), client.is_saved()), (1, true));
}

#[tokio::test]
async fn an_order_waits_for_a_store_that_cannot_be_written() {
    let (ca, folder, is_full) = (Ca::start().await, tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(true)));
    let watched = is_full.clone();
    let client = client(Disk(Folder(folder.path().into()), move || watched.load(Relaxed)));
    let managed = want(&client, &ca, &["a.test"]);
    client.run([&managed]);
    eventually("it has tried twice", || managed.report().failures >= 2).await;
    assert!(managed.health().unwrap_err().contains("the disk is full"));
    assert_eq!((ca.orders(), client.is_saved()), (0, false));
    is_full.store(false, Relaxed);
    eventually("it serves", || managed.health().is_ok()).await;
    assert_eq!((ca.orders(), client.is_saved()), (1, true));
}

#[tokio::test]
async fn a_certificate_that_cannot_be_saved_is_served_and_not_ordered_again() {
    let (ca, folder) = (Ca::start().await, tempfile::tempdir().unwrap());
    let watched = ca.clone();
    let client = client(Disk(Folder(folder.path().into()), move || watched.orders() > 0));
    let managed = want(&client, &ca, &["a.test"]);
    client.run([&managed]);
    eventually("it serves", || managed.health().is_ok()).await;

    let reloaded = client.certificate(managed.settings(), Some(vec![ca.root.clone(); 2])).unwrap();
    client.run([&reloaded]);
    assert!(reloaded.health().is_ok() && reloaded.report().next_order > now() + 50 * 86_400);
    assert_eq!((ca.orders(), client.is_saved()), (1, false));
}

#[tokio::test]
async fn a_rate_limit_is_waited_out() {
    let (ca, folder) = (Ca::start().await, tempfile::tempdir().unwrap());
    let problem = r#"{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many\u001b"}"#;
    ca.replace("new-order", "429 Too Many Requests\r\nRetry-After: 7200", problem);
    let (client, start) = (client(Folder(folder.path().into())), now());
    let managed = want(&client, &ca, &["a.test"]);
    client.run([&managed]);
    eventually("it fails", || managed.report().failures == 1).await;
    assert!(managed.report().next_order >= start + 7200);
    assert!(managed.health().unwrap_err().contains(r"too many\u{1b}"));
}

#[tokio::test]
async fn the_cas_advice_is_taken_and_the_renewal_names_its_predecessor() {
    let (ca, folder) = (Ca::start().await, tempfile::tempdir().unwrap());
    let past = r#"{"suggestedWindow": {"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}}"#;
    ca.replace("advice", "200 OK\r\nRetry-After: 21600", past);
    ca.books.lock().unwrap().lifetime = Duration::seconds(6);
    let client = client(Folder(folder.path().into()));
    let managed = want(&client, &ca, &["a.test"]);
    client.run([&managed]);
    // On a slow machine a renewal may be due before there was time to ask.
    let replaces = || ca.books.lock().unwrap().orders.iter().any(|order| order["replaces"].is_string());
    eventually("a renewal names its predecessor", replaces).await;
    ca.books.lock().unwrap().lifetime = Duration::days(90);
    let is_early = || (now() + 86_400..now() + 2 * 86_400).contains(&managed.report().next_order);
    eventually("the next is brought forward", is_early).await;
}

#[tokio::test]
async fn a_ca_that_answers_nonsense_is_a_failure_with_a_reason() {
    let other = rcgen::generate_simple_self_signed(["a.test".into()]).unwrap().cert.pem();
    let directory = |url| format!(r#"{{"newNonce": "{url}", "newAccount": "{url}", "newOrder": "{url}"}}"#);
    for (page, status, body, reason) in [
        ("directory", "502 Bad Gateway", "<html>".into(), "HTTP 502"),
        ("directory", "200 OK", " ".repeat(300_000), "larger than 256 KiB"),
        ("directory", "200 OK", directory("http://127.0.0.1:1/"), "not plain https"),
        ("directory", "200 OK", directory("not a URL"), "panicked"),
        ("chain", "200 OK", String::new(), "its chain is empty"),
        ("chain", "200 OK", other, "for another key"),
    ] {
        let (ca, folder) = (Ca::start().await, tempfile::tempdir().unwrap());
        ca.replace(page, status, &body);
        let client = client(Folder(folder.path().into()));
        let managed = want(&client, &ca, &["a.test"]);
        client.run([&managed]);
        eventually(reason, || managed.report().failures > 0).await;
        let health = managed.health().unwrap_err();
        assert!(health.contains(reason) && managed.key().is_none(), "{health}");
    }
}

#[tokio::test]
async fn a_ca_that_is_not_trusted_gets_no_order() {
    let (ca, other, folder) = (Ca::start().await, Ca::start().await, tempfile::tempdir().unwrap());
    let client = client(Folder(folder.path().into()));
    let wanted = settings(&ca.directory(), &["a.test"]);
    for roots in [None, Some(vec![other.root.clone()])] {
        let managed = client.certificate(&wanted, roots).unwrap();
        client.run([&managed]);
        eventually("it fails", || managed.report().failures > 0).await;
        let health = managed.health().unwrap_err();
        assert!(health.contains("invalid peer certificate") || health.contains("no root is trusted"), "{health}");
    }
    assert_eq!(ca.orders(), 0);
}
