//! Baselines, curricula, mixes and the tabular policy, on the built-in environments.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::json;

use crate::support::{Folder, Process, assert_says, repository};

const TABULAR: &str = "--set model.kind=tabular --set train.learning_rate=0.5 --set train.lr_schedule=constant";

/// A copy of `example` whose script has written its lessons. Any that the checkout holds are left behind.
fn with_its_lessons(example: &Path, folder: &Folder) -> PathBuf {
    let copy = folder.path("examples").join(example.file_name().unwrap());
    fs::create_dir_all(&copy).unwrap();
    for file in fs::read_dir(example).unwrap().map(|file| file.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "toml" || extension == "py") {
            fs::copy(&file, copy.join(file.file_name().unwrap())).unwrap();
        }
    }
    assert!(Command::new("python3").arg(copy.join("lessons.py")).status().unwrap().success());
    copy
}

#[tokio::test]
async fn every_example_plays_a_dry_run_with_no_model() {
    let (folder, mut played) = (Folder::new(""), 0);
    // tests/openenv and python/tests start the servers of these.
    let needs_server = |file: &Path| fs::read_to_string(file).unwrap().contains("\nurls = ");
    let examples = fs::read_dir(repository().join("examples")).unwrap().map(|example| example.unwrap().path());
    for mut example in examples.filter(|example| example.is_dir()) {
        if example.join("lessons.py").exists() {
            example = with_its_lessons(&example, &folder);
        }
        for file in fs::read_dir(example).unwrap().map(|file| file.unwrap().path()) {
            if file.extension().is_some_and(|extension| extension == "toml") && !needs_server(&file) {
                let said =
                    Process::spawn(folder.command("learner", "--dry-run --config").arg(file)).exits_with(0).await;
                assert_eq!(said.matches("; stop reason: ").count(), 3, "{said}");
                played += 1;
            }
        }
    }
    assert!(played >= 11 && !folder.path("runs").exists() && !folder.path("learner-cache").exists());
}

#[tokio::test]
async fn eval_repeats_the_table_that_a_run_ends_with() {
    let folder = Folder::new("[env]\nname = 'compiler-opt'\n");
    let settings = "--set eval.tasks=12 --set sampling.max_turns=3 --set sampling.max_new_tokens=30 --set train.learning_rate=0.05";
    let trained = folder.train(&format!("--out out {settings}")).await;
    let eval =
        |flags: &str| folder.start("learner", &format!("eval --config run.toml {settings} --set lora.rank=9 {flags}"));
    let evaluated = eval("--adapter out/adapter --out scores").exits_with(0).await;

    let table = |said: &str| said.split_once("Held-out reward, with").unwrap().1.to_owned();
    assert_eq!(table(&trained), table(&evaluated));
    let comparison = folder.json("scores/comparison.json");
    assert_eq!(comparison, folder.json("out/comparison.json"));
    assert_eq!(comparison["policies"], json!(["base", "adapter", "random", "heuristic"]));
    assert!(
        comparison["scenarios"].as_array().unwrap().len() > 1 && comparison["overall"]["lift"]["base"]["tasks"] == 12
    );
    assert_eq!(
        folder.column("scores/eval.jsonl", "reward_mean")[1],
        *folder.column("out/eval.jsonl", "reward_mean").last().unwrap()
    );

    assert!(!eval("--policy heuristic --set model.name=./absent").exits_with(0).await.contains("random"));
    assert_says(&eval("--adapter out").exits_with(2).await, "its adapter is out/adapter");
    assert_says(&eval("--out out").exits_with(2).await, "it holds a training run");
}

#[tokio::test]
async fn a_tabular_policy_learns_through_the_services_and_resumes() {
    let folder = Folder::new("[env]\nname = 'compiler-opt'\n");
    let command =
        format!("{TABULAR} --set model.name= --set eval.every=1000 --set eval.tasks=200 --set sampling.max_turns=6");
    let said = folder.train(&format!("--out out {command} --set train.steps=150")).await;
    assert_says(&said, "Probabilities: ");
    let lift = &folder.json("out/comparison.json")["overall"]["lift"]["base"];
    assert!(lift["mean"].as_f64() > lift["interval"].as_f64(), "{said}");

    for steps in [70, 150] {
        folder.train(&format!("--out resumed {command} --set train.steps={steps}")).await;
    }
    assert_eq!(folder.read("resumed/adapter/policy.json"), folder.read("out/adapter/policy.json"));
    folder
        .start("learner", &format!("eval --config run.toml {command} --adapter out/adapter --out scores"))
        .exits_with(0)
        .await;
    assert_eq!(folder.json("scores/comparison.json"), folder.json("out/comparison.json"));
    assert_says(&Folder::with_dataset().learner(TABULAR).exits_with(2).await, "no fixed list of replies");
}

#[tokio::test]
async fn a_curriculum_moves_through_its_stages_and_is_saved_with_the_run() {
    let folder =
        Folder::new("[env]\nname = 'compiler-opt'\n[curriculum]\nkind = 'reward'\nthreshold = -100\nwindow = 3\n");
    for steps in [2, 4, 6] {
        folder.train(&format!("--out out {TABULAR} --set eval.every=0 --set train.steps={steps}")).await;
    }
    assert_eq!(folder.column("out/metrics.jsonl", "stage"), [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]);
    let scenarios: Vec<_> =
        folder.lines("out/ledger.jsonl").iter().map(|group| group["task"]["scenario"].clone()).collect();
    assert_eq!(scenarios.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [6, 6]);
}

#[tokio::test]
async fn a_mix_trains_its_parts_by_weight_and_names_their_rewards() {
    let parts =
        "[env.options.compiler-opt]\nweight = 3\n[env.options.rows]\nname = 'dataset'\noptions.train = 'rows.csv'\n";
    let folder = Folder::new(&format!("[env]\nname = 'mix'\n{parts}"));
    folder.write("rows.csv", "prompt,answer\na,1\nb,2\nc,3\nd,4\ne,5\n");
    let settings = "--set train.steps=1 --set train.groups_per_step=20 --set sampling.max_turns=1 --set eval.every=0";
    folder.train(&format!("--out out {settings} --set env.reward_weights.rows/correct=2")).await;
    let rows =
        folder.lines("out/ledger.jsonl").iter().filter(|group| group["task"]["scenario"] == "rows/default").count();
    assert!((4..=6).contains(&rows), "{rows} of 20");
    assert!(folder.lines("out/metrics.jsonl")[0]["rewards"]["rows/correct"].is_number());
    folder.start("learner", "--config out/run.toml --dry-run").exits_with(0).await;

    folder.write("run.toml", folder.read("run.toml") + "options.promt_field = 'x'\n");
    assert_says(
        &folder.learner("").exits_with(2).await,
        "run.toml:29: env.options.rows.options.promt_field: unknown setting",
    );
}

#[tokio::test]
async fn a_person_can_play_every_environment() {
    for name in troupe_env_server::built_in() {
        let folder = Folder::new(&format!("[env]\nname = '{name}'\n"));
        folder.write("typed", format!("nonsense\n{}", "/heuristic\n".repeat(100)));
        let typed = Stdio::from(fs::File::open(folder.path("typed")).unwrap());
        let said = Process::spawn(folder.command("env-server", "play --config run.toml --seed 3").stdin(typed))
            .exits_with(0)
            .await;
        let total: f64 = said.split_once("Return: ").unwrap().1.lines().next().unwrap().parse().unwrap();
        assert!(total > 0.0 && said.contains("[system]"), "{said}");
    }
}
