//! A session with a token: the only code that calls a module. It runs in the helper.

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as Failure, RvError};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::{Slot, TokenInfo};
use cryptoki::types::AuthPin;
use plait_crypto::scheme::{Hash, Method, Scheme};
use yasna::models::ObjectIdentifier;

use crate::error::{Error, unavailable};
use crate::{RefusedPin, Uri, pin};

/// Of the tokens that an error names.
const MAX_LISTED: usize = 8;

pub(crate) struct Token {
    session: Session,
    key: ObjectHandle,
    kind: Option<KeyType>,
    /// Last, so that the session is closed first.
    _module: Module,
}

struct Module(Pkcs11);

impl Token {
    pub fn open(uri: &Uri, refused: &[RefusedPin]) -> Result<Self, Error> {
        let module = Module::load(uri)?;
        let (slot, about) = module.find_token(uri)?;
        let session = module.0.open_ro_session(slot)?;
        log_in(&session, &about, uri, refused)?;
        let key = find_key(&session, &about, uri)?;
        let mut kind = None;
        for attribute in session.get_attributes(key, &[AttributeType::KeyType, AttributeType::AlwaysAuthenticate])? {
            match attribute {
                Attribute::KeyType(found) => kind = Some(found),
                Attribute::AlwaysAuthenticate(true) => {
                    return Err(unavailable("the key wants its PIN for each signature (CKA_ALWAYS_AUTHENTICATE)"));
                }
                _ => {}
            }
        }
        Ok(Self { session, key, kind, _module: module })
    }

    /// The token is given the digest, since smart cards often cannot hash.
    pub fn sign(&self, scheme: Scheme, digest: &[u8]) -> Result<Vec<u8>, Error> {
        let needed = if scheme.method == Method::Ecdsa { KeyType::EC } else { KeyType::RSA };
        if self.kind.is_some_and(|kind| kind != needed) {
            return Err(Error::Mismatch);
        }
        let (hash_alg, mgf, last_arc) = match scheme.hash {
            Hash::Sha256 => (MechanismType::SHA256, PkcsMgfType::MGF1_SHA256, 1),
            Hash::Sha384 => (MechanismType::SHA384, PkcsMgfType::MGF1_SHA384, 2),
            Hash::Sha512 => (MechanismType::SHA512, PkcsMgfType::MGF1_SHA512, 3),
        };
        let sign = |mechanism, data: &[u8]| self.session.sign(&mechanism, self.key, data);
        Ok(match scheme.method {
            Method::Pkcs1 => sign(Mechanism::RsaPkcs, &digest_info(last_arc, digest))?,
            // The salt is as long as the digest (RFC 8446, section 4.2.3).
            Method::Pss => {
                sign(Mechanism::RsaPkcsPss(PkcsPssParams { hash_alg, mgf, s_len: digest.len().try_into()? }), digest)?
            }
            Method::Ecdsa => ecdsa_der(&sign(Mechanism::Ecdsa, digest)?),
        })
    }
}

impl Module {
    fn load(uri: &Uri) -> Result<Self, Error> {
        let fault = |why: String| unavailable(format!("cannot load the module {}: {why}", uri.module().display()));
        let module = Pkcs11::new(uri.module()).map_err(|error| fault(describe(&error)))?;
        module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)).map_err(|error| {
            fault(format!("{}; check its own settings, and this user's right to them", describe(&error)))
        })?;
        Ok(Self(module))
    }

    fn find_token(&self, uri: &Uri) -> Result<(Slot, TokenInfo), Error> {
        let (library, mut found, mut others) = (self.0.get_library_info()?, Vec::new(), Vec::new());
        let version = library.library_version();
        for slot in self.0.get_slots_with_token()? {
            // Another reader's card may be one that the module cannot read.
            let (Ok(place), Ok(token)) = (self.0.get_slot_info(slot), self.0.get_token_info(slot)) else { continue };
            let facts = [
                ("token", token.label()),
                ("manufacturer", token.manufacturer_id()),
                ("serial", token.serial_number()),
                ("model", token.model()),
                ("slot-id", &slot.id().to_string()),
                ("slot-description", place.slot_description()),
                ("slot-manufacturer", place.manufacturer_id()),
                ("library-description", library.library_description()),
                ("library-manufacturer", library.manufacturer_id()),
                ("library-version", &format!("{}.{}", version.major(), version.minor())),
            ];
            let fits = facts.iter().all(|(name, fact)| uri.get(name).is_none_or(|wanted| wanted == fact.as_bytes()));
            if token.token_initialized() {
                if fits { &mut found } else { &mut others }.push((slot, token));
            }
        }
        match found.len() {
            1 => Ok(found.remove(0)),
            0 => Err(unavailable(format!("no token matches the URI; the module has {}", list(&others)))),
            _ => Err(unavailable(format!("several tokens match the URI: {}; add `serial`", list(&found)))),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        _ = self.0.clone().finalize();
    }
}

