//! One channel's TLS handshake, carried in messages, and the lane keys that come of it.

use std::sync::Arc;

use plait_core::api::{ChannelKeys, LaneKey, OrderMark, PathConfig, SpiLease};
use plait_core::policy::{
    route::PeerId,
    table::{Channel, Table},
};
use plait_crypto::Cipher;
use plait_pki::{Certificate, classical_key_exchange, explain, no_server_name};
use rustls::{ClientConnection, Connection, NamedGroup, ServerConnection};
use zeroize::Zeroizing;

use super::local::LocalSite;
use crate::message::{ALPN_KEYS, Flight};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-plait-lane";
const SALT_LEN: usize = 4;
/// Lower SPIs are reserved (RFC 4303, section 2.1).
const FIRST_SPI: u32 = 256;
/// How many values of `spread` an SPI has room for.
const SPREADS: usize = 32;

/// A path's name, and a lane's number on it.
pub(super) type Lane = (String, u8);

/// A channel's lanes, in the order that both sides list their SPIs in.
pub(super) fn lanes(channel: &Channel, paths: &[PathConfig]) -> Vec<Lane> {
    let carrying = paths.iter().filter(|path| path.carries(channel));
    let mut lanes: Vec<_> =
        carrying.flat_map(|path| (0..channel.lanes).map(|lane| (path.name.clone(), lane))).collect();
    lanes.sort();
    lanes
}

pub(super) struct Handshake {
    tls: Connection,
    cipher: Cipher,
    own: Certificate,
    lanes: Vec<Lane>,
    /// What this side says beside its first TLS bytes.
    ours: Flight,
    lease: SpiLease,
    /// The other side's SPIs and order mark.
    theirs: Option<(Vec<u32>, OrderMark)>,
    started: bool,
}

pub(super) struct DerivedKeys {
    pub receive: ChannelKeys,
    pub send: ChannelKeys,
    pub lanes: Vec<Lane>,
    pub cipher: Cipher,
    pub order: OrderMark,
    pub own: Certificate,
    pub theirs: Certificate,
    /// The SPIs of `receive`.
    pub lease: SpiLease,
    pub classical: Option<NamedGroup>,
}

impl Handshake {
    /// The link's dialler is the TLS client.
    pub fn new(
        (peer, name): (PeerId, &str),
        dials: bool,
        table: &Table,
        channel: &Channel,
        lanes: Vec<Lane>,
        site: &mut LocalSite,
    ) -> Result<Self, String> {
        let tls = connection(name, dials, &channel.name, site).map_err(|error| error.to_string())?;
        let own = site.credentials().channel_certificate(&channel.name).ok_or("no certificate")?.clone();
        let first = first_spread(peer, table, channel);
        let lease = site.spis.lease(channel.priority, first..first + lanes.len() as u32).ok_or("no SPI is free")?;
        let order = Some((site.orders)(peer, &channel.name));
        let ours = Flight { channel: channel.name.clone(), tls: Vec::new(), spis: lease.spis().to_vec(), order };
        Ok(Self { tls, cipher: channel.cipher, own, lanes, ours, lease, theirs: None, started: false })
    }

    pub fn read_flight(&mut self, flight: Flight) -> Result<(), String> {
        if self.theirs.is_none() {
            if flight.spis.len() != self.lanes.len() || flight.spis.iter().any(|spi| *spi < FIRST_SPI) {
                return Err("the SPIs do not fit the channel's lanes".into());
            }
            self.theirs = Some((flight.spis, flight.order.unwrap_or_default()));
        }
        let mut bytes = flight.tls.as_slice();
        while !bytes.is_empty() && self.tls.read_tls(&mut bytes).map_err(|error| error.to_string())? > 0 {
            self.tls.process_new_packets().map_err(|error| explain(&error))?;
        }
        Ok(())
    }

    pub fn write_flight(&mut self) -> Flight {
        let name_alone = Flight { channel: self.ours.channel.clone(), ..Flight::default() };
        let mut flight = if self.started { name_alone } else { self.ours.clone() };
        self.started = true;
        while self.tls.write_tls(&mut flight.tls).is_ok_and(|written| written > 0) {}
        flight
    }

