//! Rates, sizes, shares and durations as people write them.

use std::{fmt, str::FromStr, time::Duration};

/// Reads types from strings, through their `FromStr`.
#[macro_export]
macro_rules! deserialize_from_str {
    ($($name:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

/// Gives a type the serde form of its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        $crate::deserialize_from_str!($name);
    };
}
pub(crate) use serde_as_text;

/// Text that is not a value of the kind asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct Invalid {
    text: String,
    expected: &'static str,
}

impl Invalid {
    pub(crate) fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.to_owned(), expected }
    }
}

/// Bits per second, counted on outer IP bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(pub u64);

const UNITS: [(&str, u64); 5] =
    [("tbit", 1_000_000_000_000), ("gbit", 1_000_000_000), ("mbit", 1_000_000), ("kbit", 1_000), ("bit", 1)];

impl FromStr for Rate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let lower = lower.strip_suffix("/s").unwrap_or(&lower);
        UNITS
            .iter()
            .find_map(|(unit, scale)| Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * *scale as f64))
            .filter(|bits| (1e3..=1e13).contains(bits))
            .map(|bits| Self(bits.round() as u64))
            .ok_or_else(|| {
                Invalid::new(text, "a rate from 1kbit to 10tbit, such as \"500kbit\", \"20mbit\" or \"1.5gbit\"")
            })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, scale) = UNITS.into_iter().find(|(_, scale)| self.0 >= *scale).unwrap_or(("bit", 1));
        write!(f, "{}{unit}", self.0 as f64 / scale as f64)
    }
}

serde_as_text!(Rate);

/// Bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let size = text.trim().parse().ok().map(|bytesize::ByteSize(bytes)| bytes);
        let expected = "a size from 1kB to 1PB, such as \"500kB\", \"10MB\" or \"1GiB\"";
        size.filter(|bytes| (1_000..=1_000_000_000_000_000).contains(bytes))
            .map(Self)
            .ok_or_else(|| Invalid::new(text, expected))
    }
}

/// Exactly, so that it reads back the same.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            ("GB", 1_000_000_000),
            ("GiB", 1 << 30),
            ("MB", 1_000_000),
            ("MiB", 1 << 20),
            ("kB", 1_000),
            ("KiB", 1 << 10),
        ];
        let (unit, scale) = units.into_iter().find(|(_, scale)| self.0.is_multiple_of(*scale)).unwrap_or(("B", 1));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

serde_as_text!(Size);

/// A rate, or a part of the path's rate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Share {
    Rate(Rate),
    Percent(f64),
}

impl Share {
    /// Bits per second on a path of `path` bits per second, if that can be known.
    pub fn of(self, path: Option<f64>) -> Option<f64> {
        match self {
            Self::Rate(rate) => Some(rate.0 as f64),
            Self::Percent(percent) => path.map(|path| path * percent / 100.0),
        }
    }
}

impl FromStr for Share {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let share = match text.trim().strip_suffix('%') {
            Some(number) => number.trim().parse().ok().filter(|n| *n > 0.0 && *n <= 100.0).map(Self::Percent),
            None => text.parse().ok().map(Self::Rate),
        };
        share.ok_or_else(|| Invalid::new(text, "a rate such as \"20mbit\", or a share above 0% and up to 100%"))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(rate) => rate.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

serde_as_text!(Share);

/// A duration of any length, zero included. Letter case does not matter, so `1M` is a minute.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| Invalid::new(text, "a duration such as \"500ms\", \"30s\" or \"10m\""))
}

/// For `#[serde(deserialize_with)]`: reads a [`Span`] into a plain duration.
pub fn deserialize_span<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    serde::Deserialize::deserialize(deserializer).map(|Span(duration)| duration)
}

/// For `#[serde(default)]`.
pub fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

/// A duration from one second to a hundred years.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// Any clock can have this added to it.
    pub const MAX: Duration = Duration::from_secs(100 * 366 * 86_400);
}

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let span = parse_duration(text).ok().filter(|span| (Duration::from_secs(1)..=Self::MAX).contains(span));
        let expected = "a duration from 1s to 100y, such as \"30s\", \"10m\", \"24h\" or \"90d\"";
        span.map(Self).ok_or_else(|| Invalid::new(text, expected))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            seconds if seconds > 0 && seconds.is_multiple_of(86_400) => write!(f, "{}d", seconds / 86_400),
            _ => humantime::format_duration(self.0).fmt(f),
        }
    }
}

serde_as_text!(Span);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_decimal_in_any_case_and_spacing() {
        for (text, bits) in [("48mbit", 48_000_000), (" 1.5 GBit ", 1_500_000_000), ("64 kbit/s", 64_000)] {
            assert_eq!(text.parse(), Ok(Rate(bits)));
            assert_eq!(Rate(bits).to_string().parse(), Ok(Rate(bits)));
        }
        for text in ["", "10", "10MB", "0mbit", "-1mbit", "nanmbit", "infgbit", "1,5mbit"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_read_back_exactly() {
        for (text, bytes) in [("5MB", 5_000_000), (" 10 mib ", 10 << 20), ("1.5gb", 1_500_000_000), ("1234 B", 1234)] {
            assert_eq!(text.parse(), Ok(Size(bytes)));
            assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }
        for text in ["", "10", "0MB", "-1MB", "10mbit", "1,5MB", "99999999999999999999999GB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_percentage_needs_the_paths_rate() {
        let share: Share = "10 %".parse().unwrap();
        assert_eq!((share.of(Some(50e6)), share.of(None)), (Some(5e6), None));
        assert_eq!("2mbit".parse::<Share>().unwrap().of(None), Some(2e6));
        assert!("0%".parse::<Share>().is_err() && "101%".parse::<Share>().is_err());
    }

    #[test]
    fn a_capital_m_is_still_minutes() {
        assert_eq!("10 M".parse(), Ok(Span(Duration::from_secs(600))));
        assert_eq!("90d".parse::<Span>().unwrap().to_string(), "90d");
        assert!("500ms".parse::<Span>().is_err());
    }
}
