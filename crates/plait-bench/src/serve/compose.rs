//! Composing a plan. Only its text is kept; the forms beside it add setups and tests to that text.

use anyhow::{Context, Result, ensure};
use axum::response::Response;
use maud::{Markup, html};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, value};

use super::app::{App, Fields, show};
use super::pages;
use crate::axis::Kind;
use crate::plan::{self, Overrides, Plan};
use crate::tools;
use crate::tools::interface::BuiltIn;

const BLANK: &str = "title = \"My plan\"\nrepeat = 5\nduration = \"10s\"\n";

pub fn open(app: &App, fields: &Fields) -> Result<Response> {
    let built_in = plan::BUILT_IN.into_iter().find(|(name, _)| *name == fields.get("built_in"));
    let text = match (built_in, fields.get("run")) {
        (Some((_, text)), _) => text.to_owned(),
        (None, "") => BLANK.to_owned(),
        (None, name) => app.runs.plan(name)?,
    };
    Ok(show(editor(app, &text, Ok(String::new()))))
}

/// Whatever goes wrong, the page comes back with the user's text.
pub fn submit(app: &App, fields: &Fields) -> Result<Response> {
    let mut text = fields.get("plan").replace("\r\n", "\n");
    let parse = |text: &str| Plan::parse(text, "plan", &Overrides::default());
    let outcome = match fields.get("do") {
        "start" => match parse(&text).map_err(Into::into).and_then(|plan| app.runs.start(&plan.outline.title, &text)) {
            Ok(name) => return Ok(app.go_to_run(&name)),
            Err(error) => Err(error),
        },
        "check" => parse(&text).map_err(Into::into).and_then(|_| check(&text)),
        "setup" => edit(&mut text, |plan| add_setup(plan, fields)),
        tool => edit(&mut text, |plan| add_test(plan, tools::built_in(tool).context("no such tool")?, fields)),
    };
    Ok(show(editor(app, &text, outcome)))
}

/// What `plait-bench check` prints, in a process of its own as a run would be.
fn check(text: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("plan.toml");
    std::fs::write(&file, text)?;
    let output = std::process::Command::new(std::env::current_exe()?).arg("check").arg(file).output()?;
    let printed = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    ensure!(output.status.success(), "{printed}");
    Ok(printed)
}

fn edit(text: &mut String, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<String> {
    let mut plan = text.parse()?;
    change(&mut plan)?;
    *text = plan.to_string();
    Ok("Added to the plan.".to_owned())
}

fn add_setup(plan: &mut DocumentMut, fields: &Fields) -> Result<()> {
    let name = fields.get("setup").trim();
    ensure!(!name.is_empty(), "a setup needs a name");
    let (mut setup, mut env) = (Table::new(), InlineTable::new());
    for line in fields.get("env").lines().filter(|line| !line.trim().is_empty()) {
        let (variable, content) = line.split_once('=').with_context(|| format!("write {line:?} as NAME=VALUE"))?;
        env.insert(variable.trim(), content.trim().into());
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

fn add_test(plan: &mut DocumentMut, tool: &BuiltIn, fields: &Fields) -> Result<()> {
    let mut matrix = InlineTable::new();
    for axis in tool.axes {
        let field = format!("{}.{}", tool.name, axis.name);
        let given = fields.all(&field).flat_map(|list| list.split(',')).filter(|value| !value.trim().is_empty());
        let values: Array = given.map(|value| axis.read(value).context(axis.name)).collect::<Result<_>>()?;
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

fn editor(app: &App, text: &str, outcome: Result<String>) -> Markup {
    let body = html! {
        h1 { "Compose a plan" }
        form method="post" action=(app.link("/compose", &[])) {
            @match outcome {
                Ok(message) if message.is_empty() => {},
                Ok(message) => pre #message { (message) },
                Err(error) => pre #message.bad { (format!("{error:#}")) },
            }
            textarea name="plan" aria-label="The plan" spellcheck="false" rows=(text.lines().count().clamp(10, 30)) { "\n" (text) }
            button #check name="do" value="check" { "Check" }
            button #start name="do" value="start" { "Start" }

            h2 { "Add a setup" }
            p.faint { "The first is the baseline. Its variables reach the programs under test, and not their clients." }
            p { label { "Name " input type="text" name="setup" placeholder="software"; } }
            textarea name="env" aria-label="Variables" rows="2" placeholder="OPENSSL_ia32cap=~0x200000200000000:~0x60000000000:~0:~0:~0" {}
            button #add-setup name="do" value="setup" { "Add the setup" }

            h2 { "Add a test" }
            p.faint { "Every combination becomes a case. Separate values with commas; an axis left empty keeps its default." }
            @for tool in tools::BUILT_IN { (tool_form(tool)) }
        }
    };
    pages::frame(app, "Compose", false, body)
}

fn tool_form(tool: &BuiltIn) -> Markup {
    html! {
        details id=(tool.name) {
            summary { strong { (tool.name) } ": " (tool.about) }
            table {
                @for axis in tool.axes {
                    @let field = format!("{}.{}", tool.name, axis.name);
                    tr {
                        th { (axis.name) }
                        td {
                            @if let Kind::Choice(choices) = axis.kind {
                                @for choice in choices { label { input type="checkbox" name=(field) value=(choice); " " (choice) } " " }
                            } @else {
                                input type="text" name=(field) aria-label=(axis.name) size="36" placeholder=[axis.default];
                            }
                        }
                        td.faint { (axis.about) }
                    }
                }
            }
            label { "Compare the values of " select name={ (tool.name) ".baseline" } {
                option value="" { "no axis: setups only" }
                @for axis in tool.axes { option { (axis.name) } }
            } }
            button name="do" value=(tool.name) { "Add the test" }
        }
    }
}
