use std::path::Path;

use ipnet::IpNet;
use plait_core::api::{Bind, Transport};
use plait_core::policy::table::Table;
use plait_core::units::Rate;
use plait_crypto::Cipher;
use plait_pki::Name;

use super::edit::Draft;
use super::values::PathRate;
use super::*;

/// Every key of the first release, which every later one must accept. Add to it; never change it.
const EVERY_KEY: &str = include_str!("every_key.toml");

fn source(text: &str) -> Source {
    Source::new(Path::new("/etc/plait/plait.toml"), text.to_owned())
}

fn network(text: &str) -> IpNet {
    text.parse().unwrap()
}

#[test]
fn every_key_is_read() {
    let Contents { config: Some(config), proxies, .. } = source(EVERY_KEY).contents().unwrap() else {
        panic!("no site")
    };
    let Config { site, peers, services, forwards, shares, engine, .. } = &config;
    assert_eq!(site.address, [network("10.213.0.1/16"), network("fd00::1/64")]);
    assert_eq!(
        (site.workers, site.offload, site.transit, site.rate),
        (Some(2), false, true, Some(Rate(1_000_000_000)))
    );
    assert_eq!(
        [site.rekey_after, site.failback_after, site.cert_lifetime].map(|time| time.as_secs()),
        [300, 20, 2_592_000]
    );
    assert_eq!(site.on_change, ["/etc/plait/hooks/notify", "--quiet"]);
    let [main, lte] = &peers[0].paths[..] else { panic!("not two paths") };
    assert_eq!(main.rate, PathRate { up: Some(Rate(20_000_000)), down: Some(Rate(100_000_000)) });
    assert_eq!((&main.bind, main.transport), (&Some(Bind::Interface("eth1".into())), Transport::Udp));
    assert_eq!((lte.transport, lte.metered, lte.rate), (Transport::Tcp, true, PathRate::default()));
    assert_eq!(
        (&*forwards[0].to.peer, &*forwards[0].to.service, &services[0].allow[0]),
        ("office", "git", &"office".parse().unwrap())
    );
    assert_eq!((&*shares[0].dir, engine.reserve_cores, &engine.backend), (Path::new("/etc/plait/backups"), 1, &None));
    assert_eq!(proxies[0].certs[0].cert, Path::new("/etc/plait/fullchain.pem"));
    let acme = proxies[1].acme.as_ref().unwrap();
    assert_eq!(
        (acme.names.to_string(), acme.directory_ca.clone()),
        ("a.test".into(), Some("/etc/plait/ca.pem".into()))
    );
    assert_eq!(config.policy().channels.iter().map(Name::as_str).collect::<Vec<_>>(), ["sync", "data"]);
    let as_on_the_wire = toml::from_str::<toml::Table>(EVERY_KEY).unwrap()["channel"].clone().try_into::<Table>();
    assert_eq!(config.table, Some(as_on_the_wire.unwrap()));
}

#[test]
fn a_name_is_all_that_a_site_needs() {
    let site = source("[site]\nname = 'a'").config().unwrap().site;
    assert_eq!((site.interface.as_deref(), site.listen, site.workers), (Some("plait0"), None, None));
    assert_eq!((site.min_cipher, site.offload, site.transit), (Cipher::Aes128Gcm, true, false));
    assert_eq!([site.rekey_after, site.failback_after].map(|time| time.as_secs()), [600, 10]);
    assert_eq!([site.cert_lifetime, site.renew_grace].map(|time| time.as_secs()), [90 * 86_400; 2]);
    assert_eq!(source("[site]\nname = 'a'\ninterface = false").config().unwrap().site.interface, None);
}

#[test]
fn a_file_means_the_same_however_it_was_typed_and_saved() {
    let retyped = [
        ("aes-256-gcm", "AES-256-GCM"),
        ("20mbit", "20 MBit"),
        ("\"5m\"", "\" 5 M\""),
        ("tcp/5432", " TCP/5432 "),
        ("\"udp\"", "\"UDP\""),
        ("\"auto\"", "\"Auto\""),
        ("office.example.com:7443", " Office.Example.COM:7443"),
        ("\"10.20.0.0/16\"", "\" 10.20.0.0/16 \""),
        ("\"10.213.0.2/32\"", "\"10.213.0.2\""),
        ("name = \"cloud\"", "name = \" cloud \""),
        ("name = \"sync\"", "name = \"sync \""),
        ("\n", " \t\r\n"),
    ];
    let text = retyped.into_iter().fold(format!("\u{feff}{EVERY_KEY}"), |text, (from, to)| {
        assert!(text.contains(from), "{from}");
        text.replace(from, to)
    });
    assert_eq!(source(&text).config().unwrap(), source(EVERY_KEY).config().unwrap());
}

