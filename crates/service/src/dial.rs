//! Dialling with credentials, and telling a door that is locked from a server that is not up yet.

use std::{error::Error, iter, net::SocketAddr, time::Duration};

use backon::{ConstantBuilder, Retryable};
use tonic::{
    Code, Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, ClientTlsConfig, Endpoint, Uri},
};
use troupe_input::{InputError, secrets};

use crate::{
    Credentials,
    credentials::IN_CLEAR,
    net::{self, HANDSHAKE},
    token::{self, Token},
};

const KNOCKS: usize = 16;

/// A connection that is made on first use and again after a failure, and shows the token with every call.
pub type Channel = InterceptedService<transport::Channel, Bearer>;

/// Adds the token, if there is one, to a call.
#[derive(Clone)]
pub struct Bearer(Option<Token>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert(token::HEADER, token.header());
        }
        Ok(request)
    }
}

impl Credentials {
    /// A channel to `server`.
    pub fn dial(&self, server: &Endpoint) -> Result<Channel, InputError> {
        self.connect(server.clone(), server.uri())
    }

    /// A channel to one `address` of `server`'s name. TLS still checks the name.
    pub fn dial_at(&self, server: &Endpoint, address: SocketAddr) -> Result<Channel, InputError> {
        let named = server.uri();
        let direct = net::endpoint(&format!("{}://{address}", named.scheme_str().unwrap_or("http")))?;
        self.connect(direct.origin(named.clone()), named)
    }

    fn connect(&self, mut endpoint: Endpoint, named: &Uri) -> Result<Channel, InputError> {
        if is_tls(named) {
            let mut tls = ClientTlsConfig::new().domain_name(host(named)).timeout(HANDSHAKE);
            tls = match &self.server_authority {
                Some(authority) => tls.ca_certificate(authority.clone()),
                None => tls.with_native_roots(),
            };
            if let Some(identity) = &self.identity {
                tls = tls.identity(tonic::transport::Identity::from_pem(&identity.chain, &identity.key));
            }
            endpoint = endpoint.tls_config(tls).map_err(|error| {
                InputError(format!("cannot use TLS for {named}: {}; check it and --tls-ca", net::root_cause(&error)))
            })?;
        } else if self.token.is_some() && !self.in_clear && !secrets::is_loopback(host(named)) {
            return Err(InputError(format!(
                "the token would cross the network in clear to {named}; use TLS and https://, or set {IN_CLEAR}=1 if \
                 the network encrypts it"
            )));
        }
        Ok(InterceptedService::new(endpoint.connect_lazy(), Bearer(self.token.clone())))
    }
}

/// The cause and the cure, if `status` says that one side does not accept the other. Trying again will not help.
pub fn refusal(status: &Status) -> Option<String> {
    // tonic does not export the type of TLS's errors, so they are known by rustls's words. The first match counts.
    const CURES: [(&str, &str); 9] = [
        ("certificate not valid for name", "its certificate is for another name; dial it by one that is listed"),
        ("certificate expired", "its certificate has expired, or this machine's clock is wrong"),
        ("certificate not valid yet", "its certificate is not valid yet, or this machine's clock is wrong"),
        ("invalid peer certificate", "its certificate is not trusted; give its authority with --tls-ca"),
        ("received corrupt message", "it does not speak TLS; write its address with http://, or give it --tls-cert"),
        ("alert: CertificateRequired", "it needs a client certificate; give one with --tls-cert and --tls-key"),
        ("alert: UnknownCA", "it does not trust the authority of --tls-cert"),
        ("alert: DecryptError", "it does not trust the authority of --tls-cert"),
        ("Certificate", "it does not accept --tls-cert, which must be in date and allow client authentication"),
    ];
    if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) {
        return Some(net::explain(status));
    }
    // Only this side's errors have a source, so no words of an environment's can be mistaken for these.
    let mut causes = iter::successors(status.source(), |&error| error.source()).map(ToString::to_string);
    let cause = causes.find(|cause| cause.starts_with("invalid peer certificate") || cause.starts_with("received "))?;
    CURES.iter().find(|(words, _)| cause.contains(words)).map(|(_, cure)| format!("{cure} ({cause})"))
}

/// [`net::explain`] for a first call, with what to suspect if the server hung up on it.
pub fn explain_first_call(status: &Status) -> String {
    const HINT: &str = "; if it always hangs up, it may need https:// or another --tls-cert";
    net::explain(status) + if hung_up(status) { HINT } else { "" }
}

/// For a client that does not wait for a server: makes `call`, and again a few times if the server hangs up.
///
/// TLS 1.3 rejects a client's certificate after the client's handshake has ended, so a call may miss the reason.
pub async fn knock<T, F: Future<Output = Result<T, Status>>>(call: impl FnMut() -> F) -> Result<T, Status> {
    call.retry(ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(KNOCKS - 1)).when(hung_up).await
}

/// Whether a connection was made, and then broke with no reason given.
fn hung_up(status: &Status) -> bool {
    status.source().is_some() && status.code() != Code::Unavailable && refusal(status).is_none()
}

/// The name or address in `uri`, without the brackets of IPv6.
pub fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_tls(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_token_crosses_no_network_in_clear_unless_the_user_says_so() {
        let credentials = Credentials::private().unwrap();
        // Nothing is dialled until a call is made.
        let dials = |credentials: &Credentials, server| credentials.dial(&net::endpoint(server).unwrap()).is_ok();
        assert!(dials(&credentials, "http://localhost:1") && dials(&credentials, "http://[::1]:1"));
        assert!(
            !dials(&credentials, "http://envs.invalid:1") && dials(&Credentials::default(), "http://envs.invalid:1")
        );
        assert!(dials(&Credentials { in_clear: true, ..credentials }, "http://envs.invalid:1"));
    }

    #[test]
    fn an_environments_own_trouble_with_tls_is_no_refusal() {
        assert_eq!(refusal(&Status::unavailable("invalid peer certificate: UnknownIssuer")), None);
    }
}
