//! The extension that tells a member's certificate from any other that a company's CA has issued.
//!
//! Such a CA may also serve a system that lets people choose their certificates' names and extensions. So the CA's key
//! signs the holder once more, in a message that is no certificate, and that no such system would sign.
//!
//! ```text
//! Seal ::= SEQUENCE { issuer OCTET STRING, signature OCTET STRING, succession OCTET STRING }
//! ```

use crate::encoding::Digest;
use crate::name::Identity;
use crate::root::Root;

/// In the arc where anyone may form an identifier from a UUID.
pub(crate) const OID: [u64; 14] =
    [1, 2, 840, 113556, 1, 8000, 2554, 40817, 23306, 52190, 18764, 41235, 7719402, 11830477];

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Seal {
    /// The [`Root::id`] of the CA.
    pub issuer: Digest,
    /// Of [`holder`], by that CA.
    pub signature: Vec<u8>,
    /// Of [`succession`], by the CA before it, until that is retired; otherwise empty. It stands in for a cross
    /// certificate, which a company's `pathlen:0` forbids, and which would make a CA of the company's.
    pub succession: Vec<u8>,
}

impl Seal {
    pub fn encode(&self) -> Vec<u8> {
        let fields = [&self.issuer.0[..], &self.signature, &self.succession];
        yasna::construct_der(|writer| {
            writer.write_sequence(|seal| fields.into_iter().for_each(|field| seal.next().write_bytes(field)));
        })
    }

    pub fn decode(der: &[u8]) -> Option<Self> {
        let fields = yasna::parse_der(der, |seal| {
            seal.read_sequence(|seal| {
                Ok([seal.next().read_bytes()?, seal.next().read_bytes()?, seal.next().read_bytes()?])
            })
        });
        let [issuer, signature, succession] = fields.ok()?;
        Some(Self { issuer: Digest(issuer.try_into().ok()?), signature, succession })
    }
}

/// All that a site reads from a certificate. `keys` are its own and its site's.
pub(crate) fn holder(issuer: &Root, identity: &Identity, keys: [Digest; 2], validity: [u64; 2]) -> Vec<u8> {
    let (label, [from, until]) = (format!("plait holder 1\0{identity}\0"), validity.map(u64::to_be_bytes));
    [label.as_bytes(), &issuer.hash().0, &keys[0].0, &keys[1].0, &from, &until].concat()
}

pub(crate) fn succession(old: &Root, new: &Root) -> Vec<u8> {
    [b"plait succession 1\0", &old.hash().0[..], &new.hash().0].concat()
}
