//! Seals or opens one message, as an async job.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::Provider;
use super::api::{Api, EVP_CTRL_AEAD_GET_TAG, EVP_CTRL_AEAD_SET_TAG, Handle};
use super::slot::{DONE, FAILED, REFUSED, Slot};
use crate::card::request::Secret;
use crate::job::Direction;
use crate::{Job, TAG_LEN};

/// As [`Slot::start`].
///
/// # Safety
/// No job is paused in `slot`. `job` lies in the buffer at `base`, which like `secret` lasts until the job ends.
pub unsafe fn start(
    provider: &Provider,
    slot: &mut Slot,
    secret: &Secret,
    direction: Direction,
    base: *mut u8,
    job: &Job,
) -> Option<c_int> {
    let Some(cipher) = provider.ciphers[secret.cipher.index()] else { return Some(FAILED) };
    let keyed = slot.key.replace((secret.id, direction)) == Some((secret.id, direction));
    let request = Request {
        api: provider.api,
        context: slot.context,
        cipher: if keyed { ptr::null_mut() } else { cipher.as_ptr() },
        secret: if keyed { ptr::null() } else { secret.bytes.as_ptr() },
        direction,
        nonce: job.nonce,
        aad: base.wrapping_add(job.aad.start),
        aad_len: job.aad.len() as c_int,
        text: base.wrapping_add(job.text.start),
        text_len: job.text.len() as c_int,
    };
    // SAFETY: the caller's promise.
    unsafe { slot.start(perform, request) }
}

#[derive(Clone, Copy)]
struct Request {
    api: &'static Api,
    context: Handle,
    /// Null, as is `secret`, when the context has them already.
    cipher: Handle,
    secret: *const u8,
    direction: Direction,
    nonce: [u8; 12],
    aad: *const u8,
    aad_len: c_int,
    /// The tag follows it.
    text: *mut u8,
    text_len: c_int,
}

/// The body of a job. Any of its calls may pause.
unsafe extern "C" fn perform(request: *mut c_void) -> c_int {
    // SAFETY: `start` passes a `Request`, whose pointers are valid for their lengths. These
    // ciphers write no more than they are given, and nothing in the last call.
    unsafe {
        let request = request.cast::<Request>().read();
        let Request { api, context, cipher, secret, nonce, aad, aad_len, text, text_len, .. } = request;
        let sealing = request.direction == Direction::Seal;
        let tag = text.add(text_len as usize);
        let control = |what| (api.EVP_CIPHER_CTX_ctrl)(context, what, TAG_LEN as c_int, tag.cast()) > 0;
        let update = |output, input, len| len == 0 || (api.EVP_CipherUpdate)(context, output, &mut 0, input, len) > 0;

        // A card wants the tag before the text, as it opens a message in one pass.
        let ready = (api.EVP_CipherInit_ex2)(context, cipher, secret, nonce.as_ptr(), sealing.into(), ptr::null()) > 0
            && (sealing || control(EVP_CTRL_AEAD_SET_TAG))
            && update(ptr::null_mut(), aad, aad_len);
        if !ready {
            return FAILED;
        }
        let ended = update(text, text, text_len) && (api.EVP_CipherFinal_ex)(context, tag, &mut 0) > 0;
        match (ended, sealing) {
            (true, false) => DONE,
            (true, true) if control(EVP_CTRL_AEAD_GET_TAG) => DONE,
            // OpenSSL reports a bad tag as it does an error. The CPU's recheck tells them apart.
            (false, false) => REFUSED,
            (_, true) => FAILED,
        }
    }
}
