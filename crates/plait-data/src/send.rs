//! Hands sealed packets to a UDP socket.

use std::io;

use plait_core::{
    io::{SendErrors, Target, Transmit},
    tx::encode::Datagrams,
};
use plait_sys::udp::Udp;
use rustix::io::Errno;

/// Sends what `transmit` was sealed into, and says what the kernel would not take.
pub fn send<'a>(runs: impl Iterator<Item = Datagrams<'a>>, transmit: &Transmit, socket: &Udp) -> SendErrors {
    let (to, from) = match transmit.target {
        Target::Listener { to, .. } => (Some(to.remote), to.local),
        _ => (None, None),
    };
    let mut errors = SendErrors::default();
    for Datagrams { bytes, segment, class } in runs {
        let send = |bytes| {
            let attempt = || socket.send(bytes, segment, class, to, from);
            // A connected socket reports an earlier packet's ICMP error in place of sending this one.
            attempt().or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Err(error) } else { attempt() })
        };
        let batched = transmit.gso && bytes.len() > segment;
        if batched {
            let Err(error) = send(bytes) else { continue };
            let maybe_gso = matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::INVAL));
            // A trial of GSO that went singly would be taken for a success.
            if !maybe_gso || transmit.batch.is_control() {
                errors.gso_refused |= maybe_gso;
                count(&mut errors, &error, bytes.len().div_ceil(segment));
                continue;
            }
        }
        for (index, packet) in bytes.chunks(segment).enumerate() {
            match send(packet) {
                // What failed as a batch works alone, so the offload is at fault and not the size or the route.
                Ok(()) => errors.gso_refused |= batched && index == 0,
                Err(error) => count(&mut errors, &error, 1),
            }
        }
    }
    errors
}

fn count(errors: &mut SendErrors, error: &io::Error, packets: usize) {
    if Errno::from_io_error(error) == Some(Errno::MSGSIZE) {
        errors.too_big += packets;
    } else {
        (errors.failed, errors.errno) = (errors.failed + packets, error.raw_os_error());
    }
}
