//! A simulated crypto card, for tests and benchmarks. It is no part of the product.
//!
//! The shared library is a real OpenSSL 3 provider, named `simcard`. Like a card's, it hands each
//! request to a device, pauses the caller's async job, and signals a descriptor when the device is
//! done. The device is a thread, which can be made slow, or made to fail, hang or lie.
//!
//! A program that depends on this crate calls [`Card::install`] and gives [`Card::provider`] to the
//! engine. By hand, copy `libplait_simcard.so` to `simcard.so`, give its absolute path as the
//! provider, and put a [`Behaviour`] in the variable `PLAIT_SIMCARD`, as JSON.

mod cipher;
mod device;
mod install;
mod interface;
mod provider;
mod signature;

use serde::{Deserialize, Serialize};

pub use install::{Card, copy_to};

/// The variable from which a card takes its first [`Behaviour`].
pub const VARIABLE: &str = "PLAIT_SIMCARD";

/// How the card behaves. The default is a sound card with no added cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Behaviour {
    /// Processor time that each request costs the host, as a system call or a doorbell would.
    pub submit_ns: u64,
    /// The time before the device starts on a request. Requests wait it out side by side.
    pub latency_us: u64,
    /// Further time that the device spends on each message, one after another.
    pub service_us: u64,
    /// The same for each signature, on an engine of their own.
    pub rsa_us: u64,
    pub ecdsa_us: u64,
    /// A core that stands for the card's own silicon: the device keeps to it, and does not sleep
    /// between requests. Keep the host off it.
    pub core: Option<usize>,
    /// Sleeps even on its `core`, which other programs may then share.
    pub sleeps: bool,
    /// Gives no descriptor to wait on, so that the host has to poll.
    pub silent: bool,
    pub fault: Option<Fault>,
    /// The requests that are still served well before the fault sets in.
    pub after: u64,
    /// Makes the fault strike one request only.
    pub once: bool,
}

/// A way to go wrong. It lasts until the behaviour is changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// Scribbles on the output, and reports an error.
    Error,
    /// Keeps paused requests. When the fault is lifted it completes them, however late.
    Hang,
    /// Does not return from the call, and does not pause its job either.
    Block,
    /// Flips a bit of the text, or of the signature.
    CorruptText,
    /// Flips a bit of the tag: of one that it makes, and of one that it is to check.
    CorruptTag,
    /// Reports success, and leaves the message as it was.
    SkipText,
    /// Decrypts without checking the tag.
    SkipCheck,
    /// Checks no tag on a message that has no text.
    SkipEmptyCheck,
}