    /// Derives every lane's keys. The TLS secrets are wiped as `self` goes, so no further key can come of them.
    pub fn finish(mut self, link_secret: &[u8; 32], site: &LocalSite) -> Result<DerivedKeys, String> {
        let shown = self.tls.peer_certificates().and_then(<[_]>::first).filter(|_| !self.tls.is_handshaking());
        let (shown, (their_spis, order)) = shown.zip(self.theirs.take()).ok_or("the handshake is unfinished")?;
        let theirs = Certificate::from_der(shown).map_err(|refusal| refusal.to_string())?;
        // TLS checked them against the revocations and the time at the start of the handshake.
        for certificate in [&self.own, &theirs] {
            site.credentials().recheck(certificate, site.now.wall).map_err(|refusal| refusal.to_string())?;
        }
        let dials = matches!(self.tls, Connection::Client(_));
        let receive = self.derive(link_secret, !dials, &self.ours.spis)?;
        let send = self.derive(link_secret, dials, &their_spis)?;
        let Self { tls, lanes, cipher, own, lease, .. } = self;
        Ok(DerivedKeys {
            receive,
            send,
            lanes,
            cipher,
            order,
            own,
            theirs,
            lease,
            classical: classical_key_exchange(&tls),
        })
    }

    fn derive(&self, link_secret: &[u8; 32], from_dialler: bool, spis: &[u32]) -> Result<ChannelKeys, String> {
        let key = |((path, lane), &spi): (&Lane, &u32)| {
            let context = Zeroizing::new(context(link_secret, from_dialler, path, *lane, spi, self.cipher));
            let mut secret = Zeroizing::new(vec![0; self.cipher.key_len() + SALT_LEN]);
            let exported = self.tls.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, Some(&context));
            exported.map_err(|error| error.to_string())?;
            Ok(LaneKey { path: path.clone(), lane: *lane, spi, secret })
        };
        let lanes = self.lanes.iter().zip(spis).map(key).collect::<Result<_, String>>()?;
        Ok(ChannelKeys { channel: self.ours.channel.clone(), lanes })
    }
}

/// The spread, and so the receiving worker, of a channel's first lane. Channels take consecutive values from an offset
/// that differs between peers, and is low enough that they do not wrap round onto the same worker.
fn first_spread(peer: PeerId, table: &Table, channel: &Channel) -> u32 {
    let offset = peer.0 as usize % (SPREADS.saturating_sub(table.channels().len()) + 1);
    (offset + table.position(&channel.name).unwrap_or_default()) as u32
}

fn connection(peer: &str, dials: bool, channel: &str, site: &LocalSite) -> Result<Connection, plait_pki::Error> {
    Ok(if dials {
        let mut config = site.tls().channel_client(peer, channel)?;
        config.alpn_protocols = vec![ALPN_KEYS.to_vec()];
        ClientConnection::new(Arc::new(config), no_server_name())?.into()
    } else {
        let mut config = site.tls().channel_server(peer, channel)?;
        config.alpn_protocols = vec![ALPN_KEYS.to_vec()];
        ServerConnection::new(Arc::new(config))?.into()
    })
}

/// No cipher's name holds a zero byte, so no two lanes share a context.
fn context(link_secret: &[u8; 32], from_dialler: bool, path: &str, lane: u8, spi: u32, cipher: Cipher) -> Vec<u8> {
    let direction = u8::from(!from_dialler);
    [link_secret, &[direction, lane][..], &spi.to_be_bytes(), cipher.name().as_bytes(), &[0], path.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exporter_context_is_frozen() {
        let context = context(&[7; 32], false, "main", 2, 0x0102_0304, Cipher::Aes256Gcm);
        assert_eq!(context, [&[7; 32][..], b"\x01\x02\x01\x02\x03\x04aes-256-gcm\0main"].concat());
    }
}
