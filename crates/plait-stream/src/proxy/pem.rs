//! Finds the blocks of a PEM file, however it was saved, indented or joined (RFC 7468, section 3).
//!
//! rustls's reader passes over a `BEGIN` that does not start its line, so it is given one tidied block at a time.
//! No message quotes a file, since any line may belong to a key.

use std::io::Read;
use std::path::Path;

use rustls_pki_types::pem::{self, PemObject};
use zeroize::Zeroizing;

use super::{Access, Error};

/// For certificates and keys. A bundle of every public authority has a quarter of a megabyte.
pub(super) const MAX_LEN: u64 = 16 << 20;

const BEGIN: &str = "-----BEGIN ";
const DASHES: &str = "-----";

/// Labels of blocks that hold certificates in a form which TLS cannot use.
const UNUSABLE: [&str; 4] = ["TRUSTED CERTIFICATE", "X509 CERTIFICATE", "PKCS7", "CMS"];

/// What is left of a boundary whose dashes were damaged, or whose partner is missing.
const REMAINS: [&str; 4] = ["--BEGIN ", "--END ", "END CERTIFICATE", "END X509 CRL"];

/// Reads the files of one set of tables.
pub(super) struct Reader<'a> {
    pub access: &'a Access,
    /// Blocks that were left out, and tokens that are away. They do not keep the proxy from starting, but a check or a reload fails.
    pub skipped: Vec<Error>,
}

impl<'a> Reader<'a> {
    pub fn new(access: &'a Access) -> Self {
        Self { access, skipped: Vec::new() }
    }

    /// Every block of one kind in a file, which must have at least one.
    pub fn read<T: PemObject>(&mut self, file: &Path, kind: &str, max_len: u64) -> Result<Vec<T>, Error> {
        let refuse = |problem: String| Error::file(file, problem);
        let contents = self.contents(file, max_len).map_err(|error| refuse(error.to_string()))?;
        if contents.len() as u64 > max_len {
            return Err(refuse(format!("it is larger than {} MiB", max_len >> 20)));
        }
        let Blocks { found, skipped } = parse(&contents).map_err(refuse)?;
        if found.is_empty() {
            let cause = skipped.map(|cause| format!(": {cause}")).unwrap_or_default();
            return Err(refuse(format!("there is no {kind} in PEM form{cause}")));
        }
        self.skipped.extend(skipped.map(refuse));
        Ok(found)
    }

    fn contents(&self, file: &Path, max_len: u64) -> std::io::Result<Zeroizing<Vec<u8>>> {
        let file = self.access.open(file)?;
        // With room to spare, the buffer is never moved, and so leaves no copy of a key behind.
        let room = file.metadata()?.len().min(max_len) as usize + (64 << 10);
        let mut contents = Zeroizing::new(Vec::with_capacity(room));
        file.take(max_len + 1).read_to_end(&mut contents)?;
        Ok(contents)
    }
}

pub struct Blocks<T> {
    pub found: Vec<T>,
    /// Why the first block that was left out could not be read.
    pub skipped: Option<String>,
}

/// The blocks of kind `T`. Other kinds, text between blocks, and a block whose first line starts with `#` are passed over.
pub fn parse<T: PemObject>(contents: &[u8]) -> Result<Blocks<T>, String> {
    let text = Zeroizing::new(encoding_rs::UTF_8.decode(contents).0.into_owned());
    let line = |offset: usize| text[..offset].matches('\n').count() + 1;
    let mut blocks = Blocks { found: Vec::new(), skipped: None };
    let mut at = 0;
    loop {
        let begin = text[at..].find(BEGIN).map_or(text.len(), |found| at + found);
        let between = &text[at..begin];
        if let Some(remains) = find_remains(between) {
            blocks.skipped.get_or_insert_with(|| format!("line {} is part of a damaged block", line(at + remains)));
        }
        let Some(rest) = text[begin..].strip_prefix(BEGIN) else { return Ok(blocks) };
        let prefix = between.rsplit(['\n', '\r']).next().unwrap_or_default().trim_matches(is_blank);
        // Text before BEGIN may be there to switch the block off, and an authority must not come back by a guess.
        if !prefix.is_empty() && !is_comment(prefix) {
            blocks.skipped.get_or_insert_with(|| format!("line {} has text before BEGIN", line(begin)));
        }
        let Some(block) = Block::split(rest) else {
            if prefix.is_empty() {
                return Err(format!("the block that begins on line {} has no end", line(begin)));
            }
            at = begin + BEGIN.len();
            continue;
        };
        at = text.len() - block.after.len();
        if !prefix.is_empty() {
            continue;
        }
        if let Some(label) = UNUSABLE.iter().find(|label| **label == block.label) {
            let problem = || format!("line {} begins a {label} block; convert it to CERTIFICATE", line(begin));
            blocks.skipped.get_or_insert_with(problem);
        }
        if block.label.starts_with("ENCRYPTED") || block.body.contains("Proc-Type:") {
            // It matters only to whoever wants a key of this file.
            if T::from_pem(pem::SectionKind::PrivateKey, Vec::new()).is_some() && blocks.found.is_empty() {
                return Err("the key is encrypted with a passphrase; `openssl pkey` writes a copy without one".into());
            }
            continue;
        }
        match T::from_pem_slice(block.tidied().as_bytes()) {
            Ok(item) => blocks.found.push(item),
            Err(pem::Error::NoItemsFound) => {}
            Err(_) => return Err(format!("the block that begins on line {} is damaged", line(begin))),
        }
    }
}

