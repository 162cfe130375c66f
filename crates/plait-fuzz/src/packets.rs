//! What the data plane reads. A peer holds the keys, so all that lies inside ESP is its to choose.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use plait_core::{
    path::{
        congestion::RateFinder,
        monitor::{BUSY_INTERVAL, Monitor, Timing},
        mtu::{FLOOR, MtuProber, Step},
    },
    policy::{
        classify::{Classifier, Connections},
        filter::IngressFilter,
        route::{PeerId, Reached, Route, RouteConfig, RouteKind, Routes},
        translate::Translator,
    },
    rx::{
        coalesce::Coalescer,
        reassemble::Reassembler,
        reorder::{Numbered, Reorder},
        shared::Arrival,
    },
    tx::{
        layout::Layout,
        pool::Pool,
        resend::{self, Memory, Resender},
        segment::Packet,
    },
    wire::{
        esp::{Opener, Opening},
        frame::{Control, Frame, Gap, Pack, Part, Probe, Purpose},
        headers::Headers,
        outer::next_carried,
        virtio,
    },
};
use plait_crypto::{Cipher, Engine};

pub const TABLE: &str = r#"[{"name": "ops", "match": ["icmp", "tcp/22 10.0.0.0/8", "tcp/2-9", "dscp/46"], "min_rate": "10%"}, {"name": "data"}]"#;

/// The input as a series, each item after a byte that gives its length.
pub fn items(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = input.split_first()?;
        let (item, rest) = rest.split_at(rest.len().min((*len).into()));
        input = rest;
        Some(item)
    })
}

pub fn series<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> Vec<u8> {
    items.into_iter().flat_map(|item| [&[item.as_ref().len() as u8], item.as_ref()].concat()).collect()
}

/// Each item as an outer packet, as an inner one from a peer, and as one from the LAN; and the whole as a carrier's bytes.
pub fn packet(input: &[u8]) {
    static MAPPED: LazyLock<Translator> = LazyLock::new(|| {
        let halves = ["0.0.0.0/1=128.0.0.0/1", "128.0.0.0/1=0.0.0.0/1", "::/1=8000::/1", "8000::/1=::/1"];
        Translator::new(&halves.map(|text| text.parse().unwrap()))
    });
    static SITE: LazyLock<(Classifier, Routes, Opener)> = LazyLock::new(|| {
        let all = ["0.0.0.0/0", "::/0"].map(|network| network.parse().unwrap());
        let routes = all.map(|network| Route { network, peer: PeerId(0), preference: 0, kind: RouteKind::Permitted });
        let config = RouteConfig { local: all.into(), routes: routes.into(), ..RouteConfig::default() };
        let routes = Routes::new(&config, Reached::default());
        (
            Classifier { table: serde_json::from_str(TABLE).unwrap(), port_ranges: true },
            routes,
            Opener::new(&Engine::software(), Cipher::Aes128Gcm, 256, &[0; 20]).unwrap(),
        )
    });
    let ((table, routes, opener), now, fragments) = (&*SITE, Instant::now(), Mutex::default());
    let (mut coalescer, mut pool, mut admitted, mut written) = (Coalescer::new(true, true), Pool::new(0), 0, 0);
    let mut connections = Connections::default();
    let mut write = |frame: &[u8], _| Packet::unjoin(frame, |_| written += 1);
    for item in items(input) {
        opener.open(&mut item.to_vec(), std::iter::once(0..item.len()), &mut Opening::default(), |_| ());
        let (mut inner, peer) = (item.to_vec(), PeerId(0));
        let mut filter = IngressFilter::new(peer, table, 1, &fragments);
        if let Ok(headers) = filter.check(&mut inner, item.len() as u8, routes, now) {
            coalescer.push(&inner, &headers, &mut write);
            admitted += 1;
        }
        let mut frame = pool.take(virtio::LEN + item.len());
        frame[..virtio::LEN].fill(0);
        frame[virtio::LEN..][..item.len()].copy_from_slice(item);
        for way in [Translator::outbound, Translator::inbound] {
            let mut mapped = frame[..virtio::LEN + item.len()].to_vec();
            way(&MAPPED, &mut mapped);
            assert_eq!(Headers::parse(&mapped[virtio::LEN..]).is_ok(), Headers::parse(item).is_ok());
        }
        if let Ok((mut packet, headers)) = Packet::read(&mut frame, virtio::LEN + item.len(), 0, &mut pool) {
            let channel = table.outbound(packet.bytes(), &headers, &mut connections);
            assert_eq!(table.inbound(packet.bytes(), &headers, channel), channel);
            packet.clamp_mss(&headers, FLOOR);
            packet.fit(100);
            assert_eq!(packet.headers().map(|headers| headers.ports), Ok(headers.ports));
        }
    }
    coalescer.flush(&mut write);
    assert_eq!(written, admitted);

    let carried = std::iter::successors(next_carried(input, 0), |packet| next_carried(input, packet.end));
    let framed = carried.clone().map(|packet| [&(packet.len() as u16).to_be_bytes(), &input[packet]].concat());
    assert!(input.starts_with(&framed.flatten().collect::<Vec<_>>()));
    opener.open(&mut input.to_vec(), carried, &mut Opening::default(), |_| ());
}

