//! The Internet checksum (RFC 1071).

/// The ones' complement sum of at most 128 KiB, as a number to which header fields can be added.
#[allow(unsafe_code)]
pub fn sum(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= 128 && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { sum_avx2(bytes) };
    }
    sum_lanes(bytes)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn sum_avx2(bytes: &[u8]) -> u32 {
    sum_lanes(bytes)
}

/// Written for the compiler to vectorise. The sum is the same in either byte order, so it swaps once, at the end.
#[inline(always)]
fn sum_lanes(bytes: &[u8]) -> u32 {
    let (words, tail) = bytes.as_chunks::<4>();
    // Wrapping sums of the whole words and of their high halves, from which the low halves' sum follows.
    let (mut whole, mut high) = (0u32, 0u32);
    for word in words {
        let word = u32::from_le_bytes(*word);
        whole = whole.wrapping_add(word);
        high = high.wrapping_add(word >> 16);
    }
    let last = tail.iter().rev().fold(0, |last, byte| last << 8 | u32::from(*byte));
    let halves = [whole.wrapping_sub(high << 16), high, last];
    u32::from(fold(halves.into_iter().map(|half| u32::from(fold(half))).sum()).swap_bytes())
}

pub fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}

/// The field that makes `sum` right. Never zero, which to UDP means "no checksum".
pub fn finish(sum: u32) -> u16 {
    match !fold(sum) {
        0 => 0xffff,
        field => field,
    }
}

/// The field after one word that it covers has changed (RFC 1624, equation 3).
pub fn adjust(field: u16, old: u16, new: u16) -> u16 {
    !fold(u32::from(!field) + u32::from(!old) + u32::from(new))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::naive_sum;

    #[test]
    fn the_example_of_rfc_1071() {
        assert_eq!(sum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), 0xddf2);
    }

    #[test]
    fn agrees_with_the_naive_sum_at_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..65_600).map(|_| random.u8(..)).collect();
        for bytes in [noise, vec![0xff; 65_600]] {
            for len in (0..300).chain([1399, 9000, 65_575]) {
                assert_eq!(sum(&bytes[1..][..len]), u32::from(naive_sum(&bytes[1..][..len])), "{len}");
            }
        }
    }
}
