//! Makes a TCP keep-alive from a segment: no data, and an old sequence number, which the other end answers with an
//! acknowledgment if it has the connection (RFC 9293 section 3.8.4).

use crate::wire::{
    checksum,
    headers::{ACK, FIN, Headers, TCP, set_ip_length, set_word},
};

const NOP: u8 = 1;
const TIMESTAMPS: u8 = 8;
const TIMESTAMPS_LEN: usize = 10;

pub struct KeepAlive {
    buffer: [u8; 40 + 20 + 2 + TIMESTAMPS_LEN],
    pub headers: Headers,
}

impl KeepAlive {
    /// `packet` is a whole TCP segment.
    pub fn new(packet: &[u8], old: &Headers) -> Self {
        let (mut buffer, transport) = ([0; _], if old.source.is_ipv4() { 20 } else { 40 });
        let is_timestamps = |(kind, at): &(u8, usize)| *kind == TIMESTAMPS && packet[at + 1] == TIMESTAMPS_LEN as u8;
        // A host that has agreed to them may drop a segment that has none (RFC 7323 section 3.2).
        let timestamps = old.tcp_options(packet).find(is_timestamps).map(|(_, at)| &packet[at..][..TIMESTAMPS_LEN]);
        let payload = transport + 20 + timestamps.map_or(0, |option| 2 + option.len());
        let headers = Headers { transport, payload, tcp_flags: ACK, ..*old };

        let (ip, tcp) = buffer[..payload].split_at_mut(transport);
        ip.copy_from_slice(&packet[..transport]);
        if old.source.is_ipv4() {
            ip[0] = 0x45
        } else {
            ip[6] = TCP
        }
        set_ip_length(ip, payload);

        tcp[..16].copy_from_slice(&packet[old.transport..][..16]);
        // One that is empty already stays as it is, so that each site on the way makes the same of it.
        let takes_numbers = old.payload < packet.len() || old.tcp_flags & FIN != 0;
        tcp[4..8].copy_from_slice(&old.tcp_numbers(packet).0.wrapping_sub(takes_numbers.into()).to_be_bytes());
        (tcp[12], tcp[13]) = ((tcp.len() as u8 / 4) << 4, ACK);
        if let Some(option) = timestamps {
            tcp[20..22].fill(NOP);
            tcp[22..].copy_from_slice(option);
        }
        set_word(tcp, 16, !checksum::fold(headers.pseudo_sum(ip) + tcp.len() as u32 + checksum::sum(tcp)));
        Self { buffer, headers }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.headers.payload]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::Sample, wire::headers::PSH};

    #[test]
    fn only_the_numbers_and_the_timestamps_are_kept() {
        let options = [30, 4, 7, 7, 1, 1, 8, 10, 1, 2, 3, 4, 5, 6, 7, 8];
        let made = |packet: &[u8]| {
            let made = KeepAlive::new(packet, &Headers::parse(packet).unwrap());
            assert_eq!(Headers::parse(made.bytes()), Ok(made.headers));
            made.bytes().to_vec()
        };
        for sample in [Sample::tcp(5432, 40_000), Sample::tcp(5432, 40_000).v6()] {
            let expected = Sample { sequence: u32::MAX, ..sample };
            let stamped = expected.options(&options[4..]).bytes();
            assert_eq!(made(&sample.options(&options).flags(ACK | PSH).payload(100).bytes()), stamped);
            assert_eq!(made(&stamped), stamped);
            assert_eq!(made(&sample.flags(ACK | FIN).bytes()), expected.bytes());
        }
    }
}
