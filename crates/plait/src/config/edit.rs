//! Changing the file while keeping its comments, its layout and its line ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ipnet::IpNet;
use plait_pki::files::{self, Lock};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Value};

use super::check::unknown_key;
use super::schema::ChannelSection;
use super::{Config, Source, no_such};
use crate::failure::usage;

const BYTE_ORDER_MARK: &str = "\u{feff}";
/// A path's proxy may hold a password.
const NEW_FILE_MODE: u32 = 0o640;

/// An exclusive lock for changing the file. Commands that run at the same time take turns.
pub struct FileLock {
    path: PathBuf,
    _lock: Lock,
}

impl FileLock {
    pub fn wait(path: &Path) -> anyhow::Result<Self> {
        let folder = path.parent().unwrap_or(path);
        let lock = Lock::wait(folder).with_context(|| format!("cannot lock {}", folder.display()))?;
        Ok(Self { path: path.into(), _lock: lock })
    }

    pub fn draft(&self) -> anyhow::Result<Draft> {
        Draft::new(&Source::read(&self.path)?)
    }

    /// Checks the text as if it were the file's, and writes nothing.
    pub fn check(&self, text: &str) -> Result<Config, super::Error> {
        Source::new(&self.path, text.to_owned()).config()
    }

    /// Writes through a symbolic link, and keeps the file's mode.
    pub fn save(&self, text: &str) -> anyhow::Result<()> {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let mode = fs::metadata(&path).map_or(NEW_FILE_MODE, |file| file.permissions().mode() & 0o777);
        files::replace(&path, text.as_bytes(), mode).with_context(|| format!("cannot write {}", path.display()))
    }
}

pub struct Draft {
    document: DocumentMut,
    marked: bool,
    crlf: bool,
}

impl Draft {
    pub fn new(source: &Source) -> anyhow::Result<Self> {
        let text = source.text();
        let document = text.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n").parse().map_err(usage)?;
        Ok(Self { document, marked: text.starts_with(BYTE_ORDER_MARK), crlf: text.contains("\r\n") })
    }

    pub fn text(&self) -> String {
        let text = format!("{}{}", if self.marked { BYTE_ORDER_MARK } else { "" }, self.document);
        if self.crlf { text.replace('\n', "\r\n") } else { text }
    }

    pub fn add_peer(&mut self, name: &str, routes: &[IpNet], preference: u32) {
        let mut peer = InlineTable::from_iter([("name", Value::from(name)), ("routes", list(routes))]);
        if preference != 0 {
            peer.insert("preference", i64::from(preference).into());
        }
        self.append("peer", peer);
    }

    pub fn add_channel(&mut self, name: &str) {
        self.append("channel", InlineTable::from_iter([("name", name)]));
    }

    pub fn remove_channel(&mut self, name: &str) -> anyhow::Result<()> {
        let index = self.channel_index(name)?;
        match &mut self.document["channel"] {
            Item::ArrayOfTables(channels) => drop(channels.remove(index)),
            Item::Value(Value::Array(channels)) => drop(channels.remove(index)),
            _ => {}
        }
        Ok(())
    }

    fn append(&mut self, key: &str, table: InlineTable) {
        match self.document.get_mut(key) {
            Some(Item::ArrayOfTables(tables)) => tables.push(table.into_table()),
            Some(Item::Value(Value::Array(tables))) => tables.push(table),
            _ => {
                // Comments at the end of the file stay with what they followed.
                let mut table = table.into_table();
                table.decor_mut().set_prefix(format!("{}\n", self.document.trailing().as_str().unwrap_or_default()));
                self.document.set_trailing("");
                self.document.insert(key, Item::ArrayOfTables([table].into_iter().collect()));
            }
        }
    }

    /// Sets a key of a channel from text as a shell user types it. No text removes the key.
    pub fn set_channel(&mut self, channel: &str, key: &str, text: &str) -> anyhow::Result<()> {
        let known = serde_json::to_value(ChannelSection::default())?;
        if known.get(key).is_none() {
            let known = known.as_object().into_iter().flat_map(|known| known.keys());
            return Err(usage(unknown_key(key, known.map(String::as_str))));
        }
        let index = self.channel_index(channel)?;
        let table = self.document["channel"][index].as_table_like_mut().context("a channel must be a table")?;
        if text.is_empty() {
            table.remove(key);
            return Ok(());
        }
        let mut value = typed(key, text);
        match table.get_mut(key).and_then(Item::as_value_mut) {
            Some(present) => {
                *value.decor_mut() = present.decor().clone();
                *present = value;
            }
            None => drop(table.insert(key, Item::Value(value))),
        }
        Ok(())
    }

    fn channel_index(&self, name: &str) -> anyhow::Result<usize> {
        let names = (0..).map_while(|index| self.document.get("channel")?.get(index)?.get("name")?.as_str());
        names.clone().position(|known| known.trim() == name).ok_or_else(|| usage(no_such("channel", name, names)))
    }
}

/// A TOML list of these items' text.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect::<Array>().into()
}

/// The shell has usually taken the quotes, so `paths=main,lte` and `paths=[main, lte]` are lists too.
fn typed(key: &str, text: &str) -> Value {
    let is_list = ["match", "paths"].contains(&key);
    match text.parse::<Value>() {
        Ok(value) if value.is_array() || !is_list && key != "name" && !value.is_datetime() => value,
        _ if is_list => {
            let items = text.trim_matches(['[', ']']).split(',').map(|item| item.trim().trim_matches(['"', '\'']));
            list(items.filter(|item| !item.is_empty()))
        }
        _ => text.into(),
    }
}
