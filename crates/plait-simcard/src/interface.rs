//! The types of OpenSSL's provider interface, and the functions of the libcrypto that loaded us.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

pub type Handle = *const c_void;

/// `OSSL_DISPATCH`: a function, and its number in core_dispatch.h.
#[repr(C)]
pub struct Dispatch(pub c_int, pub *const ());

pub const END: Dispatch = Dispatch(0, ptr::null());

/// `OSSL_ALGORITHM`: names, properties, functions and a description.
#[repr(C)]
pub struct Offer(*const c_char, *const c_char, *const Dispatch, *const c_char);

impl Offer {
    pub const END: Self = Self(ptr::null(), ptr::null(), ptr::null(), ptr::null());

    pub const fn new(names: &'static CStr, functions: &'static [Dispatch]) -> Self {
        Self(names.as_ptr(), c"provider=simcard".as_ptr(), functions.as_ptr(), ptr::null())
    }
}

/// `OSSL_PARAM`.
#[repr(C)]
pub struct Param {
    key: *const c_char,
    kind: c_uint,
    pub data: *mut c_void,
    size: usize,
    returned_size: usize,
}

impl Param {
    pub const END: Self = Self { key: ptr::null(), kind: 0, data: ptr::null_mut(), size: 0, returned_size: 0 };
}

/// A list of parameters from OpenSSL: null, or ended by one with no key.
#[repr(transparent)]
pub struct Params(pub *mut Param);

impl Params {
    pub fn find(&self, key: &CStr) -> Option<&Param> {
        // SAFETY: only OpenSSL makes a `Params`, and the search stops at its end.
        unsafe {
            let all = (0..).map_while(|place| (!self.0.is_null()).then(|| &*self.0.add(place)));
            all.take_while(|param| !param.key.is_null()).find(|param| CStr::from_ptr(param.key) == key)
        }
    }

    pub fn set_numbers(&self, numbers: &[(&CStr, usize)]) {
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

    pub fn tag<'a>(self) -> Option<&'a mut [u8; 16]> {
        let param = self.find(c"tag").filter(|param| param.size == 16)?;
        // SAFETY: its data is null or of its stated size, and lasts for the call that brought it.
        unsafe { param.data.cast::<[u8; 16]>().as_mut() }
    }
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Host {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        pub static HOST: LazyLock<Host> = LazyLock::new(|| {
            // SAFETY: the types are those of OpenSSL's headers, and whoever loaded us keeps the library loaded.
            let load = || unsafe {
                let library = libloading::Library::new("libcrypto.so.3")?;
                Ok::<_, libloading::Error>(Host { $($name: *library.get(stringify!($name).as_bytes())?,)* })
            };
            load().expect("OpenSSL 3 loaded this provider")
        });
    };
}

functions! {
    fn ASYNC_get_current_job() -> Handle;
    fn ASYNC_get_wait_ctx(Handle) -> Handle;
    fn ASYNC_WAIT_CTX_set_wait_fd(Handle, Handle, c_int, Handle, Handle) -> c_int;
    fn ASYNC_WAIT_CTX_clear_fd(Handle, Handle) -> c_int;
    fn ASYNC_pause_job() -> c_int;
    fn OSSL_PARAM_dup(*const Param) -> *mut Param;
    fn OSSL_PARAM_free(*mut Param);
    fn EVP_PKEY_CTX_new_from_name(Handle, *const c_char, *const c_char) -> Handle;
    fn EVP_PKEY_CTX_new_from_pkey(Handle, Handle, *const c_char) -> Handle;
    fn EVP_PKEY_CTX_free(Handle);
    fn EVP_PKEY_fromdata_init(Handle) -> c_int;
    fn EVP_PKEY_fromdata(Handle, *mut Handle, c_int, *mut Param) -> c_int;
    fn EVP_PKEY_free(Handle);
    fn EVP_PKEY_sign_init_ex(Handle, *const Param) -> c_int;
    fn EVP_PKEY_sign(Handle, *mut u8, *mut usize, *const u8, usize) -> c_int;
}
