//! Tables that require features.

use std::fs;
use std::os::unix::fs::MetadataExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use plait_core::api::Features;
use plait_pki::{Error, Refusal};
use serde_json::Value;

use crate::network::{DAY, Network, name, refusal};

fn teleport() -> Features {
    Features(["teleport".to_owned()].into())
}

fn require_teleport(network: &Network) -> Result<bool, Error> {
    network.cloud.authority().maintain(&network.policy, b"[]", &teleport(), network.now)
}

#[test]
fn only_a_member_that_could_still_link_holds_up_a_change() {
    let mut network = Network::new();
    network.admit("expired");
    network.pass(121 * DAY);
    for site in ["office", "revoked"] {
        network.admit(site);
    }
    network.revoke("revoked", None);
    let token = network.invite("invited", false).unwrap();
    let (members, authority) = (network.cloud.folder().join("members.json"), network.cloud.authority());
    let inode = || fs::metadata(&members).unwrap().ino();
    let before = inode();
    network.policy.channels.push(name("voice"));
    let refused = require_teleport(&network).unwrap_err().to_string();
    assert!(refused.starts_with("office runs a release without teleport"), "{refused}");
    assert!(!authority.record_features("office", Features::supported(), network.now).unwrap());
    assert_eq!(inode(), before, "nothing was written");

    assert!(authority.record_features("office", teleport(), network.now).unwrap());
    assert!(require_teleport(&network).unwrap());
    authority.record_features("office", Features::default(), network.now).unwrap();
    assert!(!require_teleport(&network).unwrap(), "a downgrade does not stop the authority from starting");

    let mut join = network.store("invited").join_request(&token, &[]).unwrap();
    assert_eq!(refusal(authority.enrol(&join, network.now)), Refusal::MissingFeatures(teleport()));
    join.features = teleport();
    authority.enrol(&join, network.now).unwrap();
    assert_eq!(network.cloud.load().unwrap().member_features("invited"), Some(&teleport()));
}

#[test]
fn the_first_release_cannot_read_a_table_that_requires_a_feature_and_nobody_can_strip_that() {
    let network = Network::new();
    let office = network.admit("office");
    network.cloud.authority().record_features("office", teleport(), network.now).unwrap();
    require_teleport(&network).unwrap();
    let document = network.cloud.load().unwrap().table().unwrap().document().clone();
    let mut json = serde_json::to_value(&document).unwrap();
    let payload = BASE64_STANDARD.decode(json["payload"].as_str().unwrap()).unwrap();
    assert!(payload == b"requires teleport\n[]" && serde_json::from_slice::<Value>(&payload).is_err());
    json["payload"] = BASE64_STANDARD.encode("[]").into();
    assert_eq!(
        refusal(office.accept_table(&serde_json::from_value(json).unwrap(), network.now)),
        Refusal::BadSignature
    );

    let stored = |document| {
        office.accept_table(&document, network.now).unwrap();
        let credentials = office.load().unwrap();
        Vec::from_iter(credentials.tables().iter().map(|table| table.body(&Features::default()).map(<[u8]>::to_vec)))
    };
    assert_eq!(stored(document), [Ok(b"first".into()), Err(teleport())]);
    network.maintain(b"third");
    assert_eq!(stored(network.cloud.load().unwrap().table().unwrap().document().clone()), [Ok(b"third".into())]);
}
