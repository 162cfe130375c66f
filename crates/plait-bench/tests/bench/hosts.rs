//! Two hosts, each a namespace with a real sshd, reached through the real ssh.

use std::process::Command;

use anyhow::Result;
use plait_lab::{Host, Process, Switch, eventually};

use crate::browser::Browser;
use crate::{Workdir, assert_says};

const PLAN: &str = r#"
repeat = 1
duration = "1s"
warmup = "0s"
[hosts]
server = { ssh = "lab1", address = "192.0.2.1", ssh_options = ["-F", "ssh_config"] }
client = { ssh = "lab2", ssh_options = ["-F", "ssh_config"], program = "BENCH" }

[[test]]
tool = "https"
matrix = { topology = "direct", mtu = [1400, 1500], connections = 2 }

[[test]]
tool = "tunnel"
matrix = { vpn = "none", rate = "10mbit" }

[[test]]
tool = "tunnel"
matrix = { vpn = ["plait", "none"], ends = ["gateway-to-gateway", "lan-to-lan"], pace = "20mbit" }

[[test]]
tool = "whence"
[tool.whence]
server = ["iperf3", "--server", "--port", "{port}"]
command = ["iperf3", "--client", "{address}", "--port", "{port}", "--bytes", "1K"]
metrics = [{ name = "client", pattern = 'local 192\.0\.2\.(\d+)', better = "neither" }]
"#;

#[test]
#[ignore = "needs root, OpenSSH, nginx, wrk and iperf3"]
fn a_plan_runs_over_ssh_and_leaves_the_hosts_as_they_were() -> Result<()> {
    let dir = Workdir::new(&PLAN.replace("BENCH", crate::BENCH))?;
    let ([server, client, desktop], _switch) = lab(&dir)?;
    let bench = |status, arguments| crate::printed(status, desktop.attempt(dir.command(arguments), "")?);

    assert_says(&bench(1, "check plan.toml --connect")?, "cannot reach the server with `ssh lab1`");
    let _daemons = [sshd(&server, &dir)?, sshd(&client, &dir)?];
    bench(0, "run plan.toml --out out --only ends=gateway-to-gateway")?;
    assert_eq!([forwarded(&server)?, forwarded(&client)?], [0, 0]);
    let text = bench(0, "run plan.toml --out out --resume")?;
    assert!(forwarded(&server)? > 100 && forwarded(&client)? > 100);
    assert_says(&text, "1 case skipped: a link can be simulated only between namespaces");
    assert_says(&text, "1 case skipped: without a VPN, real hosts have no route to each other's LAN");
    let tunnels = ["plait gateway-to-gateway", "plait lan-to-lan", "none gateway-to-gateway"];
    assert_eq!(dir.cells("probe_loss", &["vpn", "ends"])?, tunnels);
    assert_eq!(dir.cells("connections_per_s", &["mtu"])?, ["1400", "1500"]);
    assert_eq!(dir.cells("client", &["value"])?, ["2"]);
    assert_says(&dir.read("out/report.html"), "<h2>The client</h2>");
    for host in [server, client] {
        assert_says(&shell(&host, "ip link show eth0")?, "mtu 1450");
        assert_eq!(shell(&host, "cd /proc/sys/net/ipv4; cat ip_forward conf/eth0/forwarding")?, "0\n0\n");
        eventually("the tunnels and LANs are gone", || Ok(!shell(&host, "ip address; ip route")?.contains("198.1")))?;
    }
    assert!(dir.left_nothing_behind());
    Ok(())
}

