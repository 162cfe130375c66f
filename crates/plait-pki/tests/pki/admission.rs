use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use plait_core::api::Features;
use plait_pki::{Certificate, Error, InvalidToken, MemberState, Refusal, Token};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::network::{DAY, Network, SECOND, name, refusal};

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn a_new_member_gets_a_key_and_a_certificate_for_each_channel() {
    let network = Network::new();
    let (store, token) = (network.store("office"), network.invite("office", false).unwrap());
    assert_eq!(network.enrol(&store, &token).unwrap().welcome["for"], "office");
    let office = store.load().unwrap();
    let uris: Vec<_> = office.certificates().map(|held| held.identity().to_string()).collect();
    let site = format!("spiffe://{}/site/office", office.network());
    assert_eq!(uris, [site.clone(), format!("{site}/channel/data"), format!("{site}/channel/ops")]);
    assert_eq!((office.certificate().issued(), office.certificate().lifetime()), (network.now, 90 * DAY));
    assert_eq!(office.table().unwrap().body(&Features::default()).unwrap(), b"first");
    assert!(office.joined_with(&token) && !office.is_authority());
    assert!(matches!(store.authority().members(network.now), Err(Error::NotAuthority(_))));

    let all = [files(store.folder()), files(network.cloud.folder())].concat();
    let keys = all.iter().filter_map(|path| fs::read_to_string(path).ok().filter(|text| text.contains("PRIVATE KEY")));
    assert_eq!(keys.collect::<std::collections::BTreeSet<_>>().len(), 3 + 4);
    assert!(all.iter().all(|path| path.metadata().unwrap().permissions().mode() & 0o777 == 0o600));

    let request = serde_json::to_value(store.join_request(&token, &[]).unwrap()).unwrap();
    let secret = request["secret"].as_str().unwrap();
    assert!(all.iter().all(|path| !fs::read_to_string(path).unwrap().contains(secret)));
    assert!(format!("{token:?}").contains("(secret)"));
}

#[test]
fn a_token_serves_one_key_and_expires() {
    let mut network = Network::new();
    let [spare, token, late] = ["office", "office", "late"].map(|site| network.invite(site, false).unwrap());
    let office = network.store("office");
    network.cloud.authority().enrol(&office.join_request(&token, &[]).unwrap(), network.now).unwrap();
    assert!(matches!(office.load(), Err(Error::NotEnrolled(_))), "the answer was lost");
    assert_eq!(refusal(network.enrol(&network.store("thief"), &token)), Refusal::TokenSpent);
    assert_eq!(refusal(network.enrol(&network.store("thief"), &spare)), Refusal::UnknownToken);

    network.pass(DAY + SECOND);
    network.enrol(&office, &token).unwrap();
    assert!(matches!(refusal(network.enrol(&network.store("late"), &late)), Refusal::TokenExpired(_)));
    let states: Vec<_> = network.cloud.authority().members(network.now).unwrap().iter().map(|m| m.state).collect();
    assert_eq!(states, [MemberState::InvitationExpired, MemberState::Active]);
    network.enrol(&network.store("late"), &network.invite("late", false).unwrap()).unwrap();
}

#[test]
fn of_many_who_race_for_one_token_exactly_one_wins() {
    let network = Network::new();
    let token = network.invite("office", false).unwrap();
    let (network, token) = (&network, &token);
    let outcomes = thread::scope(|scope| {
        let racers = [0, 1, 2, 3, 4, 5].map(|n| {
            scope.spawn(move || {
                network.invite(&format!("other{n}"), false).unwrap();
                network.enrol(&network.store(&format!("racer{n}")), token).is_ok()
            })
        });
        racers.map(|racer| racer.join().unwrap())
    });
    assert_eq!(outcomes.iter().filter(|won| **won).count(), 1);
    assert_eq!(network.cloud.authority().members(network.now).unwrap().len(), 7, "no write was lost");
}

