use std::path::Path;

use plait_pkcs11::{Uri, pin};

#[test]
fn a_uri_is_read_as_p11tool_prints_it() {
    let text = " PKCS11:model=SoftHSM%20v2;serial=5f;token=My Token;id=%01%fF;slot-id=007;library-version=2;type=private\
                ?module-path=/usr/lib/a%26b.so&pin-source=file:///etc/pin\n";
    let uri: Uri = text.parse().unwrap();
    let values = ["model", "token", "id", "slot-id", "library-version"].map(|name| uri.get(name).unwrap());
    assert_eq!(values, [&b"SoftHSM v2"[..], b"My Token", &[1, 255], b"7", b"2.0"]);
    assert_eq!((uri.module(), uri.get("object")), (Path::new("/usr/lib/a&b.so"), None));
    assert_eq!(uri.to_string().parse(), Ok(uri));
    for source in ["/etc/pin", "file:/etc/pin", "file:///etc/pin", "file://localhost/etc/pin"] {
        let uri: Uri = format!("pkcs11:?module-path=/p.so&pin-source={source}").parse().unwrap();
        assert_eq!(uri.pin_file(), Some(Path::new("/etc/pin")));
    }
}

#[test]
fn a_bad_uri_is_explained_and_no_pin_is_repeated() {
    for (text, cause) in [
        ("pkcs11:token=a?module-path=/p.so&pin-value=hunter2", "pin-source"),
        ("pkcs11:token=a;PIN-Value=hunter2?module-path=/p.so", "pin-source"),
        ("pkcs11:token=a?module-path=/p.so%26pin%2dvalue%3Dhunter2", "pin-source"),
        ("pkcs11:token=a?module-path=/p.so&pin=hunter2", "unknown attribute `pin`"),
        ("pkcs11:token=a?module-path=/p.so;pin=hunter2", "NAME=VALUE"),
        ("pkcs11:token=a;hunter2?module-path=/p.so", "NAME=VALUE"),
        ("pkcs11:token=a?module-path=/p.so&pin-source=hunter2", "`pin-source` must be"),
        ("pkcs11:token=a?module-path=/p.so&pin-source=|/bin/echo%20hunter2", "`pin-source` must be"),
        ("pkcs11:token=a;module-path=/p.so", "belongs after"),
        ("pkcs11:?token=a&module-path=/p.so", "belongs before"),
        ("pkcs11:token=a;token=b?module-path=/p.so", "twice"),
        ("pkcs11:token=100%?module-path=/p.so", "%25"),
        ("pkcs11:type=cert?module-path=/p.so", "`private`"),
        ("pkcs11:slot-id=0x1?module-path=/p.so", "decimal"),
        ("pkcs11:token=a?module-name=softhsm2", "`module-path` must"),
        ("pkcs11:token=a?module-path=p.so", "`module-path` must"),
        ("pkcs11:token=a\nb?module-path=/p.so", "control"),
        (&format!("pkcs11:token={}?module-path=/p.so", "a".repeat(2048)), "longer"),
        ("/etc/key.pem", "starts with"),
    ] {
        let error = text.parse::<Uri>().unwrap_err();
        assert!(
            error.to_string().contains(cause) && !format!("{error} {error:?}").contains("hunter2"),
            "{text}: {error}"
        );
    }
}

#[test]
fn a_pin_is_the_same_however_it_was_saved() {
    let utf16 = "\u{feff}pä 1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in ["pä 1", "pä 1\n", "pä 1 \r\n\r\n", "\u{feff}pä 1\r"].map(Vec::from).into_iter().chain([utf16]) {
        assert_eq!(*pin::parse(&saved).unwrap(), "pä 1");
    }
    for (saved, cause) in [(&b"\n"[..], "empty"), (b"1\n2\n", "lines"), (b"p\xe4", "UTF-8"), (b"1\x002\0", "UTF-8")] {
        assert!(pin::parse(saved).unwrap_err().contains(cause));
    }
    assert!(pin::parse(&[b'1'; 1025]).is_err());
}
