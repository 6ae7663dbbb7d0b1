//! Against what transformers, PEFT and TRL computed. `REFERENCE_DIR` names other files than the committed ones,
//! which is how `make test-live` compares with a real model and the installed packages.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use serde::Deserialize;
use troupe_episode::{Episode, Sequence, StopReason, Turn};
use troupe_grpo::Grpo;
use troupe_model::{Checkpoint, LoraLayout, TensorFile, peft};
use troupe_settings::{Objective, Settings, Train, UniformGroups};
use troupe_torch::{Adapter, PrefixTree, Transformer, to_vec};

use crate::support::{assert_close, device, draws, fixtures, score, slices};

/// Of the largest value. Two float32 implementations that sum in different orders agree to about this.
const TOLERANCE: f32 = 2e-4;

#[derive(Deserialize)]
struct Recorded {
    model: PathBuf,
    temperature: f64,
    max_new_tokens: u32,
    groups: Vec<Vec<RecordedEpisode>>,
    cases: Vec<Case>,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
struct RecordedEpisode {
    ids: Vec<u32>,
    turns: Vec<RecordedTurn>,
    rewards: BTreeMap<String, f64>,
    cut_off: bool,
    log_probs: Vec<f32>,
    old_log_probs: Vec<f32>,
}

#[derive(Deserialize)]
struct RecordedTurn {
    start: u32,
    log_probs: Vec<f32>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    objective: Objective,
    use_old_log_probs: bool,
    advantages: Vec<f32>,
    loss: f64,
}

#[derive(Deserialize)]
struct Run {
    name: String,
    train: Train,
    objective: Objective,
    steps: Vec<Update>,
}

#[derive(Deserialize)]
struct Update {
    loss: f64,
    grad_norm: f64,
    /// Only in values that were computed afresh.
    clipped_tokens: Option<f64>,
    learning_rate: f64,
}

struct Reference {
    recorded: Recorded,
    tensors: TensorFile,
    checkpoint: Checkpoint,
    layout: LoraLayout,
    adapter: Vec<f32>,
    groups: Vec<Vec<Episode>>,
}

impl Reference {
    fn read() -> Self {
        let folder = env::var_os("REFERENCE_DIR").map_or_else(|| fixtures().join("reference"), PathBuf::from);
        let recorded: Recorded = serde_json::from_slice(&fs::read(folder.join("reference.json")).unwrap()).unwrap();
        let checkpoint = Checkpoint::open(&folder.join(&recorded.model)).unwrap();
        let (layout, adapter) = peft::read(&folder.join("adapter"), checkpoint.architecture()).unwrap();
        let episode = |episode: &RecordedEpisode| {
            let draws = episode.turns.iter().flat_map(|turn| draws(turn.start, &turn.log_probs)).collect();
            Episode {
                sequences: vec![Sequence { ids: episode.ids.clone(), draws, formed: Vec::new() }],
                turns: vec![Turn { rewards: episode.rewards.clone(), ..Default::default() }],
                stop_reason: if episode.cut_off { StopReason::TokenLimit } else { StopReason::Done },
                ..Default::default()
            }
        };
        let groups = recorded.groups.iter().map(|group| group.iter().map(episode).collect()).collect();
        let tensors = TensorFile::open(&folder.join("reference.safetensors")).unwrap();
        Self { recorded, tensors, checkpoint, layout, adapter, groups }
    }

    fn model(&self) -> (Transformer, Adapter) {
        (
            Transformer::load(&self.checkpoint, device()).unwrap(),
            Adapter::new(self.layout.clone(), &self.adapter, device()),
        )
    }

    fn trainer(&self, train: Train, objective: Objective) -> Grpo {
        let mut settings = Settings { train, objective, ..Default::default() };
        settings.sampling.temperature = self.recorded.temperature;
        settings.sampling.max_new_tokens = self.recorded.max_new_tokens;
        settings.env.reward_weights = [("b".into(), 0.5)].into();
        let (model, adapter) = self.model();
        Grpo::new(model, adapter, &settings, self.checkpoint.architecture().vocab, None)
    }

