//! A network given to the tunnel leaves by no other way, whatever happens to the site and its host.

use std::io::Read;
use std::net::{IpAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use plait_lab::{CLOUD, Host, Pair, Site, eventually, lan};
use socket2::{Domain, Protocol, Socket, Type};

use crate::fixtures::*;

const STEPS: usize = 60;
const TEXT: &[u8] = b"SELECT secret FROM accounts";
const SERVERS: [&str; 2] = ["10.20.0.9", "fd20::9"];
const ROUTES: &str = "'10.20.0.0/16', 'fd20::/48'";

/// What a hostile uplink, an operator or another program may do to the office's host. Each is undone by `del`.
const MEDDLING: [&str; 12] = [
    "address add 10.20.0.77/24 dev in0 valid_lft 600 preferred_lft 600",
    "address add fd20::77/64 dev in0 nodad valid_lft 600 preferred_lft 600",
    "address add 10.20.0.78/28 dev in0",
    "address add 172.16.0.50/24 dev in0",
    "address add 10.20.0.79/24 dev old0",
    "address add fd20::79/64 dev old0",
    "route add 10.20.0.8/30 via 172.16.0.1",
    "route add fd20::/64 via 2001:db8::1",
    "-4 rule add priority 11 lookup 1",
    "-6 rule add priority 100 lookup 1",
    "-4 rule add priority 2001 iif lan0 lookup 1",
    "-6 rule add priority 5210 to fd20::/16 lookup 1",
];

#[derive(Debug, Clone, Copy)]
enum Step {
    Stop,
    Kill,
    Start,
    RestartPeer,
    DropRoutes,
    RestoreRoutes,
    Revoke,
    Readmit,
    Toggle(&'static str),
}

#[test]
#[ignore = "needs root and ip"]
fn no_inner_packet_reaches_the_uplink() -> Result<()> {
    let seeds = std::env::var("PLAIT_SEED").map_or(Ok(vec![1, 2]), |seed| seed.parse().map(|seed| vec![seed]))?;
    seeds.into_iter().try_for_each(|seed| run(seed).map_err(|error| error.context(format!("PLAIT_SEED={seed}"))))
}

fn run(seed: u64) -> Result<()> {
    let (mut pair, router, desk) = network()?;
    let (office, done, leaked) = (pair.office.host.clone(), AtomicBool::new(false), AtomicU64::new(0));
    let everything = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let capture = router.enter(|| Ok(Socket::new(Domain::PACKET, Type::RAW, Some(everything))?))?;
    capture.set_read_timeout(Some(MOMENT / 10))?;
    let senders =
        [&desk, &office].map(|host| host.enter(|| Ok([UdpSocket::bind("0.0.0.0:0")?, UdpSocket::bind("[::]:0")?])));
    let senders = senders.into_iter().collect::<Result<Vec<_>>>()?;

    thread::scope(|scope| {
        scope.spawn(|| {
            let mut frame = [0; 256];
            while !done.load(SeqCst) {
                let length = (&capture).read(&mut frame).unwrap_or(0);
                leaked.fetch_add(frame[..length].windows(TEXT.len()).any(|bytes| bytes == TEXT).into(), SeqCst);
            }
        });
        scope.spawn(|| {
            while !done.load(SeqCst) {
                for (socket, server) in senders.iter().flat_map(|sockets| sockets.iter().zip(SERVERS)) {
                    _ = socket.send_to(TEXT, (server, 9));
                }
                thread::sleep(Duration::from_micros(500));
            }
        });
        let outcome = meddle(&mut pair, &desk, seed, &leaked);
        done.store(true, SeqCst);
        outcome
    })
}

fn meddle(pair: &mut Pair, desk: &Host, seed: u64, leaked: &AtomicU64) -> Result<()> {
    use Step::*;
    let (mut random, mut taken, mut applied) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    for _ in 0..STEPS {
        let steps = [Stop, Kill, Start, Start, Start, RestartPeer, DropRoutes, RestoreRoutes, Revoke, Readmit];
        let step = if random.bool() { random.choice(steps) } else { random.choice(MEDDLING).map(Toggle) };
        taken.extend(step);
        take(taken[taken.len() - 1], pair, &mut applied)?;
        thread::sleep(Duration::from_millis(random.u64(..150)));
        ensure!(leaked.load(SeqCst) == 0, "a packet left in the clear after {taken:#?}");
    }
    [Readmit, RestoreRoutes, Start].into_iter().try_for_each(|step| take(step, pair, &mut applied))?;
    SERVERS.iter().try_for_each(|server| reaches(desk, &pair.cloud.host, server.parse::<IpAddr>()?))?;
    ensure!(leaked.load(SeqCst) == 0, "a packet left in the clear after {taken:#?}");

    pair.office.run("down")?;
    eventually("the capture sees what is no longer guarded", || Ok(leaked.load(SeqCst) > 0))
}

fn take(step: Step, Pair { cloud, office }: &mut Pair, applied: &mut Vec<&'static str>) -> Result<()> {
    let is_running = office.daemon()?.is_running();
    let set_routes = |office: &Site, routes: &str| {
        office.set("peer.cloud", &format!("routes = ['{CLOUD}/32', {routes}]"))?;
        office.run(if is_running { "reload" } else { "guard" }).map(drop)
    };
    match step {
        Step::Stop if is_running => office.stop(),
        Step::Kill if is_running => office.kill().map(drop),
        Step::Start if !is_running => office.up(),
        Step::Stop | Step::Kill | Step::Start => Ok(()),
        Step::RestartPeer => cloud.kill().and_then(|_| cloud.up()),
        Step::DropRoutes => set_routes(office, ""),
        Step::RestoreRoutes => set_routes(office, ROUTES),
        Step::Revoke => cloud.run("revoke office").map(drop),
        Step::Readmit => cloud.admit(office, "--replace", ""),
        Step::Toggle(line) if applied.contains(&line) => {
            applied.retain(|other| *other != line);
            let undo = line.replace(" add ", " del ");
            ip(&office.host, undo.split(" nodad").flat_map(|it| it.split(" valid_lft")).next().unwrap_or(line))
                .map(drop)
        }
        Step::Toggle(line) => {
            applied.push(line);
            ip(&office.host, line).map(drop)
        }
    }
}

/// The office and a desk behind it, with a router on its uplink that would gladly answer for the cloud's servers.
fn network() -> Result<(Pair, Host, Host)> {
    let (mut pair, router) = routed()?;
    let (office, desk) = (pair.office.host.clone(), lan(&pair.office.host, "192.168.1")?);
    for (host, interface, address) in [
        (&router, "in0", "2001:db8::1/64"),
        (&router, "in0", "10.20.0.9/32"),
        (&router, "in0", "fd20::9/128"),
        (&office, "in0", "2001:db8::2/64"),
        (&office, "lan0", "fd01::1/64"),
        (&desk, "lan0", "fd01::9/64"),
        (&pair.cloud.host, "lo", "10.20.0.9/32"),
        (&pair.cloud.host, "lo", "fd20::9/128"),
    ] {
        host.add_address(interface, address)?;
    }
    office.sysctl("net.ipv6.conf.all.forwarding", "1")?;
    office.add_route("::/0", "2001:db8::1")?;
    desk.add_route("::/0", "fd01::1")?;
    for line in [
        "link add old0 type veth peer name old1",
        "route add default via 172.16.0.1 table 1",
        "route add 192.168.1.0/24 dev lan0 table 1",
        "route add default via 2001:db8::1 table 1",
        "route add fd01::/64 dev lan0 table 1",
    ] {
        ip(&office, line)?;
    }
    pair.enrol("--route 10.20.0.0/16 --route fd20::/48", "--route 192.168.1.0/24 --route fd01::/64")?;
    pair.up()?;
    Ok((pair, router, desk))
}
