//! One file for each checkpoint: safetensors, with the run's progress and a checksum in its metadata.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;
use troupe_input::InputError;
use troupe_trainee::{LossScale, TrainerState};

use crate::{
    Best, EvalRecord, StepRecord, WarmStart,
    files::{PARTIAL, names_in, remove, write_atomically},
};

const FORMAT: u32 = 1;
const TENSORS: [&str; 3] = ["parameters", "first_statistic", "second_statistic"];
/// A fourth, which only some have.
const REFERENCE: &str = "reference";

/// What the training loop keeps in a checkpoint beside the rest. Its fields are stored among those of [`Progress`].
pub trait Notes: Clone + Default + PartialEq + Serialize + DeserializeOwned {}

impl<T: Clone + Default + PartialEq + Serialize + DeserializeOwned> Notes for T {}

/// How far a run has come. The step is also the task cursor and the place in the schedule. The ledger's closed
/// groups are in its log, and its open ones are drawn again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Progress<N> {
    pub step: u64,
    pub wall_seconds: f64,
    pub groups: usize,
    pub uniform_groups: usize,
    pub failed_groups: usize,
    /// The latest, if there has been one.
    pub evaluations: Vec<EvalRecord>,
    pub best: Option<Best>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warm_start: Option<WarmStart>,
    #[serde(flatten)]
    pub notes: N,
}

impl<N> Progress<N> {
    /// Whether there is anything to lose.
    pub(crate) fn has_begun(&self) -> bool {
        self.step > 0 || self.warm_start.is_some()
    }

    pub(crate) fn warm_steps(&self) -> u64 {
        self.warm_start.as_ref().map_or(0, |warm_start| warm_start.steps.len() as u64)
    }

    /// Takes in a step.
    pub fn count_step(&mut self, record: &StepRecord) {
        (self.step, self.wall_seconds) = (record.step, record.wall_seconds);
        self.groups += record.groups;
        self.uniform_groups += record.groups_uniform;
        self.failed_groups += record.groups_failed;
    }

    /// Whether the latest step has been evaluated.
    pub fn is_evaluated(&self) -> bool {
        self.evaluations.last().is_some_and(|last| last.step == self.step)
    }

    /// Says whether it is the best of the trained versions so far.
    pub fn count_evaluation(&mut self, record: EvalRecord) -> bool {
        let trained = Best::candidate(&record).filter(|_| record.step > 0 || self.warm_start.is_some());
        let better = trained.filter(|new| self.best.is_none_or(|old| new.reward_mean > old.reward_mean));
        (self.best, self.evaluations) = (better.or(self.best), vec![record]);
        better.is_some()
    }
}

/// A checkpoint.
#[derive(Debug, PartialEq)]
pub struct Saved<N> {
    /// The run's.
    pub progress: Progress<N>,
    /// The policy's.
    pub state: TrainerState,
    /// The length of each log, to which a resume cuts it back.
    pub log_bytes: [u64; 3],
}

#[derive(Serialize, Deserialize)]
struct Header<N> {
    progress: Progress<N>,
    updates: u64,
    loss_scale: Option<LossScale>,
    log_bytes: [u64; 3],
}

pub(super) fn file_name(step: u64) -> String {
    format!("step-{step:06}.safetensors")
}

/// Writes `saved`, then deletes all but the newest `keep` and the best.
/// The logs and transcripts must be synced first, since the checkpoint records how far they go.
pub(super) fn write<N: Notes>(folder: &Path, saved: &Saved<N>, keep: usize) -> anyhow::Result<()> {
    let Saved { progress, state, log_bytes } = saved;
    let header = serde_json::to_string(&Header {
        progress: progress.clone(),
        updates: state.updates,
        loss_scale: state.loss_scale,
        log_bytes: *log_bytes,
    })?;
    let data = Vec::from_iter(state.vectors.iter().chain(&state.reference).map(|values| bytemuck::cast_slice(values)));
    let metadata = [("troupe_checkpoint", FORMAT.to_string()), ("checksum", checksum(&header, &data)), ("run", header)];
    let views = data.iter().map(|bytes| TensorView::new(Dtype::F32, vec![bytes.len() / 4], bytes));
    let views = TENSORS.into_iter().chain([REFERENCE]).zip(views.collect::<Result<Vec<_>, _>>()?);
    let bytes =
        safetensors::serialize(views, Some(HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)))))?;
    write_atomically(&folder.join(file_name(progress.step)), &bytes)?;
    let is_best = |step: u64| progress.best.is_some_and(|best| best.step == step);
    list(folder)?.iter().skip(keep).filter(|(step, _)| !is_best(*step)).try_for_each(|(_, path)| remove(path))
}

