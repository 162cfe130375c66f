//! The TUN device.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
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
    /// It is also what is read, if there are no `queues`.
    writer: SyncDevice,
    queues: Vec<SyncDevice>,
    index: u32,
    refuses_joined: AtomicBool,
}

impl Tun {
    /// Makes the device and brings it up, with no addresses. If the kernel refuses offloads, it goes without. A
    /// persistent device that exists already keeps its one queue.
    pub fn create(name: &str, offload: bool, queues: usize) -> io::Result<Self> {
        let (writer, queues) = match (queues > 1).then(|| with_queues(name, offload, queues)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Some(Ok(files)) => files,
            _ => (open(name, offload, false)?, Vec::new()),
        };
        // Only the initial user namespace may ask for this; elsewhere the default does.
        let _ = writer.set_tx_queue_len(QUEUE);
        queues.iter().chain([&writer]).try_for_each(|file| file.set_nonblocking(true))?;
        writer.enabled(true)?;
        Ok(Self { index: writer.if_index()?, writer, queues, refuses_joined: AtomicBool::new(false) })
    }

    /// The file to wait on for a queue, if the device has so many. The kernel gives each flow to one of them, for good.
    pub fn queue(&self, queue: usize) -> Option<BorrowedFd<'_>> {
        let only = Some(&self.writer).filter(|_| queue == 0);
        self.queues.get(queue).or(only).map(AsFd::as_fd)
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether packets have a virtio header, and TCP segments may come and go joined.
    pub fn tcp_offload(&self) -> bool {
        self.writer.tcp_gso()
    }

    /// Whether UDP datagrams may come and go joined (Linux 6.2).
    pub fn udp_offload(&self) -> bool {
        self.writer.udp_gso()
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
    pub fn read(&self, queue: usize, frame: &mut [u8]) -> io::Result<usize> {
        let (file, blank) = (self.queue(queue).ok_or(io::ErrorKind::WouldBlock)?, self.blank_len());
        frame[..blank].fill(0);
        Ok(blank + rustix::io::read(file, &mut frame[blank..])?)
    }

    /// Writes a virtio header, which must be blank without offloads, and one packet.
    pub fn write(&self, frame: &[u8]) -> io::Result<()> {
        rustix::io::write(&self.writer, &frame[self.blank_len()..])?;
        Ok(())
    }

    fn blank_len(&self) -> usize {
        if self.tcp_offload() { 0 } else { VIRTIO_LEN }
    }
}

fn open(name: &str, offload: bool, multi_queue: bool) -> io::Result<SyncDevice> {
    let builder = || DeviceBuilder::new().name(name).mtu(MTU).multi_queue(multi_queue).enable(false);
    let build = |offload| builder().offload(offload).build_sync();
    build(offload).or_else(|error| if offload { build(false) } else { Err(error) })
}

/// Returns a file that only writes, and those that read.
fn with_queues(name: &str, offload: bool, count: usize) -> io::Result<(SyncDevice, Vec<SyncDevice>)> {
    // Opened by its name, another site's device would silently get more queues. Taking a name that is in use fails.
    let writer = open("plaitnew%d", offload, true)?;
    writer.set_name(name)?;
    let queues = (0..count).map(|_| writer.try_clone()).collect::<Result<_, _>>()?;
    // The kernel moves a flow to the queue that its replies are written to, which would reorder it, and leave one
    // reader with everything. It takes no note of what a detached queue writes.
    detach(&writer)?;
    Ok((writer, queues))
}

#[allow(unsafe_code)]
fn detach(queue: &SyncDevice) -> io::Result<()> {
    // SAFETY: a request of zeros is valid, and the kernel only reads it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_ifru.ifru_flags = libc::IFF_DETACH_QUEUE as _;
        libc::ioctl(queue.as_raw_fd(), libc::TUNSETQUEUE, &request)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
