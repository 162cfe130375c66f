//! The key of sealed files, and its one line of text: `aes-256-gcm:HEX`.

use std::fmt;
use std::str::FromStr;

use ring::rand::{SecureRandom, SystemRandom};
use zeroize::Zeroizing;

use crate::Cipher;

/// What editors and web pages put into text unseen, besides white space.
const INVISIBLE: [char; 2] = ['\u{feff}', '\u{200b}'];

/// A key for any number of files, wiped on drop.
pub struct FileKey {
    cipher: Cipher,
    secret: Zeroizing<Vec<u8>>,
}

impl FileKey {
    /// The ciphers that seal files.
    pub const CIPHERS: [Cipher; 3] = [Cipher::Aes128Gcm, Cipher::Aes192Gcm, Cipher::Aes256Gcm];

    pub fn generate(cipher: Cipher) -> Result<Self, KeyError> {
        let mut secret = Zeroizing::new(vec![0; cipher.key_len()]);
        fill_randomly(&mut secret).map_err(|_| KeyError::NoRandomness)?;
        Self::new(cipher, &secret)
    }

    pub fn new(cipher: Cipher, secret: &[u8]) -> Result<Self, KeyError> {
        if !Self::CIPHERS.contains(&cipher) {
            return Err(KeyError::Cipher(cipher));
        }
        if secret.len() != cipher.key_len() {
            return Err(KeyError::Digits(cipher));
        }
        Ok(Self { cipher, secret: Zeroizing::new(secret.to_vec()) })
    }

    /// Reads a key file, as UTF-8 or as its byte order mark says.
    pub fn from_file(contents: &[u8]) -> Result<Self, KeyError> {
        decode(contents).parse()
    }

    /// Whether a file has a line that starts as a key does. One that is damaged may still be mended.
    pub fn is_in(contents: &[u8]) -> bool {
        decode(contents).split(['\n', '\r']).any(|line| {
            let name = line.split_once(':').map_or("", |(name, _)| name);
            let name: String = name.chars().filter(|letter| letter.is_ascii_alphanumeric() || *letter == '-').collect();
            name.parse().is_ok_and(|cipher| Self::CIPHERS.contains(&cipher))
        })
    }

    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// The contents of a key file.
    pub fn to_line(&self) -> Zeroizing<String> {
        let digits = Zeroizing::new(hex::encode(&self.secret));
        Zeroizing::new([self.cipher.name(), ":", &digits, "\n"].concat())
    }

    pub(super) fn secret(&self) -> &[u8] {
        &self.secret
    }
}

impl FromStr for FileKey {
    type Err = KeyError;

    fn from_str(line: &str) -> Result<Self, KeyError> {
        let mut visible = Zeroizing::new(String::with_capacity(line.len()));
        visible.extend(line.chars().filter(|letter| !letter.is_whitespace() && !INVISIBLE.contains(letter)));
        let (name, digits) = visible.split_once(':').ok_or(KeyError::Form)?;
        let cipher: Cipher = name.parse().map_err(|_| KeyError::Form)?;
        let mut secret = Zeroizing::new(vec![0; cipher.key_len()]);
        hex::decode_to_slice(digits, &mut secret).map_err(|_| KeyError::Digits(cipher))?;
        Self::new(cipher, &secret)
    }
}

impl fmt::Debug for FileKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileKey").field("cipher", &self.cipher).finish_non_exhaustive()
    }
}

fn decode(contents: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(encoding_rs::UTF_8.decode(contents).0.into_owned())
}

/// From the kernel. aws-lc's generator takes tens of milliseconds to seed itself.
pub(super) fn fill_randomly(bytes: &mut [u8]) -> Result<(), ring::error::Unspecified> {
    SystemRandom::new().fill(bytes)
}

/// Why there is no key. None quotes what it was given, which may be a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("a key is one line, such as aes-256-gcm:HEX")]
    Form,
    #[error("{0} does not seal files; use aes-128-gcm, aes-192-gcm or aes-256-gcm")]
    Cipher(Cipher),
    #[error("a key for {} has {} hexadecimal digits", .0, 2 * .0.key_len())]
    Digits(Cipher),
    #[error("the system gave no random bytes")]
    NoRandomness,
}
