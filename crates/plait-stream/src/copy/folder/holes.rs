//! Finds and makes the holes of sparse files.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, FallocateFlags, SeekFrom, Stat};
use rustix::io::Errno;

use crate::copy::message::{BLOCK, Extent};

const PAGE: usize = 4096;
/// The last of these runs to the end of the file. Its holes are sent as zeros, and still become holes.
const MAX_EXTENTS: usize = 16_384;

pub fn has_holes(file: BorrowedFd<'_>, stat: &Stat) -> bool {
    fs::seek(file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < stat.st_size as u64)
}

/// Where data next begins. A file system that cannot tell has data everywhere.
pub fn next_data(file: &File, from: u64) -> u64 {
    match fs::seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => u64::MAX,
        found => found.unwrap_or(from),
    }
}

/// The runs of blocks that hold data, in order.
pub fn extents(file: &File, size: u64) -> Vec<Extent> {
    let (mut extents, mut data) = (Vec::<Extent>::new(), next_data(file, 0));
    while data < size {
        let hole = fs::seek(file, SeekFrom::Hole(data)).ok().filter(|_| extents.len() + 1 < MAX_EXTENTS);
        let (start, end) = (data - data % BLOCK, hole.unwrap_or(size).max(data + 1).next_multiple_of(BLOCK));
        match extents.last_mut() {
            Some(last) if last.end == start => last.end = end,
            _ => extents.push(Extent { start, end }),
        }
        data = next_data(file, end).max(end);
    }
    extents
}

/// Writes `data`, with a hole for each page of zeros where the file system has holes.
pub fn write(file: &File, data: &[u8], mut offset: u64) -> io::Result<()> {
    let is_zeros = |page: &[u8]| page == &[0; PAGE][..page.len()];
    let mut rest = data;
    while let Some(zeros) = rest.chunks(PAGE).next().map(is_zeros) {
        let length = rest.chunks(PAGE).take_while(|page| is_zeros(page) == zeros).map(<[u8]>::len).sum();
        let (run, later) = rest.split_at(length);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !zeros || fs::fallocate(file, punch, offset, length as u64).is_err() {
            file.write_all_at(run, offset)?;
        }
        (rest, offset) = (later, offset + length as u64);
    }
    Ok(())
}
