//! Privilege separation. The process that faces clients has no right to the keys' files, which it must still read at a
//! reload. It asks a second process, the broker, which opens only what the settings name and passes the descriptor.
//!
//! A request is one packet: an operation and a path. The answer has the descriptor, or else the reason as text.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixStream;

use super::Settings;
use crate::Backend;

const OPEN: u8 = b'o';
const CONNECT: u8 = b'c';

/// Room for the longest path. A longer reason is cut.
const MAX_PACKET: usize = 8192;

/// How the proxy reaches files and Unix sockets. The default uses this process's own rights.
#[derive(Clone, Default)]
pub struct Access {
    broker: Option<Arc<Mutex<OwnedFd>>>,
}

impl Access {
    /// Runs `broker`, which must call [`serve`] on its standard output. It ends when this process does.
    pub fn through(mut broker: Command) -> io::Result<Self> {
        let (ours, theirs) = channel()?;
        broker.stdout(theirs).spawn()?;
        Ok(Self { broker: Some(Arc::new(Mutex::new(ours))) })
    }

    pub fn is_brokered(&self) -> bool {
        self.broker.is_some()
    }

    pub fn open(&self, file: &Path) -> io::Result<File> {
        match &self.broker {
            Some(broker) => request(broker, OPEN, file).map(File::from),
            None => File::open(file),
        }
    }

    /// Connects to a Unix socket for which this process was `denied` permission.
    pub(super) async fn connect(&self, socket: &Path, denied: io::Error) -> io::Result<UnixStream> {
        let (broker, socket) = (self.broker.clone().ok_or(denied)?, socket.to_owned());
        let connected = tokio::task::spawn_blocking(move || request(&broker, CONNECT, &socket)).await??;
        UnixStream::from_std(connected.into())
    }
}

fn request(broker: &Mutex<OwnedFd>, operation: u8, path: &Path) -> io::Result<OwnedFd> {
    let ended = || io::Error::other("the proxy's broker process has ended; restart the proxy");
    let channel = broker.lock().unwrap_or_else(PoisonError::into_inner);
    send(channel.as_fd(), &[&[operation], path.as_os_str().as_bytes()].concat(), None).map_err(|_| ended())?;
    let (reason, descriptor) = receive(channel.as_fd())?.ok_or_else(ended)?;
    descriptor.ok_or_else(|| io::Error::other(String::from_utf8_lossy(&reason)))
}

/// Answers requests until the proxy has ended.
///
/// `tables` reads the settings in this process: at the start, and whenever the proxy opens `config`.
pub fn serve(
    channel: BorrowedFd<'_>,
    config: Option<&Path>,
    tables: impl Fn() -> io::Result<Vec<Settings>>,
) -> io::Result<()> {
    let mut allowed = AllowList::default();
    allowed.update(&tables()?);
    while let Some((request, _)) = receive(channel)? {
        let path = Path::new(OsStr::from_bytes(&request[1..]));
        let opened = match request[0] {
            OPEN if Some(path) == config => tables().and_then(|tables| {
                allowed.update(&tables);
                File::open(path).map(OwnedFd::from)
            }),
            OPEN if allowed.files.contains(path) => File::open(path).map(OwnedFd::from),
            CONNECT if allowed.sockets.contains(path) => connect(path),
            _ => Err(io::Error::new(ErrorKind::PermissionDenied, "the proxy's settings do not name it")),
        };
        match opened {
            // The text is read only if the descriptor is lost on the way.
            Ok(descriptor) => send(channel, b"too many open files", Some(descriptor.as_fd()))?,
            Err(error) => send(channel, error.to_string().as_bytes(), None)?,
        }
    }
    Ok(())
}

#[derive(Default)]
struct AllowList {
    files: HashSet<PathBuf>,
    /// Those of earlier settings stay, since a reload that is refused leaves them in use.
    sockets: HashSet<PathBuf>,
}

impl AllowList {
    fn update(&mut self, tables: &[Settings]) {
        self.files = tables.iter().flat_map(Settings::files).cloned().collect();
        for table in tables {
            if let Backend::Unix(socket) = &table.to {
                self.sockets.insert(socket.clone());
            }
        }
    }
}

/// Does not wait for a server whose backlog is full.
fn connect(path: &Path) -> io::Result<OwnedFd> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket.into())
}

fn channel() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

fn send(channel: BorrowedFd<'_>, packet: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let packet = [IoSlice::new(&packet[..packet.len().min(MAX_PACKET)])];
    retry_on_intr(|| rustix::net::sendmsg(channel, &packet, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// A packet, which is never empty, and its descriptor. `None` once the other process has ended.
fn receive(channel: BorrowedFd<'_>) -> io::Result<Option<(Vec<u8>, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut packet = vec![0; MAX_PACKET];
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(channel, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    packet.truncate(received.bytes);
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((!packet.is_empty()).then_some((packet, descriptor)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::{fs, thread};

    use super::*;
    use crate::proxy::CertificateFiles;

    #[test]
    fn the_broker_opens_only_what_the_settings_name() {
        let folder = tempfile::tempdir().unwrap();
        let [config, first, second, web, other] =
            ["config", "first", "second", "web", "other"].map(|name| folder.path().join(name));
        for (file, text) in [(&config, "first"), (&first, "one"), (&second, "two")] {
            fs::write(file, text).unwrap();
        }
        let _servers = [&web, &other].map(|path| UnixListener::bind(path).unwrap());
        let tables = || {
            let cert = CertificateFiles { cert: folder.path().join(fs::read_to_string(&config)?), key: None };
            Ok(vec![Settings::new(([127, 0, 0, 1], 0).into(), Backend::Unix(web.clone()), vec![cert])])
        };
        let (ours, theirs) = channel().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| serve(theirs.as_fd(), Some(&config), tables).unwrap());
            let broker = Mutex::new(ours);
            let read = |file| io::read_to_string(File::from(request(&broker, OPEN, file)?));
            assert_eq!(read(&first).unwrap(), "one");
            assert!(read(&second).unwrap_err().to_string().contains("do not name it"));
            assert!(request(&broker, CONNECT, &web).is_ok());
            assert!(request(&broker, CONNECT, &other).is_err() && request(&broker, 0, &first).is_err());

            fs::write(&config, "second").unwrap();
            assert_eq!([read(&config).unwrap(), read(&second).unwrap()], ["second", "two"]);
            assert!(read(&first).is_err());
        });
    }
}
