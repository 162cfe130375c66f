//! What all of a node's peers share.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    fmt::Display,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use plait_core::{
    api::{Command, Spis},
    policy::{route::PeerId, table::Table},
};
use plait_pki::{Certificate, Clock, Credentials, Document, Tls};

use super::{Alarm, Now, Orders, Output};
use crate::{
    complaints::Complaints,
    keeper::Papers,
    message::{Hello, Message, Stance, Text},
    settings::Settings,
};

pub(super) struct Site {
    pub now: Now,
    pub settings: Settings,
    pub papers: Papers,
    /// The newest table that this release can read; `stance.table` is its number.
    pub table: Option<Arc<Table>>,
    pub stance: Stance,
    /// When one of the site's certificates expires, which changes its stance.
    pub review_at: Option<Instant>,
    /// What a transit site offers to carry.
    pub announcement: Arc<BTreeSet<IpNet>>,
    /// Whether the data plane has yet to hear of a change of routes.
    pub routes_changed: bool,
    /// The server names that lead to streams, with their peers and channels.
    pub labels: HashMap<String, (PeerId, String)>,
    pub spis: Spis,
    pub orders: Orders,
    pub outputs: VecDeque<Output>,
    instance: u32,
    serial: u64,
    random: fastrand::Rng,
    complaints: Complaints,
}

impl Site {
    pub fn new(settings: Settings, papers: Papers, seed: u64, orders: Orders, now: Now) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut site = Self {
            now,
            settings,
            papers: papers.clone(),
            table: None,
            stance: Stance::default(),
            review_at: None,
            announcement: Arc::default(),
            routes_changed: false,
            labels: HashMap::new(),
            spis: Spis::new(random.u32(..)),
            orders,
            outputs: VecDeque::new(),
            instance: random.u32(..),
            serial: 0,
            random,
            complaints: Complaints::default(),
        };
        site.adopt(papers);
        site
    }

    /// Takes up a snapshot of the store, and says whether it holds a new table.
    pub fn adopt(&mut self, papers: Papers) -> bool {
        self.papers = papers;
        let credentials = self.credentials().clone();
        self.stance.revocations = credentials.revocations().iter().map(Document::number).collect();
        let new = credentials.table().filter(|stored| stored.number() != self.stance.stored);
        if let Some(stored) = new {
            self.stance.stored = stored.number();
            match serde_json::from_slice(stored.payload()) {
                Ok(table) => (self.table, self.stance.table) = (Some(Arc::new(table)), stored.number()),
                Err(error) => tracing::error!("this release cannot read the new channel table; upgrade it: {error}"),
            }
        }
        self.review();
        new.is_some()
    }

    /// Works out what follows from the settings, the papers and the time.
    pub fn review(&mut self) {
        let Papers { credentials, revoked } = &self.papers;
        let (now, floor) = (self.now, self.settings.min_cipher);
        let (mut refused, mut pending) = (crate::message::Reasons::new(), Vec::new());
        for channel in self.table.iter().flat_map(|table| table.channels()) {
            let (site, name) = (credentials.site(), channel.name.clone());
            let good = |held| credentials.recheck(held, now.wall).is_ok();
            if credentials.is_revoked(credentials.certificate(), &name) {
                refused.insert(name, Text(format!("it is revoked for {site}")));
            } else if channel.cipher.strength() < floor.strength() {
                refused.insert(name, Text(format!("{} is below the min_cipher of {site}, {floor}", channel.cipher)));
            } else if !credentials.channel_certificate(&name).is_some_and(good) {
                pending.push(name);
            }
        }
        for (channel, why) in refused.iter().filter(|(channel, _)| !self.stance.refused.contains_key(*channel)) {
            tracing::warn!(channel, "a channel stays down: {}", why.0);
        }
        (self.stance.refused, self.stance.pending) = (refused, pending);

        let mut alarm = Alarm::default();
        for held in credentials.certificates() {
            alarm.passed(self.lapses(held), now);
        }
        self.review_at = alarm.0;

        let members = self.settings.peers.iter().filter(|peer| !revoked.contains(&peer.name));
        let carried = members.flat_map(|peer| &peer.routes).chain(&self.settings.local);
        let announcement: BTreeSet<_> = carried.filter(|_| self.settings.transit).copied().collect();
        if announcement != *self.announcement {
            self.announcement = Arc::new(announcement);
        }
    }

    /// When a certificate stops being valid: it holds through its last second.
    pub fn lapses(&self, certificate: &Certificate) -> Instant {
        self.now.at(certificate.expires() + Duration::from_secs(1))
    }

    pub fn name(&self) -> &str {
        self.credentials().site()
    }

    pub fn credentials(&self) -> &Credentials {
        &self.papers.credentials
    }

    pub fn tls(&self) -> Tls<'_> {
        self.credentials().tls(Clock::At(self.now.wall))
    }

    pub fn hello(&self) -> Message {
        let release = Text(env!("CARGO_PKG_VERSION").into());
        Message::Hello(Hello { release, instance: self.instance, time_ms: self.now.unix_ms() })
    }

    /// A number that this node has not used before.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// A time from four fifths of `wait` to all of it, so that sites that start together drift apart.
    pub fn jitter(&mut self, wait: Duration) -> Instant {
        self.now.mono + wait.mul_f64(0.8 + 0.2 * self.random.f64())
    }

    pub fn complain(&mut self, error: &impl Display) {
        if self.complaints.is_news(&error.to_string(), self.now.mono) {
            tracing::warn!("{error}");
        }
    }

    pub fn command(&mut self, command: Command) {
        self.output(Output::Plane(command));
    }

    pub fn output(&mut self, output: Output) {
        self.outputs.push_back(output);
    }
}

/// `first`, doubled for each failure after the first, up to `most`.
pub(super) fn backoff(first: Duration, failures: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(most)
}
