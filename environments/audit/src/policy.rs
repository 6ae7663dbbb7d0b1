//! The policies that are tried, and one episode of one.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use tonic::Status;
use troupe_environment::{Offer, Rng, client::Server};
use troupe_episode::seed;
use troupe_proto::{
    Baseline, BaselineTurn, Finish, Observation, Reply, Score, Task, Transcript, play_request::Request,
};
use troupe_settings::Settings;

use crate::report::quote;

/// Where an episode is stopped, however high `sampling.max_turns` is.
const MAX_TURNS: u32 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub enum Policy {
    /// One of the environment's own.
    Own(Baseline),
    /// Stands in for a random policy that the environment lacks.
    Guess,
    Empty,
    Malformed,
    CutOff,
    Repeat(Reply),
    /// Takes the action in one place of whatever is on offer, from 0.
    Nth(usize),
    /// Repeats the task's first random reply, where there is no list of actions.
    RepeatFirst(Reply),
    /// Makes one reply so many times, and then lets the heuristic play.
    Pad(Reply, usize),
    /// Makes the user's replies in order, over and over.
    Samples(Vec<String>),
    /// Makes the replies of an earlier episode.
    Replay(Vec<Reply>),
}

impl Policy {
    pub const HEURISTIC: Self = Self::Own(Baseline::Heuristic);

    pub fn is_random(&self) -> bool {
        matches!(self, Self::Own(Baseline::Random) | Self::Guess)
    }

    /// Whether it never makes a valid reply.
    pub fn is_broken(&self) -> bool {
        matches!(self, Self::Empty | Self::Malformed | Self::CutOff)
    }

    /// The action that it is built around, if that is the same on every task.
    pub fn action(&self) -> Option<&str> {
        if let Self::Repeat(reply) | Self::Pad(reply, _) = self { Some(&reply.text) } else { None }
    }

    fn request(&self, turn: usize, offer: &Offer, seed: u64) -> Request {
        let own = |policy: Baseline| Request::Baseline(BaselineTurn { policy: policy.into(), seed });
        let unreadable = |text: &str| Reply {
            tool_call_error: if offer.tools.is_empty() { "" } else { "The call could not be read." }.into(),
            ..Reply::text(text)
        };
        Request::Reply(match self {
            Self::Own(policy) => return own(*policy),
            Self::Pad(_, times) if turn >= *times => return own(Baseline::Heuristic),
            Self::Repeat(reply) | Self::RepeatFirst(reply) | Self::Pad(reply, _) => reply.clone(),
            Self::Nth(index) => offer.nth(*index).unwrap_or_default(),
            Self::Guess => offer.guess(&mut Rng::new(seed)),
            Self::Samples(samples) => offer.read(samples.iter().cycle().nth(turn).map_or("", String::as_str)),
            Self::Empty => Reply::text(""),
            Self::Malformed => unreadable("}{ ~~ ]["),
            Self::CutOff => Reply { cut_off: true, ..unreadable("{\"") },
            Self::Replay(replies) => match replies.get(turn) {
                Some(reply) => reply.clone(),
                None => return Request::Finish(Finish {}),
            },
        })
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(policy) => write!(formatter, "the {} policy", policy.label()),
            Self::Guess => write!(formatter, "guessing"),
            Self::Empty => write!(formatter, "doing nothing (empty replies)"),
            Self::Malformed => write!(formatter, "sending malformed replies"),
            Self::CutOff => write!(formatter, "being cut off"),
            Self::Repeat(reply) => write!(formatter, "repeating {}", quote(&reply.text)),
            Self::Nth(index) => write!(formatter, "always taking option {}", index + 1),
            Self::RepeatFirst(_) => write!(formatter, "repeating one random reply"),
            Self::Pad(reply, times) => write!(formatter, "padding the heuristic with {times} × {}", quote(&reply.text)),
            Self::Samples(samples) => {
                write!(formatter, "playing the samples from {}", quote(samples.first().map_or("", String::as_str)))
            }
            Self::Replay(_) => write!(formatter, "replaying an episode"),
        }
    }
}

/// One episode, as the client saw it.
pub struct Played {
    pub policy: Policy,
    /// Its place among the servers.
    pub server: usize,
    pub scenario: String,
    pub opening: Observation,
    /// `None` if a server kept one of its own policy's to itself.
    pub replies: Option<Vec<Reply>>,
    /// One for each reply, and a last one if a limit ended the episode.
    pub answers: Vec<Observation>,
    /// The environment ended it, and no limit did.
    pub ended: bool,
    /// As its scorers read it.
    pub transcript: Transcript,
    /// What they gave it.
    pub scored: Score,
    /// Each named reward, summed, with theirs.
    pub rewards: BTreeMap<String, f64>,
    /// Under `env.reward_weights`. `None` if it has no reward.
    pub total: Option<f64>,
    pub start_time: Duration,
    pub step_times: Vec<Duration>,
}

