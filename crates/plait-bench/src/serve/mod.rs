//! `serve`: forms and links, which need no script. A plan runs commands, so every request must pass the [`guard`].

mod app;
mod compose;
mod edit;
mod frame;
mod guard;
mod pages;
mod runs;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{DefaultBodyLimit, Form, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use maud::html;
use tokio::signal::unix::{SignalKind, signal};

use crate::analyse::compare::SideBySide;
use crate::message::say;
use crate::report::{self, html as page};
use app::{App, Fields, MAX_FORM, show};
use frame::frame;
use runs::Runs;

pub fn run(folder: &Path, listen: SocketAddr) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut secret = [0; 16];
    aws_lc_rs::rand::fill(&mut secret)?;
    let app = Arc::new(App { token: hex::encode(secret), runs: Runs::new(folder) });
    let served = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(&app, listen));
    app.runs.stop_and_wait();
    served
}

async fn serve(app: &Arc<App>, listen: SocketAddr) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = (!ignores_hangup()).then(|| signal(SignalKind::hangup())).transpose()?;
    if !listen.ip().is_loopback() {
        eprintln!("warning: this is plain HTTP, and whoever sees the address can run commands here; prefer `ssh -L`");
    }
    say(&format!("http://{}{}", listener.local_addr()?, app.link("/", &[])));

    type Handler = fn(&App, &Fields) -> Result<Response>;
    let view = |handler: Handler| get(move |State(app), Query(fields)| answer(app, fields, handler));
    let action = |handler: Handler| post(move |State(app), Form(fields)| answer(app, fields, handler));
    let router = Router::new()
        .route("/", view(|app, _| Ok(show(pages::home(app)))))
        .route("/compose", view(compose::open).merge(action(compose::submit)))
        .route("/run", view(|app, fields| pages::run(app, fields.get("name")).map(show)))
        .route("/report", view(show_report))
        .route("/report.html", view(save_report))
        .route("/results.csv", view(save_table))
        .route("/compare", view(compare))
        .route("/stop", action(stop))
        .route("/resume", action(resume))
        .fallback(view(|_, _| anyhow::bail!("there is no such page")))
        .layer(DefaultBodyLimit::max(MAX_FORM))
        .layer(axum::middleware::from_fn_with_state(Arc::clone(app), guard::admit))
        .with_state(Arc::clone(app));
    tokio::select! {
        outcome = axum::serve(listener, router) => outcome?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        Some(()) = async { hangup.as_mut()?.recv().await } => {}
    }
    Ok(())
}

/// As under nohup. A handler would undo that.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals & 1 == 1)
}

/// Handlers read files and databases, so they run off the thread that accepts.
async fn answer(
    app: Arc<App>,
    fields: Vec<(String, String)>,
    handler: fn(&App, &Fields) -> Result<Response>,
) -> Response {
    let work = move || {
        handler(&app, &Fields(fields)).unwrap_or_else(|error| {
            let body = html! { h1 { "That did not work" } pre.notice.bad { (format!("{error:#}")) } };
            (StatusCode::BAD_REQUEST, show(frame(&app, "Error", &[], body))).into_response()
        })
    };
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

/// From the database, since the file in the run's folder may be older.
fn show_report(app: &App, fields: &Fields) -> Result<Response> {
    let name = fields.get("name");
    let results = app.runs.store(name)?.results()?;
    Ok(show(frame(app, &results.outline.title, &[name], page::report(&results, &report::pictures(&results)?))))
}

/// Without links, which hold the secret.
fn save_report(app: &App, fields: &Fields) -> Result<Response> {
    let results = app.runs.store(fields.get("name"))?.results()?;
    let text = page::page(&results.outline.title, page::report(&results, &report::pictures(&results)?)).into_string();
    Ok(attachment(fields.get("name"), report::PAGE, "text/html", text.into_bytes()))
}

fn save_table(app: &App, fields: &Fields) -> Result<Response> {
    let table = report::spreadsheet::csv(&app.runs.store(fields.get("name"))?.results()?)?;
    Ok(attachment(fields.get("name"), report::TABLE, "text/csv", table))
}

/// The file's name is encoded as RFC 8187 says.
fn attachment(run: &str, file: &str, kind: &str, content: Vec<u8>) -> Response {
    let stem: String = url::form_urlencoded::byte_serialize(report::file_stem(run).as_bytes()).collect();
    let disposition = format!("attachment; filename*=UTF-8''{stem}-{file}");
    ([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8")), (header::CONTENT_DISPOSITION, disposition)], content)
        .into_response()
}

fn compare(app: &App, fields: &Fields) -> Result<Response> {
    let names = ["first", "second"].map(|field| fields.get(field).to_owned());
    let (first, second) = (app.runs.store(&names[0])?.results()?, app.runs.store(&names[1])?.results()?);
    let body = page::comparison(&SideBySide::new(&first, &second, !fields.get("all").is_empty()), &names);
    Ok(show(frame(app, "Compare", &[&names[0], &names[1]], body)))
}

fn stop(app: &App, fields: &Fields) -> Result<Response> {
    app.runs.stop(fields.get("name"));
    Ok(app.go_to_run(fields.get("name")))
}

fn resume(app: &App, fields: &Fields) -> Result<Response> {
    app.runs.resume(fields.get("name"))?;
    Ok(app.go_to_run(fields.get("name")))
}
