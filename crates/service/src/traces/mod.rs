//! OpenTelemetry traces, sent over OTLP if the `OTEL_*` variables name a collector. `docs/reference/telemetry.md`
//! describes them.
//!
//! Spans are made by hand, apart from the logs, so that they hold only what is put in them: no text of a model's, an
//! environment's or an error's. Their ids come from the operating system's randomness, which training never reads.

mod exporter;
mod span;
mod variables;

use std::{
    env, fs,
    sync::{OnceLock, mpsc},
    thread,
    time::Duration,
};

use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracer, SdkTracerProvider},
};
use tracing::{info, warn};

pub use self::span::Span;
use self::{exporter::Exporter, variables::Config};

/// How long a process that is done waits for the collector.
const FLUSH: Duration = Duration::from_secs(3);

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Whether this process records spans.
pub fn is_on() -> bool {
    TRACER.get().is_some()
}

/// Records spans as `service` while `work` runs, and then sends those that are left. Call it outside any async runtime.
pub fn during<T>(service: &'static str, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let Some(config) = Config::read(&|name| env::var_os(name))? else { return work() };
    let batches = BatchConfigBuilder::default().with_max_queue_size(config.queue).build();
    let processor = BatchSpanProcessor::builder(Exporter::new(&config)?).with_batch_config(batches).build();
    let resource = resource(service, config.service.clone());
    let provider = SdkTracerProvider::builder().with_span_processor(processor).with_resource(resource).build();
    TRACER.get_or_init(|| provider.tracer("troupe"));
    info!("traces go to {}", config.collector());

    let outcome = work();
    // On a thread, since the SDK's own time-out does not cover all of its shutdown.
    let (flushed, done) = mpsc::channel();
    let flushing =
        thread::Builder::new().spawn(move || flushed.send(provider.shutdown_with_timeout(10 * FLUSH)).is_ok());
    if flushing.is_err() || done.recv_timeout(FLUSH).is_err() {
        warn!("the last spans are lost, as {} did not take them within {FLUSH:?}", config.collector());
    }
    outcome
}

/// Who this process is. The user's attributes win over ours.
fn resource(service: &'static str, renamed: Option<String>) -> Resource {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "localhost".into());
    Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", format!("{}/{}", host.trim(), std::process::id())))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(renamed.map(|name| KeyValue::new("service.name", name)))
        .build()
}
