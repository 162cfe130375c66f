//! The libraries that work on the CPU, behind one batch interface.

mod aws_lc;
#[cfg(target_arch = "x86_64")]
mod ipsec_mb;
mod library;
pub(crate) mod ring;

use std::sync::OnceLock;

pub(crate) use self::aws_lc::AwsLc;
pub(crate) use self::library::{BatchKey, LIBRARIES, Library};
use crate::{Cipher, Error, known_answers};

/// Every library that is present and gives the known answers.
pub(crate) fn available() -> Result<Vec<&'static dyn Library>, Error> {
    let [fallback, others @ ..] = LIBRARIES;
    let mut libraries = vec![load(fallback)?];
    for name in others {
        match load(name) {
            Ok(library) => libraries.push(library),
            Err(error) => tracing::debug!("{error}"),
        }
    }
    Ok(libraries)
}

/// The library `name`, and after it the one that stands in for the ciphers it lacks.
pub(crate) fn only(name: &'static str) -> Result<Vec<&'static dyn Library>, Error> {
    let mut names = vec![name, LIBRARIES[0]];
    names.dedup();
    names.into_iter().map(load).collect()
}

/// Loads and tests a library, once in the life of the process.
pub(crate) fn load(name: &'static str) -> Result<&'static dyn Library, Error> {
    type Loaded = OnceLock<Result<&'static dyn Library, String>>;
    static AWS_LC: Loaded = OnceLock::new();
    static RING: Loaded = OnceLock::new();
    static IPSEC_MB: Loaded = OnceLock::new();

    let loaded = match name {
        "aws-lc" => AWS_LC.get_or_init(|| tested(&AwsLc)),
        "ring" => RING.get_or_init(|| tested(&ring::Ring)),
        _ => IPSEC_MB.get_or_init(load_ipsec_mb),
    };
    loaded.clone().map_err(|reason| Error::Unavailable { name: name.to_owned(), reason })
}

#[cfg(target_arch = "x86_64")]
fn load_ipsec_mb() -> Result<&'static dyn Library, String> {
    tested(Box::leak(Box::new(ipsec_mb::IpsecMb::load()?)))
}

#[cfg(not(target_arch = "x86_64"))]
fn load_ipsec_mb() -> Result<&'static dyn Library, String> {
    Err("it needs an x86-64 processor".to_owned())
}

fn tested(library: &'static dyn Library) -> Result<&'static dyn Library, String> {
    for cipher in Cipher::ALL {
        let Some(key) = library.key(cipher, &known_answers::secret(cipher)) else {
            continue;
        };
        let passed = known_answers::check(cipher, |direction, mut batch| {
            key.run(direction, &mut batch.buffer, &mut batch.jobs);
            Some(batch)
        });
        if !passed {
            let reason = format!("it failed the known-answer test for {cipher}");
            tracing::warn!("{} will not be used: {reason}", library.name());
            return Err(reason);
        }
    }
    Ok(library)
}