pub fn packet_seeds() -> Vec<Vec<u8>> {
    let seeds: [&[&str]; 4] = [
        &["4500002100004000401126ca0a0000010a00000200010002000da5f8706c616974"; 3],
        &["4500002c00000000400600000a0000010a0000020001000200000000000000006002010000000000020423 00"],
        &[
            "6000000000182c40fd000000000000000000000000000001fd0000000000000000000000000000021100000100000007 00010002001800000000000000000000",
            "6000000000102c40fd000000000000000000000000000001fd0000000000000000000000000000021100001000000007 0000000000000000",
        ],
        &[
            "4500003800000000400100000a0000010a000002 0304000000000000 4500002100004000401126ca0a0000010a00000200010002000da5f8",
        ],
    ];
    let bytes = |text: &&str| hex::decode(text.replace(' ', "")).unwrap();
    // From a carrier: an ESP packet, an empty one, and the start of a third.
    let carried = "0024 00000100 00000001 0000000000000001 00000000 00000000000000000000000000000000 0000 0024 0000";
    seeds.into_iter().map(|packets| series(packets.iter().map(bytes))).chain([bytes(&carried)]).collect()
}

/// Each item is a pause and a frame, for all that acts on frames.
pub fn probes(input: &[u8]) {
    let (mut now, second) = (Instant::now(), Duration::from_secs(1));
    let timing = Timing { interval: BUSY_INTERVAL, retry: second, timeout: second, passive: None };
    let (mut monitor, mut prober, mut finder, mut reassembler) =
        (Monitor::new(0, now), MtuProber::new(now), RateFinder::new(None), Reassembler::default());
    for (index, (pause, frame)) in items(input).filter_map(<[u8]>::split_first).enumerate() {
        monitor.count_sent(100, usize::from(*pause) << 12);
        let id = monitor.start_probe(pause & 1 == 1, now);
        now += Duration::from_millis((*pause).into());
        match Frame::parse(frame) {
            Some(Frame::Control(Control::Probe(probe))) if probe.purpose == Purpose::SIZE => {
                prober.handle_size_echo(probe.id as usize)
            }
            Some(Frame::Control(Control::Probe(probe))) if probe.purpose == Purpose::MARKER => {
                prober.handle_marker_echo(probe.id, now)
            }
            Some(Frame::Control(Control::Probe(probe))) => {
                let arrival = Arrival { at: now, packets: index as u64, bytes: 0 };
                monitor
                    .handle_frame(&Probe { id, ..probe }, arrival)
                    .into_iter()
                    .for_each(|report| finder.handle_feedback(report, now));
            }
            Some(Frame::Part(part, bytes)) => {
                assert!(
                    reassembler
                        .push(part, bytes, &mut 0, |_| ())
                        .is_none_or(|whole| whole.len() == usize::from(part.total))
                )
            }
            Some(Frame::Pack) => {
                let packed: usize = Pack::split(&mut frame.to_vec()).map(|packet| packet.len()).sum();
                assert_eq!(Pack::HEADER.len() + packed, frame.len());
            }
            _ => prober.handle_loss(),
        }
        monitor.handle_timeout(&timing, now);
        prober.handle_ceiling(1438);
        let sizes = match prober.poll(BUSY_INTERVAL, second, now) {
            Some(Step::Probe(round)) => round.sizes,
            _ => [None; 4],
        };
        assert!(
            sizes
                .into_iter()
                .flatten()
                .chain([prober.mtu(), prober.hoped_mtu()])
                .all(|size| (FLOOR..=1438).contains(&size))
        );
        assert!((0.0..=1.0).contains(&monitor.outward.loss()) && monitor.next_probe(&timing) <= now + second);
        assert!(finder.rate() != Some(0) && finder.probe_interval() >= Duration::from_millis(1));
    }
}

