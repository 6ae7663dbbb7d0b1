//! The options that say where an environment's rows are, and the files that they choose for each split.

use std::path::PathBuf;

use troupe_input::InputError;
use troupe_settings::RunFile;

use crate::{Hub, layout::Part, source::Source};

/// Declares an environment's `Options`, each beside its default, after those that say where its rows are.
/// Flattening them in would lose serde's errors for unknown settings.
#[macro_export]
macro_rules! options {
    ($($own:tt)*) => {
        $crate::all_options! {
            /// A [file, glob or folder](guides/dataset.md#sources), relative to the run file, or a dataset on the Hub.
            /// Required.
            train: std::path::PathBuf = Default::default(),
            /// Which subset of that dataset.
            /// Default: its own default.
            subset: Option<String> = Default::default(),
            /// Which of its splits.
            /// Default: `train`.
            split: Option<String> = Default::default(),
            /// Its branch, tag or commit.
            /// Default: `main`.
            revision: Option<String> = Default::default(),
            /// Held-out rows, named as `train` is.
            /// Default: `train`, if `eval_split` or `eval_subset` is set.
            eval: Option<std::path::PathBuf> = Default::default(),
            /// The subset of `eval`.
            /// Default: `subset` in the same dataset.
            eval_subset: Option<String> = Default::default(),
            /// The split of `eval`.
            /// Default: `test`, or the only one.
            eval_split: Option<String> = Default::default(),
            /// The revision of `eval`.
            /// Default: `revision` in the same dataset.
            eval_revision: Option<String> = Default::default(),
            /// The share of `train` to hold out when there is no `eval`. 0 needs `eval.every = 0`.
            #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
            eval_fraction: f64 = 0.2,
            /// Chooses which rows those are.
            /// Default: `seed`.
            eval_seed: Option<u64> = Default::default(),
            /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`.
            /// Default: UTF-8.
            encoding: Option<String> = Default::default(),
            $($own)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! all_options {
    ($($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)*) => {
        #[derive(Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Options { $($(#[$meta])* pub $field: $type,)* }

        impl Default for Options {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Options {
            pub fn splits(&mut self) -> $crate::splits::Splits<'_> {
                $crate::splits::Splits {
                    train: &mut self.train,
                    eval: &mut self.eval,
                    parts: [&self.subset, &self.split, &self.revision],
                    eval_parts: [&self.eval_subset, &self.eval_split, &self.eval_revision],
                    eval_fraction: self.eval_fraction,
                }
            }
        }
    };
}

/// The options of [`options!`] that choose files. Each split's parts are its subset, split and revision.
#[allow(missing_docs)]
pub struct Splits<'a> {
    pub train: &'a mut PathBuf,
    pub eval: &'a mut Option<PathBuf>,
    pub parts: [&'a Option<String>; 3],
    pub eval_parts: [&'a Option<String>; 3],
    pub eval_fraction: f64,
}

/// The rows of one split.
pub struct Chosen {
    /// The setting to blame.
    pub key: &'static str,
    /// What that names.
    pub source: Source,
    /// In order.
    pub files: Vec<PathBuf>,
}

impl Chosen {
    /// The files of `source`, which the setting `key` names. The settings of its parts start with `prefix`.
    pub fn new(
        run: &RunFile,
        [key, prefix]: [&'static str; 2],
        source: Source,
        [subset, split, revision]: [&Option<String>; 3],
        hub: &Hub,
    ) -> Result<Self, InputError> {
        for (name, _) in
            [("subset", subset), ("split", split), ("revision", revision)].iter().filter(|it| it.1.is_some())
        {
            if matches!((&source, *name), (Source::Files(_), _) | (Source::Folder(_), "revision")) {
                let problem = format!("it is for a dataset on the Hub, and {} is none", source.name().display());
                return Err(run.error(&format!("{prefix}{name}"), problem));
            }
        }
        let part = Part { subset: subset.as_deref(), split: split.as_deref(), is_eval: prefix.ends_with("eval_") };
        let files = source.files(part, hub, revision.as_deref().unwrap_or("main"));
        Ok(Self { key, files: files.map_err(|problem| run.error(key, problem))?, source })
    }
}

impl Splits<'_> {
    /// Checks what needs no file.
    pub fn check(&self, run: &RunFile) -> Result<(), InputError> {
        let fraction = self.eval_fraction;
        let (name, problem) = if self.train.as_os_str().is_empty() {
            ("train", "this setting is required: it names a Parquet, JSON or CSV file, or a dataset on the Hub".into())
        } else if !(0.0..1.0).contains(&fraction) {
            ("eval_fraction", format!("must be from 0 to just under 1, not {fraction}"))
        } else if fraction == 0.0 && !self.has_eval() && run.settings.eval.every != 0 {
            ("eval_fraction", "0 leaves nothing to evaluate on; give an `eval` file, or set eval.every = 0".into())
        } else {
            return Ok(());
        };
        Err(run.error(&format!("env.options.{name}"), problem))
    }

    /// Whether the held-out rows are named, and so are no share of the training ones.
    fn has_eval(&self) -> bool {
        self.eval.is_some() || self.eval_parts[..2].iter().any(|part| part.is_some())
    }
}

/// The training files and any held-out ones, which are fetched if need be. `options` are left with absolute paths.
pub fn choose(run: &RunFile, options: Splits, hub: &Hub) -> Result<(Chosen, Option<Chosen>), InputError> {
    let ([subset, split, revision], [eval_subset, eval_split, eval_revision]) = (options.parts, options.eval_parts);
    let locate = |key, path: &mut PathBuf| {
        let source = Source::new(path, run.resolve(key, &path));
        *path = source.name().into();
        source
    };
    let train = locate("env.options.train", options.train);
    let named = options.eval.as_mut().map(|path| ("env.options.eval", locate("env.options.eval", path)));
    let key = if eval_split.is_some() { "env.options.eval_split" } else { "env.options.eval_subset" };
    let eval = named.or_else(|| options.has_eval().then(|| (key, train.clone())));

    if eval.is_none() && eval_revision.is_some() {
        return Err(run.error("env.options.eval_revision", "has no effect without `eval` or `eval_split`"));
    }
    let train = Chosen::new(run, ["env.options.train", "env.options."], train, [subset, split, revision], hub)?;
    let eval = eval.map(|(key, source)| {
        let [subset, revision] = [(eval_subset, subset), (eval_revision, revision)]
            .map(|(own, trained)| if own.is_none() && source == train.source { trained } else { own });
        Chosen::new(run, [key, "env.options.eval_"], source, [subset, eval_split, revision], hub)
    });
    let eval = eval.transpose()?;
    Ok((train, eval))
}
