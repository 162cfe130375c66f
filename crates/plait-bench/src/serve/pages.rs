//! The list of runs, and the page that follows one.

use anyhow::Result;
use maud::{Markup, html};

use super::app::{App, TOKEN};
use super::frame::{frame, live};
use crate::analyse::words;
use crate::plan::{self, Overrides, Plan};
use crate::report::{html as page, terminal};
use crate::store::{State, Store};

const LOG_LINES: usize = 12;

/// What the list says of a run.
struct Brief {
    title: String,
    started: String,
    counts: String,
    waiting: usize,
    failed: usize,
}

pub fn home(app: &App) -> Markup {
    let names = app.runs.names();
    let mut runs: Vec<_> = names.iter().map(|name| (name, app.runs.is_running(name), brief(app, name))).collect();
    runs.sort_by_key(|(_, _, brief)| std::cmp::Reverse(brief.as_ref().map(|brief| brief.started.clone()).ok()));
    let list = html! {
        div.wide { table #runs {
            tr { th { "Run" } th { "State" } th { "Plan" } th { "Started" } th { "Cases" } }
            @for (name, running, brief) in &runs {
                @let (class, state) = state(*running, brief);
                tr {
                    td { a href=(app.link("/run", &[("name", name)])) { (name) } }
                    td { span class={ "badge " (class) } { (state) } }
                    @if let Ok(brief) = brief { td { (brief.title) } td { (brief.started) } td { (brief.counts) } }
                    @else { td colspan="3" {} }
                }
            }
        } }
    };
    let body = html! {
        h1 { "Runs" }
        @if names.is_empty() {
            p { "There are none in this folder yet. " a href=(app.link("/compose", &[])) { "Compose a plan" } "." }
        } @else {
            (live(runs.iter().any(|(_, running, _)| *running), list))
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
        table.facts { @for (name, text) in plan::BUILT_IN { tr {
            th { a href=(app.link("/compose", &[("built_in", name)])) { (name) } }
            td { @if let Ok(plan) = Plan::parse(text, name, &Overrides::default()) { (plan.outline.title) } }
        } } }
    };
    frame(app, "Runs", &[], body)
}

pub fn run(app: &App, name: &str) -> Result<Markup> {
    let has_store = Store::exists(&app.runs.path(name)?);
    // Before the results are read, so that a page that stops following shows the last of them.
    let (ours, running) = (app.runs.is_active(name), app.runs.is_running(name));
    let results = app.runs.store(name).and_then(|store| store.results());
    let brief = match &results {
        Ok(_) => brief(app, name),
        Err(error) => Err(anyhow::anyhow!("{error:#}")),
    };
    let (class, state) = state(running, &brief);
    let log = app.runs.log(name).unwrap_or_default();
    let log: Vec<_> = log.lines().collect();
    let link = |path| app.link(path, &[("name", name)]);
    let button = |path, label: &str| {
        html! {
            form id={ (label.to_lowercase()) "-form" } method="post" action=(app.link(path, &[])) {
                input type="hidden" name="name" value=(name);
                button id=(label.to_lowercase()) { (label) }
            }
        }
    };
    // Each part keeps its place from one update to the next. Stop and Resume lie apart, for whoever clicks twice.
    let body = html! {
        h1 { (results.as_ref().map_or(name, |results| results.outline.title.as_str())) }
        p role="status" {
            span #state class={ "badge " (class) } { (state) } " "
            span #counts { @if let Ok(brief) = &brief { (brief.counts) } }
            @if running && !ours { ". It was not started from this page, and cannot be stopped here." }
        }
        div { @match &results {
            Ok(results) => {
                progress aria-label="Cases" max=(results.records.len()) value=(results.records.len() - results.count(State::Waiting)) {}
                nav {
                    a #report href=(link("/report")) { @if running { "Report so far" } @else { "Report" } }
                    a href=(link("/report.html")) { "Save the report" }
                    a href=(link("/results.csv")) { "results.csv" }
                    a #copy href=(app.link("/compose", &[("run", name)])) { "Edit a copy of the plan" }
                }
            }
            Err(_) if running => {}
            Err(_) if !has_store => { p #error.notice.bad { "It ended before it stored anything." } }
            Err(error) => { p #error.notice.bad { "Its results cannot be read: " (format!("{error:#}")) } }
        } }
        div.actions {
            div { @if ours { (button("/stop", "Stop")) } }
            div { @if !running && brief.as_ref().is_ok_and(|brief| brief.waiting + brief.failed > 0) { (button("/resume", "Resume")) } }
        }
        div #findings { @if let Ok(results) = &results { (page::summary(results)) } }
        @if !log.is_empty() { h2 { "Log" } pre #log { (log[log.len().saturating_sub(LOG_LINES)..].join("\n")) } }
    };
    Ok(frame(app, name, &[name], live(running, body)))
}

fn brief(app: &App, name: &str) -> Result<Brief> {
    let store = app.runs.store(name)?;
    Ok(Brief {
        title: store.outline()?.title,
        started: words::moment(&store.started()?),
        counts: terminal::state_counts(|state| store.count(state).unwrap_or_default()),
        waiting: store.count(State::Waiting)?,
        failed: store.count(State::Failed)?,
    })
}

/// A class for the style sheet, and a word for the reader.
fn state(running: bool, brief: &Result<Brief>) -> (&'static str, &'static str) {
    match brief {
        _ if running => ("busy", "Running"),
        Err(_) => ("bad", "Unreadable"),
        Ok(Brief { waiting: 1.., .. }) => ("faint", "Stopped"),
        Ok(Brief { failed: 1.., .. }) => ("bad", "Finished with failures"),
        Ok(_) => ("good", "Finished"),
    }
}
