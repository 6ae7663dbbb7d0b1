//! One step, from groups of episodes to updated weights.

use anyhow::ensure;
use tch::Tensor;
use tokio_util::sync::CancellationToken;
use tracing::debug;
use troupe_proto::Episode;
use troupe_settings::{CPU_MICRO_BATCH_TOKENS, Ratio, Settings, UniformGroups};
use troupe_torch::{Adapter, Distribution, Scores, Transformer, memory, to_vec};

use super::{
    Checkpointing, Gradient, Limits, LossScale,
    batch::{MicroBatch, Sample, pack},
    clipping::{self, Token},
    gradient::{Differentiator, Inputs},
    objective::{self, StepSize},
    optimizer::{AdamW, learning_rate},
    reward,
};

/// Sampled tokens enough to estimate `sampler_kl` from.
const PROBE_TOKENS: usize = 64;

/// A step's episodes, scored and packed.
#[derive(Debug)]
pub struct Prepared<'a> {
    /// By group, then by episode.
    pub advantages: Vec<Vec<f64>>,
    /// For each group, whether its rewards were all equal.
    pub uniform: Vec<bool>,
    /// Whether uniform groups were left out.
    pub skips_uniform: bool,
    batches: Vec<MicroBatch<'a>>,
}

impl Prepared<'_> {
    /// How many tokens each micro-batch runs through the model.
    pub fn packed_tokens(&self) -> Vec<usize> {
        self.batches.iter().map(|batch| batch.tree.tokens()).collect()
    }

    /// The sampler's log-probability of each trained token, in the order that [`Gradient::log_probs`] has.
    pub fn sampler_log_probs(&self) -> Vec<f32> {
        self.batches.iter().flat_map(|batch| &batch.sampler_log_probs).copied().collect()
    }

    /// The trained tokens, whose log-probabilities were `old` when the step began and are `new` now.
    fn tokens(&self, old: &[f32], new: &[f32]) -> Vec<Token> {
        let tokens = self.batches.iter().flat_map(|batch| batch.places.iter().zip(&batch.advantages));
        (tokens.zip(old.iter().zip(new)))
            .map(|((&place, &advantage), (old, new))| Token { place, advantage, log_ratio: new - old })
            .collect()
    }
}

/// What a step did. With several passes, the loss, the norm and the clipped share are their means.
/// A figure that has no tokens to be measured on is NaN.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct StepReport {
    pub loss: f64,
    /// Before clipping. If it is not finite, the update was skipped.
    pub grad_norm: f64,
    pub learning_rate: f64,
    /// The mean per-token KL divergence from the sampler to the learner.
    pub sampler_kl: f64,
    /// The same for each episode, by group. `None` for one that was not scored.
    pub divergences: Vec<Vec<Option<f64>>>,
    /// The mean per-token KL divergence from the policy to the reference, if the loss has a KL term.
    pub reference_kl: f64,
    pub clipped_ratio: f64,
    pub sampler_capped_ratio: f64,
    pub entropy: f64,
    pub trained_tokens: usize,
    pub packed_tokens: usize,
    pub advantages: Vec<Vec<f64>>,
    /// By group, episode and turn. `None` if every turn has its episode's.
    pub turn_advantages: Option<Vec<Vec<Vec<f64>>>>,
    pub uniform: Vec<bool>,
    pub skips_uniform: bool,
}

/// Everything that training has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainerState {
    /// How many times the optimizer has moved the weights.
    pub updates: u64,
    /// Set when computing in float16.
    pub loss_scale: Option<LossScale>,
    /// The parameters, then two running statistics: for an adapter, AdamW's moments.
    pub vectors: [Vec<f32>; 3],
}

/// The model, its adapter and its optimizer.
#[derive(Debug)]
pub struct Trainer {
    frozen: Differentiator,
    adapter: Adapter,
    optimizer: AdamW,
    settings: Settings,
    limits: Limits,
}

impl Trainer {
    /// Trains `adapter` on `model`, whose tokenizer has `vocab` tokens.
    pub fn new(model: Transformer, adapter: Adapter, settings: &Settings, vocab: usize) -> Self {
        let distribution = Distribution { temperature: settings.sampling.temperature, vocab };
        let frozen =
            Differentiator::new(model, distribution, Checkpointing::new(settings.train.activation_checkpointing, None));
        let tokens = settings.train.micro_batch_tokens.unwrap_or(CPU_MICRO_BATCH_TOKENS);
        let limits = Limits { tokens, most: tokens, room: None };
        Self { frozen, optimizer: AdamW::new(adapter.flat()), adapter, settings: settings.clone(), limits }
    }

    /// Measures the KL term against the model with `reference`, if there is one, rather than against the base model.
    #[must_use]
    pub fn with_reference(mut self, reference: Option<Adapter>) -> Self {
        self.frozen.reference = reference;
        self
    }

