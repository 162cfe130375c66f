//! Tells which packets need not wait behind a gap, because it cannot be in their own flow.

use crate::{
    tx::resend::SMALL,
    wire::headers::{Headers, SYN, TCP},
};

/// Flows that share a slot wait for each other, which costs only time.
const SLOTS: usize = 128;

pub struct Flows([Slot; SLOTS]);

#[derive(Clone, Copy, Default)]
struct Slot {
    flow: u32,
    /// One past the highest TCP sequence number so far.
    end: u32,
    /// The order number of its last packet that had to wait.
    waiting: u64,
}

impl Default for Flows {
    fn default() -> Self {
        Self([Slot::default(); SLOTS])
    }
}

impl Flows {
    /// Call it for every packet. `number` is the packet's, and all before `next` have left the buffer.
    pub fn may_pass(&mut self, packet: &[u8], headers: &Headers, number: u64, next: u64) -> bool {
        if headers.is_pure_ack(packet) {
            return true;
        }
        let flow = headers.flow(0);
        let slot = &mut self.0[flow as usize % SLOTS];
        let (is_known, is_small) = (slot.flow == flow, packet.len() <= SMALL);
        let mut follows = is_small && headers.fragment.is_none();
        if headers.protocol == TCP && headers.fragment.is_none() {
            let (start, opens) = (headers.tcp_numbers(packet).0, headers.tcp_flags & SYN != 0);
            let end = start.wrapping_add((packet.len() - headers.payload) as u32 + u32::from(opens));
            let is_past = |number: u32| number.wrapping_sub(slot.end).cast_signed() > 0;
            follows = if is_known && !opens { !is_past(start) } else { is_small };
            if !is_known || opens || is_past(end) {
                (slot.flow, slot.end) = (flow, end);
            }
        }
        let passes = number == next || follows && slot.waiting < next;
        slot.waiting = if passes { slot.waiting } else { slot.waiting.max(number) };
        passes
    }
}
