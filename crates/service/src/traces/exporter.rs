//! Sends batches of spans, on the SDK's own thread. Nothing that trains ever waits for it: a full queue drops spans.

use std::time::{Duration, Instant};

use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{SpanData, SpanExporter},
};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
use tracing::warn;
use troupe_input::InputError;

use super::variables::Config;

/// Failures get one log line in this long, however many there are.
const QUIET: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(super) struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    /// For gRPC. The process's own runtime is gone before the last spans are sent.
    runtime: Option<Runtime>,
    collector: String,
    last_logged: Mutex<Option<Instant>>,
}

impl Exporter {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let runtime = || Builder::new_multi_thread().worker_threads(1).thread_name("traces").enable_all().build();
        let runtime = config.grpc.then(runtime).transpose()?;
        let otlp = runtime.as_ref().map_or_else(|| over_http(config), |runtime| over_grpc(config, runtime));
        let collector = config.collector.clone();
        let blame = |error| InputError(format!("OTEL_EXPORTER_OTLP_*: cannot send traces to {collector}: {error:#}"));
        Ok(Self { otlp: otlp.map_err(blame)?, runtime, collector, last_logged: Mutex::default() })
    }

    fn log(&self, error: &OTelSdkError) {
        let mut last = self.last_logged.lock();
        if last.is_none_or(|last| last.elapsed() >= QUIET) {
            *last = Some(Instant::now());
            let cause = if let OTelSdkError::InternalFailure(cause) = error { cause } else { &error.to_string() };
            warn!("spans are being lost, and the run goes on; check the collector at {}: {cause}", self.collector);
        }
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let sent = match &self.runtime {
            Some(runtime) => runtime.block_on(self.otlp.export(batch)),
            None => self.otlp.export(batch).await,
        };
        // The SDK would log every batch that fails.
        sent.unwrap_or_else(|error| self.log(&error));
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

fn over_grpc(config: &Config, runtime: &Runtime) -> anyhow::Result<opentelemetry_otlp::SpanExporter> {
    let _entered = runtime.enter();
    let mut builder = opentelemetry_otlp::SpanExporter::builder().with_tonic();
    if config.tls {
        let mut tls = match &config.authority {
            Some(authority) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some([certificate, key]) = &config.identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        builder = builder.with_tls_config(tls);
    }
    Ok(builder.build()?)
}

fn over_http(config: &Config) -> anyhow::Result<opentelemetry_otlp::SpanExporter> {
    let mut client = reqwest::blocking::Client::builder().timeout(config.timeout);
    if let Some(authority) = &config.authority {
        client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(authority)?);
    } else if !config.tls {
        // Or a machine with no authorities of its own could not even speak in clear.
        client = client.tls_certs_only([]);
    }
    if let Some(identity) = &config.identity {
        client = client.identity(reqwest::Identity::from_pem(&identity.join(&b'\n'))?);
    }
    let builder = opentelemetry_otlp::SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
    Ok(builder.with_http_client(client.build()?).build()?)
}
