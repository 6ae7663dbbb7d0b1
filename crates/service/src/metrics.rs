//! The process's Prometheus metrics, and the port that serves them. `docs/reference/telemetry.md` lists them.
//!
//! A label's values come from a short list, and never from an actor's name or a task.

use std::{
    fmt,
    sync::LazyLock,
    time::{Duration, Instant},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use parking_lot::Mutex;
pub use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge, histogram::exponential_buckets},
    registry::Registry,
};
use tokio::{sync::watch, time::timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_input::InputError;

use crate::{Credentials, web::Site};

/// A finished process waits no longer than this for a scrape that is due.
const LONGEST_LINGER: Duration = Duration::from_secs(31);
/// How late a scrape may be.
const LATENESS: Duration = Duration::from_secs(1);

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

/// The flags of the metrics port.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct MetricsArgs {
    /// Serve Prometheus metrics at this address, under /metrics; port 0 picks a free one
    #[arg(long, value_name = "ADDR", help_heading = "Monitoring")]
    pub metrics_bind: Option<String>,
    /// Serve the metrics, and nothing else, to anyone and in clear
    #[arg(long, requires = "metrics_bind", help_heading = "Monitoring")]
    pub metrics_insecure: bool,
}

/// The metrics port, which is served until it is closed or its runtime ends.
pub struct Exposition {
    /// The last two, oldest first.
    scrapes: watch::Receiver<[Option<Instant>; 2]>,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl MetricsArgs {
    /// Starts serving, if the flags ask for it. `insecure` is the flag that all of a process's ports share.
    pub async fn serve(&self, credentials: &Credentials, insecure: bool) -> anyhow::Result<Option<Exposition>> {
        let Some(address) = &self.metrics_bind else { return Ok(None) };
        let credentials = if self.metrics_insecure { &Credentials::default() } else { credentials };
        let site = Site::open("--metrics-bind", address, credentials, insecure || self.metrics_insecure).await;
        // `--insecure` would also open the ports that give away far more.
        let site = site.map_err(|error| match error.downcast::<InputError>() {
            Ok(InputError(advice)) => InputError(advice.replace("--insecure", "--metrics-insecure")).into(),
            Err(error) => error,
        })?;
        info!("metrics are at {}/metrics", site.url());
        let ((scraped, scrapes), closing) = (watch::channel([None; 2]), CancellationToken::new());
        let answer = move || {
            let (now, response) = (Instant::now(), page());
            scraped.send_modify(|scrapes| *scrapes = [scrapes[1], Some(now)]);
            std::future::ready(response)
        };
        let serving = site.serve(Router::new().route("/metrics", get(answer)), closing.clone());
        let closed = CancellationToken::new();
        let on_exit = closed.clone().drop_guard();
        tokio::spawn(async move {
            let _on_exit = on_exit;
            if let Err(error) = serving.await {
                warn!("there are no more metrics: {error:#}");
            }
        });
        Ok(Some(Exposition { scrapes, closing, closed }))
    }
}

impl Exposition {
    /// Waits for a regular scraper to read the values that are final `since` then, and closes the port.
    pub async fn close_after_scrape(&self, since: Instant) {
        let mut scrapes = self.scrapes.clone();
        let due = next_due(*scrapes.borrow(), since);
        if let Some(deadline) = due {
            info!("waiting for a last scrape of the metrics");
            drop(timeout_at(deadline.into(), scrapes.wait_for(|[_, last]| *last >= Some(since))).await);
        }
        self.closing.cancel();
        // The answer is still on its way.
        self.closed.cancelled().await;
    }
}

/// By when the first scrape after `since` should come, if it is yet to and is worth waiting for.
fn next_due([before, last]: [Option<Instant>; 2], since: Instant) -> Option<Instant> {
    let (before, last) = (before?, last?);
    let due = last + (last - before) + LATENESS;
    (last < since && since < due && due <= since + LONGEST_LINGER).then_some(due)
}

fn page() -> Response {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, &REGISTRY.lock()) {
        Ok(()) => ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(fmt::Error) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Has `fill` write the metrics whose names start with `prefix`, at every scrape. Call it once for each set.
pub fn expose(prefix: &str, fill: impl Fn(&mut Sheet) + Send + Sync + 'static) {
    REGISTRY.lock().sub_registry_with_prefix(prefix).register_collector(Box::new(Source(fill)));
}

/// A histogram of seconds, from a millisecond to over an hour.
pub fn durations() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 23))
}

/// Counts one in a gauge for as long as it lives.
#[derive(Debug)]
#[must_use]
pub struct Counted(Gauge);

impl Counted {
    /// Adds one to `gauge`.
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// One scrape of one set of metrics. A counter's name is given without its `_total`.
pub struct Sheet<'a> {
    encoder: DescriptorEncoder<'a>,
    outcome: fmt::Result,
}

impl Sheet<'_> {
    /// Writes a metric that has no labels.
    pub fn put(&mut self, name: &str, help: &str, metric: &impl EncodeMetric) {
        let encoder = self.encoder.encode_descriptor(name, help, None, metric.metric_type());
        self.outcome = self.outcome.and(encoder.and_then(|encoder| metric.encode(encoder)));
    }

    /// Writes a metric for each value of `label`.
    pub fn put_by<'a, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        metrics: impl IntoIterator<Item = (&'a str, M)>,
    ) {
        let mut metrics = metrics.into_iter().peekable();
        let Some(kind): Option<MetricType> = metrics.peek().map(|(_, metric)| metric.metric_type()) else { return };
        let written = self.encoder.encode_descriptor(name, help, None, kind).and_then(|mut encoder| {
            metrics.try_for_each(|(value, metric)| metric.encode(encoder.encode_family(&[(label, value)])?))
        });
        self.outcome = self.outcome.and(written);
    }

    /// Writes a gauge, if there is a `value`. What is not known is left out, and never shown as 0.
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.put(name, help, &ConstGauge::new(value));
        }
    }

    /// Writes a gauge for each value of `label`.
    pub fn gauges<'a>(&mut self, name: &str, help: &str, label: &str, all: impl IntoIterator<Item = (&'a str, f64)>) {
        self.put_by(name, help, label, all.into_iter().map(|(key, value)| (key, ConstGauge::new(value))));
    }

    /// Writes a counter that is kept elsewhere.
    pub fn counter(&mut self, name: &str, help: &str, value: f64) {
        self.put(name, help, &ConstCounter::new(value));
    }

    /// Writes such a counter for each value of `label`.
    pub fn counters<'a>(&mut self, name: &str, help: &str, label: &str, all: impl IntoIterator<Item = (&'a str, f64)>) {
        self.put_by(name, help, label, all.into_iter().map(|(key, value)| (key, ConstCounter::new(value))));
    }
}

struct Source<F>(F);

impl<F> fmt::Debug for Source<F> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Source")
    }
}

impl<F: Fn(&mut Sheet) + Send + Sync + 'static> Collector for Source<F> {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut sheet = Sheet { encoder, outcome: Ok(()) };
        self.0(&mut sheet);
        sheet.outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_scrape_that_is_soon_due_is_waited_for() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let due = |before, last, since| next_due([Some(at(before)), Some(at(last))], at(since));
        assert_eq!(due(0, 15, 20), Some(at(31)));
        assert_eq!(due(0, 15, 14), None, "it has read the final values");
        assert_eq!(due(0, 15, 40), None, "it has stopped coming");
        assert_eq!(due(0, 300, 310), None, "it is too far off");
        assert_eq!(next_due([None, Some(at(1))], at(2)), None);
    }
}
