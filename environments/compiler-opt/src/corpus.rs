//! The user's own programs: found, read, checked and split before the run starts.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value as Json;
use troupe_environment::hold_out;
use troupe_input::InputError;
use troupe_rows::text;
use troupe_settings::RunFile;

use crate::{bril, options::Options, problem::Problem};

const KEY: &str = "env.options.programs";

/// The training programs, and the held-out ones.
pub(crate) type Corpus = [Vec<Arc<Problem>>; 2];

pub(crate) fn load(run: &RunFile, path: &Path, options: &Options) -> Result<Corpus, InputError> {
    let eval_fraction = options.eval_fraction;
    let files = files(path).map_err(|error| run.error(KEY, format!("cannot read {}: {error}", path.display())))?;
    if files.is_empty() {
        return Err(run.error(KEY, format!("{} holds no .json or .jsonl file", path.display())));
    }
    // Keyed by the listing, which drops copies.
    let mut problems = BTreeMap::new();
    for file in files {
        let text = text::read(run, KEY, &file, options.encoding.as_deref())?;
        let programs = parse(&text).map_err(|cause| InputError(format!("{}: {cause}", file.display())))?;
        for (index, json) in programs.iter().enumerate() {
            let which = if programs.len() > 1 { format!(": program {}", index + 1) } else { String::new() };
            let place = format!("{}{which}", file.display());
            let problem = bril::read(json)
                .and_then(|(program, inputs)| Problem::new(program, inputs))
                .map_err(|cause| InputError(format!("{place}: {cause}")))?;
            if problem.room() == 0 {
                tracing::warn!("{place}: left out, because no pass lowers its cost");
            } else if problems.insert(problem.program.to_string(), Arc::new(problem)).is_some() {
                tracing::warn!("{place}: counted once, because it repeats an earlier program");
            }
        }
    }
    let count = problems.len();
    if count == 0 {
        return Err(run.error(KEY, format!("{} holds no program whose cost a pass can lower", path.display())));
    }
    if count == 1 && eval_fraction > 0.0 {
        let problem = "one program cannot be split; add more, or set eval_fraction = 0 and eval.every = 0";
        return Err(run.error(KEY, problem));
    }
    let (problems, salt) = (problems.into_values().collect(), run.settings.seed.to_string());
    let [train, eval] = hold_out::<Arc<Problem>>(problems, eval_fraction, &salt, |it| it.program.to_string());
    tracing::info!("compiler-opt: {} training programs and {} held out", train.len(), eval.len());
    Ok([train, eval])
}

/// `path` itself, or the JSON files in and under it. Hidden entries and links to folders are passed over.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let wanted = entry.file_type()?.is_dir() || name.ends_with(".json") || name.ends_with(".jsonl");
        if wanted && !name.starts_with('.') {
            found.extend(files(&entry.path())?);
        }
    }
    found.sort();
    Ok(found)
}

/// The programs in a file: one, several in a row, or a list of them.
fn parse(text: &str) -> Result<Vec<Json>, String> {
    let mut programs = Vec::new();
    for json in serde_json::Deserializer::from_str(text).into_iter() {
        match json {
            Ok(json) if bril::is_body(&json) => programs.push(json),
            Ok(Json::Array(list)) => programs.extend(list),
            Ok(json) => programs.push(json),
            Err(_) if text.lines().any(|line| line.starts_with('@')) => {
                return Err("this is Bril's text form; convert it with bril2json".into());
            }
            Err(error) => return Err(format!("not valid JSON: {error}")),
        }
    }
    if programs.is_empty() { Err("it holds no program".into()) } else { Ok(programs) }
}
