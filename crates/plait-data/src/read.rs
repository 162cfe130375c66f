//! Reads the TUN device.

use std::io;

use plait_core::drops::{Dropped, Drops};
use plait_sys::tun::Tun;

/// The length of a queue's next frame, which is now in `frame`; `None` if there is none.
pub fn read(tun: &Tun, queue: usize, frame: &mut [u8], drops: &Drops) -> io::Result<Option<usize>> {
    match tun.read(queue, frame) {
        Ok(len) => Ok(Some(len)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        // The kernel had a packet that it could not describe in a virtio header, and dropped it.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            drops.add(Dropped::Interface, 1);
            Ok(None)
        }
        Err(error) => Err(io::Error::new(error.kind(), format!("the tunnel's interface is gone: {error}"))),
    }
}
