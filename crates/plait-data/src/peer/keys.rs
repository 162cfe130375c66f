//! Takes keys in and out of use, and follows the channel table.

use std::{
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use plait_core::{
    drops::Dropped,
    path::mtu,
    policy::{
        classify::Fragments,
        table::{Multipath, Table},
    },
    rx::reorder::Reorder,
    tx::{
        queue::{Item, Queue},
        schedule::Scheduler,
    },
    wire::esp::{Opener, Sealer},
};

use super::{Channel, Peer};
use crate::{context::Context, path::Path, shared::Inlet};
use plait_core::api::{ChannelKeys, Event, OrderMark};

impl Peer {
    pub fn receive_with(
        &mut self,
        table: &Arc<Table>,
        keys: &ChannelKeys,
        order: OrderMark,
        cx: &mut Context,
        now: Instant,
    ) {
        let Some(index) = table.position(&keys.channel) else { return };
        let channel = &table.channels()[index];
        // A sender that has restarted, or that keeps no order, numbers anew.
        self.reorders.retain(|name, (epoch, _)| {
            *name != channel.name || (*epoch == order.epoch && channel.multipath.is_ordered())
        });
        let reorder = channel.multipath.is_ordered().then(|| {
            let new = || (order.epoch, Arc::new(Mutex::new(Reorder::new(order.next, cx.shared.reorder_bytes.clone()))));
            self.reorders.entry(channel.name.clone()).or_insert_with(new).1.clone()
        });
        for key in &keys.lanes {
            let Some(path) = self.paths.iter_mut().find(|path| path.config.name == key.path) else { continue };
            let opener = match Opener::new(&cx.engine, channel.cipher, key.spi, &key.secret) {
                Ok(opener) => opener,
                Err(error) => return tracing::error!(peer = self.name, channel = channel.name, "{error}"),
            };
            let lane = path.lane(&channel.name, key.lane, cx, now).shared.clone();
            let inlet =
                Arc::new(Inlet { opener, lane, table: table.clone(), channel: index, reorder: reorder.clone() });
            self.inlets.insert(key.spi, inlet.clone());
            cx.shared.inlets.write().unwrap_or_else(PoisonError::into_inner).insert(key.spi, inlet);
        }
        self.settle(cx, now);
    }

    pub fn send_with(&mut self, table: Arc<Table>, keys: &[ChannelKeys], cx: &mut Context, now: Instant) {
        let new_table = self.table.as_ref() != Some(&table);
        for lane in self.paths.iter_mut().flat_map(|path| &mut path.lanes) {
            if new_table || keys.iter().any(|keys| keys.channel == lane.channel) {
                lane.sealer = None;
            }
        }
        for (keys, channel) in keys.iter().filter_map(|keys| Some((keys, table.channel(&keys.channel)?))) {
            cx.shared.channel(self.id, &channel.name).keyings.fetch_add(1, Relaxed);
            for key in &keys.lanes {
                let Some(path) = self.paths.iter_mut().find(|path| path.config.name == key.path) else { continue };
                match Sealer::new(&cx.engine, channel.cipher, key.spi, &key.secret) {
                    Ok(sealer) => path.key_lane(channel, key.lane, sealer, cx, now),
                    Err(error) => tracing::error!(peer = self.name, channel = channel.name, "{error}"),
                }
            }
        }
        self.table = Some(table);
        if new_table { self.rebuild(cx, now) } else { self.settle(cx, now) }
    }

    pub fn forget(&mut self, spis: &[u32], cx: &mut Context, now: Instant) {
        self.remove_inlets(|spi, _| spis.contains(&spi), cx);
        self.settle(cx, now);
    }

    pub fn drop_keys(&mut self, channel: Option<&str>, cx: &mut Context, now: Instant) {
        let mut lanes = Vec::new();
        for lane in self.paths.iter_mut().flat_map(|path| &mut path.lanes) {
            if channel.is_none_or(|channel| channel == lane.channel) {
                lane.sealer = None;
                lanes.push(lane.shared.id);
            }
        }
        self.remove_inlets(|_, inlet| lanes.contains(&inlet.lane.id), cx);
        self.settle(cx, now);
    }

    pub(super) fn ask_for_rekeys(&self, cx: &Context) {
        let sealers = self
            .paths
            .iter()
            .flat_map(|path| &path.lanes)
            .filter(|lane| lane.sealer.as_ref().is_some_and(Sealer::is_worn));
        let openers = self.inlets.values().filter(|inlet| inlet.opener.is_worn());
        for channel in
            sealers.map(|lane| &lane.channel).chain(openers.map(|inlet| &inlet.table.channels()[inlet.channel].name))
        {
            cx.emit(Event::RekeyDue { peer: self.id, channel: channel.clone() });
        }
    }

    /// After the table or the list of paths has changed. What waits is classified again, since the peer will police
    /// it by the table of the keys that it is sent under.
    pub(super) fn rebuild(&mut self, cx: &mut Context, now: Instant) {
        let specs = self.table.as_ref().map_or(&[][..], |table| table.channels());
        let channels = specs.iter().map(|spec| {
            let balances = spec.multipath == Multipath::Balance;
            let shared = cx.shared.channel(self.id, &spec.name);
            Channel {
                spec: spec.clone(),
                queues: (0..if balances { self.paths.len().max(1) } else { 1 }).map(|_| Queue::default()).collect(),
                active: Vec::new(),
                alike: 0,
                mtu: mtu::SAFE,
                rtt: Duration::ZERO,
                balancer: balances.then(Default::default),
                stripe: 0,
                metered: (shared.tx_bytes.load(Relaxed), now),
                last_served: now,
                shared,
            }
        });
        let old = std::mem::replace(&mut self.channels, channels.collect());
        self.scheduler = Scheduler::new(specs, self.paths.len(), now);
        self.fragments = Fragments::default();
        self.settle(cx, now);
        for mut channel in old {
            for item in channel.queues.iter_mut().flat_map(Queue::drain) {
                let Item::Packet(mut packet) = item else {
                    item.discard(Dropped::NoPath, &mut cx.pool, &channel.shared.drops);
                    continue;
                };
                let queued = match packet.headers() {
                    Ok(headers) => self.enqueue_packet(packet, &headers, cx, now).map(drop),
                    Err(reason) => {
                        packet.release(&mut cx.pool);
                        Err(reason)
                    }
                };
                queued.unwrap_or_else(|reason| channel.shared.drops.add(reason, 1));
            }
        }
    }

    /// After keys have changed: drops the lanes that have none, and the keys that have no lane.
    pub(super) fn settle(&mut self, cx: &mut Context, now: Instant) {
        let gone =
            |inlet: &Inlet, paths: &[Path]| !paths.iter().any(|path| Arc::ptr_eq(&path.shared, &inlet.lane.path));
        let spis: Vec<_> =
            self.inlets.iter().filter(|(_, inlet)| gone(inlet, &self.paths)).map(|(spi, _)| *spi).collect();
        self.remove_inlets(|spi, _| spis.contains(&spi), cx);
        let receiving: Vec<_> = self.inlets.values().map(|inlet| inlet.lane.id).collect();
        for path in &mut self.paths {
            path.index_lanes(self.table.as_deref(), &receiving);
        }
        self.reorders.retain(|_, (_, reorder)| Arc::strong_count(reorder) > 1);
        self.watch(cx, now);
    }

    fn remove_inlets(&mut self, goes: impl Fn(u32, &Inlet) -> bool, cx: &Context) {
        let mut all = cx.shared.inlets.write().unwrap_or_else(PoisonError::into_inner);
        for (spi, _) in self.inlets.extract_if(|spi, inlet| goes(*spi, inlet)) {
            all.remove(&spi);
        }
    }
}
