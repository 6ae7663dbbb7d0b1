//! What the `[env.options]` of several environments have in common.

use std::{fs, ops::RangeInclusive, path::Path};

use serde::Serialize;
use troupe_input::{InputError, nearest};
use troupe_settings::RunFile;

/// An error lists the scenarios if there are at most this many, and otherwise names the nearest.
const MOST_LISTED: usize = 8;

/// Checks the option `scenarios`, and gives the `chosen` ones once each, in the order of `known`.
pub(crate) fn scenarios(run: &RunFile, chosen: &[String], mut known: Vec<String>) -> Result<Vec<String>, InputError> {
    let problem = match chosen.iter().find(|name| !known.contains(name)) {
        Some(name) if known.len() <= MOST_LISTED => format!("`{name}` is not one of {}", known.join(", ")),
        Some(name) => {
            let nearest = nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
            format!("there is no scenario `{name}`; the nearest one is `{nearest}`")
        }
        None if chosen.is_empty() => "name at least one, or leave the setting out".into(),
        None => {
            known.retain(|name| chosen.contains(name));
            return Ok(known);
        }
    };
    Err(run.error("env.options.scenarios", problem))
}

/// Checks that `value`, given for the option `name`, is in `range`.
pub(crate) fn within(run: &RunFile, name: &str, value: u32, range: RangeInclusive<u32>) -> Result<(), InputError> {
    if range.contains(&value) {
        return Ok(());
    }
    let problem = format!("must be from {} to {}, not {value}", range.start(), range.end());
    Err(run.error(&format!("env.options.{name}"), problem))
}

/// The content of `path`, to which the setting `key` leads.
pub(crate) fn read_file(run: &RunFile, key: &str, path: &Path) -> Result<Vec<u8>, InputError> {
    fs::read(path).map_err(|error| run.error(key, format!("cannot read {}: {error}", path.display())))
}

/// `options` as [`crate::Environment::options`] gives them.
pub(crate) fn resolved(run: &RunFile, options: &impl Serialize) -> Result<toml::Table, InputError> {
    toml::Table::try_from(options).map_err(|error| run.error("env.options", error))
}
