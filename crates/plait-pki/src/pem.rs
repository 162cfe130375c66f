//! PEM files (RFC 7468), as editors and `cat` leave them.

use ::pem::{EncodeConfig, LineEnding, Pem};

/// The most bytes in a file of keys or certificates.
pub(crate) const MAX_SIZE: u64 = 64 << 10;
const CERTIFICATE: &str = "CERTIFICATE";

/// Every certificate in `text`. A block that cannot be read is an error, never skipped.
pub fn certificates(text: &str) -> Result<Vec<Vec<u8>>, String> {
    let blocks = ::pem::parse_many(text).map_err(|error| format!("it is not valid PEM: {error}"))?;
    if ["-BEGIN", "-END"].iter().any(|marker| text.matches(marker).count() != blocks.len()) {
        return Err("a BEGIN or END line is missing or cut short".into());
    }
    let contents = |block: Pem| match block.tag() {
        CERTIFICATE => Ok(block.into_contents()),
        _ => Err("it holds a block that is not a certificate".into()),
    };
    blocks.into_iter().map(contents).collect()
}

pub(crate) fn encode_certificate(der: &[u8]) -> String {
    ::pem::encode_config(&Pem::new(CERTIFICATE, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
