//! The bearer token. It has no `Debug` and no `Display`, so it cannot be logged by accident.

use std::{fs::File, io::Read};

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD};
use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;

/// The header that carries it.
pub(crate) const HEADER: &str = "authorization";
const SCHEME: &str = "Bearer ";
const BASIC: &[u8] = b"Basic ";
/// Well within what HTTP/2 servers allow a request's headers.
const LONGEST: usize = 4096;

#[derive(Clone)]
pub(crate) struct Token {
    header: AsciiMetadataValue,
    /// Digests are compared, so that the time taken does not tell the token's length either.
    digest: blake3::Hash,
}

impl Token {
    /// White space around `secret`, such as a file's last newline, is not part of it.
    pub fn new(secret: &[u8]) -> Result<Self, &'static str> {
        const RULE: &str = "a token is 1 to 4,096 printable ASCII characters, without spaces";
        let secret = secret.trim_ascii();
        if !(1..=LONGEST).contains(&secret.len()) || !secret.iter().all(u8::is_ascii_graphic) {
            return Err(RULE);
        }
        let mut header = AsciiMetadataValue::try_from([SCHEME.as_bytes(), secret].concat()).map_err(|_| RULE)?;
        header.set_sensitive(true);
        troupe_input::secrets::hide(&String::from_utf8_lossy(secret), true);
        Ok(Self { header, digest: blake3::hash(secret) })
    }

    pub fn random() -> anyhow::Result<Self> {
        let mut bytes = [0; 32];
        File::open("/dev/urandom")
            .and_then(|mut file| file.read_exact(&mut bytes))
            .context("cannot read /dev/urandom")?;
        Self::new(blake3::Hash::from(bytes).to_hex().as_bytes()).map_err(anyhow::Error::msg)
    }

    pub fn secret(&self) -> &str {
        self.header.to_str().unwrap_or_default().trim_start_matches(SCHEME)
    }

    pub fn header(&self) -> AsciiMetadataValue {
        self.header.clone()
    }

    /// Whether a peer's `header` holds this token.
    pub fn is_in(&self, header: &[u8]) -> bool {
        header
            .split_at_checked(SCHEME.len())
            .is_some_and(|(scheme, offered)| scheme.eq_ignore_ascii_case(SCHEME.as_bytes()) && self.is(offered))
    }

    /// Whether `header` gives this token as the password of HTTP's Basic scheme, which is all that a browser can send.
    pub fn is_password_in(&self, header: &[u8]) -> bool {
        let encoded = header.split_at_checked(BASIC.len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(BASIC));
        let pair = encoded.and_then(|(_, encoded)| STANDARD.decode(encoded).ok()).unwrap_or_default();
        pair.splitn(2, |&byte| byte == b':').nth(1).is_some_and(|password| self.is(password))
    }

    pub fn is(&self, offered: &[u8]) -> bool {
        blake3::hash(offered).as_bytes().ct_eq(self.digest.as_bytes()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_under_its_scheme_matches() {
        let token = Token::new(b" sesame\n").unwrap();
        assert!(token.is_in(token.header().as_bytes()) && token.is_in(b"bearer sesame"));
        for wrong in ["", "sesame", "Bearer ", "Bearer sesam", "Bearer sesame1", "Bearer SESAME", "Digest sesame"] {
            assert!(!token.is_in(wrong.as_bytes()), "{wrong}");
        }
        assert!(!format!("{:?}", token.header()).contains("sesame"));
        assert!(!Token::random().unwrap().is_in(Token::random().unwrap().header().as_bytes()));
    }

    #[test]
    fn what_a_header_cannot_carry_is_no_token() {
        for wrong in ["", "\n", "two words", "two\nlines", "é", &"x".repeat(LONGEST + 1)] {
            assert!(Token::new(wrong.as_bytes()).is_err(), "{wrong}");
        }
    }
}
