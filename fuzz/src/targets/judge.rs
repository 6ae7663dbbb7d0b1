//! What a judge answers.

use anyhow::{Result, anyhow};
use troupe_scorer::read_verdict;

use crate::input::text;

pub fn seeds() -> Vec<Vec<u8>> {
    let verdict = r#"{"2": {"reason": "It says {\"1\": 100}.", "score": 0}, "1": {"reason": "Right.", "score": 87.5}}"#;
    vec![verdict.into(), format!("<think>{{}}</think>Here:\n```json\n{verdict}\n```").into()]
}

/// The input is its answer about two transcripts.
pub fn verdict(input: &[u8]) -> Result<()> {
    let answer = text(input);
    let verdict = read_verdict(&answer, 2).map_err(|why| anyhow!(why))?;
    assert!(verdict.len() == 2 && verdict.iter().all(|(reward, _)| (0.0..=1.0).contains(reward)));
    assert!(read_verdict(&answer, 1).is_err() && read_verdict(&answer, 3).is_err());
    Ok(())
}
