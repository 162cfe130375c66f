//! What is fixed while the data plane runs.

use std::sync::Arc;

use plait_crypto::Engine;
use plait_sys::tun::Tun;

pub const MAX_WORKERS: usize = 32;

/// What is fixed until the next start.
pub struct Setup {
    /// `None` on a site with no interface, which still probes its paths and schedules its streams.
    pub tun: Option<Arc<Tun>>,
    /// The UDP address to listen on. `[::]` takes both families, or IPv4 alone on a host without IPv6.
    pub listen: Option<std::net::SocketAddr>,
    /// From 1 to [`MAX_WORKERS`]; see [`auto_workers`].
    pub workers: usize,
    /// Whether to use UDP offloads.
    pub offload: bool,
    /// The firewall mark of outer packets, by which routing rules keep them out of the tunnel. Needs `NET_ADMIN`.
    pub mark: Option<u32>,
    pub engine: Engine,
}

/// The number of workers for `workers = "auto"`, when Plait may use this many cores.
///
/// One worker is one thread. Several are a dispatcher and two threads each. Handing packets between them costs about
/// half as much again, which four cores repay. The dispatcher's share of the work is then about an eighth, so that
/// past eight workers it is the limit; `examples/serial.rs` of the `plait` crate measures that.
pub fn auto_workers(cores: usize) -> usize {
    if cores < 4 { 1 } else { (cores / 2).min(8) }
}

/// The size asked for each UDP socket's buffers.
pub const SOCKET_BUFFER: usize = 4 << 20;
