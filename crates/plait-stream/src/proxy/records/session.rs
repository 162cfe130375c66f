//! What records mean once the handshake is done: data, alerts and key updates. It does no I/O.

use std::io;

use plait_crypto::{Engine, Job};
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, ConnectionTrafficSecrets, ContentType, ExtractedSecrets, ProtocolVersion};

use super::protection::{MAX_PLAINTEXT, Protection, Records};

const WARNING: u8 = 1;
const FATAL: u8 = 2;

/// A KeyUpdate, but for its last byte, which is 1 if it asks for one in return (RFC 8446, section 4.6.3).
const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];

/// Records in a row that carry no data. Each costs us more than its sender.
const MAX_EMPTY_RECORDS: u8 = 32;

/// Where TLS 1.3's next keys come from, each with its first sequence number.
pub trait KeySchedule: Send {
    fn next_sending(&mut self) -> Option<(u64, ConnectionTrafficSecrets)>;
    fn next_receiving(&mut self) -> Option<(u64, ConnectionTrafficSecrets)>;
}

impl KeySchedule for KernelConnection<ServerConnectionData> {
    fn next_sending(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        self.update_tx_secret().ok()
    }

    fn next_receiving(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        self.update_rx_secret().ok()
    }
}

pub struct Session {
    pub(super) sending: Protection,
    pub(super) receiving: Protection,
    /// Sealed records that the socket has not taken. They follow any that a card still has.
    pub(super) unsent: Vec<u8>,
    engine: Engine,
    version: ProtocolVersion,
    schedule: Box<dyn KeySchedule>,
    /// The records that one key may seal.
    limit: u64,
    update_owed: bool,
    /// How much of a KeyUpdate has come.
    update_received: usize,
    empty_records: u8,
    refused_renegotiation: bool,
    /// After a `close_notify` or a fatal alert of ours, nothing may follow.
    closed: bool,
}

pub(super) enum Received<'a> {
    /// Perhaps none.
    Data(&'a [u8]),
    /// The records after this one are under another key.
    NewKey,
    Closed,
}

impl Session {
    pub fn new(
        engine: &Engine,
        version: ProtocolVersion,
        secrets: ExtractedSecrets,
        schedule: Box<dyn KeySchedule>,
        limit: u64,
    ) -> io::Result<Self> {
        let [sending, receiving] = [secrets.tx, secrets.rx].map(|secrets| Protection::new(engine, version, secrets));
        Ok(Self {
            sending: sending.map_err(refusal)?,
            receiving: receiving.map_err(refusal)?,
            unsent: Vec::new(),
            engine: engine.clone(),
            version,
            schedule,
            limit,
            update_owed: false,
            update_received: 0,
            empty_records: 0,
            refused_renegotiation: false,
            closed: false,
        })
    }

    /// Makes sure of a key for `len` bytes more. That may add to `unsent`.
    pub(super) fn prepare(&mut self, len: usize) -> io::Result<()> {
        if self.closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // Two are kept for a warning, and for the record that ends the key's use.
        let spent = self.sending.sequence.saturating_add(len.div_ceil(MAX_PLAINTEXT) as u64 + 2) > self.limit;
        if spent || self.update_owed {
            let next = self.schedule.next_sending().ok_or(AlertDescription::InternalError);
            let Ok(next) = next.and_then(|next| Protection::new(&self.engine, self.version, next)) else {
                self.fail(AlertDescription::InternalError);
                return Err(io::Error::other("the connection's key is spent, and TLS 1.2 cannot change it"));
            };
            self.send(ContentType::Handshake, &[&KEY_UPDATE[..], &[0]].concat());
            (self.sending, self.update_owed) = (next, false);
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.alert(WARNING, AlertDescription::CloseNotify);
        self.closed = true;
    }

    /// Tells the peer why the connection ends.
    pub(super) fn fail(&mut self, alert: AlertDescription) -> io::Error {
        self.alert(FATAL, alert);
        self.closed = true;
        refusal(alert)
    }

    /// Takes the next record, which `job` has opened in `buffer`.
    pub(super) fn receive<'a>(&mut self, buffer: &'a [u8], job: &Job) -> io::Result<Received<'a>> {
        let (kind, content) = self.receiving.accept(buffer, job).map_err(|alert| self.fail(alert))?;
        let carries_data = kind == ContentType::ApplicationData && !content.is_empty();
        self.empty_records = if carries_data { 0 } else { self.empty_records + 1 };
        if self.empty_records > MAX_EMPTY_RECORDS || self.update_received > 0 && kind != ContentType::Handshake {
            return Err(self.fail(AlertDescription::UnexpectedMessage));
        }
        let tls13 = self.version == ProtocolVersion::TLSv1_3;
        match (kind, content) {
            (ContentType::ApplicationData, data) => Ok(Received::Data(data)),
            (ContentType::Alert, &[level, description]) => match AlertDescription::from(description) {
                AlertDescription::CloseNotify => Ok(Received::Closed),
                alert if level == WARNING && (!tls13 || alert == AlertDescription::UserCanceled) => {
                    Ok(Received::Data(&[]))
                }
                alert => {
                    self.closed = true;
                    Err(io::Error::new(io::ErrorKind::InvalidData, rustls::Error::AlertReceived(alert)))
                }
            },
            (ContentType::Handshake, [_, ..]) if tls13 => {
                self.receive_update(content).map_err(|alert| self.fail(alert))
            }
            (ContentType::Handshake, [_, ..]) if !self.refused_renegotiation => {
                self.refused_renegotiation = true;
                self.alert(WARNING, AlertDescription::NoRenegotiation);
                Ok(Received::Data(&[]))
            }
            _ => Err(self.fail(AlertDescription::UnexpectedMessage)),
        }
    }

    /// A KeyUpdate is the only message that a client may still send. It may span records, and must end its last.
    fn receive_update(&mut self, part: &[u8]) -> Result<Received<'static>, AlertDescription> {
        let expected = &KEY_UPDATE[self.update_received..];
        match part.strip_prefix(expected) {
            Some(&[requested @ (0 | 1)]) => {
                let next = self.schedule.next_receiving().ok_or(AlertDescription::InternalError)?;
                self.receiving = Protection::new(&self.engine, self.version, next)?;
                // It is answered before our next data, so any number of requests cost one answer.
                self.update_owed |= requested == 1;
                self.update_received = 0;
                Ok(Received::NewKey)
            }
            Some([_]) => Err(AlertDescription::IllegalParameter),
            _ if expected.starts_with(part) => {
                self.update_received += part.len();
                Ok(Received::Data(&[]))
            }
            _ => Err(AlertDescription::UnexpectedMessage),
        }
    }

    fn alert(&mut self, level: u8, description: AlertDescription) {
        if !self.closed {
            self.send(ContentType::Alert, &[level, description.into()]);
        }
    }

    fn send(&mut self, kind: ContentType, content: &[u8]) {
        let mut records = Records::with_capacity(content.len());
        self.sending.push(kind, content, &mut records);
        self.sending.key.seal_on_cpu(&mut records.buffer, &mut records.jobs);
        self.unsent.extend_from_slice(records.wire());
    }
}

fn refusal(alert: AlertDescription) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the connection was ended with the alert {alert:?}"))
}
