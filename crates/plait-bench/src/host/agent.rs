//! The agent: runs the controller's requests on one host, in a namespace or at the far end of ssh.
//!
//! When its standard input closes, however the controller died, it ends what it started and removes what it wrote.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use plait_lab::Signal;
use serde::Serialize;
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::child::{self, Child};
use super::cores::{self, Sampler};
use super::machine;
use super::protocol::{COPIED, Command, Facts, GREETING, Request};
use crate::workloads::payload;

/// Servers listen on these, so that a firewall between two hosts can let them through.
const PORTS: Range<u16> = 7500..8000;

/// Serves requests until standard input closes. `copied` says that this program's folder was made for this run.
pub fn run(copied: bool) -> Result<()> {
    let (sender, lines) = mpsc::channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let stop = sender.clone();
    thread::spawn(move || signals.forever().for_each(|_| _ = stop.send(None)));
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| _ = sender.send(Some(line)));
        _ = sender.send(None);
    });

    let mut agent = Agent::new(copied)?;
    writeln!(io::stdout(), "{GREETING}{}", serde_json::to_string(&agent.facts)?)?;
    while let Ok(Some(line)) = lines.recv() {
        let answer = agent.handle(serde_json::from_str(&line)?).map_err(|error| format!("{error:#}"));
        if writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?).is_err() {
            break;
        }
    }
    Ok(())
}

struct Agent {
    facts: Facts,
    copied: bool,
    children: HashMap<u32, Child>,
    at_exit: Vec<Command>,
    sampler: Option<Sampler>,
    ports: std::iter::Cycle<Range<u16>>,
    _folders: [TempDir; 2],
}

impl Agent {
    fn new(copied: bool) -> Result<Self> {
        // Web servers read their pages as another user.
        let folder = |parent: &Path| {
            let folder = tempfile::Builder::new().prefix("plait-bench.").tempdir_in(parent)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o711)).map(|()| folder)
        };
        let folders = [folder(&std::env::temp_dir())?, folder(Path::new("/dev/shm")).context("/dev/shm")?];
        let facts = Facts {
            folder: folders[0].path().to_owned(),
            memory: folders[1].path().to_owned(),
            program: std::env::current_exe()?,
            cores: cores::allowed()?,
            arch: std::env::consts::ARCH.to_owned(),
            root: rustix::process::geteuid().is_root(),
            confined: fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.trim_end().ends_with(" 1")),
            tun: OpenOptions::new().read(true).write(true).open("/dev/net/tun").is_ok(),
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
        };
        let (children, at_exit) = Default::default();
        Ok(Self { facts, copied, children, at_exit, sampler: None, ports: PORTS.cycle(), _folders: folders })
    }

    fn handle(&mut self, request: Request) -> Result<Value> {
        fn answer(value: impl Serialize) -> Result<Value> {
            Ok(serde_json::to_value(value)?)
        }
        match request {
            Request::Spawn(command) => {
                let child = Child::spawn(&command)?;
                let id = child.0.id();
                self.children.insert(id, child);
                return answer(id);
            }
            Request::Wait { id, timeout } => return answer(self.child(id)?.wait(timeout)?),
            Request::Output(id) => return answer(self.child(id)?.output()?),
            Request::Usage(id) => return answer(self.child(id)?.0.usage()?),
            Request::Read(path) => return answer(fs::read_to_string(&path).context(path.display().to_string())?),
            Request::Has(command) => return answer(child::locate(&command).is_ok()),
            Request::FreePort => return answer(self.free_port()?),
            Request::Listening(port) => return answer(listening(port)),
            Request::StopSampling => return answer(self.sampler.take().map(Sampler::finish).unwrap_or_default()),
            Request::Machine => return answer(machine::record(self.facts.cores.len())),
            Request::StartSampling(interval) => self.sampler = Some(Sampler::start(interval, &self.facts.cores)),
            Request::Interrupt(id) => self.child(id)?.0.signal_group(Signal::INT)?,
            Request::End(id) => drop(self.children.remove(&id)),
            Request::AtExit(command) => self.at_exit.push(command),
            Request::Write { path, text } => create(&path, 0o600)?.write_all(text.as_bytes())?,
            Request::Fill { path, size } => {
                let written = payload::write(&mut create(&path, 0o644)?, size);
                written.with_context(|| format!("cannot write {size} bytes to {}", path.display()))?;
            }
        }
        Ok(Value::Null)
    }

    fn child(&self, id: u32) -> Result<&Child> {
        self.children.get(&id).context("no such process")
    }

    fn free_port(&mut self) -> Result<u16> {
        let free = |&port: &u16| {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()
                && UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()
        };
        self.ports.by_ref().take(PORTS.len()).find(free).with_context(|| format!("no port in {PORTS:?} is free"))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.children.clear();
        for command in self.at_exit.drain(..).rev() {
            _ = Child::spawn(&command).and_then(|child| child.wait(Duration::from_secs(5)));
        }
        if let Some(folder) = self.facts.program.parent().filter(|_| self.copied) {
            for program in COPIED {
                _ = fs::remove_file(folder.join(program));
            }
            _ = fs::remove_dir(folder);
        }
    }
}

fn create(path: &Path, mode: u32) -> Result<File> {
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path);
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    file.set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}

/// Looks without connecting, since a server may take the first connection for its one client.
fn listening(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open).any(|table| {
        let rows = BufReader::new(table).lines().map_while(Result::ok).skip(1);
        // Listeners come first, ahead of what may be a great many closed connections.
        let mut listeners = rows.take_while(|row| row.split_whitespace().nth(3) == Some("0A"));
        listeners.any(|row| row.split_whitespace().nth(1).is_some_and(|local| local.ends_with(&suffix)))
    })
}
