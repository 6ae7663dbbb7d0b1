//! What the `[env.options]` of several environments have in common.

use std::{fs, ops::RangeInclusive, path::Path};

use serde::Serialize;
use troupe_input::{InputError, nearest};
use troupe_settings::RunFile;

/// An error lists the scenarios if there are at most this many, and otherwise names the nearest.
const MOST_LISTED: usize = 8;

/// Checks the option `scenarios`, and gives those of `all` that it names. `chosen` is left with their names, once each
/// and in that order.
pub fn scenarios<T, N: Into<String>>(
    run: &RunFile,
    chosen: &mut Vec<String>,
    all: impl IntoIterator<Item = T>,
    name: impl Fn(&T) -> N,
) -> Result<Vec<T>, InputError> {
    let (known, all): (Vec<String>, Vec<_>) = all.into_iter().map(|it| (name(&it).into(), it)).unzip();
    let problem = match chosen.iter().find(|name| !known.contains(name)) {
        Some(name) if known.len() <= MOST_LISTED => format!("`{name}` is not one of {}", known.join(", ")),
        Some(name) => {
            let nearest = nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
            format!("there is no scenario `{name}`; the nearest one is `{nearest}`")
        }
        None if chosen.is_empty() => "name at least one, or leave the setting out".into(),
        None => {
            let served;
            (*chosen, served) = known.into_iter().zip(all).filter(|(name, _)| chosen.contains(name)).unzip();
            return Ok(served);
        }
    };
    Err(run.error("env.options.scenarios", problem))
}

/// Checks that `value`, given for the option `name`, is in `range`.
pub fn within(run: &RunFile, name: &str, value: u32, range: RangeInclusive<u32>) -> Result<(), InputError> {
    if range.contains(&value) {
        return Ok(());
    }
    let problem = format!("must be from {} to {}, not {value}", range.start(), range.end());
    Err(run.error(&format!("env.options.{name}"), problem))
}

/// The content of `path`, to which the setting `key` leads.
pub fn read_file(run: &RunFile, key: &str, path: &Path) -> Result<Vec<u8>, InputError> {
    fs::read(path).map_err(|error| run.error(key, format!("cannot read {}: {error}", path.display())))
}

/// `options` as [`crate::Environment::options`] gives them.
pub fn resolved(run: &RunFile, options: &impl Serialize) -> Result<toml::Table, InputError> {
    toml::Table::try_from(options).map_err(|error| run.error("env.options", error))
}
