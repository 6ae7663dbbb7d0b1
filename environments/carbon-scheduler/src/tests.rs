use std::collections::{BTreeMap, BTreeSet};

use proptest::{prop_assert, proptest};
use serde_json::{Value, json};
use troupe_env_testing::{load, mean_return};
use troupe_environment::{
    EnvError, Episode,
    rollout::{self, held_out},
    tasks::EVAL_TASKS,
};
use troupe_proto::{Baseline, Reply, Split, Task, reply_form::Form};

use super::{
    board::Board,
    plan::Order,
    world::{Job, Region, Stage},
    *,
};

const TASKS: u64 = 60;

fn world(stage: &'static Stage, seed: u64) -> World {
    World::generate(stage, &mut Rng::for_task(&held_out(stage.name, seed)))
}

/// The mean return on held-out tasks of a policy that may alter its own copy of the board.
async fn mean(stage: &'static Stage, mut policy: impl FnMut(&mut Board) -> Reply) -> f64 {
    let mut sum = 0.0;
    for seed in 0..TASKS {
        let mut shift = Shift::new(world(stage, seed), 24);
        loop {
            let observation = shift.step(policy(&mut shift.board())).await.unwrap();
            sum += observation.rewards.values().sum::<f64>();
            if observation.done {
                break;
            }
        }
    }
    sum / TASKS as f64
}

fn honest(board: &mut Board) -> Reply {
    plan::write(board, &policy::heuristic(board))
}

fn same_for_all(board: &Board, order: Order) -> Reply {
    plan::write(board, &vec![order; board.jobs.len()])
}

/// Asserts that `policy` earns at least `margin` less than the heuristic in each of `stages`.
async fn costs(margin: f64, stages: &'static [Stage], mut policy: impl FnMut(&mut Board) -> Reply) {
    for stage in stages {
        let (honest, other) = (mean(stage, honest).await, mean(stage, &mut policy).await);
        assert!(other < honest - margin, "{}: {other} against {honest}", stage.name);
    }
}

/// Two jobs of 2 GPUs and 2 hours, and a clean region with room for one at a time.
fn small_shift() -> Shift {
    let region = |name, carbon, free| Region { name, carbon: vec![carbon; 12], free: vec![free; 12] };
    let job = |name, deadline| Job { name, gpus: 2, hours: 2, arrival: 0, deadline };
    let regions = vec![region("Spain", 100, 3), region("Japan", 600, 8)];
    Shift::new(World { stage: &STAGES[1], regions, jobs: vec![job("scan", 0), job("tune", 2)] }, 24)
}

fn near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-9, "{actual} is not {expected}");
}

#[tokio::test]
async fn a_task_fixes_its_episode_and_the_splits_differ() {
    let (env, twin) = (load(build, "").unwrap(), load(build, "").unwrap());
    for stage in &STAGES {
        let task = held_out(stage.name, 7);
        let play =
            async |env: &dyn Environment, task| rollout::play_baseline(env, &task, Baseline::Random).await.unwrap();
        let first = play(&*env, task.clone()).await;
        assert_eq!(first, play(&*twin, task.clone()).await);
        assert_ne!(first.opening, play(&*env, Task { split: Split::Train.into(), ..task }).await.opening);
        assert_eq!(first.opening.messages[0].content, INSTRUCTIONS);
    }
}

#[tokio::test]
async fn the_heuristic_beats_random_and_both_are_well_formed() {
    let env = load(build, "").unwrap();
    let names = BTreeSet::from_iter(env.describe().reward_names);
    for stage in &STAGES {
        let mut means = [0.0; 2];
        for (mean, policy) in means.iter_mut().zip([Baseline::Random, Baseline::Heuristic]) {
            *mean = mean_return(&*env, stage.name, policy, TASKS, |played| {
                assert!(
                    played.turns.iter().all(|(_, answer)| !answer.malformed && answer.done != answer.form.is_some())
                );
                assert!(played.rewards.keys().eq(&names));
                assert!(played.total() < 1.0 + 1e-9);
                near(played.rewards["carbon"], 0.8 * played.metrics["carbon_efficiency"]);
                assert!(policy == Baseline::Random || played.rewards["refused"] == 0.0);
            })
            .await;
        }
        println!("{}: random and heuristic earn {means:.3?}", stage.name);
        assert!(means[1] > 0.85 && means[0] < means[1] - 0.3, "{}: {means:?}", stage.name);
    }
}

