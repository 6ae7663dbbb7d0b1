//! The run file: every setting with its default, the layers that override it, and its schema.
//!
//! It must not know what a setting is used for, or any environment's options.
//!
//! A setting's doc comment is its text in the schema, in `learner init` and in `docs/reference/settings.md`, so its links
//! start from `docs/`. A last line of `Default: WORDS.` or `Required.` stands for a default that is not a value.
//! `make reference` brings the generated files up to date.
#![allow(missing_docs)]

mod axis;
mod devices;
mod ranges;
mod run_file;
mod schedule;
pub mod schema;
mod secrets;
mod values;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::ranges::RANGES;
pub use self::{
    axis::Axis,
    devices::{Device, Devices},
    run_file::{RunFile, RunFileArgs},
    values::History,
};
use crate::schema::AnyTable;
pub use secrets::remove_secrets;

/// The most ids that top-k or top-p may keep, since they travel with every token.
pub const MAX_KEPT: u32 = 256;

/// The most episodes of a step or an evaluation, which are all in memory at once.
pub const MAX_ROUND: u64 = 1 << 18;

/// The most conversations of a warm start. Every checkpoint holds a hash of each one's prompt.
pub const MAX_CONVERSATIONS: u32 = 1_000_000;

/// `train.micro_batch_tokens`, where no GPU decides it.
pub const CPU_MICRO_BATCH_TOKENS: usize = 1024;
/// `actor.episodes`, likewise.
pub const CPU_EPISODES: u32 = 64;
/// `actor.kv_cache_mib`, likewise.
pub const CPU_KV_CACHE_MIB: u32 = 2048;

