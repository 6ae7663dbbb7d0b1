//! Conversations as supervised steps. Each is tokenized when its step comes, since tokens take far more memory.

use anyhow::bail;
use tracing::warn;
use troupe_actor::Dictation;
use troupe_chat::Chat;
use troupe_environment::Rng;
use troupe_episode::{Sequence, seed};
use troupe_input::InputError;
use troupe_proto::{Observation, Sampling};
use troupe_settings::Settings;

use crate::Conversation;

/// The steps of a warm start.
pub struct Course<'a> {
    /// Those that have something to learn.
    pub conversations: Vec<&'a Conversation>,
    /// In one pass over them.
    pub trained_tokens: usize,
    chat: &'a Chat,
    settings: &'a Settings,
    sampling: Sampling,
}

impl<'a> Course<'a> {
    /// Reads each of `conversations`, so that none can stop the run later. An error of `proceed` stops that.
    pub fn new(
        conversations: &'a [Conversation],
        chat: &'a Chat,
        settings: &'a Settings,
        proceed: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let [sampling, _] = troupe_actor::sampling(settings);
        let mut course = Self { conversations: Vec::new(), trained_tokens: 0, chat, settings, sampling };
        let (mut shortened, mut longest) = (Vec::new(), 0);
        for conversation in conversations {
            proceed()?;
            let (sequences, replies) = course.dictate(conversation)?;
            shortened.extend((replies.len() < conversation.turns.len()).then_some(&conversation.place));
            longest = replies.into_iter().fold(longest, usize::max);
            let tokens: usize = sequences.iter().map(|sequence| sequence.draws.len()).sum();
            course.conversations.extend((tokens > 0).then_some(conversation));
            course.trained_tokens += tokens;
        }
        let limit = format!("sampling.max_context ({}) or sampling.max_observation_tokens", sampling.max_context);
        match (shortened.first(), course.conversations.is_empty()) {
            (Some(first), true) => {
                bail!(InputError(format!("warm_start: no reply fits {limit}, such as that of {first}")))
            }
            (None, true) => bail!(InputError::new("warm_start: every reply is malformed, or has a `weight` of 0")),
            (Some(first), false) => warn!(
                "{} of {} conversations pass {limit}, and their replies from there on are left out; the first is {first}",
                shortened.len(),
                conversations.len()
            ),
            (None, false) => {}
        }
        if longest > sampling.max_new_tokens as usize && (settings.train.steps > 0 || settings.eval.every > 0) {
            warn!(
                "the warm start teaches replies of up to {longest} tokens, and sampling.max_new_tokens cuts them off at {}",
                sampling.max_new_tokens
            );
        }
        Ok(course)
    }

    /// How many steps there are.
    pub fn steps(&self) -> u64 {
        self.steps_an_epoch() * u64::from(self.settings.warm_start.epochs)
    }

    /// The sequences and the learning rate of the step that follows `done` others.
    pub fn step(&self, done: u64) -> anyhow::Result<(Vec<Sequence>, f64)> {
        let (settings, mut order) = (&self.settings.warm_start, self.conversations.clone());
        let (epoch, place) = (done / self.steps_an_epoch(), done % self.steps_an_epoch());
        Rng::new(seed::derive("warm epoch", &[self.settings.seed, epoch])).shuffle(&mut order);
        let mut sequences = Vec::new();
        for conversation in order.chunks(settings.batch_size as usize).nth(place as usize).unwrap_or_default() {
            sequences.extend(self.dictate(conversation)?.0);
        }
        Ok((sequences, settings.learning_rate * (1.0 - done as f64 / self.steps() as f64)))
    }

    fn steps_an_epoch(&self) -> u64 {
        (self.conversations.len() as u64).div_ceil(self.settings.warm_start.batch_size.into())
    }

    /// Its sequences, and the length of each reply that there is room for.
    fn dictate(&self, conversation: &Conversation) -> Result<(Vec<Sequence>, Vec<usize>), InputError> {
        let Conversation { prompt, tools, turns, place, .. } = conversation;
        let mut observation = Observation { messages: prompt.clone(), tools: tools.clone(), ..Observation::default() };
        let (mut dictation, mut lengths) = (Dictation::new(self.chat, &self.sampling), Vec::new());
        for turn in turns {
            let length = dictation.reply(&observation, (&turn.text, &turn.calls), turn.is_trained);
            let Some(length) = length.map_err(|error| InputError(format!("{place}: {error:#}")))? else { break };
            lengths.push(length);
            observation = Observation { messages: turn.observation.clone(), ..Observation::default() };
        }
        Ok((dictation.sequences, lengths))
    }
}
