//! A server's door: where it may listen, and who gets in. `docs/guides/security.md` describes it for users.
//!
//! Only health checks pass without a credential, and a connection that has shown none is short-lived and one of few.

mod guard;
mod lobby;
pub(crate) mod tls;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    net::{TcpListener, lookup_host},
    sync::mpsc,
};
use tokio_rustls::TlsAcceptor;
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Server};
use tonic_health::ServingStatus;
use tower::service_fn;
use tracing::warn;
use troupe_input::InputError;

pub(crate) use self::guard::Speech;
use self::guard::{Guard, Rules};
use crate::{
    Credentials,
    net::{PING_EVERY, PING_TIMEOUT},
};

/// How long open streams get to deliver their last message at shutdown.
const DRAIN: Duration = Duration::from_secs(3);
/// On one connection. An actor has a stream for each of up to 65,536 episodes, and a few besides.
const MAX_STREAMS: u32 = 66_000;
/// A health check holds only a service's name.
const MAX_HEALTH_BYTES: usize = 1024;

/// What a server asks of its clients. The default asks nothing.
#[derive(Clone, Default)]
pub struct Door {
    tls: Option<TlsAcceptor>,
    rules: Rules,
}

impl Door {
    /// Speaks TLS if there is a certificate, and asks for the token and for a certificate if it can check them.
    pub fn new(credentials: &Credentials) -> Result<Self, InputError> {
        let tls = match (&credentials.identity, &credentials.client_authority) {
            (None, None) => None,
            (Some(identity), authority) => {
                let acceptor = tls::acceptor(identity, authority.as_ref().map(AsRef::as_ref));
                Some(acceptor.map_err(|error| InputError(format!("--tls-ca: {error}")))?)
            }
            (None, Some(_)) => {
                return Err(InputError::new(
                    "--tls-ca asks clients for certificates, so this server needs --tls-cert and --tls-key. \
                     To check only the servers that it dials, use --tls-server-ca.",
                ));
            }
        };
        let certificate = credentials.client_authority.is_some();
        Ok(Self { rules: Rules { tls: tls.is_some(), certificate, token: credentials.token.clone() }, tls })
    }

    /// Binds `address`. Anything but loopback needs a door that asks for a credential, or `insecure`.
    pub async fn listen(&self, address: &str, insecure: bool) -> anyhow::Result<TcpListener> {
        self.listen_for("--bind", address, insecure).await
    }

    /// [`Self::listen`], for an address that the user gave with `flag`.
    pub(crate) async fn listen_for(&self, flag: &str, address: &str, insecure: bool) -> anyhow::Result<TcpListener> {
        let resolved: Vec<SocketAddr> = lookup_host(address)
            .await
            .map_err(|error| InputError(format!("{flag} {address}: {error}; write it as 127.0.0.1:50051")))?
            .collect();
        if resolved.iter().any(|address| !address.ip().is_loopback())
            && let Some(risk) = self.face_network(flag, address, insecure)?
        {
            warn!("{risk}");
        }
        TcpListener::bind(resolved.as_slice()).await.with_context(|| format!("cannot listen on {address}"))
    }

    /// Refuses to let other machines reach this door, or gives the risk that remains if they do.
    fn face_network(&self, flag: &str, address: &str, insecure: bool) -> Result<Option<String>, InputError> {
        match &self.rules {
            Rules { token: Some(_), tls: false, .. } => {
                Ok(Some(format!("the token crosses the network in clear to {address}; add --tls-cert and --tls-key")))
            }
            Rules { token: Some(_), .. } | Rules { certificate: true, .. } => Ok(None),
            _ if insecure => Ok(Some(format!("anyone who can reach {address} is let in"))),
            _ => Err(InputError(format!(
                "{flag} {address} lets other machines in, with no credential. Set TROUPE_TOKEN, ask for client \
                 certificates with --tls-ca, or add --insecure if you trust this network."
            ))),
        }
    }

