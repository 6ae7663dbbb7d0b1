//! Settings that can be written in more than one way.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Switch;

/// How many earlier turns the model sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "toml::Value")]
pub enum History {
    All,
    Last(u32),
}

impl TryFrom<toml::Value> for History {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match (value.as_str(), value.as_integer().map(u32::try_from)) {
            (Some("all"), _) => Ok(Self::All),
            (Some("none"), _) => Ok(Self::Last(0)),
            (_, Some(Ok(turns))) => Ok(Self::Last(turns)),
            _ => Err(format!("must be \"all\", \"none\" or a number of turns, not {value}")),
        }
    }
}

impl From<History> for toml::Value {
    fn from(history: History) -> Self {
        match history {
            History::All => "all".into(),
            History::Last(0) => "none".into(),
            History::Last(turns) => turns.into(),
        }
    }
}

pub(super) fn history_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "anyOf": [{ "enum": ["all", "none"] }, { "type": "integer", "minimum": 0 }] })
}

pub(super) fn one_or_many_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": ["array", "string"], "items": { "type": "string" } })
}

pub(super) fn targets_schema(_: &mut SchemaGenerator) -> Schema {
    let names = [
        "all-linear",
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
        "in_proj_qkv",
        "in_proj_z",
        "in_proj_b",
        "in_proj_a",
        "out_proj",
        "per_layer_input_gate",
        "per_layer_projection",
        "per_layer_model_projection",
    ];
    let name = format!("({})", names.join("|"));
    json_schema!({ "type": ["array", "string"], "items": { "enum": names }, "pattern": format!("^ *{name}( *, *{name})* *$") })
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Strings::deserialize(deserializer)? {
        Strings::One(list) => list.split(',').map(|item| item.trim().to_owned()).collect(),
        Strings::Many(items) => items,
    })
}

/// As PEFT does, this takes "all-linear" for every layer.
pub(super) fn targets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    one_or_many(deserializer).map(|names| if names == ["all-linear"] { Vec::new() } else { names })
}

impl Switch {
    /// The choice, unless it is left open.
    pub fn forced(self) -> Option<bool> {
        (self != Self::Auto).then_some(self == Self::On)
    }
}
