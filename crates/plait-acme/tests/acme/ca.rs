//! A CA that asks for no proof, and whose answers a test may replace.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{CertificateParams, CertificateSigningRequestParams, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls_pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

pub struct Ca {
    url: String,
    pub root: CertificateDer<'static>,
    pub books: Mutex<Books>,
}

#[derive(Default)]
pub struct Books {
    /// Whole responses, by the first part of the path.
    pub replaced: HashMap<&'static str, String>,
    pub lifetime: Duration,
    pub orders: Vec<Value>,
    chain: Option<String>,
}

impl Ca {
    pub async fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor =
            TlsAcceptor::from(Arc::new(config.with_single_cert(vec![own.cert.der().clone()], key.into()).unwrap()));
        let books = Books { lifetime: Duration::days(90), ..Books::default() }.into();
        let ca =
            Arc::new(Self { url: format!("https://{}", listener.local_addr().unwrap()), root: own.cert.into(), books });
        let serving = ca.clone();
        tokio::spawn(async move {
            loop {
                let _ = serving.serve(&acceptor, listener.accept().await.unwrap().0).await;
            }
        });
        ca
    }

    pub fn directory(&self) -> String {
        format!("{}/directory", self.url)
    }

    pub fn orders(&self) -> usize {
        self.books.lock().unwrap().orders.len()
    }

    pub fn replace(&self, page: &'static str, status_and_headers: &str, body: &str) {
        self.books.lock().unwrap().replaced.insert(page, response(status_and_headers, body));
    }

    async fn serve(&self, acceptor: &TlsAcceptor, client: TcpStream) -> std::io::Result<()> {
        let (mut stream, mut head) = (BufReader::new(acceptor.accept(client).await?), String::new());
        while stream.read_line(&mut head).await? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await?;
        let signed: Value = serde_json::from_slice(&body).unwrap_or_default();
        let payload = serde_json::from_slice(&decode(&signed["payload"])).unwrap_or_default();
        let answer = self.answer(head.split([' ', '/']).nth(2).unwrap_or_default(), payload);
        stream.write_all(answer.as_bytes()).await?;
        stream.shutdown().await
    }

    fn answer(&self, page: &str, payload: Value) -> String {
        let (mut books, at) = (self.books.lock().unwrap(), |page| format!("{}/{page}", self.url));
        match page {
            "new-order" => {
                books.orders.push(payload);
                books.chain = None;
            }
            "finalize" => books.chain = Some(issue(&decode(&payload["csr"]), books.lifetime)),
            _ => {}
        }
        let body = match page {
            _ if books.replaced.contains_key(page) => return books.replaced[page].clone(),
            "directory" => json!({
                "newNonce": at("nonce"), "newAccount": at("account"), "newOrder": at("new-order"), "renewalInfo": at("advice"),
            }),
            "new-order" | "order" | "finalize" => json!({
                "status": if books.chain.is_some() { "valid" } else { "ready" },
                "authorizations": [], "finalize": at("finalize"), "certificate": at("chain"),
                "replaces": books.orders.last().unwrap()["replaces"],
            }),
            "chain" => return response("200 OK", books.chain.as_ref().unwrap()),
            _ => json!({}),
        };
        response(&format!("200 OK\r\nLocation: {}", at("order")), &body.to_string())
    }
}

fn response(status_and_headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status_and_headers}\r\nReplay-Nonce: n\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn decode(text: &Value) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text.as_str().unwrap_or_default()).unwrap()
}

fn issue(request: &[u8], lifetime: Duration) -> String {
    let mut request = CertificateSigningRequestParams::from_der(&request.into()).unwrap();
    let now = OffsetDateTime::now_utc();
    (request.params.not_before, request.params.not_after) = (now, now + lifetime);
    request.params.use_authority_key_identifier_extension = true;
    request.signed_by(&Issuer::new(CertificateParams::default(), KeyPair::generate().unwrap())).unwrap().pem()
}
