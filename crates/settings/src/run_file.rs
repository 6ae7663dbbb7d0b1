//! Reads a run file, layers the overrides on it, and remembers where each setting came from.

use std::{
    cmp::Ordering,
    env,
    fmt::Display,
    path::{Path, PathBuf, absolute},
};

use config::{Config, File, FileFormat};
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};
use troupe_input::{InputError, nearest, secrets, text};

use crate::{Env, Settings};

const VARIABLE_PREFIX: &str = "TROUPE_";
/// The variables with that prefix that are not settings, and so never reach the run directory.
const CREDENTIALS: [&str; 7] =
    ["TOKEN", "TOKEN_IN_CLEAR", "TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CA", "TLS_SERVER_CA"];

/// The flags that name a run.
#[derive(clap::Args, Debug)]
pub struct RunFileArgs {
    /// The run file
    #[arg(long, value_name = "RUN.toml")]
    pub config: PathBuf,
    /// Override a setting, such as train.steps=10; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl RunFileArgs {
    /// Layers defaults, the file, `TROUPE_*` variables and `--set`, in that order.
    pub fn load(&self) -> Result<RunFile, InputError> {
        self.load_from(text::read(&self.config)?, &[])
    }

    /// The same from the `text` that the file had when it was read, with `more` of `--set`.
    pub fn load_from(&self, text: String, more: &[String]) -> Result<RunFile, InputError> {
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        RunFile::parse(&self.config, text, variables, &[&self.overrides, more].concat())
    }
}

/// A setting given outside the file.
#[derive(Clone, Debug)]
struct Override {
    key: String,
    value: String,
    /// How the user wrote it.
    origin: String,
}

/// Valid settings, and the means to blame a line for a bad one found later.
#[derive(Clone, Debug)]
pub struct RunFile {
    /// The layered settings.
    pub settings: Settings,
    path: PathBuf,
    text: String,
    overrides: Vec<Override>,
    /// Where the table that `settings.env` came from is written.
    env_key: String,
}

impl RunFile {
    /// Reads `path`, then applies the `TROUPE_*` ones of `variables`, then `sets` of the form `KEY=VALUE`.
    pub fn load(
        path: &Path,
        variables: impl IntoIterator<Item = (String, String)>,
        sets: &[String],
    ) -> Result<Self, InputError> {
        Self::parse(path, text::read(path)?, variables, sets)
    }

    /// The `settings` that the file at `path` implies, though it is no run file, under `sets`.
    pub fn implied(path: &Path, settings: &toml::Table, sets: &[String]) -> Result<Self, InputError> {
        Ok(Self { text: String::new(), ..Self::parse(path, settings.to_string(), [], sets)? })
    }

    fn parse(
        path: &Path,
        text: String,
        variables: impl IntoIterator<Item = (String, String)>,
        sets: &[String],
    ) -> Result<Self, InputError> {
        let mut overrides = Vec::new();
        for (name, value) in variables {
            if let Some(key) = name.strip_prefix(VARIABLE_PREFIX).filter(|key| !CREDENTIALS.contains(key)) {
                overrides.push(Override { key: key.to_lowercase().replace("__", "."), value, origin: name });
            }
        }
        for set in sets {
            let (key, value) =
                set.split_once('=').ok_or_else(|| InputError(format!("--set {set}: write it as KEY=VALUE")))?;
            overrides.push(Override { key: key.trim().into(), value: value.into(), origin: "--set".into() });
        }
        let mut file =
            Self { settings: Settings::default(), path: path.into(), text, overrides, env_key: "env".into() };
        file.settings = file.deserialize("", file.layer()?)?;
        file.choose_servers()?;
        file.settings.validate().map_err(|(key, problem)| file.error(&key, problem))?;
        Ok(file)
    }

    /// The same run with `env`, which is written at `key`, as its environment. Errors and paths follow it there.
    pub fn with_env(&self, key: &str, env: Env) -> Self {
        let settings = Settings { env, ..self.settings.clone() };
        Self { settings, env_key: self.written(key), ..self.clone() }
    }

    /// The file's own path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `[env.options]` as the environment's own type, which should deny unknown fields.
    pub fn env_options<T: DeserializeOwned>(&self) -> Result<T, InputError> {
        self.deserialize("env.options", self.settings.env.options.clone())
    }

    /// Makes the `path` in setting `key` absolute: from the run file's folder if the file gave it,
    /// and from the working directory if an override did.
    pub fn resolve(&self, key: &str, path: impl AsRef<Path>) -> PathBuf {
        let (key, path) = (&self.written(key), path.as_ref());
        let joined = match (path.strip_prefix("~").ok().zip(env::home_dir()), self.override_of(key), self.path.parent())
        {
            (Some((rest, home)), ..) => home.join(rest),
            (None, None, Some(folder)) => folder.join(path),
            _ => path.to_owned(),
        };
        joined.canonicalize().or_else(|_| absolute(&joined)).unwrap_or(joined)
    }

    /// Whether the file or an override sets `key`.
    pub fn is_given(&self, key: &str) -> bool {
        self.override_of(key).is_some() || self.line_of(key).is_some()
    }

    /// An error that names the setting `key` and the line, variable or flag that gave it.
    pub fn error(&self, key: &str, problem: impl Display) -> InputError {
        let key = &self.written(key);
        let origin = match (self.override_of(key), self.line_of(key)) {
            (Some(given), _) => given.origin.clone(),
            (None, Some(line)) => format!("{}:{line}", self.path.display()),
            (None, None) => self.path.display().to_string(),
        };
        InputError(format!("{origin}: {key}: {problem}"))
    }

