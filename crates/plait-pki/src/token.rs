//! The one-time token that admits a site.
//!
//! `plait1_`, then in base64url: the CA's hash (32 bytes), the secret (32), `AUTHORITY SITE ENDPOINT` as text, and the
//! first 4 bytes of the SHA-256 of all that, which catch a token that was cut short or mistyped.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, ZeroizeOnDrop, Zeroizing};

use crate::encoding::{Digest, random};
use crate::name::Name;

const PREFIX: &str = "plait1_";
const CHECKSUM: usize = 4;
const MAX_LENGTH: usize = 1024;
/// The most places in one text at which a token is looked for.
const MAX_CANDIDATES: usize = 16;

/// It has no `Display`, and its `Debug` hides the secret, so that it cannot slip into a log.
#[derive(Clone, Debug)]
pub struct Token {
    pub endpoint: String,
    pub authority: Name,
    /// The site that it admits.
    pub site: Name,
    pub ca: Digest,
    pub(crate) secret: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidToken {
    #[error("this is not a token: a token starts with `{PREFIX}`, and `plait invite` prints one")]
    NotAToken,
    #[error("the token comes from a later release of Plait: upgrade this one")]
    TooNew,
    #[error("the token is damaged or cut short: copy it again")]
    Damaged,
    #[error("there is more than one token here: give only this site's")]
    Several,
}

impl Token {
    pub fn reveal(&self) -> Zeroizing<String> {
        let text = format!("{} {} {}", self.authority, self.site, self.endpoint);
        let body = Zeroizing::new([&self.ca.0, &self.secret.0, text.as_bytes()].concat());
        let whole = Zeroizing::new([&body, &Digest::of(&body).0[..CHECKSUM]].concat());
        let mut token = Zeroizing::new(String::with_capacity(MAX_LENGTH));
        token.push_str(PREFIX);
        BASE64_URL_SAFE_NO_PAD.encode_string(&*whole, &mut token);
        token
    }

    fn decode(encoded: &str) -> Option<Self> {
        let whole = Zeroizing::new(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?);
        let (body, checksum) = whole.split_last_chunk::<CHECKSUM>()?;
        if !Digest::of(body).0.starts_with(checksum) {
            return None;
        }
        let (ca, rest) = body.split_first_chunk()?;
        let (secret, text) = rest.split_first_chunk()?;
        let mut words = str::from_utf8(text).ok()?.split(' ');
        Some(Self {
            authority: words.next()?.parse().ok()?,
            site: words.next()?.parse().ok()?,
            endpoint: words.next().filter(|word| word.chars().all(|c| c.is_ascii_graphic()))?.to_owned(),
            ca: Digest(*ca),
            secret: Secret(*secret),
        })
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    /// Finds the token in what was pasted. Quotes, a command or a sentence may stand around it, and mail and terminals
    /// may have broken it into lines, so its checksum decides where it ends.
    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        let mut tokens = text.match_indices(PREFIX).take(MAX_CANDIDATES).filter_map(|(at, _)| {
            let mut encoded = Zeroizing::new(String::with_capacity(MAX_LENGTH));
            let mut pieces = words(&text[at + PREFIX.len()..]);
            loop {
                let piece = pieces.next().filter(|piece| encoded.len() + piece.len() <= MAX_LENGTH)?;
                encoded.push_str(piece);
                if let Some(token) = Self::decode(&encoded) {
                    return Some(token);
                }
            }
        });
        let has_version = |word: &str| {
            let split = word.strip_prefix("plait").and_then(|rest| rest.split_once('_'));
            split.is_some_and(|(version, _)| version.parse::<u32>().is_ok())
        };
        match tokens.next() {
            Some(first) if tokens.any(|other| other.secret.hash() != first.secret.hash()) => Err(InvalidToken::Several),
            Some(token) => Ok(token),
            None if text.contains(PREFIX) => Err(InvalidToken::Damaged),
            None if words(text).any(has_version) => Err(InvalidToken::TooNew),
            None => Err(InvalidToken::NotAToken),
        }
    }
}

/// The runs of base64url's alphabet.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).filter(|word| !word.is_empty())
}

#[derive(Clone, Serialize, Deserialize, Zeroize, ZeroizeOnDrop)]
pub(crate) struct Secret(#[serde(with = "hex")] [u8; 32]);

impl Secret {
    pub fn generate() -> Self {
        Self(random())
    }

    pub fn hash(&self) -> Digest {
        Digest::of(&self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}
