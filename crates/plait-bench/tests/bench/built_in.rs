//! The built-in tools, against the real programs. These check what is measured and refused, never how fast it is.

use std::path::Path;

use anyhow::Result;
use plait_lab::needs;

use crate::{BENCH, Desk, assert_says, has_programs, printed};

const BRIEF: &str = "repeat = 1\nduration = '1s'\nwarmup = '0s'\n";

/// Cargo builds it for `cargo test --workspace`, and not for this crate alone.
fn has_plait() -> bool {
    needs::that(Path::new(BENCH).with_file_name("plait").is_file(), "the plait program, from `cargo build -p plait`")
}

/// `tests` has a tool and a matrix on each line.
fn desk(setups: &str, tests: &[(&str, &str)]) -> Result<Desk> {
    let tests: String =
        tests.iter().map(|(tool, matrix)| format!("[[test]]\ntool = '{tool}'\nmatrix = {{ {matrix} }}\n")).collect();
    let desk = Desk::new(&format!("{BRIEF}{setups}\n{tests}"))?;
    // Web servers reach their files as another user.
    std::fs::set_permissions(&desk.0, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    Ok(desk)
}

fn all_positive(desk: &Desk, metric: &str) -> Result<bool> {
    let values = desk.cells(metric, &["value"])?;
    Ok(!values.is_empty() && values.iter().all(|value| value.parse::<f64>().is_ok_and(|value| value > 0.0)))
}

#[test]
fn the_engine_and_the_pipeline_need_no_other_program() -> Result<()> {
    let cipher =
        "backend = ['auto', 'ring'], cipher = ['aes-192-gcm', 'integrity-only'], size = 100, cores = [1, 1024]";
    let desk = desk("", &[("cipher", cipher), ("aes-steps", "threads = [1, 4]")])?;
    let text = desk.run(0, "--duration 10ms")?;
    assert_says(&text, "1 case skipped: ring has no aes-192-gcm");
    assert_says(&text, "4 cases skipped: it asks for more cores than");
    assert_eq!(desk.rows("throughput")?.len(), 5);
    assert!(all_positive(&desk, "throughput")? && all_positive(&desk, "predicted_speedup")?);
    Ok(())
}

#[test]
fn https_runs_each_server_and_says_what_cannot_be() -> Result<()> {
    if !needs::root() || !has_programs(&["nginx", "haproxy", "wrk", "openssl"]) || !has_plait() {
        return Ok(());
    }
    let matrix = "topology = ['direct', 'proxy'], server = ['nginx', 'haproxy', 'plait'], cert = 'ecdsa-p256', mtu = 9000, \
                  cipher = ['ECDHE-ECDSA-AES128-GCM-SHA256', 'AES128-SHA'], connections = 2";
    let desk = desk("", &[("https", matrix)])?;
    let text = desk.run(0, "")?;
    assert_says(&text, "6 cases skipped: AES128-SHA cannot use an ecdsa-p256 certificate");
    assert_says(&text, "1 case skipped: plait proxy serves no pages by itself");
    let cases = ["direct nginx", "direct haproxy", "proxy nginx", "proxy haproxy", "proxy plait"];
    assert_eq!(desk.cells("connections_per_s", &["topology", "server"])?, cases);
    for metric in ["throughput", "cpu", "latency_p99"] {
        assert!(all_positive(&desk, metric)?, "{metric}");
    }
    assert!(desk.is_tidy());
    Ok(())
}

#[test]
fn check_finds_a_misspelt_suite() -> Result<()> {
    if has_programs(&["openssl"]) {
        let desk = desk("", &[("https", "cipher = ['AES128-GCM-SHA265', 'HIGH']")])?;
        let text = desk.expect(1, "check plan.toml")?;
        assert_says(&text, "OpenSSL has no suite named AES128-GCM-SHA265");
        assert_says(&text, "OpenSSL has no suite named HIGH");
    }
    Ok(())
}

#[test]
fn a_setup_that_encrypts_wrongly_is_never_timed() -> Result<()> {
    if !has_programs(&["openssl"]) {
        return Ok(());
    }
    let setups = "[setup.sound]\n[setup.broken]\nenv = { PATH = 'bin' }";
    let desk = desk(
        setups,
        &[("cipher", "backend = 'openssl', cipher = ['aes-128-gcm', 'aes-256-cbc', 'chacha20-poly1305']")],
    )?;
    // An `openssl` that prints nothing but succeeds.
    std::fs::create_dir(desk.path("bin"))?;
    std::os::unix::fs::symlink("/bin/true", desk.path("bin/openssl"))?;
    assert_says(&desk.run(1, "")?, "invalid: OpenSSL's aes-128-gcm gives a wrong answer");
    assert_eq!(desk.cells("throughput", &["setup"])?, ["sound"; 3]);
    Ok(())
}

#[test]
fn the_simulated_card_is_labelled_and_does_the_work() -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    if !has_programs(&["openssl"]) || !needs::that(cores > 1, "two cores") {
        return Ok(());
    }
    let desk = desk("", &[("adaptive", "mode = ['cpu', 'card'], depth = 8"), ("sign", "key = 'ecdsa-p256'")])?;
    assert_says(&desk.run(0, "--duration 50ms")?, "2 cases: the card is simulated");
    assert_eq!(desk.cells("in_flight", &["mode", "value"])?, ["card 8"]);
    assert!(all_positive(&desk, "card_share")? && all_positive(&desk, "signatures_per_s")?);
    Ok(())
}

