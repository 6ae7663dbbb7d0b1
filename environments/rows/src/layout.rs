//! Which of a repository's files make up a subset's split, as the `datasets` library decides that: by the `configs` at
//! the top of its README, or else by their names.

use std::{cmp::Reverse, collections::HashSet};

use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::list;

/// The files that may describe a repository's subsets. The first that does so counts.
pub const CARDS: [&str; 2] = [".huggingface.yaml", "README.md"];
/// The formats that are read, by their extensions, from the one that wins a draw.
pub(crate) const FORMATS: [&[&str]; 4] = [&["parquet"], &["jsonl", "json", "ndjson"], &["csv"], &["tsv"]];
const NOT_DATA: [&str; 5] =
    ["README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// Where a split's keyword may be: in the name of a folder, or else of a file. `~` is what parts it from the rest.
const PLACES: [&[&str]; 2] = [&["**/@/**", "**/@~*/**", "**/*~@/**", "**/*~@~*/**"], &["**/@~*", "**/*~@~*"]];
const SHARD: &str = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";
pub(crate) const LIKE_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// The part of a dataset that is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Part<'a> {
    /// Unset: the default one.
    pub subset: Option<&'a str>,
    /// Unset: `train`, or for held-out rows `test`. Or else the only one.
    pub split: Option<&'a str>,
    /// Whether it is held out.
    pub is_eval: bool,
}

#[derive(Deserialize)]
struct Card {
    configs: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
struct Subset {
    config_name: String,
    data_files: Option<OneOrMore<Files>>,
    data_dir: Option<String>,
    default: Option<bool>,
    filters: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    Train(String),
    Split { split: String, path: OneOrMore<String> },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    More(Vec<T>),
    One(T),
}

impl<T> OneOrMore<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::More(items) => items,
            Self::One(item) => std::slice::from_ref(item),
        }
    }
}

/// Each split's name and patterns.
type Splits = Vec<(String, Vec<String>)>;

/// Those of `files` that hold `part`, in the order of their rows. `cards` has the name and text of any of [`CARDS`].
/// An error completes the sentence "the dataset …".
pub fn files_of<'a>(files: &[&'a str], cards: &[(&str, String)], part: Part) -> Result<Vec<&'a str>, String> {
    let subset = choose(subsets(cards)?, part.subset)?;
    if subset.filters.is_some() {
        return Err("filters its rows, which only `datasets` can do; save them from there as Parquet".into());
    }
    let folder = subset.data_dir.as_deref().map(|folder| folder.trim_start_matches("./").trim_matches('/'));
    let folder = folder.filter(|folder| !["", "."].contains(folder)).map_or(String::new(), |it| format!("{it}/"));
    let mut files: Vec<_> = files.iter().filter_map(|&file| Some((file.strip_prefix(&folder)?, file))).collect();
    files.sort_unstable();
    let matching = |patterns: &[String]| -> Vec<&'a str> {
        patterns.iter().flat_map(|pattern| matches(&files, pattern)).collect()
    };
    let splits = subset.data_files.as_ref().map_or_else(|| by_name(matching), |listed| as_listed(listed.all()));

    let wanted = part.split.unwrap_or(if part.is_eval { "test" } else { "train" });
    let is_only = part.split.is_none() && part.is_eval && splits.len() == 1;
    let Some((split, patterns)) = splits.iter().find(|(name, _)| name == wanted || is_only) else {
        let names = list(&Vec::from_iter(splits.iter().map(|(name, _)| name.as_str())));
        return Err(format!("has no split `{wanted}`; its splits are {names}"));
    };
    let (mut found, mut seen) = (matching(patterns), HashSet::new());
    let is_in = |file: &str, format: &[&str]| {
        base_name(file).split('.').skip(1).any(|end| format.iter().any(|it| it.eq_ignore_ascii_case(end)))
    };
    let count = |format: &&[&str]| Reverse(found.iter().filter(|file| is_in(file, format)).count());
    let commonest = FORMATS.into_iter().min_by_key(count).unwrap_or_default();
    let others = if found.is_empty() { "no file".into() } else { list(&found) };
    found.retain(|file| is_in(file, commonest) && seen.insert(*file));
    if found.is_empty() {
        return Err(format!("has no Parquet, JSON or CSV file in its split `{split}`, which is {others}"));
    }
    Ok(found)
}

