//! What a group shows of its task, by which copies of one task are later told from different ones.

use std::{
    collections::{HashMap, HashSet},
    ops::Not,
};

use serde::{Deserialize, Serialize};
use troupe_episode::{Episode, Fingerprint, Message, Round, Turn};

/// What a group showed of its task. The ledger keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Look {
    /// A hash of the first messages.
    pub opening: u64,
    /// And of the environment's `task_key`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<u64>,
    /// Whether the round's tasks that opened so also answered alike, if two of them got the same replies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alike: Option<bool>,
    /// The same replies fared differently on one such task.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub noisy: bool,
}

impl Look {
    /// That of a task of which only the `prompt` is known, and its `key` unless that is empty.
    pub fn new(prompt: &[Message], key: &str) -> Self {
        Self { opening: opening_of(prompt), key: (!key.is_empty()).then(|| short([key])), alike: None, noisy: false }
    }
}

/// The look of each group, if it was played.
pub fn looks(round: &Round) -> Vec<Option<Look>> {
    let (mut answers, mut alike, mut noisy) = (HashMap::new(), HashMap::new(), HashSet::new());
    for group in &round.groups {
        for episode in &group.episodes {
            let opening = opening_of(&episode.prompt);
            let mut history = opening;
            for (turn, place) in episode.turns.iter().zip(1..) {
                history = short([&*history.to_string(), &turn.reply.written]);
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
        let Look { opening, key, .. } = Look::new(&episode.prompt, &episode.task_key);
        Look {
            opening,
            key,
            alike: alike.get(&opening).copied().filter(|_| key.is_none()),
            noisy: noisy.contains(&opening),
        }
    };
    round.groups.iter().map(|group| group.episodes.first().map(look)).collect()
}

fn opening_of(prompt: &[Message]) -> u64 {
    let fields: Vec<_> = prompt.iter().filter(|it| !it.fields.is_empty()).map(Message::written_fields).collect();
    short(said(prompt).chain(fields.iter().map(String::as_str)))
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
