//! Rewards mean what the server meant.

use serde_json::Value;
use troupe_environment::EnvError;

use super::*;

/// A reply that makes the mock answer with this observation and reward.
fn give(observation: Value, reward: f64, done: bool) -> String {
    format!("give {}", json!({ "observation": observation, "reward": reward, "done": done }))
}

/// An episode whose steps give these rewards, each with a figure at `info.progress`.
async fn course(env: &dyn Environment, steps: &[(f64, f64)]) -> Result<Rollout, EnvError> {
    let step =
        |(at, &(reward, progress))| give(json!({ "info": { "progress": progress } }), reward, at + 1 == steps.len());
    let mut replies = steps.iter().enumerate().map(step).map(Reply::text);
    play(env, &task(0), |_, _| replies.next()).await
}

fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
}

#[tokio::test]
async fn a_running_total_is_recognized_so_that_stalling_does_not_pay() {
    let (mock, named) = (Mock::start(1), "rewards.progress = 'info.progress'");
    let stalling = [&[(0.05, 0.1)][..], &[(-0.05, 0.1); 9]].concat();
    for mode in ["", "reward_mode.progress = 'last'"] {
        let env = bridge(&mock, &format!("{named}\n{mode}"));
        for _ in 0..2 {
            let played = course(&*env, &stalling).await.unwrap();
            assert_near(played.rewards["progress"], 0.1);
            assert_near(played.rewards["reward"], -0.4);
        }
    }
    let per_step = [(0.05, 0.1), (0.05, 0.1), (0.15, 0.2), (0.25, 0.3)];
    assert_near(course(&*bridge(&mock, named), &per_step).await.unwrap().rewards["progress"], 0.7);

    let unrelated = [(0.0, 1.0), (0.0, 2.0), (0.0, 2.0)];
    let refusal = course(&*bridge(&mock, named), &unrelated).await.unwrap_err();
    assert!(matches!(&refusal, EnvError::Refused(why) if why.contains("{ progress = \"last\" }")), "{refusal}");
    assert_near(
        course(&*bridge(&mock, &format!("{named}\nreward_mode = 'sum'")), &unrelated).await.unwrap().total(),
        5.0,
    );

    let dipping = [(0.0, 0.5), (0.0, 0.4), (0.0, 0.4)];
    assert!(matches!(course(&*bridge(&mock, named), &dipping).await, Err(EnvError::Refused(_))));
    assert_near(course(&*bridge(&mock, named), &[(0.0, 5.0), (0.0, 1.0), (0.0, 2.0)]).await.unwrap().total(), 8.0);

    let own = [1.0, 1.0, 3.0].map(|total| give(json!({ "total_reward": total }), total, total == 3.0));
    assert_near(say(&*bridge(&mock, ""), &task(0), own).await.total(), 3.0);
}

#[tokio::test]
async fn a_mistyped_path_is_refused_with_the_nearest_and_a_rare_one_is_not() {
    let mock = Mock::start(1);
    for option in ["rewards.a = 'info.progres'", "rewards.a = 'progress'", "metrics.a = 'Info.Progress'"] {
        let refusal = course(&*bridge(&mock, option), &[(1.0, 1.0)]).await.unwrap_err();
        assert!(
            matches!(&refusal, EnvError::Refused(why) if why.contains("nearest path is `info.progress`")),
            "{refusal}"
        );
    }
    let [unmarked, marked] = ["", "?"].map(|mark| bridge(&mock, &format!("rewards.a = 'final_progress{mark}'")));
    for episode in 0..34 {
        assert_eq!(course(&*unmarked, &[(1.0, 1.0)]).await.is_ok(), episode < 32);
        assert_eq!(course(&*marked, &[(1.0, 1.0)]).await.unwrap().total(), 1.0);
    }
}

#[tokio::test]
async fn answers_are_hidden_at_any_depth_unless_they_are_listed() {
    let mock = Mock::start(1);
    let observation = json!({ "text": "Sum?", "seed": 7, "expected_output": 41, "answer": 41, "task": { "gtAnswers": [42], "solution_code": "a", "answer_format": "int" } });
    for (options, shown) in [("", ""), ("show = ['answer']", "answer: 41\n")] {
        let played = say(&*bridge(&mock, options), &task(0), [give(observation.clone(), 0.0, false)]).await;
        assert_eq!(last_text(&played), format!("Sum?\n{shown}task: {{\"answer_format\":\"int\"}}"));
    }
}

#[tokio::test]
async fn giving_up_and_stopping_unscored_are_marked_and_losing_is_not() {
    let env = bridge(&Mock::start(1), "");
    for (texts, abandoned) in [(&["invalid"; 3][..], true), (&["null"], true), (&["end -20"], false), (&["-1"], false)]
    {
        let (mut episode, mut last) = env.start(&task(0)).await.unwrap();
        for text in texts {
            last = episode.step(Reply::text(*text)).await.unwrap();
        }
        assert_eq!(if last.done { last } else { episode.finish().await.unwrap() }.abandoned, abandoned, "{texts:?}");
    }
}
