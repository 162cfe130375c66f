//! The `virtio_net_hdr` before each packet of a TUN device with offloads (Virtio 1.2, section 5.1.6).

pub const LEN: usize = 10;

/// The longest frame: a header, and the longest IPv6 packet.
pub const MAX_FRAME: usize = LEN + 40 + 65_535;

pub(crate) const TCP_V4: u8 = 1;
pub(crate) const TCP_V6: u8 = 4;
pub(crate) const UDP: u8 = 5;
const NEEDS_CHECKSUM: u8 = 1;
const ECN: u8 = 0x80;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Virtio {
    /// How the packet is to be cut up; zero if it is whole.
    pub kind: u8,
    pub header_len: usize,
    pub segment_len: usize,
    /// Where an unfinished checksum starts, and its field's offset from there. The field holds the pseudo-header's sum.
    pub checksum: Option<(usize, usize)>,
}

impl Virtio {
    pub fn read(bytes: &[u8; LEN]) -> Self {
        let field = |at: usize| usize::from(u16::from_ne_bytes([bytes[at], bytes[at + 1]]));
        let checksum = (bytes[0] & NEEDS_CHECKSUM != 0).then(|| (field(6), field(8)));
        Self { kind: bytes[1] & !ECN, header_len: field(2), segment_len: field(4), checksum }
    }

    pub fn write(self, bytes: &mut [u8]) {
        let (start, offset) = self.checksum.unwrap_or_default();
        bytes[0] = if self.checksum.is_some() { NEEDS_CHECKSUM } else { 0 };
        bytes[1] = self.kind;
        for (field, value) in bytes[2..LEN].chunks_exact_mut(2).zip([self.header_len, self.segment_len, start, offset])
        {
            field.copy_from_slice(&(value as u16).to_ne_bytes());
        }
    }
}
