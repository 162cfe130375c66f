//! Seeded mutations of everything that arrives from outside, and folders as a kill leaves them.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use plait_pki::{Error, Token};
use serde_json::Value;

use crate::admission::files;
use crate::network::{Network, name};

fn mutate(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let (mut bytes, at) = (bytes.to_vec(), rng.usize(..bytes.len()));
    match rng.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, rng.u8(..)),
        2 => drop(bytes.remove(at)),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
    bytes
}

fn mutate_field<T: serde::de::DeserializeOwned>(
    rng: &mut Rng,
    original: &impl serde::Serialize,
    pointers: &[&str],
) -> T {
    let mut value = serde_json::to_value(original).unwrap();
    let field = value.pointer_mut(rng.choice(pointers).unwrap()).unwrap();
    *field =
        Value::from(BASE64_STANDARD.encode(mutate(rng, &BASE64_STANDARD.decode(field.as_str().unwrap()).unwrap())));
    serde_json::from_value(value).unwrap()
}

#[test]
fn no_altered_token_or_certificate_is_accepted() {
    let (network, mut rng) = (Network::new(), Rng::with_seed(1));
    let (token, office) = (network.invite("north", false).unwrap().reveal(), network.admit("office").load().unwrap());
    let cloud = network.cloud.load().unwrap();
    for _ in 0..3000 {
        if let Ok(parsed) = String::from_utf8_lossy(&mutate(&mut rng, token.as_bytes())).parse::<Token>() {
            assert_eq!(parsed.reveal(), token, "only separators may be added");
        }
        let altered = mutate(&mut rng, office.certificate().der());
        assert!(cloud.identify(Some(&[altered.into()]), network.now).is_err());
    }
}

#[test]
fn altered_requests_grants_and_documents_do_no_harm() {
    let (network, mut rng) = (Network::new(), Rng::with_seed(2));
    let (office, token) = (network.store("office"), network.invite("office", false).unwrap());
    let grant = network.enrol(&office, &token).unwrap();
    let (join, before) = (office.join_request(&token, &[name("ops")]).unwrap(), office.load().unwrap());
    for _ in 0..200 {
        let request = mutate_field(&mut rng, &join, &["/request/site", "/request/channels/ops"]);
        // Some bytes of a request are outside its signature, and harmless.
        assert!(matches!(network.cloud.authority().enrol(&request, network.now), Ok(_) | Err(Error::Refused(_))));
        let signed = ["/site", "/channels/0", "/table/payload", "/table/signature", "/revocations/0/payload"];
        assert!(office.install(&mutate_field(&mut rng, &grant, &signed), network.now).is_err());
        assert!(office.finish_join(&token, &mutate_field(&mut rng, &grant, &["/roots/0"]), network.now).is_err());
    }
    assert!(office.load().unwrap().certificates().eq(before.certificates()));
}

#[test]
fn an_init_or_a_join_killed_before_its_last_write_can_be_repeated() {
    let network = Network::new();
    fs::remove_file(network.cloud.folder().join("site.json")).unwrap();
    fs::write(network.cloud.folder().join("site.json.draft"), "{\"vers").unwrap();
    let ca = fs::read(network.cloud.folder().join("keys/ca.key")).unwrap();
    network.cloud.init(&name("cloud"), &network.policy, network.now).unwrap();
    assert_eq!(fs::read(network.cloud.folder().join("keys/ca.key")).unwrap(), ca);

    let (office, token) = (network.store("office"), network.invite("office", false).unwrap());
    network.enrol(&office, &token).unwrap();
    fs::remove_file(office.folder().join("site.json")).unwrap();
    network.enrol(&office, &token).unwrap();
    network.link(&office, "cloud", &network.cloud).unwrap();
}

#[test]
fn a_revocation_killed_between_its_two_writes_holds() {
    let network = Network::new();
    let (office, members) = (network.admit("office"), network.cloud.folder().join("members.json"));
    let before = fs::read(&members).unwrap();
    network.revoke("office", None);
    fs::write(&members, before).unwrap();
    assert!(network.renew(&office).is_err());
    assert_eq!(network.cloud.authority().members(network.now).unwrap()[0].state, plait_pki::MemberState::Revoked);
}

#[test]
fn a_damaged_or_missing_file_is_named_and_never_taken_for_empty() {
    let network = Network::new();
    for path in files(network.cloud.folder()) {
        let whole = fs::read(&path).unwrap();
        let open = || network.cloud.load().and_then(|_| network.cloud.authority().members(network.now));
        fs::write(&path, &whole[..whole.len() / 2]).unwrap();
        assert!(matches!(open(), Err(Error::Damaged { path: named, .. }) if named == path), "{path:?}");
        fs::remove_file(&path).unwrap();
        assert!(open().is_err(), "{path:?}");
        fs::write(&path, whole).unwrap();
    }
}
