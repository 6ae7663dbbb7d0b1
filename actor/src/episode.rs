//! The episode loop, which is the same whoever chooses the replies.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use half::bf16;
use tokio::sync::watch;
use troupe_episode::seed;
use troupe_proto::{
    Baseline, BaselineTurn, Choice, Episode, Finish, Message, Observation, REFUSAL, Refusal, Reply, Sampling,
    StopReason, Task, Timing, Turn, play_request::Request,
};
use troupe_service::traces::Span;

use crate::{calls::Calls, conversation::Conversation, environments::Environments, metrics::METRICS, replier::Replier};

/// The bytes that are kept of a message that the model never read.
const UNREAD_BYTES: usize = 64 << 10;

/// Those that are kept of any message. No context holds more.
const MOST_BYTES: usize = 4 << 20;

/// Who chooses the replies.
pub(crate) enum Player<'a> {
    Language(Replier),
    /// A softmax over a fixed list of replies.
    Tabular {
        choices: &'a [String],
        logits: &'a [bf16],
    },
    /// One of the environment's own policies.
    Baseline(Baseline),
}

/// What an episode waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Its version.
    Fetching,
    /// The environment's first observation, perhaps in its queue.
    Starting,
    /// The engine.
    Replying,
    /// A later observation.
    Stepping,
}

/// Who is told how an episode is going.
pub(crate) struct Watchers<'a> {
    pub stage: &'a watch::Sender<Stage>,
    pub span: &'a Span,
}

