//! `mix`: several environments in one run, each with a weight. A part's scenarios, rewards and metrics
//! are named `PART/NAME`.
//!
//! It must not know which environments there are: the registry hands it a builder.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_environment::{Builder, EnvError, Environment, Episode, Fingerprint, Place, Rng, Starter};
use troupe_input::InputError;
use troupe_proto::{Baseline, Description, Observation, Reply, Scenario, Task};
use troupe_settings::{RunFile, schema};

/// Its `env.name`.
pub const NAME: &str = "mix";

/// What `learner init` writes for it.
pub const STARTER: Starter = Starter::ready("Play several environments in one run", include_str!("../starter.toml"));

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table that describes one environment of the mix")]
struct Part {
    /// The environment.
    /// Default: the part's own name.
    name: Option<String>,
    /// The part's share of the tasks, against the other weights.
    /// Default: 1.
    #[schemars(extend("exclusiveMinimum" = 0))]
    weight: Option<f64>,
    /// Opens each of the part's episodes.
    system_prompt: Option<String>,
    /// The environment's own settings.
    #[serde(default)]
    #[schemars(with = "schema::AnyTable")]
    options: toml::Table,
}

struct Mix {
    /// Each with its weight.
    parts: BTreeMap<String, (f64, Arc<dyn Environment>)>,
    options: toml::Table,
}

/// The schema of one part.
pub fn part_schema() -> serde_json::Value {
    schema::of::<Part>()
}

/// Reads the parts from `[env.options]`, and makes each with `build_part`.
pub fn build(run: &RunFile, build_part: Builder) -> Result<Arc<dyn Environment>, InputError> {
    let mut written: BTreeMap<String, Part> = run.env_options()?;
    if written.is_empty() {
        return Err(run.error("env.options", "a mix needs a table for each part, such as [env.options.compiler-opt]"));
    }
    let mut parts = BTreeMap::new();
    for (label, part) in &mut written {
        let (key, weight) = (format!("env.options.{label}"), *part.weight.get_or_insert(1.0));
        if label.contains(['/', '.']) {
            return Err(run.error(&key, "a part's name cannot hold `/` or `.`"));
        } else if !(weight > 0.0 && weight.is_finite()) {
            return Err(run.error(&format!("{key}.weight"), format!("must be above 0, not {weight}")));
        }
        let name = part.name.get_or_insert_with(|| label.clone()).clone();
        let env = troupe_settings::Env {
            name,
            system_prompt: part.system_prompt.clone(),
            options: part.options.clone(),
            timeout_seconds: run.settings.env.timeout_seconds,
            ..Default::default()
        };
        let env = build_part(&run.with_env(&key, env))?;
        part.options = env.options();
        parts.insert(label.clone(), (weight, env));
    }
    let options = toml::Table::try_from(written).map_err(|error| run.error("env.options", error))?;
    let mix = Mix { parts, options };
    if !mix.describe().scenarios.iter().map(Scenario::share).sum::<f64>().is_normal() {
        return Err(run.error("env.options", "the weights are too large or too small to add up; only ratios matter"));
    }
    Ok(Arc::new(mix))
}

#[tonic::async_trait]
impl Environment for Mix {
    fn describe(&self) -> Description {
        let baselines = vec![Baseline::Random.into(), Baseline::Heuristic.into()];
        let mut description = Description { name: NAME.into(), baselines, ..Description::default() };
        let mut fingerprint = Fingerprint::default();
        for (label, (weight, env)) in &self.parts {
            let inner = env.describe();
            let total: f64 = inner.scenarios.iter().map(Scenario::share).sum();
            description.scenarios.extend(inner.scenarios.iter().map(|scenario| Scenario {
                name: format!("{label}/{}", scenario.name),
                weight: Some(weight * scenario.share() / total.max(f64::MIN_POSITIVE)),
                ..*scenario
            }));
            description.reward_names.extend(inner.reward_names.iter().map(|name| format!("{label}/{name}")));
            description.baselines.retain(|baseline| inner.baselines.contains(baseline));
            description.opaque |= inner.opaque;
            description.warnings.extend(inner.warnings);
            fingerprint.add(label).add(&weight.to_string()).add(&inner.fingerprint);
        }
        Description { fingerprint: fingerprint.finish().to_string(), ..description }
    }

    async fn settle(&self) -> Result<(), EnvError> {
        for (_, env) in self.parts.values() {
            env.settle().await?;
        }
        Ok(())
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let found =
            task.scenario.split_once('/').and_then(|(label, scenario)| Some((label, self.parts.get(label)?, scenario)));
        let (label, (_, env), scenario) =
            found.ok_or_else(|| EnvError::UnknownTask(format!("no part has `{}`", task.scenario)))?;
        let (inner, opening) = env.start_queued(&Task { scenario: scenario.into(), ..*task }, place).await?;
        Ok((Box::new(Labelled { label: label.into(), inner }), labelled(label, opening)))
    }
}

struct Labelled {
    label: String,
    inner: Box<dyn Episode>,
}

#[tonic::async_trait]
impl Episode for Labelled {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.inner.step(reply).await.map(|observation| labelled(&self.label, observation))
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        self.inner.finish().await.map(|observation| labelled(&self.label, observation))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        self.inner.baseline(policy, rng)
    }
}

fn labelled(label: &str, mut observation: Observation) -> Observation {
    for named in [&mut observation.rewards, &mut observation.metrics] {
        *named = std::mem::take(named).into_iter().map(|(name, value)| (format!("{label}/{name}"), value)).collect();
    }
    observation
}
