//! What is scored as the model's fault, what it costs, and what is never scored.

use troupe_env_testing::script;

use super::*;
use crate::action::MAX_REPLY_BYTES;

const TEXT: &str = "action_field = 'say'";

#[tokio::test]
async fn an_invalid_action_is_scored_and_the_episode_goes_on() {
    for mock in [Mock::start(1), http_mock(1)] {
        let played = say(&*bridge(&mock, TEXT), &task(0), ["invalid", "end 2"]).await;
        let rejection = &played.turns[0].1;
        assert!(rejection.malformed && rejection.messages[0].content.contains("say: no"));
        assert_eq!(played.rewards, [("format".into(), -1.0), ("reward".into(), 2.0)].into());
        assert_eq!((last_text(&played), mock.state().resets.len()), ("step 1", 1));
    }
}

#[tokio::test]
async fn an_action_that_always_breaks_a_healthy_environment_is_scored() {
    for mock in [Mock::start(1), http_mock(1)] {
        for texts in [&["raise"][..], &["validator"], &["0", "raise"], &["raise"]] {
            let played = say(&*bridge(&mock, TEXT), &task(0), texts).await;
            assert!(played.latest().done && !played.latest().malformed && played.metrics["errors"] == 1.0);
            assert_eq!(played.total(), -3.0, "{texts:?}");
        }
    }
}

#[tokio::test]
async fn an_outage_a_broken_task_and_an_unfaithful_replay_are_never_scored() {
    for mock in [Mock::start(1), http_mock(1)] {
        let env = bridge(&mock, TEXT);
        assert_eq!(say(&*env, &task(1), ["end 1"]).await.metrics["errors"], 0.0);
        for text in ["submit", "crash"] {
            assert!(failure(&*env, &["1", text]).await.contains("infrastructure"));
        }
        mock.state().broken_seed = Some(0);
        assert!(failure(&*env, &["2"]).await.contains("so did every other action"));
        mock.state().broken_seed = None;
        mock.state().drifts = true;
        assert!(failure(&*env, &["raise"]).await.contains("went differently"));
    }
}

#[tokio::test]
async fn the_options_overrule_the_judgement_both_ways() {
    let mock = Mock::start(1);
    for (option, name) in [("server_errors = ['^illegal']", "server_errors"), ("score_exceptions = false", "is off")] {
        assert!(failure(&*bridge(&mock, option), &["raise"]).await.contains(name));
    }
    assert_eq!(say(&*bridge(&mock, "model_errors = ['grader']"), &task(0), ["submit"]).await.total(), -3.0);
}

#[tokio::test]
async fn a_server_filled_by_a_step_that_never_returns_is_given_up() {
    let env = bridge_under("[env]\ntimeout_seconds = 1", &Mock::start(1), "");
    assert!(failure(&*env, &["late"]).await.contains("no answer within"));
    assert!(failure(&*env, &[]).await.contains("restart the server"));
}

#[tokio::test]
async fn a_passing_or_a_general_failure_is_never_scored() {
    for mock in [Mock::start(1), http_mock(1)] {
        let env = bridge(&mock, TEXT);
        for text in ["flaky", "flaky inside"] {
            assert!(failure(&*env, &["1", text]).await.contains("the same action then succeeded"));
        }
        let (mut midway, _) = env.start(&task(0)).await.unwrap();
        midway.step(Reply::text("1")).await.unwrap();
        mock.state().broken = true;
        assert!(midway.step(Reply::text("1")).await.unwrap_err().to_string().contains("failed in a replay"));
        for env in [env, bridge(&mock, TEXT)] {
            assert!(failure(&*env, &["1"]).await.contains("so did every other action"));
        }
    }
}

#[tokio::test]
async fn a_lost_connection_or_an_outlandish_answer_is_scored_only_if_the_action_always_brings_it() {
    let mock = Mock::start(1);
    for (text, cause) in [("drop", "connection was lost"), ("huge", "limit of 48 MiB"), ("deep", "recursion limit")] {
        let played = say(&*bridge(&mock, ""), &task(0), [text]).await;
        assert!(played.latest().abandoned && last_text(&played).contains(cause), "{}", last_text(&played));
    }
    mock.state().broken = true;
    let error = failure(&*bridge(&mock, ""), &["drop"]).await;
    assert!(error.contains("so did every other action") && error.contains(&mock.address), "{error}");
}

