//! GRPO: rewards to advantages, groups to the trainer's data, and the loss that it is given.
//!
//! It must not know how episodes were played or where they are stored, nor how the trainer fits them on a device.

mod advantages;
mod objective;

use troupe_episode::{Episode, reward, stats};
use troupe_settings::{CPU_MICRO_BATCH_TOKENS, Ratio, Settings, UniformGroups};
use troupe_torch::{Adapter, Distribution, Transformer, to_vec};
use troupe_trainee::{StepReport, capped_share};
use troupe_trainer::{Adam, Datum, Limits, Options, Packed, Pass, Trainer};

use self::objective::StepSize;
pub use self::objective::Surrogate;

/// Sampled tokens enough to estimate `sampler_kl` from.
const PROBE_TOKENS: usize = 64;

/// A step's episodes, scored and packed.
#[derive(Debug)]
pub struct Prepared<'a> {
    /// By group, then by episode.
    pub advantages: Vec<Vec<f64>>,
    /// The episodes that are trained on.
    pub packed: Packed<'a>,
    /// For each group, whether its rewards were all equal.
    uniform: Vec<bool>,
    skips_uniform: bool,
    /// Each datum's episode, counted within the step.
    places: Vec<usize>,
    /// Whether the loss has a form term.
    has_forms: bool,
}

/// A trainer, and what it is to do with groups.
pub struct Grpo {
    /// It has the adapter.
    pub trainer: Trainer,
    /// What it is given.
    pub loss: Surrogate,
    settings: Settings,
}

impl Grpo {
    /// Trains `adapter` on `model`, whose tokenizer has `vocab` tokens. Without `limits`, it takes a CPU's.
    pub fn new(
        model: Transformer,
        adapter: Adapter,
        settings: &Settings,
        vocab: usize,
        limits: Option<Limits>,
    ) -> Self {
        let Settings { train, sampling, .. } = settings;
        let tokens = train.micro_batch_tokens.unwrap_or(CPU_MICRO_BATCH_TOKENS);
        let options = Options {
            distribution: Distribution { temperature: sampling.temperature, vocab },
            adam: Adam {
                betas: [train.adam_beta1, train.adam_beta2],
                epsilon: train.adam_epsilon,
                weight_decay: train.weight_decay,
                max_grad_norm: train.max_grad_norm,
            },
            dropout: settings.lora.dropout,
            seed: settings.seed,
            context: sampling.max_context.map_or(model.architecture().max_positions, |tokens| tokens as usize),
            limits: limits.unwrap_or(Limits { tokens, most: tokens, room: None }),
            checkpointing: train.activation_checkpointing.forced(),
        };
        let (trainer, loss) = (Trainer::new(model, adapter, options), Surrogate::new(settings));
        Self { trainer, loss, settings: settings.clone() }
    }

    /// Makes the adapter as it is now version 0. As in TRL, the KL term holds the policy near where it began.
    pub fn begin(&mut self) {
        self.trainer.restart_optimizer();
        if self.settings.objective.beta > 0.0 {
            self.trainer.keep_as_reference();
        }
    }

