//! Composing a plan. The forms add to its text, and keep their entries until they have done so.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use axum::response::Response;
use maud::{Markup, html};
use toml_edit::DocumentMut;

use super::app::{App, Fields, show};
use super::edit::{self, SETTINGS};
use super::frame::frame;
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
        (None, name) => {
            let store = app.runs.store(name)?;
            let mut plan = store.plan()?.parse()?;
            edit::apply_overrides(&mut plan, &store.overrides()?);
            plan.to_string()
        }
    };
    Ok(show(editor(app, &text, &Fields::default(), Ok(String::new()))))
}

/// Whatever goes wrong, the page comes back with the user's text and entries.
pub fn submit(app: &App, sent: &Fields) -> Result<Response> {
    let (mut text, mut fields) = (sent.get("plan").replace("\r\n", "\n"), Fields(sent.0.clone()));
    let outcome = match apply(&mut text, &mut fields) {
        Ok(_) if sent.get("do") == "start" => match start(app, &text, &fields) {
            Ok(name) => return Ok(app.go_to_run(&name)),
            Err(error) => Err(error),
        },
        Ok(_) if sent.get("do") == "check" => parse(&text).and_then(|_| check(&text)),
        outcome => outcome.map(str::to_owned),
    };
    Ok(show(editor(app, &text, &fields, outcome)))
}

/// Moves into the text the settings, and the form whose button was pressed.
fn apply(text: &mut String, fields: &mut Fields) -> Result<&'static str> {
    let mut plan: DocumentMut = text.parse()?;
    edit::apply_settings(&mut plan, fields)?;
    *text = plan.to_string();
    fields.forget(|name| SETTINGS.iter().any(|(key, _)| *key == name));
    match fields.get("do") {
        "check" | "start" | "apply" => return Ok("The settings are in the plan."),
        "setup" => {
            edit::add_setup(&mut plan, fields)?;
            fields.forget(|name| ["setup", "env"].contains(&name));
        }
        tool => {
            let tool = tools::built_in(tool).context("no such tool")?;
            edit::add_test(&mut plan, tool, fields)?;
            fields.forget(|name| belongs(name, tool));
        }
    }
    *text = plan.to_string();
    Ok("Added to the plan.")
}

fn start(app: &App, text: &str, fields: &Fields) -> Result<String> {
    let pending = pending(fields);
    ensure!(pending.is_empty(), "Nothing was started. Add or clear the entries for {}.", pending.join(" and "));
    let form = digest(&SHA256, format!("{} {text}", fields.get("form")).as_bytes());
    let form = (!fields.get("form").is_empty()).then_some(form.as_ref());
    app.runs.start(form, &parse(text)?.outline.title, text)
}

fn parse(text: &str) -> Result<Plan> {
    Ok(Plan::parse(text, "plan", &Overrides::default())?)
}

/// The forms whose entries are not in the plan.
fn pending(fields: &Fields) -> Vec<String> {
    let setup = ["setup", "env"].iter().any(|name| !fields.get(name).trim().is_empty());
    let tests = tools::BUILT_IN.into_iter().filter(|tool| has_entries(fields, tool));
    setup
        .then(|| "a setup".to_owned())
        .into_iter()
        .chain(tests.map(|tool| format!("a test of {}", tool.name)))
        .collect()
}

fn has_entries(fields: &Fields, tool: &BuiltIn) -> bool {
    fields.0.iter().any(|(name, value)| belongs(name, tool) && !value.trim().is_empty())
}

fn belongs(field: &str, tool: &BuiltIn) -> bool {
    field.split_once('.').is_some_and(|(name, _)| name == tool.name)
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

fn editor(app: &App, text: &str, fields: &Fields, outcome: Result<String>) -> Markup {
    let (plan, pending) = (text.parse::<DocumentMut>().unwrap_or_default(), pending(fields));
    let current = |key| {
        let value = plan.get(key)?;
        value.as_str().map(str::to_owned).or_else(|| Some(value.as_integer()?.to_string()))
    };
    let body = html! {
        h1 { "Compose a plan" }
        form method="post" action=(app.link("/compose", &[])) {
            input type="hidden" name="form" value=(fastrand::u64(..));
            @match outcome {
                Ok(message) if message.is_empty() => {},
                Ok(message) => pre #message.notice role="status" { (message) },
                Err(error) => pre #message.notice.bad role="alert" { (format!("{error:#}")) },
            }
            @if !pending.is_empty() { p #pending.notice { "Entered below, and not yet added to the plan: " (pending.join(", ")) "." } }
            div.settings {
                @for (key, label) in SETTINGS {
                    label { (label) input type="text" name=(key) value=(fields.get(key)) placeholder=[current(key)]; }
                }
                // The first button is the one that Enter presses.
                button #apply name="do" value="apply" { "Apply" }
            }
            textarea name="plan" aria-label="The plan" spellcheck="false" rows=(text.lines().count().clamp(10, 30)) { "\n" (text) }
            button #check name="do" value="check" { "Check" }
            button #start.primary name="do" value="start" { "Start" }

            h2 { "Add a setup" }
            p.faint { "The first is the baseline. Its variables, one to a line, reach the programs under test and not their clients." }
            p { label { "Name " input type="text" name="setup" value=(fields.get("setup")) placeholder="software"; } }
            textarea name="env" aria-label="Variables" rows="2" placeholder="OPENSSL_ia32cap=~0x200000200000000:~0x60000000000:~0:~0:~0" {
                @if !fields.get("env").is_empty() { "\n" (fields.get("env")) }
            }
            button #add-setup name="do" value="setup" { "Add the setup" }

            h2 { "Add a test" }
            p.faint { "Every combination becomes a case. Separate values with commas; an axis left empty keeps its default." }
            @for tool in tools::BUILT_IN { (tool_form(tool, fields)) }
        }
    };
    frame(app, "Compose", &[], body)
}

fn tool_form(tool: &BuiltIn, fields: &Fields) -> Markup {
    let baseline = format!("{}.baseline", tool.name);
    html! {
        details.tool id=(tool.name) open[has_entries(fields, tool)] {
            summary { strong { (tool.name) } ": " (tool.about) }
            @for axis in tool.axes {
                @let field = format!("{}.{}", tool.name, axis.name);
                div.axis {
                    strong { (axis.name) }
                    div {
                        @if let Kind::Choice(choices) = axis.kind {
                            @for choice in choices {
                                @let checked = fields.all(&field).any(|value| value == *choice);
                                label { input type="checkbox" name=(field) value=(choice) checked[checked]; " " (choice) } " "
                            }
                        } @else {
                            input type="text" name=(field) value=(fields.get(&field)) aria-label=(axis.name) size="36" placeholder=[axis.default];
                        }
                    }
                    span.faint { (axis.about) }
                }
            }
            label { "Compare the values of " select name=(baseline) {
                option value="" { "no axis: setups only" }
                @for axis in tool.axes { option selected[fields.get(&baseline) == axis.name] { (axis.name) } }
            } }
            button name="do" value=(tool.name) { "Add the test" }
        }
    }
}
