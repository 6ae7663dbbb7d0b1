//! The range of each numeric setting, where its type allows more. Loading and the schema both read it from here.

use std::ops::{
    Bound::{self, Excluded, Included, Unbounded},
    RangeBounds,
};

use super::{Judge, MAX_CONVERSATIONS, MAX_KEPT, MAX_ROUND, ModelKind, Settings, Teacher, WarmStart};

/// The finite numbers that a setting may take.
#[derive(Clone, Copy)]
pub(crate) struct Range {
    pub low: Bound<f64>,
    pub high: Bound<f64>,
    /// Whether 0 is allowed as well, with a meaning of its own.
    pub or_zero: bool,
    /// What follows "must be", unless that is "from LOW to HIGH".
    words: Option<&'static str>,
}

impl Range {
    const fn new(words: &'static str, low: Bound<f64>, high: Bound<f64>) -> Self {
        Self { low, high, or_zero: false, words: Some(words) }
    }

    const fn or_zero(self) -> Self {
        Self { or_zero: true, ..self }
    }

    fn check(&self, key: &str, value: f64) -> Result<(), Violation> {
        if value.is_finite() && (self.low, self.high).contains(&value) || self.or_zero && value == 0.0 {
            return Ok(());
        }
        let rule = match (self.words, self.low, self.high) {
            (None, Included(low), Included(high)) => format!("from {low} to {high}"),
            (words, ..) => words.unwrap_or_default().into(),
        };
        Err((key.into(), format!("must be {rule}, not {value}")))
    }
}

const fn from(low: u32, high: u32) -> Range {
    Range { low: Included(low as f64), high: Included(high as f64), or_zero: false, words: None }
}

const FINITE: Range = Range::new("finite", Unbounded, Unbounded);
const POSITIVE: Range = Range::new("above 0", Excluded(0.0), Unbounded);
const NOT_NEGATIVE: Range = Range::new("0 or more", Included(0.0), Unbounded);
const SOME: Range = Range::new("at least 1", Included(1.0), Unbounded);
const BELOW_ONE: Range = Range::new("from 0 to just under 1", Included(0.0), Excluded(1.0));
const NUCLEUS: Range = Range::new("above 0 and at most 1", Excluded(0.0), Included(1.0));
const WITHIN_A_DAY: Range = Range::new("above 0 and at most a day", Excluded(0.0), Included(86400.0));
const MAX_GROUP: u32 = 4096;

/// The range of a list is that of each item.
pub(crate) const RANGES: &[(&str, Range)] = &[
    ("threads", from(1, 1024)),
    ("lora.rank", from(1, 1024)),
    ("lora.alpha", POSITIVE),
    ("lora.dropout", BELOW_ONE),
    ("warm_start.timeout_seconds", WITHIN_A_DAY),
    ("warm_start.episodes", from(1, MAX_CONVERSATIONS)),
    ("warm_start.concurrency", from(1, 4096)),
    ("warm_start.min_reward", FINITE),
    ("warm_start.epochs", from(1, 10_000)),
    ("warm_start.batch_size", from(1, 65536)),
    ("warm_start.learning_rate", from(0, 100)),
    ("teacher.share", NUCLEUS),
    ("train.group_size", from(1, MAX_GROUP)),
    ("train.discount", from(0, 1)),
    ("train.groups_per_step", from(1, 65536)),
    ("train.learning_rate", from(0, 100)),
    ("train.max_grad_norm", NOT_NEGATIVE),
    ("train.weight_decay", NOT_NEGATIVE),
    ("train.adam_beta1", BELOW_ONE),
    ("train.adam_beta2", BELOW_ONE),
    ("train.adam_epsilon", Range::new("from 1e-20 to 1", Included(1e-20), Included(1.0))),
    ("train.max_staleness", from(0, 1024)),
    ("train.micro_batch_tokens", SOME),
    ("objective.passes", SOME),
    ("objective.epsilon_low", BELOW_ONE),
    ("objective.epsilon_high", NOT_NEGATIVE),
    ("objective.cispo_cap", POSITIVE),
    ("objective.beta", NOT_NEGATIVE),
    ("objective.form_weight", NOT_NEGATIVE),
    ("objective.sampler_weight_cap", Range::new("0 (off) or at least 1", Included(1.0), Unbounded).or_zero()),
    ("sampling.temperature", Range::new("at least 0.01, so that a group's episodes differ", Included(0.01), Unbounded)),
    ("sampling.top_k", from(0, MAX_KEPT)),
    ("sampling.top_p", NUCLEUS),
    ("sampling.max_new_tokens", SOME),
    ("sampling.max_turns", SOME),
    ("sampling.max_context", SOME),
    ("eval.tasks", SOME),
    ("eval.temperature", Range::new("0 (greedy) or at least 0.01", Included(0.01), Unbounded).or_zero()),
    ("eval.top_k", from(0, MAX_KEPT)),
    ("eval.top_p", NUCLEUS),
    ("eval.max_new_tokens", SOME),
    ("eval.max_turns", SOME),
    ("curriculum.shares", POSITIVE),
    ("curriculum.threshold", FINITE),
    ("curriculum.window", SOME),
    ("curriculum.min_share", from(0, 1)),
    ("curriculum.max_share", from(0, 1)),
    ("checkpoint.keep", SOME),
    ("checkpoint.every_seconds", NOT_NEGATIVE),
    ("wandb.finish_seconds", WITHIN_A_DAY),
    ("fleet.lease_seconds", WITHIN_A_DAY),
    ("fleet.max_actors", SOME),
    ("actor.episodes", SOME),
    ("actor.kv_cache_mib", SOME),
    ("env.timeout_seconds", WITHIN_A_DAY),
    ("judge.max_characters", from(1000, 100_000_000)),
    ("judge.concurrency", from(1, 4096)),
    ("judge.timeout_seconds", WITHIN_A_DAY),
];

