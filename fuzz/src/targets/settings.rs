//! Run files, overrides, environments' options and addresses. Nothing here is ever dialled.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, ensure};
use troupe_environment::Environment;
use troupe_service::net;
use troupe_settings::{Axis, Device, Devices, RunFile};

use crate::input::{folder, joined, parts, text, write};

const RUN: &str = "run.toml";
/// Options that lead outside the run file. Other targets give them files.
const OUTSIDE: [&str; 6] = ["train", "eval", "rows", "programs", "ca_file", "header_variables"];

/// What `with` makes of the run file `text`, which lies beside `files`.
pub fn with_run<T>(text: &[u8], files: &[(&str, &[u8])], with: impl FnOnce(&RunFile) -> Result<T>) -> Result<T> {
    let folder = folder(&[files, &[(RUN, text)]].concat());
    with(&RunFile::load(&folder.path().join(RUN), [], &[])?)
}

/// The environment `name`, with `options`.
pub fn environment(name: &str, options: &str, files: &[(&str, &[u8])]) -> Result<Arc<dyn Environment>> {
    let run = format!("eval.every = 0\n[env]\nname = '{name}'\n[env.options]\n{options}");
    with_run(run.as_bytes(), files, |run| Ok(troupe_env_server::build(run)?))
}

pub fn run_file_seeds() -> Vec<Vec<u8>> {
    let file = "seed = 1\ndevice = 'cuda:0'\n[model]\nname = \"a/b\"\ntemplate_args = { thinking = false }\n\
        [lora]\nrank = 8\ntargets = 'q_proj, v_proj'\n[train]\nlearning_rate = 1e-5\nlr_schedule = 'cosine'\n\
        [sampling]\nhistory = 2\ntop_p = 0.9\n[curriculum]\nstages = [['a'], ['b']]\nshares = [1, 2.5]\n\
        [env]\nurls = ['127.0.0.1:50051']\nreward_weights = { correct = 0.5 }\n[env.options]\nrows = [{ n = 1 }]\n";
    vec![
        joined([file, "train.steps=10", "TROUPE_LORA__ALPHA=16"]),
        joined(["\u{feff}[eval]\r\nevery = 5\r\n", "env.options.x={ y = [1, 'z'] }", "TROUPE_MODEL__NAME=a b"]),
    ]
}

/// The input is a file, a `--set` and a variable. Accepted settings are the same once they are saved and read again.
pub fn run_file(input: &[u8]) -> Result<()> {
    let [file, set, variable] = parts(input);
    let (folder, variable) = (folder(&[(RUN, file)]), text(variable));
    let variable = variable.split_once('=').map(|(name, value)| (name.into(), value.into()));
    let sets = Vec::from_iter((!set.is_empty()).then(|| text(set)));
    let path = folder.path().join(RUN);
    let settings = RunFile::load(&path, variable, &sets)?.settings;
    let saved = toml::to_string(&settings).expect("settings can be saved");
    write(&path, saved.as_bytes());
    let again = RunFile::load(&path, [], &[]).expect("saved settings can be read").settings;
    // Free-form tables may hold NaN, which equals nothing.
    assert!(again == settings || saved.contains("nan"), "{settings:?} became {again:?}");
    Ok(())
}

pub fn axis_seeds() -> Vec<Vec<u8>> {
    ["train.learning_rate=1e-4, 3e-4", r#"k=["a", "b"],{ x = 1, y = 'é,' },"c, \"d",org/model,don't"#]
        .map(Into::into)
        .into()
}

/// The input is an `--over`. Its values hold all of its text, and each is one value when it is given alone.
pub fn axis(input: &[u8]) -> Result<()> {
    let given = text(input);
    let Axis { key, values } = given.parse().map_err(anyhow::Error::msg)?;
    let bare = |text: &str| text.split_whitespace().collect::<String>();
    assert_eq!(bare(&format!("{key}={}", values.join(","))), bare(&given));
    for value in values {
        assert_eq!(format!("{key}={value}").parse(), Ok(Axis { key: key.clone(), values: vec![value] }));
    }
    Ok(())
}

pub fn device_seeds() -> Vec<Vec<u8>> {
    ["auto", "cpu", "cuda", "cuda:1", "cpu:0,1,2", "cuda:3, cuda:10"].map(Vec::from).into()
}

/// Accepted devices are as many as were written, all different, and the same once they are saved. An actor takes only one.
pub fn devices(input: &[u8]) -> Result<()> {
    let given = text(input);
    let devices: Devices = given.parse().map_err(anyhow::Error::msg)?;
    assert_eq!(devices.to_string().parse().as_ref(), Ok(&devices));
    if let Devices::Cpu(numbers) | Devices::Cuda(numbers) = &devices {
        assert_eq!(BTreeSet::from_iter(numbers).len(), given.split(',').count());
    }
    assert_eq!(given.parse::<Device>().is_ok(), !given.contains(','));
    Ok(())
}

pub fn env_options_seeds() -> Vec<Vec<u8>> {
    let bridge = "urls = ['ws://127.0.0.1:8000/ws'], reply = 'tag', tag = 'move', train_tasks = 9, penalty = 0.5, \
        scenarios = [{ name = 'a', weight = 1, reset = { level = 1 } }], rewards = { style = 'scores.0' }";
    [
        ("carbon-scheduler", "max_turns = 12"),
        ("compiler-opt", "scenarios = ['hinted', 'loops'], max_turns = 8"),
        ("hpc-sre", "menu = true, max_turns = 24"),
        ("neural-tuner", "benchmarks = 3, max_turns = 20"),
        ("support-ops", "max_turns = 15"),
        ("mix", "compiler-opt = { weight = 3 }, b = { name = 'support-ops', weight = 1, options = { max_turns = 5 } }"),
        ("openenv", bridge),
    ]
    .map(|(name, options)| format!("[env]\nname = '{name}'\noptions = {{ {options} }}").into())
    .into()
}

/// The input is a run file. An environment that accepts it has tasks to train on, and its resolved options rebuild it.
pub fn env_options(input: &[u8]) -> Result<()> {
    with_run(input, &[], |run| {
        ensure!(stays_inside(&run.settings.env.options), "the options lead outside the run file");
        let env = troupe_env_server::build(run)?;
        let description = env.describe();
        let shares = || description.scenarios.iter().map(|scenario| scenario.share());
        assert!(shares().all(|share| share >= 0.0 && share.is_finite()) && shares().any(|share| share > 0.0));
        let mut resolved = run.clone();
        resolved.settings.env.options = env.options();
        assert_eq!(troupe_env_server::build(&resolved).expect("resolved options are valid").describe(), description);
        Ok(())
    })
}

fn stays_inside(options: &toml::Table) -> bool {
    options.iter().all(|(key, value)| !OUTSIDE.contains(&key.as_str()) && value.as_table().is_none_or(stays_inside))
}

pub fn address_seeds() -> Vec<Vec<u8>> {
    ["127.0.0.1:50051", "http://localhost:1", "http://[::1]:65535/"].map(Vec::from).into()
}

/// An accepted address has a host and a port. A password is neither accepted nor quoted.
pub fn address(input: &[u8]) -> Result<()> {
    let address = text(input);
    let refusal = net::endpoint(&format!("user:hunter2@{address}")).expect_err("a password is refused");
    assert!(!refusal.to_string().contains("hunter2"));
    let uri = net::endpoint(&address)?.uri().clone();
    assert!(uri.host().is_some() && uri.port().is_some());
    assert_eq!(*net::endpoint(&uri.to_string()).expect("an address can be passed on").uri(), uri);
    Ok(())
}
