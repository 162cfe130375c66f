//! What the proxy reads from a client whose handshake is done.

use std::pin::pin;
use std::task::{Context, Waker};

use plait_crypto::Engine;
use plait_stream::proxy::records::{KeySchedule, Protection, RecordStream, Records, Session};
use rustls::{ConnectionTrafficSecrets, ContentType, ExtractedSecrets, ProtocolVersion};
use tokio::io::{AsyncReadExt, join, sink};

/// Stands for bytes that are sent as they are, in place of a content type.
const RAW: u8 = 255;

/// Every key is the same, so that the client can seal after an update without knowing whether the server took it.
#[derive(Clone, Copy)]
struct Unchanging {
    chacha: bool,
}

impl Unchanging {
    fn secrets(self) -> (u64, ConnectionTrafficSecrets) {
        let (key, iv) = ([1; 32].into(), [2; 12].into());
        match self.chacha {
            true => (0, ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv }),
            false => (0, ConnectionTrafficSecrets::Aes256Gcm { key, iv }),
        }
    }
}

impl KeySchedule for Unchanging {
    fn next_sending(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        Some(self.secrets())
    }

    fn next_receiving(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        Some(self.secrets())
    }
}

/// A byte that picks the version and the cipher; then for each record its type, its length and its content.
pub fn records(input: &[u8]) {
    let Some((&mode, mut rest)) = input.split_first() else { return };
    let version = if mode & 1 == 0 { ProtocolVersion::TLSv1_3 } else { ProtocolVersion::TLSv1_2 };
    let (engine, keys) = (Engine::software(), Unchanging { chacha: mode & 2 != 0 });
    let new_client = || Protection::new(&engine, version, keys.secrets()).unwrap();
    let (mut client, mut wire, mut sent) = (new_client(), Vec::new(), 0);
    while let [kind, len, after @ ..] = rest {
        let content;
        (content, rest) = after.split_at(after.len().min(usize::from(*len)));
        if *kind == RAW {
            wire.extend(content);
            continue;
        }
        let mut records = Records::with_capacity(content.len());
        client.push(ContentType::from(*kind), content, &mut records);
        client.key.seal_on_cpu(&mut records.buffer, &mut records.jobs);
        wire.extend(records.wire());
        sent += content.len();
        if ContentType::from(*kind) == ContentType::Handshake && content.len() == 5 {
            client = new_client();
        }
    }

    let secrets = ExtractedSecrets { tx: keys.secrets(), rx: keys.secrets() };
    let session = Session::new(&engine, version, secrets, Box::new(keys), 1 << 24).unwrap();
    let (mut server, mut data) = (RecordStream::new(join(&wire[..], sink()), session, Vec::new()), Vec::new());
    assert!(pin!(server.read_to_end(&mut data)).poll(&mut Context::from_waker(Waker::noop())).is_ready());
    assert!(data.len() <= sent, "only what was sealed comes out");
}

pub fn record_seeds() -> Vec<Vec<u8>> {
    let records = b"\x17\x02hi\x16\x05\x18\0\0\x01\x01\x17\0\x15\x02\x01\x5a\x15\x02\x01\0\xff\x05\x17\x03\x03\0\x20";
    (0..4).map(|mode| [&[mode][..], records].concat()).collect()
}
