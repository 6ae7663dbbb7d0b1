//! Checks every call's credentials before any service sees it.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{
    Status,
    body::Body,
    codegen::http::{HeaderValue, Request, Response, StatusCode, header::HOST, uri::Authority},
    service::Routes,
    transport::server::TlsConnectInfo,
};
use tower::ServiceExt;
use tracing::warn;

use super::lobby::Visit;
use crate::{
    token::{self, Token},
    web::Refuse,
};

/// Probes carry no credential, and learn only whether the server is up.
const HEALTH: &str = "/grpc.health.v1.Health/";
/// Where Anthropic's clients put their key.
const API_KEY: &str = "x-api-key";
/// Refusals get one log line in this long, however many there are.
const QUIET: Duration = Duration::from_secs(60);

/// What a door's clients speak.
#[derive(Clone, Copy)]
pub(crate) enum Speech {
    Grpc,
    /// Plain HTTP. Unless `any_host`, a door with no credential answers only to `localhost` and to addresses.
    Web {
        any_host: bool,
        refuse: Refuse,
    },
}

/// What a call must come with.
#[derive(Clone, Default)]
pub(super) struct Rules {
    pub tls: bool,
    pub certificate: bool,
    pub token: Option<Token>,
}

impl Rules {
    pub fn ask_nothing(&self) -> bool {
        !self.tls && self.token.is_none()
    }

    /// The error is for the client's user to read.
    fn check_tls(&self, request: &Request<Body>) -> Result<(), &'static str> {
        let tls = request.extensions().get::<TlsConnectInfo<Arc<Visit>>>();
        if self.tls && tls.is_none() {
            return Err("the server speaks TLS; write its address with https://");
        }
        if self.certificate && tls.and_then(TlsConnectInfo::peer_certs).is_none_or(|chain| chain.is_empty()) {
            return Err("the server needs a client certificate; give one with --tls-cert and --tls-key");
        }
        Ok(())
    }

    fn check_grpc(&self, request: &Request<Body>) -> Result<(), &'static str> {
        self.check_tls(request)?;
        match (&self.token, request.headers().get(token::HEADER)) {
            (Some(_), None) => Err("the server needs a token; set TROUPE_TOKEN or give --token-file"),
            (Some(token), Some(header)) if !token.is_in(header.as_bytes()) => {
                Err("the token is wrong; TROUPE_TOKEN or --token-file must hold the server's")
            }
            _ => Ok(()),
        }
    }

    fn check_web(&self, request: &Request<Body>, any_host: bool) -> Result<(), Refusal> {
        let forbid = |reason| Refusal { status: StatusCode::FORBIDDEN, reason };
        // Checked before the token, so that a browser never asks its user to send it in clear.
        self.check_tls(request).map_err(forbid)?;
        match &self.token {
            Some(token) => {
                let header = request.headers().get(token::HEADER).map(HeaderValue::as_bytes);
                let is_key = request.headers().get(API_KEY).is_some_and(|key| token.is(key.as_bytes()));
                if is_key || header.is_some_and(|header| token.is_in(header) || token.is_password_in(header)) {
                    return Ok(());
                }
                let reason =
                    "the server needs its token, as `Authorization: Bearer TOKEN` or as the password of any user";
                Err(Refusal { status: StatusCode::UNAUTHORIZED, reason })
            }
            None if any_host || self.certificate || is_for_no_domain(request) => Ok(()),
            None => {
                Err(forbid("with no credential the server answers only to localhost or an IP address; see --insecure"))
            }
        }
    }
}

/// A web page elsewhere can point its own domain at loopback, and so have a browser read this port for it.
fn is_for_no_domain(request: &Request<Body>) -> bool {
    let header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(header).is_none_or(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

#[derive(Clone, Copy)]
struct Refusal {
    status: StatusCode,
    reason: &'static str,
}

impl Refusal {
    fn answer(&self, speech: Speech, request: &Request<Body>) -> Response<Body> {
        match speech {
            Speech::Grpc => Status::unauthenticated(self.reason).into_http(),
            Speech::Web { refuse, .. } => {
                refuse(request.uri().path(), request.headers(), self.status, self.reason).map(Body::new)
            }
        }
    }
}

/// Stands before `routes`.
pub(super) struct Guard {
    rules: Rules,
    speech: Speech,
    routes: Routes,
    last_logged: Mutex<Option<Instant>>,
}

impl Guard {
    pub fn new(rules: Rules, speech: Speech, routes: Routes) -> Arc<Self> {
        Arc::new(Self { rules, speech, routes: routes.prepare(), last_logged: Mutex::default() })
    }

    pub async fn answer(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let verdict = match self.speech {
            Speech::Grpc => {
                self.rules.check_grpc(&request).map_err(|reason| Refusal { status: StatusCode::UNAUTHORIZED, reason })
            }
            Speech::Web { any_host, .. } => self.rules.check_web(&request, any_host),
        };
        let is_probe = matches!(self.speech, Speech::Grpc) && request.uri().path().starts_with(HEALTH);
        let refusal = verdict.err().filter(|_| !is_probe);
        let encrypted = request.extensions().get::<TlsConnectInfo<Arc<Visit>>>().map(TlsConnectInfo::get_ref);
        if let Some(visit) = encrypted.or(request.extensions().get()) {
            match verdict {
                Ok(()) => visit.admit(),
                Err(_) => visit.count_anonymous_call(),
            }
            refusal.inspect(|refusal| self.log(visit, refusal.reason));
        }
        // What a service never sees, it cannot log.
        request.headers_mut().remove(token::HEADER);
        request.headers_mut().remove(API_KEY);
        match refusal {
            None => self.routes.clone().oneshot(request).await,
            Some(refusal) => Ok(refusal.answer(self.speech, &request)),
        }
    }

    fn log(&self, visit: &Visit, reason: &str) {
        let mut last = self.last_logged.lock();
        if last.is_none_or(|last| last.elapsed() >= QUIET) {
            *last = Some(Instant::now());
            warn!("turned away {}, and will log no other for {QUIET:?}: {reason}", visit.peer);
        }
    }
}
