//! OpenSSL 3's libcrypto, loaded at run time, and a provider in it.

#![allow(unsafe_code)]

mod api;
mod cipher;
mod in_flight;
mod signature;
mod slot;

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::AtomicIsize;

use self::api::{Api, Handle, Param};
pub(super) use self::in_flight::InFlight;
pub(super) use self::signature::PrivateKey;
pub(super) use self::slot::Slots;
use crate::{Cipher, lock};

/// A provider is never unloaded, since a hung job may still be inside it.
pub(super) struct Provider {
    api: &'static Api,
    /// The library context that holds it, and the query that asks for it alone.
    context: Handle,
    query: CString,
    name: String,
    version: String,
    ciphers: [Option<NonNull<c_void>>; Cipher::ALL.len()],
    /// Drivers that were told to stop and have not, because it still has their work.
    pub stranded: AtomicIsize,
}

// SAFETY: OpenSSL lets threads share a library context, and a fetched `EVP_CIPHER` is immutable.
unsafe impl Sync for Provider {}

impl Provider {
    /// `name` is a provider's name, or the absolute path of a module named after its provider.
    pub fn load(name: &str) -> Result<&'static Self, String> {
        static LOADED: Mutex<Vec<&'static Provider>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        if let Some(provider) = loaded.iter().find(|provider| provider.name == name) {
            return Ok(provider);
        }
        let provider = Box::leak(Box::new(Self::open(Api::get()?, name)?));
        loaded.push(provider);
        Ok(provider)
    }

    fn open(api: &'static Api, name: &str) -> Result<Self, String> {
        let stem = Path::new(name).file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        let (Ok(module), Ok(query), true) = (
            CString::new(name),
            // Without a `?`, the property is mandatory: no other provider can stand in unnoticed.
            CString::new(format!("provider={stem}")),
            !stem.is_empty() && stem.chars().all(plain),
        ) else {
            return Err("a provider's name has only letters, digits, '-', '_' and '.'".to_owned());
        };

        // SAFETY: the strings outlive the calls, and each handle is checked before it is used.
        let (context, handle, ciphers) = unsafe {
            let context = (api.OSSL_LIB_CTX_new)();
            if context.is_null() {
                return Err(api.take_error());
            }
            // openssl.cnf may give the provider's module and its settings, but need not exist.
            (api.OSSL_LIB_CTX_load_config)(context, ptr::null());
            (api.ERR_clear_error)();
            let handle = (api.OSSL_PROVIDER_load)(context, module.as_ptr());
            if handle.is_null() {
                return Err(api.take_error());
            }
            // It reads private keys, and has the digests that pad a signature.
            (api.OSSL_PROVIDER_load)(context, c"default".as_ptr());
            let fetch = |cipher| (api.EVP_CIPHER_fetch)(context, algorithm(cipher).as_ptr(), query.as_ptr());
            let ciphers = Cipher::ALL.map(|cipher| NonNull::new(fetch(cipher)));
            (api.ERR_clear_error)();
            (context, handle, ciphers)
        };

        let mut own: *const c_char = ptr::null();
        let mut wanted = [Param::text(c"version", &mut own), Param::END];
        // SAFETY: the list is terminated, and both calls give null or a string that is never freed.
        let version = unsafe {
            (api.OSSL_PROVIDER_get_params)(handle, wanted.as_mut_ptr());
            format!("{} in {}", api::text(own), api::text((api.OpenSSL_version)(0)))
        };
        let provider =
            Self { api, context, query, name: name.to_owned(), version, ciphers, stranded: AtomicIsize::new(0) };
        if ciphers.iter().all(Option::is_none) && !provider.signs(c"RSA") && !provider.signs(c"ECDSA") {
            return Err(format!("it offers none of AES-GCM, ChaCha20-Poly1305, RSA and ECDSA as provider={stem}"));
        }
        Ok(provider)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its own version, and OpenSSL's.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn has(&self, cipher: Cipher) -> bool {
        self.ciphers[cipher.index()].is_some()
    }

    fn signs(&self, algorithm: &CStr) -> bool {
        // SAFETY: the strings outlive the call, and its result is null or ours to free.
        unsafe {
            let signature = (self.api.EVP_SIGNATURE_fetch)(self.context, algorithm.as_ptr(), self.query.as_ptr());
            (self.api.EVP_SIGNATURE_free)(signature);
            (self.api.ERR_clear_error)();
            !signature.is_null()
        }
    }
}

fn algorithm(cipher: Cipher) -> &'static CStr {
    match cipher {
        Cipher::Aes128Gcm => c"AES-128-GCM",
        Cipher::Aes192Gcm => c"AES-192-GCM",
        Cipher::IntegrityOnly | Cipher::Aes256Gcm => c"AES-256-GCM",
        Cipher::ChaCha20Poly1305 => c"ChaCha20-Poly1305",
    }
}
