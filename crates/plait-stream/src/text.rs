//! File names and other bytes that are usually, but not always, UTF-8.

use std::fmt;

use plait_core::text::printable;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// In JSON, a string if it is UTF-8 and an array of bytes if not. It displays with control characters escaped, so a
/// peer's text cannot drive the user's terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text(pub Vec<u8>);

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            write!(f, "{}{}", printable(chunk.valid()), chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => to.serialize_str(text),
            Err(_) => to.serialize_bytes(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or an array of bytes")
    }

    fn visit_str<E>(self, text: &str) -> Result<Text, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, bytes: A) -> Result<Text, A::Error> {
        Vec::deserialize(serde::de::value::SeqAccessDeserializer::new(bytes)).map(Text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_json_and_display_harmlessly() {
        for (bytes, json, shown) in
            [(&b"r\xc3\xa9\n\x1b"[..], r#""ré\n\u001b""#, r"ré\n\u{1b}"), (b"a\xff", "[97,255]", r"a\xff")]
        {
            let text = Text(bytes.to_vec());
            assert_eq!((serde_json::to_string(&text).unwrap().as_str(), text.to_string().as_str()), (json, shown));
            assert_eq!(serde_json::from_str::<Text>(json).unwrap(), text);
        }
    }
}
