//! Which tasks of an evaluation count: copies count once, and one that was trained on is not held out.
//!
//! An environment may say which tasks are copies. Otherwise those that open alike are, unless the same replies have
//! fared differently on two such tasks, which shows that their scenario hides some of a task from its opening.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use serde::{Deserialize, Serialize};
use troupe_env_server::Fingerprint;
use troupe_proto::{Episode, Message, Split, Turn};

use crate::{fleet::Round, output::LOGS};

/// What a group showed of its task. The ledger keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Look {
    /// A hash of the first messages.
    opening: u64,
    /// And of the environment's `task_key`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<u64>,
    /// Whether the round's tasks that opened so also answered alike, if two of them got the same replies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    alike: Option<bool>,
}

/// The look of each group, if it was played.
pub(crate) fn looks(round: &Round) -> Vec<Option<Look>> {
    let (mut answers, mut alike) = (HashMap::new(), HashMap::new());
    for group in &round.groups {
        for episode in &group.episodes {
            let opening = short(said(&episode.prompt));
            let mut history = opening;
            for turn in &episode.turns {
                let reply = turn.reply.as_ref().map_or("", |reply| reply.as_written());
                history = short([&*history.to_string(), reply]);
                let answer = answer_to(turn);
                let &mut (task, first) = answers.entry(history).or_insert((&group.task, answer));
                if *task != group.task {
                    *alike.entry(opening).or_insert(true) &= first == answer;
                }
            }
        }
    }
    let look = |episode: &Episode| {
        let opening = short(said(&episode.prompt));
        let key = (!episode.task_key.is_empty()).then(|| short([&*episode.task_key]));
        Look { opening, key, alike: alike.get(&opening).copied().filter(|_| key.is_none()) }
    };
    round.groups.iter().map(|group| group.episodes.first().map(look)).collect()
}

fn said(messages: &[Message]) -> impl Iterator<Item = &str> {
    messages.iter().flat_map(|message| [&*message.role, &*message.content])
}

fn answer_to(turn: &Turn) -> u64 {
    short(said(&turn.observation).chain([&*format!("{:?}", turn.rewards)]))
}

/// Of 48 bits, which any reader of JSON holds exactly.
fn short<'a>(texts: impl IntoIterator<Item = &'a str>) -> u64 {
    let hash = texts.into_iter().fold(&mut Fingerprint::default(), Fingerprint::add).finish();
    hash.as_bytes()[..6].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// What is read of a line of the ledger.
#[derive(Deserialize)]
struct Line {
    group: String,
    task: Named,
    look: Option<Look>,
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
struct Named {
    scenario: String,
    seed: u64,
}

/// What a run has seen of its tasks.
#[derive(Default)]
pub(crate) struct Exposure {
    /// The tasks of its evaluations, in order.
    evaluated: Vec<Named>,
    looks: HashMap<Named, Option<Look>>,
    /// Of the tasks that it trained on: the opening and the key, and apart from those the scenario and the key.
    trained: HashSet<(u64, Option<u64>)>,
    trained_keys: HashSet<(String, u64)>,
    /// Openings whose tasks have answered alike.
    confirmed: HashSet<u64>,
    /// Scenarios in which such tasks have not.
    hiding: HashSet<String>,
}

/// An evaluation's tasks, as they count.
#[derive(Debug, Default)]
pub(crate) struct Sorted {
    /// Each one's scenario, and the seeds of it and its copies.
    pub tasks: Vec<(String, Vec<u64>)>,
    pub copies: usize,
    /// They are not among `tasks`, unless there are no others.
    pub trained_on: usize,
    pub held_out: bool,
}

impl Exposure {
    /// Takes in the run that made `adapter`, which is a run directory or a folder in one.
    pub fn inherit(&mut self, adapter: &Path) {
        for line in ledger(adapter).chain(ledger(&adapter.join(".."))) {
            if line.group.starts_with("train") {
                self.note(Split::Train, line.task, line.look);
            }
        }
    }

    /// Takes in what the run in `folder` has played so far.
    pub fn resume(&mut self, folder: &Path) {
        for Line { group, task, look } in ledger(folder) {
            self.note(if group.starts_with("train") { Split::Train } else { Split::Eval }, task, look);
        }
    }

    pub fn observe(&mut self, round: &Round) {
        for (group, look) in round.groups.iter().zip(looks(round)) {
            self.note(round.id.purpose, Named { scenario: group.task.scenario.clone(), seed: group.task.seed }, look);
        }
    }

    fn note(&mut self, split: Split, task: Named, look: Option<Look>) {
        match look {
            Some(Look { opening, alike: Some(true), .. }) => _ = self.confirmed.insert(opening),
            Some(Look { alike: Some(false), .. }) => _ = self.hiding.insert(task.scenario.clone()),
            _ => {}
        }
        if split == Split::Eval {
            self.evaluated.extend((!self.looks.contains_key(&task)).then(|| task.clone()));
            let known = self.looks.entry(task).or_default();
            *known = look.or(*known);
        } else if let Some(Look { opening, key, .. }) = look {
            self.trained.insert((opening, key));
            self.trained_keys.extend(key.map(|key| (task.scenario, key)));
        }
    }

    pub fn sort(&self) -> Sorted {
        let mut sharing = HashMap::<_, usize>::new();
        self.looks.values().flatten().for_each(|look| *sharing.entry(look.opening).or_default() += 1);
        let (mut tasks, mut places) = (Vec::<(bool, (String, Vec<u64>))>::new(), HashMap::new());
        for task @ Named { scenario, seed } in &self.evaluated {
            // One opening for several tasks is how a game with a secret looks, so there it takes their answers to tell.
            let tells = |Look { opening, key, .. }: &Look| {
                key.is_some()
                    || !self.hiding.contains(scenario) && (sharing[opening] == 1 || self.confirmed.contains(opening))
            };
            let Some(Look { opening, key, .. }) = self.looks[task].filter(tells) else {
                tasks.push((false, (scenario.clone(), vec![*seed])));
                continue;
            };
            let place = *places.entry((scenario, key.unwrap_or(opening))).or_insert(tasks.len());
            if place == tasks.len() {
                tasks.push((false, (scenario.clone(), Vec::new())));
            }
            let (trained, (_, seeds)) = &mut tasks[place];
            *trained |= self.trained.contains(&(opening, key))
                || key.is_some_and(|key| self.trained_keys.contains(&(scenario.clone(), key)));
            seeds.push(*seed);
        }
        let (copies, trained_on) =
            (self.evaluated.len() - tasks.len(), tasks.iter().filter(|(trained, _)| *trained).count());
        let held_out = trained_on < tasks.len();
        let tasks = tasks.into_iter().filter(|(trained, _)| !(held_out && *trained)).map(|(_, task)| task).collect();
        Sorted { tasks, copies, trained_on, held_out }
    }
}

/// The whole lines of the ledger in `folder`, if it has one.
fn ledger(folder: &Path) -> impl Iterator<Item = Line> + use<> {
    let [.., name] = LOGS;
    let lines = File::open(folder.join(name))
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}
