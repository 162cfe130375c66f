//! The files that pass from one process to the next, so that nothing is ever unbound.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use ipnet::IpNet;
use plait_control::node::handover::format::{Host, Use};
use plait_sys::tun::Tun;
use socket2::SockRef;
use tokio::net::TcpListener;

/// What this process would hand over, but for the forwards' listeners and the data plane's sockets.
#[derive(Default)]
pub struct Holdings {
    /// With its name.
    pub tun: Option<(String, Arc<Tun>)>,
    files: Vec<(Use, OwnedFd)>,
}

/// What an earlier process has handed over. At a plain start it is empty.
#[derive(Default)]
pub struct Inherited {
    pub is_takeover: bool,
    pub addresses: Vec<IpNet>,
    pub up: Vec<String>,
    files: Vec<(Use, OwnedFd)>,
}

impl Holdings {
    pub fn add(&mut self, purpose: Use, file: impl AsFd) -> io::Result<()> {
        self.files.push((purpose, file.as_fd().try_clone_to_owned()?));
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (Use, BorrowedFd<'_>)> {
        let queues =
            self.tun.iter().flat_map(|(name, tun)| tun.files().map(|file| (Use::Interface(name.clone()), file)));
        queues.chain(self.files.iter().map(|(purpose, file)| (purpose.clone(), file.as_fd())))
    }

    /// Closes the others.
    pub fn into_lock(self) -> Option<OwnedFd> {
        self.files.into_iter().find(|(purpose, _)| *purpose == Use::Lock).map(|(_, file)| file)
    }
}

impl Inherited {
    pub fn new(host: &Host, files: &mut [Option<OwnedFd>]) -> Self {
        let files =
            host.descriptors.iter().filter_map(|(purpose, it)| Some((purpose.clone(), files.get_mut(it.0)?.take()?)));
        Self { is_takeover: true, addresses: host.addresses.clone(), up: host.up.clone(), files: files.collect() }
    }

    pub fn has(&self, purpose: &Use) -> bool {
        self.files.iter().any(|(held, _)| held == purpose)
    }

    pub fn take_all(&mut self, purpose: &Use) -> Vec<OwnedFd> {
        self.files.extract_if(.., |(held, _)| held == purpose).map(|(_, file)| file).collect()
    }

    /// The listener that had this purpose and address, or else a new one. `bind` is told whether to share its port.
    pub fn listen(
        &mut self,
        purpose: fn(SocketAddr) -> Use,
        address: SocketAddr,
        bind: &dyn Fn(SocketAddr, bool) -> io::Result<TcpListener>,
    ) -> io::Result<TcpListener> {
        if let Some(file) = self.take_all(&purpose(address)).pop() {
            return TcpListener::from_std(file.into());
        }
        // One that is about to be closed may be in the way, as when only the address of a port changes.
        let on_port = |purpose: &Use| matches!(purpose, Use::Links(at) | Use::Metrics(at) | Use::Forward(at) if at.port() == address.port());
        let rivals: Vec<_> =
            self.files.iter().filter(|(purpose, _)| on_port(purpose)).map(|(_, file)| SockRef::from(file)).collect();
        let share = |on| rivals.iter().try_for_each(|rival| rival.set_reuse_port(on));
        let listener = share(true).and_then(|()| bind(address, !rivals.is_empty()));
        share(false)?;
        let listener = listener?;
        if !rivals.is_empty() {
            SockRef::from(&listener).set_reuse_port(false)?;
        }
        Ok(listener)
    }
}
