//! The bridge against a mock server. `tests/openenv` runs it against the real library.

mod blame;
mod forms;
mod mock;
mod queueing;
mod rewards;

use std::{sync::Arc, time::Duration};

use serde_json::json;
use troupe_env_testing::{eventually, load, load_beside, say};
use troupe_environment::{
    Builder, Environment,
    rollout::{Rollout, held_out, play},
    with_system_prompt,
};
use troupe_proto::{Reply, Split, Task};

use self::mock::Mock;
use super::build;

fn bridge(mock: &Mock, options: &str) -> Arc<dyn Environment> {
    bridge_under("", mock, options)
}

fn bridge_under(settings: &str, mock: &Mock, options: &str) -> Arc<dyn Environment> {
    load_beside(build, settings, &format!("urls = ['http://{}']\n{options}", mock.address), &[]).unwrap()
}

fn http_mock(capacity: usize) -> Arc<Mock> {
    let mock = Mock::start(capacity);
    mock.state().schema = None;
    mock
}

fn task(seed: u64) -> Task {
    Task { scenario: "default".into(), split: Split::Train.into(), seed }
}

/// Why an episode of `texts` failed.
async fn failure(env: &dyn Environment, texts: &[&str]) -> String {
    let mut replies = texts.iter().map(|&text| Reply::text(text));
    eventually(play(env, &task(0), |_, _| replies.next())).await.unwrap_err().to_string()
}

fn last_text(rollout: &Rollout) -> &str {
    &rollout.latest().messages.last().unwrap().content
}

