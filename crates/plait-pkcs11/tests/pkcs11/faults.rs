use std::fs;

use plait_pkcs11::{Error, PublicKey};
use rustix::process::{Pid, Signal, kill_process};

use crate::lab::{Lab, P256, PIN, eventually, recovers};

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn each_fault_is_named() {
    let lab = Lab::new();
    let certificate = lab.add_key("key", "01", P256);
    lab.add_key("other", "02", P256);
    lab.add_key("rsa", "03", "rsa:2048");
    lab.add_token("spare");
    for (path, cause) in [
        ("token=gone", "no token matches the URI; the module has token="),
        ("token=lab;serial=0", "no token matches"),
        ("token=lab;library-version=99", "no token matches"),
        ("object=key", "several tokens match"),
        ("token=lab", "several private keys"),
        ("token=lab;object=key;id=%02", "no private key"),
        ("token=lab;object=other", "does not match the certificate"),
        ("token=lab;object=rsa", "does not match the certificate"),
    ] {
        let error = lab.key(path, &certificate).check().unwrap_err().to_string();
        assert!(error.contains(cause), "{path}: {error}");
    }
    for (query, cause) in [
        ("module-path=/missing.so", "cannot load the module /missing.so"),
        ("module-path=/usr/lib/softhsm/libsofthsm2.so", "needs a PIN"),
        ("module-path=/usr/lib/softhsm/libsofthsm2.so&pin-source=/missing", "the PIN's file /missing: No such file"),
    ] {
        let error = lab.key_at(&format!("pkcs11:token=lab?{query}"), &certificate).check().unwrap_err().to_string();
        assert!(error.contains(cause), "{query}: {error}");
    }
    for kind in ["rsa:1024", "ed25519", "ec -pkeyopt ec_paramgen_curve:secp256k1"] {
        lab.run(&format!("openssl req -x509 -nodes -subj /CN=a -newkey {kind} -keyout key -outform der -out weak"));
        assert_eq!(PublicKey::of_certificate(&fs::read(lab.path("weak")).unwrap()), Err(Error::UnsupportedKey));
    }
}

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn a_wrong_pin_is_not_tried_again_until_its_file_changes() {
    let lab = Lab::new();
    let certificate = lab.add_key("key", "01", P256);
    fs::write(lab.path("pin"), "hunter3").unwrap();
    let key = lab.key("token=lab", &certificate);
    let error = key.check().unwrap_err();
    assert!(matches!(error, Error::WrongPin(_)) && !format!("{error} {error:?} {key:?}").contains("hunter"));

    // With the right PIN in a file that seems unchanged, a second try would succeed.
    let modified = fs::metadata(lab.path("pin")).unwrap().modified().unwrap();
    fs::write(lab.path("pin"), PIN).unwrap();
    fs::File::open(lab.path("pin")).unwrap().set_modified(modified).unwrap();
    assert_eq!(lab.key("token=lab;object=key", &certificate).check(), Err(error));

    fs::write(lab.path("pin"), format!("\u{feff}{PIN}\r\n")).unwrap();
    assert_eq!(recovers(&key), Ok(()));
}

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn signing_resumes_when_the_token_returns() {
    let lab = Lab::new();
    let key = lab.key("token=lab", &lab.add_key("key", "01", P256));
    key.check().unwrap();
    fs::rename(lab.path("tokens"), lab.path("away")).unwrap();
    fs::create_dir(lab.path("tokens")).unwrap();
    assert_eq!(key.check().unwrap_err().to_string(), "no token matches the URI; the module has none");
    fs::rename(lab.path("away"), lab.path("tokens")).unwrap();
    assert_eq!(recovers(&key), Ok(()));
}

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn a_helper_that_dies_costs_no_signature_and_none_outlives_its_key() {
    let lab = Lab::new();
    let key = lab.key("token=lab", &lab.add_key("key", "01", P256));
    key.check().unwrap();
    let [helper] = lab.helpers()[..] else { panic!("{:?}", lab.helpers()) };
    kill_process(Pid::from_raw(helper).unwrap(), Signal::KILL).unwrap();
    assert_eq!(key.check(), Ok(()));
    drop(key);
    assert!(eventually(|| lab.helpers().is_empty()));
}

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn a_module_that_hangs_is_given_up() {
    let lab = Lab::new();
    let key = lab.key("token=lab", &lab.add_key("key", "01", P256));
    // SoftHSM waits for ever to open its settings.
    fs::rename(lab.path("conf"), lab.path("kept")).unwrap();
    lab.run("mkfifo conf");
    assert_eq!(key.check(), Err(Error::Hung));
    assert!(eventually(|| lab.helpers().is_empty()));
    fs::rename(lab.path("kept"), lab.path("conf")).unwrap();
    assert_eq!(recovers(&key), Ok(()));
}