/// Each case changes the first occurrence of some text, and gives words that the error must have. The error must point
/// at the line of the last `#!`, or else at the changed one.
#[test]
fn each_mistake_is_named_and_pointed_at() {
    for (from, to, words) in [
        ("priority = 1", "priorty = 1", "did you mean `priority`"),
        ("rekey_after", "Rekey-After", "did you mean `rekey_after`"),
        ("metered", "zzz", "the keys here are name, endpoint"),
        ("idle_timeout", "idle_time", "did you mean `idle_timeout`"),
        ("lanes = 2", "lanes\u{a0}= 2", "U+00A0"),
        ("\"plait1\"", "“plait1”", "U+201C"),
        ("[[service]]", "[[services]]", "did you mean `service`"),
        ("[[forward]]", "[forward]", "double brackets"),
        ("[engine]", "[[engine]]", "written [engine]"),
        ("name = \"cloud\"", "name = cloud", "quot"),
        ("name = \"cloud\"", "name = \"my cloud\"", "is not a name"),
        ("[[share]]\nname = \"backups\"", "[[share]]", "missing key `name`"),
        ("[\"10.20.0.0/16\"]", "\"10.20.0.0/16\"", "expected a list"),
        ("\"10.20.0.0/16\"", "\n\"10.20.0.1/16\" #!\n", "write \"10.20.0.0/16\""),
        ("\"10.213.0.1/16\"", "\"10.213.0.0/16\"", "cannot be a site's address"),
        ("\"fd00::1/64\"", "\"10.213.0.1/24\"", "listed twice"),
        ("\"plait1\"", "\"a-name-that-is-too-long\"", "1 to 15 characters"),
        ("\"[::]:7443\"", "\"7443\"", "ADDRESS:PORT"),
        ("\"127.0.0.1:9743\"", "\"127.0.0.1:7443\"", "already listens on [::]:7443"),
        ("cloud.example.com:7443", "2001:db8::1:7443", "HOST:PORT"),
        ("cloud.example.com:7443", "0.0.0.0:7443", "cannot be dialled"),
        ("workers = 2", "workers = 0", "from 1 to"),
        ("offload = false", "offload = \"no\"", "true or false"),
        ("\"5m\"", "\"500ms\"", "from 1s"),
        ("\"1gbit\"", "\"100MB\"", "is not a rate"),
        ("up = ", "upload = ", "unknown key `upload`"),
        ("name = \"office\"", "name = \"cloud\"", "own name"),
        ("name = \"standby\"", "name = \"office\"", "used twice"),
        ("name = \"lte\"", "name = \"main\"", "used twice"),
        ("\"10.213.0.3/32\"", "\"192.168.1.128/25\"", "overlaps 192.168.1.0/24 of office"),
        ("\"10.213.0.2/32\"", "\"10.20.0.0/16\"", "this site's own"),
        ("=192.168.9.0/24", "=192.168.9.0/25", "differ in size"),
        ("=192.168.9.0/24", "=192.168.1.0/24", "of the same site"),
        ("transit = true\nmesh = true", "\nmesh = true #!", "needs `transit = true`"),
        ("hub = true\nendpoint = \"standby.example.com:7443\"", "hub = true", "a hub needs an `endpoint`"),
        ("hub = true\nendpoint = \"standby.example.com:7443\"", "endpoint = \"a.example:1\"", "only a hub"),
        ("]\npreference = 1", "] #!", "office has 192.168.1.0/24 too"),
        ("bind = \"eth1\"", "bind = \"plait1\"", "the tunnel itself"),
        ("transport = \"auto\"", "transport = \"udp\"", "only TCP"),
        ("channels = [\"sync\"]", "channels = [\"synk\"]", "did you mean sync"),
        ("priority = 1", "priority = 8", "0 (first) to 7"),
        ("priority = 1", "priority = -1", "whole number"),
        ("lanes = 2", "lanes = 2000-01-01", "found a date or a time, expected a small whole number"),
        ("lanes = 2", "lanes.up = 2", "found a table"),
        ("lanes = 2", "lanes = 'expected u8'", "found string \"expected u8\""),
        ("\"lte\"]", "\n\"l t e\" #!\n]", "is not a name"),
        ("[[channel]]\nname = \"data\"", "[[channel]]", "needs a `name`"),
        ("tcp/5432", "tcp/70000", "1 to 65535"),
        ("name = \"data\"", "name = \"a/b\"", "is not a name"),
        ("name = \"data\"", "name = \"data\"\nmatch = [\"icmp\"] #!", "no `match`"),
        ("backend = \"auto\"", "backend = \"fastest\"", "fastest"),
        ("office/git", "ofice/git", "did you mean office"),
        ("office/git", "office:git", "SITE/SERVICE"),
    ] {
        let text = EVERY_KEY.replacen(from, to, 1);
        let at = text.rfind("#!").or(EVERY_KEY.find(from)).unwrap();
        let place = format!("plait.toml:{}:", text[..at].matches('\n').count() + 1);
        let error = source(&text).contents().err().unwrap_or_else(|| panic!("{to} passed")).to_string();
        assert!(error.contains(words) && error.contains(&place), "{to}, at {place}\n{error}");
    }
}

