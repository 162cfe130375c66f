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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        testing::{Sample, read_frame},
        tx::pool::Pool,
        wire::headers::{ACK, ECE},
    };

    fn packet(sample: Sample<'_>, acknowledged: u32) -> Packet {
        let mut bytes = sample.bytes();
        bytes[28..32].copy_from_slice(&acknowledged.to_be_bytes());
        read_frame(&[&[0; crate::wire::virtio::LEN], &bytes[..]].concat(), &mut Pool::new(0))
    }

    #[test]
    fn only_an_ack_that_says_nothing_more_is_replaced() {
        let plain = Sample::tcp(1, 9);
        let stamped = plain.options(&[1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2]);
        let sack = plain.options(&[1, 1, 5, 10, 0, 0, 0, 1, 0, 0, 0, 2]);
        for (case, (earlier, was, later, is, expected)) in [
            (plain, 100, plain, 200, true),
            (stamped, u32::MAX, stamped, 5, true),
            (plain, 100, plain, 100, false),
            (plain, 200, plain, 100, false),
            (sack, 100, stamped, 200, false),
            (plain.flags(ACK | ECE), 100, plain, 200, false),
            (plain.payload(1), 100, plain, 200, false),
            (Sample::tcp(2, 9), 100, plain, 200, false),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(supersedes(&packet(later, is), &packet(earlier, was)), expected, "case {case}");
        }
    }
}
