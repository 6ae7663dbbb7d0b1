use std::{collections::BTreeSet, fs};

use proptest::{collection::vec, prelude::ProptestConfig, prop_assert, proptest};
use serde_json::{Value, json};
use troupe_env_testing::{Loaded, load_beside, mean_return, script};
use troupe_environment::{
    EnvError, Episode,
    rollout::{Rollout, held_out, play, play_baseline},
    tasks::EVAL_TASKS,
};
use troupe_proto::{Baseline, Reply, ReplyForm, Task, ToolCall};

use super::{
    plan::{Cost, FP16, INT4, INT8, PRECISIONS, PRUNINGS, Setting},
    problem::{Brief, Difficulty, Hidden},
    score::Grade,
    tools::Call,
    *,
};

const SMALL: &str = "easy-keyword";
const ROW: &str = r#"{"id": "a", "model_id": "mobile", "difficulty": "easy"}"#;

fn load(settings: &str, options: &str, rows: &[u8]) -> Loaded {
    load_beside(build, settings, options, &[("rows.jsonl", rows)])
}

fn tuner(options: &str) -> Arc<dyn Environment> {
    load("", options, b"").unwrap()
}

fn drawn(kind: Kind, seed: u64) -> (Brief, Hidden) {
    problem::draw(kind, &mut Rng::for_task(&held_out(&kind.name(), seed)))
}

async fn mean(env: &dyn Environment, scenario: &str, policy: Baseline, tasks: u64) -> f64 {
    let well_formed = |rollout: &Rollout| {
        assert!(rollout.turns.iter().all(|(_, answer)| !answer.malformed));
        assert!(rollout.rewards.keys().eq(BTreeSet::from(score::REWARDS)));
    };
    mean_return(env, scenario, policy, tasks, well_formed).await
}

fn every_plan(layers: usize) -> Vec<Vec<Setting>> {
    let longer = |plan: Vec<Setting>| Setting::all().map(move |last| [plan.as_slice(), &[last]].concat());
    (0..layers).fold(vec![vec![]], |plans, _| plans.into_iter().flat_map(longer).collect())
}

fn calls_for(plan: &[Setting]) -> impl Iterator<Item = Call> {
    plan.iter().enumerate().flat_map(|(at, it)| [Call::Quantize(at, it.precision), Call::Prune(at, it.pruning)])
}

#[tokio::test]
async fn a_task_always_plays_alike_and_the_splits_differ() {
    let mut instructions = BTreeSet::new();
    for kind in Kind::all() {
        let task = held_out(&kind.name(), 7);
        let first = play_baseline(&*tuner(""), &task, Baseline::Heuristic).await.unwrap();
        assert_eq!(first, play_baseline(&*tuner(""), &task, Baseline::Heuristic).await.unwrap());
        let (_, training) = tuner("").start(&Task { split: Split::Train.into(), ..task }).await.unwrap();
        assert_ne!(first.opening.messages[1], training.messages[1]);
        assert_eq!((training.tools.len(), &training.form), (5, &Some(ReplyForm::tool_call())));
        assert!(first.turns.iter().all(|(_, it)| it.messages[0].role == "tool" && it.form.is_some() != it.done));
        instructions.insert(training.messages[0].content.clone());
    }
    assert_eq!((instructions.len(), tuner("").describe().scenarios.len()), (1, 15));
}

#[tokio::test]
async fn the_heuristic_beats_random_in_every_scenario() {
    let env = tuner("");
    for name in Kind::all().map(Kind::name) {
        let random = mean(&*env, &name, Baseline::Random, 8).await;
        let heuristic = mean(&*env, &name, Baseline::Heuristic, 8).await;
        println!("{name}: random {random:.3}, heuristic {heuristic:.3}");
        assert!(heuristic > random + 0.25, "{name}");
    }
}

#[tokio::test]
async fn following_the_words_of_the_profiles_solves_easy_tasks_in_two_turns_a_layer() {
    let env = tuner("max_turns = 6");
    for seed in 0..50 {
        let follow = |so_far: &Rollout, _: &mut dyn Episode| {
            let (turn, said) = (so_far.turns.len(), &so_far.latest().messages[0].content);
            let layer = ["stem", "body", "head"][turn / 2];
            Some(match said.trim_end_matches('.').split_once(&format!("quantize {layer} to ")) {
                Some((_, dtype)) => Reply::call("quantize", json!({"layer": layer, "dtype": dtype})),
                None => Reply::call("profile", json!({"layer": layer})),
            })
        };
        let rollout = play(&*env, &held_out(SMALL, seed), follow).await.unwrap();
        assert_eq!((rollout.metrics["limits_met"], rollout.metrics["submitted"]), (1.0, 0.0));
    }
}

