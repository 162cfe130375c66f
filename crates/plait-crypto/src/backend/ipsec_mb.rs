//! Intel's libipsec-mb, loaded at run time.
//!
//! Only its direct calls are used. They are as fast as its job queue for these ciphers, and unlike
//! the queue they keep no state, so one table of functions serves every thread.

#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::ptr;

use zeroize::{Zeroize, Zeroizing};

use super::library::{Aead, BatchKey, Library};
use crate::{Cipher, TAG_LEN};

/// Newest first.
const SONAMES: [&str; 2] = ["libIPSec_MB.so.2", "libIPSec_MB.so.1"];

/// The header of 1.3.0 gives the layouts below, and 2.0 kept them. Under one soname, functions are only appended.
const VERSIONS: Range<c_uint> = 0x01_03_00..0x03_00_00;

/// The start of `IMB_MGR`, up to the last function that is used here.
#[repr(C)]
#[derive(Clone, Copy)]
struct Manager {
    _state: [u64; 8],
    _queue_and_hashes: [usize; 24],
    /// These three are each for 128, 192 and 256 bits.
    gcm_encrypt: [Option<GcmRun>; 3],
    gcm_decrypt: [Option<GcmRun>; 3],
    _gcm_in_parts: [usize; 18],
    gcm_expand: [Option<GcmExpand>; 3],
    _other_ciphers: [usize; 56],
    chacha_init: Option<ChaChaInit>,
    chacha_encrypt: Option<ChaChaUpdate>,
    chacha_decrypt: Option<ChaChaUpdate>,
    chacha_finish: Option<ChaChaFinish>,
}

type GcmExpand = unsafe extern "C" fn(secret: *const u8, schedule: *mut Schedule);
type GcmRun = unsafe extern "C" fn(
    schedule: *const Schedule,
    scratch: *mut Scratch,
    output: *mut u8,
    input: *const u8,
    len: u64,
    nonce: *const u8,
    aad: *const u8,
    aad_len: u64,
    tag: *mut u8,
    tag_len: u64,
);
type ChaChaInit =
    unsafe extern "C" fn(secret: *const u8, scratch: *mut Scratch, nonce: *const u8, aad: *const u8, aad_len: u64);
type ChaChaUpdate =
    unsafe extern "C" fn(secret: *const u8, scratch: *mut Scratch, output: *mut u8, input: *const u8, len: u64);
type ChaChaFinish = unsafe extern "C" fn(scratch: *mut Scratch, tag: *mut u8, tag_len: u64);

/// Room for `gcm_key_data`: 1,024 bytes in 1.3. Loading checks that a later version still fits.
#[repr(C, align(64))]
struct Schedule([u64; 168]);

/// Room for the state of one message: 88 bytes for GCM and 192 for ChaCha20-Poly1305 in 1.3.
#[repr(C, align(64))]
struct Scratch([u8; 512]);

pub(super) struct IpsecMb {
    manager: Manager,
    version: c_uint,
}

impl IpsecMb {
    pub fn load() -> Result<Self, String> {
        let mut refusal = None;
        for soname in SONAMES {
            // SAFETY: the library has no initialiser that depends on our state.
            let Ok(library) = (unsafe { libloading::Library::new(soname) }) else { continue };
            match Self::from_library(&library) {
                Ok(loaded) => {
                    // Keys hold its functions for as long as they like.
                    mem::forget(library);
                    return Ok(loaded);
                }
                Err(error) => refusal = Some(format!("{soname}: {error}")),
            }
        }
        let absent =
            || format!("cannot load {}; on Debian, install libipsec-mb2 or libipsec-mb1", SONAMES.join(" or "));
        Err(refusal.unwrap_or_else(absent))
    }

    fn from_library(library: &libloading::Library) -> Result<Self, Box<dyn std::error::Error>> {
        if !(is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq")) {
            return Err("this processor has no AES instructions".into());
        }
        type Allocate = unsafe extern "C" fn(flags: u64) -> *mut Manager;
        type Initialise = unsafe extern "C" fn(*mut Manager, architecture: *mut c_void);
        // SAFETY: the signatures are those of intel-ipsec-mb.h. The manager is read only once it is
        // known to be allocated, initialised and of a version that starts with `Manager`.
        let loaded = unsafe {
            let version = library.get::<unsafe extern "C" fn() -> c_uint>(b"imb_get_version")?();
            if !VERSIONS.contains(&version) {
                return Err(format!("it is version {}, and Plait knows 1.3 to 2.x", dotted(version)).into());
            }
            let initialise = library.get::<Initialise>(b"init_mb_mgr_auto")?;
            let free = library.get::<unsafe extern "C" fn(*mut Manager)>(b"free_mb_mgr")?;
            let allocated = library.get::<Allocate>(b"alloc_mb_mgr")?(0);
            if allocated.is_null() {
                return Err("it could not allocate its manager".into());
            }
            initialise(allocated, ptr::null_mut());
            let manager = allocated.read();
            free(allocated);
            Self { manager, version }
        };
        if !loaded.schedule_fits() {
            return Err("this version's keys have a layout that Plait does not know".into());
        }
        Ok(loaded)
    }

