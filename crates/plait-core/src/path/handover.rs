//! A path, for a process that takes over: its lanes and sockets, and all by which the peer would notice the change.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use super::{Path, grade::Grade, lane::Lane, liveness::Liveness, mtu::MtuProber};
use crate::{
    api::{
        Bind,
        Encapsulation::{Tcp, Udp},
        handover::{self, Adopted, Damaged, Descriptor, Reader, ReceivingKey, Writer, count},
    },
    context::Context,
    io::SocketId,
    policy::table::PRIORITIES,
    wire::{esp::Sealer, outer::Endpoints},
};

impl Path {
    /// Adds its sockets to `sockets`. `receiving` gives a lane's receiving keys.
    pub fn export(
        &self,
        receiving: impl Fn(&Lane, &mut Writer) -> Vec<ReceivingKey>,
        sockets: &mut Vec<SocketId>,
        writer: &mut Writer,
    ) -> handover::Path {
        let mut list = |socket: SocketId| {
            sockets.push(socket);
            Descriptor(sockets.len() - 1)
        };
        let lane = |lane: &Lane| handover::Lane {
            channel: lane.channel.clone(),
            number: lane.number,
            priority: lane.priority,
            sending: lane.sealer.as_ref().map(|sealer| sealer.export(writer)),
            receiving: receiving(lane, writer),
            socket: lane.socket.zip(lane.port).map(|(socket, port)| (list(socket), port)),
            previous: lane.previous.map(&mut list),
            remote: lane.endpoints.map(|endpoints| endpoints.remote),
            local: lane.endpoints.and_then(|endpoints| endpoints.local),
            part_id: lane.part_id,
        };
        handover::Path {
            name: self.config.name.clone(),
            bind: self.bind_name(),
            lanes: self.lanes.iter().map(lane).collect(),
            carriers: self.carriers.iter().map(|(channel, carrier)| (channel.clone(), list(carrier.socket))).collect(),
            received: [Udp, Tcp].map(|over| self.shared.arrival(over, writer.now)).map(|it| (it.packets, it.bytes)),
            liveness: self.liveness.export(writer),
            mtu: self.prober.mtu().try_into().unwrap_or(u16::MAX),
            batches_work: self.prober.batches_work(),
            pace: self.finder.export(),
            grade: self.grade.export(),
        }
    }

    /// Fills a path that has its configuration and no lanes, but for the receiving keys.
    pub fn import(
        &mut self,
        state: &handover::Path,
        reader: &Reader<'_>,
        adopted: &mut Vec<Adopted>,
        cx: &mut Context,
        now: Instant,
    ) -> Result<(), Damaged> {
        for (over, (packets, bytes)) in [Udp, Tcp].into_iter().zip(state.received) {
            self.shared.received(over).packets.store(count(packets), Relaxed);
            self.shared.received(over).bytes.store(count(bytes), Relaxed);
        }
        self.liveness = Liveness::import(&state.liveness, reader, now);
        self.prober = MtuProber::resume(state.mtu.into(), state.batches_work, now);
        self.finder.import(&state.pace);
        self.grade = Grade::import(&state.grade);

        // The file may have sent the path another way.
        let wanted = self.config.endpoint.filter(|_| self.tries_udp() && self.bind_name() == state.bind);
        let (peer, dials) = (self.peer.id, self.peer.dials);
        for state in &state.lanes {
            let lane = self.lane(&state.channel, state.number, cx, now);
            lane.sealer = state.sending.as_ref().map(|key| Sealer::import(key, reader, &cx.engine)).transpose()?;
            (lane.priority, lane.part_id) = (state.priority.min(PRIORITIES - 1), state.part_id);
            let (id, priority) = (lane.shared.id, lane.priority);
            let mut adopt = |descriptor| {
                let socket = cx.socket_id(peer);
                adopted.push(Adopted { descriptor, socket, lane: Some((id, priority)) });
                socket
            };
            let endpoints = state.remote.map(|remote| Endpoints { remote, local: state.local });
            match state.socket {
                _ if !dials => lane.endpoints = endpoints,
                Some((socket, port)) if wanted.is_some() && wanted == state.remote => {
                    (lane.socket, lane.port, lane.endpoints) = (Some(adopt(socket)), Some(port), endpoints);
                    lane.previous = state.previous.map(adopt);
                }
                // The listener sends to it until it has heard from the new one.
                socket => lane.previous = socket.map(|(socket, _)| socket).or(state.previous).map(adopt),
            }
            lane.probe_now();
        }
        self.connect_lanes(cx);
        if let Some((punch, endpoints)) = self.endpoints().and_then(|endpoints| Some((self.punch.as_mut()?, endpoints)))
        {
            punch.confirm(endpoints);
        }
        for &(ref channel, descriptor) in &state.carriers {
            let socket = cx.socket_id(peer);
            self.carriers.insert(channel, socket, cx, now);
            adopted.push(Adopted { descriptor, socket, lane: None });
        }
        Ok(())
    }

    /// The channels that have a carrier which this site dialled.
    pub fn dialled_carriers(&self) -> impl Iterator<Item = &String> {
        self.carriers.iter().map(|(channel, _)| channel).filter(|_| self.peer.dials)
    }

    fn bind_name(&self) -> Option<String> {
        self.config.bind.as_ref().map(Bind::to_string)
    }
}
