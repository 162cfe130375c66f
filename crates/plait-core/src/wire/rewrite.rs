//! The two changes that Plait makes to inner packets: ECN marks and the TCP MSS.

use crate::{
    drops::Dropped,
    wire::{
        checksum,
        headers::{Headers, SYN, TCP, set_word, word},
    },
};

pub const ECT_1: u8 = 1;
pub const ECT_0: u8 = 2;
pub const CE: u8 = 3;

const MSS: u8 = 2;
pub(crate) const TCP_MD5: u8 = 19;
pub(crate) const TCP_AO: u8 = 29;

pub(crate) fn ecn(packet: &[u8]) -> u8 {
    if packet[0] >> 4 == 4 { packet[1] & 3 } else { packet[1] >> 4 & 3 }
}

pub(crate) fn set_ecn(packet: &mut [u8], ecn: u8) {
    if packet[0] >> 4 == 6 {
        packet[1] = packet[1] & !0x30 | ecn << 4;
    } else if let (Some(old), Some(field)) = (word(packet, 0), word(packet, 10)) {
        let new = old & !3 | u16::from(ecn);
        set_word(packet, 0, new);
        set_word(packet, 10, checksum::adjust(field, old, new));
    }
}

/// Carries the outer packet's ECN field over to the inner one, which has been parsed (RFC 6040 section 4.2).
pub fn decapsulate_ecn(packet: &mut [u8], outer: u8) -> Result<(), Dropped> {
    match (outer & 3, ecn(packet)) {
        (CE, 0) => return Err(Dropped::Ecn),
        (CE, _) => set_ecn(packet, CE),
        (ECT_1, ECT_0) => set_ecn(packet, ECT_1),
        _ => {}
    }
    Ok(())
}

/// Lowers a SYN's MSS so that the other end's segments fit `mtu`. The packet's checksum must be complete.
pub(crate) fn clamp_mss(packet: &mut [u8], headers: &Headers, mtu: usize) {
    if headers.protocol != TCP || headers.tcp_flags & SYN == 0 {
        return;
    }
    // TCP-AO signs the options (RFC 5925 section 5.1).
    if headers.tcp_options(packet).any(|(kind, _)| kind == TCP_AO) {
        return;
    }
    let option = headers.tcp_options(packet).find(|(kind, at)| *kind == MSS && packet[at + 1] == 4);
    let Some((_, at)) = option else { return };
    let field_at = headers.transport + 16;
    let most = mtu.saturating_sub(if headers.source.is_ipv4() { 40 } else { 60 }).min(65_535) as u16;
    if let (Some(old), Some(field)) = (word(packet, at + 2).filter(|old| *old > most), word(packet, field_at)) {
        set_word(packet, at + 2, most);
        let aligned = |value: u16| if at % 2 == 0 { value } else { value.swap_bytes() };
        set_word(packet, field_at, checksum::adjust(field, aligned(old), aligned(most)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Sample, naive_sum};

    #[test]
    fn the_table_of_rfc_6040() {
        // Rows are the inner field and columns the outer, each in the order 00, 01, 10, 11.
        let table = [[Some(0), Some(0), Some(0), None], [1, 1, 1, 3].map(Some), [2, 1, 2, 3].map(Some), [Some(3); 4]];
        for (inner, outer) in (0..16).map(|both| (both / 4, both % 4)) {
            let sample = Sample::udp(1, 2).class(46 << 2 | inner);
            for mut packet in [sample.bytes(), sample.v6().bytes()] {
                let class =
                    decapsulate_ecn(&mut packet, outer).ok().map(|()| Headers::parse(&packet).unwrap().traffic_class);
                assert_eq!(class, table[usize::from(inner)][usize::from(outer)].map(|ecn| 46 << 2 | ecn));
                assert!(packet[0] >> 4 == 6 || naive_sum(&packet[..20]) == 0xffff);
            }
        }
    }

    #[test]
    fn the_mss_is_lowered_at_either_alignment_and_never_raised() {
        let syn = |options: &[u8]| Sample::tcp(1, 2).flags(SYN).options(options).bytes();
        for (before, after) in [
            (&[2, 4, 0x23, 0x00][..], &[2, 4, 0x05, 0x76][..]),
            (&[1, 2, 4, 0x05, 0xb4, 0, 0, 0], &[1, 2, 4, 0x05, 0x76, 0, 0, 0]),
            (&[2, 4, 0x02, 0x18], &[2, 4, 0x02, 0x18]),
            (&[2, 4, 0x23, 0x00, TCP_AO, 4, 0, 0], &[2, 4, 0x23, 0x00, TCP_AO, 4, 0, 0]),
        ] {
            let mut packet = syn(before);
            let headers = Headers::parse(&packet).unwrap();
            clamp_mss(&mut packet, &headers, 1438);
            assert_eq!(packet, syn(after));
        }
    }
}
