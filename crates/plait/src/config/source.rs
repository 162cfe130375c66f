//! The file's text, and errors that point into it.

use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{self, Path, PathBuf};

use plait_core::policy::table::Channel;
use plait_pki::Credentials;
use serde::Deserialize;
use toml_edit::{Document, Item};

use super::check::{self, Fault, nearest};
use super::{Config, Contents, File};
use crate::failure::Usage;

const MAX_SIZE: u64 = 8 << 20;
/// How much of a long line an error shows on each side of the fault, in characters.
const CONTEXT: usize = 100;

/// Plain text, on several lines. It makes a command exit with status 2.
pub type Error = Usage;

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

    pub fn contents(&self) -> Result<Contents, Error> {
        let document = self.document()?;
        self.check_single_tables(&document)?;
        self.check_channel_keys(&document)?;
        let mut file = File::deserialize(toml_edit::de::Deserializer::from(document))
            .map_err(|error| self.error(error.span(), &reword(error.message())))?;
        for channel in &mut file.channel {
            channel.paths.iter_mut().chain([&mut channel.name]).for_each(|name| *name = name.trim().to_owned());
        }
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

    /// A channel's own reader skips unknown keys, because it also reads tables that come from later releases.
    fn check_channel_keys(&self, document: &Document<&str>) -> Result<(), Error> {
        let known = channel_keys();
        let channels = (0..).map_while(|index| document.get("channel")?.get(index)?.as_table_like());
        for channel in channels {
            if let Some((key, _)) = channel.iter().find(|(key, _)| !known.iter().any(|known| known == key)) {
                let span = channel.key(key).and_then(|key| key.span());
                return Err(self.error(span, &unknown_key(key, known.iter().map(String::as_str))));
            }
        }
        Ok(())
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
        let line = hide_password(&format!("{before}{after}"));
        let line: String =
            line.chars().skip(skipped).take(2 * CONTEXT).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let (margin, indent) = (" ".repeat(number.to_string().len()), " ".repeat(column - skipped));
        let marks = "^".repeat(width);
        Usage(format!("{path}:{number}:{}: {message}\n {number} | {line}\n {margin} | {indent}{marks}", column + 1))
    }
}

pub(super) fn channel_keys() -> Vec<String> {
    let fields = serde_json::to_value(Channel::default()).expect("a channel is plain data");
    fields.as_object().into_iter().flat_map(|fields| fields.keys().cloned()).collect()
}

pub(super) fn unknown_key<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    match nearest(key, known.clone()) {
        Some(nearest) => format!("unknown key `{key}`: did you mean `{nearest}`?"),
        None => format!("unknown key `{key}`: the keys here are {}", known.collect::<Vec<_>>().join(", ")),
    }
}

/// Puts serde's messages into the file's terms.
fn reword(message: &str) -> String {
    if let Some((key, known)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        return unknown_key(key, known.split('`').skip(1).step_by(2).collect::<Vec<_>>().into_iter());
    }
    [
        ("missing field", "missing key"),
        ("invalid type: map, expected a sequence", "there can be several of these tables: write it in double brackets"),
        ("invalid type: map", "found a table"),
        ("invalid type: sequence", "found a list"),
        ("invalid type:", "found"),
        ("invalid value:", "found"),
        ("expected a sequence", "expected a list in [ ]"),
        ("expected a string", "expected text in quotes"),
        ("expected a boolean", "expected true or false, without quotes"),
        ("expected u8", "expected a small whole number, from 0 up"),
        ("expected u16", "expected a whole number from 0 to 65535"),
        ("expected u32", "expected a whole number from 0 to 4294967295"),
    ]
    .into_iter()
    .fold(message.to_owned(), |message, (theirs, ours)| message.replace(theirs, ours))
}

/// Errors reach the log, and a proxy's URL may hold a password.
fn hide_password(line: &str) -> String {
    let Some((start, end)) = line.rsplit_once('@') else { return line.to_owned() };
    let Some((kept, password)) = start.rsplit_once(':') else { return line.to_owned() };
    format!("{kept}:{}@{end}", "*".repeat(password.chars().count()))
}
