//! The bridge's `[env.options]`. `make reference` copies their doc comments to `docs/guides/openenv.md`.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use troupe_input::{InputError, nearest, secrets};
use troupe_settings::RunFile;

use super::score::{ERRORS, FORMAT, REWARD, STRIKES};
use crate::{Fingerprint, env_options, tasks};

/// So that every seed of both splits fits the 32 signed bits that the narrowest generators take.
const MOST_TASKS: u32 = 1_000_000_000;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    /// Servers of the same environment: `ws`, `wss`, `http` or `https`, with or without `/ws`.
    /// Required.
    pub urls: Vec<String>,
    /// The socket, or [the HTTP dialect](guides/openenv.md#the-http-dialect). `"auto"` uses `/ws`, unless an `http` or
    /// `https` URL has no `/schema`.
    pub protocol: Protocol,
    /// Headers with their values: `{ X-Team = "blue" }`.
    // Untyped, because an error about its type would quote a secret.
    #[serde(skip_serializing)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub headers: Option<toml::Value>,
    /// Headers, each with the variable that holds its value: `{ X-Api-Key = "MY_KEY" }`.
    pub header_variables: BTreeMap<String, String>,
    /// PEM certificates to trust, besides the system's.
    pub ca_file: Option<PathBuf>,
    /// Send credentials to `ws` and `http` servers on other machines, where the network can read them.
    pub insecure: bool,
    /// The most sessions that this process opens on each server.
    /// Default: learned.
    #[schemars(range(min = 1))]
    pub max_sessions: Option<u32>,

    /// Arguments for every reset.
    pub reset: Map<String, Value>,
    /// The argument that takes the task's seed.
    pub seed_field: String,
    /// Training seeds run from 0 to this, exclusive.
    #[schemars(range(min = 1, max = MOST_TASKS))]
    pub train_tasks: u32,
    /// How many held-out seeds follow the training seeds.
    #[schemars(range(max = MOST_TASKS))]
    pub eval_tasks: u32,
    /// Which of [the server's own splits](guides/openenv.md#the-servers-splits) to train on and to hold out:
    /// `["train", "test"]`. `[]` uses seeds alone.
    /// Default: by their types.
    pub splits: Option<Vec<String>>,
    /// Tables with a `name`, further `reset` arguments, their own `train_tasks` and `eval_tasks` and, for all or none,
    /// a `weight`. Easiest first.
    /// Default: one, `default`.
    pub scenarios: Vec<Scenario>,

    /// A Jinja template for every observation.
    pub template: Option<String>,
    /// Fields to show the model, though their names say that they hold the answer: `["answer"]`.
    pub show: Vec<String>,
    /// The system message, after `env.system_prompt`. `""` leaves it out.
    /// Default: the reply's form.
    pub instructions: Option<String>,
    /// [What the model writes](guides/openenv.md#how-it-replies).
    pub reply: ReplyKind,
    /// The name of the tag, under `reply = "tag"`.
    pub tag: String,
    /// The field that takes the text.
    /// Default: the only string field.
    pub action_field: Option<String>,
    /// The action's JSON Schema, as a table. Its keys are sorted. If the server has none either,
    /// the action is any object.
    /// Default: from `/schema`.
    pub action_schema: Option<Map<String, Value>>,
    /// The observation's field that lists the legal moves. `""` ignores it.
    /// Default: `"legal_actions"`, where it fits.
    pub legal_actions: Option<String>,
    /// With tools, a reply with no call ends the episode, as in TRL.
    pub end_on_answer: bool,

    /// `"sum"` adds a reward's values up, `"last"` takes a [running total](guides/openenv.md#running-totals)'s last,
    /// and `"auto"` finds out which. A table gives each reward its own: `{ tests = "last" }`.
    pub reward_mode: RewardModes,
    /// Further rewards from observation fields: `{ tests = "info.passed" }`.
    pub rewards: BTreeMap<String, String>,
    /// Figures to log, from observation fields: `{ passed = "info.passed" }`.
    pub metrics: BTreeMap<String, String>,
    /// What a malformed reply costs.
    #[schemars(range(min = 0))]
    pub penalty: f64,
    /// What an abandoned episode costs, its malformed replies included. It cannot be less.
    /// Default: 3 × `penalty`.
    pub abandon_penalty: Option<f64>,

    /// `false` makes every exception fail the attempt, a tool's included.
    pub score_exceptions: bool,
    /// Regular expressions. An exception whose text has a match always fails the attempt.
    pub server_errors: Vec<String>,
    /// Regular expressions. An exception whose text has a match is scored, with no tests and no pause: `['^illegal
    /// move']`. `score_exceptions` and `server_errors` come first.
    pub model_errors: Vec<String>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { name = \"easy\", reset = { level = 1 } }")]
