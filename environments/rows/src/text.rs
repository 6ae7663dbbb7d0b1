//! The text of a file that `[env.options]` names.

use std::{borrow::Cow, path::Path};

use encoding_rs::{Encoding, UTF_8};
use icu_normalizer::ComposingNormalizerBorrowed;
use troupe_environment::env_options;
use troupe_input::{InputError, text};
use troupe_settings::RunFile;

use crate::Flaw;

/// How workbooks, Parquet, Arrow and gzip begin.
const BINARY: [&[u8]; 5] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"ARROW1", b"\x1f\x8b"];
/// Where Python's name for an encoding is not one of the web's.
const PYTHON_NAMES: [(&str, &str); 7] = [
    ("utf-8-sig", "utf-8"),
    ("utf-16-le", "utf-16le"),
    ("utf-16-be", "utf-16be"),
    ("latin-1", "latin1"),
    ("cp932", "shift_jis"),
    ("cp936", "gbk"),
    ("cp949", "euc-kr"),
];
const ENCODINGS: &str = "such as \"windows-1252\", \"shift_jis\" or \"utf-16le\"";

/// Reads `path`, to which the setting `key` leads, in the `encoding` of the options.
pub fn read(run: &RunFile, key: &str, path: &Path, encoding: Option<&str>) -> Result<String, InputError> {
    decoded(run, (key, path), env_options::read_file(run, key, path)?, encoding)
}

pub(crate) fn decoded(
    run: &RunFile,
    (key, path): (&str, &Path),
    bytes: Vec<u8>,
    encoding: Option<&str>,
) -> Result<String, InputError> {
    let setting = if key.starts_with("warm_start.") { "warm_start.encoding" } else { "env.options.encoding" };
    let encoding = encoding.map_or(Ok(UTF_8), |label| {
        let python = PYTHON_NAMES.iter().find(|(name, _)| label.replace('_', "-").eq_ignore_ascii_case(name));
        Encoding::for_label_no_replacement(python.map_or(label, |(_, ours)| ours).as_bytes())
            .ok_or_else(|| run.error(setting, format!("`{label}` is not an encoding, {ENCODINGS}")))
    })?;
    // One setting serves several files, and a code page would garble one in UTF-8 without an error.
    if encoding.output_encoding() != UTF_8 && text::is_unmarked_utf8(&bytes) {
        let problem =
            format!("{} is in UTF-8, not {}; save all the files in one encoding", path.display(), encoding.name());
        return Err(run.error(setting, problem));
    }
    decode(bytes, encoding, setting).map_err(|flaw| flaw.in_file(path))
}

pub(crate) fn decode(bytes: Vec<u8>, encoding: &'static Encoding, setting: &str) -> Result<String, Flaw> {
    if BINARY.iter().any(|magic| bytes.starts_with(magic)) {
        return Err(Flaw::new(1, "this is a workbook, an archive or another binary file; save it as CSV or JSONL"));
    }
    text::decode(bytes, encoding).map_err(|(line, cause)| {
        Flaw::new(line, format!("{cause}; save the file as UTF-8, or set {setting} to its own, {ENCODINGS}"))
    })
}

/// `text` in the form in which it is compared: NFC, so that an accent is the same however it was typed.
pub fn normalized(text: &str) -> Cow<'_, str> {
    if text.is_ascii() { text.into() } else { ComposingNormalizerBorrowed::new_nfc().normalize(text) }
}
