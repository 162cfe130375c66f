//! The axes of the built-in tools, and how their values are read.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;

/// The longest run, warm-up or delay that a plan may ask for.
const MAX_TIME: Duration = Duration::from_secs(24 * 3600);
const MAX_REPEATS: u32 = 10_000;

/// The coordinate that names a case's setup, beside its axes.
pub const SETUP: &str = "setup";

pub const LAN_TO_LAN: &str = "lan-to-lan";
pub const GATEWAY_TO_GATEWAY: &str = "gateway-to-gateway";
/// Unlike other axes, it is part of every result of a tool that has it, even where the plan leaves it out.
pub const ENDS: Axis =
    Axis::new("ends", Kind::Choice(&[LAN_TO_LAN, GATEWAY_TO_GATEWAY]), LAN_TO_LAN, "where traffic starts and ends");

/// One thing that a test can vary.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub name: &'static str,
    pub kind: Kind,
    /// Without one, leaving the axis out has the meaning that `about` gives.
    pub default: Option<&'static str>,
    pub about: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Choice(&'static [&'static str]),
    /// A whole number from the first to the second.
    Count(u64, u64),
    /// Bytes from the first to the second.
    Size(u64, u64),
    Rate,
    Time,
    /// A name that another program defines, and spells in lower case.
    Lower,
    /// A TLS suite, by OpenSSL's name.
    Suite,
}

impl Axis {
    pub const fn new(name: &'static str, kind: Kind, default: &'static str, about: &'static str) -> Self {
        Self { name, kind, default: Some(default), about }
    }

    pub const fn optional(name: &'static str, kind: Kind, about: &'static str) -> Self {
        Self { name, kind, default: None, about }
    }

    /// Checks a value, and returns it as the results will spell it.
    pub fn read(&self, value: &str) -> Result<String> {
        let value = value.trim();
        let within = |number: u64, least: u64, most: u64| {
            ensure!((least..=most).contains(&number), "{value} is not between {least} and {most}");
            Ok(())
        };
        match self.kind {
            Kind::Choice(choices) => match choices.iter().find(|choice| choice.eq_ignore_ascii_case(value)) {
                Some(choice) => return Ok((*choice).to_owned()),
                None => bail!("{value:?} is not one of {}", choices.join(", ")),
            },
            Kind::Count(least, most) => {
                let count = value.parse().ok().with_context(|| format!("{value:?} is not a whole number"))?;
                within(count, least, most)?;
                return Ok(count.to_string());
            }
            Kind::Size(least, most) => within(size(value)?, least, most)?,
            Kind::Rate => _ = rate(value)?,
            Kind::Time => _ = time(value)?,
            Kind::Lower | Kind::Suite => {
                // These go into other programs' configuration files.
                let plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
                ensure!(
                    value.starts_with(char::is_alphanumeric) && value.chars().all(plain),
                    "{value:?} is not a name"
                );
                let upper = matches!(self.kind, Kind::Suite);
                return Ok(if upper { value.to_ascii_uppercase() } else { value.to_ascii_lowercase() });
            }
        }
        let compact = value.replace(char::is_whitespace, "");
        Ok(match self.kind {
            Kind::Size(..) => compact.to_ascii_uppercase().replace('I', "i"),
            _ => compact.to_ascii_lowercase(),
        })
    }
}

/// A case's axis values over its tool's defaults. All have passed [`Axis::read`].
#[derive(Clone, Debug)]
pub struct Settings(pub IndexMap<String, String>);

impl Settings {
    pub fn get(&self, axis: &str) -> Option<&str> {
        self.0.get(axis).map(String::as_str)
    }

    /// The value of an axis that has a default.
    pub fn text(&self, axis: &str) -> &str {
        self.get(axis).expect("the axis has a default")
    }

    /// The value of a count or size axis that has a default.
    pub fn number(&self, axis: &str) -> u64 {
        size(self.text(axis)).expect("the plan was checked")
    }

    pub fn maybe_number(&self, axis: &str) -> Option<u64> {
        self.get(axis).map(|_| self.number(axis))
    }

    /// In bits per second.
    pub fn rate(&self, axis: &str) -> Option<u64> {
        self.get(axis).map(|value| rate(value).expect("the plan was checked"))
    }

    pub fn time(&self, axis: &str) -> Duration {
        time(self.text(axis)).expect("the plan was checked")
    }
}

fn size(text: &str) -> Result<u64> {
    parse_size::parse_size(text).ok().with_context(|| format!("{text:?} is not a size such as 140KB or 16KiB"))
}

fn rate(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let bits = lower.trim_end_matches("/s").strip_suffix("bit").and_then(|rest| size(rest.trim()).ok());
    bits.filter(|&bits| bits >= 1000).with_context(|| format!("{text:?} is not a rate such as 100mbit"))
}

pub fn time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .ok()
        .with_context(|| format!("{text:?} is not a duration such as \"10s\" or \"500ms\""))?;
    ensure!(time <= MAX_TIME, "{text:?} is longer than a day");
    Ok(time)
}

pub fn repeat(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_REPEATS).contains(count));
    count.with_context(|| format!("repeat must be a whole number from 1 to {MAX_REPEATS}, not {text:?}"))
}

pub fn duration(text: &str) -> Result<Duration> {
    let duration = time(text)?;
    ensure!(duration >= Duration::from_millis(10), "a run must last at least 10ms");
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(kind: Kind, value: &str) -> Result<String> {
        Axis::optional("axis", kind, "").read(value)
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        assert_eq!(read(Kind::Choice(&["nginx"]), " NGINX ").unwrap(), "nginx");
        assert_eq!(read(Kind::Size(0, 1 << 30), "140 kb").unwrap(), "140KB");
        assert_eq!(read(Kind::Size(0, 1 << 30), "16 kib").unwrap(), "16KiB");
        assert_eq!(read(Kind::Rate, "100 Mbit").unwrap(), "100mbit");
        assert_eq!(read(Kind::Suite, "aes128-sha").unwrap(), "AES128-SHA");
        assert_eq!(time(" 1.5 S").unwrap(), Duration::from_millis(1500));
    }

    #[test]
    fn units_are_decimal_unless_they_say_otherwise() {
        assert_eq!(size("140KB").unwrap(), 140_000);
        assert_eq!(size("16KiB").unwrap(), 16_384);
        assert_eq!(rate("1.5 Gbit/s").unwrap(), 1_500_000_000);
    }

    #[test]
    fn a_name_cannot_carry_configuration() {
        assert!(read(Kind::Suite, "AES128-SHA; include /etc/passwd").is_err());
        assert!(read(Kind::Lower, "-engine").is_err());
        assert!(read(Kind::Rate, "100MB").is_err());
        assert!(read(Kind::Count(1, 8), "0").is_err());
    }
}
