//! Looks up the names of endpoints.
//!
//! While a peer that takes all traffic is down, the host's resolver is cut off with the rest, and that peer could never
//! be found. Plait then asks the host's name servers itself, with marked packets, and nobody else's queries pass.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use plait_core::policy::route::PeerId;
use socket2::Type;
use tokio::net::{UdpSocket, lookup_host};

use super::{Control, connect::within};
use crate::{routing::Networks, zone::ZonedAddress};

/// The second has the servers behind systemd-resolved's stub.
const RESOLVER_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
const MAX_NAME_SERVERS: usize = 6;
const DNS: u16 = 53;
/// For one server's answer, and for the host's resolver when there are servers to ask in its place.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The most that a server sends to a query with no EDNS.
const MAX_ANSWER: usize = 512;

impl Control {
    pub(super) async fn resolve(self, peer: PeerId, name: String) {
        let found = look_up(&name, || self.routing().networks(), self.0.mark).await.map_err(|error| error.to_string());
        self.with(|state, now| state.node.handle_addresses(peer, &name, found, now));
    }
}

/// The host's name servers that only a default route into the tunnel cuts off. One in a peer's own network is never
/// asked outside the tunnel.
pub fn name_servers(tunnelled: &Networks) -> Vec<SocketAddr> {
    let files = RESOLVER_FILES.iter().flat_map(fs::read);
    let servers = files.flat_map(|text| resolv_conf::Config::parse_with_errors(&text).0.nameservers).map(IpAddr::from);
    let cut_off = servers.filter(|server| !server.is_loopback() && tunnelled.covers_only_by_default(*server));
    cut_off.take(MAX_NAME_SERVERS).map(|server| SocketAddr::new(server, DNS)).collect()
}

/// `endpoint` is `HOST:PORT`.
pub(super) async fn look_up(
    endpoint: &str,
    tunnelled: impl FnOnce() -> Networks,
    mark: Option<u32>,
) -> io::Result<Vec<SocketAddr>> {
    if let Some(zoned) = ZonedAddress::parse(endpoint) {
        return Ok(vec![zoned.resolve()?]);
    }
    let mut usual = std::pin::pin!(async { lookup_host(endpoint).await.map(Iterator::collect) });
    let failure = match tokio::time::timeout(ANSWER_TIMEOUT, &mut usual).await {
        Ok(Ok(found)) => return Ok(found),
        Ok(Err(error)) => Some(error),
        Err(_) => None,
    };
    let question = endpoint.rsplit_once(':').and_then(|(host, port)| Name::from_utf8(host).ok().zip(port.parse().ok()));
    if let Some((mark, (name, port))) = mark.zip(question) {
        for server in name_servers(&tunnelled()) {
            let ask = |kind| within(ANSWER_TIMEOUT, ask(server, Query::query(name.clone(), kind), mark));
            let (v4, v6) = tokio::join!(ask(RecordType::A), ask(RecordType::AAAA));
            let found: Vec<_> =
                v4.into_iter().chain(v6).flatten().map(|address| SocketAddr::new(address, port)).collect();
            if !found.is_empty() {
                return Ok(found);
            }
        }
    }
    match failure {
        Some(error) => Err(error),
        None => usual.await,
    }
}

/// A forged answer costs only time, since the peer must still prove who it is.
async fn ask(server: SocketAddr, query: Query, mark: u32) -> io::Result<Vec<IpAddr>> {
    let socket = plait_sys::socket::open(server, Type::DGRAM)?;
    socket.set_mark(mark)?;
    socket.connect(&server.into())?;
    let (socket, mut request) = (UdpSocket::from_std(socket.into())?, Message::query());
    request.metadata.recursion_desired = true;
    socket.send(&request.add_query(query).to_vec().map_err(io::Error::other)?).await?;
    let mut bytes = [0; MAX_ANSWER];
    loop {
        let length = socket.recv(&mut bytes).await?;
        if let Some(addresses) = dns_answer(&bytes[..length], request.metadata.id) {
            return Ok(addresses);
        }
    }
}

/// The addresses in a name server's answer; `None` if it is not the answer to query `id`.
pub fn dns_answer(bytes: &[u8], id: u16) -> Option<Vec<IpAddr>> {
    let answer = Message::from_vec(bytes).ok().filter(|answer| answer.metadata.id == id)?;
    Some(answer.answers.iter().filter_map(|record| record.data.ip_addr()).collect())
}
