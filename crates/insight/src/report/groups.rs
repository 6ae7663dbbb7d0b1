//! Finds the groups in a file of transcripts, and makes the rows of the page's index.

use std::{collections::BTreeSet, io, ops::Range, path::Path};

use serde::Deserialize;
use serde_json::json;
use troupe_episode::{Task, stats};
use troupe_run::Follower;

use super::curves::rounded;

/// What the index needs of an episode. The page reads the rest from the line itself.
#[derive(Deserialize)]
struct Episode {
    group: String,
    #[serde(default)]
    step: u64,
    #[serde(default)]
    task: Task,
    reward: Option<f64>,
    stop_reason: Option<String>,
}

pub(super) struct Group {
    name: String,
    step: u64,
    task: Task,
    rewards: Vec<Option<f64>>,
    stop_reasons: BTreeSet<String>,
    /// Its episodes, as they were written.
    pub lines: Vec<u8>,
    /// Where they are in their file.
    pub place: Range<u64>,
}

impl Group {
    /// Its line of the index, which `assets/data.js` reads. `round` is `train`, `eval`, or a policy of `learner eval`.
    /// Its episodes are at `place` in `chunk`, or in the round's own file if there is no chunk.
    pub fn row(&self, round: &str, chunk: Option<usize>, place: Range<u64>) -> String {
        let rewards = || self.rewards.iter().flatten().copied();
        let row = json!([
            round,
            self.step,
            self.name,
            self.task.scenario,
            // JavaScript's numbers would round it.
            self.task.seed.to_string(),
            self.rewards.len(),
            stats::mean(rewards()).map(rounded),
            rewards().reduce(f64::min),
            rewards().reduce(f64::max),
            self.stop_reasons,
            chunk,
            place.start,
            place.end,
        ]);
        format!("{row}\n")
    }
}

/// Gives `take` each group of the file, holding only one at a time. Says how many lines could not be read.
pub(super) fn scan(path: &Path, mut take: impl FnMut(Group) -> io::Result<()>) -> io::Result<u64> {
    let (mut follower, mut open) = (Follower::new(path.into()), None::<Group>);
    while let Some(episode) = follower.read::<Episode>()? {
        let (offset, line) = follower.line();
        open.take_if(|group| group.name != episode.group).map(&mut take).transpose()?;
        let group = open.get_or_insert_with(|| Group {
            name: episode.group,
            step: episode.step,
            task: episode.task,
            rewards: Vec::new(),
            stop_reasons: BTreeSet::new(),
            lines: Vec::new(),
            place: offset..offset,
        });
        group.rewards.push(episode.reward);
        group.stop_reasons.extend(episode.stop_reason);
        group.lines.extend(line);
        group.place.end = offset + line.len() as u64;
    }
    open.map(take).transpose()?;
    Ok(follower.unread())
}
