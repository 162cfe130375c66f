//! The keys that the data plane holds for one peer, and when each must go. The keys themselves are not kept here.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::api::{
    ChannelKeys, Command, SpiLease,
    handover::{Damaged, Reader, Span, Writer},
};
use plait_core::policy::{route::PeerId, table::Table};
use plait_crypto::Cipher;
use plait_pki::Certificate;
use tokio_util::sync::CancellationToken;

use super::{
    handover::format,
    handshake::{DerivedKeys, Lane},
    local::LocalSite,
    time::Alarm,
};

/// How long receiving keys outlive their last use, for packets that are still on their way.
const LINGER: Duration = Duration::from_secs(5);
/// How long keys serve after a rekey was due.
const REKEY_GRACE: Duration = Duration::from_secs(60 * 60);
/// How long keys serve under a table that has been replaced: time for a new channel's certificates, and a redial.
const TABLE_GRACE: Duration = Duration::from_secs(20);
const MAX_GENERATIONS: usize = 16;

pub(super) struct Keyring {
    peer: PeerId,
    channels: BTreeMap<String, KeyedChannel>,
    /// The table that the data plane classifies by.
    pub table: Option<Arc<Table>>,
}

#[derive(Default)]
struct KeyedChannel {
    /// Oldest first.
    generations: Vec<Generation>,
    /// Cancelled when the last of them goes.
    streams: CancellationToken,
}

/// What one handshake gave.
pub(super) struct Generation {
    pub lanes: Vec<Lane>,
    pub own: Certificate,
    pub rekey_at: Instant,
    theirs: Certificate,
    cipher: Cipher,
    lease: SpiLease,
    table: Arc<Table>,
    /// When this site left that table.
    outdated_at: Option<Instant>,
    sending: bool,
    expires_at: Instant,
}

impl Keyring {
    pub fn new(peer: PeerId) -> Self {
        Self { peer, channels: BTreeMap::new(), table: None }
    }

    /// Starts to receive under a handshake's keys, and hands back those for sending.
    pub fn receive_with(&mut self, derived: DerivedKeys, table: &Arc<Table>, site: &mut LocalSite) -> ChannelKeys {
        let DerivedKeys { receive, send, lanes, cipher, order, own, theirs, lease, .. } = derived;
        let rekey_at = site.now.mono + site.settings.rekey_after;
        let generations = &mut self.channels.entry(receive.channel.clone()).or_default().generations;
        if generations.len() == MAX_GENERATIONS {
            let oldest = generations.remove(usize::from(generations[0].sending));
            site.command(Command::Forget { peer: self.peer, spis: oldest.lease.spis().to_vec() });
        }
        let expires_at = rekey_at + REKEY_GRACE;
        generations.push(Generation {
            lanes,
            own,
            rekey_at,
            theirs,
            cipher,
            lease,
            table: table.clone(),
            outdated_at: None,
            sending: false,
            expires_at,
        });
        site.command(Command::ReceiveWith { peer: self.peer, table: table.clone(), keys: receive, order });
        send
    }

    /// Sends under each listed channel's newest keys. If the list is `whole`, no other channel sends any more.
    pub fn send_with(&mut self, mut keys: Vec<ChannelKeys>, table: &Arc<Table>, whole: bool, site: &mut LocalSite) {
        // A revocation may have taken a channel's new keys since they were made.
        let fresh = |held: &KeyedChannel| held.generations.last().is_some_and(|newest| !newest.sending);
        keys.retain(|keys| self.channels.get(&keys.channel).is_some_and(fresh));
        let rekey_at = site.jitter(site.settings.rekey_after);
        for (channel, held) in &mut self.channels {
            let listed = keys.iter().any(|keys| keys.channel == *channel);
            if listed || whole {
                held.generations.iter_mut().for_each(|generation| generation.sending = false);
            }
            if let Some(newest) = held.generations.last_mut().filter(|_| listed) {
                (newest.sending, newest.rekey_at) = (true, rekey_at);
            }
        }
        self.table = Some(table.clone());
        site.command(Command::SendWith { peer: self.peer, table: table.clone(), keys });
    }

    /// Both sides now send under the same handshakes' keys, so all others can go.
    pub fn confirm(&mut self, site: &LocalSite) {
        let all = self.channels.values_mut().flat_map(|held| &mut held.generations);
        all.filter(|old| !old.sending).for_each(|old| old.expires_at = old.expires_at.min(site.now.mono + LINGER));
    }

    /// Drops the keys of a table that has been replaced, so that no peer keeps its rules by ignoring the new one.
    /// Says whether any were still in use.
    pub fn drop_outdated(&mut self, site: &mut LocalSite, alarm: &mut Alarm) -> bool {
        let mut dead = Vec::new();
        for (channel, held) in &mut self.channels {
            for keys in &mut held.generations {
                let is_outdated = match &site.table {
                    Some(table) if site.is_retired => table.channel(channel) != keys.table.channel(channel),
                    table => table.as_ref() != Some(&keys.table),
                };
                keys.outdated_at = is_outdated.then(|| keys.outdated_at.unwrap_or(site.table_since));
                if keys.outdated_at.is_some_and(|at| alarm.passed(at + TABLE_GRACE, site.now)) {
                    keys.expires_at = site.now.mono;
                    dead.extend(keys.sending.then(|| channel.clone()));
                }
            }
        }
        dead.iter().for_each(|channel| self.drop_channel(channel, site));
        !dead.is_empty()
    }

