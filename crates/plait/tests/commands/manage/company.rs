//! A company's CA as OpenSSL makes it, with its key in a file or in SoftHSM.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use plait_lab::{Host, Site, eventually};
use tempfile::TempDir;

use super::events;
use crate::{PLAIT, endpoint, exits_with, json, site};

const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const CA: &str = "-addext basicConstraints=critical,CA:TRUE,pathlen:0";
const PIN: &str = "hunter2";

/// A root, and a token. `plait` here runs the program with that token's settings.
struct Company(TempDir);

impl Company {
    fn new() -> Result<Self> {
        let company = Self(TempDir::new()?);
        company.shell(&format!(
            r#"openssl req -x509 -nodes -days 4000 -newkey {EC} -subj /CN=root -keyout root.key -out root.crt
            mkdir tokens; echo "directories.tokendir = $PWD/tokens" >conf; echo {PIN} >pin
            softhsm2-util --init-token --free --label lab --pin {PIN} --so-pin 5678
            printf '#!/bin/sh\nSOFTHSM2_CONF=%s/conf exec {PLAIT} "$@"\n' "$PWD" >plait; chmod +x plait"#
        ))?;
        Ok(company)
    }

    fn shell(&self, script: &str) -> Result<()> {
        let mut shell = Command::new("sh");
        let output =
            shell.args(["-ec", script]).current_dir(&self.0).env("SOFTHSM2_CONF", self.path("conf")).output()?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Makes NAME.crt and NAME.key under the root, with a name such as Active Directory gives. Returns their options.
    fn issue(&self, name: &str, kind: &str, options: &str) -> Result<String> {
        self.shell(&format!(
            "openssl req -x509 -nodes -days 400 -newkey {kind} -subj /DC=com/DC=example/O=a+OU=b/CN={name} \
             -CA root.crt -CAkey root.key -keyout {name}.key -out {name}.crt {options}"
        ))?;
        Ok(self.options(&format!("{name}.crt"), &format!("{name}.key")))
    }

    /// As [`Self::issue`], from the start of a year.
    fn dated(&self, name: &str, from: &str, end: &str) -> Result<String> {
        self.shell(&format!(
            r"printf '%s\n' [c] serial=serial database=index policy=p copy_extensions=copy [p] commonName=supplied >ca.conf
            : >index; openssl req -new -nodes -newkey {EC} -subj /CN={name} {CA} -keyout {name}.key -out request
            openssl ca -batch -config ca.conf -name c -md sha256 -outdir . -rand_serial -cert root.crt \
              -keyfile root.key -startdate {from}0101000000Z {end} -in request -out {name}.crt"
        ))?;
        Ok(self.options(&format!("{name}.crt"), &format!("{name}.key")))
    }

    fn options(&self, certificate: &str, key: &str) -> String {
        format!("--ca-cert {} --ca-key {}", self.path(certificate), self.path(key))
    }

    fn move_to_token(&self, name: &str) -> Result<String> {
        self.shell(&format!(
            "softhsm2-util --import {name}.key --token lab --label {name} --id 01 --pin {PIN}; rm {name}.key"
        ))?;
        let query = format!("module-path=/usr/lib/softhsm/libsofthsm2.so&pin-source=file:{}", self.path("pin"));
        Ok(format!("--ca-cert {} --ca-key pkcs11:token=lab;object={name}?{query}", self.path(&format!("{name}.crt"))))
    }

    fn site(&self) -> Result<Site> {
        Site::new(self.path("plait"), &Host::local("cloud")?)
    }

    fn linked(&self, options: &str) -> Result<(Site, Site)> {
        let (mut cloud, mut office, endpoint) = (self.site()?, site("office")?, endpoint());
        cloud.init(&endpoint, &format!("--no-interface {options}"))?;
        cloud.set("site", &format!("listen = '{endpoint}'"))?;
        cloud.up()?;
        cloud.admit(&office, "", "--no-interface")?;
        office.up()?;
        office.wait()?;
        Ok((cloud, office))
    }

    fn verify(&self, site: &Site, ca: &str) -> Result<()> {
        let credentials = plait_pki::Store::new(site.folder().join("pki")).load()?;
        fs::write(self.path("leaf.der"), credentials.certificate().der())?;
        self.shell(&format!("openssl verify -purpose sslclient -CAfile root.crt -untrusted {ca}.crt leaf.der"))
    }
}

fn retire(cloud: &Site) -> Result<()> {
    eventually("every member has moved", || Ok(cloud.attempt("ca retire")?.status.success()))
}

fn warns_of(site: &Site, kind: &str) -> Result<bool> {
    Ok(json(site, "status --json")?["warnings"].as_array().is_some_and(|all| all.iter().any(|it| it["kind"] == kind)))
}

fn said(site: &Site, command: &str) -> Result<String> {
    let output = site.attempt(command)?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn every_form_of_key_and_certificate_gives_leaves_that_the_root_verifies() -> Result<()> {
    let company = Company::new()?;
    let usage = format!("{CA} -addext keyUsage=keyCertSign -addext extendedKeyUsage=serverAuth,clientAuth");
    let hosts = format!("{CA} -addext 'nameConstraints=critical,permitted;DNS:example.com'");
    let traditional = "openssl pkey -in ca.key -traditional -out key";
    for (kind, options, files) in [
        ("rsa:2048", &usage[..], format!("{traditional}; cat root.crt ca.crt >cert")),
        (EC, &hosts, format!("{traditional}; cat ca.crt root.crt >cert")),
        ("ec -pkeyopt ec_paramgen_curve:P-384", CA, "cat ca.key ca.crt | sed 's/$/\\r/' | tee key >cert".into()),
        (
            "rsa:3072",
            CA,
            "openssl pkey -in ca.key -outform der -out key; openssl x509 -in ca.crt -outform der -out cert".into(),
        ),
    ] {
        company.issue("ca", kind, options)?;
        company.shell(&files)?;
        let cloud = site("cloud")?;
        cloud.init("cloud.example.com:7443", &company.options("cert", "key"))?;
        company.verify(&cloud, "ca")?;
        company.shell("rm key")?;
        cloud.init("cloud.example.com:7443", &company.options("cert", "key"))?;
        let other = format!("init cloud --endpoint cloud.example.com:7443 {}", company.issue("other", EC, CA)?);
        exits_with(&cloud, &other, 2, "plait ca rotate")?;
    }
    Ok(())
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn an_unfit_ca_is_refused_by_name_and_nothing_is_written() -> Result<()> {
    let company = Company::new()?;
    let (fresh, cloud) = (company.site()?, company.site()?);
    cloud.init("cloud.example.com:7443", "")?;
    let with = |name, extension: &str| company.issue(name, EC, &format!("{CA} -addext {extension}"));
    company.issue("good", EC, CA)?;
    company.issue("held", EC, CA)?;
    company.shell("openssl pkey -in good.key -aes256 -passout pass:x -out locked.key")?;
    let in_token = company.move_to_token("held")?;
    let own = cloud.folder().join("pki").display().to_string();
    for (options, cause) in [
        (company.dated("past", "2020", "-enddate 20210101000000Z")?, "CN=past expired at 2021-01-01"),
        (company.dated("future", "2090", "-enddate 20910101000000Z")?, "CN=future is not valid before 2090-01-01"),
        (company.issue("leaf", EC, "-addext basicConstraints=CA:FALSE")?, "CN=leaf is no CA's"),
        (company.issue("weak", "rsa:1024", CA)?, "CN=weak has a key that is neither"),
        (with("lists", "keyUsage=cRLSign")?, "lacks keyCertSign"),
        (with("mail", "extendedKeyUsage=emailProtection,serverAuth")?, "needs both serverAuth and clientAuth"),
        (with("named", "'nameConstraints=permitted;URI:example.com'")?, "may list no URI"),
        (company.options("good.crt", "root.key"), "does not match the certificate of DC=com"),
        (in_token.replace("held.crt", "good.crt"), "does not match the certificate of DC=com"),
        (company.options("good.crt", "locked.key"), "passphrase"),
        (company.options("good.key", "good.key"), "there is no certificate"),
        (company.options("good.crt", "good.crt"), "there is no private key"),
        (format!("--ca-cert {own}/trust.pem --ca-key {own}/keys/ca.key"), "was made by Plait"),
        (format!("{in_token}&pin-value={PIN}"), "pin-source"),
        (format!("{in_token}&pin-value={PIN}").replace("pkcs11:", "pkcs:"), "pin-source"),
    ] {
        let (init, store) = (format!("init cloud --endpoint a.example.com:1 {options}"), plait_pki::Store::new(&own));
        exits_with(&fresh, &init, 2, cause)?;
        assert!(fs::read_dir(fresh.folder())?.next().is_none() && !said(&fresh, &init)?.contains(PIN), "{options}");
        let before = store.export()?;
        exits_with(&cloud, &format!("ca rotate {options}"), 2, cause)?;
        assert!(store.export()? == before, "{options}");
    }
    Ok(())
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn a_running_network_moves_to_a_companys_ca_and_its_key_to_a_token() -> Result<()> {
    let company = Company::new()?;
    let (cloud, mut office) = company.linked("")?;
    office.stop()?;
    cloud.run(&format!("ca rotate {}", company.issue("first", "rsa:2048", CA)?))?;
    exits_with(&cloud, "ca retire", 2, "office")?;
    office.up()?;
    retire(&cloud)?;
    company.verify(&office, "first")?;
    exits_with(&cloud, "ca rotate", 2, "--self-made")?;

    let in_token = company.move_to_token("first")?;
    exits_with(&cloud, &format!("ca rotate {in_token}"), 0, "The CA stays")?;
    exits_with(&cloud, &format!("ca rotate {in_token}"), 0, "already")?;
    company.shell(&format!("! grep -q PRIVATE {}/pki/keys/ca*", cloud.folder().display()))?;

    cloud.run(&format!("ca rotate {}", company.issue("second", EC, CA)?))?;
    let status = || json(&cloud, "ca status --json");
    eventually("office has moved", || Ok(status()?["old"]["sites"] == serde_json::json!([])))?;
    company.shell("mv tokens away; mkdir tokens")?;
    cloud.run("ca retire")?;
    assert!(status()?["company"].as_str().is_some_and(|subject| subject.ends_with("CN=second")));
    company.verify(&office, "second")?;
    office.wait()
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn with_the_token_away_the_network_runs_on_and_what_needs_it_waits() -> Result<()> {
    let company = Company::new()?;
    company.issue("ca", EC, CA)?;
    let (mut cloud, office) = company.linked(&company.move_to_token("ca")?)?;
    cloud.run("revoke office --channel sync")?;
    cloud.stop()?;
    company.shell("mv tokens away; mkdir tokens")?;
    assert!(said(&cloud, "doctor")?.contains("no token matches"));
    cloud.up()?;
    cloud.run("status office --wait 20s")?;
    assert!(warns_of(&cloud, "ca_key")? && said(&cloud, "doctor")?.contains("no token matches"));

    let store = plait_pki::Store::new(cloud.folder().join("pki"));
    let before = store.export()?;
    for command in [
        "revoke office",
        "revoke office --channel sync --undo",
        "remove office",
        "invite north",
        "invite office --replace",
        "route add office 10.9.0.0/16",
        "tag add office branch",
        "set data priority=3",
        "ca rotate --self-made",
    ] {
        exits_with(&cloud, command, 1, "the CA's key cannot sign: no token matches")?;
        assert!(store.export()? == before, "{command}");
    }
    cloud.run("reload")?;
    cloud.set("channel.voice", "match = ['udp/5060']")?;
    exits_with(&cloud, "reload", 1, "the CA's key cannot sign")?;
    assert!(store.export()? == before);

    // At a start there is no earlier file to keep, so the new channel waits, and so does its certificate.
    cloud.stop()?;
    cloud.up()?;
    cloud.run("status office --wait 20s")?;
    company.shell("rmdir tokens; mv away tokens")?;
    let member = plait_pki::Store::new(office.folder().join("pki"));
    eventually("office has renewed", || Ok(member.load()?.channel_certificate("voice").is_some()))?;
    assert!(!warns_of(&cloud, "ca_key")?);
    assert_eq!([events(&cloud, "ca_key_away")?.len(), events(&cloud, "ca_key_back")?.len()], [2, 1]);
    Ok(())
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn a_renewal_waits_for_a_token_that_is_pulled_from_a_running_site() -> Result<()> {
    let company = Company::new()?;
    company.issue("ca", "rsa:2048", CA)?;
    let (cloud, mut office) = company.linked(&company.move_to_token("ca")?)?;
    office.stop()?;
    cloud.run("set voice match=udp/5060 --before ops")?;
    company.shell("mv tokens away; mkdir tokens")?;
    office.up()?;
    eventually(
        "the renewal fails",
        || Ok(office.log().contains("renewal was refused") && warns_of(&cloud, "ca_key")?),
    )?;
    company.shell("rmdir tokens; mv away tokens")?;
    let member = plait_pki::Store::new(office.folder().join("pki"));
    eventually("it succeeds", || Ok(member.load()?.channel_certificate("voice").is_some()))?;
    eventually("the warning ends", || Ok(!warns_of(&cloud, "ca_key")?))
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn no_later_command_tries_a_wrong_pin_again() -> Result<()> {
    let company = Company::new()?;
    company.issue("ca", EC, CA)?;
    let cloud = company.site()?;
    cloud.init("cloud.example.com:7443", &company.move_to_token("ca")?)?;
    company.shell("echo hunter3 >pin; touch -r pin date")?;
    exits_with(&cloud, "invite office", 1, "refused the PIN")?;
    // With the right PIN in a file that seems unchanged, a second try would succeed.
    company.shell(&format!("echo {PIN} >pin; touch -r date pin"))?;
    exits_with(&cloud, "invite office", 1, "refused the PIN")?;
    company.shell("touch pin")?;
    cloud.run("invite office")?;
    company.shell(&format!("! grep -rq hunter {}", cloud.folder().display()))
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn a_backup_names_the_token_and_is_restored_without_it() -> Result<()> {
    let company = Company::new()?;
    company.issue("ca", EC, CA)?;
    let (cloud, _office) = company.linked(&company.move_to_token("ca")?)?;
    let (file, lacks) = (company.path("backup"), "holds neither the CA's key nor its PIN");
    exits_with(&cloud, &format!("backup -o {file}"), 0, lacks)?;
    cloud.run("set data priority=3")?;
    cloud.kill()?;

    company.shell("mv tokens away; mkdir tokens")?;
    let mut moved = company.site()?;
    assert!(said(&moved, &format!("restore {file}"))?.contains(lacks));
    moved.up()?;
    eventually("office has shown its later table", || {
        Ok(moved.log().lines().any(|line| line.contains("office") && line.contains("cannot sign")))
    })?;
    company.shell("rmdir tokens; mv away tokens")?;
    eventually("the key signs", || Ok(!warns_of(&moved, "ca_key")?))?;
    moved.run("status office --wait 20s").map(drop)
}

#[test]
#[ignore = "needs openssl and softhsm2"]
fn the_end_of_a_companys_ca_is_told_on_every_site_in_its_last_third() -> Result<()> {
    let company = Company::new()?;
    let (young, _office) = company.linked(&company.issue("young", EC, &format!("{CA} -days 200"))?)?;
    assert!(!warns_of(&young, "ca_expiry")? && events(&young, "ca_expiring")?.is_empty());

    let (cloud, office) = company.linked(&company.dated("old", "2020", "-days 200")?)?;
    for site in [&cloud, &office] {
        assert!(warns_of(site, "ca_expiry")? && said(site, "doctor")?.contains("ca rotate --ca-cert"));
    }
    assert_eq!((events(&cloud, "ca_expiring")?.len(), events(&cloud, "ca_rotated")?.len()), (1, 0));
    Ok(())
}
