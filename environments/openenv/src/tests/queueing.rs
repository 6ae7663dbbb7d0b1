//! Sharing servers that are small, slow to start or dead.

use futures_util::future::join_all;
use troupe_environment::Place;

use super::*;

#[tokio::test]
async fn groups_of_eight_from_three_bridges_share_one_session() {
    let mock = Mock::start(1);
    let (bridges, task) = ([(); 3].map(|()| bridge(&mock, "")), task(0));
    let episodes = bridges.iter().flat_map(|env| [(); 8].map(|()| say(&**env, &task, ["1", "end 1"])));
    assert!(eventually(join_all(episodes)).await.iter().all(|played| played.total() == 2.0));
    assert!(mock.state().refusals > 0);
    until(|| mock.state().open == 0).await;
}

#[tokio::test]
async fn the_oldest_group_goes_first_and_one_that_left_holds_nobody_up() {
    let mock = Mock::start(1);
    let env = bridge(&mock, "max_sessions = 1");
    let holder = env.start(&task(0)).await.unwrap();
    let mut queued = Vec::new();
    for rank in [3, 1, 4, 2] {
        let (env, place) = (env.clone(), Place::new(rank));
        let own = place.clone();
        queued.push(tokio::spawn(async move { env.start_queued(&task(rank), &own).await.is_ok() }));
        eventually(place.until_waiting()).await;
    }
    queued.remove(1).abort();
    drop(holder);
    assert!(eventually(join_all(queued)).await.into_iter().all(Result::unwrap));
    assert_eq!(mock.state().resets, [0, 2, 3, 4].map(|seed| json!({ "seed": seed })));
    assert_eq!(mock.state().refusals, 0);
}

#[tokio::test]
async fn a_learned_capacity_is_used_in_full_and_not_exceeded_again() {
    let mock = Mock::start(3);
    let env = bridge(&mock, "");
    let mut held = join_all([0, 1, 2].map(async |seed| env.start(&task(seed)).await.unwrap())).await;
    let rest =
        tokio::spawn(async move { join_all([(); 9].map(async |()| say(&*env, &task(3), ["end 1"]).await)).await });
    until(|| mock.state().refusals > 0).await;
    held.pop();
    assert_eq!(eventually(rest).await.unwrap().len(), 9);
    // Only those that were dialling together at first are refused.
    assert!(mock.state().refusals <= 4, "{}", mock.state().refusals);
}

#[tokio::test]
async fn a_full_server_is_waited_for_beyond_the_time_out() {
    let mock = Mock::start(1);
    let holder = bridge(&mock, "").start(&task(0)).await.unwrap();
    let env = bridge_under("[env]\ntimeout_seconds = 1", &mock, "");
    let waiter = tokio::spawn(async move { say(&*env, &task(1), ["end 1"]).await.total() });
    // It asks twenty times a second at most.
    until(|| mock.state().refusals > 30).await;
    drop(holder);
    assert_eq!(eventually(waiter).await.unwrap(), 1.0);
}

#[tokio::test]
async fn a_server_that_evicts_is_given_fewer_episodes_until_all_finish() {
    let mock = http_mock(4);
    let (env, task) = (bridge(&mock, "action_field = 'say'"), task(0));
    let played = eventually(join_all([(); 24].map(|()| say(&*env, &task, ["1", "1", "1", "end 1"])))).await;
    assert!(played.iter().all(|played| played.total() == 4.0 && last_text(played) == "step 4"));
    assert!(mock.state().resets.len() > 24);
}

#[tokio::test]
async fn pings_are_answered_between_steps() {
    let mock = Mock::start(1);
    let _idle = bridge(&mock, "").start(&task(0)).await.unwrap();
    eventually(mock.ponged.notified()).await;
}

#[tokio::test]
async fn a_dead_or_sick_server_costs_no_episode_and_is_used_once_it_is_well() {
    let (dead, sick, well) = (Mock::reserve(1), Mock::start(1), Mock::start(1));
    sick.state().cannot_reset = true;
    let urls = [&dead, &sick, &well].map(|mock| format!("ws://{}", mock.address));
    let env = load(build, &format!("urls = {urls:?}")).unwrap();
    for seed in 0..4 {
        assert_eq!(eventually(say(&*env, &task(seed), ["end 1"])).await.total(), 1.0);
    }
    let (_holder, revived) = (env.start(&task(0)).await.unwrap(), dead.listen());
    eventually(say(&*env, &task(9), ["end 1"])).await;
    assert_eq!(revived.state().resets.len() + well.state().resets.len(), 6);
    assert!(!revived.state().resets.is_empty());
}

#[tokio::test]
async fn when_no_server_works_the_error_says_why() {
    let mock = Mock::reserve(1);
    for (options, cause) in [("", "is down"), ("splits = []", "has been down")] {
        let error = failure(&*bridge_under("[env]\ntimeout_seconds = 0.5", &mock, options), &[]).await;
        assert!(error.contains(&mock.address) && error.contains(cause), "{error}");
    }
    let mock = mock.listen();
    mock.state().cannot_reset = true;
    assert!(failure(&*bridge(&mock, ""), &[]).await.contains("could not reset: no tasks"));
}