/// Takes away what a crash left half written, and the checkpoints after `step`, which a resume has passed over.
/// Those no longer fit the logs and must not count among the kept, but may be of use to someone, so they are renamed.
pub(super) fn discard_after(folder: &Path, step: u64) -> anyhow::Result<()> {
    for (_, path) in list(folder)?.into_iter().filter(|(later, _)| *later > step) {
        fs::rename(&path, path.with_extension("damaged"))
            .with_context(|| format!("cannot rename {}", path.display()))?;
    }
    names_in(folder)?.iter().filter(|name| name.ends_with(PARTIAL)).try_for_each(|name| remove(&folder.join(name)))
}

/// The newest checkpoint that is whole.
pub(super) fn read_newest<N: Notes>(folder: &Path) -> anyhow::Result<Option<Saved<N>>> {
    for (_, path) in list(folder)? {
        match read(&path) {
            Ok(saved) => return Ok(Some(saved)),
            Err(error) if error.is::<InputError>() => return Err(error),
            Err(error) => warn!("passing over {}: {error:#}", path.display()),
        }
    }
    Ok(None)
}

pub(super) fn read<N: Notes>(path: &Path) -> anyhow::Result<Saved<N>> {
    let bytes = fs::read(path)?;
    let (tensors, (_, header)) = (SafeTensors::deserialize(&bytes)?, SafeTensors::read_metadata(&bytes)?);
    let field = |key: &str| {
        header.metadata().as_ref().and_then(|fields| fields.get(key)).with_context(|| format!("it has no {key}"))
    };
    let checked = || {
        let [adapter, mean, mean_square] = TENSORS.map(|name| tensors.tensor(name).map(|tensor| tensor.data()));
        let (data, reference) = ([adapter?, mean?, mean_square?], tensors.tensor(REFERENCE).ok().map(|it| it.data()));
        let all = Vec::from_iter(data.into_iter().chain(reference));
        ensure!(checksum(field("run")?, &all) == *field("checksum")?, "it does not match its checksum");
        Ok((data, reference.map(bytemuck::pod_collect_to_vec)))
    };
    // The checksum does not cover the format, and so outranks it. A later format must change how it is made.
    let (data, reference) = checked().map_err(|damage| match field("troupe_checkpoint") {
        Ok(format) if format.parse::<u32>().is_ok_and(|number| number > FORMAT) => {
            let path = path.display();
            InputError(format!("{path} has format {format}, from a newer Troupe; this one reads {FORMAT}")).into()
        }
        _ => damage,
    })?;
    let Header { progress, updates, loss_scale, log_bytes } = serde_json::from_str(field("run")?)?;
    Ok(Saved {
        progress,
        state: TrainerState { updates, loss_scale, vectors: data.map(bytemuck::pod_collect_to_vec), reference },
        log_bytes,
    })
}

fn checksum(header: &str, data: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    data.iter().fold(hasher.update(header.as_bytes()), |hasher, bytes| hasher.update(bytes)).finalize().to_string()
}

/// Each checkpoint's step and path, newest first.
pub(super) fn list(folder: &Path) -> anyhow::Result<Vec<(u64, PathBuf)>> {
    let step = |name: &str| name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok();
    let mut found: Vec<_> =
        names_in(folder)?.iter().filter_map(|name| Some((step(name)?, folder.join(name)))).collect();
    found.sort_by(|a, b| b.cmp(a));
    Ok(found)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn evaluation(step: u64, reward: f64) -> EvalRecord {
        let record = json!({
            "step": step, "policy": "model", "episodes": 1, "reward_mean": reward, "rewards": {}, "scenarios": {},
            "metrics": {}, "stop_reasons": {}, "tasks_failed": 0, "seconds": 1.0,
        });
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn the_best_is_of_the_trained_versions_and_only_the_latest_evaluation_is_kept() {
        let mut progress = Progress::<()>::default();
        let counted =
            [(0, 9.0), (1, 5.0), (2, 4.0)].map(|(step, reward)| progress.count_evaluation(evaluation(step, reward)));
        assert_eq!(counted, [false, true, false]);
        assert!(progress.count_evaluation(evaluation(3, 6.0)));
        assert_eq!(progress.best, Some(Best { step: 3, reward_mean: 6.0 }));
        assert!((4..100).all(|step| !progress.count_evaluation(evaluation(step, (step % 7) as f64))));
        assert_eq!(progress.evaluations.len(), 1);
    }
}