#[test]
#[ignore = "needs root, OpenSSH, iperf3 and chromedriver"]
fn the_page_runs_a_plan_on_two_hosts_through_a_forwarded_port() -> Result<()> {
    let (hosts, _) = PLAN.split_once("[[test]]").expect("the plan has tests");
    let (_, whence) = PLAN.rsplit_once("[[test]]").expect("the plan has tests");
    let dir = Workdir::new(&format!("{hosts}[[test]]{whence}").replace("BENCH", crate::BENCH))?;
    let ([server, client, desktop], _switch) = lab(&dir)?;
    let _daemons = [sshd(&server, &dir)?, sshd(&client, &dir)?];
    let page = server.spawn(dir.command("serve runs"))?;
    eventually("serve prints its address", || Ok(page.stdout().ends_with('\n')))?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-F", "ssh_config", "-oBatchMode=yes", "-N", "-L", "8000:127.0.0.1:9744", "lab1"])
        .current_dir(dir.path(""));
    let _forward = desktop.spawn(ssh)?;
    eventually("ssh listens", || Ok(shell(&desktop, "ss -ltn")?.contains("127.0.0.1:8000")))?;

    desktop.enter(|| {
        let browser = Browser::start_on(&desktop, &dir.path("profile"))?;
        browser.open(&page.stdout().trim().replace(":9744/", ":8000/compose"))?;
        browser.fill("[name=plan]", &dir.read("plan.toml"))?;
        browser.click("#start")?;
        browser.see("#state", "Finished")?;
        browser.see("#counts", "1 done")?;
        browser.click("#report")?;
        browser.see("main", "The client")
    })?;
    assert_says(&dir.read("runs/plan/results.csv"), "whence,1,client,2,");
    Ok(())
}

#[test]
fn check_runs_nothing_that_the_plan_names_unless_it_is_asked_to() -> Result<()> {
    let test = "[[test]]\ntool = 'sign'\n";
    let hosts = "[hosts]\nserver = { ssh = 'lab1', address = '192.0.2.1' }\nclient = { ssh = 'lab2' }\n";
    let dir = Workdir::new(&format!("{hosts}{test}"))?;
    dir.write("own.toml", &format!("[setup.own]\nenv = {{ PATH = 'bin' }}\n{test}"))?;
    let path = dir.programs(&[("ssh", "echo ssh >>ran; exit 1"), ("openssl", "echo openssl >>ran")])?;
    let remote = |status, arguments| crate::printed(status, dir.command(arguments).env("PATH", &path).output()?);

    assert_says(&remote(0, "check plan.toml")?, "Its hosts were not checked");
    assert_says(&remote(0, "check plan.toml --install")?, "Its hosts were not checked");
    dir.command("check own.toml").output()?;
    assert_eq!(dir.read("ran"), "");
    remote(1, "check plan.toml --connect")?;
    dir.command("check own.toml --connect").output()?;
    assert_eq!(dir.read("ran"), "ssh\nopenssl\n");
    Ok(())
}

/// Two hosts and a desktop on one switch, with the keys and the configuration that ssh needs.
fn lab(dir: &Workdir) -> Result<([Host; 3], Switch)> {
    let [server, client, desktop] = [Host::new("lab1")?, Host::new("lab2")?, Host::new("desktop")?];
    let mut switch = Switch::new()?;
    for (host, address) in [(&server, "192.0.2.1/24"), (&client, "192.0.2.2/24"), (&desktop, "192.0.2.3/24")] {
        switch.plug("eth0", (host, address))?;
        host.set_mtu("eth0", 1450)?;
    }
    Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(dir.path("key")).status()?;
    dir.write("known", &format!("* {}", dir.read("key.pub")))?;
    let config = "Host lab1\nHostName 192.0.2.1\nHost lab2\nHostName 192.0.2.2\nHost *\nIdentityFile key\nUserKnownHostsFile known\n";
    dir.write("ssh_config", config)?;
    Ok(([server, client, desktop], switch))
}

/// The packets that a host's kernel has forwarded.
fn forwarded(host: &Host) -> Result<u64> {
    Ok(shell(host, "awk '/^Ip: [0-9]/ { print $7 }' /proc/net/snmp")?.trim().parse()?)
}

fn shell(host: &Host, script: &str) -> Result<String> {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]);
    host.run(shell)
}

fn sshd(host: &Host, dir: &Workdir) -> Result<Process> {
    std::fs::create_dir_all("/run/sshd")?;
    let mut sshd = Command::new("/usr/sbin/sshd");
    sshd.args(["-D", "-e", "-f", "/dev/null", "-oStrictModes=no", "-oUsePAM=yes", "-oPidFile=none", "-h"])
        .arg(dir.path("key"));
    sshd.arg(format!("-oAuthorizedKeysFile={}", dir.path("key.pub").display()));
    sshd.arg(format!("-oSetEnv=TMPDIR={}", dir.path("tmp").display()));
    let sshd = host.spawn(sshd)?;
    eventually("sshd listens", || Ok(sshd.stderr().contains("Server listening")))?;
    Ok(sshd)
}
