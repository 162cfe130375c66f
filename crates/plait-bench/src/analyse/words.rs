//! Numbers as a reader wants them.

use std::time::Duration;

/// Three significant digits, with thousands grouped.
pub fn number(value: f64) -> String {
    if value == 0.0 || !value.is_finite() {
        return value.abs().to_string();
    } else if !(1e-4..1e15).contains(&value.abs()) {
        return format!("{value:.2e}");
    }
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let decimals = (2.0 - rounded.abs().log10().floor()).max(0.0) as usize;
    let mut text = format!("{rounded:.decimals$}");
    if decimals == 0 {
        let first_digit = usize::from(rounded < 0.0);
        (first_digit + 1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    }
    text
}

/// What to divide values of about this size by, and the unit that they then have.
pub fn scale(size: f64, unit: &str) -> (f64, String) {
    let scalable = ["bit/s", "B/s", "B"].contains(&unit);
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (divisor, prefix) = prefixes.into_iter().find(|(step, _)| scalable && size.abs() >= *step).unwrap_or((1.0, ""));
    (divisor, format!("{prefix}{unit}"))
}

pub fn quantity(value: f64, unit: &str) -> String {
    let (divisor, unit) = scale(value, unit);
    with_unit(&number(value / divisor), &unit)
}

pub fn with_unit(number: &str, unit: &str) -> String {
    let space = if unit.is_empty() || unit.starts_with(['/', '%']) { "" } else { " " };
    format!("{number}{space}{unit}")
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// From RFC 3339, in UTC.
pub fn moment(stored: &str) -> String {
    stored.replace('T', " ").replace('Z', " UTC")
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64().ceil() as u64 {
        seconds @ ..120 => format!("about {seconds} s"),
        seconds @ ..7200 => format!("about {} min", (seconds + 30) / 60),
        seconds => format!("about {:.1} h", seconds as f64 / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.012345, 9.996, 99.96, 999.6, -1234.5, -123_456.0, 1_234_567.0].map(number);
        assert_eq!(shown, ["0", "0.0123", "10.0", "100", "1,000", "-1,230", "-123,000", "1,230,000"]);
        assert_eq!([quantity(5.5e9, "bit/s"), quantity(1200.0, "/s")], ["5.50 Gbit/s", "1,200/s"]);
    }
}
