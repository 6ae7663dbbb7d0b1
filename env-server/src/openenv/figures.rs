//! The figures that `rewards` and `metrics` take from observations, and the paths that lead to none.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use serde_json::Value;
use troupe_input::nearest;

use super::wire::{self, Frame};

/// A path that leads nowhere in this many episodes is wrong, even with no other like it.
const PATIENCE: u32 = 256;
/// One that the server ended counts for this many, since a figure may come only at the end.
const WHOLE: u32 = 8;
/// Bounds the work on an observation that is a large table of numbers.
const MOST_OFFERED: usize = 1024;

pub(super) type Figures = BTreeMap<String, f64>;

/// One of the two options.
pub(super) struct Paths {
    option: &'static str,
    paths: Vec<Path>,
    episodes: AtomicU32,
}

struct Path {
    name: String,
    path: String,
    /// Some observation has had it, if only as null, or the user has said with `?` that none need.
    is_sound: AtomicBool,
}

impl Paths {
    pub fn new(option: &'static str, paths: &BTreeMap<String, String>) -> Self {
        let path = |(name, path): (&String, &String)| Path {
            name: name.clone(),
            path: path.trim_end_matches('?').into(),
            is_sound: path.ends_with('?').into(),
        };
        Self { option, paths: paths.iter().map(path).collect(), episodes: 0.into() }
    }

    /// Each name and its path.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.paths.iter().map(|it| (&it.name, &it.path))
    }

    /// The figure at each path, where there is one. While any is in doubt, `offered` gets the paths that there are.
    pub fn read(&self, frame: &Frame, offered: &mut BTreeSet<String>) -> Result<Figures, String> {
        let mut figures = Figures::new();
        for Path { name, path, is_sound } in &self.paths {
            let mut parts = path.split('.');
            let first = parts.next().and_then(|field| frame.observation.get(field));
            let found = parts.fold(first, |value, part| match value? {
                Value::Array(items) => items.get(part.parse::<usize>().ok()?),
                value => value.get(part),
            });
            is_sound.fetch_or(found.is_some(), Relaxed);
            let figure = wire::number(found.unwrap_or(&Value::Null), path);
            let figure = figure.map_err(|problem| format!("env.options.{}.{name}: {problem}", self.option))?;
            figures.extend(figure.map(|figure| (name.clone(), figure)));
        }
        if self.doubtful().next().is_some() {
            offered.extend(all_in(frame).into_keys());
        }
        Ok(figures)
    }

    /// Refuses a path that has led nowhere, at the end of an episode that `offered` these. `is_whole` says that the
    /// server ended it. A figure may be given only for a rare success, so absence alone takes many episodes to count.
    pub fn check(&self, offered: &BTreeSet<String>, is_whole: bool) -> Result<(), String> {
        let episodes = self.episodes.fetch_add(if is_whole { WHOLE } else { 1 }, Relaxed);
        let unused = || offered.iter().map(String::as_str).filter(|it| self.paths.iter().all(|own| own.path != *it));
        for Path { name, path, .. } in self.doubtful() {
            let slip = nearest(path, unused().filter(|other| is_slip(path, other)));
            if slip.is_some() || episodes >= PATIENCE {
                let near =
                    slip.or_else(|| nearest(path, unused())).map(|near| format!("; the nearest path is `{near}`"));
                return Err(format!(
                    "env.options.{}.{name}: no observation has `{path}`{}. If it is only rare, write it as `{path}?`",
                    self.option,
                    near.unwrap_or_default()
                ));
            } else if is_whole && episodes < WHOLE {
                tracing::warn!(
                    "env.options.{}.{name}: the first episode had no `{path}`; the run stops if none has",
                    self.option
                );
            }
        }
        Ok(())
    }

    fn doubtful(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter().filter(|path| !path.is_sound.load(Relaxed))
    }
}

/// Every figure of `frame`, by its path.
pub(super) fn all_in(frame: &Frame) -> Figures {
    let mut open: Vec<_> = frame.observation.iter().map(|(name, value)| (name.clone(), value)).collect();
    let mut found = Figures::new();
    while let Some((path, value)) = open.pop().filter(|_| found.len() < MOST_OFFERED) {
        match value {
            Value::Object(fields) => open.extend(fields.iter().map(|(name, value)| (format!("{path}.{name}"), value))),
            Value::Array(items) => open.extend(items.first().map(|first| (format!("{path}.0"), first))),
            Value::Number(_) | Value::Bool(_) => {
                found.extend(wire::number(value, "").ok().flatten().map(|it| (path, it)))
            }
            _ => {}
        }
    }
    found
}

/// Whether `typed` looks like an attempt at `path`: a letter or two off, or with the same words in its last part.
fn is_slip(typed: &str, path: &str) -> bool {
    let (typed, path) = (typed.to_lowercase(), path.to_lowercase());
    let [ours, theirs] =
        [&typed, &path].map(|it| BTreeSet::from_iter(it.rsplit('.').take(1).flat_map(|it| it.split('_'))));
    strsim::damerau_levenshtein(&typed, &path) <= 2 || ours == theirs
}
