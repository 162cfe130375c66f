//! The process that loads a token's module. Its standard input is the socket.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use rustix::process::{Signal, getpid, kill_process};

use crate::Uri;
use crate::error::{Error, unavailable};
use crate::token::Token;
use crate::wire::{self, Request};

const ARGUMENT: &str = "pkcs11-helper";
const URI_VARIABLE: &str = "PLAIT_PKCS11_URI";
/// For a module to close its session.
const TIME_TO_END: Duration = Duration::from_secs(2);

/// Runs this program as a helper, with this process's rights and environment. It ends when the socket is closed.
pub fn launch(uri: &Uri) -> io::Result<OwnedFd> {
    // The program's own path may lead to a later release by now.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("plait").arg(ARGUMENT);
    launch_as(command, uri)
}

/// As [`launch`], with a command that calls [`serve`].
pub fn launch_as(mut command: Command, uri: &Uri) -> io::Result<OwnedFd> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    // A module that traces its calls prints the PIN.
    command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.env(URI_VARIABLE, uri.as_str()).env_remove("NOTIFY_SOCKET").spawn()?;
    thread::Builder::new().name("pkcs11-reaper".into()).spawn(move || child.wait())?;
    Ok(ours)
}

/// Whether [`launch`] started this process.
pub fn is_helper() -> bool {
    env::args_os().nth(1).is_some_and(|first| first == ARGUMENT) && env::var_os(URI_VARIABLE).is_some()
}

/// Signs until the socket is closed or something fails. The process must then exit, and is killed if it does not.
pub fn serve() -> io::Result<()> {
    let uri: Uri = env::var(URI_VARIABLE).map_err(io::Error::other)?.parse().map_err(io::Error::other)?;
    thread::Builder::new().spawn(end_after_hangup)?;
    let mut token = None;
    while let Ok(packet) = wire::receive(io::stdin(), None) {
        let answer = answer(&packet, &uri, &mut token);
        if wire::send(io::stdin(), &wire::encode_answer(&answer)).is_err() || answer.is_err() {
            break;
        }
    }
    Ok(shutdown(io::stdin(), Shutdown::Both)?)
}

fn answer(packet: &[u8], uri: &Uri, token: &mut Option<Token>) -> Result<Vec<u8>, Error> {
    let request = Request::decode(packet).ok_or_else(|| unavailable("the request is garbled"))?;
    let token = match token {
        Some(token) => token,
        None => token.insert(Token::open(uri, &request.refused)?),
    };
    token.sign(request.scheme, &request.digest)
}

/// Whoever asks may have no right to kill this process, and `exit` would run the handlers of a module that hangs.
fn end_after_hangup() {
    _ = retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::HUP)], None));
    thread::sleep(TIME_TO_END);
    _ = kill_process(getpid(), Signal::KILL);
}
