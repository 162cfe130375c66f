//! The key log: Wireshark's `esp_sa` table.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
    slice,
};

use plait_core::api::Command;
use plait_crypto::Cipher;
use zeroize::Zeroizing;

pub struct KeyLog(File);

impl KeyLog {
    /// Opens `path` to append to it, for its owner's eyes only.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(0o600))?;
        }
        Ok(Self(file))
    }

    /// Writes the keys that `command` holds, if any.
    pub(crate) fn record(&mut self, command: &Command) -> io::Result<()> {
        let (table, channels) = match command {
            Command::ReceiveWith { table, keys, .. } => (table, slice::from_ref(keys)),
            Command::SendWith { table, keys, .. } => (table, keys.as_slice()),
            _ => return Ok(()),
        };
        for keys in channels {
            let Some(channel) = table.channel(&keys.channel) else { continue };
            let algorithm = match channel.cipher {
                Cipher::IntegrityOnly => "AES-GMAC [RFC4543]",
                Cipher::ChaCha20Poly1305 => "ChaCha20 with Poly1305 [RFC7634]",
                Cipher::Aes128Gcm | Cipher::Aes192Gcm | Cipher::Aes256Gcm => "AES-GCM with 16 octet ICV [RFC4106]",
            };
            for lane in &keys.lanes {
                let (spi, secret) = (lane.spi, Zeroizing::new(hex::encode(&lane.secret)));
                for family in ["IPv4", "IPv6"] {
                    let line = format!(r#""{family}","*","*","{spi:#010x}","{algorithm}","0x{}","NULL","""#, *secret);
                    self.0.write_all(Zeroizing::new(line + "\n").as_bytes())?;
                }
            }
        }
        Ok(())
    }
}
