//! Where work is done.

use std::{collections::BTreeSet, fmt, str::FromStr};

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// One device, for a program that uses no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

/// Devices of one kind, each named once. A CPU's numbers only tell its replicas apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Devices {
    Auto,
    Cpu(Vec<usize>),
    Cuda(Vec<usize>),
}

impl Devices {
    /// Whether they are known to be the host's own cores.
    pub fn is_cpu(&self) -> bool {
        matches!(self, Self::Cpu(_))
    }
}

impl FromStr for Devices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown =
            || format!("`{text}` is not one of `auto`, `cpu`, `cuda`, `cuda:N` and a list such as `cuda:0,1`");
        let (kind, list) = text.split_once(':').unwrap_or((text, "0"));
        let of_kind = match kind {
            _ if text == "auto" => return Ok(Self::Auto),
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda,
            _ => return Err(unknown()),
        };
        let prefix = format!("{kind}:");
        let number = |item: &str| item.strip_prefix(&prefix).unwrap_or(item).parse().map_err(|_| unknown());
        let (numbers, mut seen) = (list.split(',').map(str::trim).map(number), BTreeSet::new());
        let numbers = numbers.collect::<Result<Vec<usize>, _>>()?;
        match numbers.iter().find(|&&number| !seen.insert(number)) {
            Some(number) => Err(format!("`{text}` names {prefix}{number} twice")),
            None => Ok(of_kind(numbers)),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Devices::Auto) => Ok(Self::Auto),
            Ok(Devices::Cpu(numbers)) if numbers.len() == 1 => Ok(Self::Cpu),
            Ok(Devices::Cuda(numbers)) if numbers.len() == 1 => Ok(Self::Cuda(numbers[0])),
            Ok(_) => Err("an actor takes one device, so start one for each".into()),
            Err(_) => Err(format!("`{text}` is not one of `auto`, `cpu`, `cuda` and `cuda:N`")),
        }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |numbers: &[usize]| Vec::from_iter(numbers.iter().map(usize::to_string)).join(",");
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu(numbers) if numbers == &[0] => write!(f, "cpu"),
            Self::Cpu(numbers) => write!(f, "cpu:{}", list(numbers)),
            Self::Cuda(numbers) => write!(f, "cuda:{}", list(numbers)),
        }
    }
}

impl TryFrom<String> for Devices {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Devices> for String {
    fn from(devices: Devices) -> Self {
        devices.to_string()
    }
}

pub(super) fn schema(_: &mut SchemaGenerator) -> Schema {
    let list = "^(cpu: *[0-9]+ *(, *(cpu:)?[0-9]+ *)*|cuda: *[0-9]+ *(, *(cuda:)?[0-9]+ *)*)$";
    json_schema!({ "anyOf": [{ "enum": ["auto", "cpu", "cuda"] }, { "type": "string", "pattern": list }] })
}
