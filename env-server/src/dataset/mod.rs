//! The `dataset` environment: each row of a user's file is a task of one turn, with one right answer.

mod file;
mod number;
mod options;
mod pattern;
mod prompt;
mod scoring;
mod split;

use std::sync::Arc;

use troupe_input::InputError;
use troupe_proto::{Baseline, Description, Message, Observation, Reply, Scenario, Split, Task};
use troupe_settings::RunFile;

use self::{
    file::File,
    options::Options,
    scoring::{Answer, Scoring},
};
use crate::{EnvError, Environment, Episode, Rng, env_options, fingerprint::Fingerprint, rows::Flaw};

const NAME: &str = "dataset";
const SCENARIO: &str = "default";
const REWARD: &str = "correct";

/// The metric that is 1 in an episode whose reply was too much for `reply_pattern`.
const GAVE_UP: &str = "pattern_gave_up";

/// One split.
struct Tasks {
    file: Arc<File>,
    rows: Vec<usize>,
}

struct Dataset {
    train: Arc<Tasks>,
    eval: Tasks,
    scoring: Arc<Scoring>,
    fingerprint: String,
    options: toml::Table,
}

pub(crate) fn schema() -> serde_json::Value {
    troupe_settings::schema::of::<Options>()
}

/// Reads and checks every row, so that nothing in the files can fail once the run has started.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let scoring = Scoring::new(run, &options)?;
    let open = |key, path| File::open(run, key, path, &options, &scoring).map(Arc::new);
    let (file, blame) = (open("env.options.train", &options.train)?, |flaw: Flaw| flaw.in_file(&options.train));
    let (rows, eval) = match &options.eval {
        Some(path) => {
            let eval = open("env.options.eval", path)?;
            let mut rows = split::without_eval_prompts(&file, &eval).map_err(blame)?;
            let (path, total) = (options.train.display(), file.len());
            match rows.len() {
                0 if run.settings.eval.every == 0 => rows.extend(0..total),
                0 => {
                    let problem = format!(
                        "it has every prompt of {path}, so none would be held out; leave this setting out to hold \
                         out a share of them"
                    );
                    return Err(run.error("env.options.eval", problem));
                }
                kept if kept < total => tracing::warn!(
                    "left out {} of the {total} rows in {path}, whose prompts are also in the eval file",
                    total - kept
                ),
                _ => {}
            }
            (rows, Tasks { rows: (0..eval.len()).collect(), file: eval })
        }
        None => {
            let (train, rows) = split::hold_out(&file, options.eval_fraction, run.settings.seed).map_err(blame)?;
            (train, Tasks { file: file.clone(), rows })
        }
    };
    let train = Tasks { file, rows };
    tracing::info!("dataset: {} training tasks and {} held out", train.rows.len(), eval.rows.len());
    Ok(Arc::new(Dataset {
        fingerprint: fingerprint(&scoring, [&train, &eval]).map_err(blame)?,
        options: env_options::resolved(run, &options)?,
        scoring: Arc::new(scoring),
        train: Arc::new(train),
        eval,
    }))
}

/// Covers what the model reads and how it is scored, and nothing about where or how the files were saved.
fn fingerprint(scoring: &Scoring, splits: [&Tasks; 2]) -> Result<String, Flaw> {
    let mut fingerprint = Fingerprint::default();
    scoring.add_to(fingerprint.add(NAME));
    for Tasks { file, rows } in splits {
        fingerprint.add(&rows.len().to_string());
        for &row in rows {
            let prompt = file.prompt(row)?;
            fingerprint.add(&prompt.len().to_string());
            for Message { role, content } in &prompt {
                fingerprint.add(role).add(content);
            }
            file.answer(row, scoring)?.add_to(&mut fingerprint);
        }
    }
    Ok(fingerprint.finish().to_string())
}

#[tonic::async_trait]
impl Environment for Dataset {
    fn describe(&self) -> Description {
        let (train_tasks, eval_tasks) = (self.train.rows.len() as u64, self.eval.rows.len() as u64);
        Description {
            name: NAME.into(),
            scenarios: vec![Scenario { name: SCENARIO.into(), train_tasks, eval_tasks, weight: None }],
            reward_names: vec![REWARD.into()],
            fingerprint: self.fingerprint.clone(),
            baselines: vec![Baseline::Random.into()],
            ..Description::default()
        }
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        if task.scenario != SCENARIO {
            return Err(EnvError::UnknownTask(format!("the only scenario is `{SCENARIO}`, not `{}`", task.scenario)));
        }
        let (split, Tasks { file, rows }) = match task.split() {
            Split::Train => ("train", &*self.train),
            Split::Eval => ("eval", &self.eval),
            Split::Unspecified => return Err(EnvError::UnknownTask("it names no split".into())),
        };
        let &row = usize::try_from(task.seed).ok().and_then(|index| rows.get(index)).ok_or_else(|| {
            EnvError::UnknownTask(format!("seed {} is beyond the {} tasks of the {split} split", task.seed, rows.len()))
        })?;
        let failed = |flaw: Flaw| EnvError::Failed(flaw.cause());
        let (messages, answer) = (file.prompt(row).map_err(failed)?, file.answer(row, &self.scoring).map_err(failed)?);
        let (task_key, expected) = (split::key(&messages).to_string(), file.expected(row, &self.scoring));
        let episode = Question { scoring: self.scoring.clone(), answer, train: self.train.clone() };
        Ok((Box::new(episode), Observation { messages, task_key, expected, ..Observation::default() }))
    }
}

struct Question {
    scoring: Arc<Scoring>,
    answer: Answer,
    train: Arc<Tasks>,
}

#[tonic::async_trait]
impl Episode for Question {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        Ok(match self.scoring.score(&self.answer, &reply) {
            Ok(correct) => Observation::end().reward(REWARD, correct.into()),
            Err(_) => Observation::end().reward(REWARD, 0.0).metric(GAVE_UP, 1.0),
        })
    }

    /// Guesses the answer of any training row.
    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let row = (policy == Baseline::Random).then(|| *rng.pick(&self.train.rows))?;
        Some(Reply::text(self.train.file.answer(row, &self.scoring).ok()?.text()))
    }
}