#[test]
fn a_request_cannot_choose_its_name_or_become_a_ca() {
    let network = Network::new();
    let token = network.invite("office", false).unwrap();
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.subject_alt_names = vec![rcgen::SanType::URI("spiffe://x/site/cloud".try_into().unwrap())];
    let enrol = |algorithm| {
        let greedy = params.serialize_request(&rcgen::KeyPair::generate_for(algorithm).unwrap()).unwrap();
        let mut join = serde_json::to_value(network.store("office").join_request(&token, &[]).unwrap()).unwrap();
        join["request"]["site"] = BASE64_STANDARD.encode(greedy.der()).into();
        network.cloud.authority().enrol(&serde_json::from_value(join).unwrap(), network.now)
    };
    assert_eq!(refusal(enrol(&rcgen::PKCS_ED25519)), Refusal::Malformed("certificate request"));

    let grant = serde_json::to_value(enrol(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().1).unwrap();
    let der = BASE64_STANDARD.decode(grant["site"].as_str().unwrap()).unwrap();
    assert_eq!(Certificate::from_der(&der).unwrap().identity().site, name("office"));
    assert!(!X509Certificate::from_der(&der).unwrap().1.is_ca());
}

#[test]
fn a_folder_holds_one_site_and_no_key_is_overwritten() {
    let (network, other) = (Network::new(), Network::new());
    let office = network.admit("office");
    let contents = |folder| files(folder).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>();
    let before = (contents(network.cloud.folder()), contents(office.folder()));
    network.cloud.init(&name("cloud"), &network.policy, network.now + DAY).unwrap();
    for conflict in [
        network.cloud.init(&name("hub"), &network.policy, network.now).map(drop),
        office.init(&name("office"), &network.policy, network.now).map(drop),
        office.join_request(&other.invite("office", false).unwrap(), &[]).map(drop),
        network.invite("cloud", true).map(drop),
        network.cloud.authority().revoke("cloud", None, network.now),
    ] {
        assert!(matches!(conflict, Err(Error::Conflict(_))), "{conflict:?}");
    }
    assert_eq!((contents(network.cloud.folder()), contents(office.folder())), before);

    network.replace("office", "office");
    network.link(&office, "cloud", &network.cloud).unwrap();
    let keys = before.1.iter().filter(|(_, path)| path.extension().unwrap() == "key");
    assert!(keys.into_iter().all(|(bytes, path)| fs::read(path).unwrap() == *bytes));
}

#[test]
fn a_token_survives_wrapping_and_says_when_it_is_cut() {
    let text = Network::new().invite("office", false).unwrap().reveal();
    let token: Token = format!("\u{feff} {}\r\n  {}\r\n", &text[..70], &text[70..]).parse().unwrap();
    assert_eq!((token.reveal(), &*token.endpoints[0]), (text.clone(), "cloud.example.com:7443"));
    for length in "plait1_".len()..text.len() {
        assert_eq!(text[..length].parse::<Token>().unwrap_err(), InvalidToken::Damaged);
    }
    assert_eq!(text.replace("plait1_", "plait3_").parse::<Token>().unwrap_err(), InvalidToken::TooNew);
    assert_eq!("office".parse::<Token>().unwrap_err(), InvalidToken::NotAToken);
}

#[test]
fn a_token_is_found_in_what_people_paste() {
    let network = Network::new();
    let [text, other] = ["office", "north"].map(|site| network.invite(site, false).unwrap().reveal());
    let (start, end) = text.split_at(70);
    for form in [
        "\"AB\"\r\n",
        "'AB'",
        "`AB`",
        "\u{201c}AB\u{201d}",
        "<AB>",
        "TOKEN=AB\n",
        "$ sudo plait join AB && plait up",
        "{\"token\": \"AB\"},",
        "> A\n> B\n> Regards",
        "A\\\n  B.",
        "A\u{200b}B\u{a0}",
        "run `plait join` with this token. It works once; keep it secret.\nAB\n",
        "AB\nAB",
    ] {
        let pieces = form.split('A').map(|piece| piece.replace('B', end));
        let pasted = Vec::from_iter(pieces).join(start);
        assert_eq!(pasted.parse::<Token>().map(|token| token.reveal()), Ok(text.clone()), "{form}");
    }
    assert_eq!(format!("{}\n{}", *text, *other).parse::<Token>().unwrap_err(), InvalidToken::Several);
    assert_eq!(format!("\"{start}\"").parse::<Token>().unwrap_err(), InvalidToken::Damaged);
}
