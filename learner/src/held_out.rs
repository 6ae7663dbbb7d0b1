//! Which tasks of an evaluation count: copies count once, and one that was trained on is not held out.
//!
//! An environment may say which tasks are copies. Otherwise those that open alike are, unless the same replies have
//! fared differently on two such tasks, which shows that their scenario hides some of a task from its opening. It shows
//! nothing where they also fare differently on one task.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File},
    io::{BufRead, BufReader},
    ops::Not,
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe_environment::Fingerprint;
use troupe_proto::{Episode, Message, Split, Turn};

use crate::{
    fleet::Round,
    output::{EPISODES, LOGS, transcript_name},
};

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
    /// The same replies fared differently on one such task.
    #[serde(default, skip_serializing_if = "Not::not")]
    noisy: bool,
}

/// The look of each group, if it was played.
pub(crate) fn looks(round: &Round) -> Vec<Option<Look>> {
    let (mut answers, mut alike, mut noisy) = (HashMap::new(), HashMap::new(), HashSet::new());
    for group in &round.groups {
        for episode in &group.episodes {
            let opening = short(said(&episode.prompt));
            let mut history = opening;
            for (turn, place) in episode.turns.iter().zip(1..) {
                let reply = turn.reply.as_ref().map_or("", |reply| reply.as_written());
                history = short([&*history.to_string(), reply]);
                let answer = answer_to(turn, place == episode.turns.len());
                let &mut (task, first) = answers.entry(history).or_insert((&group.task, answer));
                if *task != group.task {
                    *alike.entry(opening).or_insert(true) &= first == answer;
                } else if first != answer {
                    noisy.insert(opening);
                }
            }
        }
    }
    let look = |episode: &Episode| {
        let opening = short(said(&episode.prompt));
        let key = (!episode.task_key.is_empty()).then(|| short([&*episode.task_key]));
        Look {
            opening,
            key,
            alike: alike.get(&opening).copied().filter(|_| key.is_none()),
            noisy: noisy.contains(&opening),
        }
    };
    round.groups.iter().map(|group| group.episodes.first().map(look)).collect()
}

fn said(messages: &[Message]) -> impl Iterator<Item = &str> {
    messages.iter().flat_map(|message| [&*message.role, &*message.content])
}

/// What could show that a task hides something. That is not what nobody read at the end, nor a long number, which is
/// most often a time, an id or the seed.
fn answer_to(turn: &Turn, is_last: bool) -> u64 {
    let words = said(&turn.observation).filter(|_| !is_last).flat_map(|text| text.split([' ', '\n', ',', ':', '"']));
    let is_long_number = |word: &&str| word.len() >= 4 && word.bytes().filter(u8::is_ascii_digit).count() >= 3;
    short(words.filter(|word| !is_long_number(word)).chain([&*format!("{:?}", turn.rewards)]))
}

/// Of 48 bits, which any reader of JSON holds exactly.
fn short<'a>(texts: impl IntoIterator<Item = &'a str>) -> u64 {
    let hash = texts.into_iter().fold(&mut Fingerprint::default(), Fingerprint::add).finish();
    hash.as_bytes()[..6].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// What is read of a line of the ledger.
#[derive(Deserialize)]
struct Line {
    step: u64,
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
    trained: Trained,
    /// Openings whose tasks have answered alike.
    confirmed: HashSet<u64>,
    /// Scenarios in which such tasks have not.
    hiding: HashSet<String>,
    noisy: HashSet<String>,
}

/// The file in which an adapter carries what it, and any that it started from, was trained on.
const TRAINED: &str = "troupe_tasks.json";

/// Hashes of those tasks: each one's opening and key, and apart from those its scenario and key.
#[derive(Default, Serialize, Deserialize)]
struct Trained {
    openings: BTreeSet<(u64, Option<u64>)>,
    keys: BTreeSet<(String, u64)>,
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
        for folder in [".", "adapter", "../adapter"] {
            let bytes = fs::read(adapter.join(folder).join(TRAINED)).unwrap_or_default();
            let Trained { openings, keys } = serde_json::from_slice(&bytes).unwrap_or_default();
            self.trained.openings.extend(openings);
            self.trained.keys.extend(keys);
        }
        for line in ledger(adapter).chain(ledger(&adapter.join(".."))) {
            if line.group.starts_with("train") {
                self.note(Split::Train, line.task, line.look);
            }
        }
    }

    /// The name and contents of the adapter's record of its tasks.
    pub fn file(&self) -> serde_json::Result<(&'static str, Vec<u8>)> {
        Ok((TRAINED, serde_json::to_vec(&self.trained)?))
    }

    /// Takes in what the run in `folder` has played so far.
    pub fn resume(&mut self, folder: &Path) {
        for Line { group, task, look, .. } in ledger(folder) {
            self.note(if group.starts_with("train") { Split::Train } else { Split::Eval }, task, look);
        }
    }

    pub fn observe(&mut self, round: &Round) {
        for (group, look) in round.groups.iter().zip(looks(round)) {
            self.note(round.id.purpose, Named { scenario: group.task.scenario.clone(), seed: group.task.seed }, look);
        }
    }

    fn note(&mut self, split: Split, task: Named, look: Option<Look>) {
        self.noisy.extend(look.filter(|look| look.noisy).map(|_| task.scenario.clone()));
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
            self.trained.openings.insert((opening, key));
            self.trained.keys.extend(key.map(|key| (task.scenario, key)));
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
                    || self.noisy.contains(scenario) && sharing.len() > 1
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
            *trained |= [key, None].iter().any(|&key| self.trained.openings.contains(&(opening, key)))
                || key.is_some_and(|key| self.trained.keys.contains(&(scenario.clone(), key)));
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
    let (episodes, mut known) = (folder.join(EPISODES), (None, HashMap::new()));
    lines.filter_map(|line| serde_json::from_slice(&line).ok()).map(move |line: Line| {
        if line.look.is_some() || !line.group.starts_with("train") {
            return line;
        } else if known.0 != Some(line.step) {
            known = (Some(line.step), openings(&episodes.join(transcript_name("train", line.step))));
        }
        let look = known.1.get(&line.group).map(|&opening| Look { opening, key: None, alike: None, noisy: false });
        Line { look, ..line }
    })
}

/// Of each group in a transcript, for a ledger of the first release, which kept no looks.
fn openings(transcript: &Path) -> HashMap<String, u64> {
    let opening = |episode: Value| {
        let texts = episode["prompt"].as_array()?.iter().flat_map(|message| [&message["role"], &message["content"]]);
        Some((episode["group"].as_str()?.to_owned(), short(texts.filter_map(Value::as_str))))
    };
    fs::read_to_string(transcript)
        .unwrap_or_default()
        .lines()
        .flat_map(serde_json::from_str)
        .filter_map(opening)
        .collect()
}
