//! What differs between two versions of plait.toml, key by key, with no secret in it.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::secrets;

/// The longest value that is shown whole, as JSON.
const MAX_VALUE: usize = 512;

#[derive(Debug, Serialize)]
pub struct Change {
    /// A table in a list goes by its name, as in `peer.office.path.lte.proxy`.
    pub key: String,
    /// Null where the key is absent.
    pub old: Value,
    pub new: Value,
}

/// `None` if the new text is not TOML.
pub fn changes(old: &str, new: &str) -> Option<Vec<Change>> {
    let parse =
        |text: &str| serde_json::to_value(text.trim_start_matches('\u{feff}').parse::<toml::Table>().ok()?).ok();
    let mut changes = Vec::new();
    compare(&mut changes, "", &parse(old).unwrap_or_default(), &parse(new)?);
    Some(changes)
}

fn compare(changes: &mut Vec<Change>, key: &str, old: &Value, new: &Value) {
    if old == new {
        return;
    }
    let parts = parts(old).zip(parts(new)).filter(|(old, new)| !(old.is_empty() && new.is_empty()));
    let Some((old_parts, new_parts)) = parts else { return changes.push(Change::new(key, old.clone(), new.clone())) };
    let (old_by_name, new_by_name) = (by_name(&old_parts), by_name(&new_parts));
    let added = new_parts.iter().filter(|(name, _)| !old_by_name.contains_key(name.as_str()));
    for (name, _) in old_parts.iter().chain(added) {
        let [old, new] = [&old_by_name, &new_by_name].map(|side| *side.get(name.as_str()).unwrap_or(&&Value::Null));
        compare(changes, format!("{key}.{name}").trim_start_matches('.'), old, new);
    }
    // The order of channels and of paths decides which is taken.
    let order = |parts: &[(String, &Value)]| -> Value {
        let is_common = |name: &&str| old_by_name.contains_key(name) && new_by_name.contains_key(name);
        parts.iter().map(|(name, _)| name.as_str()).filter(is_common).collect()
    };
    if new.is_array() && order(&old_parts) != order(&new_parts) {
        changes.push(Change::new(key, order(&old_parts), order(&new_parts)));
    }
}

/// A table's keys, or the tables of a list. `None` for a plain value.
fn parts(value: &Value) -> Option<Vec<(String, &Value)>> {
    let name = |table: &Map<String, Value>| Some(table.get("name").or(table.get("listen"))?.as_str()?.to_owned());
    match value {
        Value::Null => Some(Vec::new()),
        Value::Object(table) => Some(table.iter().map(|(key, value)| (key.clone(), value)).collect()),
        Value::Array(items) => (items.iter().zip(1..))
            .map(|(item, place): (_, u32)| Some((name(item.as_object()?).unwrap_or_else(|| place.to_string()), item)))
            .collect(),
        _ => None,
    }
}

fn by_name<'a>(parts: &'a [(String, &'a Value)]) -> std::collections::HashMap<&'a str, &'a Value> {
    parts.iter().map(|(name, value)| (name.as_str(), *value)).collect()
}

impl Change {
    fn new(key: &str, mut old: Value, mut new: Value) -> Self {
        let is_long = |value: &Value| value.to_string().len() > MAX_VALUE;
        let has_long = is_long(&old) || is_long(&new);
        for value in [&mut old, &mut new] {
            secrets::hide_value(key.rsplit('.').next().unwrap_or(key), value);
        }
        if let (Value::Array(old), Value::Array(new), true) = (&mut old, &mut new, has_long) {
            let common: Vec<_> = old.extract_if(.., |item| new.contains(item)).collect();
            new.retain(|item| !common.contains(item));
            [old, new].into_iter().for_each(|list| list.push(format!("and {} unchanged", common.len()).into()));
        }
        for value in [&mut old, &mut new].into_iter().filter(|value| is_long(value)) {
            *value = (value.to_string().chars().take(MAX_VALUE).collect::<String>() + "...").into();
        }
        Self { key: plait_core::text::excerpt(key), old, new }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(old: &str, new: &str) -> Vec<String> {
        changes(old, new).unwrap().iter().map(|Change { key, old, new }| format!("{key} {old} {new}")).collect()
    }

    #[test]
    fn tables_go_by_name_so_that_a_removal_or_a_move_is_told_as_such() {
        let old = "channel = [{name='a'}, {name='b', priority=1}, {name='c'}]";
        let new = "# why\n[[channel]]\nname='c'\n[[channel]]\nname='b'\npriority=2";
        assert_eq!(
            shown(old, new),
            [r#"channel.a.name "a" null"#, "channel.b.priority 1 2", r#"channel ["b","c"] ["c","b"]"#]
        );
        assert!(shown(old, &format!("\u{feff}# a comment\r\n{old}")).is_empty() && changes(old, "[").is_none());
        assert_eq!(shown("[site]", "[site]\noutside = []"), ["site.outside null []"]);
    }

    #[test]
    fn a_new_password_shows_as_a_change_but_not_as_itself() {
        let file = |password| format!("[[peer]]\nname='a'\n[[peer.path]]\nproxy='http://u:{password}@p:1'");
        assert_eq!(shown(&file("one"), &file("two")), [r#"peer.a.path.1.proxy "http://***@p:1" "http://***@p:1""#]);
    }

    #[test]
    fn of_a_long_list_only_what_differs_is_shown() {
        let file = |count| format!("routes = {:?}", (0..count).map(|n| format!("10.{n}.0.0/16")).collect::<Vec<_>>());
        assert_eq!(
            shown(&file(200), &file(201)),
            [r#"routes ["and 200 unchanged"] ["10.200.0.0/16","and 200 unchanged"]"#]
        );
    }
}
