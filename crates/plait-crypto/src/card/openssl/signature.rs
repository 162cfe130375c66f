//! Signs one digest, as an async job.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::{self, NonNull};

use super::Provider;
use super::api::{Handle, Param};
use super::slot::{FAILED, Slot};
use crate::Job;
use crate::scheme::{Hash, Method, Scheme};

/// The provider that does on the host what is not the card's to do.
const HOST: &CStr = c"provider=default";

/// An `EVP_PKEY`. OpenSSL hands it to the provider at its first signature, and wipes it when it is freed.
pub struct PrivateKey {
    provider: &'static Provider,
    key: NonNull<c_void>,
}

// SAFETY: OpenSSL lets threads share a key that none of them changes.
unsafe impl Send for PrivateKey {}
// SAFETY: as above.
unsafe impl Sync for PrivateKey {}

impl PrivateKey {
    /// `None` if the provider lacks `method`, or OpenSSL cannot read the key.
    pub fn load(provider: &'static Provider, method: Method, der: &[u8]) -> Option<Self> {
        let algorithm = if method == Method::Ecdsa { c"ECDSA" } else { c"RSA" };
        let (api, len) = (provider.api, c_long::try_from(der.len()).ok().filter(|_| provider.signs(algorithm))?);
        // SAFETY: the pointer and the length are those of one slice.
        let key = unsafe {
            (api.d2i_AutoPrivateKey_ex)(ptr::null_mut(), &mut der.as_ptr(), len, provider.context, HOST.as_ptr())
        };
        if key.is_null() {
            tracing::warn!("OpenSSL cannot read a key, so the CPU signs with it: {}", api.take_error());
        }
        Some(Self { provider, key: NonNull::new(key)? })
    }

    pub fn bits(&self) -> c_int {
        // SAFETY: the key is ours.
        unsafe { (self.provider.api.EVP_PKEY_get_bits)(self.key.as_ptr()) }
    }
}

impl Drop for PrivateKey {
    fn drop(&mut self) {
        // SAFETY: the key is ours, and each job that uses it holds a reference to us.
        unsafe { (self.provider.api.EVP_PKEY_free)(self.key.as_ptr()) };
    }
}

/// As [`Slot::start`].
///
/// # Safety
/// No job is paused in `slot`. `job` lies in the buffer at `base`, which like `key` lasts until the job ends.
pub unsafe fn start(slot: &mut Slot, key: &PrivateKey, scheme: &Scheme, base: *mut u8, job: &Job) -> Option<c_int> {
    let request = Request {
        provider: key.provider,
        key: key.key.as_ptr(),
        scheme: *scheme,
        digest: base.wrapping_add(job.aad.start),
        digest_len: job.aad.len(),
        signature: base.wrapping_add(job.text.start),
        room: job.text.len(),
    };
    // SAFETY: the caller's promise.
    unsafe { slot.start(perform, request) }
}

#[derive(Clone, Copy)]
struct Request {
    provider: &'static Provider,
    key: Handle,
    scheme: Scheme,
    digest: *const u8,
    digest_len: usize,
    signature: *mut u8,
    room: usize,
}

/// The body of a job. Any of its calls may pause.
unsafe extern "C" fn perform(request: *mut c_void) -> c_int {
    // SAFETY: `start` passes a `Request`.
    let Request { provider, key, scheme, digest, digest_len, signature, room } =
        unsafe { request.cast::<Request>().read() };
    let digest_name = match scheme.hash {
        Hash::Sha256 => c"SHA256",
        Hash::Sha384 => c"SHA384",
        Hash::Sha512 => c"SHA512",
    };
    let mut params = vec![Param::string(c"digest", digest_name), Param::string(c"properties", HOST)];
    match scheme.method {
        Method::Pss => params.extend([Param::string(c"pad-mode", c"pss"), Param::string(c"saltlen", c"digest")]),
        Method::Pkcs1 => params.push(Param::string(c"pad-mode", c"pkcs1")),
        Method::Ecdsa => {}
    }
    params.push(Param::END);
    let (api, mut len) = (provider.api, room);
    // SAFETY: the list is terminated, the request's pointers are valid for their lengths, and the context is null or ours.
    let signed = unsafe {
        let context = (api.EVP_PKEY_CTX_new_from_pkey)(provider.context, key, provider.query.as_ptr());
        let signed = !context.is_null()
            && (api.EVP_PKEY_sign_init_ex)(context, params.as_ptr()) > 0
            && (api.EVP_PKEY_sign)(context, signature, &mut len, digest, digest_len) > 0;
        (api.EVP_PKEY_CTX_free)(context);
        signed
    };
    if signed && len <= room { len as c_int } else { FAILED }
}
