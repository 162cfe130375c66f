//! What every handler works with.

use axum::response::{Html, IntoResponse, Redirect, Response};
use maud::Markup;

use super::runs::Runs;

/// The field of a query that holds the secret.
pub const TOKEN: &str = "token";

/// The most that a form may hold, in bytes as sent.
pub const MAX_FORM: usize = 2 << 20;

pub struct App {
    pub token: String,
    pub runs: Runs,
}

/// A form's or a query's fields, in order. A name may repeat.
#[derive(Default)]
pub struct Fields(pub Vec<(String, String)>);

pub fn show(page: Markup) -> Response {
    Html(page.into_string()).into_response()
}

impl App {
    /// Every link carries the secret. A cookie would also be sent to every other port of this host.
    pub fn link(&self, path: &str, fields: &[(&str, &str)]) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        format!("{path}?{}", query.extend_pairs(fields).append_pair(TOKEN, &self.token).finish())
    }

    pub fn go_to_run(&self, name: &str) -> Response {
        Redirect::to(&self.link("/run", &[("name", name)])).into_response()
    }
}

impl Fields {
    /// Empties the fields whose entries are now in the plan.
    pub fn forget(&mut self, used: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| !used(name));
    }

    /// Empty if the field is absent.
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}
