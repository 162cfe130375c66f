//! What a hub's peers cost it: `cargo build --release && cargo run --release --example hub -- 5 50 500`, as root.
//!
//! The hub is the real program, in a network namespace. Its peers are real control and data planes with no interface,
//! all in this process. For each number of peers, it prints the hub's memory and idle CPU time; its CPU time for each
//! packet that it sends, to one peer while the others idle and to all in turn; that for a peer's renewal, with the
//! new link and keys that follow; and that for one `route add` under `transit` and access rules, until every peer has it.

mod fleet;

use std::{
    collections::BTreeMap,
    env,
    net::UdpSocket,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, bail, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use plait_control::{
    Control,
    settings::{PathSettings, PeerSettings, Settings},
    store::StoreWorker,
};
use plait_core::api::ChannelSnapshot;
use plait_crypto::{Cipher, Engine};
use plait_data::Plane;
use plait_lab::{CLOUD_WAN, Host, OFFICE_WAN, PORT, Site, cable, eventually, within};
use plait_pki::{Caller, Grant, Store};
use tokio::runtime::{Builder, Handle, Runtime};

use self::fleet::{CHANNELS, address, cpu, enrol, program};

const WARM_UP: Duration = Duration::from_secs(5);
const SAMPLE_TIME: Duration = Duration::from_secs(3);
/// Long enough for every kind of probe to have its share.
const IDLE_TIME: Duration = Duration::from_secs(20);
/// Each takes about ten of this process's descriptors. Any more are enrolled and in the hub's file, but do not run.
const MAX_RUNNING: usize = 1000;
const RENEWALS: usize = 50;
const EDITS: u32 = 5;
/// Long enough for every peer to have confirmed an edit.
const EDIT_TIME: Duration = Duration::from_secs(4);
const RELINK_TIME: Duration = Duration::from_millis(50);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(300);
/// Packets leave in bursts of this many, one burst each millisecond.
const BURST: usize = 10;
const PAYLOAD: usize = 100;
const HEADERS: usize = 28;

fn main() -> Result<()> {
    let counts = env::args().skip(1).map(|count| count.parse()).collect::<Result<Vec<usize>, _>>()?;
    ensure!(!counts.is_empty() && !counts.contains(&0), "give the numbers of peers");
    plait_sys::privileges::raise_descriptor_limit();
    println!("peers    MiB  KiB/peer  idle % of a core  µs/packet to one  µs/packet to all  ms/renewal  ms/edit");
    counts.into_iter().try_for_each(measure)
}

fn measure(count: usize) -> Result<()> {
    let (mut hub, branches) = (Site::new(program()?, &Host::new("hub")?)?, Host::new("branches")?);
    cable("wan0", (&hub.host, &format!("{CLOUD_WAN}/24")), (&branches, &format!("{OFFICE_WAN}/24")))?;
    hub.init(&format!("{CLOUD_WAN}:{PORT}"), "")?;
    hub.up()?;
    let alone = hub.daemon()?.usage()?.resident_bytes;
    hub.stop()?;
    let (runtime, folders) =
        (branches.enter(|| Ok(Builder::new_multi_thread().enable_all().build()?))?, tempfile::tempdir()?);
    let stores: Vec<_> = (0..count).map(|number| Store::new(folders.path().join(number.to_string()))).collect();
    let tables = stores.iter().enumerate().map(|(number, store)| enrol(&hub, number, store));
    hub.append(&tables.collect::<Result<String>>()?)?;
    let grants = stores.iter().take(RENEWALS).map(|store| stale_grant(&hub, store)).collect::<Result<Vec<_>>>()?;
    hub.up()?;
    let peers = stores.into_iter().take(MAX_RUNNING).enumerate().map(|(number, store)| start(number, store, &runtime));
    let peers = branches.enter(|| peers.collect::<Result<Vec<_>>>())?;
    until_keyed(&peers)?;

    let before = cpu(&hub)?;
    thread::sleep(IDLE_TIME);
    let idle = (cpu(&hub)? - before).div_duration_f64(IDLE_TIME);
    let resident = hub.daemon()?.usage()?.resident_bytes;
    let renewal = per_renewal(&hub, peers.iter().zip(grants).collect(), idle)? * 1e3;
    let [one, all] = [per_packet(&hub, 1, idle)?, per_packet(&hub, peers.len(), idle)?].map(|seconds| seconds * 1e6);
    let edit = per_edit(&hub, &peers, idle)? * 1e3;
    let (mib, each) =
        (resident as f64 / f64::from(1 << 20), resident.saturating_sub(alone) / 1024 / peers.len() as u64);
    println!("{count:5} {mib:6.1} {each:9} {:17.2} {one:17.2} {all:17.2} {renewal:11.2} {edit:8.0}", idle * 100.0);
    peers.iter().for_each(|peer| peer.plane.stop());
    hub.stop()
}

struct Peer {
    store: Store,
    control: Control,
    plane: Plane,
    runtime: Handle,
}

/// Asks the peers, since the hub's answers would count among its costs.
fn until_keyed(peers: &[Peer]) -> Result<()> {
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    for Peer { plane, runtime, .. } in peers {
        let is_keyed = || {
            let hub = runtime.block_on(plane.snapshot()).peers.into_values().next();
            let is_up = |found: &ChannelSnapshot| found.keyed && !found.active_paths.is_empty();
            hub.is_some_and(|hub| hub.channels.iter().filter(|found| is_up(found)).count() == CHANNELS.len())
        };
        while !is_keyed() {
            ensure!(Instant::now() < deadline, "a peer has no keys");
            thread::sleep(Duration::from_millis(50));
        }
    }
    thread::sleep(WARM_UP);
    Ok(())
}

fn start(number: usize, store: Store, runtime: &Runtime) -> Result<Peer> {
    let _inside = runtime.enter();
    let engine = Engine::software();
    let (plane, mut events) =
        Plane::start(plait_data::Setup { tun: None, listen: None, workers: 1, offload: true, mark: None, engine })?;

    let paths =
        vec![PathSettings { name: "main".into(), endpoint: format!("{CLOUD_WAN}:{PORT}"), ..PathSettings::default() }];
    let settings = Settings {
        managed: true,
        local: vec![ipnet::Ipv4Net::from(address(number)).into()],
        failback_after: Duration::from_secs(10),
        rekey_after: Duration::from_secs(600),
        min_cipher: Cipher::Aes128Gcm,
        peers: vec![PeerSettings {
            name: "hub".into(),
            routes: vec!["10.213.0.1/32".parse()?],
            paths,
            ..Default::default()
        }],
        ..Settings::default()
    };
    let (worker, learned) = (StoreWorker::new(store.clone(), None), BTreeMap::new());
    let snapshot = worker.maintain(SystemTime::now())?;
    let setup = plait_control::Setup {
        settings,
        worker,
        snapshot,
        learned,
        plane: plane.clone(),
        listener: None,
        mark: None,
        key_log: None,
    };
    let (control, _) = Control::start(setup);
    let peer = Peer { store, control: control.clone(), plane, runtime: runtime.handle().clone() };
    runtime.spawn(async move {
        while let Some(event) = events.recv().await {
            control.handle_event(event);
        }
    });
    Ok(peer)
}

/// The hub's CPU seconds for each packet, less what it spends when `idle`, while it sends to so many peers in turn.
fn per_packet(hub: &Site, peers: usize, idle: f64) -> Result<f64> {
    let sent = || {
        let bytes =
            hub.status()?.peers.iter().flat_map(|peer| &peer.channels).map(|channel| channel.tx_bytes).sum::<u64>();
        anyhow::Ok(bytes as f64 / (PAYLOAD + HEADERS) as f64)
    };
    let socket = hub.host.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    let (packets, before, start, mut turn) = (sent()?, cpu(hub)?, Instant::now(), (0..peers).cycle());
    while start.elapsed() < SAMPLE_TIME {
        turn.by_ref()
            .take(BURST)
            .try_for_each(|number| socket.send_to(&[0; PAYLOAD], (address(number), 9)).map(drop))?;
        thread::sleep(Duration::from_millis(1));
    }
    let spent = (cpu(hub)? - before).as_secs_f64() - idle * start.elapsed().as_secs_f64();
    Ok(spent / (sent()? - packets))
}

/// A grant that leaves a peer's channels with certificates of yesterday, which are due for renewal.
fn stale_grant(hub: &Site, store: &Store) -> Result<Grant> {
    let (authority, now) = (Store::new(hub.folder().join("pki")), SystemTime::now());
    let chain = [store.load()?.certificate().der().clone()];
    let Caller::Member(member) = authority.load()?.identify(Some(&chain), now)? else { bail!("a peer has lapsed") };
    let grant = authority.authority().renew(&member.proof(), &store.request(CHANNELS)?, now - DAY)?;
    let mut grant = serde_json::to_value(grant)?;
    grant["site"] = BASE64_STANDARD.encode(&chain[0]).into();
    Ok(serde_json::from_value(grant)?)
}

fn per_renewal(hub: &Site, due: Vec<(&Peer, Grant)>, idle: f64) -> Result<f64> {
    let (before, start) = (cpu(hub)?, Instant::now());
    for (Peer { store, control, runtime, .. }, grant) in &due {
        let old = store.install(grant, SystemTime::now())?.certificate().clone();
        runtime.block_on(control.refresh())?;
        eventually("a peer renews", || Ok(*control.report().credentials.certificate() != old))?;
        thread::sleep(RELINK_TIME);
    }
    Ok(((cpu(hub)? - before).as_secs_f64() - idle * start.elapsed().as_secs_f64()) / due.len() as f64)
}

/// The command's own CPU time counts too.
fn per_edit(hub: &Site, peers: &[Peer], idle: f64) -> Result<f64> {
    let edit = |number: u32| {
        let network = format!("172.16.{number}.0/24");
        hub.run(&format!("route add hub {network}"))?;
        for peer in peers {
            let has_it = || peer.control.routing().networks().iter().any(|route| route.to_string() == network);
            within(SETTLE_TIMEOUT, "a peer has the route", || Ok(has_it()))?;
        }
        thread::sleep(EDIT_TIME);
        anyhow::Ok(())
    };
    hub.set("site", "transit = true")?;
    hub.append("[[access]]\nfrom = ['any']\nto = ['site:hub']\nallow = ['udp/9']")?;
    edit(0)?;
    let used = || anyhow::Ok(cpu(hub)? + children_cpu()?);
    let (before, start) = (used()?, Instant::now());
    (1..=EDITS).try_for_each(edit)?;
    Ok(((used()? - before).as_secs_f64() - idle * start.elapsed().as_secs_f64()) / f64::from(EDITS))
}

/// Of the commands that have ended.
fn children_cpu() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = fields.skip(13).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}
