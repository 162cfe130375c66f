//! What the tests share.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use plait_core::api::Features;
use plait_pki::{
    Caller, Clock, CompanyCa, Credentials, Declared, Directory, Error, Grant, Invitation, Name, Policy, Proof, Refusal,
    Site, Store, Terms, Tls, Token, no_server_name,
};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use tempfile::TempDir;

pub const DAY: Duration = Duration::from_secs(86_400);
pub const SECOND: Duration = Duration::from_secs(1);

pub struct Network {
    folder: TempDir,
    pub cloud: Store,
    pub policy: Policy,
    pub declared: Declared,
    pub now: SystemTime,
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

pub fn start() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

impl Network {
    pub fn new() -> Self {
        Self::under(None)
    }

    pub fn under(ca: Option<&CompanyCa>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let policy =
            Policy { cert_lifetime: 90 * DAY, renew_grace: 30 * DAY, channels: vec![name("ops"), name("data")] };
        let own = Site { address: vec![net("10.213.0.1/16")], routes: vec![net("10.20.0.0/16")], ..Site::default() };
        let declared = Declared { sites: Directory([(name("cloud"), own)].into()), ..Declared::default() };
        let network = Self { cloud: Store::new(folder.path().join("cloud")), folder, policy, declared, now: start() };
        network.cloud.init_under(ca, &name("cloud"), &network.policy, network.now).unwrap();
        network.maintain(b"first");
        network
    }

    pub fn maintain(&self, table: &[u8]) -> bool {
        self.cloud.authority().maintain(&self.policy, table, &Features::default(), self.now).unwrap()
            | self.cloud.authority().publish(&self.declared, self.now).unwrap()
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.maintain(b"first");
    }

    pub fn store(&self, folder: &str) -> Store {
        Store::new(self.folder.path().join(folder))
    }

    pub fn invite(&self, site: &str, replace: bool) -> Result<Token, Error> {
        let (endpoints, welcome) = (vec!["cloud.example.com:7443".into()], serde_json::json!({"for": site}));
        let invitation = Invitation { site: name(site), endpoints, valid_for: DAY, replace, welcome };
        self.cloud.authority().invite(&invitation, self.now)
    }

    pub fn enrol(&self, store: &Store, token: &Token) -> Result<Grant, Error> {
        let ask = |channels: &[Name]| self.cloud.authority().enrol(&store.join_request(token, channels)?, self.now);
        let (_, grant) = ask(&ask(&[])?.1.offered)?;
        store.finish_join(token, &grant, self.now).map(|_| grant)
    }

    pub fn admit(&self, site: &str) -> Store {
        let store = self.store(site);
        self.enrol(&store, &self.invite(site, false).unwrap()).unwrap();
        store
    }

    pub fn replace(&self, site: &str, folder: &str) -> Store {
        let store = self.store(folder);
        self.enrol(&store, &self.invite(site, true).unwrap()).unwrap();
        store
    }

    pub fn revoke(&self, site: &str, channel: Option<&str>) {
        self.cloud.authority().revoke(site, channel, self.now).unwrap();
    }

    /// How `listener` sees the site certificate of `caller`.
    pub fn identify(&self, listener: &Store, caller: &Store) -> Result<Caller, Refusal> {
        listener.load().unwrap().identify(Some(caller.load().unwrap().chain()), self.now)
    }

    pub fn proof(&self, store: &Store) -> Result<Proof, Refusal> {
        Ok(match self.identify(&self.cloud, store)? {
            Caller::Member(member) => member.proof(),
            Caller::Lapsed(lapsed) => lapsed.proof(),
            Caller::Stranger => unreachable!("it showed a certificate"),
        })
    }

    pub fn renew(&self, store: &Store) -> Result<Credentials, Error> {
        let proof = self.proof(store)?;
        let grant = self.cloud.authority().renew(&proof, &store.request(&self.policy.channels)?, self.now)?;
        store.install(&grant, self.now)
    }

    pub fn gossip(&self, from: &Store, to: &Store) -> bool {
        to.accept_revocations(&from.load().unwrap().revocations(), self.now).unwrap()
    }

    /// Sends what `to` lacks of the signed maps.
    pub fn update(&self, from: &Store, to: &Store) -> Result<bool, Error> {
        let theirs = to.load().unwrap().documents().versions();
        to.accept_documents(from.load().unwrap().documents().updates_since(&theirs), self.now)
    }

    pub fn invite_group(&self, terms: Terms) -> Token {
        let token = self.cloud.authority().invite_group(&terms, &["cloud:7443".into()], 90 * DAY, self.now).unwrap();
        token.reveal().parse().unwrap()
    }

    /// Joins with a reusable token that has its claim.
    pub fn claim(&self, store: &Store, token: &Token) -> Result<Credentials, Error> {
        let ask = |channels: &[Name]| {
            let join = store.join_request(token, channels)?;
            self.cloud.authority().enrol_claim(&join, join.claim.as_ref().unwrap(), &self.declared, self.now)
        };
        store.finish_join(token, &ask(&ask(&[])?.1.offered)?.1, self.now)
    }

    pub fn back_up(&self) {
        copy(self.cloud.folder(), self.store("backup").folder());
    }

    pub fn restore(&self) {
        fs::remove_dir_all(self.cloud.folder()).unwrap();
        copy(self.store("backup").folder(), self.cloud.folder());
    }

    pub fn clock(&self) -> Clock {
        Clock::At(self.now)
    }

    pub fn link(&self, dialler: &Store, expected: &str, listener: &Store) -> Result<Session, Failure> {
        let client = Tls::new(&dialler.load().unwrap(), self.clock()).dial(expected).unwrap();
        handshake(client, Tls::new(&listener.load().unwrap(), self.clock()).listen().unwrap())
    }
}

pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

pub fn refusal<T: std::fmt::Debug>(result: Result<T, Error>) -> Refusal {
    match result {
        Err(Error::Refused(refusal)) => refusal,
        other => panic!("not refused: {other:?}"),
    }
}

#[derive(Debug)]
pub struct Session {
    pub client: Connection,
    pub server: Connection,
    pub wire: Vec<u8>,
}

/// Who refused, and what each side would tell its operator.
#[derive(Debug)]
pub struct Failure {
    pub by_server: bool,
    pub reason: String,
    pub heard: String,
}

pub fn handshake(
    client: impl Into<Arc<ClientConfig>>,
    server: impl Into<Arc<ServerConfig>>,
) -> Result<Session, Failure> {
    let mut client = ClientConnection::new(client.into(), no_server_name()).unwrap().into();
    let mut server = ServerConnection::new(server.into()).unwrap().into();
    let mut wire = Vec::new();
    for by_server in [true, false].repeat(3) {
        let (from, to) = if by_server { (&mut client, &mut server) } else { (&mut server, &mut client) };
        if let Err(reason) = transfer(from, to, &mut wire) {
            return Err(Failure { by_server, reason, heard: transfer(to, from, &mut wire).unwrap_err() });
        }
    }
    assert!(!client.is_handshaking() && !server.is_handshaking());
    Ok(Session { client, server, wire })
}

fn transfer(from: &mut Connection, to: &mut Connection, wire: &mut Vec<u8>) -> Result<(), String> {
    let start = wire.len();
    while from.wants_write() {
        from.write_tls(wire).unwrap();
    }
    let mut bytes = &wire[start..];
    while !bytes.is_empty() {
        to.read_tls(&mut bytes).unwrap();
        to.process_new_packets().map_err(|error| plait_pki::explain(&error))?;
    }
    Ok(())
}
