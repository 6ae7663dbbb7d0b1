//! Plays stored episodes again, to see whether the environment still scores them as it did.
//!
//! Rewards may be noisy, so a change counts only in a reward on which two replays always agree.

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr,
    time::Duration,
};

use tokio::time::timeout;
use tracing::{info, warn};
use troupe_chat::Chat;
use troupe_environment::{Environment, rollout};
use troupe_episode::{Stored, reward};
use troupe_proto::{BRANCH, Message, REFUSAL, Split, Task, Transcript};
use troupe_scorer::{Group, JUDGE, Patience};

use crate::setup::Setup;

/// The episodes that are replayed once, and those that are replayed twice if one of them differs.
const GLANCE: usize = 8;
const SCRUTINY: usize = 32;

/// What an environment made of an episode.
struct Outcome {
    prompt: Vec<troupe_episode::Message>,
    rewards: BTreeMap<String, f64>,
}

impl Outcome {
    fn prompt_differs(&self, other: &Self) -> bool {
        self.prompt != other.prompt
    }

    /// The rewards that differ by more than the order of their sums explains.
    fn differing<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a String> {
        self.rewards.keys().chain(other.rewards.keys()).filter(move |name| {
            match [self, other].map(|it| it.rewards.get(*name)) {
                [Some(a), Some(b)] => (a - b).abs() > 1e-9 * a.abs().max(b.abs()).max(1.0),
                _ => true,
            }
        })
    }
}

fn record(episode: &Stored, has_judge: bool) -> Outcome {
    let mut rewards = episode.rewards.clone();
    // The learner adds one, and a judge is neither free nor steady enough to be asked again.
    rewards.retain(|name, _| name != reward::GIVING_UP && !(has_judge && name == JUDGE));
    Outcome { prompt: episode.prompt.clone(), rewards }
}

fn task_of(Stored { task, .. }: &Stored) -> Task {
    Task { scenario: task.scenario.clone(), split: Split::Train.into(), seed: task.seed }
}

fn has(episode: &Stored, role: &str) -> bool {
    episode.turns.iter().flat_map(|turn| &turn.observation).chain(&episode.prompt).any(|message| message.role == role)
}

async fn play(episode: &Stored, env: &dyn Environment, chat: Option<&Chat>, patience: Duration) -> Option<Transcript> {
    // A refusal is no turn, so it would not be given again.
    let task = (!has(episode, REFUSAL)).then(|| task_of(episode))?;
    let playing = rollout::play(env, &task, |so_far, _| {
        Some(troupe_actor::resent(episode.turns.get(so_far.turns.len())?, chat, so_far.offer()))
    });
    let again = timeout(patience.saturating_mul(episode.turns.len() as u32 + 2), playing).await.ok()?.ok()?;
    // An agent's calls on different branches may race, and its replies then go to other questions.
    let then = episode.turns.iter().flat_map(|turn| &turn.observation).filter(|message| message.role != BRANCH);
    let now = again.turns.iter().flat_map(|(_, observation)| &observation.messages);
    let is_followed = !has(episode, BRANCH) || then.map(|it| &it.content).eq(now.map(|it| &it.content));
    is_followed.then_some(again.transcript)
}

/// Episodes whose rewards differ come first, since a changed reward may leave the commonest score as it was.
fn sample(episodes: &[Stored]) -> Vec<&Stored> {
    // An error that was scored may have passed.
    let has_errors =
        |(name, count): (&String, &f64)| *count > 0.0 && (name.ends_with("errors") || name.ends_with("failures"));
    let mut seen = BTreeMap::<_, usize>::new();
    let mut ranked: Vec<_> = (episodes
        .iter()
        .filter(|episode| !has(episode, REFUSAL) && !episode.metrics.iter().any(has_errors)))
    .map(|episode| {
        let kinds = [format!("{:?}", episode.rewards), format!("{} {}", episode.task.seed, episode.task.scenario)];
        (kinds.map(|kind| *seen.entry(kind).and_modify(|count| *count += 1).or_default()), episode)
    })
    .collect();
    ranked.sort_by_key(|([rewards, task], episode)| (has(episode, BRANCH), *rewards.min(&1), rewards + task));
    ranked.into_iter().map(|(_, episode)| episode).take(SCRUTINY).collect()
}

