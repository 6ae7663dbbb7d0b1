//! The user's own programs: found, read, checked and split before the run starts.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value as Json;
use troupe_service::{InputError, RunFile};

use super::{bril, problem::Problem};
use crate::Fingerprint;

const KEY: &str = "env.options.programs";

#[derive(Default)]
pub(super) struct Corpus {
    pub train: Vec<Arc<Problem>>,
    pub eval: Vec<Arc<Problem>>,
}

impl Corpus {
    pub fn load(run: &RunFile, path: &Path, eval_fraction: f64) -> Result<Self, InputError> {
        let unreadable = |path: &Path, error| run.error(KEY, format!("cannot read {}: {error}", path.display()));
        let files = files(path).map_err(|error| unreadable(path, error))?;
        if files.is_empty() {
            return Err(run.error(KEY, format!("{} holds no .json or .jsonl file", path.display())));
        }
        // Keyed by a hash of the listing: that drops copies, and shuffles without regard to file names.
        let mut problems = BTreeMap::new();
        for file in files {
            let bytes = fs::read(&file).map_err(|error| unreadable(&file, error))?;
            let programs = parse(&bytes).map_err(|cause| InputError(format!("{}: {cause}", file.display())))?;
            for (index, json) in programs.iter().enumerate() {
                let which = if programs.len() > 1 { format!(": program {}", index + 1) } else { String::new() };
                let place = format!("{}{which}", file.display());
                let problem = bril::read(json)
                    .and_then(|(program, inputs)| Problem::new(program, inputs))
                    .map_err(|cause| InputError(format!("{place}: {cause}")))?;
                let mut key = Fingerprint::default();
                key.add(&run.settings.seed.to_string()).add(&problem.program.to_string());
                if problem.room() == 0 {
                    tracing::warn!("{place}: left out, because no pass lowers its cost");
                } else if problems.insert(*key.finish().as_bytes(), Arc::new(problem)).is_some() {
                    tracing::warn!("{place}: counted once, because it repeats an earlier program");
                }
            }
        }
        let mut train: Vec<_> = problems.into_values().collect();
        let count = train.len();
        if count == 0 {
            return Err(run.error(KEY, format!("{} holds no program whose cost a pass can lower", path.display())));
        }
        if count == 1 && eval_fraction > 0.0 {
            let problem = "one program cannot be split; add more, or set eval_fraction = 0 and eval.every = 0";
            return Err(run.error(KEY, problem));
        }
        let share = (count as f64 * eval_fraction).round() as usize;
        let eval = train.split_off(count - share.clamp(usize::from(eval_fraction > 0.0), count - 1));
        tracing::info!("compiler-opt: {} training programs and {} held out", train.len(), eval.len());
        Ok(Self { train, eval })
    }

    /// Covers the programs and their split, and nothing about where or how they were saved.
    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        for problems in [&self.train, &self.eval] {
            fingerprint.add(&problems.len().to_string());
            for problem in problems {
                fingerprint.add(&problem.program.to_string());
            }
        }
    }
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
fn parse(bytes: &[u8]) -> Result<Vec<Json>, String> {
    let text = decode(bytes).ok_or("this is neither UTF-8 nor UTF-16 text; save the file as UTF-8")?;
    let mut programs = Vec::new();
    for json in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter() {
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

/// Windows PowerShell saves redirected output, such as bril2json's, as UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.into()).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
}
