//! The file's text, and errors that point into it.

use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{self, Path, PathBuf};

use plait_control::settings::Proxy;
use plait_pki::Credentials;
use toml_edit::{Document, Item};

use super::check::{self, Fault};
use super::de;
use super::schema::{Config, Contents, File};
use crate::failure::Usage;

const MAX_SIZE: u64 = 8 << 20;
/// How much of a long line an error shows on each side of the fault, in characters.
const CONTEXT: usize = 100;

/// Plain text, on several lines. It makes a command exit with status 2.
pub type Error = Usage;

impl Config {
    pub fn load(file: &Path) -> Result<Self, Error> {
        Source::read(file)?.config()
    }

    /// Also checks that the file is the one that goes with these keys.
    pub fn load_for(file: &Path, credentials: &Credentials) -> Result<Self, Error> {
        Source::read(file)?.config_for(credentials)
    }
}

/// A file's text, which need not be valid, nor on disk.
pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut text = String::new();
        let problem = match fs::File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_string(&mut text)) {
            Ok(size) if size as u64 <= MAX_SIZE => return Ok(Self::new(path, text)),
            Ok(_) => format!("it is larger than {} MiB", MAX_SIZE >> 20),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                "there is no such file; `plait init` or `plait join` writes one".into()
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => "it is not UTF-8; save it as UTF-8".into(),
            Err(error) => error.to_string(),
        };
        Err(Usage(format!("cannot read {}: {problem}", path.display())))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn config(&self) -> Result<Config, Error> {
        let missing = || self.error(None, "there is no [site] table; `plait init` or `plait join` writes one");
        self.contents()?.config.ok_or_else(missing)
    }

    pub fn config_for(&self, credentials: &Credentials) -> Result<Config, Error> {
        let config = self.config()?;
        check::against_keys(&config, credentials).map_err(|fault| self.locate(&fault))?;
        Ok(config)
    }

    /// For a file that is to replace the one in force.
    pub fn vetted_for(&self, credentials: &Credentials) -> Result<Config, Error> {
        let config = self.config_for(credentials)?;
        check::against_network(&config, credentials).map_err(|fault| self.locate(&fault))?;
        Ok(config)
    }

    pub fn contents(&self) -> Result<Contents, Error> {
        let document = self.document()?;
        self.check_single_tables(&document)?;
        let mut file =
            de::from_item::<File>(document.as_item()).map_err(|error| self.error(error.span, &error.message))?;
        file.split_routes();
        let table = check::file(&file).map_err(|fault| self.locate(&fault))?;
        let path = path::absolute(&self.path).map_err(|error| self.error(None, &error.to_string()))?;
        Ok(file.finish(table, path.parent().unwrap_or(&path)))
    }

    fn document(&self) -> Result<Document<&str>, Error> {
        Document::parse(self.text.as_str()).map_err(|error| {
            // Text pasted from a web page or a word processor has characters that only look like TOML's.
            let line = error.span().and_then(|span| {
                let number = self.text.get(..span.start)?.matches('\n').count();
                self.text.trim_start_matches('\u{feff}').lines().nth(number)?.split('#').next()
            });
            let odd = line.and_then(|line| line.chars().find(|c| !c.is_ascii()));
            let hint = odd.map(|c| format!("; the line has U+{:04X}, which is not ASCII", u32::from(c)));
            self.error(error.span(), &format!("{}{}", error.message().trim_end(), hint.unwrap_or_default()))
        })
    }

    /// serde would read a list as a table whose values come in order, and complain of something else.
    fn check_single_tables(&self, document: &Document<&str>) -> Result<(), Error> {
        let mut tables = ["site", "engine"].into_iter().filter_map(|key| Some((key, document.get(key)?)));
        match tables.find(|(_, item)| !item.is_table_like()) {
            Some((key, item)) => Err(self.error(item.span(), &format!("this is one table, written [{key}]"))),
            None => Ok(()),
        }
    }

    /// Points at the fault's value or, where the file leaves that out, at the table that lacks it.
    fn locate(&self, fault: &Fault) -> Error {
        let span = self.document().ok().and_then(|document| {
            let steps = fault.at.split('.').scan(document.as_item(), |item: &mut &Item, step| {
                *item = step.parse::<usize>().map_or_else(|_| item.get(step), |index| item.get(index))?;
                Some(*item)
            });
            steps.filter_map(Item::span).last()
        });
        self.error(span, &fault.message)
    }

    fn error(&self, span: Option<Range<usize>>, message: &str) -> Error {
        let (path, message) = (self.path.display(), message.trim_end());
        let Some(span) = span else { return Usage(format!("{path}: {message}")) };
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(span.start));
        let number = before.matches('\n').count() + 1;
        let before = before.rsplit('\n').next().unwrap_or_default().trim_start_matches('\u{feff}');
        let after = after.lines().next().unwrap_or_default();
        let column = before.chars().count();
        let width = after.char_indices().take_while(|(at, _)| *at < span.len()).count().clamp(1, CONTEXT);

        let skipped = column.saturating_sub(CONTEXT);
        let line = Proxy::hide_password(&hide_pin(&format!("{before}{after}")));
        let line: String =
            line.chars().skip(skipped).take(2 * CONTEXT).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let (margin, indent) = (" ".repeat(number.to_string().len()), " ".repeat(column - skipped));
        let marks = "^".repeat(width);
        Usage(format!("{path}:{number}:{}: {message}\n {number} | {line}\n {margin} | {indent}{marks}", column + 1))
    }
}

/// A PKCS#11 URI with a PIN in it is refused, and the error must not carry the PIN into a log.
fn hide_pin(line: &str) -> String {
    const NAME: &str = "pin-value";
    let start = line.to_ascii_lowercase().find(NAME).map_or(line.len(), |found| found + NAME.len());
    format!("{}{}", &line[..start], "*".repeat(line[start..].chars().count()))
}
