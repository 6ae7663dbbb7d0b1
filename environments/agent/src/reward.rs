//! The last line of a program's output.

use serde_json::Value;
use troupe_environment::EnvError;
use troupe_rows::{literal, quote};

use crate::program::{Ending, Rewards};

/// The name of a reward that has none.
pub const PLAIN: &str = "reward";

/// A number, or an object of them, in JSON or as Python prints it. A truth value is 1 or 0, and `null` is missing.
pub fn read(line: &str) -> Option<Rewards> {
    let line = line.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
    if !line.starts_with('{') {
        let truth = || line.to_ascii_lowercase().parse::<bool>().ok().map(f64::from);
        let number = line.parse().ok().or_else(truth).filter(|number: &f64| number.is_finite())?;
        return Some([(PLAIN.into(), number)].into());
    }
    let named: serde_json::Map<_, _> = serde_json::from_str(&literal::to_json(line)?).ok()?;
    let reward = |(name, value): (String, Value)| Some((name, value.as_f64().or(value.as_bool().map(f64::from))?));
    named.into_iter().filter(|(_, value)| !value.is_null()).map(reward).collect()
}

/// What a run expects a program to print.
#[derive(Clone)]
pub struct Expected {
    /// `env.options.rewards`.
    pub names: Option<Vec<String>>,
    pub has_scorers: bool,
}

impl Expected {
    /// The ending of a program that exited well, having written `output`.
    pub fn ending(&self, output: &str) -> Result<Ending, EnvError> {
        let line = output.trim_end().rsplit(['\n', '\r']).next().unwrap_or_default();
        let refuse = |problem: String| Err(EnvError::Refused(format!("env.options.rewards: {problem}")));
        let mut rewards = match (self.names.as_deref(), read(line).filter(|it| !it.is_empty() || self.has_scorers)) {
            (Some([]), _) => return Ok(Ending::Earned(Rewards::new())),
            (None, None) if self.has_scorers => return Ok(Ending::Earned(Rewards::new())),
            // It may as well be the agent's answer to a sum.
            (None, Some(rewards)) if self.has_scorers => {
                return refuse(format!(
                    "the agent's last line, {}, may be a reward. Set this to {:?} to add it to the scorers', or to [] \
                     to ignore it",
                    quote(line),
                    Vec::from_iter(rewards.keys())
                ));
            }
            (_, None) => {
                let seen = if line.is_empty() {
                    "it printed nothing".into()
                } else {
                    format!("its last line is {}", quote(line))
                };
                let rule = "That line must be a number, or an object of numbers";
                return Ok(Ending::Died(format!("ended with no reward, as {seen}. {rule}")));
            }
            (_, Some(rewards)) => rewards,
        };
        if let Some([only]) = self.names.as_deref()
            && let Some(reward) = rewards.remove(PLAIN)
        {
            rewards.insert(only.clone(), reward);
        }
        match rewards.keys().find(|name| self.names.as_ref().is_some_and(|names| !names.contains(name))) {
            Some(name) => refuse(format!("the agent printed the reward `{name}`, which is not listed here")),
            None => Ok(Ending::Earned(rewards)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_reward_is_read_as_any_language_prints_it_and_nothing_else_is() {
        for (line, reward) in
            [("1", 1.0), (" -0.5\r", -0.5), ("1e-05", 1e-5), (".5", 0.5), ("True", 1.0), ("false", 0.0)]
        {
            assert_eq!(read(line), Some([(PLAIN.into(), reward)].into()), "{line}");
        }
        for line in [r#"{"a": true, "b": 0.5, "c": null}"#, "{'a': True, 'b': np.float64(0.5), 'c': None}"] {
            assert_eq!(read(line), Some([("a".into(), 1.0), ("b".into(), 0.5)].into()), "{line}");
        }
        for line in
            ["", "nan", "inf", "1e999", "None", "0,5", "reward: 1", "[1]", r#"{"a": "1"}"#, r#"{"a": {"b": 1}}"#]
        {
            assert_eq!(read(line), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_rewards_survive_being_printed_after_other_output(
            rewards in prop::collection::btree_map(".{0,8}", -1e300..1e300, 1..4), before in "(?s).{0,40}",
        ) {
            let output = format!("{before}\n{}\r\n\n", serde_json::json!(rewards));
            let ending = Expected { names: None, has_scorers: false }.ending(&output).unwrap();
            prop_assert!(matches!(ending, Ending::Earned(earned) if earned == rewards));
        }
    }
}
