//! One run of iperf3 through a tunnel.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::topology::Tunnel;
use crate::host::{COMMAND_TIMEOUT, Process, command};

pub struct Running {
    client: Process,
    _server: Process,
    length: Duration,
}

#[derive(Debug, PartialEq)]
pub struct Flow {
    /// Of payload that arrived.
    pub bits_per_second: f64,
    pub client_bound: bool,
}

/// What to send.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// By default, any that is free.
    pub port: Option<u16>,
    pub flows: u64,
    /// Floods UDP with this payload, in place of TCP.
    pub packet: Option<u64>,
    pub is_down: bool,
    pub settle: u64,
    pub seconds: u64,
}

pub fn start(tunnel: &Tunnel, Load { port, flows, packet, is_down, settle, seconds }: Load) -> Result<Running> {
    let (address, port) = (tunnel.address, port.map_or_else(|| tunnel.pair.server.free_port(), Ok)?);
    let server =
        tunnel.server.serve(command!["iperf3", "--server", "--one-off", "--bind", address, "--port", port], port)?;
    let kind = match packet {
        Some(size) => command!["--udp", "--bitrate", 0, "--length", size],
        // CUBIC fills any queue that it finds, as most real senders do.
        None => command!["--congestion", "cubic"],
    };
    let client = command!["iperf3", "--json", "--client", address, "--port", port, "--time", seconds, "--omit", settle]
        .args(command!["--parallel", flows].words)
        .args(kind.words)
        .args(is_down.then_some("--reverse"));
    Ok(Running { client: tunnel.client.spawn(client)?, _server: server, length: Duration::from_secs(settle + seconds) })
}

impl Running {
    pub fn finish(self) -> Result<Flow> {
        // Its JSON says more about a failure than its exit status does.
        let output = self.client.output_within(self.length + COMMAND_TIMEOUT)?;
        read(&serde_json::from_str(&output.stdout).with_context(|| format!("iperf3 failed: {}", output.tail()))?)
    }
}

fn read(report: &Value) -> Result<Flow> {
    if let Some(error) = report["error"].as_str() {
        bail!("iperf3 failed: {error}");
    }
    let end = &report["end"];
    let received = &end["sum_received"];
    let bits_per_second =
        received["bits_per_second"].as_f64().context("iperf3 gave no rate; UDP needs version 3.11")?;
    let busy =
        ["host_total", "remote_total"].iter().any(|side| end["cpu_utilization_percent"][side].as_f64() > Some(90.0));
    // A flood that loses packets has outrun the tunnel, however busy its sender was.
    Ok(Flow { bits_per_second, client_bound: busy && received["lost_percent"].as_f64() < Some(1.0) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_busy_sender_is_the_bottleneck_only_if_nothing_was_lost() {
        let flow = |busy: f64, lost: Option<f64>| {
            let received = json!({ "bits_per_second": 5.0, "lost_percent": lost });
            let cpu = json!({ "host_total": busy, "remote_total": 10.0 });
            read(&json!({ "end": { "sum_received": received, "cpu_utilization_percent": cpu } })).unwrap()
        };
        assert_eq!(flow(99.0, None), Flow { bits_per_second: 5.0, client_bound: true });
        assert!(!flow(99.0, Some(40.0)).client_bound);
        assert!(!flow(50.0, None).client_bound);
    }
}
