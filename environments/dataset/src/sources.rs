//! The files that the options choose for each split.

use std::path::PathBuf;

use troupe_input::InputError;
use troupe_rows::{Hub, layout::Part, source::Source};
use troupe_settings::RunFile;

use crate::options::Options;

/// The rows of one split.
pub(crate) struct Chosen {
    /// The setting to blame.
    pub key: &'static str,
    pub source: Source,
    pub files: Vec<PathBuf>,
}

/// The training files and any held-out ones, which are fetched if need be. `options` are left with absolute paths.
pub(crate) fn choose(run: &RunFile, options: &mut Options, hub: &Hub) -> Result<(Chosen, Option<Chosen>), InputError> {
    let locate = |key, path: &mut PathBuf| {
        let source = Source::new(path, run.resolve(key, &path));
        *path = source.name().into();
        source
    };
    let train = locate("env.options.train", &mut options.train);
    let named = options.eval.as_mut().map(|path| ("env.options.eval", locate("env.options.eval", path)));
    let key = if options.eval_split.is_some() { "env.options.eval_split" } else { "env.options.eval_subset" };
    let eval = named.or_else(|| options.has_eval().then(|| (key, train.clone())));

    let chosen = |key, source: Source, prefix: &str, [subset, split, revision]: [&Option<String>; 3]| {
        for (name, _) in
            [("subset", subset), ("split", split), ("revision", revision)].iter().filter(|it| it.1.is_some())
        {
            if matches!((&source, *name), (Source::Files(_), _) | (Source::Folder(_), "revision")) {
                let problem = format!("it is for a dataset on the Hub, and {} is none", source.name().display());
                return Err(run.error(&format!("env.options.{prefix}{name}"), problem));
            }
        }
        let part = Part { subset: subset.as_deref(), split: split.as_deref(), is_eval: !prefix.is_empty() };
        let files = source.files(part, hub, revision.as_deref().unwrap_or("main"));
        Ok(Chosen { key, files: files.map_err(|problem| run.error(key, problem))?, source })
    };
    let Options { subset, split, revision, eval_subset, eval_split, eval_revision, .. } = &*options;
    if eval.is_none() && eval_revision.is_some() {
        return Err(run.error("env.options.eval_revision", "has no effect without `eval` or `eval_split`"));
    }
    let train = chosen("env.options.train", train, "", [subset, split, revision])?;
    let eval = eval.map(|(key, source)| {
        let [subset, revision] = [(eval_subset, subset), (eval_revision, revision)]
            .map(|(own, trained)| if own.is_none() && source == train.source { trained } else { own });
        chosen(key, source, "eval_", [subset, eval_split, revision])
    });
    let eval = eval.transpose()?;
    Ok((train, eval))
}