    /// A table is served by its `urls` or by its `python`. One that an override gives replaces the other.
    fn choose_servers(&mut self) -> Result<(), InputError> {
        for table in ["env", "scorer"] {
            let [by_urls, by_python] = ["urls", "python"]
                .map(|name| self.overrides.iter().rposition(|given| given.key == format!("{table}.{name}")));
            let Settings { env, scorer, .. } = &mut self.settings;
            let (urls, python) =
                if table == "env" { (&mut env.urls, &mut env.python) } else { (&mut scorer.urls, &mut scorer.python) };
            match by_urls.cmp(&by_python) {
                _ if urls.is_empty() || python.is_none() => {}
                Ordering::Greater => *python = None,
                Ordering::Less => urls.clear(),
                Ordering::Equal => return Err(self.error(&format!("{table}.python"), "give this or `urls`, not both")),
            }
        }
        Ok(())
    }

    fn written(&self, key: &str) -> String {
        key.strip_prefix("env.").map_or(key.into(), |rest| format!("{}.{rest}", self.env_key))
    }

    fn layer(&self) -> Result<toml::Table, InputError> {
        let table = self.text.parse::<toml::Table>().map_err(|error| {
            let line = self.line_at(error.span().map_or(0, |span| span.start));
            let source = self.text.lines().nth(line - 1).unwrap_or_default().trim();
            // A line that does not parse may still hold a key.
            let is_private =
                source.split(['=', '{', ',']).any(|name| secrets::is_secret(name, name)) || source.contains("headers");
            let quoted = if is_private { String::new() } else { format!(", in `{source}`") };
            InputError(format!("{}:{line}: {}{quoted}", self.path.display(), error.message()))
        })?;
        // `config` would take it for an index, and make a list that long.
        if let Some(key) = table.keys().find(|key| key.contains('[')) {
            return Err(self.error(key, "unknown setting"));
        }
        let mut layers = Config::builder().add_source(File::from_str(&self.text, FileFormat::Toml));
        for Override { key, value, .. } in &self.overrides {
            if key
                .split('.')
                .any(|part| part.is_empty() || part.contains(|c: char| !c.is_alphanumeric() && !"_-/".contains(c)))
            {
                return Err(self.error(key, "not the name of a setting, such as train.steps"));
            }
            // Shells eat quotes, so what is no TOML value is a string.
            let value = value.trim().parse::<toml::Value>().unwrap_or_else(|_| value.as_str().into());
            layers = layers
                .add_source(File::from_str(&format!("'{}' = {value}", key.replace('.', "'.'")), FileFormat::Toml));
        }
        // Read back as a plain table, because `config` would round 2.5 to fit an integer setting.
        let merged = layers.build().and_then(Config::try_deserialize);
        merged.map_err(|error| InputError(format!("{}: {error}", self.path.display())))
    }

    fn deserialize<T: DeserializeOwned>(&self, prefix: &str, table: toml::Table) -> Result<T, InputError> {
        serde_path_to_error::deserialize(toml::Value::Table(table)).map_err(|error| {
            let key = format!("{prefix}.{}", error.path());
            let key = key.trim_matches('.');
            self.error(key, reword(error.inner().message(), &self.written(key)))
        })
    }

    fn override_of(&self, key: &str) -> Option<&Override> {
        let within =
            |inner: &str, outer: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with(['.', '[']));
        let reaches =
            |given: &str| given == key || within(key, given) || (within(given, key) && self.line_of(key).is_none());
        self.overrides.iter().rfind(|given| reaches(&given.key))
    }

    fn line_of(&self, key: &str) -> Option<usize> {
        let mut value = &DeValue::Table(DeTable::parse(&self.text).ok()?.into_inner());
        let mut offset = 0;
        for part in key.split('[').next()?.split('.') {
            let (name, inner) = value.as_table()?.iter().find(|(name, _)| name.get_ref() == part)?;
            (offset, value) = (name.span().start, inner.get_ref());
        }
        Some(self.line_at(offset))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

/// Turns serde's message about `key` into a user's words.
fn reword(message: &str, key: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let word = quoted.next().unwrap_or_default();
    if message.starts_with("unknown field") {
        let sibling = || Some(format!("{}{}", key.strip_suffix(word)?, nearest(word, quoted)?));
        // An environment's options are its own, so only what belongs one table up is taken for misplaced.
        let is_likely = |known: &String| !key.starts_with("env.options.") || *known == key.replace(".options.", ".");
        match elsewhere(word).filter(is_likely).or_else(sibling) {
            Some(known) => format!("unknown setting; the nearest known one is `{known}`"),
            None => "unknown setting".into(),
        }
    } else if message.starts_with("missing field") {
        format!("the setting `{word}` is required")
    } else {
        let whole = "expected a whole number, 0 or more";
        [("unknown variant", "unknown value"), ("expected f64", "expected a number"), ("expected u32", whole)]
            .into_iter()
            .chain([("expected u64", whole), ("expected usize", whole)])
            .fold(message.to_owned(), |message, (ours, theirs)| message.replace(ours, theirs))
    }
}

/// The full key of a setting called `name`, for one that was put in the wrong table.
fn elsewhere(name: &str) -> Option<String> {
    let serde_json::Value::Object(known) = serde_json::to_value(Settings::default()).ok()? else { return None };
    let nested = known.iter().find(|(_, table)| table.get(name).is_some()).map(|(table, _)| format!("{table}.{name}"));
    nested.or_else(|| known.contains_key(name).then(|| name.to_owned()))
}
