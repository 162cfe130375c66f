//! What surrounds every page: the links, and the policy that allows one script.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, PreEscaped, html};

use super::app::App;
use crate::report::html as page;

const FOLLOW: &str = include_str!("follow.js");

pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = BASE64_STANDARD.encode(digest(&SHA256, FOLLOW.as_bytes()));
    format!("{}; connect-src 'self'; script-src 'sha256-{hash}'", page::POLICY)
});

/// `runs` are those that the page is about.
pub fn frame(app: &App, title: &str, runs: &[&str], body: Markup) -> Markup {
    let body = html! {
        header { nav {
            strong { "plait-bench" }
            a href=(app.link("/", &[])) { "Runs" }
            a href=(app.link("/compose", &[])) { "New plan" }
            @for name in runs { a href=(app.link("/run", &[("name", name)])) { (name) } }
        } }
        main { (body) }
    };
    page::page_under(&POLICY, &format!("{title} · plait-bench"), body)
}

/// A part of a page that keeps itself up to date while something is `running`.
pub fn live(running: bool, part: Markup) -> Markup {
    html! {
        p #lost.notice.bad hidden { "The server does not answer, so this may be out of date. If it was restarted, open its new address." }
        div #live data-running[running] { (part) }
        @if running {
            noscript { p { a href="" { "Refresh" } } }
            script { (PreEscaped(FOLLOW)) }
        }
    }
}
