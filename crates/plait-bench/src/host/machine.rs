//! A record of the machine that a result came from.

use std::fs;
use std::path::Path;

/// The CPU's features that bear on cryptography, on x86-64 and on aarch64.
const FEATURES: &str = "aes pclmulqdq vaes vpclmulqdq avx avx2 avx512f avx512ifma gfni sha_ni adx \
                        pmull sha2 sha512 asimd sve sve2";
/// The PCI classes of encryption controllers, co-processors (Intel QAT) and processing accelerators.
const CARD_CLASSES: [&str; 3] = ["0x10", "0x0b40", "0x12"];

pub fn record(usable_cores: usize) -> Vec<(String, String)> {
    let (cpu, uname) = (read("/proc/cpuinfo"), rustix::system::uname());
    let flags = field(&cpu, "flags").or(field(&cpu, "Features")).unwrap_or_default();
    let has = |feature: &str| flags.split(' ').any(|flag| flag == feature);
    let model = match field(&cpu, "model name") {
        Some(name) => {
            let number = |name| field(&cpu, name).unwrap_or("?");
            format!("{name} (family {}, model {})", number("cpu family"), number("model"))
        }
        None => format!("part {}", field(&cpu, "CPU part").unwrap_or("unknown")),
    };
    let memory = field(&read("/proc/meminfo"), "MemTotal").and_then(|kib| kib.split(' ').next()?.parse::<f64>().ok());
    let system = read("/etc/os-release");
    let system = system.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or_default();
    let devices = crypto_devices();
    let facts = [
        ("CPU", model),
        ("Cores", format!("{usable_cores}{}", if has("hypervisor") { ", in a virtual machine" } else { "" })),
        ("CPU features", FEATURES.split(' ').filter(|feature| has(feature)).collect::<Vec<_>>().join(" ")),
        ("Governor", read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")),
        ("Memory", memory.map(|kib| format!("{:.1} GiB", kib / 1_048_576.0)).unwrap_or_default()),
        ("Kernel", format!("Linux {} on {}", uname.release().to_string_lossy(), uname.machine().to_string_lossy())),
        ("System", system.trim_matches('"').to_owned()),
        ("Crypto devices", if devices.is_empty() { "none".to_owned() } else { devices.join(", ") }),
    ];
    facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.to_owned(), value)).collect()
}

fn crypto_devices() -> Vec<String> {
    let entries = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten();
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let cards = entries("/sys/bus/pci/devices").filter_map(|entry| {
        let path = entry.path();
        let class = read(path.join("class"));
        CARD_CLASSES.iter().any(|prefix| class.starts_with(prefix)).then(|| {
            let driver = fs::read_link(path.join("driver")).unwrap_or_default();
            let driver = driver.file_name().map_or("no driver".into(), |name| name.to_string_lossy());
            format!("PCI {} ({}:{}, {driver})", name(entry), read(path.join("vendor")), read(path.join("device")))
        })
    });
    let nodes = entries("/dev").map(name).filter(|name| name.starts_with("qat") || name == "crypto");
    let mut devices: Vec<_> = cards.chain(entries("/sys/class/uacce").map(name)).chain(nodes).collect();
    devices.sort();
    devices
}

/// What a file holds; nothing on a machine that lacks it.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}
