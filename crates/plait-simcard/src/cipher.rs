//! AES-GCM and ChaCha20-Poly1305: provider-cipher(7), and the device's work for each message.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use ring::aead::{self, Aad, Algorithm, LessSafeKey, Nonce, Tag, UnboundKey};

use crate::Fault;
use crate::device::{Completion, Outcome, Work};
use crate::interface::{Dispatch, END, Offer, Params};

/// It lacks AES-192, so that the engine meets a card with only some of its ciphers.
static ALGORITHMS: [&Algorithm; 3] = [&aead::AES_128_GCM, &aead::AES_256_GCM, &aead::CHACHA20_POLY1305];

pub const OFFERS: &[Offer] =
    &[offer::<0>(c"AES-128-GCM"), offer::<1>(c"AES-256-GCM"), offer::<2>(c"ChaCha20-Poly1305"), Offer::END];

const fn offer<const CIPHER: usize>(name: &'static CStr) -> Offer {
    let functions: &'static [Dispatch] = const {
        &[
            Dispatch(1, new_context::<CIPHER> as _),
            Dispatch(2, begin::<true> as _),
            Dispatch(3, begin::<false> as _),
            Dispatch(4, update as _),
            Dispatch(5, finish as _),
            Dispatch(7, free_context as _),
            Dispatch(9, describe_cipher::<CIPHER> as _),
            Dispatch(10, get_context as _),
            Dispatch(11, set_context as _),
            END,
        ]
    };
    Offer::new(name, functions)
}

extern "C" fn describe_cipher<const CIPHER: usize>(params: Params) -> c_int {
    const GCM_MODE: usize = 6;
    params.set_numbers(&[(c"mode", GCM_MODE), (c"blocksize", 1), (c"aead", 1), (c"custom-iv", 1)]);
    params.set_numbers(&[(c"keylen", ALGORITHMS[CIPHER].key_len()), (c"ivlen", 12)]);
    1
}

/// One `EVP_CIPHER_CTX`. Like most cards, it takes a message's text in one piece.
struct Context {
    algorithm: &'static Algorithm,
    key: Option<Arc<LessSafeKey>>,
    sealing: bool,
    nonce: [u8; 12],
    aad: Vec<u8>,
    tag: [u8; 16],
    outcome: Option<Outcome>,
    completion: Arc<Completion>,
}

extern "C" fn new_context<const CIPHER: usize>(_provider: *mut c_void) -> Option<Box<Context>> {
    Some(Box::new(Context {
        algorithm: ALGORITHMS[CIPHER],
        key: None,
        sealing: true,
        nonce: [0; _],
        aad: Vec::new(),
        tag: [0; _],
        outcome: None,
        completion: Completion::new()?,
    }))
}

extern "C" fn free_context(_context: Option<Box<Context>>) {}

unsafe extern "C" fn begin<const SEALING: bool>(
    context: &mut Context,
    secret: *const u8,
    secret_len: usize,
    nonce: Option<&[u8; 12]>,
    _nonce_len: usize,
    _params: Params,
) -> c_int {
    if !secret.is_null() {
        // SAFETY: OpenSSL passes the key with its length.
        let secret = unsafe { slice::from_raw_parts(secret, secret_len) };
        context.key = UnboundKey::new(context.algorithm, secret).ok().map(|key| Arc::new(LessSafeKey::new(key)));
    }
    context.nonce = nonce.copied().unwrap_or(context.nonce);
    context.sealing = SEALING;
    context.aad.clear();
    context.outcome = None;
    1
}

/// With no output, the input is associated data.
unsafe extern "C" fn update(
    context: &mut Context,
    output: *mut u8,
    written: &mut usize,
    _room: usize,
    input: *const u8,
    len: usize,
) -> c_int {
    *written = len;
    if output.is_null() {
        // SAFETY: OpenSSL passes the input with its length.
        context.aad.extend_from_slice(unsafe { slice::from_raw_parts(input, len) });
        return 1;
    }
    if context.outcome.is_some() {
        return 0;
    }
    (*context.offload(input, output, len) != Outcome::Error).into()
}

extern "C" fn finish(context: &mut Context, _output: *mut u8, written: &mut usize, _room: usize) -> c_int {
    *written = 0;
    let nothing = ptr::dangling_mut();
    let outcome = context.outcome.unwrap_or_else(|| *context.offload(nothing, nothing, 0));
    (outcome == Outcome::Done).into()
}

extern "C" fn get_context(context: &mut Context, params: Params) -> c_int {
    params.set_numbers(&[(c"keylen", context.algorithm.key_len()), (c"ivlen", 12)]);
    if let Some(tag) = params.tag() {
        *tag = context.tag;
    }
    1
}

extern "C" fn set_context(context: &mut Context, params: Params) -> c_int {
    if let Some(tag) = params.tag() {
        context.tag = *tag;
    }
    1
}

impl Context {
    /// Has the device do the message.
    fn offload(&mut self, input: *const u8, output: *mut u8, len: usize) -> &Outcome {
        let Some(key) = self.key.clone() else {
            return self.outcome.insert(Outcome::Error);
        };
        let (sealing, nonce, aad, tag) = (self.sealing, self.nonce, &raw const self.aad[..], &raw mut self.tag);
        let request = Request { key, sealing, nonce, aad, input, output, len, tag };
        self.outcome.insert(self.completion.perform(Work::Cipher(request)))
    }
}

/// One message. The host must keep its memory until the completion is signalled.
pub struct Request {
    key: Arc<LessSafeKey>,
    sealing: bool,
    nonce: [u8; 12],
    aad: *const [u8],
    input: *const u8,
    output: *mut u8,
    len: usize,
    tag: *mut [u8; 16],
}

/// # Safety
/// The request's memory is valid, and only the device is using it.
pub unsafe fn execute(request: &Request, fault: Option<Fault>) -> Outcome {
    // SAFETY: the caller's promise. The input is either the output or apart from it.
    let (aad, text, tag) = unsafe {
        if request.input != request.output {
            request.output.copy_from(request.input, request.len);
        }
        (&*request.aad, slice::from_raw_parts_mut(request.output, request.len), &mut *request.tag)
    };
    if fault == Some(Fault::Error) {
        text.fill(0xee);
        return Outcome::Error;
    }
    if fault == Some(Fault::SkipText) {
        return Outcome::Done;
    }
    let (nonce, aad) = (Nonce::assume_unique_for_key(request.nonce), Aad::from(aad));
    let flip = u8::from(fault == Some(Fault::CorruptTag));
    let unchecked = fault == Some(Fault::SkipCheck) || fault == Some(Fault::SkipEmptyCheck) && text.is_empty();
    // These ciphers decrypt as they encrypt, so sealing again is opening without the check.
    let sound = if request.sealing || unchecked {
        let sealed =
            request.key.seal_in_place_separate_tag(nonce, aad, text).map(|made| tag.copy_from_slice(made.as_ref()));
        tag[0] ^= flip;
        sealed.is_ok()
    } else {
        tag[0] ^= flip;
        request.key.open_in_place_separate_tag(nonce, aad, Tag::from(*tag), text, 0..).is_ok()
    };
    if let (Some(Fault::CorruptText), Some(byte)) = (fault, text.last_mut()) {
        *byte ^= 1;
    }
    if sound { Outcome::Done } else { Outcome::BadTag }
}
