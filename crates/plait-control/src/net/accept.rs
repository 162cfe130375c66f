//! The listening port. Until a caller has proved who it is, it holds one of a bounded number of places.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use plait_core::framing::invalid;
use plait_pki::{Clock, Tls};
use rustls::server::Acceptor;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task::{AbortHandle, Id, JoinSet},
    time::sleep,
};
use tokio_rustls::LazyConfigAcceptor;

use super::{
    Control,
    connect::{Connection, HANDSHAKE_TIMEOUT, classify, configure, describe, within},
};
use crate::{
    failure::LinkFailureKind,
    message::{ALPN_JOIN, ALPN_LINK, ALPN_STREAM, MAX_FIRST_MESSAGE, Message, denial},
    store::StoreRequest,
};

const MAX_PENDING: usize = 512;
/// One copy opens dozens of streams at once, and many branches may share a NAT.
pub(super) const MAX_PENDING_PER_SOURCE: usize = 128;
/// A lack of descriptors or memory passes, so it is waited out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listens on `address`. `[::]` takes both families, or IPv4 alone on a host without IPv6. Needs a tokio runtime.
pub fn listen(address: SocketAddr, mark: Option<u32>) -> io::Result<TcpListener> {
    listen_beside(address, mark, false)
}

/// The same. If it `shares`, the port may be that of another socket with `SO_REUSEPORT`.
pub fn listen_beside(address: SocketAddr, mark: Option<u32>, shares: bool) -> io::Result<TcpListener> {
    plait_sys::socket::listen_tcp(address, |socket| {
        configure(socket, mark).and_then(|()| plait_sys::socket::share_port(socket, shares))
    })
}

