//! What a program says of its own version.

use std::time::Duration;

use crate::host::Host;
use crate::tools::need::Need;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The first line that a program prints about itself. Some print it as an error, and some exit with one.
pub fn ask(host: &Host, need: &Need) -> Option<String> {
    let output = host.spawn(need.command().arg(need.version_flag?)).ok()?.output_within(TIMEOUT).ok()?;
    let line = output.stdout.lines().chain(output.stderr.lines()).next()?;
    let end = [" [", " Copyright", " - ", " (Library"].iter().filter_map(|tail| line.find(tail)).min();
    Some(line[..end.unwrap_or(line.len())].to_owned())
}

/// Whether the first number in `line` is below `oldest`. A line with none gets the benefit of the doubt.
pub fn is_older(line: &str, oldest: &str) -> bool {
    let numbers = |text: &str| -> Vec<u32> {
        let dotted =
            text.split(|letter: char| !letter.is_ascii_digit() && letter != '.').find(|word| word.contains('.'));
        dotted.unwrap_or_default().split('.').map_while(|number| number.parse().ok()).collect()
    };
    let found = numbers(line);
    !found.is_empty() && found < numbers(oldest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        for (line, oldest, older) in [
            ("nginx version: nginx/1.18.0 (Ubuntu)", "1.19.5", true),
            ("nginx version: nginx/1.19.5", "1.19.5", false),
            ("nginx version: nginx/1.19.10", "1.19.5", false),
            ("OpenSSH_8.4p1 Debian-5+deb11u3, OpenSSL 1.1.1w", "8.7", true),
            ("OpenSSH_10.0p2 Debian-7", "8.7", false),
            ("a build of our own", "8.7", false),
        ] {
            assert_eq!(is_older(line, oldest), older, "{line}");
        }
    }
}
