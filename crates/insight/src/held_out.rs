//! Which tasks of an evaluation count: copies count once, and one that was trained on is not held out.
//!
//! An environment may say which tasks are copies. Otherwise those that open alike are, unless the same replies have
//! fared differently on two such tasks, which shows that their scenario hides some of a task from its opening. It shows
//! nothing where they also fare differently on one task.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, iter,
    path::Path,
};

use serde::{Deserialize, Serialize};
use troupe_episode::{Round, Split, Task};
use troupe_run::{Counts, LedgerReader, Look, ledger::Line, looks};

/// What a run has seen of its tasks.
#[derive(Default)]
pub struct Exposure {
    /// The tasks of its evaluations, in order.
    evaluated: Vec<Task>,
    looks: HashMap<Task, Option<Look>>,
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trained {
    openings: BTreeSet<(u64, Option<u64>)>,
    keys: BTreeSet<(String, u64)>,
}

impl Trained {
    /// Takes in a task of `scenario`.
    pub fn add(&mut self, scenario: String, Look { opening, key, .. }: Look) {
        self.openings.insert((opening, key));
        self.keys.extend(key.map(|key| (scenario, key)));
    }
}

/// An evaluation's tasks, as they count.
#[derive(Debug, Default)]
pub struct Sorted {
    /// Each one's scenario, and the seeds of it and its copies.
    pub tasks: Vec<(String, Vec<u64>)>,
    /// Those that count as one with another.
    pub copies: usize,
    /// They are not among `tasks`, unless there are no others.
    pub trained_on: usize,
    /// Whether `tasks` were never trained on.
    pub held_out: bool,
}

impl Sorted {
    /// What became of them all, if so many `tasks` have a reward.
    pub(crate) fn counts(&self, tasks: usize) -> Counts {
        let Self { copies, trained_on, held_out, .. } = *self;
        Counts { tasks, left_out: self.tasks.len() - tasks, copies, trained_on, held_out }
    }
}

impl Exposure {
    /// Takes in the run that made `adapter`, which is a run directory or a folder in one.
    pub fn inherit(&mut self, adapter: &Path) {
        for folder in [".", "adapter", "../adapter"] {
            let bytes = fs::read(adapter.join(folder).join(TRAINED)).unwrap_or_default();
            self.include(&serde_json::from_slice(&bytes).unwrap_or_default());
        }
        for line in ledger(adapter).chain(ledger(&adapter.join(".."))) {
            if line.split() == Split::Train {
                self.note(Split::Train, line.task, line.look);
            }
        }
    }

    /// Takes in tasks that were trained on, and are in no ledger.
    pub fn include(&mut self, Trained { openings, keys }: &Trained) {
        self.trained.openings.extend(openings);
        self.trained.keys.extend(keys.iter().cloned());
    }

    /// The name and contents of the adapter's record of its tasks.
    pub fn file(&self) -> serde_json::Result<(&'static str, Vec<u8>)> {
        Ok((TRAINED, serde_json::to_vec(&self.trained)?))
    }

    /// Takes in what the run in `folder` has played so far.
    pub fn resume(&mut self, folder: &Path) {
        ledger(folder).for_each(|line| self.note(line.split(), line.task, line.look));
    }

    /// Takes in a round that has just been played.
    pub fn observe(&mut self, round: &Round) {
        for (group, look) in round.groups.iter().zip(looks(round)) {
            self.note(round.id.purpose, group.task.clone(), look);
        }
    }

    fn note(&mut self, split: Split, task: Task, look: Option<Look>) {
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
        } else if let Some(look) = look {
            self.trained.add(task.scenario, look);
        }
    }

    /// What `all` of several runs have seen, with only the held-out tasks that were the same task in each.
    pub(crate) fn shared(all: &[&Self]) -> Self {
        let mut shared = Self::default();
        for task in all.first().into_iter().flat_map(|first| &first.evaluated) {
            let Some(looks) = all.iter().map(|run| run.looks.get(task)).collect::<Option<Vec<_>>>() else { continue };
            let looks: Vec<_> = looks.into_iter().flatten().collect();
            if looks
                .windows(2)
                .all(|pair| pair[0].key.unwrap_or(pair[0].opening) == pair[1].key.unwrap_or(pair[1].opening))
            {
                shared.evaluated.push(task.clone());
                shared.looks.insert(task.clone(), looks.first().map(|look| **look));
            }
        }
        for Self { trained, confirmed, hiding, noisy, .. } in all {
            shared.include(trained);
            shared.confirmed.extend(confirmed);
            shared.hiding.extend(hiding.iter().cloned());
            shared.noisy.extend(noisy.iter().cloned());
        }
        shared
    }

    /// How many tasks its evaluations have, copies and all.
    pub(crate) fn evaluated(&self) -> usize {
        self.evaluated.len()
    }

    /// The evaluations' tasks, by what has been seen so far.
    pub fn sort(&self) -> Sorted {
        let mut sharing = HashMap::<_, usize>::new();
        self.looks.values().flatten().for_each(|look| *sharing.entry(look.opening).or_default() += 1);
        let (mut tasks, mut places) = (Vec::<(bool, (String, Vec<u64>))>::new(), HashMap::new());
        for task @ Task { scenario, seed } in &self.evaluated {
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

/// As much of the ledger in `folder` as can be read.
pub(crate) fn ledger(folder: &Path) -> impl Iterator<Item = Line> + use<> {
    let mut reader = LedgerReader::new(folder);
    iter::from_fn(move || reader.read().ok()?)
}
