//! The list of runs, and the page that follows one.

use anyhow::Result;
use maud::{Markup, html};

use super::app::{App, TOKEN};
use super::runs;
use crate::plan;
use crate::report::{self, html as page, terminal};
use crate::store::{State, Store};

const LOG_LINES: usize = 12;

pub fn frame(app: &App, title: &str, refresh: bool, body: Markup) -> Markup {
    let body = html! {
        nav { a href=(app.link("/", &[])) { "Runs" } a href=(app.link("/compose", &[])) { "New plan" } }
        (body)
    };
    page::page(&format!("{title} · plait-bench"), refresh, body)
}

pub fn home(app: &App) -> Markup {
    let names = app.runs.names();
    let body = html! {
        h1 { "Runs" }
        @if names.is_empty() {
            p { "There are none in this folder yet." }
        } @else {
            table {
                tr { th { "Run" } th { "Plan" } th { "Started" } th { "Cases" } th {} }
                @for name in &names {
                    tr {
                        td { a href=(app.link("/run", &[("name", name)])) { (name) } }
                        @for cell in app.runs.store(name).and_then(|store| row(&store)).unwrap_or_default() { td { (cell) } }
                        td { @if app.runs.is_active(name) { "running" } }
                    }
                }
            }
        }
        @if names.len() > 1 {
            h2 { "Compare" }
            form action="/compare" {
                input type="hidden" name=(TOKEN) value=(app.token);
                @for (field, chosen) in [("first", 0), ("second", 1)] {
                    label { (field) " " select name=(field) {
                        @for (index, name) in names.iter().enumerate() { option value=(name) selected[index == chosen] { (name) } }
                    } }
                }
                label { input type="checkbox" name="all"; " every metric" }
                button #compare { "Compare" }
            }
        }
        h2 { "Start from a built-in plan" }
        nav { @for (name, _) in plan::BUILT_IN { a href=(app.link("/compose", &[("built_in", name)])) { (name) } } }
    };
    frame(app, "Runs", false, body)
}

fn row(store: &Store) -> Result<[String; 3]> {
    Ok([
        store.outline()?.title,
        store.started()?,
        terminal::state_counts(|state| store.count(state).unwrap_or_default()),
    ])
}

pub fn run(app: &App, name: &str) -> Result<Markup> {
    // Before the results are read, so that a page that stops refreshing shows the last of them.
    let active = app.runs.is_active(name);
    let has_report = app.runs.path(name)?.join(report::PAGE).is_file();
    let results = app.runs.store(name).and_then(|store| store.results()).ok();
    let log = app.runs.file(name, runs::LOG).unwrap_or_default();
    let log: Vec<_> = log.lines().collect();
    let link = |path| app.link(path, &[("name", name)]);
    let button = |path, label| {
        html! {
            form method="post" action=(app.link(path, &[])) {
                input type="hidden" name="name" value=(name);
                button id=(str::to_lowercase(label)) { (label) }
            }
        }
    };
    let body = html! {
        h1 { (name) }
        p #state { (if active { "Running." } else { "Not running from this page." }) }
        @if let Some(results) = &results {
            @let (all, waiting) = (results.records.len(), results.count(State::Waiting));
            progress max=(all) value=(all - waiting) {}
            p #counts { (terminal::state_counts(|state| results.count(state))) }
            nav {
                @if has_report && !active { a #report href=(link("/report")) { "Report" } }
                a href=(link("/results.csv")) { "results.csv" }
                a href=(app.link("/compose", &[("run", name)])) { "Edit a copy of the plan" }
            }
            @if !active && waiting + results.count(State::Failed) > 0 { (button("/resume", "Resume")) }
        }
        @if active { (button("/stop", "Stop")) }
        @if !log.is_empty() { pre { (log[log.len().saturating_sub(LOG_LINES)..].join("\n")) } }
        @if let Some(results) = &results { (page::summary(results)) }
    };
    Ok(frame(app, name, active, body))
}
