//! Text that a peer may have written, made safe for a log or a terminal.

const MAX_EXCERPT: usize = 300;

/// Escapes control characters, so that they can be seen and steer nothing.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The start of a message, without its control characters.
pub fn excerpt(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_EXCERPT).collect()
}
