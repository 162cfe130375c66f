//! The Unix socket between the two processes. Every call blocks, up to a deadline.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    time::{Duration, Instant},
};

use plait_control::node::handover::{Note, Outcome, format::HEADER_LEN};
use plait_core::api::handover::Annex;
use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, recvmsg, sendmsg,
    },
};

use crate::api::by_short_name;

/// The kernel takes up to 253 at once.
const DESCRIPTORS_PER_BYTE: usize = 250;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_BYTE));
/// For a note with nothing attached, which waits only if the other process has left much unread.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);
/// What has arrived is read even past the deadline, since it may be this process that was held up.
const GLANCE: Duration = Duration::from_micros(1);

pub struct Connection {
    socket: UnixStream,
    /// Whether a frame was written in part. Whatever followed it would be taken for the rest.
    is_torn: bool,
}

pub struct Frame {
    pub note: Note,
    pub annex: Annex,
    pub files: Vec<Option<OwnedFd>>,
}

/// Why there is no frame.
#[derive(Debug, thiserror::Error)]
pub enum Silence {
    #[error("the other process has gone")]
    Closed,
    #[error("the other process has gone in the middle of a message")]
    Torn,
    #[error("the other process has not answered in time")]
    Late,
    #[error(transparent)]
    Failed(io::Error),
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        Ok(Self { socket, is_torn: false })
    }

    /// `None` if nobody listens there.
    pub fn to(path: &Path) -> io::Result<Option<Self>> {
        match by_short_name(path, |name| UnixStream::connect(name)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
            socket => Self::new(socket?).map(Some),
        }
    }

    pub fn say(&mut self, note: &Note) -> io::Result<()> {
        self.send(note, &Annex::default(), &[], WRITE_TIMEOUT)
    }

    /// Says whether the other process can no longer take the end of the connection for this one's death.
    pub fn abort(&mut self, reason: &str) -> bool {
        self.say(&Note::Abort(reason.into())).is_ok() || self.is_torn
    }

    pub fn send(&mut self, note: &Note, annex: &Annex, files: &[BorrowedFd<'_>], timeout: Duration) -> io::Result<()> {
        if self.is_torn {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let ((header, json), deadline) = (note.encode(annex, files.len())?, Instant::now() + timeout);
        self.write(&header, &[], deadline)?;
        files.chunks(DESCRIPTORS_PER_BYTE).try_for_each(|files| self.write(&[0], files, deadline))?;
        [&json, &*annex.secrets, &annex.bytes].into_iter().try_for_each(|bytes| self.write(bytes, &[], deadline))?;
        self.is_torn = false;
        Ok(())
    }

    pub fn receive(&mut self, timeout: Duration) -> Result<Frame, Silence> {
        let (deadline, mut header, mut files) = (Instant::now() + timeout, [0; HEADER_LEN], Vec::new());
        self.read(&mut header[..1], deadline)
            .map_err(|why| if matches!(why, Silence::Torn) { Silence::Closed } else { why })?;
        self.read(&mut header[1..], deadline)?;
        let [json, secrets, bytes, descriptors] = Note::lengths(&header).map_err(Silence::Failed)?;
        for _ in 0..descriptors.div_ceil(DESCRIPTORS_PER_BYTE) {
            self.read_descriptors(&mut files, deadline)?;
        }
        let (mut json, mut annex) = (vec![0; json], Annex { secrets: vec![0; secrets].into(), bytes: vec![0; bytes] });
        [&mut json, &mut *annex.secrets, &mut annex.bytes]
            .into_iter()
            .try_for_each(|part| self.read(part, deadline))?;
        Ok(Frame { note: Note::decode(&json).map_err(Silence::Failed)?, annex, files })
    }

    fn write(&mut self, mut bytes: &[u8], files: &[BorrowedFd<'_>], deadline: Instant) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !files.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(files));
            }
            self.socket.set_write_timeout(Some(left(deadline)?))?;
            let sent =
                retry_on_intr(|| sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL));
            (bytes, self.is_torn) = (&bytes[sent?..], true);
        }
        Ok(())
    }

    fn read(&mut self, mut buffer: &mut [u8], deadline: Instant) -> Result<(), Silence> {
        while !buffer.is_empty() {
            self.socket.set_read_timeout(Some(left(deadline).unwrap_or(GLANCE)))?;
            match self.socket.read(buffer) {
                Ok(0) => return Err(Silence::Torn),
                Ok(len) => buffer = &mut buffer[len..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn read_descriptors(&mut self, files: &mut Vec<Option<OwnedFd>>, deadline: Instant) -> Result<(), Silence> {
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        self.socket.set_read_timeout(Some(left(deadline).unwrap_or(GLANCE)))?;
        let receive = || recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
        let received = retry_on_intr(receive).map_err(io::Error::from)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = message {
                files.extend(more.map(Some));
            }
        }
        match received.bytes {
            0 => Err(Silence::Torn),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(io::Error::other("too many open files").into()),
            _ => Ok(()),
        }
    }
}

impl Silence {
    pub fn outcome(&self) -> Outcome<'static> {
        match self {
            Self::Closed => Outcome::Closed,
            Self::Torn => Outcome::Torn,
            Self::Late | Self::Failed(_) => Outcome::Failed,
        }
    }
}

impl From<io::Error> for Silence {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The kernel says this only after all that was written has been read.
            ErrorKind::ConnectionReset => Self::Torn,
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Late,
            _ => Self::Failed(error),
        }
    }
}

