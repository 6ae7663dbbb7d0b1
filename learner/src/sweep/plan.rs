//! From `--over` to the runs of a sweep: their settings, and the names of their folders.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_episode::Fingerprint;
use troupe_input::{InputError, secrets};
use troupe_settings::{Axis, RunFileArgs, Settings};

const MOST_RUNS: usize = 1000;
/// The most characters of a key or a value in a name, and of a whole name. File systems allow 255.
const LONGEST: [usize; 2] = [48, 200];
/// These say where and how fast runs go, so a sweep keeps its folder when they change.
const FREE: [&str; 7] = ["device", "threads", "checkpoint", "output", "wandb", "fleet", "actor"];

/// One run.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Planned {
    /// Of its folder. It depends on no other run, so values may be added.
    pub name: String,
    /// What it adds to `--set`.
    pub sets: Vec<String>,
    /// Without the bucket path and the W&B name that `sets` gives it. A child reads them for itself.
    #[serde(skip)]
    pub settings: Settings,
}

/// Every combination of the values of `axes`, on the run file's `text`. The last axis changes fastest.
pub(super) fn runs(file: &RunFileArgs, text: &str, axes: &[Axis]) -> Result<Vec<Planned>, InputError> {
    let mut grid = vec![Vec::new()];
    for (place, Axis { key, values }) in axes.iter().enumerate() {
        if axes[..place].iter().any(|earlier| earlier.key == *key) {
            return Err(InputError(format!("--over {key} is given twice; list all of its values in one")));
        } else if grid.len() * values.len() > MOST_RUNS {
            return Err(InputError(format!("--over makes more than {MOST_RUNS} runs")));
        }
        let longer =
            |row: &Vec<_>| values.iter().map(|value| [&row[..], &[(&**key, &**value)]].concat()).collect::<Vec<_>>();
        grid = grid.iter().flat_map(longer).collect();
    }
    let mut runs = Vec::<Planned>::new();
    for row in grid {
        let run = plan(file, text, row)?;
        if let Some(twin) = runs.iter().find(|earlier| earlier.name == run.name || earlier.settings == run.settings) {
            let place = |run: &Planned, axis: usize| run.sets[axis].split_once('=').map(|(_, value)| value.to_owned());
            let axis = (0..axes.len()).rfind(|&axis| place(twin, axis) != place(&run, axis));
            let which = axis.and_then(|axis| Some((&axes[axis].key, place(twin, axis)?, place(&run, axis)?)));
            return Err(InputError(match which {
                Some((key, first, second)) => {
                    format!("--over {key}: {first} and {second} are the same setting; leave one out")
                }
                None => format!("--over has a value twice, and so would run {} twice", run.name),
            }));
        }
        runs.push(run);
    }
    Ok(runs)
}

fn plan(file: &RunFileArgs, text: &str, mut row: Vec<(&str, &str)>) -> Result<Planned, InputError> {
    let mut sets: Vec<_> = row.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let keys = || row.iter().map(|(key, _)| *key);
    let load =
        |sets: &[String]| file.load_from(text.into(), sets).map_err(|error| InputError(blame_over(error.0, keys())));
    let mut settings = load(&sets)?.settings;
    // Runs can be paired only if they hold out the same rows, which `seed` would else choose.
    let env = &settings.env;
    if keys().any(|key| key == "seed")
        && env.name == "dataset"
        && env.is_built_in()
        && !env.options.contains_key("eval_seed")
    {
        sets.push(format!("env.options.eval_seed={}", load(&[]).map_or(0, |run| run.settings.seed)));
        settings = load(&sets)?.settings;
    }
    let is_the_servers = |key: &str| key.starts_with("env.options") || key == "env.system_prompt";
    if let Some((key, _)) = row.iter().find(|(key, _)| is_the_servers(key) && !settings.env.urls.is_empty()) {
        return Err(InputError(format!(
            "--over {key} would change nothing, since the servers of env.urls have their own"
        )));
    }

    let mut public = settings.clone();
    troupe_settings::remove_secrets(&mut public.env.options);
    let (whole, public) = (json!(settings), json!(public));
    row.sort();
    let part = |&(key, written): &(&str, &str)| {
        // As it was read, so that two spellings of a value have one name.
        let [value, shown] =
            [&whole, &public].map(|settings| key.split('.').fold(settings, |table, name| &table[name]));
        let value = match value {
            _ if value != shown || secrets::is_secret(key, written) => hash(&value.to_string()),
            Value::Number(number) => slug(number.to_string().trim_end_matches(".0")),
            Value::String(text) => slug(text),
            Value::Array(items) if items.is_empty() => slug(written.trim_matches(['"', '\''])),
            other => slug(&other.to_string()),
        };
        format!("{}={value}", slug(key))
    };
    let mut name = row.iter().map(part).collect::<Vec<_>>().join(",");
    if name.len() > LONGEST[1] {
        name = format!("{name:.0$}-{1}", LONGEST[1], hash(&name));
    }

    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let own = [
        ("checkpoint.url", given(&settings.checkpoint.url).map(|url| format!("{}/{name}", url.trim_end_matches('/')))),
        ("wandb.name", given(&settings.wandb.name).map(|shared| format!("{shared} {name}"))),
    ];
    sets.extend(own.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", toml::Value::from(value?)))));
    Ok(Planned { name, sets, settings })
}

/// A run takes the sweep's `keys` as `--set`, which is not where the user wrote them.
pub(super) fn blame_over<'a>(problem: String, mut keys: impl Iterator<Item = &'a str>) -> String {
    match problem.strip_prefix("--set: ") {
        Some(rest) if keys.any(|key| rest.starts_with(key)) => format!("--over: {rest}"),
        _ => problem,
    }
}