    /// Drops the keys that have grown too old, or whose certificates or cipher are no longer good.
    pub fn enforce(&mut self, name: &str, site: &mut LocalSite, alarm: &mut Alarm) {
        let mut dead = Vec::new();
        for (channel, held) in &mut self.channels {
            let mut fault = None;
            held.generations.retain(|generation| {
                let Some(why) = generation.fault(site, alarm) else { return true };
                site.command(Command::Forget { peer: self.peer, spis: generation.lease.spis().to_vec() });
                fault = fault.take().or(generation.sending.then_some(why));
                false
            });
            if let Some(why) = &fault {
                tracing::warn!(peer = name, channel, "a channel's keys are dropped: {why}");
            }
            if fault.is_some() || held.generations.is_empty() {
                dead.push(channel.clone());
            }
        }
        dead.into_iter().for_each(|channel| self.drop_channel(&channel, site));
    }

    pub fn drop_channel(&mut self, channel: &str, site: &mut LocalSite) {
        if let Some(held) = self.channels.remove(channel) {
            held.streams.cancel();
            site.command(Command::DropKeys { peer: self.peer, channel: Some(channel.to_owned()) });
        }
    }

    pub fn drop_all(&mut self, site: &mut LocalSite) {
        if !self.channels.is_empty() {
            std::mem::take(&mut self.channels).values().for_each(|held| held.streams.cancel());
            site.command(Command::DropKeys { peer: self.peer, channel: None });
        }
    }

    /// The keys that the channel sends under.
    pub fn current(&self, channel: &str) -> Option<&Generation> {
        self.channels.get(channel)?.generations.iter().find(|generation| generation.sending)
    }

    pub fn can_send(&self) -> bool {
        self.channels.keys().any(|channel| self.current(channel).is_some())
    }

    /// Makes a rekey due, by `at` at the latest.
    pub fn rekey_by(&mut self, channel: Option<&str>, at: Instant) {
        let chosen = self.channels.iter_mut().filter(|(name, _)| channel.is_none_or(|channel| channel == *name));
        chosen.flat_map(|(_, held)| &mut held.generations).for_each(|keys| keys.rekey_at = keys.rekey_at.min(at));
    }

    /// A token that is cancelled when the channel loses its keys; `None` if it has none.
    pub fn watch(&self, channel: &str) -> Option<CancellationToken> {
        self.current(channel).and(self.channels.get(channel)).map(|held| held.streams.child_token())
    }

    pub fn export(&self, writer: &mut Writer) -> format::Keyring {
        let all = self.channels.iter().flat_map(|(name, held)| held.generations.iter().map(move |keys| (name, keys)));
        let generations = all.map(|(channel, keys)| format::Generation {
            channel: channel.clone(),
            lanes: keys.lanes.clone(),
            own: writer.bytes(keys.own.der()),
            theirs: writer.bytes(keys.theirs.der()),
            cipher: keys.cipher,
            spis: keys.lease.spis().to_vec(),
            table: writer.table(&keys.table),
            sending: keys.sending,
            rekey_at: writer.moment(keys.rekey_at),
            outdated_at: keys.outdated_at.map(|at| writer.moment(at)),
            expires_at: writer.moment(keys.expires_at),
        });
        format::Keyring { generations: generations.collect(), table: self.table.as_ref().map(|it| writer.table(it)) }
    }

    pub fn import(
        &mut self,
        state: &format::Keyring,
        reader: &mut Reader<'_>,
        site: &mut LocalSite,
    ) -> Result<(), Damaged> {
        if let Some(table) = state.table {
            let table = reader.table(table, site.table.as_ref())?;
            self.send_with(Vec::new(), &table, false, site);
        }
        for keys in &state.generations {
            let generations = &mut self.channels.entry(keys.channel.clone()).or_default().generations;
            if generations.len() == MAX_GENERATIONS {
                return Err(Damaged("number of keys"));
            }
            generations.push(Generation {
                lanes: keys.lanes.clone(),
                own: read_certificate(keys.own, reader)?,
                rekey_at: reader.instant(keys.rekey_at),
                theirs: read_certificate(keys.theirs, reader)?,
                cipher: keys.cipher,
                lease: site.spis.claim(&keys.spis).ok_or(Damaged("SPI"))?,
                table: reader.table(keys.table, site.table.as_ref())?,
                outdated_at: keys.outdated_at.map(|at| reader.instant(at)),
                sending: keys.sending,
                expires_at: reader.instant(keys.expires_at),
            });
        }
        Ok(())
    }
}

impl Generation {
    fn fault(&self, site: &LocalSite, alarm: &mut Alarm) -> Option<String> {
        for (whose, certificate) in [("this site's", &self.own), ("the peer's", &self.theirs)] {
            if let Err(refusal) = site.credentials().recheck(certificate, site.now.wall) {
                return Some(format!("{whose} certificate is no longer good: {refusal}"));
            }
            alarm.passed(site.expiry(certificate), site.now);
        }
        if self.cipher.strength() < site.settings.min_cipher.strength() {
            return Some(format!("{} is below min_cipher", self.cipher));
        }
        alarm.passed(self.expires_at, site.now).then(|| "the rekey is an hour overdue".into())
    }
}

pub(super) fn read_certificate(der: Span, reader: &Reader<'_>) -> Result<Certificate, Damaged> {
    Certificate::from_der(reader.bytes(der)?).or(Err(Damaged("certificate")))
}
