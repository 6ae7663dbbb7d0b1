//! Finds a field by its name: among a row's columns, and then inside the one that it starts with.

use std::borrow::Cow;

use serde_json::value::RawValue;
use troupe_input::nearest;

use crate::{json, list, literal, quote};

/// Whether `name` is `field`, apart from case, surrounding space and how its words are joined.
pub fn is_field(name: &str, field: &str) -> bool {
    fn fold(name: &str) -> impl Iterator<Item = char> {
        let joined = name.trim().chars().map(|c| if c.is_whitespace() || c == '-' { '_' } else { c });
        joined.flat_map(char::to_lowercase)
    }
    // Most names differ from the first letter, and every row asks.
    if let ([one, ..], [other, ..]) = (name.as_bytes(), field.as_bytes())
        && one.is_ascii_alphanumeric()
        && other.is_ascii_alphanumeric()
        && !one.eq_ignore_ascii_case(other)
    {
        return false;
    }
    name == field || fold(name).eq(fold(field))
}

/// Each way to read `field` as a column's name and a path inside it, from the longest name to the shortest.
fn readings(field: &str) -> impl Iterator<Item = (&str, &str)> {
    let dots = field.bytes().enumerate().rev().filter(|&(at, byte)| byte == b'.' && at + 1 < field.len());
    [(field, "")].into_iter().chain(dots.map(|(at, _)| (&field[..at], &field[at + 1..])))
}

/// Whether the column `name` is `field`, or may hold it.
pub(crate) fn leads_to(name: &str, field: &str) -> bool {
    readings(field).any(|(column, _)| is_field(name, column))
}

/// Which of `names` has `field`, and the path to it inside that one. An exact spelling wins over one that is alike.
pub(crate) fn find<'a>(names: &[impl AsRef<str>], field: &'a str) -> Result<(usize, &'a str), String> {
    for (column, path) in readings(field) {
        for is_it in [|name: &str, column: &str| name == column, is_field] {
            let mut places = (0..names.len()).filter(|&place| is_it(names[place].as_ref(), column));
            match (places.next(), places.count()) {
                (None, _) => {}
                (Some(place), 0) => return Ok((place, path)),
                (_, more) => return Err(format!("{} fields are called `{column}`; rename all but one", more + 1)),
            }
        }
    }
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).filter(|name| !name.is_empty()).collect();
    Err(match nearest(field, names.iter().copied()) {
        Some(near) => {
            format!("no field `{field}`; the fields are {}, and the nearest is {}", list(&names), quote(near))
        }
        None => format!("no field `{field}`; the row has no fields"),
    })
}

/// The JSON at `path` inside the JSON `raw`. Text that spells a list or an object is entered too.
pub(crate) fn inside<'a>(raw: &'a str, path: &str) -> Result<Cow<'a, str>, String> {
    let unreadable = |error| format!("it is not valid JSON: {}", json::cause(&error));
    match raw.as_bytes().first() {
        _ if path.is_empty() => Ok(raw.into()),
        Some(b'{') => {
            let json::Members { names, values } = serde_json::from_str(raw).map_err(unreadable)?;
            let (place, path) = find(&names, path).map_err(|cause| format!("it has {cause}"))?;
            inside(values[place].get(), path)
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(raw).map_err(unreadable)?;
            let (index, path) = path.split_once('.').unwrap_or((path, ""));
            let item = index.parse().ok().and_then(|index: usize| items.get(index));
            let missing = || format!("`{index}` is no place in a list of {}, which counts from 0", items.len());
            inside(item.ok_or_else(missing)?.get(), path)
        }
        Some(b'"') => inside_text(&serde_json::from_str::<String>(raw).map_err(unreadable)?, path).map(Cow::Owned),
        _ => Err(format!("`{path}` would be inside {}", json::kind(raw))),
    }
}

pub(crate) fn inside_text(text: &str, path: &str) -> Result<String, String> {
    let spelt = literal::to_json(text).ok_or_else(|| format!("`{path}` would be inside the text {}", quote(text)))?;
    inside(&spelt, path).map(Cow::into_owned)
}
