//! `openssl speed`, and known-answer checks of the OpenSSL that it times.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use aws_lc_rs::cipher::{self, EncryptingKey, EncryptionContext, UnboundCipherKey};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::interface::whole_seconds;
use crate::host::{COMMAND_TIMEOUT, Command, Finished, Host, command};
use crate::workloads::engine::reference;
use crate::workloads::payload;

/// A whole number of AES blocks, and large enough for a card to be given it.
const CHECK_SIZE: usize = 16_384;

/// `openssl`, under a setup and on its cores.
pub struct Openssl {
    pub host: Host,
    pub base: Command,
}

impl Openssl {
    pub fn run(&self, arguments: Command) -> Result<String> {
        self.host.run(self.base.clone().args(arguments.words).input(arguments.input))
    }

    /// Runs `openssl speed`, and returns the fields of its line that starts with `tag`, summed over the cores.
    pub fn speed(&self, arguments: Command, tag: &str, duration: Duration) -> Result<(Vec<f64>, Finished)> {
        let (seconds, cores) = (whole_seconds(duration), self.base.cores.len());
        let forks = if cores > 1 { command!["-multi", cores].words } else { Vec::new() };
        // By default it divides by CPU time, which overstates a card, since waiting for one costs none.
        let speed = self.base.clone().args(command!["speed", "-mr", "-elapsed", "-seconds", seconds].words);
        let finished =
            self.host.spawn(speed.args(forks).args(arguments.words))?.finish(3 * duration + COMMAND_TIMEOUT)?;
        let line = finished.output.stdout.lines().rfind(|line| line.starts_with(tag));
        let line = line.with_context(|| format!("openssl speed gave no result: {}", finished.output.tail()))?;
        let fields = line.split(':').skip(3).filter_map(|field| field.parse().ok()).collect();
        Ok((fields, finished))
    }

    /// Compares OpenSSL's output with aws-lc's, which runs here without the setup.
    ///
    /// `openssl enc` has no AEAD, so each is checked in its halves: the keystream, and for GCM the tag as GMAC.
    pub fn check_cipher(&self, name: &str) -> Result<()> {
        let plain = payload::at(0, CHECK_SIZE);
        let bits = name.split('-').nth(1).and_then(|bits| bits.parse::<usize>().ok()).unwrap_or(256);
        let (key, nonce) = (payload::at(1000, bits / 8), [7; 12]);
        let text = String::from_utf8_lossy(plain);
        let encrypt = |mode: &str, iv: &[u8]| -> Result<Vec<u8>> {
            let (key, iv) = (hex::encode(key), hex::encode(iv));
            let enc = command!["enc", format!("-{mode}"), "-nopad", "-a", "-A", "-K", key, "-iv", iv];
            Ok(BASE64_STANDARD.decode(self.run(enc.input(text.clone()))?.trim())?)
        };
        let mut expected = plain.to_vec();
        let right = if name.ends_with("-cbc") {
            let algorithm = if bits == 128 { &cipher::AES_128 } else { &cipher::AES_256 };
            let key = EncryptingKey::cbc(UnboundCipherKey::new(algorithm, key)?)?;
            key.less_safe_encrypt(&mut expected, EncryptionContext::Iv128([7; 16].into()))?;
            encrypt(name, &[7; 16])? == expected
        } else if name.starts_with("chacha") {
            reference(name.parse()?, key, nonce, &[], &mut expected)?;
            encrypt("chacha20", &[&1_u32.to_le_bytes()[..], &nonce].concat())? == expected
        } else {
            reference(name.parse()?, key, nonce, &[], &mut expected)?;
            let (hex_key, hex_nonce) =
                (format!("hexkey:{}", hex::encode(key)), format!("hexiv:{}", hex::encode(nonce)));
            let gmac = command!["mac", "-cipher", name, "-macopt", hex_key, "-macopt", hex_nonce, "GMAC"];
            encrypt(&format!("aes-{bits}-ctr"), &[&nonce[..], &2_u32.to_be_bytes()].concat())? == expected
                && hex::decode(self.run(gmac.input(text.clone()))?.trim())?
                    == reference(name.parse()?, key, nonce, plain, &mut [])?
        };
        ensure!(right, "invalid: OpenSSL's {name} gives a wrong answer");
        Ok(())
    }
}