    /// Finds the advantages, and packs the episodes that are to be trained on.
    pub fn prepare<'a>(&self, groups: &[&'a [Episode]]) -> Prepared<'a> {
        let Settings { train, objective, env, teacher, .. } = &self.settings;
        let rewards_of =
            |group: &&[Episode]| group.iter().map(|episode| reward::total(episode, &env.reward_weights)).collect();
        let rewards: Vec<Vec<_>> = groups.iter().map(rewards_of).collect();
        let advantages = advantages::advantages(&rewards, objective.scale_rewards);
        let uniform: Vec<_> = rewards.into_iter().map(reward::is_uniform).collect();
        // A KL term or a teacher gives even a uniform group a gradient.
        let skips_uniform =
            train.uniform_groups != UniformGroups::Train && objective.beta == 0.0 && teacher.weight() == 0.0;

        let is_masked = |episode: &Episode| objective.mask_cut_off && episode.is_cut_off();
        let episodes = || groups.iter().copied().flatten();
        let tokens = episodes().filter(|episode| !is_masked(episode)).map(Episode::sampled_tokens).sum();
        let size = StepSize { episodes: episodes().count(), tokens };

        // Each episode that is trained: its place, its advantage, and how many episodes it stands for in the form term.
        let (mut trained, mut places, form_weight) = (Vec::new(), 0.., objective.form_weight());
        for ((group, advantages), &uniform) in groups.iter().zip(&advantages).zip(&uniform) {
            let members = group.iter().zip(advantages).zip(&mut places).filter(|((it, _), _)| !is_masked(it));
            let mut members = Vec::from_iter(members.map(|((it, &advantage), place)| (it, place, advantage, 1)));
            if skips_uniform && uniform {
                // Only its form has anything to teach, and one episode shows that as well as all.
                let count = members.len();
                members.truncate(1);
                members.retain(|(episode, ..)| form_weight > 0.0 && episode.formed_tokens() > 0);
                members.iter_mut().for_each(|(.., copies)| *copies = count);
            }
            trained.append(&mut members);
        }
        let formed: usize = trained.iter().map(|(episode, .., copies)| copies * episode.formed_tokens()).sum();
        let (places, data): (_, Vec<_>) = (trained.into_iter())
            .flat_map(|(episode, place, advantage, copies)| {
                let share = objective::token_share(&self.settings, size, episode.sampled_tokens()) as f32;
                let form_weight = (form_weight * copies as f64 / formed.max(1) as f64) as f32;
                // A ratio for the whole episode needs all its sequences in one pass. Otherwise the budget may part them.
                let parts = episode.sequences.chunks(if objective.ratio == Ratio::Episode { usize::MAX } else { 1 });
                parts.map(move |part| (place, Datum { form_weight, ..Datum::even(part, share, advantage as f32) }))
            })
            .unzip();
        let has_forms = form_weight > 0.0 && formed > 0;
        Prepared { packed: self.trainer.pack(data), advantages, uniform, skips_uniform, places, has_forms }
    }

    /// Trains on the `groups` of `step`, which is counted from 1. A step that fails changes nothing.
    ///
    /// Even with nothing to train on, the optimizer takes its step, on a zero gradient. That is what training
    /// the uniform groups would do, so but for the form term's sample, skipping them changes only the time.
    pub fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        let Prepared { advantages, packed, uniform, skips_uniform, places, has_forms } = self.prepare(groups);
        let (Settings { train, objective, teacher, .. }, mut tokens) =
            (&self.settings, Vec::from_iter(packed.tokens()));
        let probed = tokens.is_empty().then(|| self.probe(groups)).transpose()?;
        let learning_rate = train.rate_at(step);
        let passes = self.trainer.step(&packed, &self.loss, learning_rate, objective.passes)?;

        let (first, share) = (&passes[0], teacher.weight() as f32);
        let to_teacher = || first.log_probs.iter().zip(&first.teacher_log_probs).map(|(own, taught)| own - taught);
        for (token, gap) in tokens.iter_mut().zip(to_teacher()) {
            token.advantage = token.advantage * (1.0 - share) - gap * share;
        }
        let (drawn, scored) = match &probed {
            Some((drawn, scored)) => (drawn.clone(), scored),
            None => (tokens.iter().map(|token| (places[token.datum], token.sampler_log_prob)).collect(), first),
        };
        let mut log_ratios = vec![Vec::new(); groups.iter().map(|group| group.len()).sum()];
        for ((place, sampled), scored) in drawn.into_iter().zip(&scored.log_probs) {
            log_ratios[place].push(f64::from(scored - sampled));
        }
        let mut by_episode =
            log_ratios.iter().map(|gaps| (!gaps.is_empty()).then(|| stats::divergence(gaps.iter().copied())));
        let mean = |figure: &dyn Fn(&Pass) -> f64| stats::mean(passes.iter().map(figure)).unwrap_or(f64::NAN);
        let clipped = |pass: &Pass| {
            let changes = pass.log_probs.iter().zip(&first.log_probs).map(|(new, old)| new - old);
            self.loss.clipped_share(&Vec::from_iter(tokens.iter().copied().zip(changes)))
        };
        let from_reference = first.reference_log_probs.iter().zip(&first.log_probs);
        Ok(StepReport {
            loss: mean(&|pass| pass.loss),
            grad_norm: mean(&|pass| pass.norm),
            learning_rate,
            sampler_kl: stats::divergence(log_ratios.iter().flatten().copied()),
            divergences: groups.iter().map(|group| by_episode.by_ref().take(group.len()).collect()).collect(),
            reference_kl: stats::divergence(from_reference.map(|(reference, own)| f64::from(reference - own))),
            teacher_kl: stats::mean(to_teacher().map(f64::from)),
            form_loss: has_forms.then(|| first.form_loss / objective.form_weight()),
            clipped_ratio: mean(&clipped),
            sampler_capped_ratio: capped_share(objective.sampler_weight_cap, log_ratios.iter().flatten().copied()),
            entropy: stats::mean(scored.entropies.iter().copied().map(f64::from)).unwrap_or(f64::NAN),
            trained_tokens: tokens.len(),
            packed_tokens: packed.sizes().iter().sum(),
            busy: (0..first.busy.len()).map(|replica| passes.iter().map(|pass| pass.busy[replica]).sum()).collect(),
            advantages,
            turn_advantages: None,
            uniform,
            skips_uniform,
        })
    }

    /// With nothing to train, a few episodes still show whether the sampler agrees with the learner.
    /// Gives each draw's episode and the sampler's log-probability, and what the learner makes of them.
    fn probe(&self, groups: &[&[Episode]]) -> anyhow::Result<(Vec<(usize, f32)>, Pass)> {
        let (mut drawn, mut sequences) = (Vec::new(), Vec::new());
        for (place, episode) in groups.iter().copied().flatten().enumerate() {
            if drawn.len() < PROBE_TOKENS {
                drawn.extend(episode.sequences.iter().flat_map(|it| &it.draws).map(|draw| (place, draw.log_prob)));
                sequences.extend(&episode.sequences);
            }
        }
        if drawn.is_empty() {
            return Ok(Default::default());
        }
        let scores = self.trainer.score(sequences)?;
        Ok((
            drawn,
            Pass { log_probs: to_vec(&scores.log_probs), entropies: to_vec(&scores.entropies), ..Pass::default() },
        ))
    }
}