/// Plays `task` once. An error is a failure of ours or of the environment's, never the player's.
pub(crate) async fn play(
    player: Player<'_>,
    environments: &Environments,
    task: &Task,
    rank: u64,
    sampling: Sampling,
    seed: u64,
    Watchers { stage, span }: Watchers<'_>,
) -> anyhow::Result<Episode> {
    let began = Instant::now();
    stage.send_replace(Stage::Starting);
    let call = span.call("start");
    let started = environments.start(task, rank, &call).await;
    let (mut environment, mut observation) = call.conclude(started)?;
    let mut timing = Timing { start: began.elapsed().as_secs_f64(), ..Timing::default() };
    METRICS.seconds.start.observe(timing.start);
    let mut ask = async |request, call: Span| {
        let asked = Instant::now();
        stage.send_replace(Stage::Stepping);
        let answer = environment.ask(request, &call).await;
        let seconds = asked.elapsed().as_secs_f64();
        timing.steps += seconds;
        METRICS.seconds.step.observe(seconds);
        call.conclude(answer)
    };
    ensure!(!observation.done && !observation.messages.is_empty(), "the environment opened with nothing to reply to");
    let Observation { messages: prompt, metrics, task_key, expected, .. } = observation.clone();
    let mut episode = Episode { prompt, metrics, task_key, expected, ..Episode::default() };

    let (is_agent, mut conversation, mut calls) =
        (observation.call.is_some(), Conversation::default(), Calls::default());
    let mut refusals = Vec::new();

    let stop_reason = loop {
        stage.send_replace(Stage::Replying);
        let turn_seed = seed::derive("turn", &[seed, episode.turns.len() as u64]);
        let mut span = span.child("turn");
        span.count("troupe.turn", episode.turns.len() + 1);
        let (mut turn, limit) = match &player {
            Player::Language(replier) => {
                let (replying, asked) = (span.child("reply"), Instant::now());
                let replied = match is_agent {
                    true => calls.reply(replier, &observation, &mut episode, seed).await.map(|turn| (Some(turn), None)),
                    false => conversation.reply(replier, &observation, &mut episode, seed).await,
                };
                match replying.conclude(replied) {
                    Ok((Some(turn), limit)) => {
                        METRICS.seconds.reply.observe(asked.elapsed().as_secs_f64());
                        (turn, limit)
                    }
                    Ok((None, limit)) => break span.conclude(limit.context("the model did not reply"))?,
                    Err(error) => return span.conclude(Err(error)),
                }
            }
            Player::Tabular { choices, logits } => {
                let (index, log_prob) = troupe_tabular::choose(logits, sampling.temperature, turn_seed)?;
                let reply = Reply::text(choices.get(index as usize).context("there are more logits than choices")?);
                (Turn { choice: Some(Choice { index, log_prob }), reply: Some(reply), ..Turn::default() }, None)
            }
            Player::Baseline(_) => (Turn::default(), None),
        };
        let request = match (&player, &turn.reply) {
            (Player::Baseline(policy), _) => {
                Request::Baseline(BaselineTurn { policy: (*policy).into(), seed: turn_seed })
            }
            (_, reply) => Request::Reply(reply.clone().unwrap_or_default()),
        };
        episode.has_tools |= !observation.tools.is_empty();
        let answer = ask(request, span.call("act")).await;
        span.count("troupe.completion_tokens", turn.log_probs.len());
        span.set("troupe.malformed", answer.as_ref().is_ok_and(|answer| answer.malformed));
        observation = span.conclude(answer)?;
        observation.messages.iter_mut().for_each(|message| abridge(message, MOST_BYTES));
        turn.reply = turn.reply.or(observation.baseline_reply.take());
        turn.malformed = observation.malformed;
        let Reply { cut_off, refusal, .. } = turn.reply.clone().filter(|_| is_agent).unwrap_or_default();
        match &refusal {
            None => episode.turns.push(turn),
            Some(Refusal { reason, .. }) => {
                said_last(&mut episode).push(Message::new(REFUSAL, reason));
                refusals.push(reason.clone());
            }
        }
        book(&mut episode, &observation);

        match limit {
            Some(limit) => break limit,
            // An agent may go on after a limit. If it does not, that limit ended it.
            None if observation.done && cut_off => break StopReason::TokenLimit,
            None if observation.done && refusal.is_some_and(|it| it.too_long) => break StopReason::ContextLimit,
            None if observation.done => break StopReason::Done,
            None if episode.turns.len() + refusals.len() >= sampling.max_turns as usize => break StopReason::TurnLimit,
            None => {}
        }
    };
    if let Some(reason) = refusals.last().filter(|_| episode.turns.is_empty()) {
        bail!("none of the agent's calls could be answered: {reason}");
    } else if !observation.done {
        book(&mut episode, &ask(Request::Finish(Finish {}), span.call("finish")).await?);
    }
    episode
        .turns
        .last_mut()
        .into_iter()
        .flat_map(|turn| &mut turn.observation)
        .for_each(|message| abridge(message, UNREAD_BYTES));
    timing.model = began.elapsed().as_secs_f64() - timing.start - timing.steps;
    episode.timing = Some(timing);
    episode.set_stop_reason(stop_reason);
    Ok(episode)
}

/// Credits an observation to the last turn.
fn book(episode: &mut Episode, observation: &Observation) {
    episode.metrics.extend(observation.metrics.clone());
    episode.abandoned |= observation.abandoned;
    episode.memo.clone_from(&observation.memo);
    said_last(episode).extend(observation.shown());
    if let Some(turn) = episode.turns.last_mut() {
        observation.rewards.iter().for_each(|(name, reward)| *turn.rewards.entry(name.clone()).or_default() += reward);
    }
}

/// The messages since the last reply.
fn said_last(episode: &mut Episode) -> &mut Vec<Message> {
    episode.turns.last_mut().map_or(&mut episode.prompt, |turn| &mut turn.observation)
}

/// An observation's size must not be what loses the episode.
fn abridge(message: &mut Message, bytes: usize) {
    let (whole, kept) = (message.content.len(), message.content.floor_char_boundary(bytes));
    if kept < whole {
        message.content = format!("{}… ({whole} bytes in all)", &message.content[..kept]);
    }
}
