//! RSA and ECDSA: provider-keymgmt(7) and provider-signature(7). The device signs with OpenSSL's default provider.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use crate::Fault;
use crate::device::{Completion, Outcome, Work};
use crate::interface::{Dispatch, END, HOST, Handle, Offer, Param, Params};

pub const KEY_OFFERS: &[Offer] = &[key_offer::<true>(), key_offer::<false>(), Offer::END];
pub const OFFERS: &[Offer] = &[Offer::new(c"RSA", FUNCTIONS), Offer::new(c"ECDSA", FUNCTIONS), Offer::END];

const FUNCTIONS: &[Dispatch] = &[
    Dispatch(1, new_context as _),
    Dispatch(2, begin as _),
    Dispatch(3, sign as _),
    Dispatch(16, free_context as _),
    END,
];

const fn key_offer<const RSA: bool>() -> Offer {
    let functions: &'static [Dispatch] = const {
        &[
            Dispatch(1, new_key::<RSA> as _),
            Dispatch(10, free_key as _),
            Dispatch(20, operation_name::<RSA> as _),
            Dispatch(21, has as _),
            Dispatch(40, import as _),
            Dispatch(41, import_types as _),
            END,
        ]
    };
    Offer::new(key_name(RSA), functions)
}

const fn key_name(rsa: bool) -> &'static CStr {
    if rsa { c"RSA" } else { c"EC" }
}

struct Key {
    rsa: bool,
    /// An `EVP_PKEY`; null until one is imported.
    loaded: Handle,
}

extern "C" fn new_key<const RSA: bool>(_provider: *mut c_void) -> Box<Key> {
    Box::new(Key { rsa: RSA, loaded: ptr::null() })
}

extern "C" fn free_key(key: Option<Box<Key>>) {
    // SAFETY: it is null or ours.
    key.into_iter().for_each(|key| unsafe { (HOST.EVP_PKEY_free)(key.loaded) });
}

extern "C" fn operation_name<const RSA: bool>(_operation: c_int) -> *const c_char {
    if RSA { c"RSA" } else { c"ECDSA" }.as_ptr()
}

extern "C" fn has(key: &Key, _selection: c_int) -> c_int {
    (!key.loaded.is_null()).into()
}

extern "C" fn import(key: &mut Key, selection: c_int, params: Params) -> c_int {
    // SAFETY: the list is OpenSSL's own, and the context is null or ours.
    unsafe {
        let context = (HOST.EVP_PKEY_CTX_new_from_name)(ptr::null(), key_name(key.rsa).as_ptr(), ptr::null());
        let imported = (HOST.EVP_PKEY_fromdata_init)(context) > 0
            && (HOST.EVP_PKEY_fromdata)(context, &mut key.loaded, selection, params.0) > 0;
        (HOST.EVP_PKEY_CTX_free)(context);
        imported.into()
    }
}

extern "C" fn import_types(_selection: c_int) -> *const Param {
    const { &Param::END }
}

/// One `EVP_PKEY_CTX`. It takes its padding and digest only when it begins.
struct Context {
    key: *const Key,
    params: *mut Param,
    completion: Arc<Completion>,
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it is null or ours.
        unsafe { (HOST.OSSL_PARAM_free)(self.params) };
    }
}

extern "C" fn new_context(_provider: *mut c_void, _query: *const c_char) -> Option<Box<Context>> {
    Some(Box::new(Context { key: ptr::null(), params: ptr::null_mut(), completion: Completion::new()? }))
}

extern "C" fn free_context(_context: Option<Box<Context>>) {}

extern "C" fn begin(context: &mut Context, key: *const Key, params: Params) -> c_int {
    // SAFETY: the old list is null or ours, and the new one is null or OpenSSL's.
    unsafe {
        (HOST.OSSL_PARAM_free)(context.params);
        (context.key, context.params) = (key, (HOST.OSSL_PARAM_dup)(params.0));
    }
    1
}

/// It does not answer a question about the signature's length.
unsafe extern "C" fn sign(
    context: &mut Context,
    signature: *mut u8,
    len: &mut usize,
    room: usize,
    digest: *const u8,
    digest_len: usize,
) -> c_int {
    // SAFETY: OpenSSL keeps the key for as long as a context that has begun with it.
    let Some(key) = unsafe { context.key.as_ref() }.filter(|_| !signature.is_null()) else { return 0 };
    *len = room;
    let request = Request { rsa: key.rsa, key: key.loaded, params: context.params, signature, len, digest, digest_len };
    (context.completion.perform(Work::Sign(request)) == Outcome::Done).into()
}

/// One digest. The host must keep its memory until the completion is signalled.
pub struct Request {
    pub rsa: bool,
    key: Handle,
    params: *const Param,
    signature: *mut u8,
    len: *mut usize,
    digest: *const u8,
    digest_len: usize,
}

/// # Safety
/// The request's memory is valid, and only the device is using it.
pub unsafe fn execute(request: &Request, fault: Option<Fault>) -> Outcome {
    let Request { key, params, signature, len, digest, digest_len, .. } = *request;
    // SAFETY: the caller's promise. The context is null or ours, and a signature is never empty.
    unsafe {
        let context = (HOST.EVP_PKEY_CTX_new_from_pkey)(ptr::null(), key, ptr::null());
        let signed = fault != Some(Fault::Error)
            && (HOST.EVP_PKEY_sign_init_ex)(context, params) > 0
            && (HOST.EVP_PKEY_sign)(context, signature, len, digest, digest_len) > 0;
        (HOST.EVP_PKEY_CTX_free)(context);
        if signed && fault == Some(Fault::CorruptText) {
            *signature.add(*len - 1) ^= 1;
        }
        if signed { Outcome::Done } else { Outcome::Error }
    }
}
