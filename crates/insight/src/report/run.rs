//! A run directory, read as far as it goes: everything that the page shows but the episodes.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use troupe_input::InputError;
use troupe_run::{
    Counts, Follower,
    layout::{COMPARISON, DIAGNOSES, EPISODES, LOGS, MANIFEST, RANKING, SETTINGS, WARM_START},
    migration::{self, Evaluated},
    transcript,
};

use super::curves::Curves;
use crate::{
    comparison::{Estimate, Verdict},
    ranking::Entrant,
};

/// Of the directory, and of each of its JSON files.
const FORMAT: u32 = 1;
const METRICS: &str = LOGS[0];
const EVALUATIONS: &str = LOGS[1];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Training,
    /// Of `learner eval --out`.
    Evaluation,
}

impl Kind {
    fn transcripts(self, run: &Path, label: &str, step: u64) -> PathBuf {
        run.join(EPISODES).join(match self {
            Self::Training => transcript::file_name(label, step),
            Self::Evaluation => format!("{label}.jsonl"),
        })
    }
}

/// A line of either log.
#[derive(Deserialize)]
struct Record {
    step: u64,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

#[derive(Clone, Serialize)]
struct Evaluation {
    step: u64,
    policy: String,
    reward: Option<Estimate>,
    counts: Option<Counts>,
    /// Tasks that could not be played, which is all that a run without `counts` says of them.
    failed: u64,
}

/// A file of transcripts.
pub(super) struct Round {
    pub step: u64,
    /// `train`, `eval`, or a policy of `learner eval`.
    pub label: String,
}

pub(super) struct Run {
    pub path: PathBuf,
    pub name: String,
    kind: Kind,
    logs: [Follower; 2],
    training: Curves,
    held_out: Curves,
    /// The last that has been read.
    pub step: u64,
    /// The first and the last of a training run, or all those of `learner eval`.
    evaluations: Vec<Evaluation>,
    /// Lines of transcripts that could not be read.
    pub unread_episodes: u64,
    /// Steps that are logged, and lack a file of transcripts.
    absent: BTreeSet<u64>,
    /// What else the reader should know is missing.
    pub gaps: BTreeSet<String>,
}

impl Run {
    /// Checks that `path` holds a run, and reads none of its logs yet.
    pub fn open(path: &Path) -> Result<Self, InputError> {
        let refuse = |problem: &str| InputError(format!("{}: {problem}", path.display()));
        let mut entries = fs::read_dir(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => refuse("there is no such directory"),
            ErrorKind::NotADirectory => refuse("it is a file; give the run directory, which holds metrics.jsonl"),
            _ => refuse(&error.to_string()),
        })?;
        let Some(kind) = kind_of(path) else {
            return Err(refuse(&if entries.any(|entry| entry.is_ok_and(|entry| kind_of(&entry.path()).is_some())) {
                format!("it is not a run, but holds some; name one of them, or all as {}", path.join("*").display())
            } else {
                format!(
                    "it is not a run directory: it has no {MANIFEST}, and no {METRICS} or {EVALUATIONS} with a step"
                )
            }));
        };
        let manifest = fs::read(path.join(MANIFEST)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let manifest: Value = manifest.unwrap_or_default();
        if let Some(format) = manifest.get("format").filter(|format| **format != FORMAT) {
            return Err(refuse(&format!("it has format {format}, and this Troupe reads {FORMAT}")));
        }
        let whole = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        Ok(Self {
            path: path.into(),
            name: whole.file_name().unwrap_or(whole.as_os_str()).to_string_lossy().into(),
            kind,
            logs: [METRICS, EVALUATIONS].map(|name| Follower::new(path.join(name))),
            training: Curves::default(),
            held_out: Curves::default(),
            step: 0,
            evaluations: Vec::new(),
            unread_episodes: 0,
            absent: BTreeSet::new(),
            gaps: BTreeSet::new(),
        })
    }

