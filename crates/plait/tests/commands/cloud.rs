//! docs/cloud.md, followed step by step against a simulated cloud.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{CLOUD, Host, Pair, cable, eventually, lan, listen};

use crate::PLAIT;

const GUIDE: &str = include_str!("../../../../docs/cloud.md");
const DESK: Ipv4Addr = Ipv4Addr::new(192, 168, 1, 9);
const DATABASE: Ipv4Addr = Ipv4Addr::new(10, 20, 1, 9);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 20, 0, 10);

const ROUTER: &str = "
table ip public {
    chain prerouting { type nat hook prerouting priority dstnat; ip daddr 203.0.113.10 dnat to 10.20.0.10; }
}
table ip source_check {
    chain forward { type filter hook forward priority 0; iifname eth0 ip saddr != 10.20.0.10 drop; }
}
";

fn nft(host: &Host, rules: &str) -> Result<()> {
    let mut command = Command::new("nft");
    command.args(["-f", "-"]);
    host.run_with_input(command, rules).map(drop)
}

/// The address that the server sees the client come from, if it can connect.
fn seen(client: &Host, server: &Host, address: Ipv4Addr, port: u16) -> Result<Option<SocketAddr>> {
    let listener = listen(server, (address, port))?;
    let connected = client.enter(|| Ok(TcpStream::connect_timeout(&(address, port).into(), Duration::from_secs(1))))?;
    Ok(if connected.is_ok() { Some(listener.accept()?.1) } else { None })
}

fn comes_from(client: &Host, server: &Host, address: Ipv4Addr, port: u16, source: Ipv4Addr) -> Result<()> {
    eventually("it connects", || Ok(seen(client, server, address, port)?.is_some_and(|from| from.ip() == source)))
}

#[test]
#[ignore = "needs root and nft"]
fn the_guide_joins_an_office_to_a_cloud() -> Result<()> {
    let blocks: Vec<_> = GUIDE.split("```").filter_map(|block| block.strip_prefix("nft\n")).collect();
    let [masquerade, access] = blocks[..] else { panic!("the guide has other rules than this test knows") };
    let (mut pair, router) = (Pair::apart(PLAIT)?, Host::new("router")?);
    let (gateway, office) = (pair.cloud.host.clone(), pair.office.host.clone());
    cable("wan0", (&router, "203.0.113.10/24"), (&office, "203.0.113.77/24"))?;
    cable("eth0", (&router, "10.20.0.1/24"), (&gateway, "10.20.0.10/24"))?;
    gateway.add_route("0.0.0.0/0", "10.20.0.1")?;
    let (database, desk) = (lan(&router, "10.20.1")?, lan(&office, "192.168.1")?);
    nft(&router, ROUTER)?;

    gateway.sysctl("net.ipv4.ip_forward", "1")?;
    pair.enrol_at("203.0.113.10:7443", "--route 10.20.0.0/16", "--route 192.168.1.0/24", "")?;
    pair.up()?;
    comes_from(&desk, &gateway, CLOUD, 22, DESK)?;
    assert_eq!(seen(&desk, &database, DATABASE, 5432)?, None);

    nft(&gateway, masquerade)?;
    comes_from(&desk, &database, DATABASE, 5432, GATEWAY)?;
    nft(&gateway, "delete table ip plait_nat")?;

    router.add_route("192.168.1.0/24", "10.20.0.10")?;
    assert_eq!(seen(&desk, &database, DATABASE, 5432)?, None, "a route is not enough");
    nft(&router, "delete table ip source_check")?;
    comes_from(&desk, &database, DATABASE, 22, DESK)?;

    nft(&gateway, access)?;
    comes_from(&desk, &database, DATABASE, 5432, DESK)?;
    comes_from(&database, &desk, DESK, 22, DATABASE)?;
    assert_eq!([seen(&desk, &database, DATABASE, 22)?, seen(&desk, &gateway, CLOUD, 22)?], [None, None]);
    eventually("doctor is content", || Ok(pair.cloud.attempt("doctor")?.status.success()))
}