fn left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::fd::AsFd, thread};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(20);

    fn pair() -> [Connection; 2] {
        <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|socket| Connection::new(socket).unwrap())
    }

    #[test]
    fn a_frame_brings_its_annex_and_more_descriptors_than_one_message_takes() {
        let ([mut old, mut new], file) = (pair(), File::open("/dev/null").unwrap());
        let annex = Annex { secrets: vec![1; 40].into(), bytes: vec![2; 3 << 20] };
        let frame = thread::scope(|scope| {
            scope.spawn(|| old.send(&Note::Ready, &annex, &[file.as_fd(); 300], PATIENCE).unwrap());
            new.receive(PATIENCE).unwrap()
        });
        assert!(frame.annex.secrets == annex.secrets && frame.annex.bytes == annex.bytes);
        assert_eq!(frame.files.len(), 300);
    }

    #[test]
    fn an_abort_is_read_though_its_sender_has_closed_with_something_unread() {
        let [mut old, mut new] = pair();
        new.say(&Note::Imported).unwrap();
        assert!(old.abort("late"));
        drop(old);
        assert!(matches!(new.receive(PATIENCE).unwrap().note, Note::Abort(_)));
        assert!(matches!(new.receive(PATIENCE), Err(Silence::Closed)));
    }

    #[test]
    fn an_answer_that_came_in_time_is_read_by_a_process_that_was_held_up() {
        let [mut old, mut new] = pair();
        new.say(&Note::Serving).unwrap();
        assert!(matches!(old.receive(Duration::ZERO).unwrap().note, Note::Serving));
        assert!(matches!(old.receive(Duration::ZERO), Err(Silence::Late)));
    }

    #[test]
    fn nothing_can_complete_a_frame_that_was_cut_short() {
        let [mut old, mut new] = pair();
        let annex = Annex { bytes: vec![0; 16 << 20], ..Annex::default() };
        old.send(&Note::Ready, &annex, &[], Duration::from_millis(200)).unwrap_err();
        assert!(old.abort("late"));
        assert_eq!(old.say(&Note::Go).unwrap_err().kind(), ErrorKind::BrokenPipe);
        drop(old);
        assert!(matches!(new.receive(PATIENCE), Err(Silence::Torn)));
    }
}
