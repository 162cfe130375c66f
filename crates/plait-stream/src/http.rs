//! Answers `GET /metrics` and `GET /healthz`, one request to a connection.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

/// Past this, the oldest connection makes room, so idle clients cannot keep a scraper out.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// What is being watched.
pub trait Monitored: Send + Sync + 'static {
    /// The metrics as OpenMetrics text.
    fn metrics(&self) -> impl Future<Output = String> + Send;

    /// `Err` gives the reason for a 503.
    fn health(&self) -> impl Future<Output = Result<(), String>> + Send;
}

/// Serves until the future is dropped.
pub async fn serve<M: Monitored>(listener: TcpListener, monitored: Arc<M>) {
    let mut open = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let (client, _) = crate::net::accept(|| listener.accept()).await;
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front();
        }
        let monitored = monitored.clone();
        open.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Ok(Err(error)) = timeout(REQUEST_TIMEOUT, answer(client, &*monitored)).await {
                tracing::debug!(%error, "a request for metrics failed");
            }
        })));
    }
}

async fn answer(mut client: TcpStream, monitored: &impl Monitored) -> io::Result<()> {
    let mut received = Vec::with_capacity(1024);
    let request = loop {
        if client.read_buf(&mut received).await? == 0 {
            return Ok(());
        }
        if let Some(request) = Request::parse(&received) {
            break request;
        }
    };
    let (status, kind, body) = match request.page {
        Page::Metrics => ("200 OK", OPEN_METRICS, monitored.metrics().await),
        Page::Health => match monitored.health().await {
            Ok(()) => ("200 OK", PLAIN_TEXT, "ok\n".to_owned()),
            Err(reason) => ("503 Service Unavailable", PLAIN_TEXT, reason + "\n"),
        },
        Page::Refused(status) => (status, PLAIN_TEXT, "GET /metrics or /healthz\n".to_owned()),
    };
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if !request.head_only {
        response += &body;
    }
    client.write_all(response.as_bytes()).await?;
    client.shutdown().await
}

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    page: Page,
    head_only: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Page {
    Metrics,
    Health,
    Refused(&'static str),
}

impl Request {
    /// `None` while more bytes are needed.
    pub fn parse(received: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let page = match request.parse(received) {
            Ok(httparse::Status::Partial) if received.len() < MAX_REQUEST => return None,
            Ok(httparse::Status::Partial) => Page::Refused("431 Request Header Fields Too Large"),
            Err(_) => Page::Refused("400 Bad Request"),
            Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => Page::Refused("405 Method Not Allowed"),
            Ok(_) => match request.path.and_then(|path| path.split('?').next()) {
                Some("/metrics") => Page::Metrics,
                Some("/healthz") => Page::Health,
                _ => Page::Refused("404 Not Found"),
            },
        };
        Some(Self { page, head_only: request.method == Some("HEAD") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unwell;

    impl Monitored for Unwell {
        async fn metrics(&self) -> String {
            "up 1\n# EOF\n".into()
        }

        async fn health(&self) -> Result<(), String> {
            Err("draining".into())
        }
    }

    #[tokio::test]
    async fn each_request_gets_its_status_while_idle_clients_crowd_the_port() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, Arc::new(Unwell)));
        let mut idle = Vec::new();
        for _ in 0..MAX_CONNECTIONS + 1 {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        for (line, status, end) in [
            ("GET /metrics?a=b", "200", "# EOF\n"),
            ("HEAD /metrics", "200", "\r\n\r\n"),
            ("GET /healthz", "503", "draining\n"),
            ("GET /", "404", "/healthz\n"),
            ("PUT /metrics", "405", "/healthz\n"),
            ("\x01", "400", "/healthz\n"),
        ] {
            let (mut client, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
            client.write_all(format!("{line} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
            client.read_to_string(&mut response).await.unwrap();
            assert!(response[9..].starts_with(status) && response.ends_with(end), "{line}: {response}");
        }
    }

    #[test]
    fn a_mutated_request_never_waits_for_more_than_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut request = b"GET /metrics HTTP/1.1\r\nHost: a\r\nAccept: */*\r\n\r\n".to_vec();
            let at = random.usize(..request.len());
            request[at] = random.u8(..);
            Request::parse(&request[..random.usize(..request.len())]);
            request.resize(MAX_REQUEST, b'a');
            assert!(Request::parse(&request).is_some());
        }
    }
}
