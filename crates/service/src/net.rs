//! Listening and dialling, the same way for every service.

use std::{error::Error, io, net::SocketAddr, time::Duration};

use anyhow::Context;
use tokio::net::{TcpListener, lookup_host};
use tokio_util::sync::CancellationToken;
use tonic::{
    Status,
    service::Routes,
    transport::{Endpoint, Server, Uri, server::TcpIncoming},
};
use tonic_health::ServingStatus;

use crate::InputError;

/// A peer that is frozen or cut off is noticed within the sum of these two.
const PING_EVERY: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// No pause of a [`Backoff`] is longer.
pub const LONGEST_BACKOFF: Duration = Duration::from_millis(800);
/// How long open streams get to deliver their last message at shutdown.
const DRAIN: Duration = Duration::from_secs(3);

/// Binds `address`. Traffic is neither encrypted nor authenticated, so anything but loopback needs `insecure`.
pub async fn listen(address: &str, insecure: bool) -> anyhow::Result<TcpListener> {
    let resolved: Vec<SocketAddr> = lookup_host(address)
        .await
        .map_err(|error| InputError(format!("--bind {address}: {error}; write it as 127.0.0.1:50051")))?
        .collect();
    if !insecure && resolved.iter().any(|address| !address.ip().is_loopback()) {
        return Err(InputError(format!(
            "--bind {address} lets other machines in, with no encryption or credential. \
             Add --insecure if you trust this network."
        ))
        .into());
    }
    TcpListener::bind(resolved.as_slice()).await.with_context(|| format!("cannot listen on {address}"))
}

/// The URL at which this machine reaches `listener`.
pub fn local_url(listener: &TcpListener) -> io::Result<String> {
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { [127, 0, 0, 1].into() } else { std::net::Ipv6Addr::LOCALHOST.into() });
    }
    Ok(format!("http://{address}"))
}

/// Serves `routes`, whose services are `names`, with health and reflection, until `shutdown`.
pub async fn serve(
    listener: TcpListener,
    routes: Routes,
    names: &[&'static str],
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    for name in names {
        health.set_service_status(name, ServingStatus::Serving).await;
    }
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(troupe_proto::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        names.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    let routes = routes
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .add_routes(routes)
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), shutdown.cancelled());
    let drained = async {
        shutdown.cancelled().await;
        for name in names.iter().chain(&[""]) {
            health.set_service_status(name, ServingStatus::NotServing).await;
        }
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        result = server => result.context("the gRPC server failed"),
        () = drained => Ok(()),
    }
}

/// Where to dial for `url`, which is `http://HOST:PORT` or just `HOST:PORT`.
pub fn endpoint(url: &str) -> Result<Endpoint, InputError> {
    if url.contains('@') {
        // The URL is left out of the message, as it holds a secret.
        return Err(InputError::new("an address cannot carry a user name or password"));
    }
    let full = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let uri = full.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("http") && uri.port().is_some());
    let uri = uri.ok_or_else(|| InputError(format!("`{url}` is not an address of the form http://HOST:PORT")))?;
    Ok(Endpoint::from(uri)
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT))
}

/// A status as one line, with its root cause, which tonic's own text leaves out or repeats.
pub fn explain(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source()).last() {
        Some(cause) if !status.message().contains(&cause.to_string()) => format!("{}: {cause}", status.message()),
        _ if status.message().is_empty() => status.code().to_string(),
        _ => status.message().to_owned(),
    }
}

/// Pauses between attempts to reach a peer: doubling, capped, and jittered so that a fleet does not dial at once.
#[derive(Debug, Default)]
pub struct Backoff {
    attempts: u32,
}

impl Backoff {
    /// Whether no attempt has failed yet, which is when a failure is worth a log line.
    pub fn is_fresh(&self) -> bool {
        self.attempts == 0
    }

    /// Sleeps until the next attempt is due.
    pub async fn wait(&mut self) {
        let ceiling = LONGEST_BACKOFF.as_millis() as u64 >> 4u32.saturating_sub(self.attempts);
        self.attempts = self.attempts.saturating_add(1);
        let jitter = crate::seed::derive("backoff", &[std::process::id().into(), self.attempts.into()]) % (ceiling / 2);
        tokio::time::sleep(Duration::from_millis(ceiling - jitter)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_need_a_port_and_may_omit_the_scheme() {
        assert_eq!(endpoint("localhost:7").unwrap().uri(), "http://localhost:7");
        for wrong in ["localhost", "https://localhost:7", "http://", "a b:7"] {
            assert!(endpoint(wrong).unwrap_err().0.contains(wrong));
        }
        assert!(!endpoint("http://me:secret@localhost:7").unwrap_err().0.contains("secret"));
    }

    #[tokio::test]
    async fn an_open_address_is_refused_before_it_is_bound() {
        let error = listen("0.0.0.0:0", false).await.unwrap_err();
        assert!(error.is::<InputError>() && error.to_string().contains("--insecure"));
    }
}