    /// An adapter-shaped vector that was saved under `prefix`.
    fn flat(&self, prefix: &str) -> Vec<f32> {
        let read = |(name, shape, _): (String, [usize; 2], _)| {
            self.tensors.read(&format!("{prefix}/{name}"), &shape).unwrap().to_f32()
        };
        self.layout.matrices().flat_map(read).collect()
    }
}

#[test]
fn logits_match_transformers_with_and_without_the_adapter() {
    let reference = Reference::read();
    let ((model, adapter), ids) = (reference.model(), &reference.recorded.groups[0][0].ids);
    for (name, adapter) in [("logits", Some(&adapter)), ("base_logits", None)] {
        let expected = reference.tensors.read(name, &[ids.len(), reference.checkpoint.architecture().vocab]).unwrap();
        assert_close(
            name,
            &to_vec(&model.logits(&PrefixTree::new(&[ids]), adapter)),
            &expected.to_f32(),
            TOLERANCE / 10.0,
        );
    }
}

#[test]
fn log_probabilities_match_peft() {
    let reference = Reference::read();
    let trainer = reference.trainer(Train::default(), Objective::default());
    let found: Vec<_> = reference.groups.iter().flatten().flat_map(|episode| score(&trainer, episode)).collect();
    let expected: Vec<_> =
        reference.recorded.groups.iter().flatten().flat_map(|episode| episode.log_probs.clone()).collect();
    assert_close("log-probabilities", &found, &expected, TOLERANCE / 10.0);
}

#[test]
fn advantages_loss_and_gradient_match_trl() {
    let reference = Reference::read();
    assert!(!reference.recorded.cases.is_empty());
    // The sampler's noisy log-probabilities are all different, so they tell which token is which after packing.
    let old_of: BTreeMap<u32, f32> = (reference.recorded.groups.iter().flatten())
        .flat_map(|episode| {
            episode
                .turns
                .iter()
                .flat_map(|turn| &turn.log_probs)
                .map(|p| p.to_bits())
                .zip(episode.old_log_probs.clone())
        })
        .collect();
    for case in &reference.recorded.cases {
        for uniform_groups in [UniformGroups::Skip, UniformGroups::Train] {
            let trainer = reference.trainer(Train { uniform_groups, ..Default::default() }, case.objective.clone());
            let prepared = trainer.prepare(&slices(&reference.groups));
            let advantages: Vec<_> = prepared.advantages.iter().flatten().map(|&advantage| advantage as f32).collect();
            assert_close(&case.name, &advantages, &case.advantages, 1e-6);

            let old: Vec<_> = prepared.packed.tokens().map(|token| old_of[&token.sampler_log_prob.to_bits()]).collect();
            let found = trainer
                .trainer
                .gradient(&prepared.packed, &trainer.loss, case.use_old_log_probs.then_some(&old))
                .unwrap();
            assert!(
                (found.pass.loss - case.loss).abs() < 1e-5,
                "{}: loss {} against {}",
                case.name,
                found.pass.loss,
                case.loss
            );
            assert_close(
                &case.name,
                &to_vec(&found.values),
                &reference.flat(&format!("grad/{}", case.name)),
                TOLERANCE,
            );
        }
    }
}

#[test]
fn whole_runs_match_trl_step_by_step() {
    let reference = Reference::read();
    assert!(!reference.recorded.runs.is_empty() || env::var_os("REFERENCE_DIR").is_some());
    for run in &reference.recorded.runs {
        let mut trainer = reference.trainer(run.train.clone(), run.objective.clone());
        for (updates, step) in run.steps.chunks(run.objective.passes as usize).zip(1..) {
            let report = trainer.step(step, &slices(&reference.groups)).unwrap();
            let mean = |field: fn(&Update) -> f64| updates.iter().map(field).sum::<f64>() / updates.len() as f64;
            let place = format!("{}, step {step}: {report:?}", run.name);
            assert!((report.learning_rate - mean(|update| update.learning_rate)).abs() < 1e-12, "{place}");
            assert!((report.loss - mean(|update| update.loss)).abs() < 1e-5, "{place}");
            assert!((report.grad_norm / mean(|update| update.grad_norm) - 1.0).abs() < TOLERANCE.into(), "{place}");
            if let Some(clipped) = updates.iter().map(|update| update.clipped_tokens).sum::<Option<f64>>() {
                let ours = report.clipped_ratio * (report.trained_tokens * updates.len()) as f64;
                assert!((ours - clipped).abs() < 0.01, "TRL clipped {clipped} tokens in {place}");
            }
        }
        // The change, not the weights, which would agree even if nothing had been trained.
        let change =
            |weights: Vec<f32>| weights.iter().zip(&reference.adapter).map(|(new, old)| new - old).collect::<Vec<_>>();
        let expected = change(reference.flat(&format!("weights/{}", run.name)));
        // Adam divides by a gradient's size, which magnifies the rounding of the smallest ones.
        assert_close(&run.name, &change(to_vec(trainer.trainer.adapter().flat())), &expected, 10.0 * TOLERANCE);
    }
}

#[test]
fn an_adapter_is_read_back_as_it_was_written() {
    let Reference { layout, adapter, checkpoint, .. } = Reference::read();
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in peft::files(&layout, &adapter, "base", None).unwrap() {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    assert!(peft::read(folder.path(), checkpoint.architecture()).unwrap() == (layout, adapter));
}
