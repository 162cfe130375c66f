//! Joins a flow's consecutive segments, so that one write gives the kernel many.

use std::sync::Arc;

use crate::policy::translate::Translator;
use crate::wire::{
    checksum,
    headers::{ACK, Headers, PSH, TCP, UDP, set_ip_length, set_word, word},
    virtio::{self, Virtio},
};

/// The flows that can be gathered at once.
const SLOTS: usize = 8;
/// The kernel's limit for UDP.
const MAX_SEGMENTS: usize = 64;
const MAX_PACKET: usize = 65_535;

/// Takes packets, and gives frames for the TUN device. Each flow keeps its order.
pub struct Coalescer {
    slots: [Slot; SLOTS],
    /// The slots before this are in use.
    used: usize,
    pub join_tcp: bool,
    pub join_udp: bool,
    /// Applied last, so that it works once for each frame.
    pub(super) translator: Option<Arc<Translator>>,
}

#[derive(Default)]
struct Slot {
    frame: Vec<u8>,
    first: Option<Headers>,
    segments: usize,
    segment_len: usize,
    /// Whether another segment may follow.
    open: bool,
}

impl Coalescer {
    pub fn new(join_tcp: bool, join_udp: bool) -> Self {
        Self { slots: Default::default(), used: 0, join_tcp, join_udp, translator: None }
    }

    /// `write` takes a frame, and the number of packets in it.
    pub fn push(&mut self, packet: &[u8], headers: &Headers, write: &mut impl FnMut(&[u8], usize)) {
        // A fragment has no ports to tell its flow by, so nothing may overtake it or be overtaken.
        if headers.fragment.is_some() {
            self.flush(write);
        }
        let enabled = (headers.protocol == TCP && self.join_tcp) || (headers.protocol == UDP && self.join_udp);
        let joinable = enabled && is_joinable(packet, headers);
        let index = self.slots[..self.used].iter().position(|slot| slot.holds_flow(headers)).unwrap_or_else(|| {
            if self.used == SLOTS {
                self.flush(write);
            }
            self.used += 1;
            self.used - 1
        });
        let slot = &mut self.slots[index];
        if !(joinable && slot.append(packet, headers)) {
            slot.flush(self.translator.as_deref(), write);
            slot.start(packet, headers, joinable);
        }
        if !slot.open {
            slot.flush(self.translator.as_deref(), write);
            self.used -= 1;
            self.slots.swap(index, self.used);
        }
    }

    pub fn flush(&mut self, write: &mut impl FnMut(&[u8], usize)) {
        self.slots[..self.used].iter_mut().for_each(|slot| slot.flush(self.translator.as_deref(), write));
        self.used = 0;
    }
}

/// The kernel does not check a joined packet's checksum, so a segment with a wrong one goes by itself.
fn is_joinable(packet: &[u8], headers: &Headers) -> bool {
    let plain_ip = match headers.source.is_ipv4() {
        true => headers.transport == 20 && checksum::sum(&packet[..20]) == 0xffff,
        false => headers.transport == 40,
    };
    let plain_transport = match headers.protocol {
        TCP => headers.tcp_flags & !PSH == ACK,
        _ => word(packet, headers.transport + 4).map(usize::from) == Some(packet.len() - headers.transport),
    };
    plain_ip
        && plain_transport
        && headers.fragment.is_none()
        && headers.payload < packet.len()
        && headers.checksum_holds(packet)
}

impl Slot {
    fn holds_flow(&self, other: &Headers) -> bool {
        let flow = |headers: &Headers| (headers.ports, headers.protocol, headers.source, headers.destination);
        self.first.as_ref().is_some_and(|first| flow(first) == flow(other))
    }

    fn start(&mut self, packet: &[u8], headers: &Headers, joinable: bool) {
        self.frame.clear();
        self.frame.extend_from_slice(&[0; virtio::LEN]);
        self.frame.extend_from_slice(packet);
        self.first = Some(*headers);
        (self.segments, self.segment_len) = (1, packet.len() - headers.payload);
        self.open = joinable;
    }

    fn append(&mut self, packet: &[u8], headers: &Headers) -> bool {
        let (at, payload) = (headers.transport, &packet[headers.payload..]);
        if self.first.is_none_or(|first| first.payload != headers.payload) || payload.len() > self.segment_len {
            return false;
        }
        let held = &mut self.frame[virtio::LEN..];
        let same = |range: std::ops::Range<usize>| held[range.clone()] == packet[range];
        let same_ip = if headers.source.is_ipv4() {
            // The kernel numbers the segments in a row again, which matters unless they cannot be fragmented (RFC 6864).
            let in_a_row = word(held, 4).map(|id| id.wrapping_add(self.segments as u16)) == word(packet, 4);
            same(0..2) && same(6..10) && (in_a_row || packet[6] & 0x40 != 0)
        } else {
            same(0..4) && same(6..8)
        };
        let follows = headers.protocol == UDP || {
            let sequence =
                |bytes: &[u8]| u32::from_be_bytes([bytes[at + 4], bytes[at + 5], bytes[at + 6], bytes[at + 7]]);
            sequence(held).wrapping_add((held.len() - headers.payload) as u32) == sequence(packet)
                && same(at + 8..at + 13)
                && same(at + 14..at + 16)
                && same(at + 18..headers.payload)
        };
        if !same_ip || !follows || held.len() + payload.len() > MAX_PACKET {
            return false;
        }
        // PSH moves to the end: all that is held goes out with this batch (RFC 9293 section 3.9.1.2).
        if headers.protocol == TCP {
            held[at + 13] |= headers.tcp_flags;
        }
        self.frame.extend_from_slice(payload);
        self.segments += 1;
        self.open = payload.len() == self.segment_len && self.segments < MAX_SEGMENTS;
        true
    }

    fn flush(&mut self, translator: Option<&Translator>, write: &mut impl FnMut(&[u8], usize)) {
        let Some(first) = self.first.take() else { return };
        if self.segments > 1 {
            let (head, packet) = self.frame.split_at_mut(virtio::LEN);
            let (len, field) = (packet.len(), Headers::checksum_offset(first.protocol));
            let covered = (len - first.transport) as u16;
            let kind = match (first.protocol, first.source.is_ipv4()) {
                (TCP, true) => virtio::TCP_V4,
                (TCP, false) => virtio::TCP_V6,
                _ => {
                    set_word(packet, first.transport + 4, covered);
                    virtio::UDP
                }
            };
            set_ip_length(&mut packet[..first.transport], len);
            set_word(packet, first.transport + field, checksum::fold(first.pseudo_sum(packet) + u32::from(covered)));
            let checksum = Some((first.transport, field));
            Virtio { kind, header_len: first.payload, segment_len: self.segment_len, checksum }.write(head);
        }
        if let Some(translator) = translator {
            translator.inbound(&mut self.frame);
        }
        write(&self.frame, self.segments);
    }
}

#[cfg(test)]
mod tests;
