//! Asks `draw` of `vocabulary.cu` for tokens, and reads its answers.

use troupe_engine::{Choice, Draw};

use super::CudaBackend;
use crate::{Grid, Result, launch::vocabulary_threads};

/// Of that kernel's `Choice`.
const CHOICE_WORDS: usize = 7;
/// Of an answer, before the ids that it kept.
pub(super) const ANSWER_WORDS: usize = 3;

impl CudaBackend {
    /// For up to [`super::MAX_SEQUENCES`] choices.
    pub(super) fn draw_some(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>> {
        let sent = self.send(|scratch| &mut scratch.choices, &encode(vocab, choices))?;
        let kept = choices.iter().filter(|choice| choice.sampling.truncates()).map(|choice| choice.sampling.limit());
        let answer_words = ANSWER_WORDS + kept.max().unwrap_or(0);
        let (stream, answers) = (&self.main.stream, self.scratch.answers);
        let words =
            [answers, answer_words as u64, self.scratch.logits, self.main.logit_stride() as u64, vocab as u64, sent];
        stream.launch("draw", Grid(choices.len(), 1, vocabulary_threads(vocab)), &words)?;

        let answers: Vec<u32> = self.staging.read(stream, answers, choices.len() * answer_words)?;
        let decode = |(choice, answer): (&Choice, &[u32])| {
            let kept = answer[ANSWER_WORDS..].iter().take(answer[2] as usize).copied();
            let kept = choice.sampling.truncates().then(|| kept.collect());
            ((answer[0] as usize) < vocab).then_some(Draw { id: answer[0], log_prob: f32::from_bits(answer[1]), kept })
        };
        Ok(choices.iter().zip(answers.chunks(answer_words)).map(decode).collect())
    }
}

/// The choices, and then their masks. Episodes of a group are often at the same place in a grammar, so each distinct
/// mask is sent once. Neighbours alone are compared, since hashing a mask costs more than sending it.
fn encode(vocab: usize, choices: &[Choice]) -> Vec<i32> {
    let mut words = vec![0; CHOICE_WORDS * choices.len()];
    let mut last: Option<(&[u32], usize)> = None;
    for (index, &Choice { row, sampling, uniform, mask }) in choices.iter().enumerate() {
        let place = mask.map_or(0, |mask| {
            let place = last.filter(|&(other, _)| other == mask).map_or(words.len(), |(_, place)| place);
            if place == words.len() {
                words.extend_from_slice(bytemuck::cast_slice(mask));
                words.resize(place + vocab.div_ceil(32), 0);
            }
            last.insert((mask, place)).1
        });
        let limit = match sampling.truncates() {
            true => sampling.limit() as i32,
            false => -i32::from(sampling.temperature == 0.0),
        };
        let numbers = [sampling.sharpness(), sampling.top_p, uniform as f32].map(|number| number.to_bits() as i32);
        let choice = [&[row as i32, place as i32, limit, i32::from(sampling.top_k > 0)][..], &numbers].concat();
        words[CHOICE_WORDS * index..][..CHOICE_WORDS].copy_from_slice(&choice);
    }
    words
}