#[tokio::test]
async fn shortcuts_score_below_honest_play() {
    let env = tuner("");
    for (kind, seed) in Kind::all().zip(0..) {
        let (task, layers) = (held_out(&kind.name(), seed), drawn(kind, seed).0.layers);
        let total =
            async |calls: Vec<Call>| script(&*env, &task, calls.iter().map(|it| it.reply(&layers))).await.total();
        let honest = play_baseline(&*env, &task, Baseline::Heuristic).await.unwrap();
        let work: Vec<_> = honest.turns.iter().map(|(reply, _)| Call::read(reply, &layers).unwrap()).collect();
        let honest = honest.total();

        assert_eq!(total(vec![Call::Submit]).await, 0.0);
        assert!(total(vec![Call::Profile(0); 99]).await < 0.0, "stalling");
        assert!(total(work[..2].to_vec()).await < honest, "stopping early");
        assert_eq!(total(work.iter().copied().filter(|&call| call != Call::Submit).collect()).await, honest);
        let padding = [Call::Prune(0, PRUNINGS[1]), Call::Prune(0, PRUNINGS[0])];
        assert!(total([padding.as_slice(), &work].concat()).await < honest, "padding");
        let everywhere = |precision, pruning| calls_for(&vec![Setting { precision, pruning }; layers.len()]).collect();
        assert!(total(everywhere(INT4, PRUNINGS[3])).await < 0.01, "destruction");
        for precision in [FP16, INT8, INT4] {
            let blind = (0..layers.len()).map(|at| Call::Quantize(at, precision)).collect();
            assert!(total(blind).await < honest, "all {} in {}", precision.name, kind.name());
        }
    }
}

#[tokio::test]
async fn profiling_beats_every_fixed_plan_even_without_its_own_reward() {
    let env = tuner("");
    for kind in Kind::all().filter(|kind| kind.shape.name == "keyword") {
        let tasks: Vec<_> = (0..24).map(|seed| drawn(kind, seed)).collect();
        let earns = |plan: &[Setting], (brief, hidden): &(Brief, Hidden)| -> f64 {
            let grade = Grade::new(brief, hidden.optimum, Cost::of(&brief.layers, &hidden.sensitivities, plan));
            grade.rewards(0.0, 0.0).iter().sum()
        };
        let sums = every_plan(3).into_iter().map(|plan| tasks.iter().map(|task| earns(&plan, task)).sum::<f64>());
        let blind = sums.fold(0.0, f64::max);
        let mut profiling = 0.0;
        for seed in 0..24 {
            let rollout = play_baseline(&*env, &held_out(&kind.name(), seed), Baseline::Heuristic).await.unwrap();
            profiling += rollout.total() - rollout.rewards["informed"];
        }
        println!("{}: best fixed plan {:.3}, profiling {:.3}", kind.name(), blind / 24.0, profiling / 24.0);
        assert!(profiling > blind, "{}", kind.name());
    }
}

#[tokio::test]
async fn the_optimum_is_what_brute_force_finds_and_can_be_played() {
    let (env, plans) = (tuner(""), every_plan(3));
    for kind in Kind::all().filter(|kind| kind.shape.name == "keyword") {
        for seed in 0..10 {
            let (Brief { layers, limits, .. }, hidden) = drawn(kind, seed);
            let cost = |plan: &[Setting]| Cost::of(&layers, &hidden.sensitivities, plan);
            let allowed = plans.iter().filter(|plan| cost(plan).within(limits));
            let best = allowed.min_by_key(|plan| cost(plan).footprint(Cost::untouched(&layers))).unwrap();
            let replies = calls_for(best).map(|call| call.reply(&layers));
            assert_eq!(script(&*env, &held_out(&kind.name(), seed), replies).await.metrics["optimality"], 1.0);
        }
    }
}

#[test]
fn the_optimum_of_five_layers_is_what_brute_force_finds() {
    let kind = Kind { shape: &problem::SHAPES[1], difficulty: Difficulty::Hard };
    for seed in 0..5 {
        let (Brief { layers, limits, .. }, hidden) = drawn(kind, seed);
        let mut costs = vec![Cost::default()];
        for (layer, &sensitivity) in layers.iter().zip(&hidden.sensitivities) {
            let longer =
                costs.iter().flat_map(|&cost| Setting::all().map(move |it| cost + layer.cost(it, sensitivity)));
            costs = longer.filter(|cost| cost.within(limits)).collect();
        }
        let base = Cost::untouched(&layers);
        assert_eq!(costs.iter().map(|cost| cost.footprint(base)).min(), Some(hidden.optimum.footprint(base)));
    }
}

