//! From a run's settings to how its model samples.

use troupe_proto::Sampling;
use troupe_settings::{History, Settings};

/// For steps, and for evaluations.
pub fn sampling(settings: &Settings) -> [Sampling; 2] {
    let Settings { sampling, eval, .. } = settings;
    let train = Sampling {
        temperature: sampling.temperature,
        top_k: sampling.top_k,
        top_p: sampling.top_p,
        max_new_tokens: sampling.max_new_tokens,
        max_turns: sampling.max_turns,
        max_context: sampling.max_context.unwrap_or(u32::MAX),
        max_observation_tokens: sampling.max_observation_tokens,
        history: if let History::Last(turns) = sampling.history { Some(turns) } else { None },
        constrained: sampling.constrained,
        thinking_budget: sampling.thinking_budget,
    };
    let eval = Sampling {
        temperature: eval.temperature.unwrap_or(0.0),
        top_k: eval.top_k.unwrap_or(train.top_k),
        top_p: eval.top_p.unwrap_or(train.top_p),
        max_new_tokens: eval.max_new_tokens.unwrap_or(train.max_new_tokens),
        max_turns: eval.max_turns.unwrap_or(train.max_turns),
        constrained: eval.constrained.unwrap_or(train.constrained),
        // A budget that left room for the answer in training must still do so.
        thinking_budget: (train.thinking_budget).filter(|&budget| {
            budget >= train.max_new_tokens || eval.max_new_tokens.is_none_or(|most| budget <= most / 4 * 3)
        }),
        ..train
    };
    [train, eval]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_evaluation_is_greedy_and_keeps_room_for_an_answer() {
        let mut settings = Settings::default();
        (settings.sampling.max_new_tokens, settings.sampling.thinking_budget) = (100, Some(60));
        let mut with = |most| {
            settings.eval.max_new_tokens = most;
            sampling(&settings).map(|sampling| (sampling.temperature, sampling.thinking_budget))
        };
        assert_eq!(with(None), [(1.0, Some(60)), (0.0, Some(60))]);
        assert_eq!(with(Some(64))[1], (0.0, None));
    }
}