async fn until(holds: impl Fn() -> bool) {
    eventually(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_scenario_adds_its_arguments_and_the_splits_share_no_seed() {
    let mock = Mock::start(1);
    let options = "reset = { a = 1, b = 1 }\nseed_field = 'index'\ntrain_tasks = 10\neval_tasks = 2\n\
                   scenarios = [{ name = 'default' }, { name = 'hard', reset = { b = 2 } }]";
    let env = bridge(&mock, options);
    say(&*env, &task(9), ["end"]).await;
    say(&*env, &held_out("hard", 0), ["end"]).await;
    assert_eq!(mock.state().resets, [json!({ "a": 1, "b": 1, "index": 9 }), json!({ "a": 1, "b": 2, "index": 10 })]);
    assert!(env.start(&task(10)).await.is_err());
}

#[tokio::test]
async fn a_servers_own_splits_are_found_and_its_test_split_is_held_out() {
    let mock = Mock::start(1);
    mock.state().splits = Some(
        json!([{ "name": "dev", "type": "validation" }, { "name": "fit", "type": "train" }, { "name": "exam", "type": "test" }]),
    );
    for (options, held) in [("", "exam"), ("splits = ['fit', 'dev']", "dev")] {
        let env = bridge(&mock, options);
        say(&*env, &task(2), ["end"]).await;
        say(&*env, &held_out("default", 1), ["end"]).await;
        let chosen: Vec<_> = mock.state().resets.drain(..).map(|it| json!([it["split"], it["index"]])).collect();
        assert_eq!(chosen, [json!(["fit", 2]), json!([held, 1])]);
        let scenario = env.describe().scenarios.remove(0);
        assert_eq!((scenario.train_tasks, scenario.eval_tasks), (30, 10 * held.len() as u64));
    }
    say(&*bridge(&mock, "splits = []"), &task(2), ["end"]).await;
    assert_eq!(mock.state().resets, [json!({ "seed": 2 })]);
    assert!(failure(&*bridge(&mock, "splits = ['fit', 'tset']"), &[]).await.contains("[dev, fit, exam]"));
}

#[tokio::test]
async fn rewards_are_summed_or_the_last_counts_and_null_stays_missing() {
    let mock = Mock::start(1);
    let named = "rewards = { depth = 'metadata.steps.0', absent = 'no.such?' }\nmetrics = { level = 'level' }";
    for (mode, reward, depth) in [("sum", 3.5, 10.0), ("last", 2.0, 4.0)] {
        let env = bridge(&mock, &format!("reward_mode = '{mode}'\n{named}"));
        for last in ["null", "end null"] {
            let played = say(&*env, &task(0), ["0.5", "true", "2", last]).await;
            assert_eq!(played.rewards, [("reward".into(), reward), ("depth".into(), depth)].into());
        }
        assert_eq!(env.start(&task(0)).await.unwrap().1.metrics["level"], 2.0);
    }
    assert!(say(&*bridge(&mock, ""), &task(0), ["null", "end null"]).await.rewards.is_empty());
    assert!(failure(&*bridge(&mock, "metrics = { m = 'text' }"), &["1"]).await.contains("`text` is \"step 1\""));
}

#[tokio::test]
async fn it_plays_inside_a_mix_under_a_system_prompt() {
    let mock = Mock::start(1);
    let part = format!("openenv.options = {{ urls = ['ws://{}/ws'], instructions = 'Count.' }}", mock.address);
    let mix: Builder = |run| Ok(with_system_prompt(run, troupe_env_mix::build(run, build)?));
    let env = load_beside(mix, "[env]\nsystem_prompt = 'Be brief.'", &part, &[]).unwrap();
    let played = say(&*env, &held_out("openenv/default", 0), ["end 1"]).await;
    assert_eq!(played.opening.messages[0].content, "Be brief.\n\nCount.");
    assert_eq!(played.rewards["openenv/reward"], 1.0);
}

#[tokio::test]
async fn credentials_are_sent_and_never_shown() {
    let mock = Mock::start(1);
    mock.state().credential = Some("x-key: sesame\r\n");
    let env = bridge(&mock, "headers = { X-Key = 'sesame' }");
    assert_eq!(say(&*env, &task(0), ["end 1"]).await.total(), 1.0);
    assert!(!env.options().to_string().contains("sesame"));

    let refusal = failure(&*bridge(&mock, "headers = { X-Key = 'barley' }"), &[]).await;
    assert!(refusal.contains("refused the credentials") && !refusal.contains("barley"), "{refusal}");

    let options = "reset = { api_key = 'sk-0123456789', level = 2, judges = [{ credentials.pass = 'pw-0123456789' }] }\nheaders.X-Team = 'turquoise'";
    for mock in [Mock::start(1), http_mock(1)] {
        let env = bridge(&mock, &format!("{options}\naction_field = 'say'"));
        let played = say(&*env, &task(0), ["echo"]).await;
        let said = format!("{played:?} {} {}", failure(&*env, &["leak"]).await, env.options());
        assert!(said.contains("[secret]") && !said.contains("0123456789") && !said.contains("turquoise"), "{said}");
        assert_eq!(
            (&mock.state().resets[0]["api_key"], &env.options()["reset"]["level"]),
            (&json!("sk-0123456789"), &2.into())
        );
    }
    // Building dials nothing.
    let remote = |url: &str, more: &str| load(build, &format!("urls = ['{url}']\n{more}")).err();
    for secret in [options, "headers.Authorization = 'Bearer sesame'"] {
        assert!(remote("ws://envs.invalid", secret).unwrap().contains("would cross the network in clear"));
        assert_eq!(remote("ws://envs.invalid", &format!("insecure = true\n{secret}")), None);
    }

    let mut written = "[part.options]\nheaders.K = 'sesame'\nurls = ['ws://a', 'ws://u:sesame@b']".parse().unwrap();
    troupe_settings::remove_secrets(&mut written);
    assert_eq!(written, "[part.options]\nurls = ['ws://a']".parse().unwrap());
}

#[test]
fn the_fingerprint_covers_tasks_and_scoring_but_not_servers() {
    let fingerprint = |options: &str| load(build, options).unwrap().describe().fingerprint;
    let plain = fingerprint("urls = ['ws://127.0.0.1:1']\nreset = { a = 1, b = 2, c = 3 }");
    let moved = "urls = ['http://localhost:2']\nreset = { c = 3, b = 2, a = 1 }\nmax_sessions = 3\nheaders.K = 'v'";
    assert_eq!(plain, fingerprint(moved));
    for change in ["reset.d = 4", "train_tasks = 5", "template = 'x'", "reply = 'json'", "reward_mode = 'last'"] {
        let options = format!("urls = ['ws://127.0.0.1:1']\nreset.a = 1\nreset.b = 2\nreset.c = 3\n{change}");
        assert_ne!(plain, fingerprint(&options), "{change}");
    }
}

#[test]
fn bad_options_are_named_and_no_secret_is_quoted() {
    let urls = [
        ("[]", "urls: this setting is required"),
        ("['localhost:8000']", "is not a ws, wss, http or https URL"),
        ("['ws://me:sesame@localhost']", "cannot carry a password"),
        ("['ws://localhost?token=sesame']", "cannot carry a password or a query"),
        ("['ws://localhost/ws', 'http://localhost/']", "listed twice"),
    ];
    let others = [
        ("headers = 'Bearer sesame'", "headers: must be a table of texts"),
        ("headers.K = \"sesame\\nx\"", "must be one line"),
        ("header_variables.K = 'sesame'", "the variable that `K` names is not set"),
        ("ca_file = 'run.toml'", "holds no certificate"),
        ("max_sessions = 0", "max_sessions: must be from 1"),
        ("reset.seed = 1", "`seed` is set for each task"),
        ("scenarios = [{ name = 'a' }, { name = 'a' }]", "a name of its own"),
        ("scenarios = [{ name = 'a', weight = 2 }, { name = 'b' }]", "`b` needs a weight"),
        ("template = '{% if'", "template: syntax error"),
        ("tag = '<a>'", "must be a bare name"),
        ("rewards.format = 'x'", "`format` is taken"),
        ("metrics.errors = 'x'", "`errors` is taken"),
        ("abandon_penalty = 2", "at least 3 times"),
        ("server_errors = ['(']", "server_errors: `(`"),
        ("reward_mode.rewrad = 'last'", "the nearest is `reward`"),
        ("penalty = -1", "must be 0 or more"),
    ];
    let urls = urls.map(|(urls, cause)| (format!("urls = {urls}"), cause));
    let others = others.map(|(option, cause)| (format!("urls = ['ws://localhost']\n{option}"), cause));
    for (options, cause) in urls.into_iter().chain(others) {
        let error = load(build, &options).err().unwrap();
        assert!(error.contains(cause) && !error.contains("sesame"), "{error}");
    }
}
