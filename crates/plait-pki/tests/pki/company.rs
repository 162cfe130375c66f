//! A network under a company's CA, which also has other things to sign.

use std::time::{Duration, SystemTime};

use plait_core::api::{Feature, Features};
use plait_pki::{CompanyCa, CompanyKey, Error, Refusal, Store, Successor, Tls, Token, join_client};
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    PKCS_ECDSA_P256_SHA256 as P256, PKCS_ECDSA_P384_SHA384, PKCS_RSA_SHA256, PublicKeyData, SanType,
    SignatureAlgorithm, SubjectPublicKeyInfo,
};
use rustls_pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::network::{DAY, Network, SECOND, copy, handshake, name, refusal, start};
use crate::rotation::{ca_keys, meet, retire};

struct Ca {
    der: CertificateDer<'static>,
    key: KeyPair,
}

impl Ca {
    fn new(name: &str, algorithm: &'static SignatureAlgorithm, days: u32, above: Option<&Ca>) -> Self {
        Self::certify(KeyPair::generate_for(algorithm).unwrap(), name, days, above)
    }

    fn certify(key: KeyPair, name: &str, days: u32, above: Option<&Ca>) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (params.not_before, params.not_after) = (start().into(), (start() + days * DAY).into());
        let certificate = above.map_or_else(|| params.self_signed(&key), |ca| params.signed_by(&key, &ca.issuer()));
        Self { der: certificate.unwrap().der().clone(), key }
    }

    fn issuer(&self) -> Issuer<'_, &KeyPair> {
        Issuer::from_ca_cert_der(&self.der, &self.key).unwrap()
    }

    fn open(&self, now: SystemTime) -> CompanyCa {
        let key = CompanyKey::File(self.key.serialize_der().try_into().unwrap());
        CompanyCa::new(std::slice::from_ref(&self.der), &key, &Store::new(""), now).unwrap()
    }

    /// What it would issue to someone who asks for a copy of `model`, perhaps for another key or with no seal.
    fn imitate(&self, model: &[u8], key: Option<&KeyPair>, keeps_seal: bool) -> CertificateDer<'static> {
        let (model, mut params) = (X509Certificate::from_der(model).unwrap().1, CertificateParams::default());
        let GeneralName::URI(uri) = model.subject_alternative_name().unwrap().unwrap().value.general_names[0] else {
            panic!("it has no URI")
        };
        params.subject_alt_names = vec![SanType::URI(uri.try_into().unwrap())];
        let unit = model.subject().iter_organizational_unit().next().unwrap().as_str().unwrap();
        params.distinguished_name.push(DnType::OrganizationalUnitName, unit);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.not_before = model.validity().not_before.to_datetime();
        params.not_after = model.validity().not_after.to_datetime();
        params.use_authority_key_identifier_extension = true;
        let seal = model.extensions().last().unwrap();
        let oid: Vec<_> = seal.oid.iter().unwrap().collect();
        params.custom_extensions.extend(keeps_seal.then(|| CustomExtension::from_oid_content(&oid, seal.value.into())));
        let key = key.map_or(model.public_key().raw.to_vec(), KeyPair::subject_public_key_info);
        params.signed_by(&SubjectPublicKeyInfo::from_der(&key).unwrap(), &self.issuer()).unwrap().der().clone()
    }
}

fn under(ca: &Ca) -> Network {
    Network::under(Some(&ca.open(start())))
}

fn rotate_to(network: &mut Network, ca: &Ca) -> Result<Successor, Error> {
    let successor = network.cloud.authority().rotate_to(&ca.open(network.now), network.now);
    network.pass(SECOND);
    successor
}

fn join(network: &Network, token: &Token) {
    let server = Tls::new(&network.cloud.load().unwrap(), network.clock()).listen().unwrap();
    handshake(join_client(&token.reveal().parse().unwrap(), network.clock()).unwrap(), server).unwrap();
    network.enrol(&network.store(token.site.as_ref().unwrap()), token).unwrap();
}

