//! A run or an adapter as it enters a ranking, and whether two can be paired.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use serde_json::{Value, json};
use troupe_episode::Split;
use troupe_run::{Identity, layout::SETTINGS, migration};

use crate::{
    comparison::{Paired, Scores, Verdict},
    held_out::{Exposure, ledger},
};

/// Noisy rewards are taken for changed ones once in twenty times this.
const CHANGE_AMONG: usize = 500;

/// By their full names.
pub(super) type Settings = BTreeMap<String, Value>;

/// A run.
pub(crate) struct Entrant {
    pub(super) name: String,
    pub(super) settings: Settings,
    /// Or why it has none.
    pub(super) result: Result<Evaluations, String>,
}

pub(super) struct Evaluations {
    pub last: Scores,
    /// Of version 0.
    pub first: Option<Scores>,
    pub exposure: Exposure,
    pub identity: Identity,
}

impl Entrant {
    /// The run in `folder`, which has ended with an evaluation of this step, or else has a problem.
    pub fn read(name: &str, folder: &Path, step: Result<u64, String>) -> Self {
        let settings = settings_in(folder);
        let result = step.and_then(|step| {
            let identity = Identity::read(folder).ok_or("its environment is not recorded")?;
            let is_needed = |line_step| line_step == 0 || line_step == step;
            let lines: Vec<_> =
                ledger(folder).filter(|line| line.split() == Split::Eval && is_needed(line.step)).collect();
            let scores = |policy, step| {
                let scores = Scores::from_ledger(policy, lines.iter().filter(|line| line.step == step));
                (!scores.is_empty()).then_some(scores)
            };
            let mut exposure = Exposure::default();
            exposure.inherit(&folder.join("adapter"));
            exposure.resume(folder);
            let first =
                scores(if settings.contains_key("lora.init") || is_warm(&settings) { "start" } else { "base" }, 0);
            let last = scores(name, step).ok_or("its ledger lacks the last evaluation")?;
            Ok(Evaluations { last, first, exposure, identity })
        });
        Self { name: name.into(), settings, result }
    }

    /// What keeps its rewards from being paired with the `other`'s, if both have any.
    pub(super) fn apart_from(&self, other: &Self) -> Vec<String> {
        let (Ok(ours), Ok(theirs)) = (&self.result, &other.result) else { return Vec::new() };
        let differences = ours.identity.scoring_differences(&theirs.identity);
        if !differences.is_empty() {
            return differences;
        }
        let shared = Exposure::shared(&[&ours.exposure, &theirs.exposure]);
        if shared.evaluated() == 0 {
            return vec!["the prompts of all their held-out tasks".into()];
        }
        // Where no fingerprint shows a change of the rewards, the same policy's scores before training do.
        let is_opaque = ours.identity.is_opaque() || theirs.identity.is_opaque();
        let starts_alike = !is_warm(&self.settings)
            && !is_warm(&other.settings)
            && !differing([&self.settings, &other.settings])
                .iter()
                .any(|name| name.starts_with("model.") || name == "lora.init" || shapes_play(name));
        let firsts = ours.first.clone().zip(theirs.first.clone()).filter(|_| is_opaque && starts_alike);
        let verdict =
            firsts.map(|(ours, theirs)| Paired::new(&[ours, theirs], &shared.sort()).verdict([0, 1], CHANGE_AMONG));
        Vec::from_iter(
            matches!(verdict, Some(Verdict::Better | Verdict::Worse))
                .then(|| "what the same untrained policy earned".into()),
        )
    }
}

fn is_warm(settings: &Settings) -> bool {
    ["data", "policy", "url", "run"].iter().any(|source| settings.contains_key(&format!("warm_start.{source}")))
}

/// Those of the run in `folder`, if it is one, without any secret.
pub(super) fn settings_in(folder: &Path) -> Settings {
    fn flatten(key: &str, value: Value, flat: &mut Settings) {
        match value {
            Value::Object(table) => table
                .into_iter()
                .for_each(|(name, value)| flatten(format!("{key}.{name}").trim_start_matches('.'), value, flat)),
            Value::Null => {}
            value => drop(flat.insert(key.into(), value)),
        }
    }
    let mut flat = Settings::new();
    if let Some(table) = fs::read_to_string(folder.join(SETTINGS)).ok().and_then(|text| migration::settings(&text).ok())
    {
        // A run did what a setting's default does, before there was that setting. But it had no form term.
        flatten("", json!(troupe_settings::Settings::default()), &mut flat);
        flat.insert("objective.form_weight".into(), json!(0.0));
        flatten("", json!(table), &mut flat);
    }
    // These are where a run is sent, which differs for any two.
    flat.retain(|name, _| name != "checkpoint.url" && name != "wandb.name");
    flat
}

/// The settings that differ among those of `all` that are known.
pub(super) fn differing<'a>(all: impl IntoIterator<Item = &'a Settings>) -> Vec<String> {
    let known: Vec<_> = all.into_iter().filter(|settings| !settings.is_empty()).collect();
    let names: BTreeSet<_> = known.iter().flat_map(|settings| settings.keys()).collect();
    names.into_iter().filter(|&name| known.iter().any(|it| it.get(name) != known[0].get(name))).cloned().collect()
}

/// Whether a setting has a say in how a held-out task is played.
pub(super) fn shapes_play(name: &str) -> bool {
    (name.starts_with("eval.") || name.starts_with("sampling."))
        && !["eval.every", "eval.tasks", "sampling.temperature"].contains(&name)
}