#[test]
#[ignore = "needs root, iperf3, OpenVPN and wireguard-go"]
fn every_vpn_carries_traffic_between_hosts_that_have_only_a_lan() -> Result<()> {
    let matrix = "vpn = ['plait', 'wireguard-go', 'openvpn', 'none'], cipher = 'chacha20-poly1305', rate = '20mbit'";
    let desk = desk("", &[("tunnel", matrix)])?;
    // Each iperf3 records the interfaces of the host that it runs on.
    let record =
        r#"test $1 = --version || echo $(sed -n 's/:.*//p' /proc/net/dev) >>hosts; PATH=${PATH#*:} exec iperf3 "$@""#;
    let path = desk.programs(&[("iperf3", record)])?;
    let text = printed(0, desk.command("run plan.toml --out out").env("PATH", path).output()?)?;
    assert_says(&text, "4 cases: the link is simulated");
    assert_says(&text, "tunnel, lan-to-lan, throughput");
    let cases = ["plait", "wireguard-go", "openvpn", "none"].map(|vpn| format!("{vpn} lan-to-lan"));
    assert_eq!(desk.cells("throughput", &["vpn", "ends"])?, cases);
    let hosts = desk.read("hosts");
    let is_on_a_lan = |host: &&str| host.contains("lan0") && !host.contains("wan0") && !host.contains("pb");
    assert_eq!(hosts.lines().filter(is_on_a_lan).count(), 8, "{hosts}");
    assert!(all_positive(&desk, "throughput")? && all_positive(&desk, "latency_p50")? && desk.is_tidy());
    Ok(())
}

#[test]
fn files_are_sealed_copied_and_split_over_channels() -> Result<()> {
    if !needs::root() || !has_programs(&["age", "sshd", "scp"]) || !has_plait() {
        return Ok(());
    }
    let tests = [
        ("seal", "program = ['plait', 'age'], size = '1MB'"),
        ("copy", "program = ['plait', 'scp'], size = '1MB'"),
        ("transfer", "channels = 3, size = '1MB', priority = 'first', pace = '50mbit'"),
    ];
    let desk = desk("", &tests)?;
    desk.run(0, "")?;
    assert_eq!(
        desk.cells("time", &["tool", "program"])?,
        ["seal plait", "seal age", "copy plait", "copy scp", "transfer "]
    );
    assert!(all_positive(&desk, "throughput")? && desk.is_tidy());
    Ok(())
}
