//! The client's side: `openssl s_client` checks a server, and wrk loads it. Neither gets the setup's variables.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::suite::Suite;
use crate::host::{COMMAND_TIMEOUT, command};
use crate::testbed::HostPair;
use crate::tools::interface::whole_seconds;
use crate::workloads::payload;

/// Nearly a full TLS record, so that it is above the size at which a card's driver keeps work on the CPU.
pub const CHECK_SIZE: u64 = 16_000;

/// A server, as its clients see it.
pub struct Target {
    pub endpoint: SocketAddr,
    /// The path of the client's OpenSSL configuration.
    pub configuration: String,
}

pub struct Load {
    pub size: u64,
    pub close: bool,
    pub connections: u64,
    pub cores: Vec<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Summary {
    pub requests: u64,
    pub errors: u64,
    pub elapsed: Duration,
    /// The 50th, 90th and 99th percentiles.
    pub latency_ms: [f64; 3],
}

impl Load {
    pub fn threads(&self) -> usize {
        self.cores.len().min(self.connections as usize)
    }
}

/// wrk has no option for any of this, but OpenSSL reads it from a file.
pub fn configure(pair: &HostPair, suite: &Suite) -> Result<String> {
    let (cipher, protocol) = (&suite.cipher, suite.protocol());
    let key = if suite.is_tls13() { "Ciphersuites" } else { "CipherString" };
    // In TLS 1.2 the client must also offer the curve of the server's certificate.
    let curve = suite
        .cert
        .strip_prefix("ecdsa-p")
        .map(|bits| format!("P-{bits}"))
        .filter(|curve| !suite.is_tls13() && *curve != suite.group);
    let groups = curve.map_or(suite.group.clone(), |curve| format!("{}:{curve}", suite.group));
    let text = format!(
        "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\nsystem_default = pinned\n[pinned]\n\
         MinProtocol = {protocol}\nMaxProtocol = {protocol}\n{key} = {cipher}\nGroups = {groups}\n"
    );
    pair.client.write(&format!("{cipher}-{groups}.cnf"), text)
}

/// Checks that the server agrees to the suite and key exchange, and that a page decrypts to the right bytes.
pub fn check(pair: &HostPair, server: &Target, suite: &Suite) -> Result<()> {
    pair.server.payload(CHECK_SIZE)?;
    let fetch = command!["openssl", "s_client", "-brief", "-ign_eof", "-connect", server.endpoint]
        .var("OPENSSL_CONF", &server.configuration)
        .input(format!("GET /{CHECK_SIZE} HTTP/1.1\r\nHost: bench.test\r\nConnection: close\r\n\r\n"));
    let output = pair.client.spawn(fetch)?.output_within(COMMAND_TIMEOUT)?;
    let field = |names: &[&str]| {
        let mut fields = output.stderr.lines().filter_map(|line| line.split_once(": "));
        fields.find(|(name, _)| names.contains(name)).map(|(_, value)| value)
    };
    let cipher =
        field(&["Ciphersuite"]).with_context(|| format!("no handshake with {}: {}", suite.cipher, output.tail()))?;
    ensure!(cipher == suite.cipher, "invalid: the server negotiated {cipher}, not {}", suite.cipher);
    if suite.uses_group() {
        let group = field(&["Server Temp Key", "Peer Temp Key", "Negotiated TLS1.3 group"]).unwrap_or("no group");
        let named = group.replace("prime256v1", "P-256").replace("secp384r1", "P-384");
        ensure!(named.contains(&suite.group), "invalid: the server negotiated {group}, not {}", suite.group);
    }
    let (head, body) = output.stdout.split_once("\r\n\r\n").unwrap_or_default();
    let status = head.lines().next().map_or_else(|| output.tail(), str::to_owned);
    ensure!(body.as_bytes() == payload::at(0, CHECK_SIZE as usize), "invalid: a known page arrived wrong ({status})");
    Ok(())
}

/// Returns wrk's summary and the CPU time that it used.
pub fn load(pair: &HostPair, server: &Target, load: &Load, duration: Duration) -> Result<(Summary, Duration)> {
    let connection = if load.close { "Connection: close" } else { "Connection: keep-alive" };
    let seconds = whole_seconds(duration);
    let wrk = command!["wrk", "--threads", load.threads(), "--connections", load.connections, "--duration", seconds]
        .args(["--timeout", "30", "--latency", "--header", connection])
        .arg(format!("https://{}/{}", server.endpoint, load.size))
        .var("OPENSSL_CONF", &server.configuration)
        .on(&load.cores);
    let wrk = pair.client.spawn(wrk)?;
    if duration.subsec_nanos() > 0 {
        // wrk takes whole seconds, but on SIGINT it ends at its next 100 ms tick and reports the time that it ran.
        wrk.until("start", || Ok(wrk.usage()?.catches_interrupt))?;
        wrk.interrupt_after(duration.saturating_sub(Duration::from_millis(40)).max(Duration::from_millis(20)))?;
    }
    let finished = wrk.finish(duration + COMMAND_TIMEOUT)?;
    Ok((summarise(&finished.output.stdout)?, finished.cpu))
}

fn summarise(printed: &str) -> Result<Summary> {
    let after = |label: &str| printed.lines().find_map(|line| line.trim().strip_prefix(label)).map(str::trim);
    ensure!(after("Non-2xx").is_none(), "the server answered with errors");
    let requests = printed.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse().ok());
    let rate = after("Requests/sec:").and_then(|rate| rate.parse::<f64>().ok());
    let (requests, rate): (u64, _) =
        requests.zip(rate).with_context(|| format!("wrk printed no summary: {printed}"))?;
    let counts = after("Socket errors:").unwrap_or_default().split([' ', ',']);
    let errors = counts.filter_map(|count| count.parse::<u64>().ok()).sum();
    ensure!(errors * 100 <= requests, "{errors} socket errors in {requests} requests");
    ensure!(requests > 0 && rate > 0.0, "no request was answered in time; try a longer duration or fewer connections");
    let latency = |percentile| {
        let time = after(percentile).and_then(|time| humantime::parse_duration(time).ok());
        anyhow::Ok(time.context("wrk printed no latencies")?.as_secs_f64() * 1e3)
    };
    let latency_ms = [latency("50%")?, latency("90%")?, latency("99%")?];
    Ok(Summary { requests, errors, elapsed: Duration::from_secs_f64(requests as f64 / rate), latency_ms })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRINTED: &str = "Running 2s test @ https://192.0.2.1:7500/0
  1 threads and 32 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency     1.20ms    1.02ms  20.11ms   90.11%
  Latency Distribution
     50%  500.00us
     75%    1.50ms
     90%    2.00ms
     99%    1.25s 
  3000 requests in 2.00s, 1.02MB read
  Socket errors: connect 1, read 2, write 0, timeout 4
Requests/sec:   1500.00
Transfer/sec:    510.00KB
";

    #[test]
    fn a_summary_is_read_in_all_its_units() {
        let expected =
            Summary { requests: 3000, errors: 7, elapsed: Duration::from_secs(2), latency_ms: [0.5, 2.0, 1250.0] };
        assert_eq!(summarise(PRINTED).unwrap(), expected);
    }

    #[test]
    fn errors_are_never_counted_as_speed() {
        assert!(summarise(&PRINTED.replace("read 2", "read 200")).is_err());
        assert!(summarise(&format!("{PRINTED}  Non-2xx or 3xx responses: 1\n")).is_err());
    }
}
