use super::*;

const INNER: &str = "4500002100004000401126ca0a0000010a00000200010002000da5f8706c616974";

/// The packet above as scapy 2.8.0 seals it in each of [`Cipher::ALL`]: SPI 0x1000, sequence number 1, order
/// number 9, and a key and salt that count up from zero.
const SEALED: [&str; 5] = [
    "000010000000000100000009000000014500002100004000401126ca0a0000010a00000200010002000da5f8706c616974010104cb3b1185f9a04f0dbc463870e114bcb7",
    "00001000000000010000000900000001cd10093df1c18b185438ecac984ef616657806b2f9a61bd5e2b19674f914b0d3df851375a963cbf6d4d0f7cd56884b15880d5c3c",
    "0000100000000001000000090000000184c1b1c9177c17f89106d76b255881c2d2f5bce6780b2af3416347c22ffd6568924b5de0a2a406f304a5af6fb4a1564988d34755",
    "00001000000000010000000900000001e3e32ea540626ccd37efd5e3cb622505dd43609bf124a78f38d7e60b7e48757eafe479e06526d345cf8b4ebc59eca41398596407",
    "00001000000000010000000900000001d149a13004b8feb4a466bdb8fbbf9a5a34fa6e2e6d3a725f1f83d4fd40db6d30dfd62aafadd4001bb4e96522b024d845ea3b1cdb",
];

fn lane(cipher: Cipher) -> (Sealer, Opener) {
    let (engine, secret): (_, Vec<u8>) = (Engine::software(), (0..(cipher.key_len() + SALT_LEN) as u8).collect());
    (Sealer::new(&engine, cipher, 0x1000, &secret).unwrap(), Opener::new(&engine, cipher, 0x1000, &secret).unwrap())
}

fn seal(permit: &mut Permit, payload: &[u8]) -> Vec<u8> {
    let (mut packet, mut batch) = (vec![0; sealed_len(payload.len())], Unsealed::default());
    packet[HEADER_LEN..][..payload.len()].copy_from_slice(payload);
    permit.wrap(&mut packet, 0, payload.len(), NEXT_IPV4, 9, &mut batch);
    permit.seal(&mut packet, &mut batch);
    packet
}

fn open(opener: &Opener, packet: &[u8]) -> Result<Vec<u8>, Dropped> {
    let (mut buffer, mut opening, mut dropped) = (packet.to_vec(), Opening::default(), None);
    opener.open(&mut buffer, std::iter::once(0..packet.len()), &mut opening, |reason| dropped = Some(reason));
    dropped.map_or_else(|| Ok(buffer[opening.opened[0].payload.clone()].to_vec()), Err)
}

#[test]
fn every_cipher_agrees_with_an_independent_esp() {
    let inner = hex::decode(INNER).unwrap();
    for (cipher, sealed) in Cipher::ALL.into_iter().zip(SEALED) {
        let (mut sealer, opener) = lane(cipher);
        assert_eq!(hex::encode(seal(&mut sealer.reserve(1, 0).unwrap(), &inner)), sealed, "{cipher}");
        assert_eq!(open(&opener, &hex::decode(sealed).unwrap()), Ok(inner.clone()));
    }
}

#[test]
fn any_change_is_refused_and_does_not_move_the_window() {
    for (cipher, sealed) in Cipher::ALL.into_iter().zip(SEALED) {
        let (opener, good) = (lane(cipher).1, hex::decode(sealed).unwrap());
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 0x40;
            assert_eq!(open(&opener, &bad), Err(Dropped::Auth), "{cipher}, byte {at}");
            assert!(open(&opener, &good[..at]).is_err());
        }
        assert!(open(&opener, &good).is_ok());
        assert_eq!(open(&opener, &good), Err(Dropped::Replay));
    }
}

#[test]
fn a_packet_twice_in_one_batch_opens_once() {
    let (opener, packet) = (lane(Cipher::ALL[1]).1, hex::decode(SEALED[1]).unwrap());
    let (len, mut opening, mut drops) = (packet.len(), Opening::default(), Vec::new());
    opener.open(&mut packet.repeat(2), [0..len, len..2 * len].into_iter(), &mut opening, |reason| drops.push(reason));
    assert_eq!((opening.opened.len(), drops), (1, vec![Dropped::Replay]));
}

#[test]
fn permits_used_out_of_turn_share_no_number() {
    let (mut sealer, opener) = lane(Cipher::Aes256Gcm);
    let (mut first, mut second) = (sealer.reserve(2, 0).unwrap(), sealer.reserve(2, 0).unwrap());
    let packets = [seal(&mut second, b""), seal(&mut first, b"a"), seal(&mut second, b"ab"), seal(&mut first, b"abc")];
    assert_eq!(packets.each_ref().map(|packet| packet[15]), [3, 1, 4, 2]);
    assert_eq!(packets.map(|packet| open(&opener, &packet).unwrap().len()), [0, 1, 2, 3]);
}

#[test]
fn a_key_asks_for_relief_and_then_refuses() {
    for (packets, bytes) in [(REKEY_PACKETS as usize, 1), (1, REKEY_BYTES as usize)] {
        let mut sealer = lane(Cipher::Aes128Gcm).0;
        assert!(!sealer.needs_rekey() && sealer.reserve(packets, bytes).is_ok() && sealer.needs_rekey());
        assert!(sealer.reserve(packets, bytes).is_ok());
        assert_eq!(sealer.reserve(1, 1).err(), Some(Dropped::KeySpent));
    }
    let opener = lane(Cipher::ALL[1]).1;
    opener.failures.store(2 * REKEY_FAILURES, Relaxed);
    assert!(opener.needs_rekey());
    assert_eq!(open(&opener, &hex::decode(SEALED[1]).unwrap()), Err(Dropped::KeySpent));
}

#[test]
fn the_inner_mtu_fills_the_path() {
    assert_eq!((inner_mtu(1500, 20), inner_mtu(1500, 40)), (1438, 1418));
    assert_eq!((28 + sealed_len(1438), 28 + sealed_len(1439)), (1500, 1504));
}
