//! A reorder buffer, for a process that takes over. Its gaps count as new there.

use std::time::Instant;

use super::{MAX_SPAN, Reorder, Terms};
use crate::{
    api::handover::{self, Damaged, Reader, Writer, count, duration, micros},
    wire::esp::ORDER_CYCLE,
};

impl Reorder {
    pub(crate) fn export(&self, epoch: u32, writer: &mut Writer) -> handover::Reorder {
        let held = (0..).zip(&self.held).filter_map(|(ahead, packet)| Some((ahead, writer.bytes(packet.as_ref()?))));
        handover::Reorder {
            epoch,
            next: self.next,
            held: held.collect(),
            seen: self.seen.as_ref().map(|seen| writer.window(seen)),
            hold_micros: micros(self.terms.hold),
            round_trip_micros: self.terms.round_trip.map(micros),
            by_flow: self.terms.by_flow,
        }
    }

    /// Fills a new buffer.
    pub(crate) fn import(
        &mut self,
        state: &handover::Reorder,
        reader: &Reader<'_>,
        now: Instant,
    ) -> Result<(), Damaged> {
        self.next = count(state.next).max(ORDER_CYCLE);
        self.seen = state.seen.as_ref().map(|seen| reader.window(seen).map(Box::new)).transpose()?;
        let (hold, round_trip) = (duration(state.hold_micros), state.round_trip_micros.map(duration));
        self.terms = Terms { hold, round_trip, by_flow: state.by_flow };
        for (ahead, packet) in &state.held {
            if !(self.held.len().max(1) as u64..MAX_SPAN).contains(&u64::from(*ahead)) {
                return Err(Damaged("reorder buffer"));
            }
            self.place(self.next + u64::from(*ahead), reader.bytes(*packet)?, now, &mut |_| ());
        }
        Ok(())
    }
}
