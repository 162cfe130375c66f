//! The TLS proxy.

mod settings;

pub use settings::{Backend, CertificateFiles, ProxyProtocol, Settings, TlsVersion};
