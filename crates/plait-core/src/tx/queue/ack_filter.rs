//! Finds the TCP acknowledgments that a later one makes needless (RFC 3449, section 5.2.1).

use crate::{tx::segment::Packet, wire::headers::Headers};

const NOP: u8 = 1;
const TIMESTAMPS: u8 = 8;

/// Whether `later` says all that `earlier` does. A duplicate ACK, a SACK block, a change of ECN flags and an option that
/// is not known here all mean something of their own.
pub fn supersedes(later: &Packet, earlier: &Packet) -> bool {
    let (new, old) = (later.bytes(), earlier.bytes());
    let (true, Ok(ours), Ok(theirs)) = (earlier.is_pure_ack, Headers::parse(new), Headers::parse(old)) else {
        return false;
    };
    let connection = |it: &Headers| (it.source, it.destination, it.ports, it.traffic_class, it.tcp_flags);
    let ((sequence, acknowledged), (old_sequence, was_acknowledged)) = (ours.tcp_numbers(new), theirs.tcp_numbers(old));
    connection(&ours) == connection(&theirs)
        && new[ours.transport + 12] & 0x0f == old[theirs.transport + 12] & 0x0f
        && sequence == old_sequence
        && acknowledged.wrapping_sub(was_acknowledged).cast_signed() > 0
        && theirs.tcp_options(old).all(|(kind, _)| matches!(kind, NOP | TIMESTAMPS))
}