fn list(tokens: &[(Slot, TokenInfo)]) -> String {
    let name = |(_, token): &(_, TokenInfo)| format!("token={};serial={}", token.label(), token.serial_number());
    if tokens.is_empty() { "none".into() } else { Vec::from_iter(tokens.iter().take(MAX_LISTED).map(name)).join(", ") }
}

fn log_in(session: &Session, token: &TokenInfo, uri: &Uri, refused: &[RefusedPin]) -> Result<(), Error> {
    let fault = |what: &str| unavailable(format!("token `{}` {what}", token.label()));
    let locked = || fault("is locked: have its security officer reset the PIN");
    let Some(file) = uri.pin_file() else {
        return if token.login_required() { Err(fault("needs a PIN: add `pin-source=file:/PATH`")) } else { Ok(()) };
    };
    if token.user_pin_locked() {
        return Err(locked());
    }
    let (pin, name) = pin::read(file, &format!("{} {}", token.serial_number(), token.label()))?;
    if refused.contains(&name) {
        return Err(Error::WrongPin(name));
    }
    // A process that is started again and again remembers nothing, but the token does.
    if token.user_pin_final_try() {
        return Err(fault("would lock at the next wrong PIN, so none is tried: log in once with another program"));
    }
    match session.login(UserType::User, Some(&AuthPin::from(pin.as_str()))) {
        Ok(()) | Err(Failure::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => Ok(()),
        Err(Failure::Pkcs11(RvError::PinIncorrect | RvError::PinInvalid | RvError::PinLenRange, _)) => {
            Err(Error::WrongPin(name))
        }
        Err(Failure::Pkcs11(RvError::PinLocked, _)) => Err(locked()),
        Err(other) => Err(other.into()),
    }
}

fn find_key(session: &Session, token: &TokenInfo, uri: &Uri) -> Result<ObjectHandle, Error> {
    let mut template = vec![Attribute::Class(ObjectClass::PRIVATE_KEY)];
    template.extend(uri.get("object").map(|label| Attribute::Label(label.to_vec())));
    template.extend(uri.get("id").map(|id| Attribute::Id(id.to_vec())));
    let fault = |what: &str| Err(unavailable(format!("token `{}` has {what}", token.label())));
    match session.iter_objects(&template)?.take(2).collect::<Result<Vec<_>, _>>()?[..] {
        [key] => Ok(key),
        [] => fault("no private key that matches the URI's `object` and `id`"),
        _ => fault("several private keys that match the URI: add `object` or `id`"),
    }
}

/// RFC 8017, section 9.2.
fn digest_info(last_arc: u64, digest: &[u8]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|info| {
            info.next().write_sequence(|algorithm| {
                algorithm.next().write_oid(&ObjectIdentifier::from_slice(&[2, 16, 840, 1, 101, 3, 4, 2, last_arc]));
                algorithm.next().write_null();
            });
            info.next().write_bytes(digest);
        });
    })
}

/// A token gives r and s side by side; TLS and X.509 want a sequence (RFC 3279, section 2.2.3).
fn ecdsa_der(raw: &[u8]) -> Vec<u8> {
    let (r, s) = raw.split_at(raw.len() / 2);
    yasna::construct_der(|writer| {
        writer
            .write_sequence(|pair| [r, s].into_iter().for_each(|number| pair.next().write_bigint_bytes(number, true)));
    })
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        unavailable(format!("the token failed: {}", describe(&failure)))
    }
}

/// cryptoki's own text for a code is a paragraph of the standard.
fn describe(failure: &Failure) -> String {
    match failure {
        Failure::Pkcs11(code, function) => format!("C_{function:?} gave {code:?}"),
        Failure::LibraryLoading(error) => error.to_string(),
        other => other.to_string(),
    }
}
