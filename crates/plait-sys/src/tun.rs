//! The TUN device.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use tun_rs::{DeviceBuilder, SyncDevice};

/// The device's MTU, whatever the paths' are. If it were smaller than a LAN's, or ever shrank, the kernel would drop
/// large packets and rely on ICMP; the data plane resegments them or carries them in parts.
/// It is the largest that switches commonly take, and so above AWS's 9001.
pub const MTU: u16 = 9216;

/// The length of the `virtio_net_hdr` that precedes each packet when offloads are on.
pub const VIRTIO_LEN: usize = 10;

/// Packets that the kernel holds while the dispatcher is busy.
const QUEUE: u32 = 4096;

/// A non-blocking TUN device, which goes away when this is dropped.
pub struct Tun {
    device: SyncDevice,
    index: u32,
    refuses_joined: AtomicBool,
}

impl Tun {
    /// Makes the device and brings it up, with no addresses. If the kernel refuses offloads, it goes without.
    pub fn create(name: &str, offload: bool) -> io::Result<Self> {
        let build = |offload| DeviceBuilder::new().name(name).mtu(MTU).offload(offload).build_sync();
        let device = build(offload).or_else(|error| if offload { build(false) } else { Err(error) })?;
        // Only the initial user namespace may ask for this; elsewhere the default does.
        let _ = device.set_tx_queue_len(QUEUE);
        device.set_nonblocking(true)?;
        Ok(Self { index: device.if_index()?, device, refuses_joined: AtomicBool::new(false) })
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether packets have a virtio header, and TCP segments may come and go joined.
    pub fn tcp_offload(&self) -> bool {
        self.device.tcp_gso()
    }

    /// Whether UDP datagrams may come and go joined (Linux 6.2).
    pub fn udp_offload(&self) -> bool {
        self.device.udp_gso()
    }

    /// Whether the kernel has refused a joined packet whose parts it took singly.
    pub fn refuses_joined(&self) -> bool {
        self.refuses_joined.load(Relaxed)
    }

    /// Returns whether that was already known.
    pub fn note_refused_joined(&self) -> bool {
        self.refuses_joined.swap(true, Relaxed)
    }

    /// Reads a virtio header, blank without offloads, and one packet.
    pub fn read(&self, frame: &mut [u8]) -> io::Result<usize> {
        let blank = self.blank_len();
        frame[..blank].fill(0);
        Ok(blank + rustix::io::read(self, &mut frame[blank..])?)
    }

    /// Writes a virtio header, which must be blank without offloads, and one packet.
    pub fn write(&self, frame: &[u8]) -> io::Result<()> {
        rustix::io::write(self, &frame[self.blank_len()..])?;
        Ok(())
    }

    fn blank_len(&self) -> usize {
        if self.tcp_offload() { 0 } else { VIRTIO_LEN }
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