fn subsets(cards: &[(&str, String)]) -> Result<Vec<Subset>, String> {
    for (name, text) in cards {
        let front = || text.trim_start().strip_prefix("---")?.split_once("\n---").map(|(front, _)| front);
        let yaml = if name.ends_with(".md") { front().unwrap_or_default() } else { text };
        let options = serde_saphyr::options! {
            duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins,
            with_snippet: false,
        };
        let card: Option<Card> = serde_saphyr::from_str_with_options(yaml, options)
            .map_err(|error| format!("has a {name} whose YAML cannot be read: {error}"))?;
        if let Some(subsets) = card.and_then(|card| card.configs).filter(|subsets| !subsets.is_empty()) {
            return Ok(subsets);
        }
    }
    Ok(vec![Subset { config_name: "default".into(), ..Subset::default() }])
}

fn choose(subsets: Vec<Subset>, wanted: Option<&str>) -> Result<Subset, String> {
    let (names, count) = (list(&Vec::from_iter(subsets.iter().map(|it| it.config_name.as_str()))), subsets.len());
    let is_default = |it: &Subset| count == 1 || it.config_name == "default" || it.default == Some(true);
    let mut found =
        subsets.into_iter().filter(|it| wanted.map_or_else(|| is_default(it), |name| it.config_name == name));
    match (wanted, found.next_back(), found.next()) {
        (Some(_), Some(subset), _) | (None, Some(subset), None) => Ok(subset),
        (Some(name), ..) => Err(format!("has no subset `{name}`; its subsets are {names}")),
        (None, ..) => Err(format!("has several subsets, so set `subset` to one of {names}")),
    }
}

fn as_listed(listed: &[Files]) -> Splits {
    let mut splits = Splits::new();
    for files in listed {
        let (name, patterns) = match files {
            Files::Train(pattern) => ("train", std::slice::from_ref(pattern)),
            Files::Split { split, path } => (split.as_str(), path.all()),
        };
        match splits.iter_mut().find(|(known, _)| known == name) {
            Some((_, known)) => known.extend_from_slice(patterns),
            None => splits.push((name.into(), patterns.into())),
        }
    }
    splits
}

fn by_name<'a>(matching: impl Fn(&[String]) -> Vec<&'a str>) -> Splits {
    let shards = matching(&[format!("data/*{SHARD}")]);
    let mut names: Vec<_> = shards.iter().filter_map(|file| Some(base_name(file).split_once('-')?.0)).collect();
    names.dedup();
    let sharded = names.iter().map(|&name| (name.into(), vec![format!("data/{name}{SHARD}")])).collect();
    let keyworded = PLACES.iter().map(|places| {
        let of_word = |word: &&'static str| {
            let word = *word;
            places.iter().map(move |place| place.replace('@', word).replace('~', "[-._ 0-9]"))
        };
        let splits =
            KEYWORDS.iter().map(|(name, words)| (name.to_string(), Vec::from_iter(words.iter().flat_map(of_word))));
        splits.filter(|(_, patterns)| !matching(patterns).is_empty()).collect()
    });
    let found = [sharded].into_iter().chain(keyworded).find(|splits: &Splits| !splits.is_empty());
    found.unwrap_or_else(|| vec![("train".into(), vec!["**".into()])])
}

/// `files` has each one's path in the subset's folder, and its whole path. Hidden ones have to be asked for.
fn matches<'a>(files: &[(&str, &'a str)], pattern: &str) -> Vec<&'a str> {
    let pattern = pattern.trim_start_matches("./");
    let glob = Pattern::new(pattern).ok();
    let special = |path: &str| path.rsplit('/').skip(1).filter(|folder| folder.starts_with("__")).count();
    let is_match = |path: &str| {
        glob.as_ref().is_some_and(|glob| glob.matches_with(path, LIKE_A_SHELL))
            && special(path) == special(pattern)
            && !NOT_DATA.contains(&base_name(path))
    };
    files.iter().filter(|(path, _)| *path == pattern || is_match(path)).map(|&(_, whole)| whole).collect()
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
