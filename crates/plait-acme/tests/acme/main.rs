//! The client against a scripted CA on loopback. The proxy's tests run it against Pebble, challenges included.

mod ca;
mod orders;
mod store;

use std::sync::Arc;
use std::time::Duration;

use plait_acme::{Client, Settings, Store};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;

fn client(store: impl Store + 'static) -> Arc<Client> {
    Client::new(Box::new(store), Box::new(|key| any_supported_type(key).map_err(|error| error.to_string()))).into()
}

fn settings(directory: &str, names: &[&str]) -> Settings {
    toml::from_str(&format!("names = {names:?}\nagree = true\ndirectory = '{directory}'")).unwrap()
}

async fn eventually(what: &str, check: impl Fn() -> bool) {
    let wait = async {
        while !check() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}
