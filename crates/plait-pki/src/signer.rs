//! A CA's key, wherever it is kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use plait_pkcs11::{PublicKey, RefusedPin, Uri};
use rcgen::SigningKey as _;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::sign::SigningKey;
use rustls_pki_types::PrivateKeyDer;
use rustls_pki_types::pem::PemObject;

use crate::Error;
use crate::encoding::Digest;
use crate::folder::{Folder, REFUSED_PIN};
use crate::key::Key;
use crate::root::Root;

/// The old CA's and the new one's, and room for the next pair.
const MAX_OPEN: usize = 4;
const TRIAL: &[u8] = b"plait trial signature\0";
const MAX_REFUSED_SIZE: u64 = 1024;

pub(crate) enum Signer {
    /// Plait made it.
    Own(Key),
    /// A copy of a company's.
    File(Arc<dyn SigningKey>),
    /// With the folder that remembers a wrong PIN, once there is one.
    Token(plait_pkcs11::Key, Option<Folder>),
}

/// The keys in tokens that a store has used, so that one login serves many operations.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenTokens(Arc<Mutex<BTreeMap<Digest, plait_pkcs11::Key>>>);

impl Signer {
    /// From the text of a company's key file: the key in PEM, or its URI. It touches no token.
    pub fn of_company(text: &str, root: &Root, folder: &Folder) -> Result<Self, String> {
        if !Uri::is_uri(text) {
            let der = PrivateKeyDer::from_pem_slice(text.as_bytes()).or(Err("it holds neither a key nor a URI"))?;
            return Self::from_der(&der).ok_or_else(|| "it holds no RSA or ECDSA key".into());
        }
        let uri = text.parse::<Uri>().map_err(|error| error.to_string())?;
        let key = folder.tokens.get(uri, root).map_err(|error| error.to_string())?;
        Ok(Self::Token(key, Some(folder.clone())))
    }

    pub fn from_der(der: &PrivateKeyDer<'_>) -> Option<Self> {
        any_supported_type(der).ok().map(Self::File)
    }

    /// A token's key is known only by its signatures, each of which is checked.
    pub fn may_be_of(&self, root: &Root) -> bool {
        match self {
            Self::Own(key) => key.id() == root.key_id(),
            Self::File(key) => key.public_key().is_some_and(|info| *info == *root.parsed().public_key().raw),
            Self::Token(..) => true,
        }
    }

    pub fn uri(&self) -> Option<&Uri> {
        if let Self::Token(key, _) = self { Some(key.uri()) } else { None }
    }

    /// By a trial signature.
    pub fn is_key_of(&self, public: &PublicKey) -> Result<bool, Error> {
        match self.sign(public, TRIAL) {
            Ok(signature) => Ok(public.has_signed(public.issuing_scheme(), TRIAL, &signature)),
            Err(Error::CaKey(plait_pkcs11::Error::Mismatch) | Error::Issue(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Only a token can be away.
    pub fn check(&self, public: &PublicKey) -> Result<(), Error> {
        self.uri().map_or(Ok(()), |_| self.sign(public, TRIAL).map(drop))
    }

    pub fn sign(&self, public: &PublicKey, message: &[u8]) -> Result<Vec<u8>, Error> {
        let scheme = public.issuing_scheme();
        match self {
            Self::Own(key) => Ok(key.pair().sign(message)?),
            Self::File(key) => {
                Ok(key.choose_scheme(&[scheme]).ok_or(rcgen::Error::UnsupportedSignatureAlgorithm)?.sign(message)?)
            }
            Self::Token(key, folder) => {
                let known = folder.as_ref().map(refused_pins).unwrap_or_default();
                known.iter().for_each(|pin| pin.remember());
                key.sign_with(scheme, message).map_err(|cause| {
                    if let (plait_pkcs11::Error::WrongPin(pin), Some(folder)) = (&cause, folder) {
                        note_refused(*pin, known, folder);
                    }
                    Error::CaKey(cause)
                })
            }
        }
    }
}

impl OpenTokens {
    fn get(&self, uri: Uri, root: &Root) -> Result<plait_pkcs11::Key, plait_pkcs11::Error> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(key) = open.get(&root.id).filter(|key| *key.uri() == uri) {
            return Ok(key.clone());
        }
        if open.len() >= MAX_OPEN {
            open.clear();
        }
        let key = plait_pkcs11::Key::new(uri, &root.der, plait_pkcs11::launch)?;
        open.insert(root.id, key.clone());
        Ok(key)
    }

    /// Logs out of the token of every CA but this one.
    pub fn keep_only(&self, root: &Root) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|ca, _| *ca == root.id);
    }
}

/// Each command is a new process, and a few in a row would lock the token.
fn refused_pins(folder: &Folder) -> Vec<RefusedPin> {
    let text = folder.read(REFUSED_PIN, MAX_REFUSED_SIZE).unwrap_or_default();
    text.lines().filter_map(|line| hex::FromHex::from_hex(line).ok()).map(RefusedPin).collect()
}

fn note_refused(pin: RefusedPin, known: Vec<RefusedPin>, folder: &Folder) {
    if !known.contains(&pin) {
        let text: String = [pin].iter().chain(&known).take(MAX_OPEN).map(|pin| hex::encode(pin.0) + "\n").collect();
        if let Err(error) = folder.save(&folder.path.join(REFUSED_PIN), text.as_bytes()) {
            tracing::warn!("cannot note that the PIN is wrong, so the next command may try it again: {error}");
        }
    }
}