    /// Takes these in place of a CPU's.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        self.frozen.checkpointing.set(Checkpointing::new(self.settings.train.activation_checkpointing, limits.room));
        Self { limits, ..self }
    }

    /// Makes a step fail before its next micro-batch once `stop` is cancelled.
    pub fn stop_on(&mut self, stop: CancellationToken) {
        self.frozen.stop = stop;
    }

    /// The adapter as it is now.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Trains on the `groups` of `step`, which is counted from 1.
    ///
    /// Even with nothing to train on, the optimizer takes its step, on a zero gradient. That is what training
    /// the uniform groups would do, so skipping them changes nothing but the time.
    ///
    /// It fails if one episode is too large for the device, or if it is [stopped](Self::stop_on).
    /// [`Self::state`] is then what it was before the step.
    pub fn try_step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        // A single pass moves the weights only once nothing can fail, so it needs no copy of them.
        let (before, loss_scale) =
            ((self.settings.objective.passes > 1).then(|| self.state()), self.frozen.loss_scale.get());
        self.take_passes(step, groups).or_else(|error| {
            self.frozen.loss_scale.set(loss_scale);
            before.map_or(Ok(()), |state| self.restore(&state))?;
            Err(error)
        })
    }

    fn take_passes(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        let prepared = self.prepare(groups);
        let (rate, passes) = (learning_rate(&self.settings.train, step), self.settings.objective.passes);
        let probe = prepared.batches.is_empty().then(|| memory::within(|| self.probe(groups))).transpose()?;

        let (mut loss, mut grad_norm, mut first_pass) = (0.0, 0.0, None::<(Vec<f32>, Vec<f32>)>);
        let (mut clipped, mut reference_kl) = (0.0, f64::NAN);
        for number in 1..=passes {
            let old = first_pass.as_ref().map(|(log_probs, _)| &log_probs[..]);
            let pass = self.try_gradient(&prepared, old)?;
            let tokens = prepared.tokens(old.unwrap_or(&pass.log_probs), &pass.log_probs);
            clipped += clipping::clipped_share(&self.settings.objective, &tokens);
            if number == 1 {
                let pairs = pass.reference_log_probs.iter().zip(&pass.log_probs);
                reference_kl = reward::divergence(pairs.map(|(reference, own)| f64::from(reference - own)));
            }
            loss += pass.loss;
            grad_norm += pass.norm;
            self.optimizer.update(&self.settings.train, rate, self.adapter.flat_mut(), pass.values, pass.norm);
            first_pass.get_or_insert((pass.log_probs, pass.entropies));
            debug!("step {step} has taken pass {number} of {passes}");
        }

        let (trained, entropies) = first_pass.unwrap_or_default();
        let trained_tokens = trained.len();
        let (batches, scored, entropies) = match &probe {
            Some((batch, scored, entropies)) => (std::slice::from_ref(batch), scored, entropies),
            None => (&prepared.batches[..], &trained, &entropies),
        };
        let mut log_ratios = vec![Vec::new(); groups.iter().map(|group| group.len()).sum()];
        let tokens = batches.iter().flat_map(|batch| batch.places.iter().zip(&batch.sampler_log_probs));
        for ((&place, sampled), scored) in tokens.zip(scored) {
            log_ratios[place].push(f64::from(scored - sampled));
        }
        let mut by_episode =
            log_ratios.iter().map(|gaps| (!gaps.is_empty()).then(|| reward::divergence(gaps.iter().copied())));
        Ok(StepReport {
            loss: loss / f64::from(passes),
            grad_norm: grad_norm / f64::from(passes),
            learning_rate: rate,
            sampler_kl: reward::divergence(log_ratios.iter().flatten().copied()),
            divergences: groups.iter().map(|group| by_episode.by_ref().take(group.len()).collect()).collect(),
            reference_kl,
            clipped_ratio: clipped / f64::from(passes),
            sampler_capped_ratio: clipping::capped_share(
                &self.settings.objective,
                log_ratios.iter().flatten().copied(),
            ),
            entropy: reward::mean(entropies.iter().copied().map(f64::from)).unwrap_or(f64::NAN),
            trained_tokens,
            packed_tokens: prepared.packed_tokens().iter().sum(),
            advantages: prepared.advantages,
            turn_advantages: None,
            uniform: prepared.uniform,
            skips_uniform: prepared.skips_uniform,
        })
    }

    /// [`Self::try_step`], for episodes that are known to fit. Otherwise it panics.
    pub fn step(&mut self, step: u64, groups: &[&[Episode]]) -> StepReport {
        self.try_step(step, groups).expect("the episodes fit the device")
    }

    /// Finds the advantages, and packs the episodes that are to be trained on.
    pub fn prepare<'a>(&self, groups: &[&'a [Episode]]) -> Prepared<'a> {
        let Settings { train, objective, env, sampling, lora, .. } = &self.settings;
        let rewards_of =
            |group: &&[Episode]| group.iter().map(|episode| reward::total(episode, &env.reward_weights)).collect();
        let rewards: Vec<Vec<_>> = groups.iter().map(rewards_of).collect();
        let advantages = reward::advantages(&rewards, objective.scale_rewards);
        let uniform: Vec<_> = rewards.into_iter().map(reward::is_uniform).collect();
        // A KL term gives even a uniform group a gradient.
        let skips_uniform = train.uniform_groups != UniformGroups::Train && objective.beta == 0.0;

        let is_masked = |episode: &Episode| objective.mask_cut_off && episode.is_cut_off();
        let episodes = || groups.iter().copied().flatten();
        let tokens = episodes().filter(|episode| !is_masked(episode)).map(Episode::sampled_tokens).sum();
        let size = StepSize { episodes: episodes().count(), tokens };
        let samples = (groups.iter().zip(&advantages).zip(&uniform))
            .flat_map(|((group, advantages), &uniform)| group.iter().zip(advantages).map(move |pair| (pair, uniform)))
            .enumerate()
            .filter(|(_, ((episode, _), uniform))| !(is_masked(episode) || skips_uniform && *uniform));
        let samples = samples.flat_map(|(place, ((episode, &advantage), _))| {
            let share = objective::token_share(&self.settings, size, episode.sampled_tokens());
            // A ratio for the whole episode needs all its sequences in one pass. Otherwise the budget may part them.
            let parts: Vec<_> = match objective.ratio {
                Ratio::Episode => vec![None],
                Ratio::Token => (0..episode.sequences.len() as u32).map(Some).collect(),
            };
            parts.into_iter().map(move |only| Sample { episode, place, only, advantage, share })
        });
        let positions = self.frozen.model.architecture().max_positions;
        let context = sampling.max_context.map_or(positions, |tokens| tokens as usize);
        // One episode alone may need the whole context. But autograd copies a prompt's keys for every branch.
        let most = if self.frozen.model.trains_on_kernels(lora.dropout) { context } else { self.limits.most };
        let batches = pack(samples.collect(), self.limits.tokens, most);
        Prepared { batches, advantages, uniform, skips_uniform }
    }

    /// The loss and its gradient. `old` is [`Gradient::log_probs`] from the step's first pass, unless this is it.
    pub fn try_gradient(&self, prepared: &Prepared, old: Option<&[f32]>) -> anyhow::Result<Gradient> {
        let inputs = Inputs {
            settings: &self.settings,
            adapter: &self.adapter,
            old,
            updates: self.optimizer.updates,
            budget: self.limits.tokens,
        };
        self.frozen.gradient(&prepared.batches, inputs)
    }

    /// [`Self::try_gradient`], for episodes that are known to fit. Otherwise it panics.
    pub fn gradient(&self, prepared: &Prepared, old: Option<&[f32]>) -> Gradient {
        self.try_gradient(prepared, old).expect("the episodes fit the device")
    }

    /// Scores the tokens that the model wrote in `episode`, in order.
    pub fn score(&self, episode: &Episode) -> Scores {
        let batch = MicroBatch::unweighted([episode]);
        self.frozen.model.score(&batch.tree, Some(&self.adapter), &batch.targets, self.frozen.distribution)
    }

    /// With nothing to train, a few episodes still show whether the sampler agrees with the learner.
    /// Gives their tokens, the learner's log-probabilities, and its entropies.
    fn probe<'a>(&self, groups: &[&'a [Episode]]) -> (MicroBatch<'a>, Vec<f32>, Vec<f32>) {
        let mut tokens = 0;
        let episodes = groups.iter().copied().flatten().take_while(|episode| {
            let wanted = tokens < PROBE_TOKENS;
            tokens += episode.sampled_tokens();
            wanted
        });
        let batch = MicroBatch::unweighted(episodes);
        if batch.targets.is_empty() {
            return (batch, Vec::new(), Vec::new());
        }
        let scores = self.frozen.evaluate(&batch, Some(&self.adapter));
        (batch, to_vec(&scores.log_probs), to_vec(&scores.entropies))
    }

    /// A copy of everything that a resume needs.
    pub fn state(&self) -> TrainerState {
        let AdamW { updates, mean, mean_square } = &self.optimizer;
        TrainerState {
            updates: *updates,
            loss_scale: self.frozen.loss_scale.get(),
            vectors: [self.adapter.flat(), mean, mean_square].map(to_vec),
        }
    }

    /// Continues from `state`.
    pub fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        let AdamW { updates, mean, mean_square } = &mut self.optimizer;
        for (tensor, values) in [self.adapter.flat_mut(), mean, mean_square].into_iter().zip(&state.vectors) {
            ensure!(tensor.numel() == values.len(), "the checkpoint is of another adapter");
            tensor.copy_(&Tensor::from_slice(values));
        }
        *updates = state.updates;
        // A run may resume in another precision.
        self.frozen.loss_scale.update(|own| own.map(|fresh| state.loss_scale.unwrap_or(fresh)));
        Ok(())
    }
}
