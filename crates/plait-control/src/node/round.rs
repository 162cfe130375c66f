//! The state of a link's rounds of handshakes. `peer::rekey` drives them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{api::ChannelKeys, policy::table::Table};

use super::{handshake::Handshake, local::LocalSite};
use crate::message::Reasons;

pub(super) const ROUND_TIMEOUT: Duration = Duration::from_secs(60);

/// A link's rounds.
#[derive(Default)]
pub(super) struct Rounds {
    pub current: Option<Round>,
    /// The number of the table of the last finished round.
    pub table: Option<u64>,
    /// Why channels' last handshakes failed.
    pub failed: Reasons,
    pub failures: u32,
    pub retry_at: Option<Instant>,
    pub wait_until: Option<Instant>,
    /// On the listener: what it has asked for since the last round.
    pub asked: Vec<String>,
}

pub(super) struct Round {
    pub table: Arc<Table>,
    pub number: u64,
    pub whole: bool,
    pub deadline: Instant,
    pub failed: Reasons,
    pub stage: Stage,
}

pub(super) enum Stage {
    Offered(BTreeMap<String, Handshake>),
    Answered(BTreeMap<String, Handshake>),
    Finished(Vec<ChannelKeys>),
    Done,
}

impl Rounds {
    pub fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// Something has changed that may let a failed handshake succeed.
    pub fn retry_now(&mut self) {
        self.retry_at = None;
    }

    pub fn begin(&mut self, table: Arc<Table>, failed: Reasons, stage: Stage, site: &LocalSite) {
        let (number, deadline) = (site.state.table, site.now.mono + ROUND_TIMEOUT);
        self.current = Some(Round { table, number, whole: self.table != Some(number), deadline, failed, stage });
    }
}
