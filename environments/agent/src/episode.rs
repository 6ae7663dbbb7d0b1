//! One episode: each of the program's calls is a turn, in the order that they come.

use std::{collections::VecDeque, future::pending, sync::Arc};

use tokio::{sync::OwnedSemaphorePermit, time::sleep};
use tracing::warn;
use troupe_api::Digest;
use troupe_environment::{EnvError, Episode, Offer, Place, Rng};
use troupe_proto::{Baseline, DEATH, Observation, Reply, ReplyForm, Task, reply_form::Form};

use crate::{
    CRASH, Shared,
    attempt::{Attempt, Event},
    blame::{Asked, Playing, Record, Replay},
    branches::Branches,
    endpoint::{Call, too_late},
    program::Rewards,
};

/// How often one episode's program may die and be brought back.
const MAX_REVIVALS: u32 = 3;

pub struct Play {
    shared: Arc<Shared>,
    place: Place,
    attempt: Attempt,
    /// The call that the next reply answers, and its digests.
    current: Option<(Call, Vec<Digest>)>,
    /// Those that a replay left unanswered.
    waiting: VecDeque<Call>,
    branches: Branches,
    record: Record,
    /// A model has replied, and not only a baseline or a person.
    has_model: bool,
    revivals: u32,
    running: Option<(Playing, Option<OwnedSemaphorePermit>)>,
}

impl Play {
    pub async fn start(shared: Arc<Shared>, task: &Task, place: &Place) -> Result<(Self, Observation), EnvError> {
        let playing = shared.health.enter();
        patiently(&Arc::clone(&shared), place, async {
            let seat = Arc::clone(&shared.seats).acquire_owned().await.ok();
            let mut attempt = Attempt::start(&shared, task).await?;
            let call = match attempt.next().await? {
                Event::Called(call) => call,
                Event::Died(how) => return Err(EnvError::Failed(format!("before its first call, {how}"))),
                Event::Earned(_) => {
                    let how = "ended without calling the model; it must use the URL and key that it is given";
                    return Err(EnvError::Failed(attempt.explain(how)));
                }
            };
            let (current, waiting, branches, has_model, revivals) = Default::default();
            let (record, running) = (Record { task: task.clone(), answers: Vec::new() }, Some((playing, seat)));
            let (place, Observation { task_key, expected, .. }) = (place.clone(), attempt.about.clone());
            let mut play =
                Self { shared, place, attempt, current, waiting, branches, record, has_model, revivals, running };
            let opening = Observation { task_key, expected, ..play.observe(call) };
            Ok((play, opening))
        })
        .await
    }

    fn observe(&mut self, call: Call) -> Observation {
        let digests = call.ask.digests();
        let observation = self.branches.observe(&call.ask, &digests);
        self.current = Some((call, digests));
        observation
    }

    /// What follows an answer.
    async fn advance(&mut self) -> Result<Observation, EnvError> {
        let mut event = match self.waiting.pop_front() {
            Some(call) => Event::Called(call),
            None => self.attempt.next().await?,
        };
        loop {
            let how = match event {
                Event::Called(call) => return Ok(self.observe(call)),
                Event::Earned(rewards) => return Ok(self.succeed(rewards)),
                Event::Died(how) => how,
            };
            let since = self.shared.health.successes();
            let Replay { attempt, event: next, waiting, had_reply, is_faithful } =
                self.record.replay(&self.shared).await?;
            match next {
                Event::Died(again) if had_reply => return self.blame(&again, since).await,
                Event::Died(_) => return Err(EnvError::Failed(how)),
                _ if !is_faithful || self.revivals == MAX_REVIVALS => return Err(EnvError::Failed(how)),
                _ => warn!("an agent that died got further on the same replies, and goes on. The first time, {how}"),
            }
            (self.attempt, self.waiting, event) = (attempt, waiting, next);
            self.revivals += 1;
        }
    }

