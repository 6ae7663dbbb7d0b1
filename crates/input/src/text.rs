//! From a user's file to text whose lines end in `\n`.

use std::{borrow::Cow, fs, path::Path};

use encoding_rs::{Encoding, UTF_8};

use crate::InputError;

const MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads the file at `path` as UTF-8, unless it has another encoding's byte-order mark.
pub fn read(path: &Path) -> Result<String, InputError> {
    let bytes = fs::read(path).map_err(|error| InputError(format!("cannot read {}: {error}", path.display())))?;
    decode(bytes, UTF_8)
        .map_err(|(line, cause)| InputError(format!("{}:{line}: {cause}; save the file as UTF-8", path.display())))
}

/// Reads `bytes` in `encoding`, or in that of their byte-order mark. An error has its line. UTF-8 is not copied.
pub fn decode(mut bytes: Vec<u8>, encoding: &'static Encoding) -> Result<String, (usize, String)> {
    let (decoded, encoding, malformed) = encoding.decode(&bytes);
    if let Cow::Owned(text) = decoded {
        bytes = text.into_bytes();
    }
    plain_lines(&mut bytes);
    let text = String::from_utf8(bytes).map_err(|error| (1, error.to_string()))?;
    let cause = match (text.find(char::REPLACEMENT_CHARACTER).filter(|_| malformed), text.find('\0')) {
        (Some(at), _) => (at, format!("this is not {} text", encoding.name())),
        (None, Some(at)) => (at, "there is a NUL character here".into()),
        (None, None) => return Ok(text),
    };
    Err((1 + text[..cause.0].matches('\n').count(), cause.1))
}

/// Also drops the byte-order marks that joining files leaves, and the end-of-file character of DOS.
fn plain_lines(bytes: &mut Vec<u8>) {
    let (mut read, mut written) = (0, 0);
    while read < bytes.len() {
        while bytes[read..].starts_with(MARK) {
            read += MARK.len();
        }
        let end =
            bytes[read..].iter().position(|byte| matches!(byte, b'\r' | b'\n')).map_or(bytes.len(), |at| read + at);
        bytes.copy_within(read..end, written);
        written += end - read;
        read = end + if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 };
        if end < bytes.len() {
            bytes[written] = b'\n';
            written += 1;
        }
    }
    bytes.truncate(written);
    while bytes.pop_if(|last| *last == 0x1a).is_some() {}
}
