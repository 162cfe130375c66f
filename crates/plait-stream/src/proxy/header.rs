//! The PROXY protocol's header, as HAProxy's proxy-protocol.txt defines it.

use std::net::{IpAddr, SocketAddr};

use rustls::ProtocolVersion;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::ProxyProtocol;
use super::certificates::common_name;
use super::handshake::Established;
use super::tls_config::iana_name;

/// The signature, then version 2 and the command PROXY.
const V2_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21";
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;

const ALPN: u8 = 0x01;
const AUTHORITY: u8 = 0x02;
const SSL: u8 = 0x20;
const SSL_VERSION: u8 = 0x21;
const SSL_COMMON_NAME: u8 = 0x22;
const SSL_CIPHER: u8 = 0x23;

const CLIENT_SSL: u8 = 0x01;
const CLIENT_CERT_CONNECTION: u8 = 0x02;
const CLIENT_CERT_SESSION: u8 = 0x04;

/// X.509 allows 64 characters. A longer name is left out, since cutting it could turn it into somebody else's.
const MAX_COMMON_NAME: usize = 256;

pub fn encode(version: ProxyProtocol, from: SocketAddr, to: SocketAddr, client: &Established) -> Vec<u8> {
    match version {
        ProxyProtocol::V1 => v1(from, to),
        ProxyProtocol::V2 => v2(from, to, &[]),
        ProxyProtocol::V2Tls => v2(from, to, &tls_fields(client)),
    }
}

fn v1(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let (source, destination) = (from.ip().to_canonical(), to.ip().to_canonical());
    let family = if source.is_ipv4() { "TCP4" } else { "TCP6" };
    format!("PROXY {family} {source} {destination} {} {}\r\n", from.port(), to.port()).into_bytes()
}

fn v2(from: SocketAddr, to: SocketAddr, fields: &[u8]) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if from.ip().to_canonical().is_ipv4() { TCP_OVER_IPV4 } else { TCP_OVER_IPV6 };
    let body = [&octets(from), &octets(to), &from.port().to_be_bytes()[..], &to.port().to_be_bytes(), fields].concat();
    [V2_START, &field(family, &body)].concat()
}

fn tls_fields(established: &Established) -> Vec<u8> {
    let (tls, server_name) = (established.tls(), established.server_name.as_deref());
    let client = tls.peer_certificates().and_then(<[_]>::first);
    let flags = match (client, tls.handshake_kind()) {
        (None, _) => CLIENT_SSL,
        (Some(_), Some(rustls::HandshakeKind::Resumed)) => CLIENT_SSL | CLIENT_CERT_SESSION,
        (Some(_), _) => CLIENT_SSL | CLIENT_CERT_SESSION | CLIENT_CERT_CONNECTION,
    };
    // The last four bytes are zero only if the client showed a certificate and it was verified.
    let mut ssl = vec![flags, 0, 0, 0, client.is_none().into()];
    let version = if tls.protocol_version() == Some(ProtocolVersion::TLSv1_3) { b"TLSv1.3" } else { b"TLSv1.2" };
    ssl.extend(field(SSL_VERSION, version));
    if let Some((_, certificate)) = client.and_then(|der| X509Certificate::from_der(der).ok())
        && let Some(name) = common_name(&certificate).filter(|name| name.len() <= MAX_COMMON_NAME)
    {
        ssl.extend(field(SSL_COMMON_NAME, name.as_bytes()));
    }
    ssl.extend(tls.negotiated_cipher_suite().iter().flat_map(|suite| field(SSL_CIPHER, iana_name(suite).as_bytes())));

    let known = [(ALPN, tls.alpn_protocol()), (AUTHORITY, server_name.map(str::as_bytes)), (SSL, Some(&ssl))];
    known.into_iter().filter_map(|(kind, value)| Some(field(kind, value?))).flatten().collect()
}

/// Every value here is far shorter than 64 KiB.
fn field(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> SocketAddr {
        text.parse().unwrap()
    }

    #[test]
    fn an_ipv4_client_of_a_dual_stack_listener_is_shown_as_ipv4() {
        let (from, to) = (address("[::ffff:192.0.2.1]:258"), address("[::ffff:192.0.2.2]:443"));
        assert_eq!(v1(from, to), b"PROXY TCP4 192.0.2.1 192.0.2.2 258 443\r\n");
        assert_eq!(
            v2(from, to, &[]),
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\x01\x02\x01\xbb"
        );
    }

    #[test]
    fn ipv6_has_its_own_family_and_length() {
        let (from, to) = (address("[2001:db8::1]:258"), address("[::1]:443"));
        assert_eq!(v1(from, to), b"PROXY TCP6 2001:db8::1 ::1 258 443\r\n");
        let header = v2(from, to, &[]);
        assert_eq!((&header[13..20], header.len()), (&b"\x21\0\x24\x20\x01\x0d\xb8"[..], 52));
    }
}
