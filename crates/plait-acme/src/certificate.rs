//! A certificate that has been checked against its key and its names, ready to serve.

use std::sync::Arc;

use rustls::sign::{CertifiedKey, SigningKey};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate};

use crate::schedule::Life;
use crate::state::Issued;

const MAX_CHAIN: usize = 64 << 10;

/// Makes a certificate's key sign wherever the server's other keys do.
pub type KeyLoader = Box<dyn Fn(&PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, String> + Send + Sync>;

#[derive(Clone)]
pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    pub life: Life,
}

impl Certificate {
    pub fn new(issued: &Issued, load_key: &KeyLoader) -> Result<Self, String> {
        if issued.chain.len() > MAX_CHAIN {
            return Err(format!("its chain is larger than {} KiB", MAX_CHAIN >> 10));
        }
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(issued.chain.as_bytes()).collect();
        let chain = chain.map_err(|_| "its chain is damaged")?;
        let key = load_key(&PrivateKeyDer::from_pem_slice(issued.key.0.as_bytes()).map_err(|_| "its key is damaged")?)?;
        let (_, leaf) =
            X509Certificate::from_der(chain.first().ok_or("its chain is empty")?).map_err(|_| "it is damaged")?;
        if key.public_key().as_deref() != Some(leaf.public_key().raw) {
            return Err("it is for another key".into());
        }
        let alternatives = leaf.subject_alternative_name().ok().flatten();
        let has = |name: &String| {
            (alternatives.iter().flat_map(|extension| &extension.value.general_names))
                .any(|listed| matches!(listed, GeneralName::DNSName(listed) if listed.eq_ignore_ascii_case(name)))
        };
        if let Some(missing) = issued.names.iter().find(|name| !has(name)) {
            return Err(format!("it lacks the name {missing}"));
        }
        let time = |time: ASN1Time| time.timestamp().try_into().unwrap_or(0);
        let (not_before, not_after) = (time(leaf.validity().not_before), time(leaf.validity().not_after));
        if not_after <= not_before {
            return Err("it is valid at no time".into());
        }
        let life = Life { not_before, not_after, obtained: issued.obtained };
        Ok(Self { key: Arc::new(CertifiedKey::new(chain, key)), life })
    }
}
