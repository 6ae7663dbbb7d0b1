//! Keeps secrets out of whatever is logged or stored, even where a peer has echoed them.
//!
//! A process's secrets are its variables whose names say so, and whatever it is told to [`hide`].

use std::{borrow::Cow, collections::BTreeSet, env, net::IpAddr, sync::LazyLock};

use parking_lot::RwLock;

const HIDDEN: &str = "[secret]";
/// A shorter value is too likely to be an ordinary word, so it is looked for only in a server's own words.
const SHORTEST: usize = 8;
/// So is a value of letters alone, such as the password `postgres`, up to this length.
const LONGEST_WORD: usize = 16;
const SHORTEST_IN_ECHOES: usize = 4;

/// Each value, and whether it is hidden everywhere. The longest is last, since it may hold another.
static KNOWN: LazyLock<RwLock<BTreeSet<(usize, String, bool)>>> = LazyLock::new(|| {
    let variables = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    RwLock::new(
        variables.filter(|(name, value)| is_secret(name, value)).flat_map(|(_, value)| entries(&value, true)).collect(),
    )
});

/// Whether a variable, a header or an argument holds a credential, judging by its `name` and `value`.
pub fn is_secret(name: &str, value: &str) -> bool {
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase();
    let ends_in = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
    let login = value.split_once("://").and_then(|(_, rest)| rest.split(['/', ' ']).next()?.rsplit_once('@'));
    let has_password = login.is_some_and(|(login, _)| login.contains(':'));
    let is_long_key = ends_in(&["key"]) && value.len() >= 12 && !value.contains(' ');
    has_password
        || is_long_key && !ends_in(&["taskkey", "answerkey", "cachekey", "sortkey"])
        || ends_in(&["apikey", "apikeys", "accesskey", "secretkey", "privatekey", "authkey", "subscriptionkey", "xkey"])
        || ends_in(&["secret", "password", "passwd", "credential", "credentials", "auth", "authorization", "cookie"])
        || ends_in(&["token"]) && !ends_in(&["eostoken", "bostoken", "padtoken", "stoptoken", "endtoken", "masktoken"])
}

/// Hides `value` from now on: everywhere if it `is_secret`, and otherwise only where a server's words are quoted.
pub fn hide(value: &str, is_secret: bool) {
    KNOWN.write().extend(entries(value, is_secret));
}

/// `text` without any secret.
pub fn scrub(text: &str) -> Cow<'_, str> {
    replace(text, false)
}

/// A server's words, without any secret or any header's value.
pub fn scrub_echo(text: &str) -> Cow<'_, str> {
    replace(text, true)
}

/// Whether what is sent to `host` stays on this machine.
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// The value, and what follows a scheme such as `Bearer`.
fn entries(value: &str, everywhere: bool) -> Vec<(usize, String, bool)> {
    let parts = [value.trim()].into_iter().chain(value.trim().split_once(' ').map(|(_, rest)| rest));
    let parts = parts.filter(|part| part.len() >= SHORTEST_IN_ECHOES);
    let shortest = |part: &str| if part.chars().all(char::is_alphabetic) { LONGEST_WORD } else { SHORTEST };
    parts.map(|part| (part.len(), part.into(), everywhere && part.len() >= shortest(part))).collect()
}

fn replace(text: &str, all: bool) -> Cow<'_, str> {
    let known = KNOWN.read();
    known.iter().rev().filter(|(.., everywhere)| all || *everywhere).fold(text.into(), |text, (_, secret, _)| {
        if text.contains(secret) { text.replace(secret, HIDDEN).into() } else { text }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_known_by_its_name_or_by_the_password_in_its_address() {
        for name in ["OPENENV_API_KEY", "X-Api-Key", "hf_token", "clientSecret", "Authorization", "db_password"] {
            assert!(is_secret(name, "a"), "{name}");
        }
        for name in ["TROUPE_TOKEN_FILE", "max_tokens", "eos_token", "secret_word", "task_key", "X-Team"] {
            assert!(!is_secret(name, "https://a.example/b@c"), "{name}");
        }
        assert!(is_secret("database", "postgres://me:hush@db/tasks") && is_secret("openai_key", "sk-0123456789abcdef"));
        for value in ["Open https://shop.example as bob@example.com", "ssh://git@host/repo", "C major"] {
            assert!(!is_secret("task", value), "{value}");
        }
    }

    #[test]
    fn an_ordinary_word_is_hidden_only_in_a_servers_words() {
        hide("Bearer qzj-0123456789", true);
        hide("mauve", false);
        hide("heliotrope", true);
        assert_eq!(scrub("heliotrope"), "heliotrope");
        assert_eq!(scrub("key=qzj-0123456789, team=mauve"), "key=[secret], team=mauve");
        assert_eq!(scrub_echo("Bearer qzj-0123456789, team=mauve"), "[secret], team=[secret]");
    }
}
