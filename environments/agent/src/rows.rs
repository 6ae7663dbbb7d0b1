//! The rows that a command is given, in two splits that share none.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value};
use troupe_environment::{Fingerprint, hold_out};
use troupe_input::InputError;
use troupe_proto::{Observation, Split, Task};
use troupe_rows::{
    Hub, Rows,
    splits::{self, Chosen},
    text::normalized,
};
use troupe_settings::RunFile;

use crate::options::Options;

/// How the name of a field that numbers the rows ends.
const NUMBERS: [&str; 7] = ["_id", "_idx", "_index", "_uid", "_uuid", "_seed", "_extra_info"];

pub struct Table {
    files: Vec<Rows>,
    pub train: Vec<Row>,
    pub eval: Vec<Row>,
}

#[derive(Clone, Copy)]
pub struct Row {
    file: usize,
    index: usize,
    /// Equal for copies, however they were saved.
    key: u128,
}

impl Table {
    pub fn read(run: &RunFile, options: &mut Options) -> Result<Self, InputError> {
        let (train, eval) = splits::choose(run, options.splits(), &Hub::from_env())?;
        let mut files = Vec::new();
        let mut read = |Chosen { key, source, files: paths }| {
            let mut rows = Vec::new();
            for path in paths {
                let file = Rows::read(run, key, &path, options.encoding.as_deref(), &[])?;
                for (index, cell) in (0..file.count()).map(|index| (index, &file.row(index)[0])) {
                    let key = key_of(file.value(cell).written())
                        .map_err(|error| file.flaw(cell, format!("this row cannot be read: {error}")).in_file(&path))?;
                    rows.push(Row { file: files.len(), index, key });
                }
                files.push(file);
            }
            if rows.is_empty() {
                Err(run.error(key, format!("{} has no rows", source.name().display())))
            } else {
                Ok(rows)
            }
        };
        let all = read(train)?;
        let eval = match eval {
            Some(chosen) => read(chosen)?,
            None => share(&all, options.eval_fraction, options.eval_seed.unwrap_or(run.settings.seed)),
        };
        let held_out = HashSet::<_>::from_iter(eval.iter().map(|row| row.key));
        let train = Vec::from_iter(all.iter().copied().filter(|row| !held_out.contains(&row.key)));
        if train.is_empty() {
            return Err(run.error("env.options.eval", "it has every training row; leave it out to hold out a share"));
        } else if eval.is_empty() && options.eval_fraction > 0.0 {
            return Err(run.error("env.options.train", "it has only one distinct row, so none can be held out"));
        }
        let table = Self { files, train, eval };
        let (first, counts) = (table.line(&Task::default()), [table.train.len(), table.eval.len()]);
        tracing::info!("agent: {} training tasks and {} held out, such as {:.160}", counts[0], counts[1], first.trim());
        Ok(table)
    }

    /// The row of a task that is listed, as one line of JSON. Its numbers are as they were written.
    pub fn line(&self, task: &Task) -> String {
        let Row { file, index, .. } = self.row(task);
        let file = &self.files[file];
        file.value(&file.row(index)[0]).written().replace(['\n', '\r'], " ") + "\n"
    }

    /// Its key and its field `answer`. A numbered row has no key: two numbers may stand for one task, which play shows.
    pub fn about(&self, task: &Task) -> Observation {
        let mut fields: Map<_, _> = serde_json::from_str(&self.line(task)).unwrap_or_default();
        let is_number = |name: &String| NUMBERS.iter().any(|it| format!("_{name}").to_lowercase().ends_with(it));
        let task_key = if fields.keys().any(is_number) { String::new() } else { self.row(task).key.to_string() };
        let expected = match fields.remove("answer").unwrap_or_default() {
            Value::Null => String::new(),
            Value::String(text) => text,
            other => other.to_string(),
        };
        Observation { task_key, expected, ..Observation::default() }
    }

    fn row(&self, task: &Task) -> Row {
        (if task.split() == Split::Eval { &self.eval } else { &self.train })[task.seed as usize]
    }

    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        for rows in [&self.train, &self.eval] {
            fingerprint.add(&rows.len().to_string());
            rows.iter().for_each(|row| _ = fingerprint.add(&row.key.to_string()));
        }
    }
}

fn key_of(row: &str) -> serde_json::Result<u128> {
    let mut row: Value = serde_json::from_str(row)?;
    row.sort_all_objects();
    let hash = Fingerprint::default().add(&normalized(&row.to_string())).finish();
    Ok(u128::from_le_bytes(hash.as_bytes().first_chunk().copied().unwrap_or_default()))
}

/// One copy of each row that is held out, in file order.
fn share(rows: &[Row], fraction: f64, seed: u64) -> Vec<Row> {
    let distinct = BTreeMap::from_iter(rows.iter().rev().map(|row| (row.key, *row))).into_values().collect();
    let [_, mut held_out] = hold_out(distinct, fraction, &seed.to_string(), |row| row.key.to_string());
    held_out.sort_by_key(|row| (row.file, row.index));
    held_out
}
