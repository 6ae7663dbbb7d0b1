//! Plays training tasks, and keeps the episodes that earned enough.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use anyhow::bail;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;
use tracing::{info, warn};
use troupe_chat::Chat;
use troupe_environment::{EnvError, Environment, Rng};
use troupe_episode::{seed, stats};
use troupe_input::InputError;
use troupe_proto::{Baseline, Split, Task, Transcript};
use troupe_scorer::{Group, Miss, Patience, Scorers};
use troupe_settings::Settings;

use crate::{Conversation, Journal, Player, conversation::Played, script::Script};

/// `warm_start.episodes`, where they are played.
pub(crate) const EPISODES: u32 = 256;
/// If so many fail before any has been played, the rest would too.
const HOPELESS: usize = 16;

/// Where episodes are played.
#[allow(missing_docs)]
pub struct Stage<'a> {
    pub env: &'a dyn Environment,
    pub scorers: &'a Scorers,
    pub chat: &'a Chat,
    pub settings: &'a Settings,
}

impl Stage<'_> {
    /// The conversations of `player` on the training tasks that `draw` gives by their place. `watch` is told how many of
    /// how many episodes are over.
    pub async fn play(
        &self,
        player: &Player,
        journal: &Journal,
        draw: impl Fn(u64) -> Task,
        watch: impl Fn(usize, usize),
    ) -> anyhow::Result<Vec<Conversation>> {
        let settings = &self.settings.warm_start;
        let tasks: Vec<_> = match player {
            Player::Earlier(episodes) => episodes
                .iter()
                .map(|it| Task { scenario: it.task.scenario.clone(), split: Split::Train.into(), seed: it.task.seed })
                .collect(),
            _ => (0..settings.episodes.unwrap_or(EPISODES).into()).map(draw).collect(),
        };
        let episodes = stream::iter(tasks.iter().enumerate()).map(async |(place, task)| {
            let Some(known) = journal.get(place) else {
                let episode = self.episode(player, place, task).await?;
                return journal.add(place, &episode.1).map(|()| episode);
            };
            Ok(known)
        });
        let (mut episodes, mut played, mut failures) =
            (pin!(episodes.buffered(settings.concurrency)), Vec::new(), Vec::new());
        while let Some(episode) = episodes.next().await.filter(|_| !played.is_empty() || failures.len() < HOPELESS) {
            match episode {
                Ok(episode) => played.push(episode),
                Err(EnvError::Failed(why)) => failures.push(why),
                Err(error) => return Err(error.into_fatal()),
            }
            watch(played.len() + failures.len(), tasks.len());
        }
        match failures.last() {
            Some(last) if played.is_empty() => bail!("no episode of the warm start could be used; the last: {last}"),
            Some(last) => warn!("{} of the warm start's episodes could not be used; the last: {last}", failures.len()),
            None => {}
        }

        let (count, mean) = (played.len(), |all: &[(Played, _)]| stats::mean(all.iter().map(|(it, _)| it.reward)));
        let (before, bars) = (mean(&played).unwrap_or_default(), bars(played.iter().map(|(it, _)| it)));
        let best = played.iter().map(|(it, _)| it.reward).fold(f64::MIN, f64::max);
        played.retain(|(it, _)| {
            settings.min_reward.map_or(it.reward > bars[&it.task.scenario], |least| it.reward >= least)
        });
        let Some(after) = mean(&played) else {
            bail!(InputError(format!(
                "warm_start: none of {count} episodes earned enough to learn from, as the best earned {best}. Use a \
                 better player, or set warm_start.min_reward to that or less"
            )));
        };
        info!("warm start: {count} episodes earned {before:.3}, and the {} that are kept {after:.3}", played.len());
        Ok(played.into_iter().flat_map(|(_, conversations)| conversations).collect())
    }

    async fn episode(
        &self,
        player: &Player,
        place: usize,
        task: &Task,
    ) -> Result<(Played, Vec<Conversation>), EnvError> {
        let (fail, settings) = (|why: &str| EnvError::Failed(why.into()), self.settings);
        let seed = seed::derive("warm episode", &[settings.seed, place as u64]);
        let (mut episode, opening) = self.in_time(self.env.start(task)).await?;
        let (mut script, mut transcript, mut rng) = (Script::default(), Transcript::new(&opening), Rng::new(seed));
        let mut observation = opening.clone();
        while !observation.done {
            let turn = transcript.turns.len();
            script.hear(&observation);
            let reply = match player {
                _ if turn == settings.sampling.max_turns as usize => None,
                Player::Heuristic => episode.baseline(Baseline::Heuristic, &mut rng),
                Player::Remote(remote) => Some(remote.reply(&script).await?),
                Player::Earlier(episodes) => {
                    let said = episodes[place].prompt.iter().map(|message| &message.content);
                    if said.ne(opening.messages.iter().map(|message| &message.content)) {
                        return Err(fail("its task has another prompt than it had in warm_start.run"));
                    }
                    let offer = if opening.call.is_some() { &observation } else { &opening };
                    episodes[place].turns.get(turn).map(|turn| troupe_actor::resent(turn, Some(self.chat), offer))
                }
            };
            let Some(reply) = reply else {
                observation = self.in_time(episode.finish()).await?;
                transcript.push(None, &observation);
                break;
            };
            observation = self.in_time(episode.step(reply.clone())).await?;
            let reply = observation.baseline_reply.take().unwrap_or(reply);
            script.say(self.chat, &reply, !observation.malformed && reply.tool_call_error.is_empty());
            transcript.push(Some(reply), &observation);
        }
        drop(episode);
        script.conversations.retain(|conversation| !conversation.turns.is_empty());
        if observation.abandoned || script.conversations.is_empty() {
            return Err(fail("its player gave up, or its agent died"));
        }

        let group = Group { task: task.clone(), seed, episodes: vec![transcript.clone()] };
        match self.scorers.score(group, Patience::Endless).await.0 {
            Ok(scores) => scores.iter().for_each(|score| transcript.credit(score)),
            Err(Miss::Failed(why)) => return Err(EnvError::Failed(why)),
            Err(Miss::Refused(why)) => return Err(EnvError::Refused(why)),
        }
        let weighed =
            transcript.rewards.iter().map(|(name, it)| it * settings.env.reward_weights.get(name).unwrap_or(&1.0));
        let reward =
            weighed.reduce(|sum, reward| sum + reward).filter(|sum| sum.is_finite()).ok_or(fail("it got no reward"))?;
        let task = troupe_episode::Task { scenario: task.scenario.clone(), seed: task.seed };
        let played = Played { task, task_key: opening.task_key, reward };
        for conversation in &mut script.conversations {
            (conversation.played, conversation.place) = (Some(played.clone()), played.place());
        }
        Ok((played, script.conversations))
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, EnvError>>) -> Result<T, EnvError> {
        // An episode may first have to wait for the others that play.
        let limit =
            Duration::from_secs_f64(self.settings.env.timeout_seconds) * self.settings.warm_start.concurrency as u32;
        timeout(limit, call)
            .await
            .map_err(|_| EnvError::Failed(format!("the environment gave no answer in {limit:?}")))?
    }
}

/// What an episode must beat in each scenario: half of the best, and 0.
/// A rank would keep failures where most fail, and drop the harder tasks where none does.
fn bars<'a>(played: impl Iterator<Item = &'a Played>) -> BTreeMap<String, f64> {
    let mut bars = BTreeMap::new();
    for Played { task, reward, .. } in played {
        let bar = bars.entry(task.scenario.clone()).or_insert(0.0);
        *bar = (reward / 2.0).max(*bar);
    }
    bars
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn successes_pass_however_rare_and_failures_never_do() {
        let kept = |rewards: &[f64]| {
            let played = Vec::from_iter(rewards.iter().map(|&reward| Played { reward, ..Played::default() }));
            rewards.iter().filter(|&&reward| reward > bars(played.iter())[""]).count()
        };
        assert_eq!(kept(&[0.0, 0.0, 0.0, 1.0]), 1);
        assert_eq!(kept(&[0.8, 0.9, 1.0]), 3);
        assert_eq!([kept(&[-2.0, 0.0, 1.0]), kept(&[-0.1, 0.0, 0.0])], [1, 0]);
        assert_eq!([kept(&[1.0; 3]), kept(&[0.0; 3]), kept(&[-1.0; 3])], [3, 0, 0]);
    }
}