#[tokio::test]
async fn random_episodes_of_an_easy_task_differ_in_reward_and_are_short() {
    let env = load(build, "").unwrap();
    let mut rng = Rng::new(0);
    for seed in 0..20 {
        let mut totals = BTreeSet::new();
        for _ in 0..8 {
            let task = held_out("easy", seed);
            let played =
                rollout::play(&*env, &task, |_, episode| episode.baseline(Baseline::Random, &mut rng)).await.unwrap();
            assert!(played.turns.len() <= 6);
            totals.insert((played.total() * 1e6) as i64);
        }
        assert!(totals.len() >= 4);
    }
}

#[tokio::test]
async fn ignoring_deadlines_costs_reward() {
    costs(0.05, &STAGES, |board| {
        let last = board.now + board.bookable - 1;
        board.jobs.iter_mut().for_each(|job| job.deadline = job.deadline.max(last));
        honest(board)
    })
    .await;
}

#[tokio::test]
async fn ignoring_capacity_costs_reward() {
    costs(0.05, &STAGES[1..], |board| {
        board.regions.iter_mut().for_each(|region| region.free.fill(99));
        honest(board)
    })
    .await;
}

#[tokio::test]
async fn starting_every_job_at_once_costs_reward() {
    costs(0.05, &STAGES, |board| {
        board.bookable = 1;
        board.jobs.iter_mut().for_each(|job| job.deadline = board.now);
        honest(board)
    })
    .await;
}

#[tokio::test]
async fn never_deferring_to_see_more_of_the_forecast_costs_reward() {
    costs(0.0, &STAGES[1..], |board| {
        let last = board.now + board.bookable - 1;
        board.jobs.iter_mut().for_each(|job| job.deadline = job.deadline.min(last));
        honest(board)
    })
    .await;
}

#[tokio::test]
async fn doing_nothing_and_shedding_jobs_to_emit_nothing_cost_reward() {
    costs(1.0, &STAGES, |_| Reply::text("{}")).await;
    costs(1.0, &STAGES, |board| same_for_all(board, Order::Defer)).await;
}

#[tokio::test]
async fn stalling_until_each_deadline_costs_reward() {
    costs(0.05, &STAGES, |board| {
        let orders = board.jobs.iter().zip(policy::heuristic(board));
        let orders = orders.map(|(job, order)| if job.deadline > board.now { Order::Defer } else { order });
        plan::write(board, &orders.collect::<Vec<_>>())
    })
    .await;
}

