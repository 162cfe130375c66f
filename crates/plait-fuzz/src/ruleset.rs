//! What `plait doctor` reads from nft and iptables-save.

use plait::firewall::{
    iptables, nft,
    ruleset::{End, Packet},
};

pub fn ruleset(input: &[u8]) {
    let end = |interface: &str, network: &str| End {
        interfaces: vec![interface.into()],
        networks: vec![network.parse().unwrap()],
    };
    let (from, to) = (end("plait0", "10.20.0.0/16"), end("lan0", "192.168.1.0/24"));
    let crossing = Packet { is_ipv4: true, is_new: true, from, to, port: None };
    let call = Packet { from: End::default(), to: End::default(), port: Some(("udp", 7443)), ..crossing };
    let mut tables = serde_json::from_slice(input).map_or(Vec::new(), |listing| nft::tables(&listing));
    tables.push(iptables::filter_table(&String::from_utf8_lossy(input)));
    for table in &tables {
        for chain in table.hooked("forward").chain(table.hooked("input")) {
            for packet in [&crossing, &crossing.reversed(false), &call] {
                table.may_pass(chain, packet);
            }
        }
    }
}

pub fn ruleset_seeds() -> Vec<Vec<u8>> {
    let saved = "*filter\n:INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n:OPEN - [0:0]\n-A FORWARD ! -i wan+ -s 10.0.0.0/8 -g OPEN\n\
        -A OPEN -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A INPUT -p udp --dports 53,7000:8000 -j OPEN\nCOMMIT\n";
    vec![saved.into(), include_str!("ruleset.json").into()]
}
