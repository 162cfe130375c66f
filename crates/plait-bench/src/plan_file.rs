//! A plan as it is written, before `plan` checks it.

use std::net::IpAddr;

use indexmap::IndexMap;
use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::metric::Better;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub title: Option<String>,
    #[serde(default)]
    pub about: String,
    pub repeat: Option<Spanned<Text>>,
    pub duration: Option<Spanned<Text>>,
    pub warmup: Option<Spanned<Text>>,
    pub baseline: Option<Spanned<Text>>,
    pub hosts: Option<Spanned<Hosts>>,
    #[serde(default)]
    pub setup: IndexMap<String, Spanned<Setup>>,
    #[serde(default)]
    pub test: Vec<Test>,
    #[serde(default)]
    pub tool: IndexMap<String, Spanned<OwnTool>>,
    #[serde(default)]
    pub figure: Vec<Spanned<Figure>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Hosts {
    pub server: Remote,
    pub client: Remote,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Remote {
    /// Without it, the host is this machine.
    pub ssh: Option<String>,
    #[serde(default)]
    pub ssh_options: Vec<Text>,
    pub address: Option<IpAddr>,
    /// A plait-bench that is installed there. Without it, this one is copied over for the run.
    pub program: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    #[serde(default)]
    pub env: IndexMap<String, Text>,
    pub must_increase: Option<Vec<Text>>,
    /// The only architecture on which the setup means anything.
    pub arch: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Test {
    pub name: Option<Spanned<String>>,
    pub tool: Spanned<String>,
    #[serde(default)]
    pub matrix: IndexMap<String, Spanned<Values>>,
    pub setups: Option<Spanned<Values>>,
    pub baseline: Option<Spanned<IndexMap<String, Text>>>,
    pub metrics: Option<Spanned<Values>>,
    pub repeat: Option<Spanned<Text>>,
    pub duration: Option<Spanned<Text>>,
    pub warmup: Option<Spanned<Text>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct OwnTool {
    #[serde(default)]
    pub packages: Vec<String>,
    pub command: Vec<Text>,
    /// Runs on the server while `command` runs on the client.
    pub server: Option<Vec<Text>>,
    pub timeout: Option<Text>,
    pub metrics: Vec<OwnMetric>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct OwnMetric {
    pub name: String,
    pub pattern: String,
    #[serde(default)]
    pub unit: String,
    #[serde(default, deserialize_with = "better")]
    pub better: Better,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Figure {
    pub what: String,
    pub published: Option<String>,
    pub test: String,
    pub metric: String,
    #[serde(default)]
    pub of: IndexMap<String, Text>,
    #[serde(default)]
    pub over: IndexMap<String, Text>,
    #[serde(default)]
    pub percent: bool,
    #[serde(default)]
    pub note: String,
}

fn better<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Better, D::Error> {
    let word = String::deserialize(deserializer)?.trim().to_ascii_lowercase();
    Better::deserialize(de::value::StringDeserializer::new(word))
}

/// A string, or a number or boolean that was written without quotes.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct Text(pub String);

/// A list of [`Text`], or one alone.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Values(pub Vec<String>);

impl TryFrom<Value> for Text {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Ok(Self(match value {
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            Value::Boolean(flag) => flag.to_string(),
            other => return Err(format!("invalid type: {}, expected a string or a number", other.type_str())),
        }))
    }
}

impl TryFrom<Value> for Values {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        values.into_iter().map(|value| Ok(Text::try_from(value)?.0)).collect::<Result<_, _>>().map(Self)
    }
}
