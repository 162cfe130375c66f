use proptest::prelude::*;

use super::*;
use crate::{
    testing::{Sample, read_frame, seeded, segments},
    tx::{pool::Pool, segment::Packet},
    wire::{
        headers::{CWR, FIN},
        rewrite::TCP_MD5,
    },
};

const TIMESTAMPS: &[u8] = &[1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2];

fn coalesce(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let (mut coalescer, mut frames) = (Coalescer::new(true, true), Vec::new());
    let mut write = |frame: &[u8], _| frames.push(frame.to_vec());
    for packet in packets {
        if let Ok(headers) = Headers::parse(packet) {
            coalescer.push(packet, &headers, &mut write);
        }
    }
    coalescer.flush(&mut write);
    frames
}

fn unjoin(frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    frames.iter().for_each(|frame| Packet::unjoin(frame, |single| packets.push(single[virtio::LEN..].to_vec())));
    packets
}

/// What a sender with no offloads would have sent.
fn cut(sample: Sample<'_>, size: usize) -> Vec<Vec<u8>> {
    let segment = |(index, at): (usize, usize)| {
        let lacks = if at + size < sample.payload { FIN | PSH } else { 0 } | if at > 0 { CWR } else { 0 };
        let (id, sequence) = (sample.id.wrapping_add(index as u16), sample.sequence.wrapping_add(at as u32));
        Sample { id, sequence, flags: sample.flags & !lacks, payload: size.min(sample.payload - at), ..sample }.bytes()
    };
    (0..sample.payload).step_by(size).enumerate().map(segment).collect()
}

fn samples() -> impl Strategy<Value = Sample<'static>> {
    let (flags, sequence) = (
        prop::sample::select(&[ACK, ACK | PSH, ACK | FIN, ACK | CWR][..]),
        prop_oneof![Just(u32::MAX - 900), any::<u32>()],
    );
    (any::<[bool; 3]>(), flags, sequence, prop_oneof![Just(65_530), any::<u16>()], 1usize..30_000).prop_map(
        |([tcp, v6, stamped], flags, sequence, id, payload)| {
            let sample =
                if tcp { Sample::tcp(7, 8).options(if stamped { TIMESTAMPS } else { &[] }) } else { Sample::udp(7, 8) };
            Sample { v6, flags, sequence, id, payload, ..sample }
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn segmenting_gives_what_the_sender_would_have_sent(sample in samples(), size in 100usize..1500, step in 1usize..9) {
        let mut pool = Pool::new(1 << 20);
        let (mut packet, mut got) = (sample.packet(size, &mut pool), Vec::new());
        prop_assert_eq!(packet.total_len(), cut(sample, size).concat().len());
        while let Some(front) = packet.split_front(step, &mut pool) {
            got.extend(segments(&front));
        }
        prop_assert_eq!(packet.headers().map(|headers| headers.ports), Ok((7, 8)));
        got.extend(segments(&packet));
        prop_assert_eq!(got, cut(sample, size));
    }

    #[test]
    fn coalescing_undoes_segmenting(sample in samples(), size in 500usize..1500) {
        let packets = cut(sample, size);
        let frames = coalesce(&packets);
        prop_assert!(frames.len() <= 1 + usize::from(sample.flags & (FIN | CWR) != 0));
        prop_assert_eq!(unjoin(&frames), packets);
    }

    #[test]
    fn interleaved_flows_with_loss_keep_their_packets_and_order(flows in prop::collection::vec(samples(), 1..12), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let flow = |(port, sample): (usize, &Sample<'_>)| cut(Sample { ports: (port as u16, 9), ..*sample }, 1000).into_iter();
        let (mut flows, mut sent): (Vec<_>, Vec<_>) = (flows.iter().enumerate().map(flow).collect(), Vec::new());
        for _ in 0..200 {
            let index = random.usize(..flows.len());
            sent.extend(flows[index].next().filter(|_| random.u8(..10) > 0));
        }
        // A packet that cannot be fragmented may get another id.
        let by_flow = |mut packets: Vec<Vec<u8>>| {
            packets.iter_mut().filter(|packet| packet[0] == 0x45).for_each(|packet| [4, 5, 10, 11].map(|at| packet[at] = 0)[0]);
            packets.sort_by_key(|packet| Headers::parse(packet).unwrap().ports);
            packets
        };
        prop_assert_eq!(by_flow(unjoin(&coalesce(&sent))), by_flow(sent));
    }

    #[test]
    fn damaged_packets_pass_unchanged_or_not_at_all(sample in samples(), damage in prop::collection::vec((0usize..3, 0usize..90, any::<u8>()), 1..4)) {
        let mut packets = cut(sample.payload(300), 100);
        for (packet, at, byte) in damage {
            // An IPv4 id may change, as above.
            packets[packet][if at == 4 || at == 5 { 6 } else { at }] = byte;
        }
        let parsed: Vec<_> = packets.iter().filter(|packet| Headers::parse(packet).is_ok()).collect();
        let got = unjoin(&coalesce(&packets));
        prop_assert!(got.len() == parsed.len() && got.iter().all(|packet| parsed.contains(&packet)));
    }
}

#[test]
fn a_pushed_segment_does_not_end_a_frame_and_its_flag_goes_last() {
    let first = Sample::tcp(7, 8).flags(ACK | PSH).payload(2000);
    let packets = [cut(first, 1000), cut(Sample { sequence: 2000, id: 2, ..first.flags(ACK) }, 1000)].concat();
    assert_eq!(unjoin(&coalesce(&packets)), cut(first.payload(4000), 1000));
}

#[test]
fn a_joined_frame_carries_the_pseudo_headers_sum() {
    let sample = Sample::tcp(7, 8).payload(3000);
    let mut frame = coalesce(&cut(sample, 1000)).remove(0);
    // Finishing the checksum, as the kernel would for one whole packet, must give that packet.
    frame[1] = 0;
    assert_eq!(read_frame(&frame, &mut Pool::new(0)).bytes(), sample.bytes());
}

#[test]
fn tcp_is_cut_to_a_smaller_mtu_unless_that_would_hide_damage_or_break_a_signature() {
    let fitted = |bytes: Vec<u8>| {
        let mut packet = read_frame(&[&[0; virtio::LEN], &bytes[..]].concat(), &mut Pool::new(0));
        packet.fit(1040);
        segments(&packet)
    };
    let sample = Sample::tcp(7, 8).flags(ACK | PSH).payload(1460);
    assert_eq!(fitted(sample.bytes()), cut(sample, 1000));
    let mut damaged = sample.bytes();
    damaged[99] ^= 1;
    for whole in [damaged, sample.options(&[TCP_MD5, 4, 0, 0]).bytes(), Sample::udp(7, 8).payload(1460).bytes()] {
        assert_eq!(fitted(whole.clone()), [whole]);
    }
}
