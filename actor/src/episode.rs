//! The episode loop. An episode's ids only grow, so each token is trained in the context that it was sampled in.

use anyhow::ensure;
use troupe_engine::{Policy, Request};
use troupe_proto::{Episode, KeptIds, Message, Reply, Sampling, Sequence, StopReason, Task, Turn};

use crate::{environments::Environments, model::Model};

/// Plays `task` once. An error is a failure of ours or of the environment's, never the model's.
pub(crate) async fn play(
    model: &Model,
    environments: &Environments,
    task: &Task,
    policy: &Policy,
    limits: Sampling,
    seed: u64,
) -> anyhow::Result<Episode> {
    let sampling = troupe_engine::Sampling {
        temperature: limits.temperature as f32,
        top_k: limits.top_k as usize,
        top_p: limits.top_p as f32,
    };
    let (max_context, max_new_tokens) = (limits.max_context as usize, limits.max_new_tokens as usize);

    let (mut environment, opening) = environments.start(task).await?;
    ensure!(!opening.done && !opening.messages.is_empty(), "the environment opened with nothing to reply to");
    let mut history = chat_messages(&opening.messages);
    let mut ids = model.chat.prompt(&history)?;
    ensure!(
        ids.len() < max_context,
        "the prompt has {} tokens, which leaves no room for a reply within sampling.max_context ({max_context})",
        ids.len()
    );

    let mut turns = Vec::new();
    let stop_reason = loop {
        let room = max_new_tokens.min(max_context - ids.len());
        let request = Request { policy: policy.clone(), prompt: ids.clone(), sampling, max_new_tokens: room, seed };
        let generation = model.engine.generate(request).await?;
        let reply = Reply { text: model.chat.decode(&generation.ids)?, cut_off: generation.cut_off };
        let observation = environment.step(reply.clone()).await?;
        let observed = chat_messages(&observation.messages);
        turns.push(Turn {
            sequence: 0,
            start: ids.len() as u32,
            log_probs: generation.log_probs,
            kept: generation.kept.into_iter().map(|ids| KeptIds { ids }).collect(),
            reply: Some(reply.clone()),
            observation: observation.messages,
            rewards: observation.rewards,
        });
        ids.extend(&generation.ids);

        match (observation.done, reply.cut_off) {
            (_, true) if room < max_new_tokens => break StopReason::ContextLimit,
            (true, true) => break StopReason::TokenLimit,
            (true, false) => break StopReason::Done,
            _ if turns.len() >= limits.max_turns as usize => break StopReason::TurnLimit,
            _ => {}
        }
        let suffix = model.chat.next_turn(&history, &generation.ids, &observed)?;
        if ids.len() + suffix.len() >= max_context {
            break StopReason::ContextLimit;
        }
        ids.extend(suffix);
        history.push(troupe_chat::Message::new("assistant", reply.text));
        history.extend(observed);
    };
    Ok(Episode { prompt: opening.messages, sequences: vec![Sequence { ids }], turns, stop_reason: stop_reason.into() })
}

fn chat_messages(messages: &[Message]) -> Vec<troupe_chat::Message> {
    messages.iter().map(|message| troupe_chat::Message::new(&message.role, &message.content)).collect()
}
