//! Keeps a card's calibration between starts. Losing the file costs only the time to measure again.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calibration::{Calibration, calibrate};
use super::device::Device;
use super::request::Fault;
use crate::Cipher;

const FILE: &str = "engine.json";
const VERSION: u32 = 1;

/// So that a calibration made on a busy machine does not stand for ever.
const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Serialize, Deserialize)]
struct Entry {
    version: u32,
    /// All that the calibration depends on.
    machine: String,
    calibration: Calibration,
}

pub(super) fn load_or_calibrate(
    folder: Option<&Path>,
    card: &Device,
    ciphers: &[Cipher],
) -> Result<Calibration, Fault> {
    let Some(folder) = folder else { return calibrate(card, ciphers) };
    let machine = machine(card);
    let fits = |entry: &Entry| {
        let Calibration { ciphers: tested, plans, .. } = &entry.calibration;
        (entry.version, &entry.machine, &tested[..]) == (VERSION, &machine, ciphers)
            && plans.iter().all(|(cipher, _)| ciphers.contains(cipher))
    };
    if let Some(entry) = read(folder).filter(fits) {
        return Ok(entry.calibration);
    }
    let entry = Entry { version: VERSION, machine, calibration: calibrate(card, ciphers)? };
    if let Err(error) = write(folder, &entry) {
        tracing::warn!("cannot keep the card's calibration in {}: {error}", folder.display());
    }
    Ok(entry.calibration)
}

fn machine(card: &Device) -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let names = ["model", "flags", "CPU implementer", "CPU part", "Features"];
    let first_core = cpuinfo.lines().take_while(|line| !line.is_empty());
    let processor: Vec<_> = first_core.filter(|line| names.iter().any(|name| line.starts_with(name))).collect();
    let libraries: Vec<_> = card.cpu.libraries().iter().map(|library| (library.name(), library.version())).collect();
    format!(
        "plait {}; {} {}; {libraries:?}; {} cores; {:?} {:?}; {}",
        env!("CARGO_PKG_VERSION"),
        card.name(),
        card.version(),
        card.cores,
        card.tuning.concurrency,
        card.tuning.plan,
        processor.join("; "),
    )
}

fn read(folder: &Path) -> Option<Entry> {
    let path = folder.join(FILE);
    let age = fs::metadata(&path).and_then(|file| file.modified()).ok()?.elapsed().ok()?;
    serde_json::from_slice(&fs::read(path).ok()?).ok().filter(|_| age < MAX_AGE)
}

fn write(folder: &Path, entry: &Entry) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec_pretty(entry)?)?;
    file.persist(folder.join(FILE))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Concurrency, Plan};

    #[test]
    fn version_1_is_still_read() {
        let frozen = r#"{"version":1,"machine":"m","calibration":{"ciphers":["aes-256-gcm"],
            "staffing":{"threads":1,"depth":32},
            "trials":[{"staffing":{"threads":1,"depth":32},"card_mb_per_s":9.0,"cpu_mb_per_s":5.0}],
            "plans":[["aes-256-gcm",{"min_size":4096,"min_batch_bytes":65536,"percent":50}]]}}"#;
        let Entry { calibration, .. } = serde_json::from_str(frozen).unwrap();
        assert_eq!(calibration.concurrency, Concurrency { threads: 1, depth: 32 });
        let plan = Plan { min_size: 4096, min_batch_bytes: 65_536, percent: 50 };
        assert_eq!(calibration.plan(Cipher::Aes256Gcm), Some(plan));
    }
}
