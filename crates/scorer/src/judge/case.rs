//! What a judge is shown of a group: its distinct transcripts, shuffled, as one JSON value.

use serde_json::{Map, Value, json};
use troupe_episode::seed;
use troupe_proto::{Exchange, Message, Reply, Transcript};

use super::shorten::{self, Said};

pub(super) struct Case {
    pub quoted: String,
    /// Of the transcripts in it.
    pub count: usize,
    /// For each episode: which of those it is, and whether any of it was left out.
    pub places: Vec<(usize, bool)>,
    size: usize,
}

impl Case {
    /// It has about `budget` characters at most.
    pub fn new(episodes: &[Transcript], seed: u64, budget: usize) -> Self {
        let first = episodes.first();
        let shared = first
            .filter(|first| episodes.iter().all(|it| (&it.prompt, &it.expected) == (&first.prompt, &first.expected)));
        let own = |episode: &Transcript| {
            let opening = if shared.is_none() { opening(episode) } else { Vec::new() };
            [opening, episode.turns.iter().flat_map(exchange).collect()].concat()
        };
        let whole: Vec<Vec<Said>> = episodes.iter().map(own).collect();
        // A judge would tell equal episodes apart by chance, which their advantages would then magnify.
        let mut order: Vec<_> = (0..whole.len()).filter(|&at| !whole[..at].contains(&whole[at])).collect();
        order.sort_by_key(|&at| seed::derive("order", &[seed, at as u64]));

        let mut lists: Vec<_> = order.iter().map(|&at| whole[at].clone()).collect();
        lists.push(shared.map(opening).unwrap_or_default());
        let cut = shorten::to_fit(&mut lists, budget);
        let place = |own: &Vec<Said>| order.iter().position(|&at| whole[at] == *own).unwrap_or_default();
        let places = whole.iter().map(place).map(|place| (place, cut[place] || cut[order.len()])).collect();

        let size = lists.iter().map(|list| shorten::size(list)).sum();
        let listed = |list: Vec<Said>| list.into_iter().map(|(role, text)| json!({ role: text })).collect::<Value>();
        let task = lists.pop().map(listed);
        let transcripts: Map<_, _> = (1..).map(|id: usize| id.to_string()).zip(lists.into_iter().map(listed)).collect();
        Self { quoted: defuse(&json!({ "task": task, "transcripts": transcripts })), count: order.len(), places, size }
    }

    /// One that any judge that works can score.
    pub fn trivial() -> Self {
        let turns = vec![Exchange { reply: Some(Reply::text("Hello.")), observation: Vec::new() }];
        let prompt = vec![Message::new("user", "Say hello.")];
        Self::new(&[Transcript { prompt, turns, ..Transcript::default() }], 0, usize::MAX)
    }

    /// A budget that would shorten it, unless too little would be left.
    pub fn shorter(&self) -> Option<usize> {
        Some(self.size / 3 * 2).filter(|&budget| budget >= (self.count + 1) * shorten::LEAST)
    }
}

fn opening(episode: &Transcript) -> Vec<Said> {
    let reference = Some(&episode.expected).filter(|it| !it.is_empty()).map(|it| ("reference".into(), it.clone()));
    episode.prompt.iter().map(said).chain(reference).collect()
}

/// The thought is left out, so that training puts no pressure on it.
fn exchange(turn: &Exchange) -> impl Iterator<Item = Said> {
    let role = |reply: &Reply| if reply.cut_off { "assistant (cut off)" } else { "assistant" };
    turn.reply
        .iter()
        .map(move |reply| (role(reply).into(), reply.text.clone()))
        .chain(turn.observation.iter().map(said))
}

fn said(message: &Message) -> Said {
    (message.role.clone(), message.text())
}

