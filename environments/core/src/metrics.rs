//! The `troupe_env_*` metrics, and the span of each call.

use std::{
    sync::{LazyLock, Once},
    time::Instant,
};

use troupe_service::{
    metrics::{self, Counter, Gauge, Histogram, Sheet, durations},
    traces::Span,
};

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);
pub(crate) static START: LazyLock<Call> = LazyLock::new(|| Call { span: "environment start", seconds: durations() });
pub(crate) static STEP: LazyLock<Call> = LazyLock::new(|| Call { span: "environment step", seconds: durations() });
pub(crate) static FINISH: LazyLock<Call> = LazyLock::new(|| Call { span: "environment finish", seconds: durations() });

#[derive(Default)]
pub(crate) struct Metrics {
    pub open_episodes: Gauge,
    pub waiting_episodes: Gauge,
    pub done: Counter,
    pub failed: Counter,
    pub abandoned: Counter,
    pub refused: Counter,
    pub malformed: Counter,
}

/// Something that an environment is asked to do.
pub(crate) struct Call {
    span: &'static str,
    seconds: Histogram,
}

/// Adds them to the process's metrics.
pub(crate) fn expose() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| metrics::expose("troupe_env", |sheet| METRICS.write(sheet)));
}

impl Metrics {
    fn write(&self, sheet: &mut Sheet) {
        sheet.put("open_episodes", "Episodes that are open, waiting ones included.", &self.open_episodes);
        sheet.put("waiting_episodes", "Episodes that wait for a session of an OpenEnv server.", &self.waiting_episodes);
        let outcomes = [
            ("done", &self.done),
            ("failed", &self.failed),
            ("abandoned", &self.abandoned),
            ("refused", &self.refused),
        ];
        sheet.put_by("episodes", "Episodes that ended.", "outcome", outcomes.map(|(name, all)| (name, all.clone())));
        sheet.put("malformed_replies", "Replies that the environment could not parse.", &self.malformed);
        let calls =
            [("start", &START), ("step", &STEP), ("finish", &FINISH)].map(|(name, it)| (name, it.seconds.clone()));
        sheet.put_by("call_seconds", "How long the environment took to answer.", "call", calls);
    }
}

impl Call {
    /// Times `answer`, in the trace of the client that asked for it.
    pub async fn measure<T, E>(&self, traceparent: &str, answer: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let (span, began) = (Span::serving(self.span, traceparent), Instant::now());
        let answer = answer.await;
        self.seconds.observe(began.elapsed().as_secs_f64());
        span.conclude(answer)
    }
}