    /// The URL of `listener`, behind this door.
    pub fn url(&self, listener: &TcpListener) -> io::Result<String> {
        Ok(format!("{}://{}", if self.rules.tls { "https" } else { "http" }, listener.local_addr()?))
    }

    /// Serves `routes`, whose services are `names`, with health and reflection, until `shutdown`.
    pub async fn serve(
        self,
        listener: TcpListener,
        routes: Routes,
        names: &[&'static str],
        shutdown: CancellationToken,
    ) -> anyhow::Result<()> {
        let (health, health_service) = tonic_health::server::health_reporter();
        for name in names {
            health.set_service_status(name, ServingStatus::Serving).await;
        }
        let routes =
            with_reflection(routes, names)?.add_service(health_service.max_decoding_message_size(MAX_HEALTH_BYTES));
        let stopping = async {
            shutdown.cancelled().await;
            for name in names.iter().chain(&[""]) {
                health.set_service_status(name, ServingStatus::NotServing).await;
            }
            Ok(())
        };
        let serving = self.admit(listener, routes, Speech::Grpc, &shutdown);
        tokio::try_join!(stopping, serving).map(drop).context("the gRPC server failed")
    }

    /// Lets those who meet the rules call `routes`, until `shutdown`.
    pub(crate) async fn admit(
        self,
        listener: TcpListener,
        routes: Routes,
        speech: Speech,
        shutdown: &CancellationToken,
    ) -> Result<(), tonic::transport::Error> {
        let guard = Guard::new(self.rules.clone(), speech, routes);
        let guarded = service_fn(move |request| Arc::clone(&guard).answer(request));
        let server = || {
            Server::builder()
                .accept_http1(!matches!(speech, Speech::Grpc))
                .http2_keepalive_interval(Some(PING_EVERY))
                .http2_keepalive_timeout(Some(PING_TIMEOUT))
                .max_concurrent_streams(MAX_STREAMS)
        };

        // A port with TLS also answers in clear: to probes, and to tell a client that forgot `https://`.
        let ((to_clear, clear), (to_tls, encrypted)) = (mpsc::channel(1), mpsc::channel(1));
        let has_tls = self.tls.is_some();
        let lobby = lobby::receive(listener, self.rules.ask_nothing(), to_clear, self.tls.map(|tls| (tls, to_tls)));
        let servers = async {
            let with_tls = async {
                let Some(visitors) = has_tls.then(|| arrivals(encrypted)) else { return Ok(()) };
                server().serve_with_incoming_shutdown(guarded.clone(), visitors, shutdown.cancelled()).await
            };
            let in_clear =
                server().serve_with_incoming_shutdown(guarded.clone(), arrivals(clear), shutdown.cancelled());
            tokio::try_join!(in_clear, with_tls)
        };
        let drained = async {
            shutdown.run_until_cancelled(lobby).await;
            tokio::time::sleep(DRAIN).await;
        };
        tokio::select! {
            result = servers => result.map(drop),
            () = drained => Ok(()),
        }
    }
}

fn arrivals<T>(visitors: mpsc::Receiver<T>) -> impl Stream<Item = io::Result<T>> {
    ReceiverStream::new(visitors).map(Ok)
}

fn with_reflection(routes: Routes, names: &[&'static str]) -> anyhow::Result<Routes> {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(troupe_proto::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME);
        names.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    Ok(routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_network_needs_a_credential_and_tls_alone_is_none() {
        let face = |token: bool, tls, certificate, insecure| {
            let token = Credentials::private().unwrap().token.filter(|_| token);
            Door { tls: None, rules: Rules { tls, certificate, token } }.face_network("--bind", "0.0.0.0:1", insecure)
        };
        assert!(face(false, false, false, false).is_err() && face(false, true, false, false).is_err());
        assert!(face(false, true, false, true).unwrap().unwrap().contains("anyone"));
        assert!(face(true, false, false, false).unwrap().unwrap().contains("in clear"));
        assert_eq!(face(true, true, false, false).unwrap(), None);
        assert_eq!(face(false, true, true, false).unwrap(), None);
    }
}
