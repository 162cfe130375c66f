//! Estimates the heaviest flows in fixed memory, for `top`.

use std::net::SocketAddr;

use crate::{policy::route::PeerId, wire::headers::Headers};

const SLOTS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub peer: PeerId,
    pub channel: usize,
    /// Counted since the flow took its slot.
    pub bytes: u64,
    hash: u32,
    /// Its bytes less those of the flows that share its slot; at zero, one of them takes over.
    lead: u64,
}

pub struct TopFlows(Vec<Option<Flow>>);

impl Default for TopFlows {
    fn default() -> Self {
        Self(vec![None; SLOTS])
    }
}

impl TopFlows {
    /// So that a flow that has ended soon gives way.
    const MAX_LEAD: u64 = 1 << 20;

    pub fn add(&mut self, hash: u32, headers: &Headers, peer: PeerId, channel: usize, bytes: usize) {
        let bytes = bytes as u64;
        match &mut self.0[hash as usize % SLOTS] {
            Some(flow) if flow.hash == hash => {
                (flow.bytes, flow.lead) = (flow.bytes + bytes, (flow.lead + bytes).min(Self::MAX_LEAD));
                (flow.peer, flow.channel) = (peer, channel);
            }
            Some(flow) if flow.lead > bytes => flow.lead -= bytes,
            slot => {
                let source = SocketAddr::new(headers.source, headers.ports.0);
                let destination = SocketAddr::new(headers.destination, headers.ports.1);
                *slot = Some(Flow {
                    protocol: headers.protocol,
                    source,
                    destination,
                    peer,
                    channel,
                    bytes,
                    hash,
                    lead: bytes,
                });
            }
        }
    }

    pub fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.0.iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Sample;

    #[test]
    fn a_heavy_flow_outlasts_many_light_ones() {
        let (mut heaviest, headers) = (TopFlows::default(), Headers::parse(&Sample::tcp(1, 2).bytes()).unwrap());
        for light in 1..10_000 {
            heaviest.add(0, &headers, PeerId(0), 0, 1400);
            heaviest.add(light * SLOTS as u32, &headers, PeerId(0), 0, 100);
        }
        assert_eq!(heaviest.flows().map(|flow| flow.bytes).collect::<Vec<_>>(), [9999 * 1400]);
    }
}
