//! What every peer uses of the site, on the dispatcher's thread.

use std::{io, net::SocketAddr, sync::Arc};

use plait_core::{
    policy::table::PRIORITIES,
    tx::{pool::Pool, segment::Packet},
};
use plait_crypto::Engine;
use plait_sys::udp::{self, Udp};
use tokio::sync::mpsc;

use crate::{SOCKET_BUFFER, Setup, poller::Poller, send::Outbox, shared::Shared, workers::Workers};
use plait_core::api::{Bind, Event, SiteConfig};

/// The memory of all outbound packets together. Past it, the largest queue loses its oldest.
const POOL_BYTES: usize = 24 << 20;

pub struct Context {
    pub shared: Arc<Shared>,
    pub site: SiteConfig,
    pub engine: Engine,
    pub pool: Pool,
    pub outbox: Outbox,
    pub poller: Arc<Poller>,
    /// `None` with one worker.
    pub workers: Option<Workers>,
    pub offload: bool,
    /// One socket for each priority and worker, all on one port.
    pub listeners: Vec<Arc<Udp>>,
    pub listen_port: Option<u16>,
    pub socket_buffer: Option<usize>,
    options: udp::Options,
    events: mpsc::Sender<Event>,
    spare_lists: Vec<Vec<Packet>>,
    lanes_made: u64,
}

impl Context {
    pub fn new(
        setup: Setup,
        shared: Arc<Shared>,
        workers: Option<Workers>,
        events: mpsc::Sender<Event>,
    ) -> io::Result<Self> {
        let mut cx = Self {
            poller: Arc::new(Poller::new(&shared.stop)?),
            shared,
            site: SiteConfig::default(),
            engine: setup.engine,
            pool: Pool::new(POOL_BYTES),
            outbox: Outbox::default(),
            workers,
            offload: setup.offload,
            listeners: Vec::new(),
            listen_port: None,
            socket_buffer: None,
            options: udp::Options { mark: setup.mark, gro: setup.offload, buffer: SOCKET_BUFFER },
            events,
            spare_lists: Vec::new(),
            lanes_made: 0,
        };
        if let Some(address) = setup.listen {
            let priorities = usize::from(PRIORITIES);
            for (index, socket) in
                Udp::listen(address, priorities * cx.worker_count(), &cx.options)?.into_iter().enumerate()
            {
                let socket = Arc::new(socket);
                cx.watch(&socket, (index % priorities) as u8, (index / priorities) as u64)?;
                cx.listen_port = Some(socket.local_address()?.port());
                cx.listeners.push(socket);
            }
        }
        Ok(cx)
    }

    pub fn worker_count(&self) -> usize {
        self.workers.as_ref().map_or(1, |workers| workers.pollers.len())
    }

    /// A socket that nobody reads until it is [watched](Self::watch).
    pub fn dial(&self, remote: SocketAddr, bind: Option<&Bind>) -> io::Result<Udp> {
        match bind {
            Some(Bind::Interface(name)) => Udp::dial(remote, Some(name), None, &self.options),
            Some(Bind::Address(local)) => Udp::dial(remote, None, Some(*local), &self.options),
            None => Udp::dial(remote, None, None, &self.options),
        }
    }

    /// Has the worker that `spread` selects read from `socket`.
    pub fn watch(&mut self, socket: &Arc<Udp>, priority: u8, spread: u64) -> io::Result<()> {
        self.socket_buffer = self.socket_buffer.or_else(|| socket.receive_buffer().ok());
        let index = (spread % self.worker_count() as u64) as usize;
        self.workers.as_ref().map_or(&self.poller, |workers| &workers.pollers[index]).watch_udp(socket, priority)
    }

    /// Whether there was room for the event. Each is repeated until it has had its effect.
    pub fn emit(&self, event: Event) -> bool {
        self.events.try_send(event).is_ok()
    }

    pub fn new_lane_id(&mut self) -> u64 {
        self.lanes_made += 1;
        self.lanes_made
    }

    /// An empty list for a batch's packets.
    pub fn new_list(&mut self) -> Vec<Packet> {
        self.spare_lists.pop().unwrap_or_default()
    }

    pub fn release(&mut self, mut packets: Vec<Packet>) {
        packets.drain(..).for_each(|packet| packet.release(&mut self.pool));
        self.spare_lists.push(packets);
    }

    /// Whether another batch can be sent now.
    pub fn has_room(&mut self) -> bool {
        while let Some(packets) = self.workers.as_mut().and_then(Workers::take_sent) {
            self.release(packets);
        }
        self.workers.as_ref().is_none_or(Workers::has_room)
    }
}
