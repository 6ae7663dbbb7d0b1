//! How often the objective's limits took hold. Nothing here has a part in the gradient.

use std::collections::HashMap;

use troupe_settings::{Loss, Objective, Ratio};

use super::reward;

/// A trained token, in one pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Token {
    /// Its episode's place in the step.
    pub place: usize,
    pub advantage: f32,
    /// Of the policy now to the policy when the step began.
    pub log_ratio: f32,
}

/// The share of `tokens` whose ratio the loss clipped, as TRL counts it. NaN if there are none.
pub(super) fn clipped_share(objective: &Objective, tokens: &[Token]) -> f64 {
    let mut episodes = HashMap::<_, (f64, f64)>::new();
    if objective.ratio == Ratio::Episode {
        for token in tokens {
            let (sum, count) = episodes.entry(token.place).or_default();
            (*sum, *count) = (*sum + f64::from(token.log_ratio), *count + 1.0);
        }
    }
    let (low, high) = match objective.loss {
        Loss::Cispo => (0.0, objective.cispo_cap),
        _ => (1.0 - objective.epsilon_low, 1.0 + objective.epsilon_high),
    };
    let is_clipped = |token: &Token| {
        let ratio = episodes.get(&token.place).map_or(token.log_ratio.into(), |(sum, count)| sum / count).exp();
        f64::from(ratio < low && token.advantage < 0.0 || ratio > high && token.advantage > 0.0)
    };
    reward::mean(tokens.iter().map(is_clipped)).unwrap_or(f64::NAN)
}

/// The share of tokens whose sampler weight was capped, from their log-ratios of the learner to the sampler.
/// NaN if there are none.
pub(crate) fn capped_share(objective: &Objective, log_ratios: impl IntoIterator<Item = f64>) -> f64 {
    let cap = objective.sampler_weight_cap;
    reward::mean(log_ratios.into_iter().map(|gap| f64::from(cap > 0.0 && gap.exp() > cap))).unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_clipped_only_on_the_side_that_its_advantage_pushes_it_to() {
        let tokens = [(0, 1.0, 2.0), (0, 1.0, 0.5), (0, 1.0, 1.1), (1, -1.0, 2.0), (1, -1.0, 0.1), (2, 0.0, 9.0)]
            .map(|(place, advantage, ratio)| Token { place, advantage, log_ratio: f32::ln(ratio) });
        let objective = Objective { epsilon_low: 0.2, epsilon_high: 0.2, cispo_cap: 1.05, ..Objective::default() };
        let share = |loss, ratio, tokens| clipped_share(&Objective { loss, ratio, ..objective.clone() }, tokens);
        assert_eq!(share(Loss::Dapo, Ratio::Token, &tokens[..]), 2.0 / 6.0);
        // The episodes' ratios are 1.03 and 0.45.
        assert_eq!(share(Loss::Dapo, Ratio::Episode, &tokens[..5]), 2.0 / 5.0);
        assert_eq!(share(Loss::Dapo, Ratio::Episode, &tokens[..3]), 0.0);
        assert_eq!(share(Loss::Cispo, Ratio::Token, &tokens[..3]), 2.0 / 3.0);
        assert_eq!(share(Loss::Cispo, Ratio::Token, &tokens[3..]), 0.0);
        assert!(share(Loss::Dapo, Ratio::Token, &[]).is_nan());
    }

    #[test]
    fn nothing_is_capped_when_the_correction_is_off() {
        let share = |sampler_weight_cap| {
            capped_share(&Objective { sampler_weight_cap, ..Objective::default() }, [0.1, 1.9, 2.1, 1.0].map(f64::ln))
        };
        assert_eq!((share(2.0), share(0.0)), (0.25, 0.0));
    }
}
