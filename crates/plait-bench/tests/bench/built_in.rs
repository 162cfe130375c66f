//! The built-in tools, against the real programs. These check what is measured and refused, never how fast it is.
//! Some need `plait` beside plait-bench, where `cargo test --workspace` puts it.

use anyhow::Result;

use crate::{Workdir, assert_says, printed};

const BRIEF: &str = "repeat = 1\nduration = '1s'\nwarmup = '0s'\n";

/// `tests` has a tool and a matrix on each line.
fn with_plan(setups: &str, tests: &[(&str, &str)]) -> Result<Workdir> {
    let tests: String =
        tests.iter().map(|(tool, matrix)| format!("[[test]]\ntool = '{tool}'\nmatrix = {{ {matrix} }}\n")).collect();
    let dir = Workdir::new(&format!("{BRIEF}{setups}\n{tests}"))?;
    // Web servers reach their files as another user.
    std::fs::set_permissions(&dir.0, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    Ok(dir)
}

fn all_positive(dir: &Workdir, metric: &str) -> Result<bool> {
    let values = dir.cells(metric, &["value"])?;
    Ok(!values.is_empty() && values.iter().all(|value| value.parse::<f64>().is_ok_and(|value| value > 0.0)))
}

#[test]
fn the_engine_and_the_pipeline_need_no_other_program() -> Result<()> {
    let cipher =
        "backend = ['auto', 'ring'], cipher = ['aes-192-gcm', 'integrity-only'], size = 100, cores = [1, 1024]";
    let dir = with_plan("", &[("cipher", cipher), ("aes-steps", "threads = [1, 4]")])?;
    let text = dir.run(0, "--duration 10ms")?;
    assert_says(&text, "1 case skipped: ring has no aes-192-gcm");
    assert_says(&text, "4 cases skipped: it asks for more cores than");
    assert_eq!(dir.rows("throughput")?.len(), 5);
    assert!(all_positive(&dir, "throughput")? && all_positive(&dir, "predicted_speedup")?);
    Ok(())
}

#[test]
#[ignore = "needs root, nginx, HAProxy and wrk"]
fn https_runs_each_server_and_says_what_cannot_be() -> Result<()> {
    let matrix = "topology = ['direct', 'proxy'], server = ['nginx', 'haproxy', 'plait'], cert = 'ecdsa-p256', mtu = 9000, \
                  cipher = ['ECDHE-ECDSA-AES128-GCM-SHA256', 'AES128-SHA'], connections = 2";
    let dir = with_plan("", &[("https", matrix)])?;
    let text = dir.run(0, "")?;
    assert_says(&text, "6 cases skipped: AES128-SHA cannot use an ecdsa-p256 certificate");
    assert_says(&text, "1 case skipped: plait proxy serves no pages by itself");
    let cases = ["direct nginx", "direct haproxy", "proxy nginx", "proxy haproxy", "proxy plait"];
    assert_eq!(dir.cells("connections_per_s", &["topology", "server"])?, cases);
    for metric in ["throughput", "cpu", "latency_p99"] {
        assert!(all_positive(&dir, metric)?, "{metric}");
    }
    assert!(dir.left_nothing_behind());
    Ok(())
}

#[test]
#[ignore = "needs openssl"]
fn check_finds_a_misspelt_suite() -> Result<()> {
    let dir = with_plan("", &[("https", "cipher = ['AES128-GCM-SHA265', 'HIGH']")])?;
    let text = dir.expect(1, "check plan.toml")?;
    assert_says(&text, "OpenSSL has no suite named AES128-GCM-SHA265");
    assert_says(&text, "OpenSSL has no suite named HIGH");
    Ok(())
}

#[test]
#[ignore = "needs openssl"]
fn a_setup_that_encrypts_wrongly_is_never_timed() -> Result<()> {
    let setups = "[setup.sound]\n[setup.broken]\nenv = { PATH = 'bin' }";
    let dir = with_plan(
        setups,
        &[("cipher", "backend = 'openssl', cipher = ['aes-128-gcm', 'aes-256-cbc', 'chacha20-poly1305']")],
    )?;
    // An `openssl` that prints nothing but succeeds.
    std::fs::create_dir(dir.path("bin"))?;
    std::os::unix::fs::symlink("/bin/true", dir.path("bin/openssl"))?;
    assert_says(&dir.run(1, "")?, "invalid: OpenSSL's aes-128-gcm gives a wrong answer");
    assert_eq!(dir.cells("throughput", &["setup"])?, ["sound"; 3]);
    Ok(())
}

#[test]
#[ignore = "needs openssl and two cores"]
fn the_simulated_card_is_labelled_and_does_the_work() -> Result<()> {
    let dir = with_plan("", &[("adaptive", "mode = ['cpu', 'card'], depth = 8"), ("sign", "key = 'ecdsa-p256'")])?;
    assert_says(&dir.run(0, "--duration 50ms")?, "2 cases: the card is simulated");
    assert_eq!(dir.cells("in_flight", &["mode", "value"])?, ["card 8"]);
    assert!(all_positive(&dir, "card_share")? && all_positive(&dir, "signatures_per_s")?);
    Ok(())
}

#[test]
#[ignore = "needs root, nginx, wrk and two cores"]
fn the_proxy_seals_and_signs_on_the_simulated_card_only_when_it_is_told_to() -> Result<()> {
    let dir = with_plan("", &[("offload", "mode = ['cpu', 'card'], size = '64KiB', connections = 2")])?;
    assert_says(&dir.run(0, "--duration 300ms")?, "2 cases: the card is simulated");
    assert_eq!(dir.cells("card_signatures", &["mode", "value"])?, ["cpu 0", "card 100"]);
    let shares = dir.cells("card_share", &["mode", "value"])?;
    assert!(shares[0] == "cpu 0" && shares[1].trim_start_matches("card ").parse::<f64>()? > 99.0, "{shares:?}");
    assert!(all_positive(&dir, "throughput")? && dir.left_nothing_behind());
    Ok(())
}

#[test]
#[ignore = "needs root, iperf3, OpenVPN and wireguard-go"]
fn every_vpn_carries_traffic_between_hosts_that_have_only_a_lan() -> Result<()> {
    let matrix = "vpn = ['plait', 'wireguard-go', 'openvpn', 'none'], cipher = 'chacha20-poly1305', rate = '20mbit'";
    let dir = with_plan("", &[("tunnel", matrix)])?;
    // Each iperf3 records the interfaces of the host that it runs on.
    let record =
        r#"test $1 = --version || echo $(sed -n 's/:.*//p' /proc/net/dev) >>hosts; PATH=${PATH#*:} exec iperf3 "$@""#;
    let path = dir.programs(&[("iperf3", record)])?;
    let text = printed(0, dir.command("run plan.toml --out out").env("PATH", path).output()?)?;
    assert_says(&text, "4 cases: the link is simulated");
    assert_says(&text, "tunnel, lan-to-lan, throughput");
    let cases = ["plait", "wireguard-go", "openvpn", "none"].map(|vpn| format!("{vpn} lan-to-lan"));
    assert_eq!(dir.cells("throughput", &["vpn", "ends"])?, cases);
    let hosts = dir.read("hosts");
    let is_on_a_lan = |host: &&str| host.contains("lan0") && !host.contains("wan0") && !host.contains("pb");
    assert_eq!(hosts.lines().filter(is_on_a_lan).count(), 8, "{hosts}");
    for throughput in dir.cells("throughput", &["value"])? {
        assert!((1.0..20e6).contains(&throughput.parse::<f64>()?), "{throughput} bit/s over a link of 20 Mbit/s");
    }
    assert!(all_positive(&dir, "latency_p50")? && dir.left_nothing_behind());
    Ok(())
}

#[test]
#[ignore = "needs root, age and OpenSSH"]
fn files_are_sealed_copied_and_split_over_channels() -> Result<()> {
    let tests = [
        ("seal", "program = ['plait', 'age'], size = '1MB'"),
        ("copy", "program = ['plait', 'scp'], size = '1MB'"),
        ("transfer", "channels = 3, size = '1MB', priority = 'first', pace = '50mbit'"),
    ];
    let dir = with_plan("", &tests)?;
    dir.run(0, "")?;
    assert_eq!(
        dir.cells("time", &["tool", "program"])?,
        ["seal plait", "seal age", "copy plait", "copy scp", "transfer "]
    );
    assert!(all_positive(&dir, "throughput")? && dir.left_nothing_behind());
    Ok(())
}

#[test]
fn a_program_that_is_too_old_is_named() -> Result<()> {
    let dir = with_plan("", &[("https", "server = 'nginx'"), ("copy", "program = 'scp'")])?;
    let path = dir.programs(&[("nginx", "echo nginx version: nginx/1.18.0 >&2"), ("ssh", "echo OpenSSH_8.4p1 >&2")])?;
    let text = printed(1, dir.command("check plan.toml").env("PATH", path).output()?)?;
    assert_says(&text, "the machine needs nginx 1.19.5 or later");
    assert_says(&text, "the machine needs ssh 8.7 or later");
    Ok(())
}

#[test]
fn a_rival_that_is_missing_or_too_old_for_offloads_is_named_and_fails_nothing() -> Result<()> {
    let old = [("iperf3", ""), ("nebula", "echo Version: 1.9.5"), ("nebula-cert", ""), ("ip", "")];
    for (programs, reason) in [(&old[..1], "lacks nebula"), (&old, "needs nebula 1.12 or later")] {
        let dir = with_plan("", &[("tunnel", "vpn = 'nebula', ends = 'gateway-to-gateway'")])?;
        dir.programs(&[programs, &old[3..]].concat())?;
        let text = printed(0, dir.command("run plan.toml --out out").env("PATH", dir.path("bin")).output()?)?;
        assert_says(&text, "1 case skipped: the ");
        assert_says(&text, reason);
        assert_says(&text, "they have offloads from 1.12 on");
    }
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs openssl"]
fn the_built_in_plans_hide_only_the_aes_and_carry_less_instructions() -> Result<()> {
    let capabilities = |mask: Option<&str>| -> Result<Vec<u64>> {
        let mut openssl = std::process::Command::new("openssl");
        openssl.args(["info", "-cpusettings"]).envs(mask.map(|mask| ("OPENSSL_ia32cap", mask)));
        let shown = printed(0, openssl.output()?)?;
        let words = shown.split_whitespace().next().unwrap_or_default().split("0x").skip(1);
        words.map(|word| Ok(u64::from_str_radix(word.trim_end_matches(':'), 16)?)).collect()
    };
    let (aes_ni, pclmulqdq, vaes, vpclmulqdq) = (1 << 57, 1 << 33, 1 << 41, 1 << 42);
    let mut expected = capabilities(None)?;
    expected[0] &= !(aes_ni | pclmulqdq);
    expected[1] &= !(vaes | vpclmulqdq);
    for name in ["quick", "hef", "tls", "adaptive", "offload"] {
        let plan = Workdir::new("")?.expect(0, &format!("plans {name}"))?;
        let mask = plan.split_once("OPENSSL_ia32cap = \"").and_then(|(_, rest)| rest.split('"').next());
        assert_eq!(capabilities(mask)?, expected, "{name}");
    }
    Ok(())
}
