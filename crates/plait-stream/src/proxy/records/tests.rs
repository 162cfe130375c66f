//! Records that no sound client sends. rustls's client checks the sound ones, in the proxy's tests.

use std::io::{self, ErrorKind};

use plait_crypto::Engine;
use rustls::ContentType::{self, Alert, ApplicationData, ChangeCipherSpec, Handshake};
use rustls::ProtocolVersion::{self, TLSv1_2, TLSv1_3};
use rustls::{AlertDescription, ConnectionTrafficSecrets, ExtractedSecrets};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::*;

/// The first byte of each key of the server's, and of the client's. An update adds one.
const SERVER: u8 = 0;
const CLIENT: u8 = 100;

fn secrets(number: u8) -> (u64, ConnectionTrafficSecrets) {
    (0, ConnectionTrafficSecrets::Aes256Gcm { key: [number; 32].into(), iv: [number; 12].into() })
}

struct Numbered(ProtocolVersion, [u8; 2]);

impl Numbered {
    fn next(&mut self, direction: usize) -> Option<(u64, ConnectionTrafficSecrets)> {
        self.1[direction] += 1;
        (self.0 == TLSv1_3).then(|| secrets(self.1[direction]))
    }
}

impl KeySchedule for Numbered {
    fn next_sending(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        self.next(0)
    }

    fn next_receiving(&mut self) -> Option<(u64, ConnectionTrafficSecrets)> {
        self.next(1)
    }
}

fn protection(version: ProtocolVersion, number: u8) -> Protection {
    Protection::new(&Engine::software(), version, secrets(number)).unwrap()
}

fn sealed(version: ProtocolVersion, key: u8, contents: &[(ContentType, &[u8])]) -> Vec<u8> {
    let mut protection = protection(version, key);
    let seal = |&(kind, content): &(ContentType, &[u8])| {
        let mut records = Records::with_capacity(content.len());
        protection.push(kind, content, &mut records);
        protection.key.seal_on_cpu(&mut records.buffer, &mut records.jobs);
        records.wire().to_vec()
    };
    contents.iter().flat_map(seal).collect()
}

/// A server that has been sent `wire` and then a FIN, and the client's end.
async fn server(version: ProtocolVersion, limit: u64, wire: &[u8]) -> (RecordStream<DuplexStream>, DuplexStream) {
    let ((ours, mut theirs), keys) = (duplex(1 << 20), ExtractedSecrets { tx: secrets(SERVER), rx: secrets(CLIENT) });
    theirs.write_all(wire).await.unwrap();
    theirs.shutdown().await.unwrap();
    let session =
        Session::new(&Engine::software(), version, keys, Box::new(Numbered(version, [SERVER, CLIENT])), limit);
    (RecordStream::new(ours, session.unwrap(), Vec::new()), theirs)
}

async fn answer(server: RecordStream<DuplexStream>, mut client: DuplexStream) -> Vec<u8> {
    let mut wire = Vec::new();
    drop(server);
    client.read_to_end(&mut wire).await.unwrap();
    wire
}

/// What is read a byte at a time, the error that ends it, and what the client is sent.
async fn read(version: ProtocolVersion, wire: &[u8]) -> (Vec<u8>, Option<ErrorKind>, Vec<u8>) {
    let ((mut server, client), mut data) = (server(version, u64::MAX, wire).await, Vec::new());
    let end = loop {
        let mut byte = [0];
        match server.read(&mut byte).await {
            Ok(0) => break None,
            Ok(_) => data.extend(byte),
            Err(error) => break Some(error.kind()),
        }
    };
    server.flush().await.unwrap();
    (data, end, answer(server, client).await)
}

