//! Decides whether an opened packet may enter the site.

use std::{net::IpAddr, sync::Mutex, time::Instant};

use crate::{
    drops::Dropped,
    policy::{
        classify::{Fragments, classify},
        route::{PeerId, Routes},
        table::Table,
    },
    wire::{headers::Headers, rewrite::decapsulate_ecn},
};

/// Polices one batch of packets that came under one key.
pub struct IngressFilter<'a> {
    pub routes: &'a Routes,
    pub peer: PeerId,
    /// The table that the key was made under, and its channel there.
    pub table: &'a Table,
    pub channel: usize,
    pub fragments: &'a Mutex<Fragments>,
    /// The addresses that were last admitted; a batch is mostly one flow.
    pub admitted: Option<(IpAddr, IpAddr)>,
}

impl IngressFilter<'_> {
    pub fn check(&mut self, packet: &mut [u8], outer_class: u8, now: Instant) -> Result<Headers, Dropped> {
        let headers = Headers::parse(packet)?;
        if self.admitted != Some((headers.source, headers.destination)) {
            self.routes.admit(self.peer, headers.source, headers.destination)?;
            self.admitted = Some((headers.source, headers.destination));
        }
        self.check_channel(packet, &headers, now)?;
        decapsulate_ecn(packet, outer_class)?;
        Ok(headers)
    }

    pub fn check_channel(&self, packet: &[u8], headers: &Headers, now: Instant) -> Result<(), Dropped> {
        let channel = match headers.fragment {
            None => classify(self.table, packet, headers),
            Some(_) => self.fragments.lock().or(Err(Dropped::Fragment))?.classify(self.table, packet, headers, now)?,
        };
        if channel == self.channel { Ok(()) } else { Err(Dropped::Channel) }
    }
}
