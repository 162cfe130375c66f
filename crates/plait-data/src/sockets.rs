//! The UDP sockets that the tunnel's ids and targets stand for.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
};

use plait_core::{
    api::Bind,
    io::{LaneId, SocketId, Target},
    policy::table::PRIORITIES,
};
use plait_sys::udp::{self, Udp};
use rustc_hash::FxHashMap;

use crate::{
    config::{SOCKET_BUFFER, Setup},
    poller::Poller,
};

pub struct Sockets {
    options: udp::Options,
    /// That of each thread that receives.
    pollers: Vec<Arc<Poller>>,
    /// One for each priority and receiver, all on one port.
    listeners: Vec<Arc<Udp>>,
    /// By serial, each with the index of its receiver.
    dialled: FxHashMap<u64, (Arc<Udp>, usize)>,
    /// What the kernel granted of [`SOCKET_BUFFER`].
    pub buffer: Option<usize>,
}

impl Sockets {
    /// `binds` is false if the listening sockets are to come from an earlier process.
    pub fn new(setup: &Setup, binds: bool, pollers: Vec<Arc<Poller>>) -> io::Result<Self> {
        let options = udp::Options { mark: setup.mark, gro: setup.offload, buffer: SOCKET_BUFFER };
        let mut sockets = Self { options, pollers, listeners: Vec::new(), dialled: FxHashMap::default(), buffer: None };
        if let Some(address) = setup.listen.filter(|_| binds) {
            sockets.listen(address, None)?;
        }
        Ok(sockets)
    }

    /// Listens on a port that the kernel picks, and returns it.
    pub fn listen_anew(&mut self, bind: Option<&Bind>) -> io::Result<Option<u16>> {
        let any = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
        match bind {
            Some(Bind::Interface(name)) => self.listen(any, Some(name)),
            Some(Bind::Address(local)) => self.listen(SocketAddr::new(*local, 0), None),
            None => self.listen(any, None),
        }?;
        self.listen_port()
    }

    fn listen(&mut self, address: SocketAddr, device: Option<&str>) -> io::Result<()> {
        let group = Udp::listen(address, device, self.group_size(), &self.options)?;
        self.listeners.clear();
        self.add_listeners(group)
    }

    pub fn adopt_listeners(&mut self, files: Vec<OwnedFd>) -> io::Result<()> {
        self.add_listeners(files.into_iter().map(|file| self.adopt(file)).collect::<Result<_, _>>()?)
    }

    /// Gives each receiver its share of an earlier process's group. One that is too large stays so, since closing a
    /// socket would lose what it holds.
    pub fn grow_listeners(&mut self) -> io::Result<()> {
        let Some(first) = self.listeners.first() else { return Ok(()) };
        self.add_listeners(first.grow(self.listeners.len(), self.group_size(), &self.options)?)
    }

    fn group_size(&self) -> usize {
        usize::from(PRIORITIES) * self.pollers.len()
    }

    fn add_listeners(&mut self, sockets: Vec<Udp>) -> io::Result<()> {
        let priorities = usize::from(PRIORITIES);
        for socket in sockets.into_iter().map(Arc::new) {
            let index = self.listeners.len();
            self.pollers[index / priorities % self.pollers.len()].watch_udp(&socket, (index % priorities) as u8)?;
            self.listeners.push(socket);
        }
        self.buffer = self.listeners.first().and_then(|socket| socket.receive_buffer().ok());
        Ok(())
    }

    pub fn listen_port(&self) -> io::Result<Option<u16>> {
        self.listeners.first().map(|socket| Ok(socket.local_address()?.port())).transpose()
    }

    pub fn receivers(&self) -> usize {
        self.pollers.len()
    }

    /// Returns the new socket's port. A lane always has the same receiver, which keeps its order.
    pub fn open(&mut self, id: SocketId, socket: Udp, lane: LaneId, priority: u8) -> io::Result<u16> {
        let (socket, receiver) = (Arc::new(socket), (lane.serial % self.pollers.len() as u64) as usize);
        let port = socket.local_address()?.port();
        self.pollers[receiver].watch_udp(&socket, priority)?;
        self.buffer = self.buffer.or_else(|| socket.receive_buffer().ok());
        self.dialled.insert(id.serial, (socket, receiver));
        Ok(port)
    }

    pub fn set_priority(&self, id: SocketId, priority: u8) {
        if let Some((socket, receiver)) = self.dialled.get(&id.serial) {
            // If this fails, the socket is still read, at its old priority.
            let _ = self.pollers[*receiver].watch_udp(socket, priority);
        }
    }

    pub fn close(&mut self, id: SocketId) {
        if let Some((socket, receiver)) = self.dialled.remove(&id.serial) {
            self.pollers[receiver].forget(socket);
        }
    }

    pub fn listeners(&self) -> &[Arc<Udp>] {
        &self.listeners
    }

    pub fn adopt(&self, file: OwnedFd) -> io::Result<Udp> {
        Udp::adopt(file, &self.options)
    }

    /// Another process may have left GRO on.
    pub fn settle(&self) {
        let all = self.listeners.iter().chain(self.dialled.values().map(|(socket, _)| socket));
        all.filter(|_| !self.options.gro).for_each(|socket| socket.set_gro(false));
    }

    /// A socket that nobody reads until it is [opened](Self::open).
    pub fn dial(&self, remote: SocketAddr, bind: Option<&Bind>) -> io::Result<Udp> {
        match bind {
            Some(Bind::Interface(name)) => Udp::dial(remote, Some(name), None, &self.options),
            Some(Bind::Address(local)) => Udp::dial(remote, None, Some(*local), &self.options),
            None => Udp::dial(remote, None, None, &self.options),
        }
    }

    pub fn get(&self, target: Target) -> Option<&Arc<Udp>> {
        match target {
            Target::Dialled(id) => self.dialled.get(&id.serial).map(|(socket, _)| socket),
            Target::Listener { priority, .. } => self.listeners.get(usize::from(priority)),
            Target::Carrier(_) => None,
        }
    }
}