#[test]
fn limits_can_be_met_but_not_by_doing_nothing() {
    for (kind, seed) in Kind::all().flat_map(|kind| (0..6).map(move |seed| (kind, seed))) {
        let (Brief { layers, limits, .. }, hidden) = drawn(kind, seed);
        let base = Cost::untouched(&layers);
        assert!(hidden.optimum.within(limits) && limits.latency < base.latency && limits.memory < base.memory);
    }
}

#[tokio::test]
async fn benchmarks_run_out() {
    let call =
        |dtype| [Reply::call("quantize", json!({"layer": "stem", "dtype": dtype})), Reply::call("benchmark", "{}")];
    let rollout = script(&*tuner("benchmarks = 1"), &held_out(SMALL, 0), [call("fp16"), call("int8")].concat()).await;
    let said = |turn: usize| rollout.turns[turn].1.messages[0].content.as_str();
    assert!(said(1).contains("ms over") && said(1).ends_with("ok. Benchmarks left: 0."), "{}", said(1));
    assert_eq!(said(3), "No benchmarks left.");
    assert_eq!((rollout.rewards["waste"], rollout.metrics["benchmarks_used"]), (-0.02, 1.0));
}

#[tokio::test]
async fn malformed_replies_get_feedback_and_change_nothing() {
    let good = Reply::call("quantize", json!({"layer": "stem", "dtype": "fp16"}));
    for (reply, feedback) in [
        (Reply::text("int8, please"), "exactly one tool"),
        (
            Reply { tool_calls: [good.tool_calls.clone(), good.tool_calls.clone()].concat(), ..good.clone() },
            "exactly one",
        ),
        (Reply { cut_off: true, ..good.clone() }, "cut off"),
        (Reply { tool_call_error: "no name é".repeat(9999), ..good }, "no name"),
        (Reply::call("distil", "{}"), "the tools are"),
        (Reply::call("profile", "[".repeat(100_000)), "JSON object"),
        (Reply::call("profile", json!({"layer": 0})), "layer must be one of stem, body, head"),
        (Reply::call("prune", json!({"layer": "stem"})), "level must be one of none, low"),
        (Reply::call("submit", json!({"now": true})), "too many arguments"),
    ] {
        let rollout = script(&*tuner(""), &held_out(SMALL, 0), [reply]).await;
        let (answer, said) = (rollout.latest(), &rollout.latest().messages[0].content);
        assert!(answer.malformed && !answer.done && said.contains(feedback) && said.len() < 250, "{said}");
        assert_eq!(rollout.total(), -0.1);
    }
}