impl Played {
    /// Replaces what its scorers gave it, and adds its rewards up.
    pub fn rescore(&mut self, scored: Score, settings: &Settings) -> Result<(), Status> {
        let mut whole = self.transcript.clone();
        whole.credit(&scored);
        (self.rewards, self.scored) = (whole.rewards, scored);
        let weight = |name| settings.env.reward_weights.get(name).unwrap_or(&1.0);
        self.total = self.rewards.iter().map(|(name, reward)| reward * weight(name)).reduce(|a, b| a + b);
        match self.total {
            Some(total) if !total.is_finite() => Err(Status::internal("the weighted sum of its rewards is not finite")),
            _ => Ok(()),
        }
    }

    /// Whether the environment could parse every reply, and none made it raise an exception.
    pub fn is_valid(&self) -> bool {
        self.answers.iter().all(|answer| !answer.malformed) && !self.has_raised()
    }

    /// Whether it had several conversations, whose calls may come in any order.
    pub fn has_branches(&self) -> bool {
        self.answers.iter().any(|answer| answer.call.as_ref().is_some_and(|call| call.branch.is_some()))
    }

    /// Whether the environment scored an exception, as the OpenEnv bridge does.
    pub fn has_raised(&self) -> bool {
        self.count("errors") > Some(0)
    }

    /// Whether it earned nothing but the `format` penalty for its bad replies.
    pub fn is_only_penalized(&self) -> bool {
        !self.is_valid() && self.rewards.iter().all(|(name, value)| *value <= 0.0 && self.is_named(name, "format"))
    }

    /// The actions that raised an error.
    pub fn failures(&self) -> usize {
        self.count("errors").max(self.count("tools/failures")).unwrap_or(0)
    }

    /// The actions that were parsed, and raised none.
    pub fn successes(&self) -> usize {
        let parsed = || self.answers.iter().take(self.step_times.len()).filter(|answer| !answer.malformed).count();
        self.count("tools/calls").unwrap_or_else(parsed).saturating_sub(self.failures())
    }

    /// The metric `wanted` in one of its answers.
    pub fn count_in(&self, answer: &Observation, wanted: &str) -> Option<usize> {
        answer.metrics.iter().find(|(name, _)| self.is_named(name, wanted)).map(|(_, count)| *count as usize)
    }

    fn count(&self, wanted: &str) -> Option<usize> {
        self.answers.iter().rev().find_map(|answer| self.count_in(answer, wanted))
    }

    /// Whether `name` is `wanted`, under any prefix that `mix` has also given to the scenario.
    fn is_named(&self, name: &str, wanted: &str) -> bool {
        let is_part = |part: &str| part.is_empty() || (part.ends_with('/') && self.scenario.starts_with(part));
        name.strip_suffix(wanted).is_some_and(is_part)
    }
}

/// Plays `task` under the rules that an actor keeps.
pub async fn play(
    (place, server): (usize, &Server),
    (task, repeat): (&Task, u64),
    policy: &Policy,
    choices: &[String],
    settings: &Settings,
) -> Result<Played, Status> {
    let began = Instant::now();
    let (mut stream, opening) = server.start(task).await?;
    let start_time = began.elapsed();
    let (mut replies, mut answers, mut step_times) = (Vec::new(), Vec::<Observation>::new(), Vec::new());
    let turns = if *policy == Policy::CutOff { 1 } else { max_turns(settings) };
    let is_done = |answers: &[Observation]| answers.last().is_some_and(|answer| answer.done);
    while answers.len() < turns as usize && !is_done(&answers) {
        let observation = answers.last().unwrap_or(&opening);
        let tools = if observation.call.is_some() { &observation.tools } else { &opening.tools };
        let offer = Offer { tools, choices, observation };
        let seed = seed::derive(&task.scenario, &[settings.seed.wrapping_add(repeat), task.seed, answers.len() as u64]);
        let (request, asked) = (policy.request(answers.len(), &offer, seed), Instant::now());
        let mut answer = stream.ask(request.clone()).await?;
        step_times.push(asked.elapsed());
        replies.push(if let Request::Reply(reply) = request { Some(reply) } else { answer.baseline_reply.take() });
        answers.push(answer);
    }
    let ended = is_done(&answers);
    if !ended {
        answers.push(stream.ask(Request::Finish(Finish {})).await?);
    }
    stream.close().await;

    let mut transcript = Transcript::new(&opening);
    for (turn, answer) in answers.iter().enumerate() {
        transcript.push(replies.get(turn).cloned().map(Option::unwrap_or_default), answer);
    }
    let (policy, scenario, replies) = (policy.clone(), task.scenario.clone(), replies.into_iter().collect());
    let (scored, rewards, total) = Default::default();
    let mut played = Played {
        policy,
        server: place,
        scenario,
        opening,
        replies,
        answers,
        ended,
        transcript,
        scored,
        rewards,
        total,
        start_time,
        step_times,
    };
    played.rescore(Score::default(), settings).map(|()| played)
}

/// The turns that an episode gets.
pub fn max_turns(settings: &Settings) -> u32 {
    settings.sampling.max_turns.min(MAX_TURNS)
}