#[tokio::test]
async fn a_bad_record_ends_the_connection_with_its_alert_after_the_data_before_it() {
    use AlertDescription::{BadRecordMac, IllegalParameter, RecordOverflow, UnexpectedMessage};
    let good = (ApplicationData, &b"good"[..]);
    let after_good =
        |version, rest: &[(ContentType, &[u8])]| sealed(version, CLIENT, &[&[good], rest, &[good]].concat());
    let mut cases = vec![
        (TLSv1_3, after_good(TLSv1_3, &[(Handshake, &[24, 0, 0, 1, 2])]), IllegalParameter),
        (TLSv1_3, after_good(TLSv1_3, &[(Handshake, &[24, 0, 0, 1, 0, 24])]), UnexpectedMessage),
        (TLSv1_3, after_good(TLSv1_3, &[(Handshake, &[24, 0])]), UnexpectedMessage),
        (TLSv1_3, after_good(TLSv1_3, &[(Handshake, &[4, 0, 0, 1, 0])]), UnexpectedMessage),
        (TLSv1_3, after_good(TLSv1_3, &[(ContentType::Unknown(0), &[0, 0])]), UnexpectedMessage),
    ];
    for version in [TLSv1_2, TLSv1_3] {
        let first = sealed(version, CLIENT, &[good]);
        let mut changed = sealed(version, CLIENT, &[good, good]);
        *changed.last_mut().unwrap() ^= 1;
        cases.extend([
            (version, changed, BadRecordMac),
            (version, first.repeat(2), BadRecordMac),
            (version, [&first[..], &[23, 3, 3, 0, 1, 0]].concat(), BadRecordMac),
            (version, [&first[..], &[23, 3, 3, 255, 255]].concat(), RecordOverflow),
            (version, after_good(version, &[(ApplicationData, &[1; 16_385])]), RecordOverflow),
            (version, after_good(version, &[(ApplicationData, &[][..]); 33]), UnexpectedMessage),
            (version, after_good(version, &[(ChangeCipherSpec, &[1])]), UnexpectedMessage),
            (version, after_good(version, &[(Handshake, &[])]), UnexpectedMessage),
            (version, after_good(version, &[(Alert, &[1])]), UnexpectedMessage),
        ]);
    }
    for (number, (version, wire, alert)) in cases.into_iter().enumerate() {
        let expected =
            (b"good".to_vec(), Some(ErrorKind::InvalidData), sealed(version, SERVER, &[(Alert, &[2, alert.into()])]));
        assert_eq!(read(version, &wire).await, expected, "case {number}");
    }
}

#[tokio::test]
async fn only_a_close_between_records_is_a_clean_end() {
    for version in [TLSv1_2, TLSv1_3] {
        let [one, two] = [(ApplicationData, &b"1"[..]), (ApplicationData, b"2")];
        let whole = sealed(version, CLIENT, &[one, two]);
        for (wire, data, end) in [
            (whole.clone(), "12", None),
            (whole[..whole.len() - 1].to_vec(), "1", Some(ErrorKind::UnexpectedEof)),
            (sealed(version, CLIENT, &[one, (Alert, &[1, 0]), two]), "1", None),
            (sealed(version, CLIENT, &[one, (Alert, &[1, 90]), two]), "12", None),
            (sealed(version, CLIENT, &[one, (Alert, &[2, 80]), two]), "1", Some(ErrorKind::InvalidData)),
        ] {
            assert_eq!(read(version, &wire).await, (data.into(), end, Vec::new()));
        }
    }
}

#[tokio::test]
async fn padding_is_removed_and_renegotiation_is_declined() {
    let padded = sealed(TLSv1_3, CLIENT, &[(ContentType::Unknown(0), b"a\0\x17\0\0")]);
    assert_eq!(read(TLSv1_3, &padded).await.0, b"a\0");
    let hello = sealed(TLSv1_2, CLIENT, &[(Handshake, &[1, 0, 0, 0]), (ApplicationData, b"on")]);
    assert_eq!(read(TLSv1_2, &hello).await, (b"on".into(), None, sealed(TLSv1_2, SERVER, &[(Alert, &[1, 100])])));
}

#[tokio::test]
async fn requests_for_a_key_update_get_one_answer_before_the_next_data() -> io::Result<()> {
    let wire = [
        sealed(TLSv1_3, CLIENT, &[(Handshake, &[24, 0]), (Handshake, &[0, 1]), (Handshake, &[1])]),
        sealed(TLSv1_3, CLIENT + 1, &[(Handshake, &[24, 0, 0, 1, 1])]),
        sealed(TLSv1_3, CLIENT + 2, &[(ApplicationData, b"?")]),
    ];
    let (mut server, client) = server(TLSv1_3, u64::MAX, &wire.concat()).await;
    assert_eq!(server.read_u8().await?, b'?');
    server.write_all(b"!").await?;
    server.shutdown().await?;
    assert!(server.write_all(b"too late").await.is_err());
    let expected = [
        sealed(TLSv1_3, SERVER, &[(Handshake, &[24, 0, 0, 1, 0])]),
        sealed(TLSv1_3, SERVER + 1, &[(ApplicationData, b"!"), (Alert, &[1, 0])]),
    ];
    assert_eq!(answer(server, client).await, expected.concat());
    Ok(())
}

#[tokio::test]
async fn no_key_seals_more_than_its_limit() {
    let data = (ApplicationData, &b"x"[..]);
    for (version, last, next) in
        [(TLSv1_3, (Handshake, &[24, 0, 0, 1, 0][..]), &[data][..]), (TLSv1_2, (Alert, &[2, 80]), &[])]
    {
        let (mut server, client) = server(version, 5, &[]).await;
        for written in 0..4 {
            assert_eq!(server.write_all(b"x").await.is_ok(), written < 3 || version == TLSv1_3);
        }
        let expected = [sealed(version, SERVER, &[data, data, data, last]), sealed(version, SERVER + 1, next)];
        assert_eq!(answer(server, client).await, expected.concat());
    }
}