struct Block<'a> {
    label: &'a str,
    body: &'a str,
    after: &'a str,
}

impl<'a> Block<'a> {
    /// `text` follows `BEGIN`. The block must end before another begins.
    fn split(text: &'a str) -> Option<Self> {
        let own = &text[..text.find(BEGIN).unwrap_or(text.len())];
        let (label, rest) = own.split_once(DASHES)?;
        let (body, after) = rest.split_once(&format!("{DASHES}END {label}{DASHES}"))?;
        Some(Self { label, body, after: &text[own.len() - after.len()..] })
    }

    fn tidied(&self) -> Zeroizing<String> {
        let Self { label, body, .. } = self;
        let (first, last) = (format!("{BEGIN}{label}{DASHES}\n"), format!("\n{DASHES}END {label}{DASHES}\n"));
        let mut text = Zeroizing::new(String::with_capacity(first.len() + body.len() + last.len()));
        text.extend([first.as_str()].into_iter().chain(body.split(is_blank)).chain([last.as_str()]));
        text
    }
}

/// The offset of the first line that is no comment, and has the remains of a boundary.
fn find_remains(text: &str) -> Option<usize> {
    let mut offset = 0;
    for line in text.split_inclusive(['\n', '\r']) {
        if !is_comment(line) && REMAINS.iter().any(|remains| line.contains(remains)) {
            return Some(offset);
        }
        offset += line.len();
    }
    None
}

fn is_comment(line: &str) -> bool {
    line.trim_start_matches(is_blank).starts_with('#')
}

/// Files that were joined keep their byte order marks.
fn is_blank(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

#[cfg(test)]
mod tests {
    use rustls_pki_types::CertificateDer;

    use super::*;

    const ONE: &str = "-----BEGIN CERTIFICATE-----\nb25l\n-----END CERTIFICATE-----\n";
    const TWO: &str = "-----BEGIN CERTIFICATE-----\ndH\ndv\n-----END CERTIFICATE-----\n";

    fn read(contents: impl AsRef<[u8]>) -> Result<(String, Option<String>), String> {
        let Blocks { found, skipped } = parse::<CertificateDer>(contents.as_ref())?;
        Ok((found.iter().map(|der| der.escape_ascii().to_string()).collect::<Vec<_>>().join(" "), skipped))
    }

    #[test]
    fn a_chain_is_whole_however_it_was_saved() {
        let clean = format!("{ONE}{TWO}");
        let windows = format!("\u{feff}{ONE}\u{feff}{TWO}").replace('\n', "\r\n");
        let texts = [
            format!("\u{feff}{clean}"),
            format!("{}{}", ONE.trim_end(), TWO.trim_end()),
            format!("{}\u{feff}{TWO}", ONE.trim_end()),
            format!("{ONE} {TWO}"),
            format!("Bag Attributes\n{ONE}subject=CN = FRONT END CA\n{TWO}"),
            clean.replace('\n', " \n\t\u{a0}"),
            clean.replace('\n', " "),
            clean.replace('\n', "\r"),
            windows.clone(),
        ];
        let utf16 = [u16::to_le_bytes, u16::to_be_bytes].map(|order| windows.encode_utf16().flat_map(order).collect());
        for contents in texts.map(String::into_bytes).into_iter().chain(utf16) {
            assert_eq!(read(&contents), Ok(("one two".into(), None)), "{}", contents.escape_ascii());
        }
    }

    #[test]
    fn a_block_that_is_commented_out_stays_out() {
        for text in [format!("#{ONE}{TWO}"), format!("# {}\n{TWO}", ONE.replace('\n', "\n# "))] {
            assert_eq!(read(text), Ok(("two".into(), None)));
        }
    }

    #[test]
    fn no_block_is_lost_in_silence() {
        for (second, cause) in [
            (format!("> {TWO}"), "line 4 has text before BEGIN"),
            (TWO[1..].to_owned(), "line 4 is part of a damaged block"),
            (TWO.replace("-----", "\u{2014}\u{2013}"), "line 7 is part of a damaged block"),
            (
                TWO.replace("CERT", "TRUSTED CERT"),
                "line 4 begins a TRUSTED CERTIFICATE block; convert it to CERTIFICATE",
            ),
        ] {
            assert_eq!(read(format!("{ONE}{second}")), Ok(("one".into(), Some(cause.into()))));
        }
        for (text, cause) in [
            (format!("{ONE}{}", &TWO[..32]), "the block that begins on line 4 has no end"),
            (format!("{}{TWO}", &ONE[..33]), "the block that begins on line 1 has no end"),
            (format!("{ONE}{}", TWO.replace("dv", "d!")), "the block that begins on line 4 is damaged"),
        ] {
            assert_eq!(read(text), Err(cause.into()));
        }
    }
}
