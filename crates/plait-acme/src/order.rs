//! One talk with the CA: an order from its account to its chain (RFC 8555, section 7), or a request for advice.

use std::ops::Range;
use std::time::Duration;

use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeType, Identifier, Key, NewOrder, Order, OrderStatus,
    RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use crate::challenge::Challenges;
use crate::https::Https;
use crate::state::{Issued, KeyPem};
use crate::{Contact, Settings, Time};

/// For the CA's validation, and again for its issuing.
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(180));

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// ECDSA on P-256, for accounts and certificates alike.
pub fn new_key() -> Result<KeyPem, Error> {
    Ok(KeyPem(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_pem().into()))
}

pub fn account_key(pem: &KeyPem) -> Result<(Key, PrivatePkcs8KeyDer<'static>), Error> {
    let der = PrivatePkcs8KeyDer::from_pem_slice(pem.0.as_bytes()).map_err(|_| "the account's key is damaged")?;
    Ok((Key::from_pkcs8_der(der.clone_key())?, der))
}

/// Finds the key's account, or makes one, so a CA that has lost its books is no obstacle.
pub async fn sign_in(https: &Https, settings: &Settings, key: &KeyPem) -> Result<Account, Error> {
    let (key, der) = account_key(key)?;
    let builder = Account::builder_with_http(Box::new(https.clone()));
    let (account, _) = builder.create_from_key((key, der.into()), settings.directory.to_string()).await?;
    if !settings.contact.is_empty() {
        account.update_contacts(&settings.contact.iter().map(Contact::as_str).collect::<Vec<_>>()).await?;
    }
    Ok(account)
}

pub async fn place(
    account: &Account,
    settings: &Settings,
    predecessor: Option<&CertificateDer<'_>>,
    challenges: &Challenges,
) -> Result<Issued, Error> {
    let names = settings.names.as_slice();
    let identifiers: Vec<_> = names.iter().cloned().map(Identifier::Dns).collect();
    let mut request = NewOrder::new(&identifiers);
    if let Some(predecessor) = predecessor {
        request = request.replaces(predecessor.try_into()?);
    }
    let mut order = account.new_order(&request).await?;
    prove(&mut order, names, challenges).await?;

    let (key, mut params) = (KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?, CertificateParams::new(names)?);
    params.distinguished_name = DistinguishedName::new();
    order.finalize_csr(params.serialize_request(&key)?.der()).await?;
    let chain = order.poll_certificate(&POLLING).await?;
    let (directory, key) = (settings.directory.to_string(), KeyPem(key.serialize_pem().into()));
    Ok(Issued { directory, names: names.to_vec(), obtained: crate::now(), key, chain })
}

async fn prove(order: &mut Order, names: &[String], challenges: &Challenges) -> Result<(), Error> {
    if order.state().authorizations.len() > names.len() {
        return Err("the CA wants more proofs than there are names".into());
    }
    let mut pending = Vec::new();
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        if authorization.status != AuthorizationStatus::Pending {
            continue;
        }
        let asked = authorization.identifier().to_string();
        let name = names.iter().find(|name| name.eq_ignore_ascii_case(&asked));
        let name = name.ok_or_else(|| format!("the CA wants proof of {asked}, which was not ordered"))?;
        let challenge = authorization.challenge(ChallengeType::TlsAlpn01);
        let mut challenge = challenge.ok_or_else(|| format!("the CA does not offer TLS-ALPN-01 for {name}"))?;
        pending.push(challenges.publish(name, challenge.key_authorization().digest().as_ref())?);
        // A CA may hand out the authorization of an order that was cut short, with its validation under way.
        if challenge.status == instant_acme::ChallengeStatus::Pending {
            challenge.set_ready().await?;
        }
    }
    match order.poll_ready(&POLLING).await {
        Ok(OrderStatus::Ready) => Ok(()),
        other => Err(match (failed_challenge(order).await, other) {
            (Some(reason), _) => reason.into(),
            (None, Err(error)) => error.into(),
            (None, Ok(_)) => "the CA declared the order invalid, and gave no reason".into(),
        }),
    }
}

/// An order that has failed seldom says why, but its challenges do.
async fn failed_challenge(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    loop {
        let mut authorization = authorizations.next().await?.ok()?;
        let state = authorization.refresh().await.ok()?;
        if let Some(problem) = state.challenges.iter().find_map(|challenge| challenge.error.as_ref()) {
            return Some(format!("the CA could not validate {}: {problem}", state.identifier()));
        }
    }
}

/// The window in which the CA would like `certificate` renewed, and the seconds until it may be asked again (RFC 9773).
pub async fn advice(
    https: Https,
    settings: &Settings,
    certificate: &CertificateDer<'_>,
) -> Result<(Range<Time>, u64), Error> {
    // The request is not signed, but `instant-acme` makes it only through an account. Any will do.
    let (builder, (_, key)) = (Account::builder_with_http(Box::new(https)), Key::generate_pkcs8()?);
    let account = builder.from_parts(String::new(), key, settings.directory.to_string()).await?;
    let (info, interval) = account.renewal_info(&CertificateIdentifier::try_from(certificate)?).await?;
    let [start, end] = [info.suggested_window.start, info.suggested_window.end].map(|time| time.unix_timestamp());
    Ok((start.try_into()?..end.try_into()?, interval.as_secs()))
}
