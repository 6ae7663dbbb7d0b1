//! Real programs, with the test in the model's place.

mod deaths;
mod tasks;

use std::{fs, sync::Arc};

use tempfile::TempDir;
use troupe_environment::{EnvError, Environment, Episode};
use troupe_input::InputError;
use troupe_proto::{Branch, Observation, Refusal, Reply, Split, Task, Usage};
use troupe_settings::RunFile;

use crate::KIND;

const RUN: &str =
    "[env]\nname = 'agent'\noptions = { command = ['python3', '-S', 'agent.py'], train = 'rows.jsonl' }\n";

struct Folder(TempDir);

impl Folder {
    fn new(program: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("run.toml", RUN);
        folder.write("agent.py", &[include_str!("prelude.py"), program].concat());
        folder.write("rows.jsonl", &String::from_iter((0..5).map(|n| format!("{{\"answer\": {n}}}\n"))));
        folder
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn build(&self, sets: &[&str]) -> Result<Arc<dyn Environment>, InputError> {
        let sets = Vec::from_iter(sets.iter().map(|it| it.replace('@', self.0.path().to_str().unwrap())));
        (KIND.build)(&RunFile::load(&self.0.path().join("run.toml"), [], &sets)?)
    }
}

fn task(seed: u64) -> Task {
    Task { scenario: "default".into(), split: Split::Train.into(), seed }
}

/// As a model's.
fn said(text: &str) -> Reply {
    Reply { usage: Some(Usage::default()), ..Reply::text(text) }
}

async fn start(env: &dyn Environment) -> Box<dyn Episode> {
    env.start(&task(0)).await.unwrap().0
}

/// The answer to the last of `replies`.
async fn play(env: &dyn Environment, replies: &[&str]) -> Result<Observation, EnvError> {
    let (mut episode, mut last) = env.start(&task(0)).await?;
    for reply in replies {
        last = episode.step(said(reply)).await?;
    }
    Ok(last)
}

fn new(observation: &Observation) -> (Option<(u32, u32)>, Vec<&str>) {
    let branch = observation.call.as_ref().unwrap().branch.map(|Branch { turn, kept }| (turn, kept));
    (branch, observation.messages.iter().map(|message| &*message.content).collect())
}

#[tokio::test]
async fn each_call_keeps_the_longest_history_that_an_earlier_turn_had() {
    let program = "
a = ask('1'); b = ask('1', a, '2')
ask('1', a, '2')
ask('summary')
ask('1', a, '2', b, '3')
ask('1', 'edited', '2')
print('noise'); print({'right': True, 'unsure': None})";
    let folder = Folder::new(program);
    let (mut episode, opening) = folder.build(&[]).unwrap().start(&task(0)).await.unwrap();
    assert_eq!(new(&opening), (None, vec!["1"]));
    let expected = [
        (None, vec!["2"]),
        (Some((1, 3)), vec![]),
        (Some((0, 0)), vec!["summary"]),
        (Some((1, 4)), vec!["3"]),
        (Some((0, 1)), vec!["edited", "2"]),
    ];
    for (reply, expected) in ["a", "b", "c", "d", "e"].into_iter().zip(expected) {
        assert_eq!(new(&episode.step(said(reply)).await.unwrap()), expected);
    }
    let last = episode.step(said("f")).await.unwrap();
    assert_eq!(last, Observation::end().reward("right", 1.0).metric("errors", 0.0).metric("extended_ratio", 0.4));
}

#[tokio::test]
async fn a_refusal_and_a_limit_reach_the_program_as_errors_that_it_may_survive() {
    let program = "
hello = {'messages': [{'role': 'user', 'content': 'Hello.'}]}
assert post(hello)['error']['code'] == 'context_length_exceeded'
ask('shorter')
print([post(hello)['error']['code'] for _ in range(2)].count('episode_ended'))";
    let folder = Folder::new(program);
    let mut episode = start(&*folder.build(&[]).unwrap()).await;
    let refusal = Reply::refusal(Refusal { reason: "It is too long.".into(), too_long: true });
    assert_eq!(new(&episode.step(refusal).await.unwrap()), (None, vec!["shorter"]));
    episode.step(said("a")).await.unwrap();
    assert_eq!(episode.finish().await.unwrap().rewards["reward"], 2.0);
}

#[tokio::test]
async fn a_key_is_one_episodes_alone_and_dies_with_it() {
    let program = "
assert os.environ['OPENAI_BASE_URL'] == os.environ['ANTHROPIC_BASE_URL'] + '/v1'
assert os.environ['OPENAI_BASE_URL'].startswith('http://127.0.0.1:')
ask('1')
if os.path.exists('key'):
    print(all(post({}, key)['error']['code'] == 'invalid_api_key' for key in [open('key').read(), '']))
else:
    print(0 * open('key', 'w').write(os.environ['ANTHROPIC_API_KEY']))";
    let folder = Folder::new(program);
    let env = folder.build(&[]).unwrap();
    for reward in [0.0, 1.0] {
        assert_eq!(play(&*env, &["a"]).await.unwrap().rewards["reward"], reward);
    }
}

#[tokio::test]
async fn under_scorers_the_run_file_says_whether_a_last_line_is_a_reward() {
    let folder = Folder::new("print(ask('1'))");
    let under = async |sets: &[&str], reply| {
        play(&*folder.build(&[&["scorer.urls=http://127.0.0.1:1"], sets].concat()).unwrap(), &[reply]).await
    };
    assert!(under(&[], "Words.").await.unwrap().rewards.is_empty());
    assert!(matches!(under(&[], "42").await, Err(EnvError::Refused(why)) if why.contains("may be a reward")));
    assert!(under(&["env.options.rewards=[]"], "42").await.unwrap().rewards.is_empty());
    assert_eq!(under(&["env.options.rewards=['own']"], "42").await.unwrap().rewards["own"], 42.0);
    assert!(matches!(under(&["env.options.rewards=['own']"], r#"{"onw": 1}"#).await, Err(EnvError::Refused(_))));
}