    fn schedule_fits(&self) -> bool {
        self.manager.gcm_expand.iter().all(|expand| {
            let Some(expand) = expand else { return false };
            let mut room = [const { Schedule([0; _]) }; 8];
            // SAFETY: the secret is as long as any, and `room` is ten times what 1.3 writes.
            unsafe { expand([1; 32].as_ptr(), room.as_mut_ptr()) };
            room[1..].iter().all(|beyond| beyond.0.iter().all(|&word| word == 0))
        })
    }
}

fn dotted(version: c_uint) -> String {
    let [_, major, minor, patch] = version.to_be_bytes();
    format!("{major}.{minor}.{patch}")
}

impl Library for IpsecMb {
    fn name(&self) -> &'static str {
        "ipsec-mb"
    }

    fn version(&self) -> Option<String> {
        Some(dotted(self.version))
    }

    fn key(&self, cipher: Cipher, secret: &[u8]) -> Option<Box<dyn BatchKey>> {
        let manager = &self.manager;
        if secret.len() != cipher.key_len() {
            return None;
        }
        if cipher == Cipher::ChaCha20Poly1305 {
            let mut key = Box::new(ChaChaKey {
                secret: Zeroizing::new([0; 32]),
                init: manager.chacha_init?,
                encrypt: manager.chacha_encrypt?,
                decrypt: manager.chacha_decrypt?,
                finish: manager.chacha_finish?,
            });
            key.secret.copy_from_slice(secret);
            return Some(key);
        }
        let width = (secret.len() - 16) / 8;
        let mut key = Box::new(GcmKey {
            schedule: Schedule([0; _]),
            encrypt: manager.gcm_encrypt[width]?,
            decrypt: manager.gcm_decrypt[width]?,
        });
        // SAFETY: `secret` has the length that this function takes, and the schedule fits.
        unsafe { manager.gcm_expand[width]?(secret.as_ptr(), &mut key.schedule) };
        Some(key)
    }
}

/// Both ciphers give a tag in both directions, and leave the comparison to the caller.
trait Transform: Send + Sync {
    fn apply(&self, encrypt: bool, nonce: &[u8; 12], aad: &[u8], text: &mut [u8]) -> [u8; TAG_LEN];
}

impl<T: Transform> Aead for T {
    #[inline]
    fn seal(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &mut [u8; TAG_LEN]) {
        *tag = self.apply(true, nonce, aad, text);
    }

    #[inline]
    fn open(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &[u8; TAG_LEN]) -> bool {
        let expected = self.apply(false, nonce, aad, text);
        let ok = aws_lc_rs::constant_time::verify_slices_are_equal(&expected, tag).is_ok();
        if !ok {
            text.fill(0);
        }
        ok
    }
}

struct GcmKey {
    schedule: Schedule,
    encrypt: GcmRun,
    decrypt: GcmRun,
}

impl Transform for GcmKey {
    #[inline]
    fn apply(&self, encrypt: bool, nonce: &[u8; 12], aad: &[u8], text: &mut [u8]) -> [u8; TAG_LEN] {
        let run = if encrypt { self.encrypt } else { self.decrypt };
        let (mut scratch, mut tag) = (MaybeUninit::uninit(), [0; TAG_LEN]);
        let (len, text) = (text.len() as u64, text.as_mut_ptr());
        // SAFETY: each pointer is valid for the length beside it, the library may work in place,
        // and it initialises the scratch itself.
        unsafe {
            run(
                &self.schedule,
                scratch.as_mut_ptr(),
                text,
                text,
                len,
                nonce.as_ptr(),
                aad.as_ptr(),
                aad.len() as u64,
                tag.as_mut_ptr(),
                TAG_LEN as u64,
            );
        }
        tag
    }
}

impl Drop for GcmKey {
    fn drop(&mut self) {
        self.schedule.0.zeroize();
    }
}

struct ChaChaKey {
    secret: Zeroizing<[u8; 32]>,
    init: ChaChaInit,
    encrypt: ChaChaUpdate,
    decrypt: ChaChaUpdate,
    finish: ChaChaFinish,
}

impl Transform for ChaChaKey {
    #[inline]
    fn apply(&self, encrypt: bool, nonce: &[u8; 12], aad: &[u8], text: &mut [u8]) -> [u8; TAG_LEN] {
        let update = if encrypt { self.encrypt } else { self.decrypt };
        let (mut scratch, mut tag) = (MaybeUninit::uninit(), [0; TAG_LEN]);
        let (secret, scratch) = (self.secret.as_ptr(), scratch.as_mut_ptr());
        let (len, text) = (text.len() as u64, text.as_mut_ptr());
        // SAFETY: as for GCM.
        unsafe {
            (self.init)(secret, scratch, nonce.as_ptr(), aad.as_ptr(), aad.len() as u64);
            update(secret, scratch, text, text, len);
            (self.finish)(scratch, tag.as_mut_ptr(), TAG_LEN as u64);
        }
        tag
    }
}
