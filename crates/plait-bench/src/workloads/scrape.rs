//! What a `plait proxy` says that its card has done.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Usage {
    pub sealed_bytes: Split,
    pub signatures: Split,
    pub faults: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Split {
    card: u64,
    all: u64,
}

impl Split {
    /// The card's part of what was done since `before`, if anything was.
    pub fn percent_since(self, before: Self) -> Option<f64> {
        (self.all > before.all).then(|| 100.0 * (self.card - before.card) as f64 / (self.all - before.all) as f64)
    }
}

pub fn usage(address: SocketAddr) -> Result<Usage> {
    let mut server = TcpStream::connect(address)?;
    server.write_all(b"GET /metrics HTTP/1.1\r\nHost: bench.test\r\nConnection: close\r\n\r\n")?;
    let page = io::read_to_string(server)?;
    ensure!(page.contains("plait_proxy_sealed_bytes"), "this plait proxy does not use the engine");
    let split = |metric: &str| {
        let series = format!("plait_proxy_{metric}_total{{");
        let sum = |labels: &str| {
            let lines =
                page.lines().filter_map(|line| line.strip_prefix(&series)).filter(|line| line.starts_with(labels));
            lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
        };
        Split { card: sum("backend=\"provider:"), all: sum("") }
    };
    Ok(Usage { sealed_bytes: split("sealed_bytes"), signatures: split("signatures"), faults: split("card_faults").all })
}
