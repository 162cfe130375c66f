//! TLS cipher suites on the fastest AES-GCM that this CPU has.
//!
//! aws-lc uses the wide AES instructions (VAES) only together with AVX-512. ring uses them with AVX2, and is about twice
//! as fast on CPUs that have no more than that, such as AMD's Zen 3 and Intel's desktop parts since Alder Lake.
//!
//! rustls has suites on ring too, but they leave each record key in freed memory. These wipe it, through [`RingKey`].

use std::sync::LazyLock;

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, Algorithm, LessSafeKey, MAX_TAG_LEN, UnboundKey};
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter, Nonce,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm, UnsupportedOperationError,
    make_tls13_aad,
};
use rustls::{ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, SupportedCipherSuite, Tls13CipherSuite};

use crate::backend::ring::RingKey;

static ON_RING: LazyLock<[Tls13CipherSuite; 2]> = LazyLock::new(|| {
    static AEADS: [RingGcm; 2] = [RingGcm(&AES_128_GCM), RingGcm(&AES_256_GCM)];
    [(TLS13_AES_128_GCM_SHA256, &AEADS[0]), (TLS13_AES_256_GCM_SHA384, &AEADS[1])].map(|(suite, aead_alg)| {
        let stock = suite.tls13().expect("both are TLS 1.3 suites");
        let common = CipherSuiteCommon { ..stock.common };
        Tls13CipherSuite { common, hkdf_provider: stock.hkdf_provider, aead_alg, quic: None }
    })
});

/// The same suite on the wire, from whichever library runs it faster here.
pub fn fastest(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    let on_ring = ON_RING.iter().find(|ours| ring_is_faster() && ours.common.suite == suite.suite());
    on_ring.map_or(suite, SupportedCipherSuite::Tls13)
}

#[cfg(target_arch = "x86_64")]
fn ring_is_faster() -> bool {
    is_x86_feature_detected!("vaes") && is_x86_feature_detected!("vpclmulqdq") && !is_x86_feature_detected!("avx512f")
}

#[cfg(not(target_arch = "x86_64"))]
fn ring_is_faster() -> bool {
    false
}

struct RingGcm(&'static Algorithm);

impl RingGcm {
    fn keyed(&self, key: &AeadKey, iv: Iv) -> Box<RingRecords> {
        let key = UnboundKey::new(self.0, key.as_ref()).expect("rustls derives a key of `key_len` bytes");
        Box::new(RingRecords { key: RingKey(LessSafeKey::new(key)), iv })
    }
}

impl Tls13AeadAlgorithm for RingGcm {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.keyed(&key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        self.keyed(&key, iv)
    }

    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

/// Protects one direction's records (RFC 8446, section 5.2). rustls owns the sequence number.
struct RingRecords {
    key: RingKey,
    iv: Iv,
}

impl RingRecords {
    fn nonce(&self, sequence: u64) -> ring::aead::Nonce {
        ring::aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, sequence).0)
    }
}

impl MessageEncrypter for RingRecords {
    fn encrypt(&mut self, plain: OutboundPlainMessage<'_>, sequence: u64) -> Result<OutboundOpaqueMessage, Error> {
        let length = self.encrypted_payload_len(plain.payload.len());
        let mut record = PrefixedPayload::with_capacity(length);
        record.extend_from_chunks(&plain.payload);
        record.extend_from_slice(&[plain.typ.into()]);
        let sealed =
            self.key.0.seal_in_place_append_tag(self.nonce(sequence), Aad::from(make_tls13_aad(length)), &mut record);
        sealed.map_err(|_| Error::EncryptError)?;
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, record))
    }

    fn encrypted_payload_len(&self, plain: usize) -> usize {
        plain + size_of::<u8>() + MAX_TAG_LEN
    }
}

impl MessageDecrypter for RingRecords {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = Aad::from(make_tls13_aad(record.payload.len()));
        let opened = self.key.0.open_in_place(self.nonce(sequence), header, &mut record.payload);
        let length = opened.map_err(|_| Error::DecryptError)?.len();
        record.payload.truncate(length);
        record.into_tls13_unpadded_message()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_match_the_stock_suites_and_a_changed_one_is_refused() {
        let (ours, stock) = (ON_RING[1].aead_alg, TLS13_AES_256_GCM_SHA384.tls13().unwrap().aead_alg);
        for length in [0, 1, 16_384] {
            let (data, iv) = (vec![7; length], || Iv::from([2; 12]));
            let seal = |aead: &dyn Tls13AeadAlgorithm| {
                let (typ, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
                let plain = OutboundPlainMessage { typ, version, payload: data[..].into() };
                aead.encrypter([1; 32].into(), iv()).encrypt(plain, 0).unwrap().encode()
            };
            let open = |mut record: Vec<u8>, sequence| {
                let record =
                    InboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, &mut record[5..]);
                ours.decrypter([1; 32].into(), iv()).decrypt(record, sequence).map(|plain| plain.payload.to_vec())
            };
            assert_eq!(seal(ours), seal(stock));
            assert_eq!(open(seal(stock), 0), Ok(data.clone()));
            assert_eq!(open(seal(stock), 1), Err(Error::DecryptError));
            assert_eq!(open(seal(stock)[..10].to_vec(), 0), Err(Error::DecryptError));
        }
    }
}