#[tokio::test]
async fn a_late_answer_is_never_taken_for_the_next() {
    let mock = Mock::start(1);
    let env = bridge_under("[env]\ntimeout_seconds = 2", &mock, "");
    let (mut episode, _) = env.start(&task(0)).await.unwrap();
    assert!(episode.step(Reply::text("late")).await.unwrap_err().to_string().contains("env.timeout_seconds"));
    mock.release.notify_one();
    assert!(episode.step(Reply::text("1")).await.is_err());
    let next = eventually(say(&*env, &task(5), ["end 7"])).await;
    assert!(next.opening.messages[0].content.starts_with("Task 5.") && next.total() == 7.0);
}

#[tokio::test]
async fn an_answer_that_nobody_asked_for_ends_the_session() {
    let mock = Mock::start(1);
    let (mut episode, _) = bridge(&mock, "").start(&task(0)).await.unwrap();
    episode.step(Reply::text("twice")).await.unwrap();
    until(|| mock.state().open == 0).await;
    assert!(episode.step(Reply::text("1")).await.unwrap_err().to_string().contains("does not answer as OpenEnv"));
}

#[tokio::test]
async fn an_evicted_episode_is_rebuilt_or_fails_but_is_never_scored() {
    let mock = http_mock(2);
    let env = bridge(&mock, TEXT);
    let (mut episode, _) = env.start(&task(0)).await.unwrap();
    episode.step(Reply::text("1")).await.unwrap();
    mock.state().episodes.clear();
    let answer = episode.step(Reply::text("end 2")).await.unwrap();
    assert_eq!((&*answer.messages[0].content, answer.rewards), ("step 2", [("reward".into(), 2.0)].into()));
    assert!(failure(&*env, &["evict"]).await.contains("409"));
}

#[tokio::test]
async fn every_way_of_giving_up_costs_the_same_whatever_came_before() {
    let mock = Mock::start(1);
    let [bad, cut_off] = [Reply::text("um"), Reply { cut_off: true, ..Reply::text("{\"say\": \"end 9\"}") }];
    let act = |say: &str| Reply::text(json!({ "say": say }).to_string());
    for (options, cost) in [("", -3.0), ("reward_mode = 'last'\nabandon_penalty = 25", -25.0)] {
        let env = bridge(&mock, &format!("reply = 'json'\n{options}"));
        let total = async |replies: Vec<Reply>| script(&*env, &task(0), replies).await.total();
        assert_eq!(total(vec![act("end -20")]).await, -20.0);
        assert_eq!(total(vec![bad.clone(), act("end 0")]).await, -1.0);
        for way_out in [
            vec![bad.clone()],
            vec![bad.clone(); 3],
            vec![bad.clone(), cut_off.clone()],
            vec![act("raise")],
            // With nothing but a penalty, it must not stand above the others, and so above a missing score.
            vec![bad.clone(), act("end null")],
        ] {
            assert_eq!(total(way_out.clone()).await, cost, "{way_out:?}");
        }
    }
}

#[tokio::test]
async fn cut_off_text_is_played_and_forfeits_what_is_left() {
    let env = bridge(&Mock::start(1), "");
    for (text, total) in [("end 1", 1.0), ("1", -2.0)] {
        let played = script(&*env, &task(0), [Reply { cut_off: true, ..Reply::text(text) }]).await;
        assert!(played.latest().done && played.total() == total);
    }
}

#[tokio::test]
async fn an_oversized_or_deeply_nested_reply_is_malformed_and_is_not_sent() {
    let mock = Mock::start(1);
    let env = bridge(&mock, "reply = 'json'");
    let nested = |depth| format!("{{\"say\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    let huge = json!({ "say": "a".repeat(MAX_REPLY_BYTES) }).to_string();
    for (text, cause) in [(huge, "longer than 1 MiB"), (nested(64), "64 deep"), (nested(100_000), "recursion limit")] {
        let played = say(&*env, &task(0), [text]).await;
        assert!(played.latest().malformed && last_text(&played).contains(cause), "{}", last_text(&played));
    }
    assert!(mock.state().actions.is_empty());
}
