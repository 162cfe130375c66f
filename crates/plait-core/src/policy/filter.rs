//! Decides whether an opened packet may enter the site.

use std::{sync::Mutex, time::Instant};

use super::{
    classify::Classifier,
    fragments::Fragments,
    route::{PeerId, Routes},
};
use crate::{
    drops::Dropped,
    wire::{
        headers::{Headers, TCP, UDP},
        rewrite::decapsulate_ecn,
    },
};

/// Checks one batch of packets that came under one key.
pub struct IngressFilter<'a> {
    peer: PeerId,
    classifier: &'a Classifier,
    channel: usize,
    fragments: &'a Mutex<Fragments>,
    /// The last packet that passed, if its headers alone decided that. A batch is mostly one flow.
    admitted: Option<Headers>,
}

impl<'a> IngressFilter<'a> {
    /// `classifier` has the table that the key was made under, and `channel` is the key's place in it.
    pub fn new(peer: PeerId, classifier: &'a Classifier, channel: usize, fragments: &'a Mutex<Fragments>) -> Self {
        Self { peer, classifier, channel, fragments, admitted: None }
    }

    pub fn check(
        &mut self,
        packet: &mut [u8],
        outer_class: u8,
        routes: &Routes,
        now: Instant,
    ) -> Result<Headers, Dropped> {
        let headers = Headers::parse(packet)?;
        if self.admitted != Some(headers) {
            routes.admit(self.peer, &headers)?;
            self.check_channel(packet, &headers, now)?;
            // An ICMP error goes by what it quotes, and a fragment by its first.
            self.admitted = (matches!(headers.protocol, TCP | UDP) && headers.fragment.is_none()).then_some(headers);
        }
        decapsulate_ecn(packet, outer_class)?;
        Ok(headers)
    }

    pub fn check_channel(&self, packet: &[u8], headers: &Headers, now: Instant) -> Result<(), Dropped> {
        let classify = || self.classifier.inbound(packet, headers, self.channel);
        let channel = match headers.fragment {
            None => classify(),
            Some(_) => self.fragments.lock().or(Err(Dropped::Fragment))?.classify(headers, now, classify)?,
        };
        if channel == self.channel { Ok(()) } else { Err(Dropped::Channel) }
    }
}