/// `text` as part of a name. A hash makes up for whatever that loses, and for capitals, which some disks ignore.
fn slug(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)).filter(|word| !word.is_empty());
    let safe = format!("{:.1$}", words.collect::<Vec<_>>().join("-"), LONGEST[0]);
    if safe == text && !safe.contains(char::is_uppercase) && !safe.is_empty() && !safe.ends_with('.') {
        safe
    } else {
        format!("{safe}-{}", hash(text)).trim_start_matches('-').into()
    }
}

pub(super) fn hash(text: &str) -> String {
    Fingerprint::default().add(text).finish().to_hex()[..8].into()
}

/// A folder that the same command finds again, whatever values it lists. `settings` are those of any of its runs.
pub(super) fn default_folder(run_file: &Path, settings: &Settings, axes: &[Axis]) -> PathBuf {
    /// What differs from the defaults, so that a release may add settings.
    fn given(key: &str, value: &Value, default: &Value, left_out: &[&str], found: &mut Vec<String>) {
        match value {
            _ if left_out.contains(&key) || value == default => {}
            Value::Object(table) => table.iter().for_each(|(name, value)| {
                given(format!("{key}.{name}").trim_start_matches('.'), value, &default[name], left_out, found);
            }),
            _ => found.push(format!("{key}={value}")),
        }
    }
    let mut found: Vec<_> = axes.iter().map(|axis| axis.key.clone()).collect();
    let left_out: Vec<_> = axes.iter().map(|axis| &*axis.key).chain(FREE).collect();
    given("", &json!(settings), &json!(Settings::default()), &left_out, &mut found);
    found.sort();
    let run_file = std::path::absolute(run_file).unwrap_or_else(|_| run_file.into());
    let parts = [run_file.parent().and_then(Path::file_name), run_file.file_stem()];
    let name = parts.into_iter().flatten().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("-");
    Path::new("runs").join(format!("{name}-sweep-{}", hash(&found.join("\n"))))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn planned(text: &str, axes: &[&str]) -> Result<Vec<Planned>, InputError> {
        let axes: Vec<_> = axes.iter().map(|axis| axis.parse().unwrap()).collect();
        runs(&RunFileArgs { config: "run.toml".into(), overrides: Vec::new() }, text, &axes)
    }

    fn names(axes: &[&str]) -> Vec<String> {
        planned("", axes).unwrap().into_iter().map(|run| run.name).collect()
    }

    #[test]
    fn names_are_safe_and_distinct_and_do_not_depend_on_spelling_or_order() {
        assert_eq!(names(&["train.learning_rate=1e-4", "lora.alpha=8"]), ["lora.alpha=8,train.learning_rate=0.0001"]);
        assert_eq!(
            names(&["lora.alpha=8.0", "train.learning_rate=0.0001"]),
            ["lora.alpha=8,train.learning_rate=0.0001"]
        );
        let long = "x".repeat(300);
        let names =
            names(&[&format!(r#"model.name=org/model,org-model,Org-model,org model,../..,"",é,{long}a,{long}b"#)]);
        assert_eq!(names.iter().map(|name| name.to_lowercase()).collect::<HashSet<_>>().len(), 9);
        let is_safe =
            |name: &String| name.len() < 99 && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-=".contains(c));
        assert!(names.iter().all(is_safe) && names[0].starts_with("model.name=org-model-"), "{names:?}");
    }

    #[test]
    fn a_secret_is_in_no_name() {
        for axis in [
            "env.options.reset.api_key=sesame",
            "env.options.headers.X-Team=sesame",
            "env.options.urls=['ws://a/?k=sesame']",
        ] {
            assert!(!names(&[axis])[0].contains("sesame"), "{axis}");
        }
    }

    #[test]
    fn each_run_has_a_bucket_path_and_a_wandb_name_of_its_own() {
        let runs = planned("checkpoint.url = 's3://b/p/'\nwandb.name = 'try'", &["seed=1,2"]).unwrap();
        assert_eq!(runs[1].sets, ["seed=2", r#"checkpoint.url="s3://b/p/seed=2""#, r#"wandb.name="try seed=2""#]);
    }
}
