//! Where the running site takes the processes that would replace it.
//!
//! Under systemd only a process inside the unit may. So the site starts its own program again, with its own
//! arguments, and tells the asker how that went.

use std::{
    env,
    path::PathBuf,
    process::{self, Command},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use plait_control::node::handover::Note;
use plait_stream::net;
use plait_sys::orphan::Orphan;
use rustix::process::{Pid, geteuid};
use tokio::{
    net::UnixStream,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::{
    Connection, Holdings,
    old::{Retirement, Successor, hand_over},
};
use crate::{
    daemon::{socket::Socket, state::Daemon},
    systemd,
};

/// For a successor to check its file and calibrate its engine.
pub const START_TIMEOUT: Duration = Duration::from_secs(60);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Successors {
    socket: Socket,
    program: Option<PathBuf>,
    started: Option<Started>,
}

/// A successor that this process has started.
struct Started {
    process: Orphan,
    asker: Connection,
    deadline: Instant,
}

impl Successors {
    pub fn new(socket: Socket, program: Option<PathBuf>) -> Self {
        Self { socket, program, started: None }
    }

    /// The next one that is ready to begin.
    pub async fn next(&mut self) -> Successor {
        loop {
            tokio::select! {
                (caller, _) = net::accept(|| self.socket.listener.accept()) => match self.greet(caller).await {
                    Ok(Some(successor)) => return successor,
                    Ok(None) => {}
                    Err(error) => tracing::debug!("a caller on the takeover socket failed: {error:#}"),
                },
                reason = failure_of(self.started.as_ref()) => self.fail(reason),
            }
        }
    }

    /// `None` if this process keeps serving.
    pub async fn hand_over<'a>(
        &mut self,
        successor: Successor,
        daemon: &'a Daemon,
        holdings: &Holdings,
    ) -> Option<Retirement<'a>> {
        let outcome = hand_over(successor, daemon, holdings).await;
        match &outcome {
            Ok(_) => self.started.take().into_iter().for_each(|mut started| _ = started.asker.say(&Note::Done)),
            Err(reason) => self.fail(reason),
        }
        outcome.ok()
    }

    /// Closes the socket, and leaves its file.
    pub fn leave(self) {
        self.socket.leave();
    }

    async fn greet(&mut self, caller: UnixStream) -> Result<Option<Successor>> {
        let credentials = caller.peer_cred()?;
        let (process, mut connection) =
            (credentials.pid().and_then(Pid::from_raw), Connection::new(caller.into_std()?)?);
        let (frame, mut connection) =
            spawn_blocking(move || (connection.receive(GREETING_TIMEOUT), connection)).await?;
        let is_started = self.started.as_ref().is_some_and(|started| process == Some(started.process.id()));
        let may_succeed = is_started || !systemd::is_supervised();
        match frame.map(|frame| frame.note) {
            Ok(_) if process::id() == 1 => {
                _ = connection.abort("it is its container's first process, whose end would stop the new one too")
            }
            Ok(Note::Ask) if !may_succeed => match self.start() {
                Ok(process) => {
                    self.started =
                        Some(Started { process, asker: connection, deadline: Instant::now() + START_TIMEOUT })
                }
                Err(error) => _ = connection.abort(&format!("{error:#}")),
            },
            // Root's process would leave files that the site's own user cannot replace.
            Ok(_) if credentials.uid() != geteuid().as_raw() => {
                _ = connection.abort("run this as the user who runs the site")
            }
            Ok(Note::Ask) => connection.say(&Note::Proceed)?,
            Ok(begin @ Note::Begin(_)) if may_succeed => return Ok(Some(Successor { connection, process, begin })),
            Ok(_) => _ = connection.abort("it did not expect that"),
            Err(error) => _ = connection.abort(&error.to_string()),
        }
        Ok(None)
    }

    fn start(&self) -> Result<Orphan> {
        ensure!(self.started.is_none(), "another takeover is under way");
        let program = self.program.as_ref().context("it does not know where its program is")?;
        let arguments = env::args_os().skip(1).filter(|argument| argument != "--takeover");
        let mut command = Command::new(program);
        command.args(arguments).arg("--takeover").env_remove("WATCHDOG_PID");
        Orphan::spawn(command).with_context(|| format!("cannot start {}", program.display()))
    }

    fn fail(&mut self, reason: &str) {
        tracing::warn!(event = "takeover_failed", "a takeover has failed, and this process keeps serving: {reason}");
        if let Some(Started { process, mut asker, .. }) = self.started.take() {
            asker.abort(reason);
            process.kill();
        }
    }
}

async fn failure_of(started: Option<&Started>) -> &'static str {
    let Some(started) = started else { return std::future::pending().await };
    match timeout_at(started.deadline, started.process.ended()).await {
        Ok(()) => "the new process has ended; the site's log says why",
        Err(_) => "the new process did not start in time",
    }
}
