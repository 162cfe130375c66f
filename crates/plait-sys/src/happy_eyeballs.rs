//! Connects to whichever address of a name answers first (RFC 8305).

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, sleep};

/// Each attempt's head start on the next (section 5).
pub const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// After this the resolver's own order is tried again (RFC 6555, section 4.2).
const HISTORY_LIFETIME: Duration = Duration::from_secs(600);

/// Names come from the settings alone, so this is seldom reached.
const MAX_NAMES: usize = 1024;

/// For each name whose first address failed, the one that answered. Other names keep the resolver's order, which may rotate.
static HISTORY: History = History(Mutex::new(BTreeMap::new()));

struct History(Mutex<BTreeMap<String, (SocketAddr, Instant)>>);

pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let name = format!("{host}:{port}");
    let addresses = lookup_host(&name).await?.collect();
    HISTORY.connect(name, addresses, TcpStream::connect).await
}

impl History {
    async fn connect<T, F: Future<Output = io::Result<T>>>(
        &self,
        name: String,
        mut addresses: Vec<SocketAddr>,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> io::Result<T> {
        // An address that the name has lost may be another server's by now, so the history only changes the order.
        let last_good = self.entries().get(&name).filter(|(_, since)| since.elapsed() < HISTORY_LIFETIME).copied();
        addresses.sort_by_key(|address| last_good.is_none_or(|(good, _)| good != *address));
        let addresses = interleave(addresses);
        let (winner, connection) = race(&addresses, attempt).await?;
        if winner != addresses[0] {
            let mut entries = self.entries();
            if entries.len() >= MAX_NAMES {
                entries.pop_first();
            }
            entries.insert(name, (winner, Instant::now()));
        }
        Ok(connection)
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, (SocketAddr, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The families take turns, starting with the first address's (section 4).
pub fn interleave(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let first_family = addresses.first().map(SocketAddr::is_ipv6);
    let (first, second): (Vec<_>, Vec<_>) =
        addresses.iter().partition(|address| Some(address.is_ipv6()) == first_family);
    (0..addresses.len()).flat_map(|turn| [first.get(turn), second.get(turn)]).flatten().copied().collect()
}

/// Starts the next attempt when one fails or has been silent for [`ATTEMPT_DELAY`], and keeps the earlier ones going.
pub async fn race<T, F: Future<Output = io::Result<T>>>(
    addresses: &[SocketAddr],
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<(SocketAddr, T)> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    let (mut waiting, mut running) = (addresses.iter().copied(), FuturesUnordered::new());
    loop {
        if let Some(address) = waiting.next() {
            let connecting = attempt(address);
            running.push(async move { connecting.await.map(|connection| (address, connection)) });
        }
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(won)) => return Ok(won),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = sleep(ATTEMPT_DELAY), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const SILENT: &str = "[2001:db8::1]:1";
    const ALSO_SILENT: &str = "[2001:db8::2]:1";
    const REFUSING: &str = "192.0.2.1:2";
    const GOOD: &str = "192.0.2.1:3";
    const ALSO_GOOD: &str = "192.0.2.2:3";
    const SLOW: &str = "192.0.2.1:4";

    /// The addresses that were tried, in order, and the one that won. An address's port says how it behaves.
    async fn connect(history: &History, addresses: &[&str]) -> (Vec<String>, io::Result<String>) {
        let tried = RefCell::new(Vec::new());
        let attempt = async |address: SocketAddr| {
            tried.borrow_mut().push(address.to_string());
            match address.port() {
                1 => std::future::pending().await,
                2 => return Err(io::ErrorKind::ConnectionRefused.into()),
                3 => {}
                _ => sleep(2 * ATTEMPT_DELAY).await,
            }
            Ok(address.to_string())
        };
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let racing = history.connect("web:80".into(), addresses, &attempt);
        let won = tokio::time::timeout(Duration::from_secs(30), racing).await.unwrap();
        (tried.take(), won)
    }

    #[tokio::test]
    async fn dead_addresses_are_passed_and_the_good_one_is_remembered() {
        let (history, name) = (History(Mutex::default()), [SILENT, ALSO_SILENT, REFUSING, GOOD]);
        let (tried, won) = connect(&history, &name).await;
        assert_eq!(tried, [SILENT, REFUSING, ALSO_SILENT, GOOD]);
        assert_eq!(won.unwrap(), GOOD);
        assert_eq!(connect(&history, &name).await.0, [GOOD]);
        assert_eq!(connect(&history, &[ALSO_GOOD]).await.0, [ALSO_GOOD]);
    }

    #[tokio::test]
    async fn a_sound_name_keeps_the_resolvers_order() {
        let history = History(Mutex::default());
        for name in [[GOOD, ALSO_GOOD], [ALSO_GOOD, GOOD]] {
            assert_eq!(connect(&history, &name).await.0, name[..1]);
        }
    }

    #[tokio::test]
    async fn a_slow_address_still_wins_and_a_dead_name_gives_the_cause() {
        let history = History(Mutex::default());
        assert_eq!(connect(&history, &[SLOW, SILENT]).await.1.unwrap(), SLOW);
        assert_eq!(connect(&history, &[REFUSING]).await.1.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        assert_eq!(connect(&history, &[]).await.1.unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
