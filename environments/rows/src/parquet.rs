//! Rows from Parquet. Only the columns that matter are read, and their values are kept as JSON.

use std::{
    fmt::Write,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytes::Bytes;
use parquet::{
    basic::ConvertedType,
    errors::ParquetError,
    file::reader::{FileReader, SerializedFileReader},
    record::Field,
    schema::types::{Type, TypePtr},
};

use crate::{Fields, Flaw, Found, Value, fields, is_prompt_part, json};

/// Whether `bytes` start as Parquet does.
pub(crate) fn is_parquet(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PAR1\x15") || bytes.starts_with(b"PAR1") && bytes.ends_with(b"PAR1")
}

pub(crate) fn read(bytes: Vec<u8>, fields: Fields) -> Result<Found, Flaw> {
    // The crate panics on some kinds of damage.
    catch_unwind(AssertUnwindSafe(|| rows(bytes.into(), fields))).unwrap_or_else(|_| Err(damaged("it is damaged")))
}

fn damaged(cause: impl std::fmt::Display) -> Flaw {
    Flaw::of_file(format!("this cannot be read as Parquet: {:.200}", cause.to_string()))
}

fn rows(bytes: Bytes, fields: Fields) -> Result<Found, Flaw> {
    let reader = SerializedFileReader::new(bytes).map_err(damaged)?;
    let schema = reader.metadata().file_metadata().schema();
    let names: Vec<&str> = schema.get_fields().iter().map(|column| column.name()).collect();
    let places = fields.iter().map(|field| fields::find(&names, field).map_err(Flaw::of_file));
    let places: Vec<(usize, &str)> = places.collect::<Result<_, _>>()?;
    let is_read = |column: usize| fields.is_empty() || places.iter().any(|&(place, _)| place == column);
    let kept: Vec<usize> = (0..names.len()).filter(|&at| is_read(at) || is_prompt_part(names[at])).collect();
    let columns = kept.iter().map(|&at| schema.get_fields()[at].clone()).collect();
    let projection = Type::group_type_builder(schema.name()).with_fields(columns).build().map_err(damaged)?;

    let (mut found, mut values) = (Found::default(), vec![String::new(); names.len()]);
    for (row, number) in reader.get_row_iter(Some(projection)).map_err(damaged)?.zip(1..) {
        let flaw = |cause| Flaw::of_row(number, cause);
        for ((_, field), &at) in row.map_err(|error: ParquetError| damaged(error))?.get_column_iter().zip(&kept) {
            values[at].clear();
            write(&mut values[at], field, schema.get_fields().get(at), false)
                .ok_or_else(|| flaw(format!("the field `{}` holds bytes that are not text or JSON", names[at])))?;
            if !is_read(at) {
                found.unread("", names[at], Value::Json(&values[at]), number).map_err(flaw)?;
            }
        }
        if fields.is_empty() {
            found.add("", &json::object(names.iter().copied().zip(&values)), number);
        }
        for (field, &(at, path)) in fields.iter().zip(&places) {
            found.json("", &values[at], (field, path), number).map_err(flaw)?;
        }
    }
    Ok(found)
}

/// Appends `field`, whose type is `kind`, as JSON. Parquet gives each object of a list the members of all of them, so
/// those that are null `in_list` are left out.
fn write(json: &mut String, field: &Field, kind: Option<&TypePtr>, in_list: bool) -> Option<()> {
    fn part(kind: Option<&TypePtr>, at: usize) -> Option<&TypePtr> {
        kind.filter(|kind| kind.is_group())?.get_fields().get(at)
    }
    let text = |json: &mut String, text: &str| serde_json::to_string(text).ok().map(|quoted| *json += &quoted);
    let close = |json: &mut String, bracket| {
        json.truncate(json.trim_end_matches(',').len());
        json.push(bracket);
        Some(())
    };
    match field {
        Field::Str(raw) if kind.is_some_and(|kind| kind.get_basic_info().converted_type() == ConvertedType::JSON) => {
            serde_json::from_str::<&serde_json::value::RawValue>(raw).ok().map(|raw| *json += raw.get())
        }
        Field::Str(string) => text(json, string),
        Field::Bytes(bytes) => text(json, bytes.as_utf8().ok()?),
        Field::Group(members) => {
            json.push('{');
            for (at, (name, member)) in members.get_column_iter().enumerate() {
                if !(in_list && *member == Field::Null) {
                    text(json, name).map(|()| json.push(':'))?;
                    write(json, member, part(kind, at), in_list).map(|()| json.push(','))?;
                }
            }
            close(json, '}')
        }
        Field::ListInternal(list) => {
            json.push('[');
            for item in list.elements() {
                write(json, item, part(part(kind, 0), 0), true).map(|()| json.push(','))?;
            }
            close(json, ']')
        }
        Field::MapInternal(map) => {
            json.push('{');
            for (key, value) in map.entries() {
                if let Field::Str(name) = key { text(json, name) } else { text(json, &key.to_string()) }?;
                json.push(':');
                write(json, value, part(part(kind, 0), 1), in_list).map(|()| json.push(','))?;
            }
            close(json, '}')
        }
        Field::Float16(number) if number.is_finite() => write!(json, "{:?}", number.to_f32()).ok(),
        Field::Float(number) if number.is_finite() => write!(json, "{number:?}").ok(),
        Field::Double(number) if number.is_finite() => write!(json, "{number:?}").ok(),
        Field::Float16(_) | Field::Float(_) | Field::Double(_) => write!(json, "null").ok(),
        Field::Decimal(_) => write!(json, "{}", field.to_string().trim_end_matches('.')).ok(),
        Field::Date(_) | Field::TimeMillis(_) | Field::TimeMicros(_) => text(json, &field.to_string()),
        Field::TimestampMillis(_) | Field::TimestampMicros(_) => text(json, &field.to_string()),
        _ => write!(json, "{field}").ok(),
    }
}
