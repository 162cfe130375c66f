//! Hands a node to a process that takes over. Links are not carried: they are dialled again, and give new keys.

pub mod format;
mod protocol;

use std::{collections::BTreeMap, mem};

use plait_core::{
    api::{
        Command, Spis,
        handover::{Damaged, Reader, Writer},
    },
    policy::route::PeerId,
};

pub use self::{
    format::Note,
    protocol::{New, Old, Outcome},
};
use super::{Node, Now, Output};

/// What a tunnel needs before it can import.
pub struct Groundwork {
    pub commands: Vec<Command>,
    /// The peers whose keys the node has taken on. No other's may be imported.
    pub peers: BTreeMap<String, PeerId>,
}

impl Node {
    /// Every output must have been acted on, and no later one may be, unless the takeover fails.
    pub fn export(&self, writer: &mut Writer) -> format::Node {
        format::Node {
            instance: self.site.instance,
            last_spi: self.site.spis.last(),
            spared: self.spared.clone(),
            peers: self.peers.values().map(|peer| peer.export(writer)).collect(),
        }
    }

    /// Fills a new node, none of whose outputs has been taken. Those that it has afterwards apply the file and the
    /// store to the carried keys, so they must be acted on after the tunnel's import, and before its first packet.
    pub fn import(&mut self, state: &format::Node, reader: &mut Reader<'_>) -> Result<Groundwork, Damaged> {
        (self.site.instance, self.site.spis) = (state.instance, Spis::new(state.last_spi));
        (self.spared, self.site.routes_changed) = (state.spared.clone(), true);
        let mut peers = BTreeMap::new();
        for state in &state.peers {
            let Some(peer) = self.names.get(&state.name).and_then(|id| self.peers.get_mut(id)) else { continue };
            peer.import(state, reader, &mut self.site)?;
            peers.insert(state.name.clone(), peer.id);
        }
        let mut commands = Vec::new();
        for output in mem::take(&mut self.site.outputs) {
            match output {
                Output::Plane(command) => commands.push(command),
                // Their diallers have started over.
                Output::Dial(attempt) if peers.contains_key(&attempt.site) => {}
                Output::Resolve { peer, .. } if self.name(peer).is_some_and(|name| peers.contains_key(name)) => {}
                output => self.site.output(output),
            }
        }
        self.advance_all();
        Ok(Groundwork { commands, peers })
    }

    /// A takeover has failed after the tunnel gave up its keys.
    pub fn handle_lost_keys(&mut self, now: Now) {
        self.set_time(now);
        self.peers.values_mut().for_each(|peer| peer.handle_lost_keys(&mut self.site));
        self.advance_all();
    }
}
