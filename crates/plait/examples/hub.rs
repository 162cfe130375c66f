//! What a hub's peers cost it: `cargo build --release && cargo run --release --example hub -- 5 50 500`, as root.
//!
//! The hub is the real program, in a network namespace. Its peers are real control and data planes with no interface,
//! all in this process. For each number of peers, it prints the hub's memory and idle CPU time, and its CPU time for each
//! packet that it sends: to one peer while the others idle, and to all in turn.

use std::{
    collections::BTreeMap,
    env, fs,
    net::{Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use plait_control::{
    Control,
    settings::{PathSettings, PeerSettings, Settings},
    store::StoreWorker,
};
use plait_crypto::{Cipher, Engine};
use plait_data::Plane;
use plait_lab::{CLOUD_WAN, Host, OFFICE_WAN, PORT, Site, cable};
use plait_pki::{Invitation, Store};
use tokio::runtime::{Builder, Runtime};

const WARM_UP: Duration = Duration::from_secs(2);
const SAMPLE_TIME: Duration = Duration::from_secs(3);
/// Packets leave in bursts of this many, one burst each millisecond.
const BURST: usize = 10;
const PAYLOAD: usize = 100;
const HEADERS: usize = 28;

fn main() -> Result<()> {
    let counts = env::args().skip(1).map(|count| count.parse()).collect::<Result<Vec<usize>, _>>()?;
    ensure!(!counts.is_empty() && counts.is_sorted() && counts[0] > 0, "give the numbers of peers, rising");
    plait_sys::privileges::raise_descriptor_limit();
    let program = env::current_exe()?.parent().context("the example has no folder")?.with_file_name("plait");
    let (mut hub, branches) = (Site::new(program, &Host::new("hub")?)?, Host::new("branches")?);
    cable("wan0", (&hub.host, &format!("{CLOUD_WAN}/24")), (&branches, &format!("{OFFICE_WAN}/24")))?;
    hub.init(&format!("{CLOUD_WAN}:{PORT}"), "")?;
    hub.up()?;
    let runtime = branches.enter(|| Ok(Builder::new_multi_thread().enable_all().build()?))?;
    let (folders, alone, mut joined) = (tempfile::tempdir()?, hub.daemon()?.usage()?.resident_bytes, 0);

    println!("peers    MiB  KiB/peer  idle % of a core  idle µs/s/peer  µs/packet to one  µs/packet to all");
    for count in counts {
        let stores: Vec<_> =
            (joined..count).map(|number| Store::new(folders.path().join(number.to_string()))).collect();
        (joined..).zip(&stores).try_for_each(|(number, store)| enrol(&hub, number, store))?;
        hub.run("reload")?;
        branches.enter(|| (joined..).zip(stores).try_for_each(|(number, store)| start(number, store, &runtime)))?;
        joined = count;
        hub.wait()?;
        thread::sleep(WARM_UP);

        let before = cpu(&hub)?;
        thread::sleep(SAMPLE_TIME);
        let idle = (cpu(&hub)? - before).div_duration_f64(SAMPLE_TIME);
        let resident = hub.daemon()?.usage()?.resident_bytes;
        let [one, all] = [per_packet(&hub, 1, idle)?, per_packet(&hub, count, idle)?].map(|seconds| seconds * 1e6);
        let (mib, each) = (resident as f64 / f64::from(1 << 20), resident.saturating_sub(alone) / 1024 / count as u64);
        let (share, idle_each) = (idle * 100.0, idle * 1e6 / count as f64);
        println!("{count:5} {mib:6.1} {each:9} {share:17.2} {idle_each:15.1} {one:17.2} {all:17.2}");
    }
    hub.stop()
}

fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 213, 1, 0).to_bits() + number as u32)
}

/// What `invite` and `join` do, without two processes for each peer.
fn enrol(hub: &Site, number: usize, store: &Store) -> Result<()> {
    let (authority, now, site) = (Store::new(hub.folder().join("pki")), SystemTime::now(), format!("branch{number}"));
    let (endpoint, valid_for) = (format!("{CLOUD_WAN}:{PORT}"), Duration::from_secs(600));
    let invitation =
        Invitation { site: site.parse()?, endpoint, valid_for, replace: false, welcome: Default::default() };
    let token = authority.authority().invite(&invitation, now)?;
    let request = store.join_request(&token, &["ops".parse()?, "sync".parse()?, "data".parse()?])?;
    store.finish_join(&token, &authority.authority().enrol(&request, now)?.1, now)?;
    hub.append(&format!("[[peer]]\nname = '{site}'\nroutes = ['{}/32']", address(number)))
}

fn start(number: usize, store: Store, runtime: &Runtime) -> Result<()> {
    let _inside = runtime.enter();
    let engine = Engine::software();
    let (plane, mut events) =
        Plane::start(plait_data::Setup { tun: None, listen: None, workers: 1, offload: true, mark: None, engine })?;

    let paths =
        vec![PathSettings { name: "main".into(), endpoint: format!("{CLOUD_WAN}:{PORT}"), ..PathSettings::default() }];
    let settings = Settings {
        local: vec![ipnet::Ipv4Net::from(address(number)).into()],
        outside: None,
        transit: false,
        rate: None,
        failback_after: Duration::from_secs(10),
        rekey_after: Duration::from_secs(600),
        min_cipher: Cipher::Aes128Gcm,
        peers: vec![PeerSettings {
            name: "hub".into(),
            routes: vec!["10.213.0.1/32".parse()?],
            paths,
            ..Default::default()
        }],
    };
    let (worker, learned) = (StoreWorker::new(store, None), BTreeMap::new());
    let snapshot = worker.maintain(SystemTime::now())?;
    let setup =
        plait_control::Setup { settings, worker, snapshot, learned, plane, listener: None, mark: None, key_log: None };
    let (control, _) = Control::start(setup);
    runtime.spawn(async move {
        while let Some(event) = events.recv().await {
            control.handle_event(event);
        }
    });
    Ok(())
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

/// From the scheduler's own count, since the ticks in /proc/PID/stat are too coarse for an idle process.
fn cpu(hub: &Site) -> Result<Duration> {
    let of_thread = |thread: std::io::Result<fs::DirEntry>| {
        let counters = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(Duration::from_nanos(counters.split(' ').next().unwrap_or_default().parse()?))
    };
    fs::read_dir(format!("/proc/{}/task", hub.daemon()?.id()))?.map(of_thread).sum()
}