    /// The end of an episode whose program has died twice on its replies.
    async fn blame(&mut self, how: &str, since: u64) -> Result<Observation, EnvError> {
        // Blind play may never succeed, and is not trained on.
        if let Some((playing, seat)) = self.running.take().filter(|_| self.has_model) {
            drop(seat);
            if let Some(doubt) =
                self.shared.health.doubt(&self.shared, playing, self.record.task.split(), since).await?
            {
                return Err(EnvError::Failed(format!("{doubt}: {how}")));
            }
        }
        Ok(lost(self.end(true), how, self.shared.crash_reward))
    }

    fn succeed(&self, rewards: Rewards) -> Observation {
        self.shared.health.succeed(Arc::new(self.record.clone()));
        Observation { rewards, ..self.end(false) }
    }

    fn end(&self, has_error: bool) -> Observation {
        let mut last = Observation::end().metric("errors", has_error.into());
        last.metrics.extend(self.branches.extended_ratio().map(|ratio| ("extended_ratio".into(), ratio)));
        last
    }
}

#[tonic::async_trait]
impl Episode for Play {
    async fn step(&mut self, mut reply: Reply) -> Result<Observation, EnvError> {
        let (Call { ask, caller }, digests) =
            self.current.take().ok_or_else(|| EnvError::Failed("no call waits for a reply".into()))?;
        self.has_model |= reply.usage.is_some();
        let answer = match reply.refusal.take() {
            Some(refusal) => Err(refusal.into()),
            None => {
                self.branches.add(&ask, &digests, &reply);
                Ok(ask.answer(&reply, Some(self.branches.turns())))
            }
        };
        // A client that timed out never saw it.
        if caller.send(answer.clone()).is_ok() {
            self.record.answers.push((Asked::new(&ask, &digests), answer));
        }
        let malformed = ask.takes_calls() && !reply.tool_call_error.is_empty();
        let (shared, place) = (Arc::clone(&self.shared), self.place.clone());
        Ok(Observation { malformed, ..patiently(&shared, &place, self.advance()).await? })
    }

    /// The model ran into the limit, so a death that follows is its doing.
    async fn finish(&mut self) -> Result<Observation, EnvError> {
        let unanswered = self.current.take().map(|(call, _)| call).into_iter().chain(self.waiting.drain(..));
        unanswered.for_each(|call| _ = call.caller.send(Err(too_late())));
        Ok(match patiently(&self.shared, &self.place, self.attempt.last()).await? {
            Event::Died(how) => lost(self.end(false), &how, self.shared.crash_reward),
            Event::Earned(rewards) => self.succeed(rewards),
            Event::Called(_) => self.end(false),
        })
    }

    /// Where it may, it calls a tool half of the time.
    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let (Call { ask, .. }, _) = self.current.as_ref().filter(|_| policy == Baseline::Random)?;
        let mut observation = ask.observation(0, None);
        let calls = ask.takes_calls() && rng.chance(0.5);
        match observation.form.clone().and_then(|form| form.form) {
            Some(Form::ToolCall(any)) if calls || any.or_json_schema.is_empty() => {
                observation.tools.retain(|tool| any.names.is_empty() || any.names.contains(&tool.name));
            }
            Some(Form::ToolCall(any)) => observation.form = Some(ReplyForm::json_schema(any.or_json_schema)),
            _ => observation.tools.retain(|_| calls),
        }
        Some(Offer { tools: &observation.tools, choices: &[], observation: &observation }.guess(rng))
    }
}

/// The `last` observation of an episode whose program the model has killed.
fn lost(last: Observation, how: &str, crash_reward: Option<f64>) -> Observation {
    let last = last.then(DEATH, how);
    match crash_reward {
        Some(reward) => last.reward(CRASH, reward),
        None => Observation { abandoned: true, ..last },
    }
}

/// This side times the program, and may run it again. So if `work` takes long, the client is told to wait.
async fn patiently<T>(shared: &Shared, place: &Place, work: impl Future<Output = T>) -> T {
    let excuse = async {
        sleep(shared.patience / 2).await;
        let _waiting = place.wait();
        pending().await
    };
    tokio::select! {
        done = work => done,
        never = excuse => never,
    }
}
