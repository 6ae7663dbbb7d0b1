//! A port for browsers and scrapers, behind the same door as the gRPC services.
//!
//! The token comes as `Authorization: Bearer`, as `x-api-key`, or as the password of `Basic`, for which a browser asks its user.

use anyhow::Context;
use axum::{
    Router,
    http::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE},
    response::{IntoResponse, Response},
};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Credentials, Door, door::Speech};

/// The response to a request with this path and these headers, which is turned away with this status and reason.
pub type Refuse = fn(&str, &HeaderMap, StatusCode, &str) -> Response;

/// A bound port that does not answer yet.
pub struct Site {
    door: Door,
    listener: TcpListener,
    url: String,
    insecure: bool,
}

impl Site {
    /// Binds `address`, which the user gave with `flag`. Anything but loopback needs a credential, or `insecure`.
    pub async fn open(flag: &str, address: &str, credentials: &Credentials, insecure: bool) -> anyhow::Result<Self> {
        // A process with no certificate of its own was given its authority only to check those that it dials.
        let client_authority = credentials.client_authority.clone().filter(|_| credentials.identity.is_some());
        let door = Door::new(&Credentials { client_authority, ..credentials.clone() })?;
        let listener = door.listen_for(flag, address, insecure).await?;
        Ok(Self { url: door.url(&listener)?, door, listener, insecure })
    }

    /// Its scheme and address, with no slash at the end.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves `router` until `shutdown`, to those who have the credential.
    pub async fn serve(self, router: Router, shutdown: CancellationToken) -> anyhow::Result<()> {
        self.serve_refusing(router, shutdown, |_, _, status, reason| {
            let ask = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Basic realm=\"Troupe\"")]);
            (status, ask, format!("{reason}\n")).into_response()
        })
        .await
    }

    /// The same, for clients that want their errors in a form of their own.
    pub async fn serve_refusing(
        self,
        router: Router,
        shutdown: CancellationToken,
        refuse: Refuse,
    ) -> anyhow::Result<()> {
        let speech = Speech::Web { any_host: self.insecure, refuse };
        let served = self.door.admit(self.listener, router.into(), speech, &shutdown).await;
        served.with_context(|| format!("the server at {} failed", self.url))
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };
    use troupe_input::InputError;

    use super::*;
    use crate::token::Token;

    async fn start(credentials: &Credentials, insecure: bool) -> String {
        let site = Site::open("--page", "127.0.0.1:0", credentials, insecure).await.unwrap();
        let address = site.url().trim_start_matches("http://").to_owned();
        tokio::spawn(site.serve(Router::new().fallback(get(async || "the page")), CancellationToken::new()));
        address
    }

    async fn ask(address: &str, path: &str, headers: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
        let request = format!("GET {path} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        answer
    }

    #[tokio::test]
    async fn the_token_is_a_bearer_or_a_password_and_no_path_is_exempt() {
        let credentials = Credentials { token: Some(Token::new(b"se:same").unwrap()), ..Credentials::default() };
        let address = start(&credentials, false).await;
        // `me:se:same`, then `me:sesame` and `se:same`.
        for right in ["Bearer se:same", "Basic bWU6c2U6c2FtZQ=="] {
            let answer = ask(&address, "/", &format!("host: learner.internal\r\nauthorization: {right}")).await;
            assert!(answer.ends_with("the page"), "{answer}");
        }
        for wrong in ["", "Bearer sesame", "Basic bWU6c2VzYW1l", "Basic c2U6c2FtZQ==", "Basic !"] {
            for path in ["/", "/grpc.health.v1.Health/Check"] {
                let answer = ask(&address, path, &format!("host: localhost\r\nauthorization: {wrong}")).await;
                assert!(answer.starts_with("HTTP/1.1 401") && answer.contains("www-authenticate: Basic"), "{answer}");
            }
        }
    }

    #[tokio::test]
    async fn with_no_credential_only_local_names_are_answered() {
        let (guarded, open) = (start(&Credentials::default(), false).await, start(&Credentials::default(), true).await);
        for host in ["localhost:1", "127.0.0.1:1", "[::1]:1"] {
            assert!(ask(&guarded, "/", &format!("host: {host}")).await.ends_with("the page"));
        }
        assert!(ask(&guarded, "/", "host: example.com").await.starts_with("HTTP/1.1 403"));
        assert!(ask(&open, "/", "host: example.com").await.ends_with("the page"));
    }

    #[tokio::test]
    async fn an_open_address_is_refused_by_the_name_of_its_flag() {
        let error = Site::open("--page", "0.0.0.0:0", &Credentials::default(), false).await.err().unwrap();
        assert!(error.is::<InputError>() && error.to_string().starts_with("--page 0.0.0.0:0"), "{error}");
    }
}