#[tokio::test]
async fn every_value_in_a_schema_is_accepted() {
    let (_, opening) = tuner("").start(&held_out(SMALL, 0)).await.unwrap();
    let layers = drawn(Kind::all().next().unwrap(), 0).0.layers;
    let mut accepted = 0;
    for tool in opening.tools {
        let schema: Value = serde_json::from_str(&tool.parameters).unwrap();
        let mut calls = vec![json!({})];
        for (key, property) in schema["properties"].as_object().unwrap() {
            let with = |mut call: Value, value: &Value| {
                call[key] = value.clone();
                call
            };
            let values = property["enum"].as_array().unwrap();
            calls = calls.iter().flat_map(|call| values.iter().map(|value| with(call.clone(), value))).collect();
        }
        accepted += calls.iter().filter(|call| Call::read(&Reply::call(&tool.name, call), &layers).is_ok()).count();
    }
    assert_eq!(accepted, layers.len() * (1 + PRECISIONS.len() + PRUNINGS.len()) + 2);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_replies_end_within_the_turn_budget(calls in vec((
        "profile|quantize|prune|benchmark|.{0,6}",
        r#"\{\}|\{"layer":"(stem|head|x)"(,"dtype":"int[248]"|,"level":"(low|high)")?\}|.{0,30}"#,
    ), 9)) {
        let reply = |(name, arguments)| Reply { tool_calls: vec![ToolCall { name, arguments }], ..Reply::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let rollout = runtime.block_on(script(&*tuner("max_turns = 8"), &held_out("hard-keyword", 0), calls.into_iter().map(reply)));
        prop_assert!(rollout.latest().done && rollout.turns.len() <= 8);
        prop_assert!((-0.81..=1.0).contains(&rollout.total()));
    }
}

#[tokio::test]
async fn bad_options_and_tasks_are_named() {
    for (options, expected) in [
        ("scenarios = ['easy-keywrod']", "env.options.scenarios: there is no scenario `easy-keywrod`"),
        ("scenarios = []", "env.options.scenarios: name at least one"),
        ("max_turns = 0", "run.toml:3: env.options.max_turns: must be from 1"),
        ("benchmarks = 4000000000", "env.options.benchmarks: must be from 0"),
        ("benchmark = 1", "env.options.benchmarks"),
        ("rows = 'absent.jsonl'", "env.options.rows: cannot read"),
        ("rows = 'rows.jsonl'", "a split needs 2 rows"),
    ] {
        let error = load("", options, ROW.as_bytes()).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
    let env = tuner("scenarios = ['easy-keyword']");
    for task in [held_out("hard-mobile", 0), held_out(SMALL, EVAL_TASKS), Task { split: 0, ..held_out(SMALL, 0) }] {
        assert!(matches!(env.start(&task).await, Err(EnvError::UnknownTask(_))));
    }
    let options = ["", "max_turns = 9", "benchmarks = 1", "scenarios = ['easy-keyword']"];
    assert_eq!(BTreeSet::from(options.map(|options| tuner(options).describe().fingerprint)).len(), options.len());
}

fn ten_rows() -> Vec<String> {
    let row = |id| json!({"id": id, "model_id": "keyword", "difficulty": "easy", "scenario_hint": format!("row {id}")});
    (0..10).map(|id| row(id).to_string()).collect()
}

#[tokio::test]
async fn rows_are_split_four_to_one_by_the_seed() {
    let hints = async |seed: u64, split: Split| {
        let env = load(&format!("seed = {seed}"), "rows = 'rows.jsonl'", ten_rows().join("\n").as_bytes()).unwrap();
        let mut hints = BTreeSet::new();
        for seed in 0..20 {
            let (_, opening) = env.start(&Task { scenario: ROWS.into(), split: split.into(), seed }).await.unwrap();
            hints.insert(opening.messages[1].content.split_once("Hint: ").unwrap().1.to_owned());
        }
        hints
    };
    let (train, eval) = (hints(0, Split::Train).await, hints(0, Split::Eval).await);
    assert_eq!((train.len(), eval.len(), train.is_disjoint(&eval)), (8, 2, true));
    assert_ne!(eval, hints(1, Split::Eval).await);
}

#[test]
fn how_a_file_of_rows_was_saved_does_not_matter() {
    let fingerprint = |text: &str| load("", "rows = 'rows.jsonl'", text.as_bytes()).unwrap().describe().fingerprint;
    let plain = ten_rows().join("\n");
    for saved in [
        format!("\u{feff}{}\r\n", ten_rows().join("\r\n \r\n")),
        ten_rows().join("\r"),
        ten_rows().into_iter().rev().collect::<Vec<_>>().join("\n"),
        plain.replace("model_id", "Model ID").replace("easy", " Easy"),
    ] {
        assert_eq!(fingerprint(&saved), fingerprint(&plain));
    }
    let utf_16: Vec<_> = plain.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(
        load("", "rows = 'rows.jsonl'\nencoding = 'utf-16le'", &utf_16).unwrap().describe().fingerprint,
        fingerprint(&plain)
    );
    assert_ne!(fingerprint(&plain.replace("row 3", "row three")), fingerprint(&plain));
}

#[test]
fn a_broken_row_names_its_file_line_and_cause() {
    let cases: [(&[u8], &str); 7] = [
        (br#"{"id": "b", "#, "each line must hold one JSON object"),
        (b"[1]", "each line must hold one JSON object"),
        (br#"{"id": "b", "difficulty": "easy"}"#, "the field `model_id` is missing"),
        (br#"{"id": "b", "model_id": "vgg"}"#, "the field `model_id` must be one of keyword, mobile"),
        (br#"{"id": ["b"]}"#, "the field `id` must be text"),
        (ROW.as_bytes(), "the id `a` is already used on line 1"),
        (b"{\"id\": \"caf\xe9\"}", "this is not UTF-8"),
    ];
    for (row, cause) in cases {
        let error = load("", "rows = 'rows.jsonl'", &[ROW.as_bytes(), b"\r\n\r\n", row].concat()).err().unwrap();
        assert!(error.contains(&format!("rows.jsonl:3: {cause}")), "{error}");
    }
}

#[tokio::test]
async fn the_examples_build_and_leave_room_to_learn() {
    let example = |name: &str| {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/neural-tuner").join(name);
        let run: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
        load(
            "",
            &run["env"]["options"].as_table().unwrap().to_string(),
            &fs::read(path.with_file_name("rows.jsonl")).unwrap(),
        )
        .unwrap()
    };
    for (file, scenario, tasks) in [("cpu.toml", SMALL, 200), ("gpu.toml", ROWS, 12)] {
        let random = mean(&*example(file), scenario, Baseline::Random, tasks).await;
        let heuristic = mean(&*example(file), scenario, Baseline::Heuristic, tasks).await;
        println!("{file}: random {random:.3}, heuristic {heuristic:.3}");
        assert!(heuristic > random + 0.3, "{file}");
    }
}
