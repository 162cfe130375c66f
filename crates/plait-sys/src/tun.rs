//! The TUN device.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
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
const TCP_OFFLOADS: libc::c_uint = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
const ALL_OFFLOADS: libc::c_uint = TCP_OFFLOADS | libc::TUN_F_USO4 | libc::TUN_F_USO6;

/// A non-blocking TUN device, which goes away when the last process that has it drops this.
pub struct Tun {
    /// It is also what is read, if there are no `queues`.
    writer: OwnedFd,
    queues: Vec<OwnedFd>,
    index: u32,
    /// Whether packets have a virtio header. That is fixed when the device is made, and offloads are not.
    has_header: bool,
    /// The kernel's `TUN_F_` flags.
    offloads: libc::c_uint,
    refuses_joined: AtomicBool,
}

impl Tun {
    /// Makes the device and brings it up, with no addresses. If the kernel refuses offloads, it goes without. A
    /// persistent device that exists already keeps its one queue.
    pub fn create(name: &str, offload: bool, queues: usize) -> io::Result<Self> {
        let (writer, queues) = match (queues > 1).then(|| with_queues(name, queues)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Some(Ok(files)) => files,
            _ => (open(name, false)?, Vec::new()),
        };
        // Only the initial user namespace may ask for this; elsewhere the default does.
        let _ = writer.set_tx_queue_len(QUEUE);
        queues.iter().chain([&writer]).try_for_each(|file| file.set_nonblocking(true))?;
        let files = [&writer].into_iter().chain(&queues).map(|file| file.as_fd().try_clone_to_owned());
        let tun = Self::adopt(files.collect::<Result<_, _>>()?, offload)?;
        writer.enabled(true)?;
        Ok(tun)
    }

    /// Takes another's [`files`](Self::files), and turns the device's offloads on or off. It keeps its queues.
    pub fn adopt(mut files: Vec<OwnedFd>, offload: bool) -> io::Result<Self> {
        if files.is_empty() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let writer = files.remove(0);
        let (index, has_header) = describe(&writer)?;
        let choices = if offload && has_header { &[ALL_OFFLOADS, TCP_OFFLOADS][..] } else { &[] };
        let offloads = choices.iter().copied().find(|flags| set_offloads(&writer, *flags).is_ok()).unwrap_or(0);
        set_offloads(&writer, offloads)?;
        Ok(Self { writer, queues: files, index, has_header, offloads, refuses_joined: AtomicBool::new(false) })
    }

    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.writer].into_iter().chain(&self.queues).map(AsFd::as_fd)
    }

    /// Undoes another's [`adopt`](Self::adopt).
    pub fn restore_offloads(&self) -> io::Result<()> {
        set_offloads(&self.writer, self.offloads)
    }

    pub fn queues(&self) -> usize {
        self.queues.len().max(1)
    }

    /// The file to wait on for a queue, if the device has so many. The kernel gives each flow to one of them, for good.
    pub fn queue(&self, queue: usize) -> Option<BorrowedFd<'_>> {
        let only = Some(&self.writer).filter(|_| queue == 0);
        self.queues.get(queue).or(only).map(AsFd::as_fd)
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether TCP segments may come and go joined.
    pub fn tcp_offload(&self) -> bool {
        self.offloads != 0
    }

    /// Whether UDP datagrams may come and go joined (Linux 6.2).
    pub fn udp_offload(&self) -> bool {
        self.offloads == ALL_OFFLOADS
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
        if self.has_header { 0 } else { VIRTIO_LEN }
    }
}

/// With a virtio header if the kernel allows, so that a process that takes over can turn offloads on.
fn open(name: &str, multi_queue: bool) -> io::Result<SyncDevice> {
    let builder = || DeviceBuilder::new().name(name).mtu(MTU).multi_queue(multi_queue).enable(false);
    let build = |offload| builder().offload(offload).build_sync();
    build(true).or_else(|_| build(false))
}

/// Returns a file that only writes, and those that read.
fn with_queues(name: &str, count: usize) -> io::Result<(SyncDevice, Vec<SyncDevice>)> {
    // Opened by its name, another site's device would silently get more queues. Taking a name that is in use fails.
    let writer = open("plaitnew%d", true)?;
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

/// The device's index, and whether its packets have a virtio header.
#[allow(unsafe_code)]
fn describe(file: &OwnedFd) -> io::Result<(u32, bool)> {
    // SAFETY: a request of zeros is valid, and the kernel writes its flags and a name that ends in a zero.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        if libc::ioctl(file.as_raw_fd(), libc::TUNGETIFF, &mut request) < 0 {
            return Err(io::Error::last_os_error());
        }
        match libc::if_nametoindex(request.ifr_name.as_ptr()) {
            0 => Err(io::Error::last_os_error()),
            index => Ok((index, libc::c_int::from(request.ifr_ifru.ifru_flags) & libc::IFF_VNET_HDR != 0)),
        }
    }
}

#[allow(unsafe_code)]
fn set_offloads(file: &OwnedFd, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: the argument is a number, and no memory is touched.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
