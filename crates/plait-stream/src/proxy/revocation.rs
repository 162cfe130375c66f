//! Checks clients against every revocation list of their issuers (RFC 5280, section 6.3).
//!
//! rustls consults only the first list that bears an issuer's name, and only for the client's own certificate. So it is
//! left to check that a signed and current list covers the client, and the serial numbers are looked up here.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::server::ClientCertVerifierBuilder;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use rustls_pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use x509_parser::oid_registry::OID_X509_EXT_ISSUER_DISTRIBUTION_POINT;
use x509_parser::prelude::{
    CertificateRevocationList, FromDer, ParsedExtension, X509Certificate, X509Extension, X509Name,
};

/// The largest public lists have about half of this.
pub const MAX_FILE_LEN: u64 = 256 << 20;

#[derive(Debug)]
pub struct RevocationVerifier {
    /// Never empty. The issuer whose lists last longest comes first.
    issuers: Vec<IssuerLists>,
    /// Those of `client_ca` that a list names. A client need not send these, so their certificates are not seen.
    revoked_authorities: Vec<Issuer>,
}

#[derive(Debug)]
struct IssuerLists {
    issuer: Issuer,
    /// From all of its lists, superseded or not.
    revoked: HashSet<Vec<u8>>,
    /// When the first of its distribution points is left with no current list, in Unix time.
    expires: i64,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// An authority keeps its name when it changes its key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Issuer {
    name: Vec<u8>,
    key_id: Option<Vec<u8>>,
}

impl RevocationVerifier {
    /// `builder` trusts `authorities`, and there is at least one list.
    pub fn new(
        builder: &ClientCertVerifierBuilder,
        authorities: &[CertificateDer<'_>],
        lists: &[CertificateRevocationListDer<'static>],
    ) -> Result<Self, String> {
        let mut by_issuer = HashMap::<_, Vec<_>>::new();
        for (index, der) in lists.iter().enumerate() {
            let (_, list) = CertificateRevocationList::from_der(der)
                .map_err(|error| format!("revocation list {} is damaged: {error}", index + 1))?;
            by_issuer.entry(Issuer::named_by(list.issuer(), list.extensions())).or_default().push((list, der));
        }
        let issuers = by_issuer.into_iter().map(|(issuer, lists)| IssuerLists::new(builder, issuer, lists));
        let mut verifier = Self { issuers: issuers.collect::<Result<_, _>>()?, revoked_authorities: Vec::new() };
        verifier.issuers.sort_by_key(|lists| std::cmp::Reverse(lists.expires));

        let authorities = authorities.iter().filter_map(|der| Some(X509Certificate::from_der(der).ok()?.1));
        let (revoked, sound): (Vec<_>, Vec<_>) = authorities.partition(|authority| verifier.is_revoked(authority));
        // An authority may have been certified again with the same key.
        let sound: HashSet<_> = sound.iter().map(Issuer::subject_of).collect();
        verifier.revoked_authorities =
            revoked.iter().map(Issuer::subject_of).filter(|authority| !sound.contains(authority)).collect();
        Ok(verifier)
    }

    /// When the first clients are refused for want of a current list, in Unix time.
    pub fn expires(&self) -> i64 {
        self.issuers.iter().map(|lists| lists.expires).min().unwrap_or(i64::MAX)
    }

    fn lists_for(&self, certificate: &X509Certificate<'_>) -> impl Iterator<Item = &IssuerLists> {
        let issuer = Issuer::named_by(certificate.issuer(), certificate.extensions());
        self.issuers.iter().filter(move |lists| lists.issuer.matches(&issuer))
    }

    fn is_revoked(&self, certificate: &X509Certificate<'_>) -> bool {
        let issuer = Issuer::named_by(certificate.issuer(), certificate.extensions());
        self.revoked_authorities.iter().any(|revoked| revoked.matches(&issuer))
            || self.lists_for(certificate).any(|lists| lists.revoked.contains(certificate.raw_serial()))
    }

    /// For what does not depend on the lists.
    fn any(&self) -> &dyn ClientCertVerifier {
        &*self.issuers[0].verifier
    }
}

impl ClientCertVerifier for RevocationVerifier {
    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let client = parse(end_entity)?;
        let lists = self.lists_for(&client).next().ok_or(CertificateError::UnknownRevocationStatus)?;
        let verified = lists.verifier.verify_client_cert(end_entity, intermediates, now)?;
        if self.is_revoked(&client) {
            return Err(CertificateError::Revoked.into());
        }
        for intermediate in intermediates {
            let intermediate = parse(intermediate)?;
            if self.is_revoked(&intermediate) {
                return Err(CertificateError::Revoked.into());
            }
            if self.lists_for(&intermediate).next().is_some_and(|lists| lists.expires <= now.as_secs() as i64) {
                return Err(CertificateError::ExpiredRevocationList.into());
            }
        }
        Ok(verified)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.any().root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.any().verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.any().verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.any().supported_verify_schemes()
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, CertificateError> {
    X509Certificate::from_der(der).map(|(_, certificate)| certificate).map_err(|_| CertificateError::BadEncoding)
}

impl IssuerLists {
    fn new(
        builder: &ClientCertVerifierBuilder,
        issuer: Issuer,
        mut lists: Vec<(CertificateRevocationList<'_>, &CertificateRevocationListDer<'static>)>,
    ) -> Result<Self, String> {
        let next_update = |list: &CertificateRevocationList<'_>| list.next_update().map_or(0, |time| time.timestamp());
        lists.sort_by_key(|(list, _)| std::cmp::Reverse(next_update(list)));
        let (mut revoked, mut by_scope) = (HashSet::new(), HashMap::new());
        for (list, _) in &lists {
            revoked.extend(list.iter_revoked_certificates().map(|entry| entry.raw_serial().to_vec()));
            let scope = list.tbs_cert_list.find_extension(&OID_X509_EXT_ISSUER_DISTRIBUTION_POINT);
            by_scope.entry(scope.map(|extension| extension.value)).or_insert(next_update(list));
        }
        let expires = by_scope.into_values().min().unwrap_or(0);
        let builder = builder.clone().with_crls(lists.iter().map(|&(_, der)| der.clone()));
        let verifier = builder.only_check_end_entity_revocation().enforce_revocation_expiration().build();
        Ok(Self { issuer, revoked, expires, verifier: verifier.map_err(|error| error.to_string())? })
    }
}

impl Issuer {
    /// The issuer of a certificate or of a list.
    fn named_by(name: &X509Name<'_>, extensions: &[X509Extension<'_>]) -> Self {
        let key_id = extensions.iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(authority) => Some(authority.key_identifier.as_ref()?.0.to_vec()),
            _ => None,
        });
        Self { name: name.as_raw().to_vec(), key_id }
    }

    fn subject_of(authority: &X509Certificate<'_>) -> Self {
        let key_id = authority.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(key_id) => Some(key_id.0.to_vec()),
            _ => None,
        });
        Self { name: authority.subject().as_raw().to_vec(), key_id }
    }

    fn matches(&self, other: &Self) -> bool {
        self.name == other.name && self.key_id.as_ref().zip(other.key_id.as_ref()).is_none_or(|(one, two)| one == two)
    }
}