/// Says how the environment scores the episodes of `transcripts` differently now, if it does. `with_prompts` says that
/// nothing else vouches for its tasks either.
pub(crate) fn change(setup: &Setup, transcripts: &[String], with_prompts: bool) -> anyhow::Result<Option<String>> {
    let lines = transcripts.iter().flat_map(|transcript| transcript.lines());
    let stored: Vec<Stored> = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
    let (episodes, scorers, _entered) = (sample(&stored), &setup.env.scorers, setup.host.runtime.enter());
    let env = setup.host.runtime.block_on(setup.env.reach())?;
    let (chat, patience) =
        (setup.subject.base().map(|base| &base.chat), Duration::from_secs_f64(setup.settings.env.timeout_seconds));
    // `None` if it cannot be played, which says nothing of its score. A scorer needs the rest of its group too.
    let replay = async |episode: &Stored| {
        let is_needed =
            |other: &&Stored| ptr::eq(*other, episode) || scorers.has_served() && other.group == episode.group;
        let mut group = Group { task: task_of(episode), seed: 0, episodes: Vec::new() };
        for other in stored.iter().filter(is_needed) {
            group.episodes.push(play(other, &*env, chat, patience).await?);
        }
        scorers.score_served(&mut group, Patience::Brief).await.ok()?;
        let place = stored.iter().filter(is_needed).position(|other| ptr::eq(other, episode))?;
        let Transcript { prompt, rewards, .. } = group.episodes.swap_remove(place);
        let stored = |Message { role, content, fields }| troupe_episode::Message::new(role, content, &fields);
        Some(Outcome { prompt: prompt.into_iter().map(stored).collect(), rewards })
    };
    let (replay, has_judge) = (|episode| setup.host.runtime.block_on(replay(episode)), scorers.judge.is_some());
    info!("replaying stored episodes, to see that their rewards are as they were");

    let glanced: Vec<_> = episodes
        .iter()
        .take(GLANCE)
        .map_while(|episode| Some((record(episode, has_judge), replay(episode)?)))
        .collect();
    if glanced.is_empty() {
        warn!("no stored episode could be replayed, so a change of the rewards would not be seen");
    }
    let differs = |(then, now): &(Outcome, Outcome)| {
        then.differing(now).next().is_some() || with_prompts && then.prompt_differs(now)
    };
    if !glanced.iter().any(differs) {
        return Ok(None);
    }
    let twice: Vec<_> =
        episodes.iter().filter_map(|episode| Some((episode, replay(episode)?, replay(episode)?))).collect();
    // Rewards of tasks that are drawn anew each time cannot be compared.
    if twice.iter().any(|(_, first, second)| first.prompt_differs(second)) {
        return Ok(None);
    }
    let noisy: BTreeSet<_> = twice.iter().flat_map(|(_, first, second)| first.differing(second)).collect();
    Ok(twice.iter().find_map(|(episode, now, _)| {
        let (then, troupe_episode::Task { scenario, seed }) = (record(episode, has_judge), &episode.task);
        if with_prompts && then.prompt_differs(now) {
            return Some(format!("the environment's tasks changed: task {seed} of `{scenario}` has another prompt"));
        }
        let name = then.differing(now).find(|name| !noisy.contains(name))?;
        let [was, is] = [&then, now].map(|it| it.rewards.get(name).map_or("nothing".into(), f64::to_string));
        Some(format!(
            "the reward `{name}` changed: an episode of task {seed} of `{scenario}` earned {was}, and now earns {is}"
        ))
    }))
}