impl Control {
    pub(super) async fn accept(self, listener: TcpListener) {
        let (mut handshakes, mut pending) = (JoinSet::new(), Pending::<(Id, AbortHandle)>::default());
        loop {
            tokio::select! {
                biased;
                Some(ended) = handshakes.join_next_with_id() => if let Ok((id, source)) = ended {
                    pending.leave(source, |(waiting, _)| *waiting == id);
                },
                // An evicted handshake holds its descriptor until it has been dropped.
                accepted = self.while_serving(|| listener.accept()), if handshakes.len() < MAX_PENDING + 64 => match accepted {
                    None => return handshakes.detach_all(),
                    Some(Ok((socket, from))) => {
                        let source = from.ip().to_canonical();
                        let task = handshakes.spawn(self.clone().handshake(socket, source));
                        if let Some((_, evicted)) = pending.enter(source, (task.id(), task)) {
                            evicted.abort();
                        }
                    }
                    Some(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Some(Err(error)) => {
                        self.with(|state, _| state.warn(format!("cannot accept connections for now: {error}")));
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
    }

    async fn handshake(self, socket: TcpStream, source: IpAddr) -> IpAddr {
        let mut ours = false;
        if let Err(error) = within(HANDSHAKE_TIMEOUT, self.route_by_alpn(socket, &mut ours)).await {
            let warning = format!("a connection from {source} failed: {}", describe(&error));
            // A site that cannot get in deserves a warning; a port scanner does not.
            match ours && classify(&error) != LinkFailureKind::Unreachable {
                true => self.with(|state, _| state.warn(warning)),
                false => tracing::debug!("{warning}"),
            }
        }
        source
    }

    /// Sorts a connection by its ALPN name, and sees it through its handshake. `ours` is set if it wants a link or to join.
    async fn route_by_alpn(&self, socket: TcpStream, ours: &mut bool) -> io::Result<()> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        let hello = start.client_hello();
        let offers = |name: &[u8]| hello.alpn().is_some_and(|mut names| names.any(|offered| offered == name));
        if let Some(label) = hello.server_name().filter(|_| offers(ALPN_STREAM)).map(str::to_owned) {
            return self.accept_stream(start, &label).await;
        }
        *ours = offers(ALPN_LINK) || offers(ALPN_JOIN);
        let credentials = self.with(|state, _| state.node.credentials().clone());
        let mut config = Tls::new(&credentials, Clock::System).listen().map_err(io::Error::other)?;
        config.alpn_protocols = vec![ALPN_LINK.to_vec(), ALPN_JOIN.to_vec()];
        let tls = start.into_stream(Arc::new(config)).await?;
        match tls.get_ref().1.alpn_protocol() {
            Some(ALPN_LINK) => self.accept_link(tls.into(), &credentials).await,
            Some(ALPN_JOIN) => self.enrol(tls.into()).await,
            _ => Err(io::Error::other("it named no protocol")),
        }
    }

    async fn enrol(&self, mut tls: Connection) -> io::Result<()> {
        let Message::Join { request } = Message::read(&mut tls, MAX_FIRST_MESSAGE).await? else {
            return Err(invalid("it did not ask to join"));
        };
        let source = tls.get_ref().0.peer_addr()?.ip().to_canonical();
        let token_id = request.token_id();
        let response = self.run_on_store(StoreRequest::Enrol(request, source)).await;
        if let Err(error) = &response
            && self.with(|state, now| state.refused_joins.allow(now.mono).is_some())
        {
            tracing::debug!(event = "join_refused", address = %source, token_id, "a site may not join: {error}");
        }
        let (answer, outcome) = match response.map(|response| response.grant) {
            Ok(grant) => (Message::Granted { grant: grant.expect("enrolment ends in a grant") }, Ok(())),
            Err(error) => (denial(&error), Err(invalid(format!("it may not join: {error}")))),
        };
        answer.write(&mut tls).await?;
        tls.shutdown().await?;
        outcome
    }
}

/// The pending handshakes. A newcomer always gets in, at the cost of the source that holds the most places, so idle
/// strangers keep nobody out.
struct Pending<T> {
    /// Oldest first.
    sources: HashMap<IpAddr, VecDeque<(u64, T)>>,
    count: usize,
    arrivals: u64,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { sources: HashMap::new(), count: 0, arrivals: 0 }
    }
}

impl<T> Pending<T> {
    /// Returns the handshake that must make room, if any.
    fn enter(&mut self, source: IpAddr, handshake: T) -> Option<T> {
        (self.count, self.arrivals) = (self.count + 1, self.arrivals + 1);
        let own = self.sources.entry(source_prefix(source)).or_default();
        own.push_back((self.arrivals, handshake));
        if own.len() > MAX_PENDING_PER_SOURCE {
            return self.leave(source, |_| true);
        }
        let crowd = self.sources.iter().filter(|_| self.count > MAX_PENDING);
        let (busiest, _) = crowd.max_by_key(|(_, held)| (held.len(), held.front().map(|(arrival, _)| !arrival)))?;
        self.leave(*busiest, |_| true)
    }

    fn leave(&mut self, source: IpAddr, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let held = self.sources.get_mut(&source_prefix(source))?;
        let (_, handshake) = held.remove(held.iter().position(|(_, handshake)| is_it(handshake))?)?;
        if held.is_empty() {
            self.sources.remove(&source_prefix(source));
        }
        self.count -= 1;
        Some(handshake)
    }
}

/// One IPv6 host commonly has a whole /64.
fn source_prefix(source: IpAddr) -> IpAddr {
    match source {
        IpAddr::V4(_) => source,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_make_room_for_a_site_and_never_take_its_place() {
        let mut pending = Pending::default();
        assert_eq!(pending.enter([192, 0, 2, 2].into(), "site"), None);
        for number in 0..5000_u16 {
            let stranger = [0x2001, 0xdb8, 0, number % 7, 0, 0, 0, number].into();
            assert_ne!(pending.enter(stranger, "stranger"), Some("site"));
            assert!(pending.count <= MAX_PENDING);
            assert!(pending.sources.values().all(|held| held.len() <= MAX_PENDING_PER_SOURCE));
        }
        assert_eq!(pending.enter([192, 0, 2, 3].into(), "site"), Some("stranger"));
        assert_eq!(pending.leave([192, 0, 2, 2].into(), |_| true), Some("site"));
    }
}
