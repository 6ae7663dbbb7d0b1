//! Whether a program's death is the model's doing. It is if the same replies kill it again, while others do not.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::sync::watch;
use troupe_api::{Answer, Ask, Digest, Error};
use troupe_environment::EnvError;
use troupe_proto::{Observation, Split, Task};

use crate::{
    Shared,
    attempt::{Attempt, Event},
    endpoint::Call,
};

/// How long a call that is not on record waits for those that are, since sub-agents call in any order.
const QUIET: Duration = Duration::from_secs(1);

/// All that a program was given.
#[derive(Clone)]
pub struct Record {
    pub task: Task,
    pub answers: Vec<(Asked, Result<Answer, Error>)>,
}

/// Tells one call from another: the digest of its history and tools, and all else that it asks.
#[derive(Clone, PartialEq)]
pub struct Asked(Option<Digest>, Observation);

impl Asked {
    pub fn new(ask: &Ask, digests: &[Digest]) -> Self {
        Self(digests.last().copied(), Observation { tools: Vec::new(), ..ask.observation(digests.len() - 1, None) })
    }
}

/// A program that has been given a record again.
pub struct Replay {
    pub attempt: Attempt,
    /// What it did next.
    pub event: Event,
    /// Other calls that wait for an answer.
    pub waiting: VecDeque<Call>,
    /// Whether it was given any of the model's replies.
    pub had_reply: bool,
    /// Whether each went to the call that it was made for.
    pub is_faithful: bool,
}

impl Record {
    pub async fn replay(&self, shared: &Shared) -> Result<Replay, EnvError> {
        let mut attempt = Attempt::start(shared, &self.task).await?;
        let (mut unused, mut waiting) = (VecDeque::from_iter(&self.answers), VecDeque::<Call>::new());
        let (mut had_reply, mut is_faithful) = (false, true);
        loop {
            let event = match waiting.is_empty() {
                true => Some(attempt.next().await?),
                false => attempt.within(if is_faithful { QUIET } else { Duration::ZERO }).await?,
            };
            let (call, place) = match event {
                Some(Event::Called(call)) => {
                    let asked = Asked::new(&call.ask, &call.ask.digests());
                    let Some(place) = unused.iter().position(|(earlier, _)| *earlier == asked) else {
                        waiting.push_back(call);
                        continue;
                    };
                    (call, place)
                }
                Some(event) => return Ok(Replay { attempt, event, waiting, had_reply, is_faithful }),
                None => match waiting.pop_front() {
                    None => continue,
                    Some(call) if unused.is_empty() => {
                        return Ok(Replay { attempt, event: Event::Called(call), waiting, had_reply, is_faithful });
                    }
                    // Its prompts hold the time, or the like.
                    Some(call) => {
                        is_faithful = false;
                        (call, 0)
                    }
                },
            };
            if let Some((_, answer)) = unused.remove(place) {
                had_reply |= answer.is_ok();
                _ = call.caller.send(answer.clone());
            }
        }
    }
}

/// What is known of how the program fares on this server.
#[derive(Default)]
pub struct Health(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// Episodes that may yet succeed.
    playing: usize,
    /// How often there have been none.
    lulls: u64,
    successes: u64,
    /// That of the latest.
    proof: Option<Arc<Record>>,
}

/// Counts an episode as playing.
pub struct Playing(watch::Sender<State>);

impl Health {
    pub fn enter(&self) -> Playing {
        self.0.send_modify(|state| state.playing += 1);
        Playing(self.0.clone())
    }

    pub fn succeed(&self, record: Arc<Record>) {
        self.0.send_modify(|state| (state.successes, state.proof) = (state.successes + 1, Some(record)));
    }

    pub fn successes(&self) -> u64 {
        self.0.borrow().successes
    }

    /// Why the program itself must be doubted, if it must. `since` is its successes when `playing` first died.
    pub async fn doubt(
        &self,
        shared: &Shared,
        playing: Playing,
        split: Split,
        since: u64,
    ) -> Result<Option<&'static str>, EnvError> {
        // A run begins with an evaluation, whose greedy replies may all fail alike. Nothing is trained on it.
        if split == Split::Eval && self.successes() == 0 {
            return Ok(None);
        }
        let lulls = self.0.borrow().lulls;
        drop(playing);
        _ = self.0.subscribe().wait_for(|state| state.proof.is_some() || state.lulls > lulls).await;
        let Some(proof) = self.0.borrow().proof.clone() else {
            return Ok(Some(
                "No episode has succeeded, so this is not scored. If the model's replies are to blame, catch the \
                 error and give a reward",
            ));
        };
        let _seat = shared.seats.acquire().await;
        // An earlier success says nothing of an outage that began since, so it is tried again.
        if self.successes() == since {
            if let Event::Died(_) = proof.replay(shared).await?.event {
                return Ok(Some("It now dies on replies that it got through before, so this is not scored"));
            }
            self.succeed(proof);
        }
        Ok(None)
    }
}

impl Drop for Playing {
    fn drop(&mut self) {
        self.0.send_modify(|state| {
            state.playing -= 1;
            state.lulls += u64::from(state.playing == 0);
        });
    }
}
