//! The part of libcrypto's interface that is used, as its headers declare it.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

const SONAME: &str = "libcrypto.so.3";

/// Drivers may be inside the library when the process exits, so it must not clean up under them.
const OPENSSL_INIT_NO_ATEXIT: u64 = 0x8_0000;

pub const ASYNC_PAUSE: c_int = 2;
pub const ASYNC_FINISH: c_int = 3;
pub const EVP_CTRL_AEAD_GET_TAG: c_int = 0x10;
pub const EVP_CTRL_AEAD_SET_TAG: c_int = 0x11;

/// A pointer to one of OpenSSL's opaque objects.
pub type Handle = *mut c_void;

/// What an async job runs.
pub type Body = unsafe extern "C" fn(*mut c_void) -> c_int;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn resolve(library: &libloading::Library) -> Result<Api, libloading::Error> {
            // SAFETY: each type is that of the function's declaration in OpenSSL 3.
            unsafe { Ok(Api { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
        }
    };
}

functions! {
    fn OPENSSL_init_crypto(u64, *const c_void) -> c_int;
    fn OpenSSL_version(c_int) -> *const c_char;
    fn ERR_clear_error();
    fn ERR_get_error_all(*mut c_void, *mut c_int, *mut c_void, *mut *const c_char, *mut c_int) -> c_ulong;
    fn ERR_reason_error_string(c_ulong) -> *const c_char;
    fn OSSL_LIB_CTX_new() -> Handle;
    fn OSSL_LIB_CTX_load_config(Handle, *const c_char) -> c_int;
    fn OSSL_PROVIDER_load(Handle, *const c_char) -> Handle;
    fn OSSL_PROVIDER_get_params(Handle, *mut Param) -> c_int;
    fn EVP_CIPHER_fetch(Handle, *const c_char, *const c_char) -> Handle;
    fn EVP_CIPHER_CTX_new() -> Handle;
    fn EVP_CIPHER_CTX_free(Handle);
    fn EVP_CIPHER_CTX_reset(Handle) -> c_int;
    fn EVP_CIPHER_CTX_ctrl(Handle, c_int, c_int, *mut c_void) -> c_int;
    fn EVP_CipherInit_ex2(Handle, Handle, *const u8, *const u8, c_int, *const Param) -> c_int;
    fn EVP_CipherUpdate(Handle, *mut u8, *mut c_int, *const u8, c_int) -> c_int;
    fn EVP_CipherFinal_ex(Handle, *mut u8, *mut c_int) -> c_int;
    fn d2i_AutoPrivateKey_ex(*mut Handle, *mut *const u8, c_long, Handle, *const c_char) -> Handle;
    fn EVP_PKEY_get_bits(Handle) -> c_int;
    fn EVP_PKEY_free(Handle);
    fn EVP_SIGNATURE_fetch(Handle, *const c_char, *const c_char) -> Handle;
    fn EVP_SIGNATURE_free(Handle);
    fn EVP_PKEY_CTX_new_from_pkey(Handle, Handle, *const c_char) -> Handle;
    fn EVP_PKEY_CTX_free(Handle);
    fn EVP_PKEY_sign_init_ex(Handle, *const Param) -> c_int;
    fn EVP_PKEY_sign(Handle, *mut u8, *mut usize, *const u8, usize) -> c_int;
    fn ASYNC_is_capable() -> c_int;
    fn ASYNC_start_job(*mut Handle, Handle, *mut c_int, Body, *mut c_void, usize) -> c_int;
    fn ASYNC_WAIT_CTX_new() -> Handle;
    fn ASYNC_WAIT_CTX_free(Handle);
    fn ASYNC_WAIT_CTX_get_all_fds(Handle, *mut c_int, *mut usize) -> c_int;
}

impl Api {
    pub fn get() -> Result<&'static Self, String> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        let api = API.get_or_init(|| Self::load().map_err(|error| format!("it needs OpenSSL 3: {error}")));
        api.as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libcrypto's initialisers only look at the processor.
        let library = unsafe { libloading::Library::new(SONAME) }?;
        let api = resolve(&library)?;
        mem::forget(library);
        // SAFETY: the settings may be null. A failure shows in the next call.
        unsafe { (api.OPENSSL_init_crypto)(OPENSSL_INIT_NO_ATEXIT, ptr::null()) };
        Ok(api)
    }

    /// Empties this thread's queue of errors, and describes the first, which is nearest the cause.
    pub fn take_error(&self) -> String {
        let (mut detail, none) = (ptr::null(), ptr::null_mut());
        // SAFETY: unwanted results may be null, and the detail is copied before the queue is cleared.
        let parts = unsafe {
            let code = (self.ERR_get_error_all)(none, none.cast(), none, &mut detail, none.cast());
            let parts = [text((self.ERR_reason_error_string)(code)), text(detail)];
            (self.ERR_clear_error)();
            parts
        };
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        if parts.is_empty() { "OpenSSL gave no reason".to_owned() } else { parts.join(": ") }
    }
}

/// `OSSL_PARAM`.
#[repr(C)]
pub struct Param {
    key: *const c_char,
    kind: c_uint,
    data: *mut c_void,
    size: usize,
    returned_size: usize,
}

impl Param {
    pub const END: Self = Self { key: ptr::null(), kind: 0, data: ptr::null_mut(), size: 0, returned_size: 0 };

    /// Gives a string.
    pub fn string(key: &'static CStr, value: &'static CStr) -> Self {
        const UTF8_STRING: c_uint = 4;
        let (data, size) = (value.as_ptr().cast_mut().cast(), value.count_bytes());
        Self { key: key.as_ptr(), kind: UTF8_STRING, data, size, returned_size: usize::MAX }
    }

    /// Asks for a pointer to a string to be put in `place`.
    pub fn text(key: &'static CStr, place: *mut *const c_char) -> Self {
        const UTF8_PTR: c_uint = 6;
        Self { key: key.as_ptr(), kind: UTF8_PTR, data: place.cast(), size: 0, returned_size: usize::MAX }
    }
}

/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