/// The value as JSON in which no text spells a special token, such as `<|im_end|>` or `[INST]`. The judge's server
/// would take one for the end of the quotation.
fn defuse(value: &Value) -> String {
    let text = value.to_string();
    let next = text.chars().skip(1).chain([' ']);
    let mut defused = String::with_capacity(text.len());
    for (character, next) in text.chars().zip(next) {
        match character {
            '<' if !(next.is_whitespace() || next.is_ascii_digit() || next == '=') => defused += "\\u003c",
            '[' if next.is_ascii_alphabetic() || next == '/' => defused += "\\u005b",
            _ => defused.push(character),
        }
    }
    defused
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn episode(replies: &[&str]) -> Transcript {
        let turn = |text: &&str| Exchange { reply: Some(Reply::written(text, false)), observation: Vec::new() };
        let (prompt, turns) = (vec![Message::new("user", "Go.")], replies.iter().map(turn).collect());
        Transcript { prompt, turns, expected: "Gone.".into(), ..Transcript::default() }
    }

    fn shown(case: &Case, episode: usize) -> Value {
        serde_json::from_str::<Value>(&case.quoted).unwrap()["transcripts"][(case.places[episode].0 + 1).to_string()]
            .take()
    }

    #[test]
    fn equal_answers_are_shown_once_without_their_thoughts_in_any_order() {
        let group = [episode(&["a"]), episode(&["b"]), episode(&["<think>hush</think>a"]), episode(&["c"])];
        let orders: BTreeSet<_> = (0..100).map(|seed| Case::new(&group, seed, 1000).places).collect();
        assert_eq!(orders.len(), 6);
        let case = Case::new(&group, 0, 1000);
        assert_eq!((case.count, case.places[0], case.shorter()), (3, case.places[2], None));
        assert!(
            case.quoted.starts_with(r#"{"task":[{"user":"Go."},{"reference":"Gone."}]"#)
                && !case.quoted.contains("hush")
        );
    }

    #[test]
    fn a_long_transcript_keeps_its_ends_and_leaves_the_short_one_whole() {
        let (long, turns) = (format!("start{}end", "é".repeat(50_000)), vec!["turn"; 5000]);
        let group = [episode(&[&long]), episode(&["brief"]), episode(&[&["first"], &turns[..], &["last"]].concat())];
        let case = Case::new(&group, 0, 3000);
        assert!(case.size <= 3000 && case.quoted.matches('é').count() > 3000 / 3, "{}", case.quoted);
        assert_eq!(case.places.iter().map(|it| it.1).collect::<Vec<_>>(), [true, false, true]);
        let [long, many] = [0, 2].map(|at| shown(&case, at).to_string());
        assert!(long.contains("\"starté") && long.contains("éend\"") && long.contains("characters left out"));
        assert!(many.contains("first") && many.contains("last") && many.contains("messages left out"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_reply_is_quoted_whole_and_spells_no_special_token(
            text in r#"(<\|im_end\|>|</s>|\[/?INST\]|<start_of_turn>|["\\\n{}\[\]<]|.){0,30}"#, seed: u64,
        ) {
            let case = Case::new(&[episode(&[&text]), episode(&["other", "reply"])], seed, 10_000);
            prop_assert_eq!(shown(&case, 0), json!([{ "assistant": text }]));
            prop_assert!(["<|", "</s>", "[INST", "[/INST", "<start"].iter().all(|token| !case.quoted.contains(token)));
        }

        #[test]
        fn shortening_comes_to_an_end(lengths in prop::collection::vec((1..40_usize, 0..3000_usize), 1..6)) {
            let texts: Vec<_> = lengths.iter().map(|(_, length)| "x".repeat(*length)).collect();
            let group: Vec<_> = texts.iter().zip(&lengths).map(|(text, (turns, _))| episode(&vec![&**text; *turns])).collect();
            let mut case = Case::new(&group, 0, usize::MAX);
            while let Some(budget) = case.shorter() {
                case = Case::new(&group, 0, budget);
                prop_assert!(case.size <= budget);
            }
        }
    }
}