#[test]
fn no_other_certificate_of_the_companys_passes_for_a_member() {
    let root = Ca::new("root", &P256, 4000, None);
    let (ours, sibling) = (Ca::new("plait", &P256, 400, Some(&root)), Ca::new("plait", &P256, 400, Some(&root)));
    let (below, network) = (Ca::new("below", &P256, 400, Some(&ours)), under(&ours));
    let (office, north) = (network.admit("office").load().unwrap(), network.admit("north").load().unwrap());
    let (model, stranger) = (office.certificate().der(), KeyPair::generate().unwrap());
    for listener in [&north, &network.cloud.load().unwrap()] {
        let identify = |leaf, ca: &Ca| listener.identify(Some(&[leaf, ca.der.clone(), root.der.clone()]), network.now);
        // The imitation is faithful: it takes the member's own key, and its CA, to pass.
        identify(ours.imitate(model, None, true), &ours).unwrap();
        for (place, ca) in [&root, &sibling, &below, &ours].into_iter().enumerate() {
            let own_key = (place < 3).then_some((None, true));
            for (key, keeps_seal) in [(Some(&stranger), false), (Some(&stranger), true)].into_iter().chain(own_key) {
                let found = identify(ca.imitate(model, key, keeps_seal), ca);
                assert_eq!(found.err(), Some(Refusal::OtherNetwork), "{place} {keeps_seal}");
            }
        }
    }
}

#[test]
fn two_networks_under_one_ca_share_nothing() {
    let ca = Ca::new("plait", &P256, 400, None);
    let (ours, mut theirs) = (under(&ca), under(&ca));
    let (office, foreign) = (ours.admit("office"), theirs.admit("office"));
    assert_eq!(ours.identify(&ours.cloud, &foreign).unwrap_err(), Refusal::OtherNetwork);
    let server = Tls::new(&theirs.cloud.load().unwrap(), ours.clock()).listen().unwrap();
    assert!(handshake(join_client(&ours.invite("north", false).unwrap(), ours.clock()).unwrap(), server).is_err());
    assert!(!office.load().unwrap().shares_network_with(&theirs.invite("north", false).unwrap()));

    theirs.declared.sites.0.insert(name("intruder"), Default::default());
    theirs.pass(DAY);
    theirs.revoke("office", None);
    let signed = theirs.cloud.load().unwrap();
    assert_eq!(refusal(office.accept_revocations(&signed.revocations(), ours.now)), Refusal::BadSignature);
    assert_eq!(refusal(office.accept_table(signed.table().unwrap().document(), ours.now)), Refusal::BadSignature);
    assert_eq!(refusal(ours.update(&theirs.cloud, &office)), Refusal::BadSignature);
}

#[test]
fn a_sleeper_follows_to_a_companys_ca_to_the_next_to_its_renewal_and_back() {
    let (first, second) = (Ca::new("1", &PKCS_RSA_SHA256, 400, None), Ca::new("2", &PKCS_ECDSA_P384_SHA384, 400, None));
    let renewed = Ca::certify(KeyPair::try_from(second.key.serialize_der()).unwrap(), "2", 800, None);
    let mut network = Network::new();
    let (office, sleeper) = (network.admit("office"), network.admit("sleeper"));
    for (step, ca) in [Some(&first), Some(&second), Some(&renewed), None].into_iter().enumerate() {
        let (early, stale) =
            (network.invite(&format!("early{step}"), false).unwrap(), network.store(&format!("stale{step}")));
        copy(office.folder(), stale.folder());
        match ca {
            Some(ca) => assert_eq!(
                [(); 2].map(|()| rotate_to(&mut network, ca).unwrap()),
                [Successor::Started, Successor::Unchanged]
            ),
            None => assert!(network.cloud.authority().rotate(network.now).unwrap()),
        }
        network.pass(SECOND);
        meet(&network, &office);
        network.link(&sleeper, "office", &office).unwrap();
        network.link(&office, "sleeper", &sleeper).unwrap();
        let rotation = network.cloud.authority().retire(network.now).unwrap().unwrap();
        assert_eq!((rotation.sites, rotation.tokens), (vec![name("sleeper")], vec![early.id()]), "step {step}");
        join(&network, &early);
        network.revoke(&format!("early{step}"), None);
        meet(&network, &sleeper);
        assert!(retire(&mut network) && ca_keys(&network.cloud) == 1);
        [&office, &sleeper].into_iter().for_each(|member| meet(&network, member));
        assert_eq!(network.identify(&sleeper, &stale).unwrap_err(), Refusal::OtherNetwork);
        assert_eq!(sleeper.load().unwrap().has_company_ca(), ca.is_some());
    }
    assert!(matches!(rotate_to(&mut network, &first), Err(Error::UnfitCa(_))));
}

