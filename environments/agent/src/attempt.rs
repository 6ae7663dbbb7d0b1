//! One run of the program: its calls, and its end.

use std::time::Duration;

use tokio::{sync::OwnedSemaphorePermit, task::JoinSet, time::timeout};
use troupe_environment::EnvError;
use troupe_input::secrets;
use troupe_proto::{Observation, Task};

use crate::{
    Shared,
    endpoint::{Call, Line, too_late},
    program::{Ending, Rewards, Started, Tail},
};

/// The most bytes of its error output that are quoted. The learner keeps 2,000 characters of a failure.
const LAST_WORDS: usize = 1400;

/// Dropping it ends the program.
pub struct Attempt {
    line: Line,
    ending: JoinSet<Result<Ending, EnvError>>,
    errors: Tail,
    starting: Option<OwnedSemaphorePermit>,
    patience: Duration,
    pub about: Observation,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are calls")]
pub enum Event {
    Called(Call),
    Earned(Rewards),
    /// How, with its last words.
    Died(String),
}

impl Attempt {
    pub async fn start(shared: &Shared, task: &Task) -> Result<Self, EnvError> {
        let line = shared.endpoint.open().await?;
        let Started { ending, errors, about, starting } = shared.program.start(task, line.access.clone()).await?;
        Ok(Self { line, ending: JoinSet::from_iter([ending]), errors, starting, patience: shared.patience, about })
    }

    /// What the program does next. If that is nothing for too long, it is ended.
    pub async fn next(&mut self) -> Result<Event, EnvError> {
        match self.within(self.patience).await? {
            Some(event) => Ok(event),
            None => Ok(self.end_as_hung("call or end").await),
        }
    }

    /// Refuses all its further calls, and gives its end.
    pub async fn last(&mut self) -> Result<Event, EnvError> {
        let patience = self.patience;
        let refusing = async {
            loop {
                match self.event().await? {
                    Event::Called(call) => _ = call.caller.send(Err(too_late())),
                    end => return Ok(end),
                }
            }
        };
        match timeout(patience, refusing).await {
            Ok(end) => end,
            Err(_) => Ok(self.end_as_hung("end after sampling.max_turns").await),
        }
    }

    /// What it does within `time`, if anything.
    pub async fn within(&mut self, time: Duration) -> Result<Option<Event>, EnvError> {
        timeout(time, self.event()).await.ok().transpose()
    }

    async fn event(&mut self) -> Result<Event, EnvError> {
        let ending = loop {
            tokio::select! {
                biased;
                ending = self.ending.join_next() => break ending,
                Some(call) = self.line.calls.recv() => if !call.caller.is_closed() {
                    self.starting = None;
                    return Ok(Event::Called(call));
                },
            }
        };
        self.starting = None;
        match ending.and_then(Result::ok).ok_or_else(|| EnvError::Failed("the agent was lost".into()))?? {
            Ending::Earned(rewards) => Ok(Event::Earned(rewards)),
            Ending::Died(how) => Ok(self.died(&how)),
        }
    }

    async fn end_as_hung(&mut self, due: &str) -> Event {
        self.ending.shutdown().await;
        self.starting = None;
        self.died(&format!("hung, which is an error: it did not {due} in {:?} (env.timeout_seconds)", self.patience))
    }

    fn died(&self, how: &str) -> Event {
        Event::Died(self.explain(how))
    }

    /// Says `how` it ended, with any refusal that it met and its last words.
    pub fn explain(&self, how: &str) -> String {
        let hide = |text: &str| secrets::scrub(text).replace(&self.line.access.api_key, "[key]");
        let errors = hide(self.errors.text().trim_end());
        let start = errors.ceil_char_boundary(errors.len().saturating_sub(LAST_WORDS));
        let words = errors[start..].split_once('\n').filter(|_| start > 0).map_or(&errors[start..], |(_, lines)| lines);
        let refusal = self.line.refusal.lock().clone().map(|why| format!("\nA request of its was refused: {why:.200}"));
        (hide(&format!("the agent {how}{}\n", refusal.unwrap_or_default())) + words).trim_end().into()
    }
}
