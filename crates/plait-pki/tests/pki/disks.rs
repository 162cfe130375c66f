//! Disks that refuse writes, and files that people and faults have changed.

use std::fs;

use plait_core::api::Features;
use plait_pki::{Error, MemberState, Store, pem};

use crate::admission::files;
use crate::network::{DAY, Network, name};

/// Makes a file's writes fail, even for root, or work again.
fn block(store: &Store, file: &str, blocked: bool) {
    let draft = store.folder().join(file).with_added_extension("draft");
    if blocked { fs::create_dir(draft) } else { fs::remove_dir(draft) }.unwrap();
}

#[test]
fn what_cannot_be_written_is_obeyed_and_then_stored_in_an_order_that_loads() {
    let mut network = Network::new();
    let [office, north] = ["office", "north"].map(|site| network.admit(site));
    let running = north.clone().with_write_back();
    ["revoked.json", "site.json"].into_iter().for_each(|file| block(&north, file, true));
    network.policy.channels.push(name("voice"));
    network.maintain(b"second");
    network.revoke("office", None);
    let renewed = network.renew(&running).unwrap();
    assert!(renewed.channel_certificate("voice").is_some());
    assert_eq!(renewed.table().unwrap().body(&Features::default()).unwrap(), b"second");
    assert!(network.identify(&running, &office).is_err() && network.identify(&north, &office).is_ok());

    for file in ["revoked.json", "site.json"] {
        assert!(running.revision().unsaved().unwrap().contains(file));
        assert!(north.load().unwrap().channel_certificate("voice").is_none());
        block(&north, file, false);
    }
    assert_eq!(running.revision().unsaved(), None);
    assert!(
        network.identify(&north, &office).is_err() && north.load().unwrap().certificates().eq(renewed.certificates())
    );
}

#[test]
fn an_authority_that_cannot_write_renews_but_spends_no_token() {
    let mut network = Network::new();
    let office = network.admit("office");
    network.now += 2 * DAY;
    let token = network.invite("north", false).unwrap();
    network.cloud = network.cloud.clone().with_write_back();
    block(&network.cloud, "revoked.json", true);
    assert!(network.maintain(b"first"));
    assert_eq!(network.cloud.load().unwrap().certificate().issued(), network.now);
    assert_eq!(network.renew(&office).unwrap().certificate().issued(), network.now);
    assert!(matches!(network.enrol(&network.store("north"), &token), Err(Error::Io { .. })));
    block(&network.cloud, "revoked.json", false);
    network.enrol(&network.store("north"), &token).unwrap();
}

#[test]
fn a_command_and_a_daemon_that_could_not_write_lose_none_of_each_others_revocations() {
    let network = Network::new();
    let (running, _) = (network.cloud.clone().with_write_back(), ["office", "north"].map(|site| network.admit(site)));
    block(&running, "revoked.json", true);
    running.authority().revoke("office", None, network.now).unwrap();
    block(&running, "revoked.json", false);
    network.revoke("north", None);
    assert_eq!(running.revision().unsaved(), None);
    let members = network.cloud.authority().members(network.now).unwrap();
    assert_eq!(Vec::from_iter(members.iter().map(|member| member.state)), [MemberState::Revoked; 2]);
}

#[test]
fn files_that_an_editor_has_saved_read_the_same() {
    let edits: [fn(&str) -> String; 5] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().to_owned(),
        |text| format!("\n {text}\n"),
        |text| text.lines().map(|line| format!("  {line} \n")).collect(),
    ];
    let bundle = |network: Network| fs::read_to_string(network.cloud.folder().join("trust.pem")).unwrap();
    let [first, second] = [Network::new(), Network::new()].map(bundle);
    let both = pem::certificates(&format!("{first}{second}")).unwrap();
    assert_eq!(both.len(), 2);
    for edit in edits {
        assert_eq!(pem::certificates(&(edit(&first) + &edit(&second))).unwrap(), both);
        let network = Network::new();
        let office = network.admit("office");
        for path in [files(office.folder()), files(network.cloud.folder())].concat() {
            fs::write(&path, edit(&fs::read_to_string(&path).unwrap())).unwrap();
        }
        network.renew(&office).unwrap();
    }
}

#[test]
fn a_pem_file_that_cannot_be_read_whole_says_why() {
    let network = Network::new();
    let path = network.cloud.folder().join("trust.pem");
    let good = fs::read_to_string(&path).unwrap();
    let utf16 = "\u{feff}".encode_utf16().chain(good.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for (contents, cause) in [
        (format!("{good}{}", &good[..200]).into_bytes(), "cut short"),
        (format!("{}{good}", &good[3..]).into_bytes(), "cut short"),
        (format!("{good}{}", good.replace("CERTIFICATE", "X509 CRL")).into_bytes(), "not a certificate"),
        (format!("{good}{}", " ".repeat(64 << 10)).into_bytes(), "larger than 64 KiB"),
        (utf16, "not UTF-8"),
    ] {
        fs::write(&path, contents).unwrap();
        let error = network.cloud.load().unwrap_err().to_string();
        assert!(error.contains("trust.pem") && error.contains(cause), "{error}");
    }
}

#[test]
fn joining_again_mends_a_members_damaged_store_but_takes_over_no_other() {
    let (network, other) = (Network::new(), Network::new());
    let office = network.admit("office");
    for damaged in [&["site.json"][..], &["trust.pem"], &["site.json", "trust.pem", "revoked.json", "table.json"]] {
        damaged.iter().for_each(|file| fs::write(office.folder().join(file), b"\0\xff").unwrap());
        if damaged.len() == 1 {
            assert!(other.enrol(&office, &other.invite("office", true).unwrap()).is_err());
        }
        network.replace("office", "office");
        network.link(&office, "cloud", &network.cloud).unwrap();
    }
    ["site.json", "trust.pem"].iter().for_each(|file| fs::write(other.cloud.folder().join(file), "").unwrap());
    assert!(other.cloud.join_request(&network.invite("north", false).unwrap(), &[]).is_err());
}
