//! From a file's bytes to text whose lines end in `\n`.

use std::{borrow::Cow, path::Path};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::Flaw;

/// Reads UTF-8, UTF-16, or the Windows-1252 that spreadsheets save.
pub(super) fn decode(path: &Path, bytes: &[u8]) -> Result<String, Flaw> {
    let western = str::from_utf8(bytes).is_err() && looks_western(bytes);
    let (text, encoding) = decode_or(if western { WINDOWS_1252 } else { UTF_8 }, bytes)?;
    if encoding == WINDOWS_1252 {
        tracing::warn!("{} is not UTF-8, so it is read as Windows-1252", path.display());
    }
    Ok(text)
}

/// Reads UTF-8, or the UTF-16 in which Windows PowerShell saves redirected output.
pub(crate) fn decode_unicode(bytes: &[u8]) -> Result<String, Flaw> {
    decode_or(UTF_8, bytes).map(|(text, _)| text)
}

/// Uses `fallback` unless the first bytes show the encoding.
fn decode_or(fallback: &'static Encoding, bytes: &[u8]) -> Result<(String, &'static Encoding), Flaw> {
    let binary: [&[u8]; 5] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"ARROW1", b"\x1f\x8b"];
    if binary.iter().any(|magic| bytes.starts_with(magic)) {
        return Err(Flaw::new(1, "this is a workbook, an archive or another binary file; save it as CSV or JSONL"));
    }
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (utf_16(bytes).unwrap_or(fallback), 0));
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let text = plain_lines(text);
    if let Some(offset) = text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        let (before, from) = text.split_at(offset);
        let cause = if from.starts_with('\0') {
            "there is a NUL character here; remove it, or save the file as UTF-8 text".into()
        } else {
            format!("this is not {} text; save the file as UTF-8", encoding.name())
        };
        return Err(Flaw::new(1 + newlines(before), cause));
    }
    Ok((text, encoding))
}

pub(super) fn newlines(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

/// Recognizes UTF-16 that has no byte-order mark.
fn utf_16(bytes: &[u8]) -> Option<&'static Encoding> {
    match bytes {
        [1..=127, 0, _, 0, ..] => Some(UTF_16LE),
        [0, 1..=127, 0, ..] => Some(UTF_16BE),
        _ => None,
    }
}

/// Any bytes decode as Windows-1252, so this rules out what would be garbled: UTF-8 with a damaged part, and the
/// code pages of other scripts, in which whole words are outside ASCII.
fn looks_western(bytes: &[u8]) -> bool {
    let letters_only = |run: &[u8]| run.iter().all(|&byte| !byte.is_ascii() && !matches!(byte, 0x96 | 0x97 | 0xa0));
    bytes.utf8_chunks().all(|chunk| chunk.valid().is_ascii()) && !bytes.windows(4).any(letters_only)
}

/// Also drops the byte-order marks that joining files leaves, and the end-of-file character of DOS.
fn plain_lines(text: Cow<str>) -> String {
    let text = text.trim_end_matches('\u{1a}').replace("\r\n", "\n");
    text.split(['\r', '\n']).map(|line| line.trim_start_matches('\u{feff}')).collect::<Vec<_>>().join("\n")
}
