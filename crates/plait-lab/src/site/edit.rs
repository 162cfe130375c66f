//! Changes to plait.toml, by a dotted name in which a table of an array goes by its `name`.

use anyhow::{Context, Result};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, value};

pub fn set(file: &mut DocumentMut, table: &str, keys: &str) -> Result<()> {
    let table = find(file, &table.split('.').collect::<Vec<_>>())?;
    for (key, item) in keys.parse::<DocumentMut>()?.iter() {
        table[key] = item.clone();
    }
    Ok(())
}

pub fn remove(file: &mut DocumentMut, item: &str) -> Result<()> {
    let removed = match item.split('.').collect::<Vec<_>>().as_slice() {
        [outer @ .., array, name] if is_array(array) => {
            let tables = find(file, outer)?.get_mut(array).and_then(Item::as_array_of_tables_mut);
            let tables = tables.with_context(|| format!("there is no {item}"))?;
            tables.remove(position(tables, name).with_context(|| format!("there is no {item}"))?);
            return Ok(());
        }
        [outer @ .., key] => find(file, outer)?.remove(key).is_some(),
        [] => false,
    };
    removed.then_some(()).with_context(|| format!("there is no {item}"))
}

fn find<'a>(table: &'a mut Table, steps: &[&str]) -> Result<&'a mut Table> {
    match steps {
        [] => Ok(table),
        [array, name, rest @ ..] if is_array(array) => {
            let tables = table.entry(array).or_insert_with(toml_edit::array).as_array_of_tables_mut();
            let tables = tables.with_context(|| format!("{array} is not an array of tables"))?;
            let index = position(tables, name).unwrap_or_else(|| {
                let mut new = Table::new();
                new["name"] = value(*name);
                tables.push(new);
                tables.len() - 1
            });
            find(tables.get_mut(index).context("the table has gone")?, rest)
        }
        [key, rest @ ..] => {
            let inner = table.entry(key).or_insert_with(toml_edit::table).as_table_mut();
            find(inner.with_context(|| format!("{key} is not a table"))?, rest)
        }
    }
}

fn is_array(key: &str) -> bool {
    ["peer", "path", "channel", "service", "share"].contains(&key)
}

fn position(tables: &ArrayOfTables, name: &str) -> Option<usize> {
    tables.iter().position(|table| table.get("name").and_then(Item::as_str) == Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_found_by_name_added_and_removed() -> Result<()> {
        let mut file =
            "[site]\nlisten = 1\n[[peer]]\nname = 'a'\n[[peer]]\nname = 'b'\n[[channel]]\nname = 'x'\n".parse()?;
        set(&mut file, "site", "workers = 2")?;
        set(&mut file, "peer.a.path.lte", "metered = true\nbind = 'wan1'")?;
        remove(&mut file, "site.listen")?;
        remove(&mut file, "channel.x")?;
        assert!(remove(&mut file, "peer.c").is_err());
        let expected = "[site]\nworkers = 2\n[[peer]]\nname = 'a'\n\n[[peer.path]]\nname = \"lte\"\nmetered = true\n\
                        bind = 'wan1'\n[[peer]]\nname = 'b'\n";
        assert_eq!(file.to_string(), expected);
        Ok(())
    }
}
