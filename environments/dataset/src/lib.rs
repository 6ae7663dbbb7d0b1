//! The `dataset` environment: each row of a user's file is a task of one turn, with one right answer.
//!
//! It must not know of tokens, of libtorch, or how a file is parsed.

mod file;
mod number;
mod options;
mod pattern;
mod prompt;
mod scoring;
mod split;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use troupe_environment::{EnvError, Environment, Episode, Fingerprint, Kind, Rng, Starter, env_options, tasks};
use troupe_input::InputError;
use troupe_proto::{Baseline, Message, Observation, Reply, Scenario, Split, Task};
use troupe_rows::Flaw;
use troupe_settings::RunFile;

use self::{
    file::File,
    options::Options,
    scoring::{Answer, Scoring},
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build,
    options: troupe_settings::schema::of::<Options>,
    starter: Starter {
        purpose: "Answer the rows of your JSONL, JSON or CSV file",
        first: Some(
            "fill in `train` under [env.options] with your file. If its fields are not called `prompt` and `answer`, \
             set `prompt_field` and `answer_field` too.",
        ),
        run_file: include_str!("../starter.toml"),
    },
};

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

/// Reads and checks every row, so that nothing in the files can fail once the run has started.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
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
    let (train_tasks, eval_tasks) = (train.rows.len() as u64, eval.rows.len() as u64);
    let scenario = Scenario { train_tasks, eval_tasks, ..tasks::generated(SCENARIO) };
    let fingerprint = fingerprint(&scoring, [&train, &eval]).map_err(blame)?;
    let mut description = tasks::describe(NAME, [scenario], &[REWARD], &fingerprint);
    description.baselines = vec![Baseline::Random.into()];
    description.warnings = [&train, &eval].iter().filter_map(|tasks| tasks.file.warning.clone()).collect();
    description.warnings.dedup();
    description.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let dataset = Dataset { scoring: Arc::new(scoring), train: Arc::new(train), eval };
    Ok(tasks::environment(description, env_options::resolved(run, &options)?, vec![dataset], Dataset::start))
}

struct Dataset {
    train: Arc<Tasks>,
    eval: Tasks,
    scoring: Arc<Scoring>,
}

impl Dataset {
    fn start(&self, task: &Task) -> Result<(Question, Observation), EnvError> {
        let Tasks { file, rows } = if task.split() == Split::Eval { &self.eval } else { &self.train };
        let (row, failed) = (rows[task.seed as usize], |flaw: Flaw| EnvError::Failed(flaw.cause()));
        let (messages, answer) = (file.prompt(row).map_err(failed)?, file.answer(row, &self.scoring).map_err(failed)?);
        let (task_key, expected) = (split::key(&messages).to_string(), file.expected(row, &self.scoring));
        let question = Question { scoring: self.scoring.clone(), answer, train: self.train.clone() };
        Ok((question, Observation { messages, task_key, expected, ..Observation::default() }))
    }
}

/// Covers what the model reads and how it is scored, and nothing about where or how the files were saved.
fn fingerprint(scoring: &Scoring, splits: [&Tasks; 2]) -> Result<Fingerprint, Flaw> {
    let mut fingerprint = Fingerprint::default();
    scoring.add_to(fingerprint.add(NAME));
    for Tasks { file, rows } in splits {
        fingerprint.add(&rows.len().to_string());
        for &row in rows {
            let prompt = file.prompt(row)?;
            fingerprint.add(&prompt.len().to_string());
            for Message { role, content, .. } in &prompt {
                fingerprint.add(role).add(content);
            }
            file.answer(row, scoring)?.add_to(&mut fingerprint);
        }
    }
    Ok(fingerprint)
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