    /// Reads what the logs have gained, until it is time to `pause`. Says whether that was all.
    pub fn follow(&mut self, pause: &dyn Fn() -> bool) -> anyhow::Result<bool> {
        let [metrics, evaluations] = &mut self.logs;
        let is_absent = |label: &str, step| !self.kind.transcripts(&self.path, label, step).exists();
        while let Some(Record { step, mut fields }) = evaluations.read()? {
            let reward = estimate(&fields);
            let counts: Option<Counts> = serde_json::from_value(Value::Object(fields.clone())).ok();
            let failed = fields.get("tasks_failed").and_then(Value::as_u64).unwrap_or(0);
            let policy = fields.get("policy").and_then(Value::as_str).unwrap_or("model").to_owned();
            let label = if self.kind == Kind::Training { "eval" } else { &policy };
            self.absent.extend(is_absent(label, step).then_some(step));
            if self.kind == Kind::Training {
                fields.insert("step".into(), step.into());
                fields.insert("reward_interval".into(), reward.and_then(|reward| reward.interval).into());
                self.held_out.push(&fields);
                self.evaluations.truncate(1);
            }
            self.evaluations.push(Evaluation { step, policy, reward, counts, failed });
            if pause() {
                return Ok(false);
            }
        }
        while let Some(Record { step, mut fields }) = metrics.read()? {
            fields.insert("step".into(), step.into());
            self.training.push(&fields);
            self.absent.extend(is_absent("train", step).then_some(step));
            self.step = step;
            if pause() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The step of the last evaluation that has been read.
    pub fn evaluated(&self) -> Option<u64> {
        self.evaluations.last().map(|evaluation| evaluation.step)
    }

    /// The files of transcripts that there are, newest first.
    pub fn rounds(&self) -> io::Result<Vec<Round>> {
        let entries = match fs::read_dir(self.path.join(EPISODES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let round = |name: &str| {
            let stem = name.strip_suffix(".jsonl")?;
            match stem.split_once('-') {
                Some((label @ ("train" | "eval"), step)) => {
                    Some(Round { step: step.parse().ok()?, label: label.into() })
                }
                // Any other is left from an evaluation that this one replaced.
                _ => self.evaluations.iter().any(|it| it.policy == stem).then(|| Round { step: 0, label: stem.into() }),
            }
        };
        let mut rounds = Vec::new();
        for entry in entries {
            rounds.extend(entry?.file_name().to_str().and_then(round));
        }
        rounds.sort_by(|a, b| (b.step, &a.label).cmp(&(a.step, &b.label)));
        Ok(rounds)
    }

    pub fn transcripts(&self, Round { step, label }: &Round) -> PathBuf {
        self.kind.transcripts(&self.path, label, *step)
    }

    /// What the page leaves out, in sentences.
    pub fn notes(&self) -> Vec<String> {
        let [metrics, evaluations] = self.logs.each_ref().map(Follower::unread);
        let counts = [(metrics, METRICS), (evaluations, EVALUATIONS), (self.unread_episodes, "the transcripts")];
        let unread = counts.into_iter().filter_map(|(count, name)| match count {
            0 => None,
            1 => Some(format!("A line of {name} is incomplete or damaged, and is left out.")),
            _ => Some(format!("{count} lines of {name} are incomplete or damaged, and are left out.")),
        });
        let crowded = self.training.overflowed.then(|| format!("{METRICS} has too many fields for all to be drawn."));
        let absent = self.absent.first().zip(self.absent.last()).map(|(first, last)| {
            let steps = match self.absent.len() {
                1 => format!("step {first}"),
                count => format!("{count} steps, from {first} to {last},"),
            };
            format!(
                "Transcripts of {steps} are not in {EPISODES}/, so their groups are left out. \
                 A run that was resumed from a bucket leaves them there."
            )
        });
        unread.chain(absent).chain(crowded).chain(self.gaps.iter().cloned()).collect()
    }

    /// What `assets/data.js` knows as a run.
    pub fn summary(&mut self) -> Value {
        let settings = self.document(SETTINGS, |text| Ok(json!(migration::settings(text)?)));
        let [comparison, diagnoses, ranking, mut warm] = [COMPARISON, DIAGNOSES, RANKING, WARM_START].map(|name| {
            self.document(name, |text| {
                let fields: Value = serde_json::from_str(text)?;
                anyhow::ensure!(fields["format"] == FORMAT, "it has format {}", fields["format"]);
                Ok(fields)
            })
        });
        if let Some(Value::Array(steps)) = warm.as_object_mut().and_then(|fields| fields.remove("steps")) {
            let mut curves = Curves::default();
            for (figures, step) in steps.iter().filter_map(Value::as_object).zip(1u64..) {
                curves.push(&figures.clone().into_iter().chain([("step".into(), step.into())]).collect());
            }
            (warm["step"], warm["log"]) = (steps.len().into(), curves.to_json());
        }
        let comparison = self.current(comparison, &settings);
        json!({
            "name": self.name,
            "kind": self.kind,
            "step": self.step,
            "settings": settings,
            "evaluations": self.evaluations,
            "comparison": comparison,
            "ranking": ranking,
            "diagnoses": diagnoses["diagnoses"],
            "warmStart": warm,
            "training": self.training.to_json(),
            "heldOut": self.held_out.to_json(),
            "notes": self.notes(),
        })
    }

    /// The run as it is ranked among others, from its `summary`.
    pub fn entrant(&self, summary: &Value) -> Entrant {
        let step = match self.kind {
            Kind::Evaluation => Err("not a run: to pair its adapters with others, give them all to one learner eval"),
            _ if !summary["comparison"].is_null() => Ok(self.step),
            _ if summary["settings"]["eval"]["every"] == 0 => Err("not evaluated: eval.every is 0"),
            _ => Err("unfinished"),
        };
        Entrant::read(&self.name, &self.path, step.map_err(Into::into))
    }

    /// A file that may be missing or damaged, and is then `null`.
    fn document(&mut self, name: &str, parse: impl Fn(&str) -> anyhow::Result<Value>) -> Value {
        let parsed = match fs::read_to_string(self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Value::Null,
            text => text.map_err(Into::into).and_then(|text| parse(&text)),
        };
        parsed.unwrap_or_else(|error| {
            let cause = error.to_string();
            self.gaps.insert(format!("{name} is left out: {}.", cause.lines().next().unwrap_or_default()));
            Value::Null
        })
    }

    /// `comparison`, if it is of the last evaluations of a run that has ended.
    fn current(&self, comparison: Value, settings: &Value) -> Option<Value> {
        let mean = |evaluation: &Evaluation| evaluation.reward.map(|reward| reward.mean);
        let means = match self.kind {
            _ if settings["train"]["steps"].as_u64() > Some(self.step) => return None,
            Kind::Training => vec![("adapter", mean(self.evaluations.last().filter(|last| last.step == self.step)?))],
            Kind::Evaluation if comparison["policies"].as_array()?.len() != self.evaluations.len() => return None,
            Kind::Evaluation => self.evaluations.iter().map(|it| (&*it.policy, mean(it))).collect(),
        };
        let failed = self.evaluations.iter().map(|evaluation| evaluation.failed).max()?;
        let first = if settings["lora"]["init"].is_string() { "start" } else { "base" };
        migration::comparison(comparison, &Evaluated { means, failed, first }, |lift, left_out| {
            json!(
                Estimate::deserialize(lift)
                    .ok()
                    .filter(|_| left_out == 0)
                    .map_or(Verdict::Withheld, |lift| lift.verdict())
            )
        })
    }
}

/// A copy of a bucket has no manifest, so a log will do, unless it is another program's.
pub(super) fn kind_of(path: &Path) -> Option<Kind> {
    let has_record = |name: &str| matches!(Follower::new(path.join(name)).read::<Record>(), Ok(Some(_)));
    let has_log = |name: &str| has_record(name) || (path.join(name).is_file() && path.join(EPISODES).is_dir());
    if path.join(MANIFEST).is_file() || has_log(METRICS) {
        Some(Kind::Training)
    } else {
        has_log(EVALUATIONS).then_some(Kind::Evaluation)
    }
}

fn estimate(fields: &Map<String, Value>) -> Option<Estimate> {
    let tasks = fields.get("tasks").or(fields.get("episodes"))?.as_u64()? as usize;
    let deviation = fields.get("reward_std").and_then(Value::as_f64).filter(|_| tasks > 1);
    Some(Estimate::from_moments(fields.get("reward_mean")?.as_f64()?, deviation, tasks))
}
