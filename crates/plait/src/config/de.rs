//! A serde reader for a TOML document, whose errors speak of keys, lists and tables, and say where they are.
//!
//! toml_edit's own reader turns serde's errors into text at once, in Rust's terms.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Range;

use serde::de::value::StrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Error as _, Expected, Unexpected, Visitor};
use toml_edit::{Item, TableLike, Value};

use super::check::unknown_key;

pub fn from_item<'de, T: Deserialize<'de>>(item: &Item) -> Result<T, Error> {
    read(PhantomData, item)
}

fn read<'de, S: DeserializeSeed<'de>>(seed: S, item: &Item) -> Result<S::Value, Error> {
    seed.deserialize(Reader(item)).map_err(|error| error.or_at(item.span()))
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub span: Option<Range<usize>>,
}

impl Error {
    /// The innermost position is kept.
    fn or_at(self, span: Option<Range<usize>>) -> Self {
        Self { span: self.span.or(span), ..self }
    }
}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self { message: message.to_string(), span: None }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_value(found, expected)
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::custom(format_args!("found {found}, expected {expected}"))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::custom(unknown_key(key, known.iter().copied()))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format_args!("missing key `{key}`"))
    }
}

struct Reader<'a>(&'a Item);

impl Reader<'_> {
    fn mismatch(&self, expected: &dyn Expected) -> Error {
        let found = match self.0.as_value() {
            Some(Value::String(text)) => Unexpected::Str(text.value()),
            Some(Value::Integer(number)) => Unexpected::Signed(*number.value()),
            Some(Value::Float(number)) => Unexpected::Float(*number.value()),
            Some(Value::Boolean(flag)) => Unexpected::Bool(*flag.value()),
            Some(Value::Datetime(_)) => Unexpected::Other("a date or a time"),
            _ => Unexpected::Other(if self.0.is_table_like() { "a table" } else { "a list" }),
        };
        Error::invalid_type(found, expected)
    }
}

/// Each method reads the item if it passes the test, and otherwise says what was expected.
macro_rules! expect {
    ($($method:ident: $fits:expr, $expected:literal;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            if $fits(self.0) { self.deserialize_any(visitor) } else { Err(self.mismatch(&$expected)) }
        }
    )*};
}

fn is_integer<T: TryFrom<i64>>(item: &Item) -> bool {
    item.as_integer().is_some_and(|number| T::try_from(number).is_ok())
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.0.as_table_like(), self.0.as_value()) {
            (Some(table), _) => visitor.visit_map(Entries { table, rest: table.iter(), key: "" }),
            (_, Some(Value::String(text))) => visitor.visit_str(text.value()),
            (_, Some(Value::Integer(number))) => visitor.visit_i64(*number.value()),
            (_, Some(Value::Float(number))) => visitor.visit_f64(*number.value()),
            (_, Some(Value::Boolean(flag))) => visitor.visit_bool(*flag.value()),
            (_, Some(Value::Datetime(_))) => Err(self.mismatch(&visitor)),
            _ => visitor.visit_seq(Elements((0..).map_while(|index| self.0.get(index)))),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Item::ArrayOfTables(_) | Item::Value(Value::Array(_)) => self.deserialize_any(visitor),
            Item::Table(_) => Err(Error::custom("there can be several of these tables: write it in double brackets")),
            _ => Err(self.mismatch(&"a list in [ ]")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    expect! {
        deserialize_string: Item::is_str, "text in quotes";
        deserialize_bool: Item::is_bool, "true or false, without quotes";
        deserialize_u8: is_integer::<u8>, "a small whole number, from 0 up";
        deserialize_u16: is_integer::<u16>, "a whole number from 0 to 65535";
        deserialize_u32: is_integer::<u32>, "a whole number from 0 to 4294967295";
        deserialize_u64: is_integer::<u64>, "a whole number, from 0 up";
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct map struct enum identifier
        ignored_any
    }
}

struct Elements<I>(I);

impl<'de, 'a, I: Iterator<Item = &'a Item>> de::SeqAccess<'de> for Elements<I> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.0.next().map(|item| read(seed, item)).transpose()
    }
}

struct Entries<'a> {
    table: &'a dyn TableLike,
    rest: toml_edit::Iter<'a>,
    key: &'a str,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((key, _)) = self.rest.next() else { return Ok(None) };
        self.key = key;
        let span = self.table.key(key).and_then(|key| key.span());
        seed.deserialize(StrDeserializer::<Error>::new(key)).map(Some).map_err(|error| error.or_at(span))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let (key, item) = self.table.get_key_value(self.key).expect("serde asks for a key before its value");
        // A table that is only implied by a dotted key has no position of its own.
        read(seed, item).map_err(|error| error.or_at(key.span()))
    }
}
