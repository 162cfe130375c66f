//! The HTTPS client through which a CA is reached: one request to a connection, each bounded in time and size.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Request, Response, Uri};
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, RootCertStore};
use rustls_pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use crate::{lock, response};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Https {
    connector: TlsConnector,
    /// The seconds that the CA's last refusal asked for. `instant-acme`'s errors leave them out.
    retry_after: Arc<Mutex<Option<u64>>>,
}

impl Https {
    /// With no `roots`, it reads the system's. They are large and may change, so they are not kept between orders.
    pub async fn new(roots: Option<&[CertificateDer<'static>]>) -> io::Result<Self> {
        let roots = match roots {
            Some(roots) => roots.to_vec(),
            None => tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?.certs,
        };
        let mut trusted = RootCertStore::empty();
        if trusted.add_parsable_certificates(roots).0 == 0 {
            return Err(io::Error::other("no root is trusted; install ca-certificates, or set directory_ca"));
        }
        let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(trusted)
            .with_no_client_auth();
        Ok(Self { connector: Arc::new(config).into(), retry_after: Arc::default() })
    }

    pub fn retry_after(&self) -> Option<u64> {
        *lock(&self.retry_after)
    }

    async fn fetch(self, request: Request<BodyWrapper<Bytes>>, within: Duration) -> Result<BytesResponse, Error> {
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let fail = |problem: String| Error::Other(format!("{server}: {problem}").into());
        let (mut parts, body) = match tokio::time::timeout(within, self.exchange(request)).await {
            Ok(response) => response.map_err(|error| fail(error.to_string()))?.into_parts(),
            Err(_) => return Err(fail(format!("no answer within {within:?}"))),
        };
        let retry_after = parts.headers.remove(RETRY_AFTER).and_then(|value| seconds(&value));
        // Put back as a number that cannot overflow the clock which `instant-acme` adds it to.
        parts.headers.extend(retry_after.map(|seconds| (RETRY_AFTER, seconds.into())));
        if !parts.status.is_success() {
            *lock(&self.retry_after) = retry_after.map(u64::from);
            // A load balancer's page, say, which would be reported as bad JSON.
            if !body.trim_ascii_start().starts_with(b"{") {
                return Err(fail(format!("the answer is HTTP {}", parts.status)));
            }
        }
        Ok(BytesResponse { parts, body: Box::new(Bytes::from(body)) })
    }

    async fn exchange(&self, request: Request<BodyWrapper<Bytes>>) -> io::Result<Response<Vec<u8>>> {
        let (request, body) = request.into_parts();
        let Ok(body) = body.collect().await.map(|body| body.to_bytes());
        let (host, port) = server(&request.uri)?;
        let mut head = format!(
            "{} {} HTTP/1.1\r\nHost: {}\r\nUser-Agent: plait/{} instant-acme\r\nConnection: close\r\n",
            request.method,
            target(&request.uri),
            request.uri.authority().map_or(host, |authority| authority.as_str()),
            env!("CARGO_PKG_VERSION"),
        );
        if let Some(kind) = request.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()) {
            head += &format!("Content-Type: {kind}\r\nContent-Length: {}\r\n", body.len());
        }

        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let socket = plait_sys::happy_eyeballs::connect(request.uri.host().unwrap_or(host), port).await?;
        let mut stream = self.connector.connect(name, socket).await?;
        stream.write_all(&[head.as_bytes(), b"\r\n", &body].concat()).await?;
        stream.flush().await?;
        let mut received = Vec::with_capacity(8 << 10);
        loop {
            let has_ended = stream.read_buf(&mut received).await? == 0;
            let parsed = response::parse(&received, request.method == Method::HEAD, has_ended);
            if let Some(response) = parsed.map_err(io::Error::other)? {
                return Ok(response);
            }
        }
    }
}

impl HttpClient for Https {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        Box::pin(self.clone().fetch(request, REQUEST_TIMEOUT))
    }
}

/// The host, without brackets, and the port. RFC 8555, section 6.1, allows only HTTPS.
pub fn server(url: &Uri) -> io::Result<(&str, u16)> {
    let authority = url.authority().filter(|_| url.scheme_str() == Some("https"));
    let server = authority.and_then(|authority| {
        let port = match authority.as_str().strip_prefix(authority.host())? {
            "" => 443,
            port => port.strip_prefix(':')?.parse().ok()?,
        };
        Some((authority.host().trim_matches(['[', ']']), port))
    });
    server.filter(|(host, _)| !host.is_empty()).ok_or_else(|| io::Error::other("the URL is not plain https"))
}

pub fn target(url: &Uri) -> String {
    url.query().map_or_else(|| url.path().to_owned(), |query| format!("{}?{query}", url.path()))
}

/// RFC 9110, section 10.2.3.
fn seconds(retry_after: &HeaderValue) -> Option<u32> {
    let text = retry_after.to_str().ok()?;
    let until = || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let seconds = text.parse::<u64>().ok().or_else(|| Some(until()?.as_secs()))?;
    Some(seconds.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_that_never_answers_is_given_up() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let root = rcgen::generate_simple_self_signed(["ca.test".into()]).unwrap().cert.into();
        let request = Request::get(format!("https://{}/", silent.local_addr().unwrap())).body(BodyWrapper::default());
        let fetched = Https::new(Some(&[root])).await.unwrap().fetch(request.unwrap(), Duration::from_millis(10)).await;
        assert!(fetched.err().unwrap().to_string().ends_with("no answer within 10ms"));
    }

    #[test]
    fn retry_after_is_a_date_or_a_bounded_number() {
        let read = |text: &str| seconds(&text.parse().unwrap());
        let texts =
            ["120", "18446744073709551615", "Fri, 31 Dec 1999 23:59:59 GMT", "Fri, 31 Dec 9999 23:59:59 GMT", "soon"];
        assert_eq!(texts.map(read), [Some(120), Some(u32::MAX), Some(0), Some(u32::MAX), None]);
    }
}
