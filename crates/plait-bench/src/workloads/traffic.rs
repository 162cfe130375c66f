//! Traffic for tunnels. A client sends a count in eight bytes, and gets that much of the payload.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plait_lab::{Echo, Host, Probe};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::payload;
use crate::interrupt;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
pub const WATCHED_BYTES: u64 = 40_000;
/// The points in a transfer's timeline.
const STEPS: usize = 40;

#[derive(Deserialize, Serialize)]
pub struct Arrival {
    pub seconds: f64,
    /// Times, and the bits a second until each.
    pub rates: Vec<(f64, f64)>,
}

/// What the wire showed of the payload.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub enum Capture {
    Hidden,
    Plain,
    /// Too little UDP passed to have held it.
    Absent,
}

/// Round trips in milliseconds; none if no probe came back.
#[derive(Deserialize, Serialize)]
pub struct Delays {
    pub least: Option<f64>,
    pub p50: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub lost_percent: f64,
}

pub fn respond(address: IpAddr, ports: &[u16], echo: Option<SocketAddr>) -> Result<bool> {
    let here = Host::local("the server")?;
    let _echo = echo.map(|address| Echo::start_at(&here, address)).transpose()?;
    for &port in ports {
        let listener = TcpListener::bind((address, port)).with_context(|| format!("cannot listen on port {port}"))?;
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = send(stream)));
    }
    println!("ready");
    loop {
        thread::park();
    }
}

fn send(mut stream: TcpStream) -> io::Result<()> {
    // An ordinary user may not be allowed CUBIC, and then gets the machine's default.
    _ = SockRef::from(&stream).set_tcp_congestion(b"cubic");
    stream.set_read_timeout(Some(IDLE_TIMEOUT))?;
    let mut count = [0; 8];
    stream.read_exact(&mut count)?;
    payload::write(&mut stream, u64::from_be_bytes(count))
}

pub fn fetch_all(address: IpAddr, ports: &[u16], each: u64) -> Result<Vec<Arrival>> {
    let started = Instant::now();
    let logs = thread::scope(|scope| {
        let start = |&port| scope.spawn(move || fetch(SocketAddr::new(address, port), each, started));
        let threads: Vec<_> = ports.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("fetching does not panic")).collect::<Result<Vec<_>>>()
    })?;
    let end = |log: &Log| log.last().map_or(0.0, |&(seconds, _)| seconds);
    let step = logs.iter().map(end).fold(0.0, f64::max) / STEPS as f64;
    Ok(logs.iter().map(|log| Arrival { seconds: end(log), rates: rates(log, step) }).collect())
}

/// Times, and the bytes that had arrived by each.
type Log = Vec<(f64, u64)>;

fn fetch(from: SocketAddr, size: u64, started: Instant) -> Result<Log> {
    let mut stream =
        TcpStream::connect_timeout(&from, IDLE_TIMEOUT).with_context(|| format!("cannot connect to {from}"))?;
    stream.set_read_timeout(Some(IDLE_TIMEOUT))?;
    stream.write_all(&size.to_be_bytes())?;
    let mut log = vec![(0.0, 0)];
    payload::check(&mut stream, size, |bytes| {
        // A thousand entries describe a transfer of any size.
        if bytes == size || log.last().is_some_and(|&(_, last)| bytes - last >= size / 1000) {
            log.push((started.elapsed().as_secs_f64(), bytes));
        }
    })?;
    Ok(log)
}

fn rates(log: &Log, step: f64) -> Vec<(f64, f64)> {
    let bytes_by =
        |index: usize| log.iter().rfind(|(seconds, _)| *seconds <= index as f64 * step).map_or(0, |entry| entry.1);
    (1..=STEPS)
        .map(|index| (index as f64 * step, 8.0 * (bytes_by(index) - bytes_by(index - 1)) as f64 / step))
        .collect()
}

/// A raw socket is given a copy of each UDP datagram from `wire`, and none of the TCP inside the tunnel.
pub fn watch(wire: IpAddr) -> Result<Capture> {
    let wire = SocketAddr::new(wire, 0);
    let socket =
        Socket::new(Domain::for_address(wire), Type::RAW, Some(Protocol::UDP)).context("cannot watch the wire")?;
    socket.connect(&wire.into())?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.set_read_timeout(Some(Duration::from_millis(10)))?;
    interrupt::catch()?;
    println!("ready");
    let (mut seen, mut datagram) = (Vec::new(), vec![0; 1 << 16]);
    while (seen.len() as u64) < 100 * WATCHED_BYTES {
        match (&socket).read(&mut datagram) {
            Ok(size) => seen.extend_from_slice(&datagram[..size]),
            Err(_) if interrupt::check().is_err() => break,
            Err(_) => {}
        }
    }
    Ok(classify_capture(&seen))
}

fn classify_capture(seen: &[u8]) -> Capture {
    // Several marks, since one may fall across two packets.
    let marks = [100, 5000, 20_000].map(|offset| payload::at(offset, 24));
    if seen.windows(24).any(|window| marks.contains(&window)) {
        Capture::Plain
    } else if (seen.len() as u64) < WATCHED_BYTES / 2 {
        Capture::Absent
    } else {
        Capture::Hidden
    }
}

pub fn probe(to: SocketAddr, after: Duration, duration: Duration) -> Result<Delays> {
    thread::sleep(after);
    let trips = Probe::start(&Host::local("the client")?, to)?.finish_after(duration)?;
    let at = |percent| trips.percentile(percent).ok().map(|time| time.as_secs_f64() * 1e3);
    let lost_percent = 100.0 * trips.lost as f64 / trips.sent as f64;
    Ok(Delays { least: at(0), p50: at(50), p95: at(95), p99: at(99), lost_percent })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_is_plain_hidden_or_too_short() {
        let plain = payload::at(0, WATCHED_BYTES as usize);
        assert_eq!(classify_capture(plain), Capture::Plain);
        assert_eq!(classify_capture(&Vec::from_iter(plain.iter().map(|byte| byte ^ 0x55))), Capture::Hidden);
        assert_eq!(classify_capture(&[0; 500]), Capture::Absent);
    }

    #[test]
    fn rates_add_up_to_what_arrived() {
        let rates = rates(&vec![(0.0, 0), (0.4, 1000), (2.5, 1500)], 1.0);
        assert_eq!(rates[..4], [(1.0, 8000.0), (2.0, 0.0), (3.0, 4000.0), (4.0, 0.0)]);
    }
}
