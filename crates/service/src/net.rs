//! Addresses, time-outs and pauses, the same for every service.

use std::{error::Error, iter, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tonic::{Status, transport::Endpoint};
use troupe_input::InputError;

/// A free port that only this machine can reach.
pub const LOOPBACK: &str = "127.0.0.1:0";

/// A peer that is frozen or cut off is noticed within the sum of these two.
pub(crate) const PING_EVERY: Duration = Duration::from_secs(10);
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// No pause of a [`Backoff`] is longer.
pub const LONGEST_BACKOFF: Duration = Duration::from_millis(800);
/// How long it may take to connect, to agree on TLS, and to show a credential.
pub(crate) const HANDSHAKE: Duration = Duration::from_secs(10);

/// Where to dial for `url`, which is `http://HOST:PORT`, `https://HOST:PORT` or just `HOST:PORT`.
pub fn endpoint(url: &str) -> Result<Endpoint, InputError> {
    Ok(Endpoint::from(troupe_input::address(url)?)
        .connect_timeout(HANDSHAKE)
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT))
}

/// A status as one line, with its root cause, which tonic's own text leaves out or repeats.
pub fn explain(status: &Status) -> String {
    match status.source().map(root_cause) {
        Some(cause) if !status.message().contains(&cause.to_string()) => format!("{}: {cause}", status.message()),
        _ if status.message().is_empty() => status.code().to_string(),
        _ => status.message().to_owned(),
    }
}

/// The last of `error`'s chain of causes.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    iter::successors(error.source(), |&error| error.source()).last().unwrap_or(error)
}

/// Pauses between attempts to reach a peer: doubling, capped, and jittered so that a fleet does not dial at once.
#[derive(Debug, Default)]
pub struct Backoff(Option<<ExponentialBuilder as BackoffBuilder>::Backoff>);

/// Jitter makes a pause up to twice as long.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(LONGEST_BACKOFF.as_millis() as u64 / 2))
    .with_jitter()
    .without_max_times();

impl Backoff {
    /// Whether no attempt has failed yet, which is when a failure is worth a log line.
    pub fn is_fresh(&self) -> bool {
        self.0.is_none()
    }

    /// Sleeps until the next attempt is due.
    pub async fn wait(&mut self) {
        let pause = self.0.get_or_insert_with(|| PAUSES.build()).next();
        tokio::time::sleep(pause.unwrap_or(LONGEST_BACKOFF)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_need_a_port_and_may_omit_the_scheme() {
        assert_eq!(endpoint("localhost:7").unwrap().uri(), "http://localhost:7");
        for wrong in ["localhost", "ftp://localhost:7", "https://localhost", "http://", "a b:7"] {
            assert!(endpoint(wrong).unwrap_err().0.contains(wrong));
        }
        assert!(!endpoint("http://me:secret@localhost:7").unwrap_err().0.contains("secret"));
    }

    #[test]
    fn pauses_grow_to_the_longest_and_no_further() {
        let pauses: Vec<_> = PAUSES.build().take(1000).collect();
        assert!(pauses[0] < LONGEST_BACKOFF / 10 && pauses.len() == 1000);
        assert!(pauses[5..].iter().all(|pause| (LONGEST_BACKOFF / 2..=LONGEST_BACKOFF).contains(pause)));
    }

    #[tokio::test]
    async fn an_open_address_is_refused_before_it_is_bound() {
        let error = crate::Door::default().listen("0.0.0.0:0", false).await.unwrap_err();
        assert!(error.is::<InputError>() && error.to_string().contains("--insecure"));
    }
}
