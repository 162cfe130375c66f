//! The token that admits a site.
//!
//! `plait1_`, then in base64url: the CA's hash (32 bytes), the secret (32), some words, and the first 4 bytes of the
//! SHA-256 of all that, which catch a token that was cut short or mistyped. The words are `AUTHORITY SITE ENDPOINT`,
//! and then any of further endpoints and the network's name, which the first release ignores.
//!
//! A reusable token has `*` for the site. It starts with `plait2_`, which the first release knows for a later one's.
//! So does a token of a network under a company's CA, which that release could not join.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, ZeroizeOnDrop, Zeroizing};

use crate::encoding::{Digest, random};
use crate::name::Name;
use crate::trust::Trust;
use crate::{Claim, Credentials};

const PREFIX: &str = "plait1_";
const LATER_PREFIX: &str = "plait2_";
const ANY_SITE: &str = "*";
/// Endpoints that would make the words longer than this are left out.
const MAX_TEXT: usize = 680;
const CHECKSUM: usize = 4;
const MAX_LENGTH: usize = 1024;
/// The most places in one text at which a token is looked for.
const MAX_CANDIDATES: usize = 16;

/// It has no `Display`, and its `Debug` hides the secret, so that it cannot slip into a log.
#[derive(Clone, Debug)]
pub struct Token {
    /// At least one.
    pub endpoints: Vec<String>,
    pub authority: Name,
    /// The site that it admits; `None` if it is reusable.
    pub site: Option<Name>,
    pub ca: Digest,
    pub(crate) network: Option<Name>,
    /// Known only where the token is made.
    pub(crate) has_company_ca: bool,
    pub(crate) secret: Secret,
    /// What this holder of a reusable token asks for.
    pub(crate) claim: Option<Claim>,
    /// Names the keys that the site joins with.
    pub(crate) key_set: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidToken {
    #[error("this is not a token: a token starts with `{PREFIX}` or `{LATER_PREFIX}`, and `plait invite` prints one")]
    NotAToken,
    #[error("the token comes from a later release of Plait: upgrade this one")]
    TooNew,
    #[error("the token is damaged or cut short: copy it again")]
    Damaged,
    #[error("there is more than one token here: give only this site's")]
    Several,
}

impl Token {
    pub(crate) fn new(endpoints: Vec<String>, authority: Name, site: Option<Name>, ca: Digest, secret: Secret) -> Self {
        Self {
            endpoints,
            authority,
            site,
            ca,
            network: None,
            has_company_ca: false,
            claim: None,
            key_set: secret.hash(),
            secret,
        }
    }

    /// A reusable token, as one site uses it. Asking again for the same name shows the same keys.
    pub fn claiming(self, site: Name, routes: Vec<IpNet>) -> Self {
        let key_set = Digest::of(&[&self.key_set.0, site.as_bytes()].concat());
        Self { claim: Some(Claim { site, routes }), key_set, ..self }
    }

    /// For a member that asks whether it still is one.
    pub fn with_keys_of(self, member: &Credentials) -> Self {
        Self { key_set: member.0.token.unwrap_or(self.key_set), ..self }
    }

    /// For a site whose present keys have been refused.
    pub fn with_next_keys(self) -> Self {
        Self { key_set: Digest::of(&self.key_set.0), ..self }
    }

    /// As [`crate::OpenToken::id`], which is no secret.
    pub fn id(&self) -> String {
        self.secret.hash().short()
    }

    /// The name that the site joins under.
    pub fn name(&self) -> Option<&Name> {
        self.site.as_ref().or(self.claim.as_ref().map(|claim| &claim.site))
    }

    /// Whether it admits nobody, and only says that its site has joined already.
    pub fn is_receipt(&self) -> bool {
        self.secret.hash() == Secret::NONE.hash()
    }

    /// A site that was away while the CA was changed knows the network only by its name, and a company's CA may serve
    /// several.
    pub(crate) fn is_of(&self, trust: &Trust) -> bool {
        let has_ca = || trust.roots().iter().any(|root| root.hash() == self.ca);
        self.network.as_ref().map_or_else(has_ca, |network| network == trust.network())
    }

    pub fn reveal(&self) -> Zeroizing<String> {
        let (first, others) = self.endpoints.split_first().map_or(("", &[][..]), |(first, others)| (first, others));
        let mut text = format!("{} {} {first}", self.authority, self.site.as_deref().unwrap_or(ANY_SITE));
        for word in self.network.as_deref().into_iter().chain(others.iter().map(String::as_str)) {
            if text.len() + word.len() < MAX_TEXT {
                text.extend([" ", word]);
            }
        }
        let body = Zeroizing::new([&self.ca.0, &self.secret.0, text.as_bytes()].concat());
        let whole = Zeroizing::new([&body, &Digest::of(&body).0[..CHECKSUM]].concat());
        let mut token = Zeroizing::new(String::with_capacity(MAX_LENGTH));
        token.push_str(if self.site.is_some() && !self.has_company_ca { PREFIX } else { LATER_PREFIX });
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
        let authority = words.next()?.parse().ok()?;
        let site = Some(words.next()?).filter(|site| *site != ANY_SITE).map(str::parse).transpose().ok()?;
        let (endpoints, names): (Vec<_>, Vec<_>) = words.map(str::to_owned).partition(|word| word.contains(':'));
        if endpoints.is_empty() || !endpoints.iter().flat_map(|word| word.chars()).all(|c| c.is_ascii_graphic()) {
            return None;
        }
        let network = names.first().and_then(|name| name.parse().ok());
        Some(Self { network, ..Self::new(endpoints, authority, site, Digest(*ca), Secret(*secret)) })
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    /// Finds the token in what was pasted. Quotes, a command or a sentence may stand around it, and mail and terminals
    /// may have broken it into lines, so its checksum decides where it ends.
    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        let starts = || text.match_indices(PREFIX).chain(text.match_indices(LATER_PREFIX));
        let mut tokens = starts().take(MAX_CANDIDATES).filter_map(|(at, _)| {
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
            None if starts().next().is_some() => Err(InvalidToken::Damaged),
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
    pub const NONE: Self = Self([0; 32]);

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
