//! The `dataset` environment: each row of a user's data is a task of one turn, with a right answer.
//!
//! It must not know of tokens, of libtorch, or how a file is parsed.

mod answers;
mod data;
mod messages;
mod number;
mod options;
mod pattern;
mod prompt;
mod scoring;
mod split;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use troupe_environment::{EnvError, Environment, Episode, Fingerprint, Kind, Rng, Starter, env_options, tasks};
use troupe_input::InputError;
use troupe_proto::{Baseline, Message, Observation, Reply, Scenario, Split, Task};
use troupe_rows::{
    Hub,
    splits::{self, Chosen},
};
use troupe_settings::RunFile;

use self::{
    data::Data,
    options::Options,
    prompt::Prompts,
    scoring::{Answer, Scoring},
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build,
    options: troupe_settings::schema::of::<Options>,
    starter: Starter {
        purpose: "Answer the rows of your files, or of a dataset on the Hub",
        first: Some(
            "fill in `train` under [env.options] with your file or dataset. If its fields are not called `prompt` and `answer`, \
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
    data: Arc<Data>,
    rows: Vec<usize>,
}

fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    build_with(run, &Hub::from_env())
}

/// Reads and checks every row, so that nothing in the files can fail once the run has started.
fn build_with(run: &RunFile, hub: &Hub) -> Result<Arc<dyn Environment>, InputError> {
    let mut options = Options::read(run)?;
    let (prompts, scoring) = (Arc::new(Prompts::new(run, &options)?), Scoring::new(run, &options)?);
    let (train, eval) = splits::choose(run, options.splits(), hub)?;
    let open = |Chosen { key, source, files }| {
        Data::open(run, (key, source.name()), files, (&options, &prompts, &scoring)).map(Arc::new)
    };
    let data = open(train)?;
    let (rows, eval) = match eval {
        Some(chosen) => {
            let (key, eval) = (chosen.key, open(chosen)?);
            let mut rows = split::without_eval_prompts(&data, &eval)?;
            let (path, total) = (options.train.display(), data.len());
            match rows.len() {
                0 if run.settings.eval.every == 0 => rows.extend(0..total),
                0 => {
                    let problem = format!(
                        "it has every prompt of {path}, so none would be held out; leave this setting out to hold \
                         out a share of them"
                    );
                    return Err(run.error(key, problem));
                }
                kept if kept < total => tracing::warn!(
                    "left out {} of the {total} rows in {path}, whose prompts are also in the eval file",
                    total - kept
                ),
                _ => {}
            }
            (rows, Tasks { rows: (0..eval.len()).collect(), data: eval })
        }
        None => {
            let (train, rows) =
                split::hold_out(&data, options.eval_fraction, options.eval_seed.unwrap_or(run.settings.seed))?;
            (train, Tasks { data: data.clone(), rows })
        }
    };
    let train = Tasks { data, rows };
    tracing::info!("dataset: {} training tasks and {} held out", train.rows.len(), eval.rows.len());
    let (train_tasks, eval_tasks) = (train.rows.len() as u64, eval.rows.len() as u64);
    let scenario = Scenario { train_tasks, eval_tasks, ..tasks::generated(SCENARIO) };
    let fingerprint = fingerprint(&scoring, [&train, &eval])?;
    let mut description =
        tasks::describe(NAME, [scenario], if options.has_answers() { &[REWARD] } else { &[] }, &fingerprint);
    description.baselines = vec![Baseline::Random.into()];
    description.warnings.clone_from(&train.data.warnings);
    description.warnings.extend(eval.data.warnings.iter().filter(|it| !train.data.warnings.contains(it)).cloned());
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
        let Tasks { data, rows } = if task.split() == Split::Eval { &self.eval } else { &self.train };
        let (row, failed) = (data.row(rows[task.seed as usize]), |error: InputError| EnvError::Failed(error.0));
        let (messages, answer) = (row.prompt().map_err(failed)?, row.answer(&self.scoring).map_err(failed)?);
        let (task_key, expected) = (split::key(&messages).to_string(), row.expected(&self.scoring));
        let lead = self.scoring.lead(&messages).into();
        let question = Question { scoring: self.scoring.clone(), answer, lead, train: self.train.clone() };
        Ok((question, Observation { messages, task_key, expected, ..Observation::default() }))
    }
}

/// Covers what the model reads and how it is scored, and nothing about where or how the files were saved.
fn fingerprint(scoring: &Scoring, splits: [&Tasks; 2]) -> Result<Fingerprint, InputError> {
    let mut fingerprint = Fingerprint::default();
    scoring.add_to(fingerprint.add(NAME));
    for Tasks { data, rows } in splits {
        fingerprint.add(&rows.len().to_string());
        for row in rows.iter().map(|&row| data.row(row)) {
            let prompt = row.prompt()?;
            fingerprint.add(&prompt.len().to_string());
            for Message { role, content, fields } in &prompt {
                fingerprint.add(role).add(content);
                if !fields.is_empty() {
                    fingerprint.add(fields);
                }
            }
            row.answer(scoring)?.iter().for_each(|answer| answer.add_to(&mut fingerprint));
        }
    }
    Ok(fingerprint)
}

struct Question {
    scoring: Arc<Scoring>,
    answer: Option<Answer>,
    /// Read before the reply.
    lead: String,
    train: Arc<Tasks>,
}

#[tonic::async_trait]
impl Episode for Question {
    async fn step(&mut self, mut reply: Reply) -> Result<Observation, EnvError> {
        reply.text.insert_str(0, &self.lead);
        let (scoring, Some(answer)) = (self.scoring.clone(), self.answer.clone()) else {
            return Ok(Observation::end());
        };
        let scored = tokio::task::spawn_blocking(move || scoring.score(&answer, &reply)).await;
        Ok(match scored.map_err(|error| EnvError::Failed(error.to_string()))? {
            Ok(correct) => Observation::end().reward(REWARD, correct.into()),
            Err(_) => Observation::end().reward(REWARD, 0.0).metric(GAVE_UP, 1.0),
        })
    }

    /// Guesses the answer of any training row or, where there are none, repeats its prompt.
    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let row = (policy == Baseline::Random).then(|| *rng.pick(&self.train.rows))?;
        let row = self.train.data.row(row);
        Some(match row.answer(&self.scoring).ok()? {
            Some(answer) => Reply::text(answer.text()),
            None => Reply::text(row.prompt().ok()?.pop()?.content),
        })
    }
}