/// Declares a table of the run file, each setting beside its default.
macro_rules! table {
    ($name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields, expecting = "a table")]
        pub struct $name { $($(#[$meta])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

/// Declares a setting that takes one of a few words.
macro_rules! choice {
    ($name:ident { $($(#[$meta:meta])* $variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$meta])* $variant,)* }
    };
}

table! {
    Settings {
        /// Fixes the adapter's start, the order of tasks and every sample.
        seed: u64 = 0,
        /// Where the learner trains: `cpu`, `cuda` for the first GPU, or [some GPUs](guides/gpu.md#several-gpus) such as
        /// `cuda:0,1`. `auto` is every GPU, or else the CPU. Asking for a GPU that is absent is an error.
        #[schemars(schema_with = "devices::schema")]
        device: Devices = Devices::Auto,
        /// The learner's thread budget, local actors included. The default respects the cgroup's limit.
        /// Default: every core.
        threads: Option<usize> = None,
        /// The base model, which stays frozen.
        model: Model = Model::default(),
        /// The adapter: a small addition to the linear layers, and all that training changes.
        lora: Lora = Lora::default(),
        /// [Supervised steps](guides/warm-start.md) before GRPO, on conversations from `data`, `policy`, `url` or `run`.
        warm_start: WarmStart = WarmStart::default(),
        /// [A model that scores each token](guides/distil.md) of the episodes.
        teacher: Teacher = Teacher::default(),
        /// A step plays `groups_per_step` tasks `group_size` times each, and makes the episodes that beat their group
        /// more likely.
        train: Train = Train::default(),
        /// The loss; see [the objective](reference/objective.md).
        objective: Objective = Objective::default(),
        /// How the model plays in training.
        sampling: Sampling = Sampling::default(),
        /// Which scenarios the tasks are drawn from.
        curriculum: Curriculum = Curriculum::default(),
        /// Scoring on held-out tasks.
        eval: Eval = Eval::default(),
        /// What a resume starts from.
        checkpoint: Checkpoint = Checkpoint::default(),
        /// The files that a run writes [for other tools](guides/watch.md#tensorboard-csv-and-plot).
        output: Output = Output::default(),
        /// Logging to [Weights & Biases](guides/watch.md#weights--biases).
        wandb: Wandb = Wandb::default(),
        /// How the learner treats its actors.
        fleet: Fleet = Fleet::default(),
        /// The actors in the learner's own process.
        actor: Actor = Actor::default(),
        /// What supplies the tasks and scores the replies.
        env: Env = Env::default(),
        /// [Python rewards](guides/scorers.md#python-rewards-on-any-environment) on top of the environment's.
        scorer: Scorer = Scorer::default(),
        /// [A model that scores each group](guides/scorers.md#a-judge) by a rubric.
        judge: Judge = Judge::default(),
    }
}

table! {
    Model {
        /// `tabular` trains [a softmax over the environment's choices](guides/agents.md#the-tabular-policy), and needs no
        /// `model.name`.
        kind: ModelKind = ModelKind::Language,
        /// A folder, or a name on huggingface.co. See [models](guides/models.md) for the families that load.
        /// Required.
        name: String = String::new(),
        /// A branch, tag or commit.
        revision: String = "main".into(),
        /// `nf4` is [QLoRA](guides/models.md#qlora). A `…-bnb-4bit` checkpoint is in NF4 either way.
        quantization: Quantization = Quantization::None,
        /// `auto` is float32 on a CPU, and on a GPU bfloat16 if it has it, else float16.
        precision: Precision = Precision::Auto,
        /// A Jinja file, or another model whose template to use.
        /// Default: the model's.
        chat_template: Option<String> = None,
        /// Variables for the template, such as `{ enable_thinking = false }`.
        #[schemars(with = "AnyTable")]
        template_args: toml::Table = toml::Table::new(),
        /// Take each prompt as it is, with no template: for text that has been through one already.
        raw_prompts: bool = false,
    }
}

table! {
    Lora {
        /// The adapter's rank.
        rank: u32 = 16,
        /// The adapter's output is scaled by `alpha / rank`.
        alpha: f64 = 32.0,
        /// The layers to adapt: all, or a list of [the model's own](guides/models.md#supported-models), such as
        /// `q_proj` and `down_proj`.
        /// Default: `all-linear`.
        #[serde(deserialize_with = "values::targets")]
        #[schemars(schema_with = "values::targets_schema")]
        targets: Vec<String> = Vec::new(),
        /// On the adapter's inputs, in training only.
        dropout: f64 = 0.0,
        /// A PEFT adapter or a run directory to [start from](guides/models.md#starting-from-an-adapter).
        init: Option<String> = None,
    }
}

table! {
    WarmStart {
        /// A [file, glob or folder](guides/dataset.md#sources) of conversations, or a dataset on the Hub.
        data: Option<String> = None,
        /// Which subset of that dataset.
        /// Default: its own default.
        subset: Option<String> = None,
        /// Which of its splits.
        /// Default: `train`.
        split: Option<String> = None,
        /// Its branch, tag or commit.
        /// Default: `main`.
        revision: Option<String> = None,
        /// The encoding of files that have no byte-order mark.
        /// Default: UTF-8.
        encoding: Option<String> = None,
        /// The environment's own policy plays.
        policy: Option<Policy> = None,
        /// A model plays, on this OpenAI-compatible server.
        url: Option<String> = None,
        /// Its name there.
        model: Option<String> = None,
        /// The variable that holds the API key, if the server needs one.
        key_variable: String = "WARM_START_API_KEY".into(),
        /// Allow the key to go over `http://` to another machine.
        insecure: bool = false,
        /// For each of its replies.
        timeout_seconds: f64 = 120.0,
        /// Further fields of each request, such as `{ temperature = 0.7 }`.
        #[schemars(with = "AnyTable")]
        options: toml::Table = toml::Table::new(),
        /// The directory of an earlier run, whose best episodes are played again.
        run: Option<String> = None,
        /// How many are played, or how many rows of `data` are drawn.
        /// Default: 256, or every row.
        episodes: Option<u32> = None,
        /// Played at once.
        concurrency: usize = 8,
        /// A played episode that earns less is left out.
        /// Default: half of the best, and above 0.
        min_reward: Option<f64> = None,
        /// Passes over the conversations.
        epochs: u32 = 1,
        /// Conversations in one step.
        batch_size: u32 = 4,
        /// It falls linearly towards 0.
        learning_rate: f64 = 3e-4,
    }
}

table! {
    Teacher {
        /// A model with the same tokenizer: a folder, or a name on huggingface.co.
        /// Default: the base model.
        name: Option<String> = None,
        /// Its branch, tag or commit.
        revision: String = "main".into(),
        /// A PEFT adapter or a run directory, on that model.
        adapter: Option<String> = None,
        /// Its share of each token's advantage. The reward has the rest.
        share: f64 = 1.0,
    }
}

table! {
    Train {
        /// The length of the run. With 0, it ends after its warm start.
        steps: u64 = 100,
        /// Episodes of one task. A language model needs at least 2, unless it learns from a teacher alone.
        group_size: u32 = 8,
        /// Tasks in one step.
        groups_per_step: u32 = 4,
        /// LoRA wants about ten times the rate of full fine-tuning.
        learning_rate: f64 = 2e-5,
        /// `linear` and `cosine` fall towards 0.
        lr_schedule: Schedule = Schedule::Linear,
        /// A linear rise from 0, before any of the three schedules.
        warmup_steps: u64 = 0,
        /// The gradient is clipped to this norm. 0 turns clipping off.
        max_grad_norm: f64 = 1.0,
        /// AdamW's weight decay.
        weight_decay: f64 = 0.0,
        /// The decay of AdamW's mean of the gradient.
        adam_beta1: f64 = 0.9,
        /// The decay of AdamW's mean of its square.
        adam_beta2: f64 = 0.999,
        /// Added to AdamW's denominator.
        adam_epsilon: f64 = 1e-8,
        /// How many steps old a group's version may be. 0 is strictly on-policy, and the default when the only actor
        /// shares the learner's device.
        /// Default: 0 or 4.
        max_staleness: Option<u64> = None,
        /// A group whose rewards are all equal is left out (`skip`), replaced by a new task (`refill`) or trained
        /// (`train`).
        uniform_groups: UniformGroups = UniformGroups::Skip,
        /// Replacements for each slot, under `refill`. The last group is kept even if it is uniform.
        max_refills: u32 = 4,
        /// Distinct tokens in one forward pass. It sets peak memory and never changes the gradient. A longer sequence
        /// runs alone, and a long shared prompt may [stretch it](guides/gpu.md#memory).
        /// Default: 1024, or what a GPU holds.
        micro_batch_tokens: Option<usize> = None,
        /// Compute activations again in place of keeping them. `auto` does so [when memory is short](guides/gpu.md#memory).
        activation_checkpointing: Switch = Switch::Auto,
        /// On a GPU, `auto` trains with [Troupe's CUDA kernels](guides/gpu.md#kernels) if they pass their check, and
        /// `torch` with libtorch alone.
        backend: TrainBackend = TrainBackend::Auto,
        /// For the tabular policy's returns.
        discount: f64 = 1.0,
    }
}

table! {
    Objective {
        /// How the terms of tokens are weighted and added up.
        loss: Loss = Loss::Dapo,
        /// `episode` uses one ratio for a whole episode, as GSPO does.
        ratio: Ratio = Ratio::Token,
        /// Updates on each step's episodes. With 1 the ratio is 1, so nothing is clipped.
        passes: u32 = 1,
        /// The ratio is clipped below at 1 minus this.
        epsilon_low: f64 = 0.2,
        /// The ratio is clipped above at 1 plus this.
        epsilon_high: f64 = 0.2,
        /// Under `cispo`, the largest weight that a token's ratio gives it.
        cispo_cap: f64 = 5.0,
        /// The weight of the KL term against the policy that the run started from.
        beta: f64 = 0.0,
        /// Whose standard deviation of rewards divides the advantages.
        scale_rewards: ScaleRewards = ScaleRewards::Group,
        /// Do not train on episodes that a limit on tokens, context or observations ended.
        mask_cut_off: bool = false,
        /// Caps the correction for the sampler; 0 turns the correction off.
        sampler_weight_cap: f64 = 2.0,
        /// The weight of the term that teaches the model to keep to a [reply form](guides/agents.md#constrained-replies)
        /// by itself. 0 turns it off.
        /// Default: 0.5, or 0 in a run that began without it.
        form_weight: Option<f64> = None,
    }
}

table! {
    Sampling {
        /// A group teaches nothing unless its episodes differ.
        temperature: f64 = 1.0,
        /// Sample from only this many of the likeliest ids. 0 is off.
        top_k: u32 = 0,
        /// Sample from the likeliest ids that hold this much probability. 1 is off. It applies after top-k, and keeps
        /// at most 256 ids.
        top_p: f64 = 1.0,
        /// The most tokens in a turn. A reply that reaches it ends the episode, unless that is an agent's.
        max_new_tokens: u32 = 256,
        /// A thought that reaches this many tokens is closed, so that the rest of the turn is left for the answer.
        /// Default: 3/4 of `max_new_tokens`.
        thinking_budget: Option<u32> = None,
        /// The most turns in an episode. The built-in environments also have a budget of their own,
        /// `env.options.max_turns`.
        max_turns: u32 = 64,
        /// Tokens that the model reads and writes at once. It is [kept with the run](guides/agents.md#the-context-limit).
        /// A task whose prompt is longer is dropped.
        /// Default: the model's, or what fits.
        max_context: Option<u32> = None,
        /// A longer observation, counted with its template, ends the episode. 0 is no limit.
        max_observation_tokens: u32 = 0,
        /// The earlier turns that the model sees: `all`, a number, or `none`.
        #[schemars(schema_with = "values::history_schema")]
        history: History = History::All,
        /// Sample inside the environment's reply form.
        constrained: bool = true,
    }
}

table! {
    Eval {
        /// Steps between evaluations. There is also one before the first step and after the last. 0 turns evaluation
        /// off.
        every: u64 = 25,
        /// At most this many held-out tasks, the same ones each time, taken from each scenario in turn.
        tasks: u64 = 1000,
        /// 0 is greedy. A tabular policy defaults to `sampling.temperature`.
        /// Default: 0.
        temperature: Option<f64> = None,
        /// Replaces `sampling.top_k`.
        /// Default: as in training.
        top_k: Option<u32> = None,
        /// Replaces `sampling.top_p`.
        /// Default: as in training.
        top_p: Option<f64> = None,
        /// Replaces `sampling.max_new_tokens`.
        /// Default: as in training.
        max_new_tokens: Option<u32> = None,
        /// Replaces `sampling.max_turns`.
        /// Default: as in training.
        max_turns: Option<u32> = None,
        /// Replaces `sampling.constrained`.
        /// Default: as in training.
        constrained: Option<bool> = None,
    }
}

table! {
    Curriculum {
        /// See [curricula](guides/agents.md#curricula).
        kind: CurriculumKind = CurriculumKind::All,
        /// For `single`: the one to train on.
        scenario: Option<String> = None,
        /// For `steps` and `reward`: lists of names, in which `*` stands for any text.
        /// Default: each scenario.
        stages: Vec<Vec<String>> = Vec::new(),
        /// For `steps`: each stage's share of the run.
        /// Default: equal.
        shares: Vec<f64> = Vec::new(),
        /// For `reward`: the mean that ends a stage.
        threshold: f64 = 0.7,
        /// For `reward`: the steps that the mean is over.
        window: usize = 5,
        /// For `mastery`: the least share of a step that a scenario gets.
        min_share: f64 = 0.02,
        /// For `mastery`: the most, unless there are too few scenarios to fill a step.
        max_share: f64 = 0.6,
        /// For `mastery`: groups of every scenario before the shares differ.
        cold_start: u64 = 3,
    }
}

table! {
    Checkpoint {
        /// Steps between checkpoints, or 0 for no such rule. One is always written when the run ends, fails or is
        /// stopped, and after its best evaluation so far.
        every: u64 = 25,
        /// Also after the first step that ends this long after the last checkpoint. 0 is no such rule.
        every_seconds: f64 = 300.0,
        /// How many of the newest to keep. The best by evaluation is kept besides.
        keep: usize = 2,
        /// `s3://BUCKET/PREFIX`: [keep a copy of the run there](guides/resume.md#in-s3), and resume from it.
        url: Option<String> = None,
    }
}

table! {
    Output {
        /// Write `rewards.csv`, with a row for each episode.
        csv: bool = true,
        /// Draw `reward_curve.png`.
        plot: bool = true,
        /// Write TensorBoard's events, in `tensorboard/`.
        tensorboard: bool = true,
    }
}

table! {
    Wandb {
        /// Send the run to this project as it trains.
        project: Option<String> = None,
        /// The team or user that owns the project.
        /// Default: the client's.
        entity: Option<String> = None,
        /// The run's name there.
        /// Default: the run directory's.
        name: Option<String> = None,
        /// Start `troupe-wandb`. Turn it off if something else runs that command, such as a sidecar.
        launch: bool = true,
        /// How long a run that has ended waits for `troupe-wandb` to send the rest.
        finish_seconds: f64 = 60.0,
    }
}

table! {
    Fleet {
        /// A lease that shows no progress for this long moves to another actor.
        lease_seconds: f64 = 60.0,
        /// Further actors are refused.
        max_actors: usize = 10_000,
        /// Stop lending to an actor whose log-probabilities keep disagreeing with the learner's.
        quarantine: bool = true,
    }
}

table! {
    Actor {
        /// What local actors sample with. `auto` is the int8 engine on a CPU, and on a GPU
        /// [Troupe's CUDA kernels](guides/gpu.md#kernels) if they pass their check. `cpu` is always the int8 engine, and
        /// `torch` plain libtorch on the learner's weights.
        backend: ActorBackend = ActorBackend::Auto,
        /// Where they sample. `auto` is wherever the learner trains. Name [other GPUs](guides/gpu.md#several-gpus), such as
        /// `cuda:2,3`, to sample there while it trains.
        #[schemars(schema_with = "devices::schema")]
        device: Devices = Devices::Auto,
        /// Played at once by each local actor. Remote actors have `--episodes`.
        /// Default: 64, or what a GPU holds.
        episodes: Option<u32> = None,
        /// The most that each local actor uses for keys and values. Remote actors have `--kv-cache-mib`.
        /// Default: 2048, or what a GPU holds.
        kv_cache_mib: Option<u32> = None,
    }
}

table! {
    Env {
        /// One of the [environments](reference/environments.md). With `env.urls` or `env.python` it is left out.
        /// Required.
        name: String = String::new(),
        /// Goes before the environment's own system message.
        system_prompt: Option<String> = None,
        /// `FILE.py` or `FILE.py:NAME`: a [Python environment](guides/python.md), whose server Troupe starts and ends.
        python: Option<String> = None,
        /// The Python that runs `env.python` and `scorer.python`: a command, or a path such as `.venv/bin/python`.
        interpreter: String = "python3".into(),
        /// Env-servers to use, in place of hosting the environment in the learner. Their own options apply.
        #[serde(deserialize_with = "values::one_or_many")]
        #[schemars(schema_with = "values::one_or_many_schema")]
        urls: Vec<String> = Vec::new(),
        /// For each call to the environment, and for each episode of a group that Python scores.
        timeout_seconds: f64 = 60.0,
        /// Each reward's weight by name, such as `{ correct = 2.0 }`.
        /// Default: 1 each.
        reward_weights: BTreeMap<String, f64> = BTreeMap::new(),
        /// The environment's own settings.
        #[schemars(with = "AnyTable")]
        options: toml::Table = toml::Table::new(),
    }
}

table! {
    Scorer {
        /// `FILE.py` or `FILE.py:NAME`: a `troupe.Scorer`, whose server Troupe starts and ends.
        python: Option<String> = None,
        /// Servers of a scorer to use, in place of starting one.
        #[serde(deserialize_with = "values::one_or_many")]
        #[schemars(schema_with = "values::one_or_many_schema")]
        urls: Vec<String> = Vec::new(),
    }
}

table! {
    Judge {
        /// An OpenAI-compatible server, such as `https://api.openai.com/v1`.
        url: Option<String> = None,
        /// The model's name on that server.
        model: Option<String> = None,
        /// What a good episode is: text, or the name of a file that has it.
        rubric: Option<String> = None,
        /// The variable that holds the API key, if the server needs one.
        key_variable: String = "JUDGE_API_KEY".into(),
        /// Allow the key to go over `http://` to another machine.
        insecure: bool = false,
        /// The most text of a group that the judge is shown. A server that refuses this much is shown less.
        max_characters: usize = 100_000,
        /// Calls that are made at once.
        concurrency: usize = 8,
        /// For a call. It doubles each time that the same group's runs out, up to eight times this.
        timeout_seconds: f64 = 120.0,
        /// Further fields of each request, such as `{ reasoning_effort = "low" }`.
        #[schemars(with = "AnyTable")]
        options: toml::Table = toml::Table::new(),
    }
}

impl Settings {
    /// Whether it has `[scorer]` or `[judge]`.
    pub fn has_scorers(&self) -> bool {
        self.scorer != Scorer::default() || self.judge.url.is_some()
    }
}

impl WarmStart {
    /// Whether the run has one.
    pub fn is_on(&self) -> bool {
        self.sources().next().is_some()
    }

    /// The settings that name a source of conversations.
    fn sources(&self) -> impl Iterator<Item = &'static str> {
        let given = [self.data.is_some(), self.policy.is_some(), self.url.is_some(), self.run.is_some()];
        ["data", "policy", "url", "run"].into_iter().zip(given).filter_map(|(name, is_given)| is_given.then_some(name))
    }
}

impl Teacher {
    /// Its share of the advantage, which is 0 if there is none.
    pub fn weight(&self) -> f64 {
        if self.name.is_some() || self.adapter.is_some() { self.share } else { 0.0 }
    }
}

impl Objective {
    /// That of the form term.
    pub fn form_weight(&self) -> f64 {
        self.form_weight.unwrap_or(0.5)
    }
}

impl Env {
    /// Whether it is one of Troupe's own, which `options` and `system_prompt` reach.
    pub fn is_built_in(&self) -> bool {
        self.urls.is_empty() && self.python.is_none()
    }
}

choice!(ModelKind { Language, Tabular });
choice!(Quantization { None, Nf4 });
choice!(Precision { Auto, Float32, Bfloat16, Float16 });
choice!(Switch { Auto, On, Off });
choice!(ActorBackend { Auto, Cpu, Torch });
choice!(TrainBackend { Auto, Torch });
choice!(CurriculumKind { All, Single, Steps, Reward, Mastery });
choice!(Policy { Heuristic });
choice!(Schedule { Constant, Linear, Cosine });
choice!(UniformGroups { Skip, Refill, Train });
choice!(Loss { Dapo, Grpo, DrGrpo, Cispo });
choice!(Ratio { Token, Episode });
choice!(ScaleRewards { Group, Batch, None });
