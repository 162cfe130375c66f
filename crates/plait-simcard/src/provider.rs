//! The provider's side of OpenSSL's interface: provider(7) and provider-cipher(7).

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock};
use std::{ptr, slice};

use ring::aead::{self, Algorithm, LessSafeKey, UnboundKey};
use rustix::event::{PollFd, PollFlags, poll};

use crate::device::{self, Completion, Outcome, Request};

const OPERATION_CIPHER: c_int = 2;

/// It lacks AES-192, so that the engine meets a card with only some of its ciphers.
static ALGORITHMS: [&Algorithm; 3] = [&aead::AES_128_GCM, &aead::AES_256_GCM, &aead::CHACHA20_POLY1305];

/// `OSSL_DISPATCH`: a function, and its number in core_dispatch.h.
#[repr(C)]
struct Dispatch(c_int, *const ());

/// `OSSL_ALGORITHM`: names, properties, functions and a description.
#[repr(C)]
struct Offer(*const c_char, *const c_char, *const Dispatch, *const c_char);

/// `OSSL_PARAM`.
#[repr(C)]
struct Param {
    key: *const c_char,
    kind: c_uint,
    data: *mut c_void,
    size: usize,
    returned_size: usize,
}

const PROVIDER: &[Dispatch] = &[Dispatch(1026, describe as _), Dispatch(1027, query as _), END];
const END: Dispatch = Dispatch(0, ptr::null());
const OFFERS: &[Offer] = &[
    offer::<0>(c"AES-128-GCM"),
    offer::<1>(c"AES-256-GCM"),
    offer::<2>(c"ChaCha20-Poly1305"),
    Offer(ptr::null(), ptr::null(), ptr::null(), ptr::null()),
];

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
    Offer(name.as_ptr(), c"provider=simcard".as_ptr(), functions.as_ptr(), ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn OSSL_provider_init(
    _core: *const c_void,
    _core_functions: *const Dispatch,
    functions: &mut *const Dispatch,
    _context: *mut c_void,
) -> c_int {
    // Loaded here, because a job's stack is too small for it.
    LazyLock::force(&ASYNC);
    *functions = PROVIDER.as_ptr();
    1
}

/// Takes a `Behaviour` as JSON.
#[unsafe(no_mangle)]
unsafe extern "C" fn simcard_configure(json: *const u8, len: usize) -> bool {
    // SAFETY: the caller passes a slice.
    serde_json::from_slice(unsafe { slice::from_raw_parts(json, len) }).map(device::configure).is_ok()
}

extern "C" fn query(_provider: *mut c_void, operation: c_int, no_cache: &mut c_int) -> *const Offer {
    *no_cache = 0;
    if operation == OPERATION_CIPHER { OFFERS.as_ptr() } else { ptr::null() }
}

extern "C" fn describe(_provider: *mut c_void, params: Params) -> c_int {
    if let Some(version) = params.find(c"version") {
        // SAFETY: OpenSSL defines this parameter as a place for a pointer to a string.
        unsafe { version.data.cast::<*const c_char>().write(c"simulated".as_ptr()) };
    }
    1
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
    /// Gives the message to the device, and pauses the job until it is back. Outside a job, it blocks.
    fn offload(&mut self, input: *const u8, output: *mut u8, len: usize) -> &Outcome {
        let Some(key) = self.key.clone() else {
            return self.outcome.insert(Outcome::Error);
        };
        let (sealing, nonce, aad, tag) = (self.sealing, self.nonce, &raw const self.aad[..], &raw mut self.tag);
        let request = Request { key, sealing, nonce, aad, input, output, len, tag };
        let behaviour = device::submit(request, &self.completion);
        let (signal, label) = (&self.completion.signal, Arc::as_ptr(&self.completion).cast());

        // SAFETY: the wait context is the running job's, and forgets the descriptor before we return.
        let outcome = unsafe {
            let job = (ASYNC.current_job)();
            let wait = (!job.is_null() && !behaviour.silent).then(|| (ASYNC.wait_context)(job));
            wait.map(|wait| (ASYNC.set_descriptor)(wait, label, signal.as_raw_fd(), ptr::null(), ptr::null()));
            let outcome = loop {
                if job.is_null() {
                    let _ = poll(&mut [PollFd::new(signal, PollFlags::IN)], None);
                } else {
                    (ASYNC.pause)();
                }
                if let Some(outcome) = self.completion.take() {
                    break outcome;
                }
            };
            wait.map(|wait| (ASYNC.clear_descriptor)(wait, label));
            outcome
        };
        self.outcome.insert(outcome)
    }
}

/// A list of parameters from OpenSSL: null, or ended by one with no key.
#[repr(transparent)]
struct Params(*mut Param);

impl Params {
    fn find(&self, key: &CStr) -> Option<&Param> {
        // SAFETY: only OpenSSL makes a `Params`, and the search stops at its end.
        unsafe {
            let all = (0..).map_while(|place| (!self.0.is_null()).then(|| &*self.0.add(place)));
            all.take_while(|param| !param.key.is_null()).find(|param| CStr::from_ptr(param.key) == key)
        }
    }

    fn set_numbers(&self, numbers: &[(&CStr, usize)]) {
        for &(key, number) in numbers {
            // SAFETY: these parameters are places for integers of their stated size.
            unsafe {
                match self.find(key) {
                    Some(param) if param.size == 4 => param.data.cast::<u32>().write(number as u32),
                    Some(param) if param.size == 8 => param.data.cast::<u64>().write(number as u64),
                    _ => {}
                }
            }
        }
    }

    fn tag<'a>(self) -> Option<&'a mut [u8; 16]> {
        let param = self.find(c"tag").filter(|param| param.size == 16)?;
        // SAFETY: its data is null or of its stated size, and lasts for the call that brought it.
        unsafe { param.data.cast::<[u8; 16]>().as_mut() }
    }
}

type Handle = *const c_void;

/// The async functions of the libcrypto that loaded us.
struct Async {
    current_job: unsafe extern "C" fn() -> Handle,
    wait_context: unsafe extern "C" fn(Handle) -> Handle,
    set_descriptor: unsafe extern "C" fn(Handle, Handle, c_int, Handle, Handle) -> c_int,
    clear_descriptor: unsafe extern "C" fn(Handle, Handle) -> c_int,
    pause: unsafe extern "C" fn() -> c_int,
}

static ASYNC: LazyLock<Async> = LazyLock::new(|| {
    // SAFETY: the types are those of async.h, and whoever loaded us keeps the library loaded.
    let load = || unsafe {
        let library = libloading::Library::new("libcrypto.so.3")?;
        Ok::<_, libloading::Error>(Async {
            current_job: *library.get(b"ASYNC_get_current_job")?,
            wait_context: *library.get(b"ASYNC_get_wait_ctx")?,
            set_descriptor: *library.get(b"ASYNC_WAIT_CTX_set_wait_fd")?,
            clear_descriptor: *library.get(b"ASYNC_WAIT_CTX_clear_fd")?,
            pause: *library.get(b"ASYNC_pause_job")?,
        })
    };
    load().expect("OpenSSL 3 loaded this provider")
});