pub(super) struct Scenario {
    /// Its name in curricula and results.
    pub name: String,
    /// Reset arguments, laid over the options' own.
    #[serde(default)]
    pub reset: Map<String, Value>,
    /// Its share of the tasks, against the other weights.
    pub weight: Option<f64>,
    /// In place of the options' own.
    pub train_tasks: Option<u32>,
    /// In place of the options' own.
    pub eval_tasks: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Protocol {
    Auto,
    Ws,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ReplyKind {
    Auto,
    Json,
    Tag,
    Text,
    Tools,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum RewardMode {
    Auto,
    Sum,
    Last,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "must be \"auto\", \"sum\" or \"last\", or a table of those by reward")]
pub(super) enum RewardModes {
    All(RewardMode),
    Each(BTreeMap<String, RewardMode>),
}

impl RewardModes {
    pub fn of(&self, reward: &str) -> RewardMode {
        match self {
            Self::All(mode) => *mode,
            Self::Each(modes) => modes.get(reward).copied().unwrap_or(RewardMode::Auto),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            protocol: Protocol::Auto,
            headers: None,
            header_variables: BTreeMap::new(),
            ca_file: None,
            insecure: false,
            max_sessions: None,
            reset: Map::new(),
            seed_field: "seed".into(),
            train_tasks: tasks::TRAIN_TASKS as u32,
            eval_tasks: tasks::EVAL_TASKS as u32,
            splits: None,
            scenarios: vec![Scenario { name: "default".into(), ..Scenario::default() }],
            template: None,
            show: Vec::new(),
            instructions: None,
            reply: ReplyKind::Auto,
            tag: "action".into(),
            action_field: None,
            action_schema: None,
            legal_actions: None,
            end_on_answer: false,
            reward_mode: RewardModes::All(RewardMode::Auto),
            rewards: BTreeMap::new(),
            metrics: BTreeMap::new(),
            penalty: 1.0,
            abandon_penalty: None,
            score_exceptions: true,
            server_errors: Vec::new(),
            model_errors: Vec::new(),
        }
    }
}

impl Options {
    /// The run's options, checked, with paths made absolute.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.check().map_err(|(name, problem)| run.error(&format!("env.options.{name}"), problem))?;
        env_options::within(run, "train_tasks", options.train_tasks, 1..=MOST_TASKS)?;
        env_options::within(run, "eval_tasks", options.eval_tasks, 0..=MOST_TASKS)?;
        env_options::within(run, "max_sessions", options.max_sessions.unwrap_or(1), 1..=u32::MAX)?;
        options.ca_file = options.ca_file.map(|path| run.resolve("env.options.ca_file", path));
        // The run file's tables arrive in no fixed order, and both the fingerprint and the prompt need one.
        options.action_schema.iter_mut().for_each(sort);
        sort(&mut options.reset);
        options.scenarios.iter_mut().for_each(|scenario| sort(&mut scenario.reset));
        Ok(options)
    }

    fn check(&self) -> Result<(), (&'static str, String)> {
        let require = |holds: bool, name, problem: &str| if holds { Ok(()) } else { Err((name, problem.to_owned())) };
        require(!self.urls.is_empty(), "urls", "this setting is required, such as [\"ws://127.0.0.1:8000\"]")?;
        require(!self.seed_field.is_empty(), "seed_field", "must name the reset argument that takes the seed")?;
        let fixed_seed = format!("`{}` is set for each task, so it cannot be given here", self.seed_field);
        require(!self.reset.contains_key(&self.seed_field), "reset", &fixed_seed)?;
        require(!self.scenarios.is_empty(), "scenarios", "name at least one, or leave the setting out")?;
        let weighted = self.scenarios.iter().any(|scenario| scenario.weight.is_some());
        for (index, Scenario { name, reset, weight, train_tasks, eval_tasks }) in self.scenarios.iter().enumerate() {
            let is_new = self.scenarios.iter().take(index).all(|earlier| earlier.name != *name);
            require(is_new && !name.is_empty(), "scenarios", &format!("each needs a name of its own, not `{name}`"))?;
            require(!reset.contains_key(&self.seed_field), "scenarios", &fixed_seed)?;
            let too_many = format!("`{name}` may have at most {MOST_TASKS} tasks in a split");
            require(*train_tasks.max(eval_tasks) <= Some(MOST_TASKS), "scenarios", &too_many)?;
            let has_weight = weight.is_some_and(|weight| weight > 0.0 && weight.is_finite());
            require(
                has_weight || !weighted,
                "scenarios",
                &format!("`{name}` needs a weight above 0, or none may have one"),
            )?;
        }
        let is_pair = |names: &Vec<String>| matches!(&names[..], [train, eval] if train != eval) || names.is_empty();
        require(self.splits.as_ref().is_none_or(is_pair), "splits", "name one to train on and another to hold out")?;
        if let RewardModes::Each(modes) = &self.reward_mode {
            let names = || self.rewards.keys().map(String::as_str).chain([REWARD]);
            for name in modes.keys() {
                let near = nearest(name, names()).unwrap_or_default();
                require(near == name, "reward_mode", &format!("there is no reward `{name}`; the nearest is `{near}`"))?;
            }
        }
        let is_word = !self.tag.is_empty() && self.tag.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        require(is_word, "tag", "must be a bare name, such as \"answer\"")?;
        for name in [REWARD, FORMAT] {
            require(!self.rewards.contains_key(name), "rewards", &format!("the name `{name}` is taken"))?;
        }
        require(self.penalty >= 0.0 && self.penalty.is_finite(), "penalty", "is subtracted, so it must be 0 or more")?;
        require(!self.metrics.contains_key(ERRORS), "metrics", &format!("the name `{ERRORS}` is taken"))?;
        // In floating point, 0.3 is a little less than three times 0.1.
        let is_enough = |cost: f64| cost.is_finite() && cost + 1e-9 >= self.penalty * f64::from(STRIKES);
        let too_low = format!("must be at least {STRIKES} times `penalty`, or giving up would beat a malformed reply");
        require(self.abandon_penalty.is_none_or(is_enough), "abandon_penalty", &too_low)
    }

    /// Covers the tasks and their scoring. It leaves out how the servers are reached and which errors are theirs, so a
    /// run that they stopped can be corrected and resumed.
    pub fn fingerprint(&self) -> Fingerprint {
        let scenarios: Vec<_> = self.scenarios.iter().map(|it| json!([it.name, it.reset, it.weight])).collect();
        let tasks = json!([self.reset, self.seed_field, self.train_tasks, self.eval_tasks, scenarios]);
        let turns =
            json!([self.template, self.instructions, self.reply, self.tag, self.action_field, self.action_schema]);
        // What `auto` makes of a reward is the server's doing, which a replay sees and no hash can.
        let is_last = |name: &str| self.reward_mode.of(name) == RewardMode::Last;
        let (last, summed): (Vec<_>, Vec<_>) =
            self.rewards.keys().map(String::as_str).chain([REWARD]).partition(|name| is_last(name));
        let mode = match (last.is_empty(), summed.is_empty()) {
            (true, _) => json!(RewardMode::Sum),
            (_, true) => json!(RewardMode::Last),
            _ => json!(last),
        };
        let [rewards, metrics] = [&self.rewards, &self.metrics]
            .map(|paths| BTreeMap::from_iter(paths.iter().map(|(name, path)| (name, path.trim_end_matches('?')))));
        let scoring = json!([mode, rewards, metrics, self.penalty, self.abandon_penalty]);
        let moves = json!([self.legal_actions, self.end_on_answer]);
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(super::NAME).add(&json!([tasks, turns, moves, scoring]).to_string());
        for counts in self.scenarios.iter().map(|it| (&it.name, it.train_tasks, it.eval_tasks)) {
            if counts.1.or(counts.2).is_some() {
                fingerprint.add(&json!(counts).to_string());
            }
        }
        self.show.iter().fold(&mut fingerprint, |sum, field| sum.add(field));
        fingerprint
    }

    /// The credentials among the reset arguments.
    pub fn reset_secrets(&self) -> Vec<&str> {
        let (mut found, resets) =
            (Vec::new(), self.scenarios.iter().map(|scenario| &scenario.reset).chain([&self.reset]));
        let mut open: Vec<_> = resets.flatten().map(|(name, value)| (name, value, false)).collect();
        while let Some((name, value, is_within_one)) = open.pop() {
            let is_secret = is_within_one || secrets::is_secret(name, value.as_str().unwrap_or_default());
            found.extend(value.as_str().filter(|_| is_secret));
            let items = value.as_array().into_iter().flatten().map(|item| (name, item));
            open.extend(
                value.as_object().into_iter().flatten().chain(items).map(|(name, value)| (name, value, is_secret)),
            );
        }
        found
    }
}

fn sort(object: &mut Map<String, Value>) {
    object.sort_keys();
    object.values_mut().for_each(Value::sort_all_objects);
}

/// Removes from `[env.options]` as written, a mix's included, whatever may hold a credential.
pub fn remove_secrets(options: &mut toml::Table) {
    options.remove("headers");
    if let Some(toml::Value::Array(urls)) = options.get_mut("urls") {
        urls.retain(|url| url.as_str().is_some_and(|url| !url.contains(['@', '?'])));
    }
    options.retain(|name, value| !value.as_str().is_some_and(|value| secrets::is_secret(name, value)));
    if let Some(toml::Value::Table(reset)) = options.get_mut("reset") {
        remove_secret_arguments(reset);
    }
    // These hold the names of variables and fields.
    let names = ["header_variables", "rewards", "metrics", "reward_mode"];
    for (_, value) in options.iter_mut().filter(|(name, _)| !names.contains(&name.as_str())) {
        match value {
            toml::Value::Array(items) => {
                items.iter_mut().filter_map(toml::Value::as_table_mut).for_each(remove_secrets)
            }
            other => other.as_table_mut().into_iter().for_each(remove_secrets),
        }
    }
}

/// Among reset arguments, a list or a table may be a credential too.
fn remove_secret_arguments(arguments: &mut toml::Table) {
    arguments.retain(|name, value| match value {
        toml::Value::Array(items) => {
            items.iter_mut().filter_map(toml::Value::as_table_mut).for_each(remove_secret_arguments);
            !items.iter().any(|item| secrets::is_secret(name, item.as_str().unwrap_or_default()))
        }
        toml::Value::Table(inner) => {
            remove_secret_arguments(inner);
            !secrets::is_secret(name, "")
        }
        _ => true,
    });
}
