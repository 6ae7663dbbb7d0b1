use std::{fs, time::Duration};

use troupe_environment::EnvError;
use troupe_proto::Observation;

use super::{Folder, play, said, start};

const PARSES: &str = "runs(); print(int(ask('1')))";

fn failure(outcome: Result<Observation, EnvError>) -> String {
    let Err(EnvError::Failed(why)) = outcome else { panic!("{outcome:?}") };
    why
}

#[tokio::test]
async fn a_reply_that_kills_it_twice_ranks_last_or_gets_the_crash_reward_once_another_has_not() {
    for (sets, reward) in [(&[][..], None), (&["env.options.crash_reward=-2"], Some(&-2.0))] {
        let folder = Folder::new(PARSES);
        let env = folder.build(sets).unwrap();
        let why = failure(play(&*env, &["x"]).await);
        assert!(why.contains("No episode has succeeded") && why.contains("ValueError"), "{why}");

        // The verdict waits for an episode that is still playing.
        let mut other = start(&*env).await;
        let succeed = async {
            while folder.read("runs").len() < 5 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            other.step(said("1")).await
        };
        let last = tokio::join!(play(&*env, &["x"]), succeed).0.unwrap();
        assert_eq!(
            (last.abandoned, last.rewards.get("crash"), last.metrics["errors"]),
            (reward.is_none(), reward, 1.0)
        );
        assert!(last.done && last.messages[0].content.contains("invalid literal for int() with base 10: 'x'"));
    }
}

#[tokio::test]
async fn an_outage_is_never_scored_though_earlier_episodes_succeeded() {
    let folder = Folder::new("reply = ask('1'); assert not os.path.exists('down'), 'it is down'; print(int(reply))");
    let env = folder.build(&["env.options.crash_reward=0"]).unwrap();
    play(&*env, &["1"]).await.unwrap();
    assert_eq!(play(&*env, &["x"]).await.unwrap().rewards["crash"], 0.0);
    folder.write("down", "");
    assert!(failure(play(&*env, &["2"]).await).contains("got through before"));
}

#[tokio::test]
async fn one_that_dies_by_chance_goes_on_from_the_same_replies_unless_it_asks_otherwise() {
    let program = "run = runs(); a = ask(FIRST); b = ask('other'); assert run > 1; print(a + b + ask('last'))";
    let folder = Folder::new(&program.replace("FIRST", "'same'"));
    assert_eq!(play(&*folder.build(&[]).unwrap(), &["1", "2", "3"]).await.unwrap().rewards["reward"], 123.0);
    let folder = Folder::new(&program.replace("FIRST", "str(run)"));
    assert!(failure(play(&*folder.build(&[]).unwrap(), &["1", "2"]).await).contains("AssertionError"));
}

#[tokio::test]
async fn a_program_that_cannot_start_stops_the_run_with_its_own_words() {
    let folder = Folder::new("import absent_module");
    for (sets, words) in
        [(&[][..], "No module named 'absent_module'"), (&["env.options.command=['absent']"], "cannot run `absent`")]
    {
        let settled = folder.build(sets).unwrap().settle().await;
        assert!(matches!(&settled, Err(EnvError::Refused(why)) if why.contains(words)), "{settled:?}");
    }
}

#[tokio::test]
async fn a_hung_one_is_ended_with_children_that_left_its_group_lost_their_parent_or_cleared_their_variables() {
    let program = "
import subprocess, time
def leave(script, **how):
    subprocess.run(['/bin/sh', '-c', script + ' & echo $! >>children'], **how)
if ask('1') == 'hang':
    leave('/bin/sleep 600', start_new_session=True)
    leave('/bin/sleep 600', env={})
    child = subprocess.Popen(['/bin/sleep', '600'], start_new_session=True, env={})
    print(child.pid, os.getpid(), file=open('children', 'a'), flush=True)
    print('last words', file=sys.stderr, flush=True)
    time.sleep(600)
print(1)";
    let folder = Folder::new(program);
    let env = folder.build(&["env.timeout_seconds=3"]).unwrap();
    play(&*env, &["fine"]).await.unwrap();
    let last = play(&*env, &["hang"]).await.unwrap();
    let words = &last.messages[0].content;
    assert!(last.abandoned && words.contains("env.timeout_seconds") && words.ends_with("last words"), "{words}");

    let children = folder.read("children");
    assert_eq!(children.split_whitespace().count(), 8);
    let is_alive = |id| fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    let ending = async {
        while children.split_whitespace().any(is_alive) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), ending).await.expect("one is still running");
}

#[tokio::test]
async fn a_reply_that_came_too_late_for_its_client_is_not_given_to_the_second_run() {
    let program = "
socket.setdefaulttimeout(0.05 if runs() == 2 else None)
try:
    reply = ask('1')
except TimeoutError:
    socket.setdefaulttimeout(None)
    reply = ask('1')
print(int(reply))";
    let folder = Folder::new(program);
    let env = folder.build(&[]).unwrap();
    play(&*env, &["1"]).await.unwrap();
    let mut episode = start(&*env).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    episode.step(said("7")).await.unwrap();
    assert!(episode.step(said("x")).await.unwrap().abandoned);
}

#[tokio::test]
async fn a_reward_after_the_turn_limit_is_a_success_and_an_object_with_none_is_a_death() {
    let folder = Folder::new(
        "reply = ask('1'); reply == 'null' or post({'messages': [{'role': 'user'}]}); print('{\"a\": %s}' % reply)",
    );
    let env = folder.build(&[]).unwrap();
    let mut episode = start(&*env).await;
    episode.step(said("1")).await.unwrap();
    assert_eq!(episode.finish().await.unwrap().rewards["a"], 1.0);
    assert!(play(&*env, &["null"]).await.unwrap().abandoned);
}

#[tokio::test]
async fn a_death_at_a_limit_is_the_models_doing_at_once() {
    let folder = Folder::new("runs()\nwhile True: ask('again')");
    let mut episode = start(&*folder.build(&[]).unwrap()).await;
    episode.step(said("a")).await.unwrap();
    assert!(episode.finish().await.unwrap().abandoned && folder.read("runs") == "x");
}

#[tokio::test]
async fn a_refusal_that_the_program_swallowed_is_named() {
    let folder = Folder::new("post({'messages': [{'role': 'user', 'content': 'Hi.'}], 'logprobs': True}); print(0)");
    let Err(EnvError::Failed(why)) = play(&*folder.build(&[]).unwrap(), &[]).await else { panic!("it played") };
    assert!(why.contains("without calling the model") && why.contains("logprobs"), "{why}");
}
