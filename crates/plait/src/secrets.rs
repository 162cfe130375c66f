//! Keeps what plait.toml may hold in secret out of text that others read.

use serde_json::Value;

pub const HIDDEN: &str = "***";

/// Hides a URL's user and password, and a PKCS#11 URI's PIN.
pub fn hide(text: &str) -> String {
    let mut text = text.to_owned();
    // From the first `://` to the last `@`, since a password may hold either, and spaces too.
    if let Some((start, end)) = text.find("://").zip(text.rfind('@')).filter(|(start, end)| start < end) {
        text.replace_range(start + "://".len()..end, HIDDEN);
    }
    if let Some(start) = text.to_ascii_lowercase().find("pin-value=") {
        text.replace_range(start + "pin-value=".len().., HIDDEN);
    }
    text
}

/// A fault of the file without the line that it quotes.
pub fn summary(fault: &str) -> String {
    hide(fault.lines().next().unwrap_or_default())
}

/// The value of one of the file's keys, as it may be shown.
pub fn hide_value(key: &str, value: &mut Value) {
    let names_a_secret = key.split('_').any(|word| ["password", "pin", "secret", "token"].contains(&word));
    match value {
        Value::Null => {}
        _ if names_a_secret => *value = HIDDEN.into(),
        // A URL may be written in ways that `hide` does not know, such as `http:user:password@host`.
        Value::String(text) if key == "proxy" && !text.contains("://") && text.contains('@') => *text = HIDDEN.into(),
        Value::String(text) => *text = hide(text),
        // A hook's arguments are where a webhook's token goes.
        Value::Array(words) if key == "on_change" => words.iter_mut().skip(1).for_each(|word| *word = HIDDEN.into()),
        Value::Array(items) => items.iter_mut().for_each(|item| hide_value(key, item)),
        Value::Object(table) => table.iter_mut().for_each(|(key, value)| hide_value(key, value)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn passwords_pins_and_tokens_are_hidden_at_any_depth() {
        let mut file = json!({
            "on_change": ["/bin/notify", "https://chat.example.com/hunter2"],
            "path": [{"proxy": "http://u:hunter2@x@proxy:3128"}, {"proxy": "http:u:hunter2@proxy"}],
            "certs": [{"key": "pkcs11:token=lab?PIN-VALUE=hunter2&module-path=/p.so"}],
            "api_token": "hunter2",
        });
        hide_value("", &mut file);
        let shown = file.to_string();
        assert!(!shown.contains("hunter2"), "{shown}");
        assert!(["/bin/notify", "http://***@proxy:3128", "token=lab"].iter().all(|kept| shown.contains(kept)));
    }
}
