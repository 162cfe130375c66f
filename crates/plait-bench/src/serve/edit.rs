//! Changes to a plan's text, which keep its comments and its order.

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, value};

use super::app::Fields;
use crate::plan::Overrides;
use crate::tools::interface::BuiltIn;
use crate::{axis, tools};

/// The keys of a plan that have a field of the same name, each with its label.
pub const SETTINGS: [(&str, &str); 4] =
    [("title", "Title"), ("repeat", "Runs of each case"), ("duration", "Duration of a run"), ("warmup", "Warm-up")];

/// An empty field leaves its key as it is.
pub fn apply_settings(plan: &mut DocumentMut, fields: &Fields) -> Result<()> {
    for (key, label) in SETTINGS {
        let typed = fields.get(key).trim();
        let read = || -> Result<Item> {
            Ok(match key {
                "title" => value(typed),
                "repeat" => value(i64::from(axis::repeat(unquote(typed)?)?)),
                "duration" => value(format_duration(axis::duration(unquote(typed)?)?).to_string()),
                _ => value(format_duration(axis::time(unquote(typed)?)?).to_string()),
            })
        };
        if !typed.is_empty() {
            plan[key] = read().context(label)?;
        }
    }
    Ok(())
}

/// Writes what a run's command line changed into its plan.
pub fn apply_overrides(plan: &mut DocumentMut, overrides: &Overrides) {
    let Overrides { repeat, duration, warmup, provider } = overrides;
    let time = |time: &Option<_>| time.map(|time| value(format_duration(time).to_string()));
    let repeat = repeat.map(|repeat| value(i64::from(repeat)));
    for (key, item) in [("repeat", repeat), ("duration", time(duration)), ("warmup", time(warmup))] {
        let Some(item) = item else { continue };
        plan[key] = item;
        tests(plan).into_iter().for_each(|test| _ = test.remove(key));
    }
    let Some(provider) = provider else { return };
    let own = plan.get("tool").cloned().unwrap_or_default();
    for test in tests(plan) {
        let name = test.get("tool").and_then(Item::as_str).unwrap_or_default().trim().to_ascii_lowercase();
        let tool = tools::built_in(&name).filter(|_| own.get(&name).is_none());
        if tool.is_some_and(|tool| tool.axes.iter().any(|axis| axis.name == "provider")) {
            test.entry("matrix").or_insert(value(InlineTable::new()))["provider"] = value(provider);
        }
    }
}

fn tests(plan: &mut DocumentMut) -> Vec<&mut dyn TableLike> {
    match plan.get_mut("test") {
        Some(Item::ArrayOfTables(tests)) => tests.iter_mut().map(|test| test as _).collect(),
        Some(Item::Value(toml_edit::Value::Array(tests))) => {
            tests.iter_mut().filter_map(|test| Some(test.as_inline_table_mut()? as _)).collect()
        }
        _ => Vec::new(),
    }
}

pub fn add_setup(plan: &mut DocumentMut, fields: &Fields) -> Result<()> {
    let name = unquote(fields.get("setup"))?;
    ensure!(!name.is_empty(), "a setup needs a name");
    let (mut setup, mut env) = (Table::new(), InlineTable::new());
    for line in fields.get("env").lines().filter(|line| !line.trim().is_empty()) {
        let (variable, content) = line.split_once('=').with_context(|| format!("write {line:?} as NAME=VALUE"))?;
        let variable = variable.trim().trim_start_matches("export ").trim();
        ensure!(!variable.is_empty() && !variable.contains([' ', '"', '\'']), "{variable:?} cannot name a variable");
        ensure!(env.insert(variable, unquote(content)?.into()).is_none(), "{variable} is given twice");
    }
    if !env.is_empty() {
        setup["env"] = value(env);
    }
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let setups =
        plan.entry("setup").or_insert(Item::Table(implicit)).as_table_like_mut().context("`setup` is no table")?;
    ensure!(setups.insert(name, Item::Table(setup)).is_none(), "the plan already has a setup named {name:?}");
    Ok(())
}

pub fn add_test(plan: &mut DocumentMut, tool: &BuiltIn, fields: &Fields) -> Result<()> {
    let mut matrix = InlineTable::new();
    for axis in tool.axes {
        let field = format!("{}.{}", tool.name, axis.name);
        let given = fields.all(&field).flat_map(|list| list.split(',')).filter(|value| !value.trim().is_empty());
        let values: Array = given
            .map(|value| unquote(value).and_then(|value| axis.read(value)).context(axis.name))
            .collect::<Result<_>>()?;
        if !values.is_empty() {
            matrix.insert(axis.name, values.into());
        }
    }
    let mut test = Table::new();
    test["tool"] = value(tool.name);
    let compared = fields.get(&format!("{}.baseline", tool.name)).to_owned();
    if !compared.is_empty() {
        let first = matrix.get(&compared).and_then(|values| values.as_array()?.get(0)?.as_str());
        let first = first.with_context(|| format!("give {compared} some values to compare"))?;
        test["baseline"] = value(InlineTable::from_iter([(compared.as_str(), first)]));
    }
    test["matrix"] = value(matrix);
    let tests = plan.entry("test").or_insert_with(toml_edit::array).as_array_of_tables_mut();
    tests.context("`test` is not written as [[test]]")?.push(test);
    Ok(())
}

/// Quotes round a value, as in a shell or a plan, are no part of it.
fn unquote(typed: &str) -> Result<&str> {
    let typed = typed.trim();
    for (open, close) in [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')] {
        if let Some(rest) = typed.strip_prefix(open) {
            return rest
                .strip_suffix(close)
                .with_context(|| format!("{typed} begins with a quote, and does not end with one"));
        }
    }
    Ok(typed)
}
