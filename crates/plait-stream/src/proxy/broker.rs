//! Privilege separation. The process that faces clients has no right to the keys' files, which it must still read at a
//! reload. It asks a second process, the broker, which opens only what the settings name and passes the descriptor.
//!
//! The broker also starts the helpers of the tokens that the settings name, and keeps the ACME state. The proxy has no
//! say in where that goes, and only what parses as such a state passes in either direction.
//!
//! A request is one packet: an operation, and a path or a URI. The answer has the descriptor, or else the reason as text.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use plait_acme::{State, Store};
use plait_pkcs11::Uri;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{Access, Settings};
use crate::Backend;

const OPEN: u8 = b'o';
const CONNECT: u8 = b'c';
const TOKEN: u8 = b't';
const LOAD: u8 = b'l';
const SAVE: u8 = b's';

/// Room for the longest path. A longer reason is cut.
const MAX_PACKET: usize = 8192;

/// The asking end of the channel.
pub(super) struct Broker(Mutex<OwnedFd>);

impl Broker {
    /// Runs `command`, which must call [`serve`] on its standard output. It ends when this process does.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (ours, theirs) = channel()?;
        command.stdout(theirs).spawn()?;
        Ok(Self(Mutex::new(ours)))
    }

    pub fn open(&self, file: &Path) -> io::Result<File> {
        self.request(OPEN, file.as_os_str().as_bytes(), None).map(File::from)
    }

    pub fn connect(&self, socket: &Path) -> io::Result<OwnedFd> {
        self.request(CONNECT, socket.as_os_str().as_bytes(), None)
    }

    pub fn token(&self, uri: &Uri) -> io::Result<OwnedFd> {
        self.request(TOKEN, uri.as_str().as_bytes(), None)
    }

    fn request(&self, operation: u8, name: &[u8], enclosed: Option<BorrowedFd<'_>>) -> io::Result<OwnedFd> {
        let ended = || io::Error::other("the proxy's broker process has ended; restart the proxy");
        let channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        send(channel.as_fd(), &[&[operation], name].concat(), enclosed).map_err(|_| ended())?;
        let (reason, descriptor) = receive(channel.as_fd())?.ok_or_else(ended)?;
        descriptor.ok_or_else(|| io::Error::other(String::from_utf8_lossy(&reason)))
    }
}

impl Store for Broker {
    fn load(&self) -> io::Result<State> {
        State::read(File::from(self.request(LOAD, &[], None)?))
    }

    fn save(&self, newer: &State) -> io::Result<State> {
        State::read(File::from(self.request(SAVE, &[], Some(enclose(newer)?.as_fd()))?))
    }
}

/// Answers requests until the proxy has ended.
///
/// `tables` reads the settings in this process: at the start, and whenever the proxy opens `config`. `own` has this
/// process's rights.
pub fn serve(
    channel: BorrowedFd<'_>,
    config: Option<&Path>,
    own: &Access,
    tables: impl Fn() -> io::Result<Vec<Settings>>,
) -> io::Result<()> {
    let mut allowed = AllowList::default();
    allowed.update(&tables()?);
    while let Some((request, enclosed)) = receive(channel)? {
        let path = Path::new(OsStr::from_bytes(&request[1..]));
        let token = allowed.tokens.iter().find(|uri| uri.as_str().as_bytes() == &request[1..]);
        let opened = match request[0] {
            OPEN if Some(path) == config => tables().and_then(|tables| {
                allowed.update(&tables);
                File::open(path).map(OwnedFd::from)
            }),
            OPEN if allowed.files.contains(path) => File::open(path).map(OwnedFd::from),
            CONNECT if allowed.sockets.contains(path) => connect(path),
            TOKEN if let Some(uri) = token => own.token(uri),
            LOAD if allowed.acme => own.load().and_then(|state| enclose(&state)),
            SAVE if allowed.acme => save(own, enclosed),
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
    /// These stay too.
    tokens: HashSet<Uri>,
    acme: bool,
}

impl AllowList {
    fn update(&mut self, tables: &[Settings]) {
        self.files = tables.iter().flat_map(Settings::files).cloned().collect();
        for table in tables {
            self.tokens.extend(table.tokens().cloned());
            self.acme |= table.acme.is_some();
            if let Backend::Unix(socket) = &table.to {
                self.sockets.insert(socket.clone());
            }
        }
    }
}

fn save(store: &Access, newer: Option<OwnedFd>) -> io::Result<OwnedFd> {
    let newer = newer.ok_or_else(|| io::Error::other("the state did not reach the broker"))?;
    enclose(&store.save(&State::read(File::from(newer))?)?)
}

/// A state may be larger than a packet.
fn enclose(state: &State) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("acme", MemfdFlags::CLOEXEC)?);
    file.write_all(&state.encode()?)?;
    file.rewind()?;
    Ok(file.into())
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
            scope.spawn(|| serve(theirs.as_fd(), Some(&config), &Access::default(), tables).unwrap());
            let broker = Broker(Mutex::new(ours));
            let read = |file| io::read_to_string(broker.open(file)?);
            assert_eq!(read(&first).unwrap(), "one");
            assert!(read(&second).unwrap_err().to_string().contains("do not name it"));
            assert!(broker.connect(&web).is_ok());
            assert!(broker.connect(&other).is_err() && broker.request(0, first.as_os_str().as_bytes(), None).is_err());
            let token = "pkcs11:?module-path=/p.so".parse().unwrap();
            for refused in [broker.token(&token).err(), broker.load().err(), broker.save(&State::default()).err()] {
                assert!(refused.unwrap().to_string().contains("do not name it"));
            }

            fs::write(&config, "second").unwrap();
            assert_eq!([read(&config).unwrap(), read(&second).unwrap()], ["second", "two"]);
            assert!(read(&first).is_err());
        });
    }

    #[test]
    fn the_broker_writes_only_an_acme_state_and_only_in_its_place() {
        let folder = tempfile::tempdir().unwrap();
        let table = "listen = '127.0.0.1:0'\nto = 'web:80'\n\
            acme = { names = ['a.test'], agree = true, directory = 'https://ca.test/' }";
        let json = r#"{"version": 1, "accounts": [{"directory": "ca", "key": "key"}], "certificates": []}"#;
        let (state, own) = (State::read(json.as_bytes()).unwrap(), Access::direct(Some(folder.path().join("state"))));
        let (other, (ours, theirs)) = (folder.path().join("other"), channel().unwrap());
        fs::write(&other, "not a state").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| serve(theirs.as_fd(), None, &own, || Ok(vec![toml::from_str(table).unwrap()])).unwrap());
            let broker = Broker(Mutex::new(ours));
            broker.request(SAVE, other.as_os_str().as_bytes(), Some(enclose(&state).unwrap().as_fd())).unwrap();
            assert!(broker.request(SAVE, &[], Some(File::open(&other).unwrap().as_fd())).is_err());
            assert!(broker.request(SAVE, &[], None).is_err());
            assert!(broker.load().unwrap() == state && own.load().unwrap() == state);
            assert_eq!(fs::read_to_string(&other).unwrap(), "not a state");
        });
    }
}