/// A setting and what is wrong with it.
pub(crate) type Violation = (String, String);

impl Settings {
    /// Checks what types alone do not.
    pub(crate) fn validate(&self) -> Result<(), Violation> {
        let Self { train, curriculum, env, scorer, judge, .. } = self;
        // GRPO compares a group's episodes with each other; REINFORCE can do without.
        if self.model.kind != ModelKind::Tabular && self.teacher.weight() < 1.0 {
            from(2, MAX_GROUP).check("train.group_size", train.group_size.into())?;
        }
        let written = toml::Value::try_from(self).map_err(|error| (String::new(), error.to_string()))?;
        for (key, range) in RANGES {
            let Some(value) = key.split('.').try_fold(&written, |table, name| table.get(name)) else { continue };
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut numbers = items.iter().filter_map(|item| item.as_float().or(item.as_integer().map(|n| n as f64)));
            numbers.try_for_each(|number| range.check(key, number))?;
        }
        let episodes = u64::from(train.group_size) * u64::from(train.groups_per_step);
        if episodes > MAX_ROUND {
            let problem =
                format!("times train.group_size it makes {episodes} episodes a step, and the limit is {MAX_ROUND}");
            return Err(("train.groups_per_step".into(), problem));
        } else if let Some(open) =
            train.max_staleness.map(|steps| steps * episodes).filter(|&open| open > 4 * MAX_ROUND)
        {
            let problem = format!("it lets {open} episodes be played ahead, and the limit is {}", 4 * MAX_ROUND);
            return Err(("train.max_staleness".into(), problem));
        }
        Range::new("from min_share to 1", Included(curriculum.min_share), Included(1.0))
            .check("curriculum.max_share", curriculum.max_share)?;
        for (name, weight) in &env.reward_weights {
            FINITE.check(&format!("env.reward_weights.{name}"), *weight)?;
        }
        for (key, urls) in [("env.urls", &env.urls), ("scorer.urls", &scorer.urls)] {
            urls.iter()
                .try_for_each(|url| troupe_input::address(url).map(drop).map_err(|error| (key.into(), error.0)))?;
        }
        if env.python.is_some() && !(env.name.is_empty() && env.options.is_empty() && env.system_prompt.is_none()) {
            let problem = "its file is the whole environment, so leave out env.name, env.options and \
                           env.system_prompt. To add Python rewards to another environment, use scorer.python";
            return Err(("env.python".into(), problem.into()));
        }
        let needed = [("judge.url", &judge.url), ("judge.model", &judge.model), ("judge.rubric", &judge.rubric)];
        let missing = needed.iter().find(|(_, value)| value.as_ref().is_none_or(|text| text.trim().is_empty()));
        if let Some((key, _)) = missing.filter(|_| *judge != Judge::default()) {
            return Err(((*key).into(), "a judge needs `url`, `model` and `rubric`".into()));
        }
        self.validate_stages()
    }

    fn validate_stages(&self) -> Result<(), Violation> {
        let Self { warm_start, teacher, train, .. } = self;
        let refuse = |key: &str, problem: &str| Err((key.into(), problem.into()));
        if self.model.kind == ModelKind::Tabular && (warm_start.is_on() || teacher.weight() > 0.0) {
            return refuse("model.kind", "a warm start and a teacher are for a language model");
        } else if train.steps == 0 && !warm_start.is_on() {
            return refuse("train.steps", "must be at least 1, not 0, unless there is a warm start");
        } else if teacher.weight() == 0.0 && *teacher != Teacher::default() {
            return refuse("teacher.name", "a teacher needs a `name`, an `adapter` or both");
        }
        let WarmStart { subset, split, revision, encoding, model, options, min_reward, .. } = warm_start;
        let sources = Vec::from_iter(warm_start.sources());
        let belonging = [
            ("subset", subset.is_some(), "data"),
            ("split", split.is_some(), "data"),
            ("revision", revision.is_some(), "data"),
            ("encoding", encoding.is_some(), "data"),
            ("model", model.is_some(), "url"),
            ("options", !options.is_empty(), "url"),
        ];
        let stray = belonging.into_iter().find(|(_, is_set, source)| *is_set && !sources.contains(source));
        match (&sources[..], stray) {
            ([first, second, ..], _) => {
                refuse(&format!("warm_start.{second}"), &format!("give this or `{first}`, not both"))
            }
            (_, Some((name, _, source))) => {
                refuse(&format!("warm_start.{name}"), &format!("has no effect without warm_start.{source}"))
            }
            ([], _) if *warm_start != WarmStart::default() => {
                refuse("warm_start", "it needs conversations, from one of `data`, `policy`, `url` and `run`")
            }
            (["url"], _) if model.is_none() => {
                refuse("warm_start.model", "`url` needs the model's name on that server")
            }
            (["data"], _) if min_reward.is_some() => {
                refuse("warm_start.min_reward", "it is for episodes that are played, and has no effect on `data`")
            }
            _ => Ok(()),
        }
    }
}
