//! Changing the file while keeping its comments, its layout and its line ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use plait_pki::Credentials;
use plait_pki::files::{self, Lock};
use toml_edit::{Array, Decor, DocumentMut, InlineTable, Item, TableLike, Value};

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

    /// The same, and that it goes with these keys.
    pub fn check_for(&self, text: &str, credentials: &Credentials) -> Result<Config, super::Error> {
        Source::new(&self.path, text.to_owned()).vetted_for(credentials)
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

    pub fn add_peer(&mut self, name: &str) {
        self.append("peer", InlineTable::from_iter([("name", Value::from(name)), ("routes", Array::new().into())]));
    }

    pub fn set_preference(&mut self, peer: &str, preference: u32) -> anyhow::Result<()> {
        self.table_of(Some(peer)).map(|peer| set(peer, "preference", i64::from(preference).into()))
    }

    pub fn set_hub(&mut self, peer: &str) -> anyhow::Result<()> {
        self.table_of(Some(peer)).map(|peer| set(peer, "hub", true.into()))
    }

    pub fn set_endpoints(&mut self, peer: &str, endpoints: &[String]) -> anyhow::Result<()> {
        self.table_of(Some(peer)).map(|peer| set(peer, "endpoint", list(endpoints)))
    }

    pub fn remove_peer(&mut self, name: &str) -> anyhow::Result<()> {
        self.remove("peer", name)
    }

    /// Adds to a list of a peer's or, with `None`, of the site's own.
    pub fn extend_list(&mut self, peer: Option<&str>, key: &str, items: &[impl ToString]) -> anyhow::Result<()> {
        let table = self.table_of(peer)?;
        match table.get_mut(key).and_then(Item::as_array_mut) {
            Some(present) => present.extend(items.iter().map(ToString::to_string)),
            None if items.is_empty() => {}
            None => set(table, key, list(items.iter().map(ToString::to_string))),
        }
        Ok(())
    }

    /// Takes out of such a list the items that `is_unwanted` holds for.
    pub fn shorten_list(
        &mut self,
        peer: Option<&str>,
        key: &str,
        is_unwanted: impl Fn(&str) -> bool,
    ) -> anyhow::Result<()> {
        if let Some(present) = self.table_of(peer)?.get_mut(key).and_then(Item::as_array_mut) {
            present.retain(|item| !item.as_str().is_some_and(&is_unwanted));
        }
        Ok(())
    }

    fn table_of(&mut self, peer: Option<&str>) -> anyhow::Result<&mut dyn TableLike> {
        let item = match peer.map(|name| self.index_of("peer", name)).transpose()? {
            Some(index) => &mut self.document["peer"][index],
            None => &mut self.document["site"],
        };
        item.as_table_like_mut().context("a site or a peer must be a table")
    }

    /// Replaces one of the site's own lists.
    pub fn set_networks(&mut self, key: &str, networks: &[impl ToString]) {
        if let Some(site) = self.document.get_mut("site").and_then(Item::as_table_like_mut) {
            set(site, key, list(networks.iter().map(ToString::to_string)));
        }
    }

    pub fn add_channel(&mut self, name: &str) {
        self.append("channel", InlineTable::from_iter([("name", name)]));
    }

    /// Puts a channel just before another.
    pub fn move_channel(&mut self, name: &str, before: &str) -> anyhow::Result<()> {
        let (from, to) = (self.index_of("channel", name)?, self.index_of("channel", before)?);
        let to = to - usize::from(from < to);
        match &mut self.document["channel"] {
            Item::ArrayOfTables(channels) => {
                let mut tables: Vec<_> = channels.iter().cloned().collect();
                let places: Vec<_> = tables.iter().map(|table| table.position()).collect();
                let (heading, moved) = (tables[0].decor().clone(), tables.remove(from));
                tables.insert(to, moved);
                // What stands above the first channel is about them all.
                if from != to && from.min(to) == 0 {
                    *tables[if from == 0 { to } else { 1 }].decor_mut() =
                        Decor::new("\n", heading.suffix().cloned().unwrap_or_default());
                    let own = tables[0].decor().prefix().and_then(|own| own.as_str()).unwrap_or_default().trim_start();
                    let prefix = format!("{}{own}", heading.prefix().and_then(|all| all.as_str()).unwrap_or("\n"));
                    tables[0].decor_mut().set_prefix(prefix);
                }
                tables.iter_mut().zip(places).for_each(|(table, place)| table.set_position(place));
                *channels = tables.into_iter().collect();
            }
            Item::Value(Value::Array(channels)) => {
                let moved = channels.remove(from);
                channels.insert_formatted(to, moved);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn remove_channel(&mut self, name: &str) -> anyhow::Result<()> {
        self.remove("channel", name)
    }

    fn remove(&mut self, kind: &str, name: &str) -> anyhow::Result<()> {
        let index = self.index_of(kind, name)?;
        match &mut self.document[kind] {
            Item::ArrayOfTables(tables) => drop(tables.remove(index)),
            Item::Value(Value::Array(tables)) => drop(tables.remove(index)),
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
        let index = self.index_of("channel", channel)?;
        let table = self.document["channel"][index].as_table_like_mut().context("a channel must be a table")?;
        if text.is_empty() {
            table.remove(key);
            return Ok(());
        }
        set(table, key, typed(key, text));
        Ok(())
    }

    fn index_of(&self, kind: &str, name: &str) -> anyhow::Result<usize> {
        let names = (0..).map_while(|index| self.document.get(kind)?.get(index)?.get("name")?.as_str());
        names.clone().position(|known| known.trim() == name).ok_or_else(|| usage(no_such(kind, name, names)))
    }
}

/// A value that was there leaves its comment.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(present) => {
            *value.decor_mut() = present.decor().clone();
            *present = value;
        }
        None => drop(table.insert(key, Item::Value(value))),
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
