//! One small TCP request after another, each waiting for its answer, as a database client's do.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Stop, Times, Worker, connect};
use crate::{Host, WAIT_TIMEOUT};

const SIZE: usize = 200;
const PAUSE: Duration = Duration::from_millis(5);

pub struct Queries {
    client: Worker<Times>,
    _server: Worker<u64>,
}

impl Queries {
    /// One connection from `client` to `address`, which is `listener`'s address or leads to it.
    pub fn start(client: &Host, address: SocketAddr, listener: &TcpListener) -> Result<Self> {
        let [asking, answering] = connect(client, address, listener)?;
        asking.set_nodelay(true)?;
        asking.set_read_timeout(Some(WAIT_TIMEOUT))?;
        answering.set_nodelay(true)?;
        Ok(Self {
            _server: Worker::start("answers", move |_| Ok(io::copy(&mut &answering, &mut &answering)?))?,
            client: Worker::start("queries", move |stop| ask(&asking, &stop))?,
        })
    }

    /// The time that each query took. There is at least one.
    pub fn finish(mut self) -> Result<Times> {
        self.client.finish()
    }
}

fn ask(mut socket: &TcpStream, stop: &Stop) -> Result<Times> {
    let (mut times, mut query, mut answer) = (Times::default(), [0; SIZE], [0; SIZE]);
    while times.count() == 0 || !stop.is_asked() {
        fastrand::fill(&mut query);
        let start = Instant::now();
        socket.write_all(&query).and_then(|()| socket.read_exact(&mut answer)).context("a query went unanswered")?;
        times.0.push(start.elapsed());
        ensure!(answer == query, "an answer was corrupt");
        thread::sleep(PAUSE);
    }
    Ok(times)
}
