//! `--ca-cert` and `--ca-key`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use plait_pkcs11::Uri;
use plait_pki::{CompanyCa, CompanyKey, Store};
use plait_stream::proxy::pem::{self, Blocks};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use zeroize::Zeroizing;

use crate::failure::usage;
use crate::secrets;

const MAX_FILE: usize = 256 << 10;
const HEADING: &str = "Under the company's CA";

#[derive(clap::Args)]
pub struct Company {
    /// The CA's certificate, alone or with its chain. Members trust that CA and no other
    #[arg(long, value_name = "FILE", requires = "ca_key", help_heading = HEADING)]
    ca_cert: Option<PathBuf>,
    /// Its key: a file, which is copied, or 'pkcs11:token=T;object=O?module-path=/LIB.so&pin-source=file:/PIN'
    #[arg(long, value_name = "FILE-OR-URI", requires = "ca_cert", help_heading = HEADING)]
    // Not parsed by clap, which would quote a URI that has a PIN in it.
    ca_key: Option<PathBuf>,
}

impl Company {
    /// Empty if no CA is given.
    pub fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        let Some(file) = &self.ca_cert else { return Ok(Vec::new()) };
        read(file, "certificate", |der| Some(der.to_vec().into()))
    }

    /// `chain` is from [`Self::chain`]: a pipe can be read only once.
    pub fn open(&self, chain: &[CertificateDer<'_>], store: &Store) -> Result<Option<CompanyCa>> {
        let Some(place) = &self.ca_key else { return Ok(None) };
        let key = match place.to_str().filter(|text| Uri::is_uri(text)) {
            Some(uri) => CompanyKey::Token(uri.parse().map_err(|error| usage(format!("--ca-key: {error}")))?),
            None => {
                let mut keys = read(place, "private key", |der| Some(PrivateKeyDer::try_from(der).ok()?.clone_key()))?;
                if keys.len() > 1 {
                    return Err(usage(format!("{} holds several keys: give the CA's alone", place.display())));
                }
                CompanyKey::File(keys.remove(0))
            }
        };
        Ok(Some(CompanyCa::new(chain, &key, store, SystemTime::now())?))
    }
}

/// At least one item, from PEM or, as a Windows CA exports it, from DER.
fn read<T: PemObject>(file: &Path, kind: &str, from_der: fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
    // A URI with a slip in its scheme is taken for a file's name.
    let fault = |why: String| usage(format!("{}: {why}", secrets::hide(&file.to_string_lossy())));
    let mut contents = Zeroizing::new(Vec::with_capacity(MAX_FILE + 2));
    let size = File::open(file).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut contents));
    if size.map_err(|error| fault(error.to_string()))? > MAX_FILE {
        return Err(fault(format!("it is larger than {} KiB", MAX_FILE >> 10)));
    }
    match pem::parse(&contents).map_err(fault)? {
        Blocks { skipped: Some(why), .. } => Err(fault(why)),
        Blocks { found, .. } if !found.is_empty() => Ok(found),
        _ => {
            let item = contents.starts_with(b"\x30").then(|| from_der(&contents)).flatten();
            item.map(|item| vec![item]).ok_or_else(|| fault(format!("there is no {kind} in PEM or DER form")))
        }
    }
}