pub fn probe_seeds() -> Vec<Vec<u8>> {
    let frame = |purpose, id, clock, received_bytes| {
        let mut item = [20; 1 + Probe::LEN];
        Probe {
            is_echo: true,
            purpose,
            refresh: false,
            idle_seconds: 0,
            id,
            epoch: 1,
            clock,
            sent_packets: id,
            received_packets: id * 99,
            received_bytes,
        }
        .write(&mut item[1..]);
        item.to_vec()
    };
    let part = |index| {
        let mut item = [0; 1 + Part::LEN + 2];
        Part { index, count: 2, id: 1, total: 4 }.write(&mut item[1..]);
        item.to_vec()
    };
    // A queue that grows, and then stands.
    let queue =
        (0..60).map(|step: u64| frame(Purpose::PATH, step as u32, step * 20_000 + step.min(20) * 5_000, step * 60_000));
    let search = (1..30).flat_map(|marker| [frame(Purpose::SIZE, 974, 0, 0), frame(Purpose::MARKER, marker, 0, 0)]);
    let pack = [&[20][..], &Pack::HEADER, &[0x45, 0, 0, 20], &[0; 16], &[0x60], &[0; 39]].concat();
    vec![series(queue), series(search), series([part(1), part(0), pack])]
}

/// Each six bytes are an order number, a lane and a pause.
pub fn reorder(input: &[u8]) {
    let (mut reorder, mut now, mut fresh, mut delivered) =
        (Reorder::new(1, Arc::default(), Arc::default()), Instant::now(), 0, 0);
    for [order @ .., lane, pause] in input.as_chunks::<6>().0 {
        now += Duration::from_millis((*pause).into());
        let arrival =
            Numbered { order: u32::from_be_bytes(*order), lane: (*lane).into(), packet: order, headers: None };
        reorder.terms.round_trip = (*lane > 127).then_some(Duration::from_millis(20));
        fresh += usize::from(reorder.push(arrival, now, &mut |_| delivered += 1).is_ok());
        reorder.poll_requests(&mut Vec::new(), now);
    }
    reorder.handle_timeout(now + Duration::from_secs(1), &mut |_| delivered += 1);
    assert_eq!((delivered, reorder.poll_timeout()), (fresh, None));
}

/// Each item is a frame, for a sender that keeps ten more packets before each, and a receiver that lacks most of them.
pub fn repair(input: &[u8]) {
    const LEN: usize = 1000;
    let (mut now, mut pool, mut resender) = (Instant::now(), Pool::new(0), Resender::new(Memory::default()));
    let (mut reorder, mut layout) = (Reorder::new(1, Arc::default(), Arc::default()), Layout::default());
    (0..10).for_each(|_| layout.push_packet(Packet::from_segment(&[0x45; LEN], 0, &mut pool), LEN, false));
    reorder.terms.round_trip = Some(Duration::from_secs(1));
    let (mut sent, mut resent, mut delivered) = (0, 0, 0);
    for frame in items(input) {
        resender.keep(&layout, sent + 1, 0, false, now);
        (sent, now) = (sent + 10, now + Duration::from_millis(10));
        let arrival = Numbered { order: sent, lane: 0, packet: &[1], headers: None };
        reorder.push(arrival, now, &mut |_| delivered += 10).expect("each number comes once");
        match Frame::parse(frame) {
            Some(Frame::Control(Control::Request(gaps))) => gaps
                .as_slice()
                .iter()
                .for_each(|gap| _ = resender.handle_request(*gap, |_, _| true, Duration::ZERO, now)),
            Some(Frame::Control(Control::Skip(gaps))) => {
                gaps.as_slice().iter().for_each(|gap| reorder.handle_skip(*gap, &mut |_| delivered += 10))
            }
            _ => {}
        }
        resent += std::iter::from_fn(|| resender.poll(|_| true, &mut pool, now)).count();
    }
    assert!((resent * LEN) as f64 <= resend::FIRST_ALLOWANCE + resend::SHARE * f64::from(sent) * LEN as f64);
    reorder.handle_timeout(now + Duration::from_secs(10), &mut |_| delivered += 10);
    assert_eq!(delivered, sent);
}

pub fn repair_seeds() -> Vec<Vec<u8>> {
    let frame = |control: Control| {
        let mut item = vec![0; control.size()];
        control.write(&mut item);
        item
    };
    let gaps = |first, count| [Gap { first, count }].into_iter().collect();
    let greedy = (0..60).map(|step| frame(Control::Request(gaps(step * 10 + 1, 10))));
    vec![series(greedy), series([Control::Skip(gaps(2, 300)), Control::Request(gaps(u32::MAX, 9))].map(frame))]
}

pub fn reorder_seeds() -> Vec<Vec<u8>> {
    vec![[1, 3, 2, 2, 6, 5].into_iter().flat_map(|order| [0, 0, 0, order, order % 2, 1]).collect()]
}
