//! Who may ask: someone who has the secret, reached us by an address, and was not sent by another site's page.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use maud::html;
use url::{Host, Url};

use super::app::{App, MAX_FORM, TOKEN, show};
use super::frame::POLICY;
use crate::report::html as page;

const NO_SECRET: &str =
    "Open the whole address that `plait-bench serve` printed; it holds a secret that is new at each start.";

pub async fn admit(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let mut response = match refusal(request.headers(), request.uri().query().unwrap_or_default(), &app.token) {
        Some(NO_SECRET) => hand_back(request).await,
        Some(reason) => (StatusCode::FORBIDDEN, reason).into_response(),
        None => next.run(request).await,
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With no-referrer, a browser would send our own forms from the origin "null".
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// A form from before a restart is refused, but what was typed in it is shown. The page has no link, and so no secret.
async fn hand_back(request: Request) -> Response {
    let form = axum::body::to_bytes(request.into_body(), MAX_FORM).await.unwrap_or_default();
    let typed = url::form_urlencoded::parse(&form)
        .filter(|(name, value)| !value.is_empty() && !["do", "form", "name"].contains(&&**name));
    let (plan, entries): (Vec<_>, Vec<_>) = typed.partition(|(name, _)| name == "plan");
    let body = html! {
        h1 { "Nothing was done" }
        p.notice.bad { (NO_SECRET) }
        @if let Some((_, plan)) = plan.first() {
            p { "This is the plan that was sent, for you to copy." }
            textarea #plan readonly aria-label="The plan" rows="20" { "\n" (plan) }
            table.facts { @for (name, value) in &entries { tr { th { (name) } td { (value) } } } }
        }
    };
    (StatusCode::FORBIDDEN, show(page::page("Refused", body))).into_response()
}

fn refusal(headers: &HeaderMap, query: &str, token: &str) -> Option<&'static str> {
    let own = format!("http://{}", headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default());
    // Any name but localhost may be another site's, rebound to this address. Any port will do, for `ssh -L`.
    let by_address = Url::parse(&own).is_ok_and(|url| {
        url.username().is_empty()
            && matches!(url.host(), Some(Host::Ipv4(_) | Host::Ipv6(_) | Host::Domain("localhost")))
    });
    let given = url::form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == TOKEN).unwrap_or_default().1;
    if !by_address {
        Some("Reach this page by its address or as localhost, not by another name.\n")
    } else if headers.get_all(header::ORIGIN).iter().any(|origin| *origin != own) {
        Some("This request came from another site's page.\n")
    } else if aws_lc_rs::constant_time::verify_slices_are_equal(given.as_bytes(), token.as_bytes()).is_err() {
        Some(NO_SECRET)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(host: &str, origin: Option<&str>, query: &str) -> bool {
        let origin = origin.map(|origin| (header::ORIGIN, origin.parse().unwrap()));
        let headers = [(header::HOST, host.parse().unwrap())].into_iter().chain(origin).collect();
        refusal(&headers, query, "secret").is_none()
    }

    #[test]
    fn all_three_must_hold() {
        assert!(admitted("127.0.0.1:9744", None, "a=b&token=secret"));
        assert!(admitted("localhost:8000", Some("http://localhost:8000"), "token=secret"));
        assert!(admitted("[::1]:9744", None, "token=secret"));
        for query in ["", "token=", "token=secre", "token=secrets", "xtoken=secret"] {
            assert!(!admitted("127.0.0.1:9744", None, query), "{query}");
        }
        for host in ["", "other.test:9744", "127.0.0.1.other.test", "localhost.other.test", "other.test@127.0.0.1"] {
            assert!(!admitted(host, None, "token=secret"), "{host}");
        }
        for origin in ["null", "http://other.test", "http://127.0.0.1:9745", "https://127.0.0.1:9744"] {
            assert!(!admitted("127.0.0.1:9744", Some(origin), "token=secret"), "{origin}");
        }
    }
}
