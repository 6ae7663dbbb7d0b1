//! The files that a name stands for: one file, those that match a glob, or a split of a dataset, in a folder or on the
//! Hugging Face Hub.

use std::{
    path::{Path, PathBuf},
    thread,
};

use glob::Pattern;
use troupe_hub::{Dataset, Hub, HubError};
use troupe_input::text;

use crate::layout::{self, CARDS, FORMATS, LIKE_A_SHELL, Part};

/// Where rows are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A file or a glob.
    Files(PathBuf),
    /// A folder that is laid out as a dataset on the Hub is.
    Folder(PathBuf),
    /// A dataset's `OWNER/NAME`.
    Hub(String),
}

impl Source {
    /// What the user `wrote`, which is `path` if it is on this machine. Whatever is there wins over the Hub.
    pub fn new(wrote: &Path, path: PathBuf) -> Self {
        let is_extension = |end: &str| FORMATS.concat().contains(&end) || ["tab", "txt", "gz", "xlsx"].contains(&end);
        let is_name = |name: &&str| {
            name.split('/').count() == 2
                && name.split('/').all(troupe_hub::names::is_plain)
                && !name.to_lowercase().split('.').skip(1).any(is_extension)
        };
        match wrote.to_str().filter(is_name) {
            _ if path.is_dir() => Self::Folder(path),
            Some(name) if !path.exists() => Self::Hub(name.into()),
            _ => Self::Files(path),
        }
    }

    /// What names it from any folder.
    pub fn name(&self) -> &Path {
        match self {
            Self::Files(path) | Self::Folder(path) => path,
            Self::Hub(name) => name.as_ref(),
        }
    }

    /// Its files, in the order of their rows. Those of `hub` are downloaded if its cache lacks them.
    pub fn files(&self, part: Part, hub: &Hub, revision: &str) -> Result<Vec<PathBuf>, String> {
        match self {
            Self::Files(path) if path.exists() || !path.to_string_lossy().contains(['*', '?', '[']) => {
                Ok(vec![path.clone()])
            }
            Self::Files(pattern) => matching(pattern),
            Self::Folder(folder) => {
                in_folder(folder, part).map_err(|problem| format!("{} {problem}", folder.display()))
            }
            // The Hub's client blocks, which the threads of an async runtime forbid.
            Self::Hub(name) => thread::scope(|scope| {
                let fetching = scope.spawn(|| hub.dataset(name, revision, |dataset| on_hub(dataset, name, part)));
                let fetched = fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                fetched.map_err(|error| format!("`{name}` is no file here, so it was sought on the Hub: {error}"))?
            }),
        }
    }
}

/// The files that match `pattern`, sorted. Folders at its start that exist are taken as they are spelt.
fn matching(pattern: &Path) -> Result<Vec<PathBuf>, String> {
    let folder = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let whole =
        Path::new(&Pattern::escape(&folder.to_string_lossy())).join(pattern.strip_prefix(folder).unwrap_or(pattern));
    let paths = glob::glob_with(&whole.to_string_lossy(), LIKE_A_SHELL)
        .map_err(|error| format!("{} is neither a file nor a glob: {}", pattern.display(), error.msg))?;
    let mut files: Vec<_> = paths.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    files.retain(|path| !path.is_dir());
    files.sort_unstable_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    if files.is_empty() { Err(format!("no file matches {}", pattern.display())) } else { Ok(files) }
}

fn in_folder(folder: &Path, part: Part) -> Result<Vec<PathBuf>, String> {
    if ["state.json", "dataset_dict.json"].iter().any(|name| folder.join(name).exists()) {
        return Err("was written by `save_to_disk`; save it with `to_parquet` instead".into());
    }
    let paths = matching(&folder.join("**/*")).map_err(|problem| format!("cannot be used: {problem}"))?;
    let files: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(folder).ok()?.to_str()).collect();
    let cards = CARDS.iter().filter_map(|&name| Some((name, text::read(&folder.join(name)).ok()?)));
    Ok(layout::files_of(&files, &Vec::from_iter(cards), part)?.into_iter().map(|file| folder.join(file)).collect())
}

/// The inner error is the layout's, and says nothing against the Hub or the cache.
fn on_hub(dataset: &Dataset, name: &str, part: Part) -> Result<Result<Vec<PathBuf>, String>, HubError> {
    let (files, mut cards) = (dataset.files(), Vec::new());
    for card in CARDS.into_iter().filter(|card| files.contains(card)) {
        let path = dataset.fetch(card, &mut |_, _, _| {})?;
        cards.push((card, text::read(&path).map_err(|error| HubError::Invalid(error.0))?));
    }
    let chosen = match layout::files_of(&files, &cards, part) {
        Ok(chosen) => chosen,
        Err(problem) => return Ok(Err(format!("{name} {problem}"))),
    };
    let mut announced = String::new();
    let mut announce = |file: &str, _, size: u64| {
        if announced != file {
            tracing::info!("downloading {file} of {name} ({:.1} MB)", size as f64 / 1e6);
            announced = file.into();
        }
    };
    let paths: Vec<_> = chosen.iter().map(|file| dataset.fetch(file, &mut announce)).collect::<Result<_, _>>()?;
    tracing::info!("reading {name} at revision {}", dataset.commit());
    Ok(Ok(paths))
}
