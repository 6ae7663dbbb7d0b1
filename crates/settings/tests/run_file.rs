//! Run files as users write them, right and wrong.
#![cfg(test)]

use troupe_input::InputError;
use troupe_settings::{RunFile, Schedule};

fn load(text: impl AsRef<[u8]>, variables: &[(&str, &str)], sets: &[&str]) -> Result<RunFile, InputError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.toml");
    std::fs::write(&path, text).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    RunFile::load(&path, variables, &sets.iter().map(|set| set.to_string()).collect::<Vec<_>>())
}

#[test]
fn later_layers_win() {
    let text = "seed = 1\n[train]\nsteps = 1\ngroup_size = 3\nwarmup_steps = 1";
    let variables = [("TROUPE_TRAIN__STEPS", "2"), ("TROUPE_SEED", "2"), ("PATH", "/bin")];
    let settings =
        load(text, &variables, &["seed=3", "train.lr_schedule=cosine", "env.urls=a:1, b:2"]).unwrap().settings;
    assert_eq!((settings.seed, settings.train.steps, settings.train.group_size), (3, 2, 3));
    assert_eq!(settings.train.lr_schedule, Schedule::Cosine);
    assert_eq!(settings.env.urls, ["a:1", "b:2"]);
}

#[test]
fn an_override_chooses_between_a_python_file_and_servers() {
    let env = load("env.python = 'a.py'", &[], &["env.urls=a:1"]).unwrap().settings.env;
    assert_eq!((env.python, env.urls.len()), (None, 1));
    let scorer = load("scorer.urls = 'a:1'", &[], &["scorer.python=a.py"]).unwrap().settings.scorer;
    assert_eq!((scorer.python.as_deref(), scorer.urls.len()), (Some("a.py"), 0));
    assert!(load("env = { python = 'a.py', urls = 'a:1' }", &[], &[]).unwrap_err().0.contains("not both"));
}

#[test]
fn errors_name_the_line_the_setting_and_the_cause() {
    for (text, expected) in [
        (
            "\n[train]\nlerning_rate = 1",
            "run.toml:3: train.lerning_rate: unknown setting; the nearest known one is `train.learning_rate`",
        ),
        ("[trian]\nsteps = 1", "run.toml:1: trian: unknown setting; the nearest known one is `train`"),
        ("[train]\ntemperature = 1", "the nearest known one is `sampling.temperature`"),
        (
            "[train]\nsteps = 2.5",
            "run.toml:2: train.steps: invalid type: floating point `2.5`, expected a whole number",
        ),
        ("[train]\nsteps = -1", "run.toml:2: train.steps"),
        ("[train]\ngroup_size = 1", "run.toml:2: train.group_size: must be from 2 to 4096, not 1"),
        ("[train]\nlearning_rate = nan", "run.toml:2: train.learning_rate: must be from 0 to 100"),
        ("[train]\nlr_schedule = 'cos'", "unknown value `cos`, expected one of `constant`, `linear`, `cosine`"),
        ("[sampling]\ntop_k = 300", "sampling.top_k: must be from 0 to 256"),
        ("device = 'cuda:0,cpu:1'", "a list such as `cuda:0,1`"),
        ("actor.device = 'cuda:1, 1'", "run.toml:1: actor.device: `cuda:1, 1` names cuda:1 twice"),
        ("device = 'tpu'", "run.toml:1: device: `tpu` is not one of"),
        ("seed = 1\nseed = 2", "run.toml:2: duplicate key"),
        ("seed = 1\n[train\n", "run.toml:2: "),
    ] {
        let error = load(text, &[], &[]).unwrap_err().0;
        assert!(error.contains(expected), "{text:?} gave: {error}");
    }
}

#[test]
fn a_bad_override_is_blamed_and_not_the_file() {
    let text = "[train]\nsteps = 1";
    assert!(load(text, &[], &["train.steps=0"]).unwrap_err().0.starts_with("--set: train.steps: must be at least 1"));
    assert!(load(text, &[], &["trian.steps=0"]).unwrap_err().0.starts_with("--set: trian: unknown setting"));
    assert!(load(text, &[], &["steps"]).unwrap_err().0.contains("KEY=VALUE"));
    let error = load(text, &[("TROUPE_TRAIN__STEP", "1")], &[]).unwrap_err().0;
    assert!(error.starts_with("TROUPE_TRAIN__STEP: ") && error.contains("`train.steps`"), "{error}");
}

#[test]
fn windows_files_read_like_clean_ones() {
    let clean = "[env]\nsystem_prompt = '''a\né'''\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = load(clean, &[], &[]).unwrap().settings;
    assert_eq!(load(windows, &[], &[]).unwrap().settings, expected);
    assert_eq!(load(utf16, &[], &[]).unwrap().settings, expected);
}

#[test]
fn paths_are_relative_to_whatever_gave_them() {
    let run = load("[env.options]\ntrain = 'a'", &[], &["env.options.eval=b"]).unwrap();
    assert_eq!(run.resolve("env.options.train", "a"), run.path().with_file_name("a"));
    assert_eq!(run.resolve("env.options.eval", "b"), std::env::current_dir().unwrap().join("b"));
}
