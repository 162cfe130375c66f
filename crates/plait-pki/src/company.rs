//! A company's CA as the user gives it, and the checks that it must pass before anything is written.

use std::time::SystemTime;

use ::pem::{EncodeConfig, LineEnding, Pem};
use plait_pkcs11::{PublicKey, Uri};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{GeneralName, X509Certificate};
use zeroize::{Zeroize, Zeroizing};

use crate::certificate::{MAX_SIZE, x509};
use crate::encoding::{date, seconds};
use crate::root::{Root, own_network};
use crate::signer::Signer;
use crate::{Error, Name, Store};

const MAX_CHAIN: usize = 16;

pub enum CompanyKey {
    /// The store keeps a copy.
    File(PrivateKeyDer<'static>),
    /// The store keeps the URI.
    Token(Uri),
}

/// A CA that can issue a network's certificates now, with a key that has been seen to sign for it.
pub struct CompanyCa {
    der: CertificateDer<'static>,
    /// As the store keeps it.
    pub(crate) key_text: Zeroizing<String>,
}

impl CompanyCa {
    /// Takes the certificate in `chain` that belongs to the key; of several, the good one that lasts longest. Nothing
    /// is written, unless `store` is there already and the token refuses the PIN.
    pub fn new(chain: &[CertificateDer<'_>], key: &CompanyKey, store: &Store, now: SystemTime) -> Result<Self, Error> {
        if chain.len() > MAX_CHAIN {
            return Err(unfit(format!("the CA's file holds more than {MAX_CHAIN} certificates")));
        }
        let unreadable =
            || unfit(format!("a certificate in the CA's file is damaged, or larger than {MAX_SIZE} bytes"));
        let parsed = chain.iter().map(|der| x509(der).ok_or_else(unreadable)).collect::<Result<Vec<_>, _>>()?;
        let mut candidates: Vec<_> = chain.iter().zip(&parsed).collect();
        candidates.sort_by_key(|(_, ca)| std::cmp::Reverse(ca.validity().not_after));
        let mut refusal = None;
        for (der, ca) in candidates {
            let verdict = check(der, ca, &parsed, seconds(now));
            let verdict = verdict.map_err(|why| unfit(format!("the certificate of {} {why}", ca.subject())));
            match (is_key_of(key, der, store), verdict) {
                (Ok(true), Ok(())) => return Ok(Self { der: der.clone().into_owned(), key_text: key.text()? }),
                (Ok(false), _) if chain.len() > 1 => {}
                (_, Err(error)) => refusal = refusal.or(Some(error)),
                (Ok(false), Ok(())) => {}
                (Err(error), Ok(())) => return Err(error),
            }
        }
        let names = Vec::from_iter(parsed.iter().map(|ca| ca.subject().to_string())).join(", or of ");
        Err(refusal.unwrap_or_else(|| unfit(format!("the key does not match the certificate of {names}"))))
    }

    pub(crate) fn root(&self, network: &Name) -> Result<Root, Error> {
        Ok(Root::from_der(&self.der, Some(network))?)
    }
}

fn is_key_of(key: &CompanyKey, der: &[u8], store: &Store) -> Result<bool, Error> {
    let Ok(public) = PublicKey::of_certificate(der) else { return Ok(false) };
    let signer = match key {
        CompanyKey::File(key) => Signer::from_der(key).ok_or_else(|| {
            unfit("the CA's key is neither RSA of 2048 to 8192 bits, nor ECDSA on P-256, P-384 or P-521")
        })?,
        CompanyKey::Token(uri) => {
            let key = plait_pkcs11::Key::new(uri.clone(), der, plait_pkcs11::launch).map_err(Error::CaKey)?;
            Signer::Token(key, store.folder().is_dir().then(|| store.folder.clone()))
        }
    };
    signer.is_key_of(&public)
}

/// Members take the CA as a trust anchor, and so would not notice most of this. Whoever verifies up to the company's
/// root would.
fn check(der: &[u8], ca: &X509Certificate<'_>, chain: &[X509Certificate<'_>], now: u64) -> Result<(), String> {
    let [from, until] = [ca.validity().not_before, ca.validity().not_after].map(|at| at.timestamp().max(0) as u64);
    if !ca.is_ca() {
        return Err("is no CA's: it lacks basicConstraints CA:TRUE".into());
    }
    if now >= until {
        return Err(format!("expired at {}", date(&until)));
    }
    if now < from {
        return Err(format!("is not valid before {}; if that has passed, correct this machine's clock", date(&from)));
    }
    if !ca.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign())) {
        return Err("may not sign certificates: its keyUsage lacks keyCertSign".into());
    }
    if PublicKey::of_certificate(der).is_err() {
        return Err("has a key that is neither RSA of 2048 to 8192 bits, nor ECDSA on P-256, P-384 or P-521".into());
    }
    if own_network(ca).is_some() {
        return Err("was made by Plait, and serves its own network alone".into());
    }
    let issuers = std::iter::successors(Some(ca), |below| chain.iter().find(|above| above.subject() == below.issuer()));
    issuers.take(chain.len()).try_for_each(|above| {
        let whose = if above.subject() == ca.subject() { String::new() } else { format!(" by {}", above.subject()) };
        check_scope(above).map_err(|limit| format!("is limited{whose} {limit}"))
    })
}

fn check_scope(ca: &X509Certificate<'_>) -> Result<(), &'static str> {
    let usage = ca.extended_key_usage().or(Err("by an extendedKeyUsage that cannot be read"))?;
    if usage.is_some_and(|usage| !(usage.value.any || usage.value.server_auth && usage.value.client_auth)) {
        return Err("to other uses: extendedKeyUsage needs both serverAuth and clientAuth");
    }
    let constraints = ca.name_constraints().or(Err("by nameConstraints that cannot be read"))?;
    let lists = constraints.iter().flat_map(|all| [&all.value.permitted_subtrees, &all.value.excluded_subtrees]);
    if lists.flatten().flatten().any(|tree| matches!(tree.base, GeneralName::URI(_) | GeneralName::DirectoryName(_))) {
        return Err("to certain names: Plait chooses its own, so nameConstraints may list no URI and no dirName");
    }
    Ok(())
}

fn unfit(why: impl Into<String>) -> Error {
    Error::UnfitCa(why.into())
}

impl CompanyKey {
    fn text(&self) -> Result<Zeroizing<String>, Error> {
        let (label, der) = match self {
            Self::Token(uri) => return Ok(format!("{uri}\n").into()),
            Self::File(PrivateKeyDer::Pkcs8(key)) => ("PRIVATE KEY", key.secret_pkcs8_der()),
            Self::File(PrivateKeyDer::Pkcs1(key)) => ("RSA PRIVATE KEY", key.secret_pkcs1_der()),
            Self::File(PrivateKeyDer::Sec1(key)) => ("EC PRIVATE KEY", key.secret_sec1_der()),
            Self::File(_) => return Err(unfit("the CA's key is not in PKCS#8, PKCS#1 or SEC1 form")),
        };
        let block = Pem::new(label, der);
        let text = ::pem::encode_config(&block, EncodeConfig::new().set_line_ending(LineEnding::LF));
        block.into_contents().zeroize();
        Ok(text.into())
    }
}

impl Drop for CompanyKey {
    fn drop(&mut self) {
        if let Self::File(key) = self {
            key.zeroize();
        }
    }
}
