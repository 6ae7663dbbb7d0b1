//! One episode: a pass a turn, each checked by the interpreter and paid for at once.

use std::sync::Arc;

use strum::VariantArray;
use troupe_environment::{EnvError, Episode, Rng};
use troupe_proto::{Baseline, Observation, Reply, ReplyForm};

use crate::{ir::Program, passes::Pass, problem::Problem};

const SAVED: &str = "saved";
const IDLE: &str = "idle";
const FORMAT: &str = "format";
pub(crate) const REWARDS: [&str; 3] = [SAVED, IDLE, FORMAT];

const IDLE_PENALTY: f64 = 0.03;
const FORMAT_PENALTY: f64 = 0.1;

const INSTRUCTIONS: &str = "\
Lower the program's cost before your turns run out. Each turn, reply with the name of one pass.
fold: computes operations on literals, and identities
cse: turns a repeated expression into a copy
prop: replaces variables by the constants or variables they copy
branch: settles constant branches, removes unreachable code
dce: removes unused values
One pass makes work for another. A pass that changes nothing is penalized.";

pub(crate) struct Compilation {
    problem: Arc<Problem>,
    program: Program,
    /// The passes that would change the program, in pipeline order, each with its result.
    ready: Vec<(Pass, Program)>,
    turns_left: u32,
    /// Whether observations name the ready passes, in place of listing the program again.
    hinted: bool,
}

impl Compilation {
    pub fn start(problem: Arc<Problem>, turns: u32, hinted: bool) -> (Self, Observation) {
        let program = problem.program.clone();
        let episode = Self { ready: ready(&program), program, problem, turns_left: turns, hinted };
        let task = format!("{}{}", episode.program, episode.status());
        (episode, Observation::say("system", INSTRUCTIONS).then("user", task).with_form(form()))
    }

    /// Replaces the program, if `pass` has kept its meaning.
    pub fn adopt(&mut self, pass: Pass, optimized: Program) -> Result<(), EnvError> {
        let blame = |cause| EnvError::Failed(format!("the pass `{pass}` {cause}, given:\n{}", self.program));
        self.problem.verify(&optimized).map_err(blame)?;
        self.ready = ready(&optimized);
        self.program = optimized;
        Ok(())
    }

    /// The share of the removable cost that is gone.
    fn progress(&self) -> f64 {
        let left = self.program.cost().saturating_sub(self.problem.target);
        1.0 - f64::from(left) / f64::from(self.problem.room())
    }

    fn is_solved(&self) -> bool {
        self.program.cost() <= self.problem.target
    }

    fn status(&self) -> String {
        let status = format!("Cost {}. Turns left: {}.", self.program.cost(), self.turns_left);
        if self.hinted { format!("{status} Ready: {}", names(self.ready.iter().map(|(pass, _)| pass))) } else { status }
    }

    /// `observation` with the metrics, and with every reward present, since an absent one would not count as 0.
    fn scored(&self, observation: Observation) -> Observation {
        let observation = REWARDS.iter().fold(observation, |observation, name| observation.reward(name, 0.0));
        observation
            .metric("cost_ratio", f64::from(self.program.cost()) / f64::from(self.problem.program.cost()))
            .metric("solved", self.is_solved().into())
    }

    /// Says `news` and asks for the next pass, unless the episode is over.
    fn answer(&self, news: &str) -> Observation {
        let over = self.turns_left == 0 || self.is_solved() || self.ready.is_empty();
        self.scored(if over {
            Observation::end().then("user", format!("{news}Final cost {}.", self.program.cost()))
        } else {
            Observation::say("user", format!("{news}{}", self.status())).with_form(form())
        })
    }

    /// Follows the pipeline, skipping what has no work, and spends the last turn on the largest saving.
    /// All of that follows from the listing.
    fn heuristic(&self) -> Option<Pass> {
        let mut ready = self.ready.iter();
        let choice = if self.turns_left == 1 { ready.min_by_key(|(_, result)| result.cost()) } else { ready.next() };
        choice.map(|(pass, _)| *pass)
    }
}

#[tonic::async_trait]
impl Episode for Compilation {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.turns_left = self.turns_left.saturating_sub(1);
        let Some(pass) = chosen(&reply) else {
            let feedback = format!("Reply with just one of: {}.\n", names(Pass::VARIANTS));
            return Ok(self.answer(&feedback).reward(FORMAT, -FORMAT_PENALTY).malformed());
        };
        let Some((_, optimized)) = self.ready.iter().find(|(ready, _)| *ready == pass) else {
            return Ok(self.answer("No change. ").reward(IDLE, -IDLE_PENALTY));
        };
        let before = self.progress();
        self.adopt(pass, optimized.clone())?;
        let listing = if self.hinted { String::new() } else { self.program.to_string() };
        Ok(self.answer(&listing).reward(SAVED, self.progress() - before))
    }

    /// Unplayed turns count as idle ones, so that being cut off never beats playing on.
    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(self.scored(Observation::end()).reward(IDLE, -IDLE_PENALTY * f64::from(self.turns_left)))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let pass = match policy {
            Baseline::Random => Some(*rng.pick(Pass::VARIANTS)),
            Baseline::Heuristic => self.heuristic(),
            Baseline::Unspecified => None,
        };
        pass.map(|pass| Reply::text(pass.to_string()))
    }
}

fn ready(program: &Program) -> Vec<(Pass, Program)> {
    Pass::VARIANTS.iter().map(|&pass| (pass, pass.apply(program))).filter(|(_, result)| result != program).collect()
}

/// The pass that `reply` names. Case, quotes and a full stop are forgiven, and other words are not.
fn chosen(reply: &Reply) -> Option<Pass> {
    let word = reply.text.trim_matches(|c: char| c.is_whitespace() || "\"'`*.".contains(c));
    Pass::VARIANTS.iter().copied().find(|pass| !reply.cut_off && word.eq_ignore_ascii_case(&pass.to_string()))
}

fn names<'a>(passes: impl IntoIterator<Item = &'a Pass>) -> String {
    passes.into_iter().map(Pass::to_string).collect::<Vec<_>>().join(", ")
}

fn form() -> ReplyForm {
    ReplyForm::choices(Pass::VARIANTS.iter().map(Pass::to_string))
}