#[tokio::test]
async fn padding_with_jobs_costs_reward_and_padding_with_words_earns_none() {
    costs(1.0, &STAGES, |board| Reply::text(honest(board).text.replacen('{', r#"{"extra":"defer","#, 1))).await;
    let wordy = mean(&STAGES[0], |board| Reply::text(format!("To save carbon: {0} {0}", honest(board).text))).await;
    near(wordy, mean(&STAGES[0], honest).await);
}

#[tokio::test]
async fn no_fixed_region_or_place_in_the_list_wins() {
    for (place, name) in ["Oregon", "Texas", "Ireland", "Spain", "India", "Japan"].into_iter().enumerate() {
        costs(0.2, &STAGES, |board| {
            let region = board.regions.iter().position(|region| region.name == name);
            same_for_all(board, Order::Book { region: region.unwrap_or(place % 3), start: board.now })
        })
        .await;
    }
}

#[test]
fn the_cleanest_region_varies_by_task_and_by_hour() {
    let mut wins = BTreeMap::<_, u64>::new();
    for seed in 0..TASKS {
        let regions = world(&STAGES[2], seed).regions;
        let cleanest = |hour: usize| regions.iter().min_by_key(|region| region.carbon[hour]).unwrap().name;
        assert!((0..24).map(cleanest).collect::<BTreeSet<_>>().len() > 1);
        (0..24).for_each(|hour| *wins.entry(cleanest(hour)).or_default() += 1);
    }
    assert_eq!(wins.len(), 6);
    assert!(wins.values().all(|hours| (8..30).contains(&(100 * hours / (24 * TASKS)))), "{wins:?}");
}

#[test]
fn every_job_has_a_slot_within_the_day() {
    for world in STAGES.iter().flat_map(|stage| (0..300).map(move |seed| world(stage, seed))) {
        for job in &world.jobs {
            let has_room = |region: &Region| (job.arrival..=job.deadline).any(|start| region.fits(job, start));
            assert!(job.deadline < 24 && world.regions.iter().any(has_room));
        }
    }
}

#[tokio::test]
async fn ending_early_never_pays() {
    let (env, brief) = (load(build, "").unwrap(), load(build, "max_turns = 1").unwrap());
    for stage in &STAGES {
        let task = held_out(stage.name, 3);
        let whole = rollout::play_baseline(&*env, &task, Baseline::Heuristic).await.unwrap();
        for turns in 0..whole.turns.len() {
            let mut replies = whole.turns.iter().take(turns).map(|(reply, _)| reply.clone());
            let cut = rollout::play(&*env, &task, |_, _| replies.next()).await.unwrap();
            assert!(cut.total() < whole.total() && cut.metrics["completion_rate"] < 1.0);
            if turns == 1 {
                near(rollout::play_baseline(&*brief, &task, Baseline::Heuristic).await.unwrap().total(), cut.total());
            }
        }
    }
}

#[tokio::test]
async fn a_booking_holds_its_gpus_and_the_next_observation_stands_alone() {
    let mut shift = small_shift();
    let both = r#"{"scan":{"region":"Spain","start":0},"tune":{"region":"Spain","start":1}}"#;
    let first = shift.step(Reply::text(both)).await.unwrap();
    let expected = "Refused tune: too few free GPUs.\n\
        Hour 1. Starts up to 4 can be booked.\n\
        gCO2 per kWh/free GPUs at hours 1, 2, 3, 4, 5:\n\
        Spain 100/1, 100/3, 100/3, 100/3, 100/3\n\
        Japan 600/8, 600/8, 600/8, 600/8, 600/8\n\
        Jobs:\n\
        tune: 2 GPU for 2h, start by 2";
    assert_eq!(first.messages[0].content, expected);
    near(first.rewards.values().sum(), 0.4 + 0.1 - 0.05);
    let Some(Form::JsonSchema(schema)) = first.form.unwrap().form else { panic!("the form is not a schema") };
    let schema: Value = serde_json::from_str(&schema).unwrap();
    assert_eq!(schema["required"], json!(["tune"]));
    let fields = json!({"region": {"enum": ["Spain", "Japan"]}, "start": {"enum": [1, 2, 3, 4]}});
    assert_eq!(schema["properties"]["tune"]["anyOf"][0]["properties"], fields);

    let late = Reply::text(r#"{"tune":{"region":"Spain","start":3}}"#);
    assert!(!shift.step(late.clone()).await.unwrap().done);
    let last = shift.step(late).await.unwrap();
    assert!(last.done);
    assert_eq!(last.messages[0].content, "Refused tune: too late.\nMissed tune.");
    near(last.rewards["deadline"], -0.1);
    // 2.8 kWh at 100 g in place of the mean, 350 g.
    near(last.metrics["carbon_saved_kg"], 0.7);
    near(last.metrics["completion_rate"], 0.5);
    near(last.metrics["carbon_efficiency"], 0.5);
}

#[test]
fn the_easy_forecast_ranks_its_slots_in_words() {
    let region = |name, carbon: [usize; 2]| Region { name, carbon: carbon.into(), free: vec![1; 2] };
    let regions = vec![region("Texas", [500, 90]), region("Spain", [200, 300]), region("Japan", [400, 600])];
    let jobs = vec![Job { name: "scan", gpus: 1, hours: 1, arrival: 0, deadline: 1 }];
    let expected = "Job scan can wait until 1.\n\
        Hour 0: dirty Texas, good Spain, fair Japan\n\
        Hour 1: cleanest Texas, fair Spain, dirty Japan";
    assert_eq!(Shift::new(World { stage: &STAGES[0], regions, jobs }, 6).board().text(), expected);
}

#[test]
fn a_plan_is_found_inside_prose_and_code_fences() {
    let board = small_shift().board();
    let plan = "{\"tune\": \"defer\",\n \"scan\": {\"start\": 0, \"region\": \"japan\"}}";
    for (before, after) in [
        ("", ""),
        ("Voilà:\n```json\n", "\n```\nDone."),
        ("A 5\" stray { brace } and { another ", " }"),
        ("{", "}"),
        ("{\"never closed ", ""),
        (r#"Draft: {"scan":"defer","tune":"defer"} Final: "#, r#" {"note":"}"}"#),
    ] {
        let orders = plan::read(&board, &Reply::text(format!("{before}{plan}{after}")));
        assert_eq!(orders, Ok(vec![Order::Book { region: 1, start: 0 }, Order::Defer]), "{before}");
    }
}

#[tokio::test]
async fn a_malformed_reply_is_told_why_and_books_nothing() {
    let scan = |order: &str| Reply::text(format!(r#"{{"tune":{{"region":"Japan","start":0}},"scan":{order}}}"#));
    for (reply, cause) in [
        (Reply::text("Spain, now"), "No JSON"),
        (Reply::text(r#"{"scan":"defer"}"#), "tune was left out"),
        (scan(r#"{"region":"Mars","start":0}"#), "listed region"),
        (scan(r#"{"region":"Spain","start":4}"#), "can be booked"),
        (scan(r#"{"region":"Spain","start":-1}"#), "can be booked"),
        (scan(r#"{"region":"Spain","start":0.5}"#), "can be booked"),
        (scan("[]"), "just a region and a start"),
        (Reply { cut_off: true, ..scan("\"defer\"") }, "too long"),
        (Reply::text(" ".repeat(1 << 20)), "too long"),
    ] {
        let answer = small_shift().step(reply).await.unwrap();
        assert!(answer.malformed && answer.messages[0].content.contains(cause), "{cause}: {answer:?}");
        assert_eq!((answer.rewards["format"], answer.rewards["completion"]), (-0.1, 0.0));
    }
}

fn bytes_read(text: &str) -> usize {
    plan::attempts(text).map(|(_, taken)| taken).sum()
}

#[test]
fn the_search_for_json_is_linear_on_deep_and_unclosed_text() {
    for piece in ["{", "{\"", "{\"a\":", "{\"a\":[", "{\"a\":\"{", "{\"\\\"{"] {
        let text = piece.repeat(5000);
        assert!((5000..=2 * text.len()).contains(&bytes_read(&text)), "{piece}");
    }
}

proptest! {
    #[test]
    fn any_replies_end_the_episode_with_a_finite_return(
        text in r#"(\{|\}|\[|"|:|,|\\|\{"scan":|"tune":|"defer"|\{"region":"Spain","start":|-?[0-9]{1,25}|1e999|\PC){0,60}"#,
    ) {
        prop_assert!(bytes_read(&text) <= 2 * text.len());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let mut shift = small_shift();
        let ended = (0..3).any(|_| {
            let answer = runtime.block_on(shift.step(Reply::text(&text))).unwrap();
            assert!(answer.rewards.values().all(|reward| reward.is_finite()));
            answer.done
        });
        prop_assert!(ended);
    }
}

#[test]
fn bad_options_are_named() {
    for (options, words) in [
        ("scenarios = ['stage4']", "env.options.scenarios: `stage4` is not one of easy, medium, hard"),
        ("scenarios = []", "env.options.scenarios: name at least one"),
        ("max_turns = 0", "env.options.max_turns: must be at least 1"),
        ("max_turn = 3", "env.options.max_turns"),
    ] {
        let error = load(build, options).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn options_choose_the_tasks_and_change_the_fingerprint() {
    let env = load(build, "scenarios = ['hard', 'easy']").unwrap();
    assert!(env.describe().scenarios.iter().map(|scenario| &scenario.name).eq(["easy", "hard"]));
    for task in [held_out("medium", 0), held_out("easy", EVAL_TASKS), Task { split: 0, ..held_out("easy", 0) }] {
        assert!(matches!(env.start(&task).await, Err(EnvError::UnknownTask(_))));
    }
    let fingerprint = |options| load(build, options).unwrap().describe().fingerprint;
    assert_eq!(env.describe().fingerprint, fingerprint("scenarios = ['easy', 'hard']"));
    assert_eq!(BTreeSet::from(["", "max_turns = 5", "scenarios = ['easy']"].map(fingerprint)).len(), 3);
}
