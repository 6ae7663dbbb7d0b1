//! The best episodes of an earlier run.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use troupe_episode::Stored;
use troupe_proto::Description;
use troupe_run::{Follower, transcript};
use troupe_settings::RunFile;

use crate::play::EPISODES;

/// The best of each training task of `env` that the run in `folder` played, from each scenario in turn, best first.
pub fn best(run: &RunFile, folder: &Path, env: &Description) -> anyhow::Result<Vec<Stored>> {
    let blame = |problem: &str| run.error("warm_start.run", format!("{} {problem}", folder.display()));
    let count = run.settings.warm_start.episodes.unwrap_or(EPISODES) as usize;
    let paths = transcript::all(folder).map_err(|_| blame("is not a run directory, as it has no episodes/"))?;
    let mut best = HashMap::<_, (usize, Stored)>::new();
    for (step, path) in paths.into_iter().enumerate() {
        let mut lines = Follower::new(path);
        while let Some(episode) = lines.read::<Stored>()? {
            let is_ours =
                env.scenarios.iter().any(|it| it.name == episode.task.scenario && episode.task.seed < it.train_tasks);
            // Of equals, the later is by the better policy.
            let is_best = best.get(&episode.task).is_none_or(|(_, other)| episode.reward >= other.reward);
            if is_ours && is_best && episode.reward.is_some() && episode.turns.iter().all(|turn| !turn.cut_off) {
                best.insert(episode.task.clone(), (step, episode));
            }
        }
    }
    let mut ranked = Vec::from_iter(best.into_values());
    ranked.sort_by(|(one, a), (other, b)| {
        let by_reward = b.reward.unwrap_or_default().total_cmp(&a.reward.unwrap_or_default());
        by_reward.then((other, &a.task.scenario, a.task.seed).cmp(&(one, &b.task.scenario, b.task.seed)))
    });
    let mut ranks = BTreeMap::<_, usize>::new();
    let mut rank =
        |episode: &Stored| *ranks.entry(episode.task.scenario.clone()).and_modify(|it| *it += 1).or_default();
    let mut ranked = Vec::from_iter(ranked.into_iter().map(|(_, episode)| (rank(&episode), episode)));
    ranked.sort_by_key(|(rank, _)| *rank);
    if ranked.is_empty() {
        anyhow::bail!(blame("has no training episode of these scenarios that earned a reward, and was not cut off"));
    }
    Ok(ranked.into_iter().take(count).map(|(_, episode)| episode).collect())
}
