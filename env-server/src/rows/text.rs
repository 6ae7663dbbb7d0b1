//! The text of a file that `[env.options]` names.

use std::{borrow::Cow, path::Path};

use encoding_rs::{Encoding, UTF_8};
use icu_normalizer::ComposingNormalizerBorrowed;
use troupe_service::{InputError, RunFile, text};

use super::Flaw;
use crate::env_options;

/// How workbooks, Parquet, Arrow and gzip begin.
const BINARY: [&[u8]; 5] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"ARROW1", b"\x1f\x8b"];
const ENCODINGS: &str = "such as \"windows-1252\", \"shift_jis\" or \"utf-16le\"";

/// Reads `path`, to which the setting `key` leads, in the `encoding` of the options.
pub(crate) fn read(run: &RunFile, key: &str, path: &Path, encoding: Option<&str>) -> Result<String, InputError> {
    let encoding = encoding.map_or(Ok(UTF_8), |label| {
        Encoding::for_label_no_replacement(label.as_bytes())
            .ok_or_else(|| run.error("env.options.encoding", format!("`{label}` is not an encoding, {ENCODINGS}")))
    })?;
    decode(env_options::read_file(run, key, path)?, encoding).map_err(|flaw| flaw.in_file(path))
}

pub(super) fn decode(bytes: Vec<u8>, encoding: &'static Encoding) -> Result<String, Flaw> {
    if BINARY.iter().any(|magic| bytes.starts_with(magic)) {
        return Err(Flaw::new(1, "this is a workbook, an archive or another binary file; save it as CSV or JSONL"));
    }
    text::decode(bytes, encoding).map_err(|(line, cause)| {
        Flaw::new(line, format!("{cause}; save the file as UTF-8, or set env.options.encoding to its own, {ENCODINGS}"))
    })
}

/// `text` in the form in which it is compared: NFC, so that an accent is the same however it was typed.
pub(crate) fn normalized(text: &str) -> Cow<'_, str> {
    ComposingNormalizerBorrowed::new_nfc().normalize(text)
}
