//! The bytes that every test sends: the same on all hosts, so that any of them can check what arrives.

use std::io::{self, Read, Write};
use std::sync::LazyLock;

use anyhow::{Result, ensure};

/// A prime, so that no whole number of packets or chunks that goes missing lines up with it again.
const PERIOD: usize = 65_521;

/// Two periods, so that a piece can start anywhere. It is text, so that it survives any program's output.
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    Vec::from_iter((0..PERIOD).map(|_| random.alphanumeric() as u8)).repeat(2)
});

/// At most one period.
pub fn at(offset: u64, size: usize) -> &'static [u8] {
    &TEXT[(offset % PERIOD as u64) as usize..][..size]
}

pub fn write(to: &mut impl Write, size: u64) -> io::Result<()> {
    (0..size).step_by(PERIOD).try_for_each(|offset| to.write_all(at(0, (size - offset).min(PERIOD as u64) as usize)))
}

/// Reads to the end, which must come after exactly `size` bytes of the payload. `progress` hears of each piece.
pub fn check(from: &mut impl Read, size: u64, mut progress: impl FnMut(u64)) -> Result<()> {
    let (mut piece, mut offset) = (vec![0; PERIOD], 0);
    while let count @ 1.. = from.read(&mut piece)? {
        ensure!(piece[..count] == *at(offset, count), "the bytes after offset {offset} are wrong");
        offset += count as u64;
        progress(offset);
    }
    ensure!(offset == size, "{offset} bytes arrived, of {size}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_or_missing_byte_is_noticed() {
        let mut bytes = Vec::new();
        write(&mut bytes, 200_000).unwrap();
        assert!(check(&mut &bytes[..], 200_000, drop).is_ok());
        assert!(check(&mut &bytes[..199_999], 200_000, drop).is_err());
        bytes[150_000] ^= 1;
        assert!(check(&mut &bytes[..], 200_000, drop).is_err());
    }
}