#[test]
fn an_error_shows_its_line_but_no_password() {
    let error = source("\u{feff}[site]\r\nname = 'a'\r\n\tofload = true # é\r\n").config().unwrap_err().to_string();
    assert_eq!(
        error,
        "/etc/plait/plait.toml:3:2: unknown key `ofload`: did you mean `offload`?\n 3 |  ofload = true # é\n   |  ^^^^^^"
    );
    for (from, to) in [("http://", "socks5://"), ("proxy = ", "proxi = "), ("3128\"", "3128")] {
        let error = source(&EVERY_KEY.replace(from, to)).config().unwrap_err().to_string();
        assert!(error.contains("user:*") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_limit_is_stated() {
    let paths: String = (0..9).map(|n| format!("[[peer.path]]\nname = 'p{n}'\nendpoint = 'b:1'\n")).collect();
    let error = source(&format!("[site]\nname = 'a'\n[[peer]]\nname = 'b'\n{paths}")).config().unwrap_err().to_string();
    assert!(error.contains(":29:1: there are 9 of these; the limit is 8"), "{error}");
}

#[test]
fn no_damage_to_the_file_panics() {
    let mut rng = fastrand::Rng::with_seed(3);
    let marks: Vec<_> = "\"'[]{}=.,#\n\r\\é\u{feff}0-".chars().collect();
    for _ in 0..400 {
        let mut text: Vec<_> = EVERY_KEY.chars().collect();
        let at = rng.usize(..text.len() - 9);
        text.splice(at..at + rng.usize(..9), rng.choice(&marks).copied());
        if let Err(error) = source(&String::from_iter(text)).contents() {
            assert!(error.to_string().starts_with("/etc/plait/plait.toml:"));
        }
    }
}

#[test]
fn an_edit_changes_nothing_else() {
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let before =
        "[site]\nname = 'a' # us\n\n# bulk\n[[channel]]\nname = 'data'\npriority  = 5 # low\nlanes = 2\n# the end\n";
    let mut draft = Draft::new(&source(&saved(before))).unwrap();
    for (key, value) in [("priority", "3"), ("lanes", ""), ("max_rate", "10%"), ("paths", "[main, lte]")] {
        draft.set_channel("data", key, value).unwrap();
    }
    ["b", "gone", "c"].into_iter().for_each(|name| draft.add_peer(name));
    draft.extend_list(Some("b"), "routes", &[network("10.0.0.0/24"), network("10.0.1.0/24")]).unwrap();
    draft.shorten_list(Some("b"), "routes", |route| route == "10.0.1.0/24").unwrap();
    draft.set_preference("c", 1).unwrap();
    draft.remove_peer("gone").unwrap();
    let after = "[site]\nname = 'a' # us\n\n# bulk\n[[channel]]\nname = 'data'\npriority  = 3 # low\n\
                 max_rate = \"10%\"\npaths = [\"main\", \"lte\"]\n# the end\n\n\
                 [[peer]]\nname = \"b\"\nroutes = [\"10.0.0.0/24\"]\n\n[[peer]]\nname = \"c\"\nroutes = []\npreference = 1\n";
    assert_eq!(draft.text(), saved(after));
}

#[test]
fn tables_written_inline_or_far_apart_are_edited_too() {
    let inline = "peer = []\nchannel = [{ name = 'data' }]\nsite = { name = 'a', listen = '[::]:1' }\n";
    for text in [inline, EVERY_KEY] {
        let mut draft = Draft::new(&source(text)).unwrap();
        draft.add_peer("new");
        draft.add_channel("voice");
        draft.set_channel("voice", "match", "udp/5060, dscp/46").unwrap();
        let (before, after) = (source(text).config().unwrap(), source(&draft.text()).config().unwrap());
        assert_eq!(after.peers.split_last().unwrap().1, before.peers);
        assert_eq!(after.table.unwrap().channel("voice").unwrap().rules.len(), 2);
        draft.remove_channel("voice").unwrap();
        assert_eq!(source(&draft.text()).config().unwrap().table, before.table);
    }
}