#[test]
fn a_new_ca_counts_only_on_the_old_ones_word() {
    let (mut network, next) = (under(&Ca::new("1", &P256, 400, None)), Ca::new("2", &P256, 400, None));
    let office = network.admit("office");
    rotate_to(&mut network, &next).unwrap();
    network.identify(&office, &network.cloud).unwrap();
    assert!(matches!(rotate_to(&mut network, &Ca::new("3", &P256, 400, None)), Err(Error::Conflict(_))));

    // Once the old CA is retired, new certificates carry no word of its own.
    network.revoke("office", None);
    assert!(retire(&mut network));
    network.pass(2 * DAY);
    let shown = network.cloud.load().unwrap();
    assert!(shown.chain().contains(&next.der));
    assert_eq!(office.load().unwrap().identify(Some(shown.chain()), network.now).unwrap_err(), Refusal::OtherNetwork);
}

#[test]
fn a_member_that_could_not_follow_is_named_and_none_such_joins() {
    let (mut network, ca) = (Network::new(), Ca::new("plait", &P256, 400, None));
    network.admit("office");
    for (features, missing) in [(vec![], "company_ca, directory"), (vec![Feature::Directory], "company_ca,")] {
        network.cloud.authority().record_features("office", Features::from_iter(features), network.now).unwrap();
        let error = rotate_to(&mut network, &ca).unwrap_err().to_string();
        assert!(error.starts_with(&format!("office runs a release without {missing}")), "{error}");
    }
    assert_eq!(ca_keys(&network.cloud), 1);

    let network = under(&ca);
    let token = network.invite("office", false).unwrap();
    let mut request = network.store("office").join_request(&token, &[]).unwrap();
    request.features = Features::default();
    assert!(token.reveal().starts_with("plait2_"));
    assert!(matches!(refusal(network.cloud.authority().enrol(&request, network.now)), Refusal::MissingFeatures(_)));
}

#[test]
fn its_end_brings_no_self_made_ca_and_no_flood_of_renewals_and_can_be_mended_late() {
    let mut network = under(&Ca::new("plait", &P256, 30, None));
    let (office, end) = (network.admit("office"), start() + 30 * DAY);
    assert_eq!(office.load().unwrap().ca_notice_at(), start() + 20 * DAY);
    network.pass(26 * DAY);
    let mut renewals = 0;
    while network.now < end {
        let credentials = network.renew(&office).unwrap();
        assert_eq!(credentials.certificate().expires(), end);
        let due = credentials.renew_at(&network.policy.channels, network.now);
        network.pass(due.duration_since(network.now).unwrap_or(Duration::ZERO).max(SECOND));
        renewals += 1;
    }
    assert!(renewals <= 7, "{renewals} renewals in four days");
    network.pass(DAY);
    assert!(network.cloud.authority().ca_status(network.now).unwrap().rotation.is_none());
    assert!(matches!(network.renew(&office), Err(Error::CaExpired(_))));

    rotate_to(&mut network, &Ca::new("next", &P256, 400, None)).unwrap();
    network.link(&office, "cloud", &network.cloud).unwrap();
    assert_eq!(network.renew(&office).unwrap().certificate().expires(), network.now + 90 * DAY);
}
