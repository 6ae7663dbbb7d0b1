//! How much of an adapter's training is left once it is merged and rounded.

use std::{fmt, path::Path};

use serde::Deserialize;
use tch::{Device, Kind, Tensor};
use troupe_chat::{Chat, Message};
use troupe_model::{ModelError, WeightSource, merge::Merge};
use troupe_torch::{Adapter, PrefixTree, Transformer, common_prefix};

const LEAST_KEPT: f64 = 0.95;
const LEAST_CLOSER: f64 = 10.0;
/// The adapter shifts its own replies most, so other text may lose this many times the share that they do.
const MARGIN: f64 = 10.0;

/// Episodes are added until they have this many distinct tokens, or this many of replies.
const TOKENS: usize = 1024;
const PLACES: usize = 128;
const PLACES_IN_A_REPLY: usize = 32;
/// For an adapter that has left its run's transcripts behind.
const STAND_INS: [[&str; 2]; 4] = [
    ["What is 17 + 26? Explain briefly.", "17 + 26 = 43, since 17 + 20 is 37 and 6 more make 43."],
    ["My parcel has not arrived. What should I do?", "I am sorry to hear that. Please send me your order number."],
    ["Write a Python function that reverses a string.", "def reverse(text):\n    return text[::-1]"],
    ["Is Oslo north of Rome? Reply in JSON.", "{\"answer\": \"yes\", \"reason\": \"Oslo is in Norway.\"}"],
];

/// A merged model beside its adapter, over the next tokens of some replies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Survival {
    /// The share of the adapter's shift in log-probabilities that it has, with each token weighted by how likely it is.
    kept: f64,
    /// The KL divergence from the adapter to the base model, and to it.
    divergences: [f64; 2],
}

impl Survival {
    pub fn suffices(&self) -> bool {
        self.kept >= LEAST_KEPT && self.divergences[0] >= LEAST_CLOSER * self.divergences[1]
    }

    /// Whether a finer precision of the same size is not worth trying.
    pub fn is_ample(&self) -> bool {
        self.suffices() && self.divergences[0] >= MARGIN * LEAST_CLOSER * self.divergences[1]
    }
}

impl fmt::Display for Survival {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kept, [base, merged]) = (100.0 * self.kept, self.divergences);
        write!(
            out,
            "keeps {kept:.1}% of the shift in log-probabilities; its KL from the adapter is {merged:.1e}, and the base's {base:.1e}"
        )
    }
}

/// What the base model and the adapter make of some replies.
pub(super) struct Yardstick {
    tree: PrefixTree,
    nodes: Vec<usize>,
    base: Tensor,
    trained: Tensor,
}

impl Yardstick {
    /// From the last episodes of the run in `folder`.
    pub fn new(merge: &Merge, chat: &Chat, folder: &Path) -> anyhow::Result<Self> {
        let stand_ins = STAND_INS.map(|[prompt, reply]| (vec![Message::new("user", prompt)], reply.to_owned()));
        let (mut sequences, mut places, mut tokens) = (Vec::<Vec<u32>>::new(), Vec::new(), 0);
        let stored = openings(folder);
        for (prompt, reply) in if stored.is_empty() { stand_ins.into() } else { stored } {
            let mut ids = chat.prompt(&prompt, &[])?;
            let first = ids.len().saturating_sub(1);
            ids.extend(chat.encode(&reply)?.into_iter().take(PLACES_IN_A_REPLY));
            tokens += ids.len() - sequences.iter().map(|other| common_prefix(other, &ids)).max().unwrap_or(0);
            places.extend((first..ids.len()).map(|position| (sequences.len(), position)));
            sequences.push(ids);
            if tokens >= TOKENS || places.len() >= PLACES {
                break;
            }
        }
        let tree = PrefixTree::new(&Vec::from_iter(sequences.iter().map(Vec::as_slice)));
        let nodes: Vec<_> = places.into_iter().map(|(sequence, position)| tree.node(sequence, position)).collect();
        let adapter = Adapter::new(merge.layout.clone(), merge.values, Device::Cpu);
        let [base, trained] =
            [None, Some(&adapter)].map(|adapter| log_probs(merge.checkpoint, (&tree, &nodes), adapter));
        Ok(Self { base: base?, trained: trained?, tree, nodes })
    }

    /// Whether the adapter changes anything.
    pub fn has_shift(&self) -> bool {
        !self.base.equal(&self.trained)
    }

    pub fn measure(&self, merge: &Merge) -> Result<Survival, ModelError> {
        let (Self { base, trained, .. }, merged) = (self, log_probs(merge, (&self.tree, &self.nodes), None)?);
        let mean = |values: Tensor| values.sum(Kind::Double).double_value(&[]) / self.nodes.len() as f64;
        let weighted = base.exp() * (trained - base);
        let kept = mean(&weighted * (&merged - base)) / mean(&weighted * (trained - base));
        Ok(Survival {
            kept,
            divergences: [base, &merged].map(|other| mean(trained.exp() * (trained - other)).max(0.0)),
        })
    }
}

fn log_probs(
    source: &dyn WeightSource,
    at: (&PrefixTree, &[usize]),
    adapter: Option<&Adapter>,
) -> Result<Tensor, ModelError> {
    Ok(Transformer::logits_by_block(source, at, adapter)?.log_softmax(-1, Kind::Double))
}

/// The prompt and first reply of the run's last episodes, with those of different groups first.
fn openings(folder: &Path) -> Vec<(Vec<Message>, String)> {
    #[derive(Deserialize)]
    struct Line {
        episode: usize,
        prompt: Vec<Said>,
        turns: Vec<Turn>,
    }
    #[derive(Deserialize)]
    struct Said {
        role: String,
        content: String,
        #[serde(flatten)]
        fields: serde_json::Map<String, serde_json::Value>,
    }
    #[derive(Deserialize)]
    struct Turn {
        reply: String,
    }
    let texts = troupe_run::transcript::latest(folder);
    let mut lines: Vec<Line> = texts.iter().flat_map(|text| text.lines()).flat_map(serde_json::from_str).collect();
    lines.sort_by_key(|line| line.episode);
    let opening = |Line { prompt, turns, .. }| {
        let prompt =
            prompt.into_iter().map(|Said { role, content, fields }| Message { role, content, fields }).collect();
        Some((prompt, turns.into_iter().next()?.reply))
    };
    lines.into_iter().filter_map(opening).collect()
}
