//! The provider's side of OpenSSL's interface: provider(7).

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

use crate::interface::{Dispatch, END, HOST, Offer, Params};
use crate::{cipher, device, signature};

const OPERATION_CIPHER: c_int = 2;
const OPERATION_KEYMGMT: c_int = 10;
const OPERATION_SIGNATURE: c_int = 12;

const PROVIDER: &[Dispatch] = &[Dispatch(1026, describe as _), Dispatch(1027, query as _), END];

#[unsafe(no_mangle)]
extern "C" fn OSSL_provider_init(
    _core: *const c_void,
    _core_functions: *const Dispatch,
    functions: &mut *const Dispatch,
    _context: *mut c_void,
) -> c_int {
    // Loaded here, because a job's stack is too small for it.
    LazyLock::force(&HOST);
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
    match operation {
        OPERATION_CIPHER => cipher::OFFERS.as_ptr(),
        OPERATION_KEYMGMT => signature::KEY_OFFERS.as_ptr(),
        OPERATION_SIGNATURE => signature::OFFERS.as_ptr(),
        _ => ptr::null(),
    }
}

extern "C" fn describe(_provider: *mut c_void, params: Params) -> c_int {
    if let Some(version) = params.find(c"version") {
        // SAFETY: OpenSSL defines this parameter as a place for a pointer to a string.
        unsafe { version.data.cast::<*const c_char>().write(c"simulated".as_ptr()) };
    }
    1
}
