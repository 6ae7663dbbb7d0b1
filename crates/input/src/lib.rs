//! What a user hands over: files as text, addresses, secrets, and the error that blames their input.
//!
//! It must not know what any file means, so that every other crate may depend on it.

pub mod secrets;
pub mod text;

use std::fmt::Display;

use http::Uri;

/// The user's input is wrong, so retrying will not help. Anywhere in an error's chain, it means exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

impl InputError {
    /// An error that says `message`.
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

/// The one of `known` that is spelled most like `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |name: &str| strsim::jaro_winkler(&word.to_lowercase(), &name.to_lowercase());
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// A service's address, from `http://HOST:PORT`, `https://HOST:PORT` or just `HOST:PORT`.
pub fn address(url: &str) -> Result<Uri, InputError> {
    if url.contains('@') {
        // The URL is left out of the message, as it holds a secret.
        return Err(InputError::new("an address cannot carry a user name or password"));
    }
    let full = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let is_whole = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.port().is_some();
    full.parse().ok().filter(is_whole).ok_or_else(|| {
        InputError(format!("`{url}` is not an address of the form http://HOST:PORT or https://HOST:PORT"))
    })
}
