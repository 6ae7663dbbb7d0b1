//! The turns of one episode.

use troupe_environment::{EnvError, Episode, Rng};
use troupe_proto::{Baseline, Observation, Reply};

use crate::{
    baseline::Transcript,
    call,
    case::Case,
    desk::Desk,
    grade::{self, MALFORMED, PENALTY},
    text,
    tools::Tool,
};

/// The agent's time on one case.
pub(crate) struct Shift {
    desk: Desk,
    transcript: Transcript,
    turns_left: u32,
}

impl Shift {
    pub fn start(case: Case, max_turns: u32) -> (Self, Observation) {
        let task = text::task(&case);
        let desk = Desk::new(case);
        let opening = Observation::say("system", text::instructions(&desk.case))
            .then("user", &task)
            .with_form(desk.menu().form());
        (Self { desk, transcript: Transcript { task, results: Vec::new() }, turns_left: max_turns }, opening)
    }

    /// Answers a turn with `message`, unless it was the last.
    fn answer(&mut self, message: String) -> Observation {
        self.turns_left = self.turns_left.saturating_sub(1);
        if self.turns_left == 0 || self.desk.last(Tool::Submit).is_some() {
            return grade::settle(&self.desk).then("user", message);
        }
        // The role is `user` because not every chat template has one for tools.
        Observation::say("user", message).with_form(self.desk.menu().form())
    }
}

#[tonic::async_trait]
impl Episode for Shift {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        let calls = match self.desk.menu().read(&reply) {
            Ok(calls) => calls,
            Err(feedback) => return Ok(self.answer(feedback).reward(PENALTY, MALFORMED).malformed()),
        };
        let read = self.desk.read.clone();
        let mut results = Vec::new();
        for call in calls {
            let result = self.desk.run(&call, &read);
            let submitted = call.tool == Tool::Submit;
            results.push(result.clone());
            self.transcript.results.push((call, result));
            if submitted {
                break;
            }
        }
        Ok(self.answer(results.join("\n")))
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(grade::settle(&self.desk))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let calls = match policy {
            Baseline::Random => vec![self.desk.menu().random_call(rng)],
            Baseline::Heuristic => self.transcript.next_calls(),
            Baseline::Unspecified => return None,
        };
        Some(call::reply(&calls))
    }
}
