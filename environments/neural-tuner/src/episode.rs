//! One episode: the opening, each tool's answer, and the submission.

use troupe_environment::{EnvError, Episode, Rng};
use troupe_proto::{Baseline, Observation, Reply, ReplyForm};

use crate::{
    options::Options,
    plan::{Cost, Level, PRECISIONS, PRUNINGS, Setting},
    policy,
    problem::{Band, Brief, Difficulty, Hidden, PROFILE_ERROR},
    score::{FORMAT, FORMAT_PENALTY, Grade, REWARDS, WASTE, WASTE_PENALTY},
    tools::{self, Call},
};

const INSTRUCTIONS: &str = "Shrink the network to meet its limits. Profile a layer, then quantize or prune it. \
    Call one tool a turn. The last turn submits.";

/// All that the agent has been shown, and so all that a baseline may use.
pub(crate) struct Seen {
    pub brief: Brief,
    pub plan: Vec<Setting>,
    /// The most that each profiled layer's sensitivity can be, going by its profile.
    pub ceilings: Vec<Option<i64>>,
    /// The last plan whose loss is known, and that loss.
    pub measured: (Vec<Setting>, i64),
    pub benchmarks_left: u32,
    pub turns_left: u32,
}

pub(crate) struct Tuning {
    seen: Seen,
    hidden: Hidden,
    /// Whether each layer had been profiled when it was last changed.
    informed: Vec<bool>,
    turns: u32,
    benchmarks: u32,
}

impl Tuning {
    pub fn new(brief: Brief, hidden: Hidden, options: &Options) -> Self {
        let (count, benchmarks) = (brief.layers.len(), options.benchmarks);
        // By default there is time to profile, quantize and prune every layer, use every benchmark and submit.
        let turns = options.max_turns.unwrap_or(3 * count as u32 + benchmarks + 1);
        let plan = vec![Setting::UNTOUCHED; count];
        let seen = Seen {
            brief,
            measured: (plan.clone(), 0),
            plan,
            ceilings: vec![None; count],
            benchmarks_left: benchmarks,
            turns_left: turns,
        };
        Self { seen, hidden, informed: vec![false; count], turns, benchmarks }
    }

    pub fn opening(&self, hint: &str) -> Observation {
        let Brief { difficulty, layers, limits } = &self.seen.brief;
        let mut lines: Vec<_> = layers.iter().map(|it| format!("{}: {} ms, {} MB", it.name, it.ms, it.mb)).collect();
        lines.push(format!("Limits: {} ms, {} MB, accuracy loss {}.", limits.ms(), limits.mb(), limits.points()));
        lines.push(format!("Turns: {}. Benchmarks: {}.", self.turns, self.benchmarks));
        if *difficulty != Difficulty::Easy {
            lines.push(
                "Once within the limits, faster and smaller is better. Each setting's ms factor, MB factor and harm:"
                    .into(),
            );
            lines.extend([factors("quantize", &PRECISIONS[1..]), factors("prune", &PRUNINGS[1..])]);
            lines.push("A layer loses its sensitivity times the sum of its two harms.".into());
        }
        lines.extend((!hint.is_empty()).then(|| format!("Hint: {hint}")));
        let opening = Observation::say("system", INSTRUCTIONS).then("user", lines.join("\n"));
        Observation { tools: tools::schemas(layers), ..opening }.with_form(ReplyForm::tool_call())
    }

    fn cost(&self) -> Cost {
        Cost::of(&self.seen.brief.layers, &self.hidden.sensitivities, &self.seen.plan)
    }

    fn profile(&mut self, at: usize) -> Observation {
        let (name, truth) = (self.seen.brief.layers[at].name, self.hidden.sensitivities[at]);
        let reading = |value: i64| format!("{name} has sensitivity {}", value as f64 / 1000.0);
        let (text, ceiling) = match self.seen.brief.difficulty {
            Difficulty::Easy => {
                let band = Band::of(truth);
                (format!("{name} is {}: quantize {name} to {}.", band.name, band.advice.name), band.most)
            }
            Difficulty::Medium => (format!("{}.", reading(truth)), truth),
            Difficulty::Hard => {
                let estimate = self.hidden.estimates[at];
                let ceiling = estimate * 100 / (100 - PROFILE_ERROR);
                (format!("{}, within {PROFILE_ERROR}%.", reading(estimate)), ceiling)
            }
        };
        let repeated = self.seen.ceilings[at].replace(ceiling).is_some();
        self.answer(text, repeated)
    }

    fn set(&mut self, at: usize, setting: Setting) -> Observation {
        let Seen { brief, plan, ceilings, .. } = &mut self.seen;
        let unchanged = std::mem::replace(&mut plan[at], setting) == setting;
        if !unchanged {
            self.informed[at] = ceilings[at].is_some();
        }
        let mut text = format!("{} is {}", brief.layers[at].name, setting.precision.name);
        if setting.pruning != Setting::UNTOUCHED.pruning {
            text += &format!(", pruned {}", setting.pruning.name);
        }
        text.push('.');
        let unprofiled = brief.layers.iter().zip(ceilings).filter(|(_, ceiling)| ceiling.is_none());
        let unprofiled: Vec<_> = unprofiled.map(|(layer, _)| layer.name).collect();
        if brief.difficulty == Difficulty::Easy && !unprofiled.is_empty() {
            text += &format!(" Left to profile: {}.", unprofiled.join(", "));
        }
        self.answer(text, unchanged)
    }

    fn benchmark(&mut self) -> Observation {
        let Some(left) = self.seen.benchmarks_left.checked_sub(1) else {
            return self.answer("No benchmarks left.".into(), true);
        };
        let known = self.seen.measured.0 == self.seen.plan;
        self.seen.measured = (self.seen.plan.clone(), self.cost().loss);
        self.seen.benchmarks_left = left;
        self.answer(format!("{} Benchmarks left: {left}.", self.report()), known)
    }

    fn report(&self) -> String {
        let (cost, limits) = (self.cost(), self.seen.brief.limits);
        let verdict = |value: i64, limit: i64| if value <= limit { "ok" } else { "over" };
        format!(
            "{:.1} ms {}, {:.1} MB {}, loss {} {}.",
            cost.ms(),
            verdict(cost.latency, limits.latency),
            cost.mb(),
            verdict(cost.memory, limits.memory),
            cost.points(),
            verdict(cost.loss, limits.loss)
        )
    }

    /// A tool's result. A call is `wasted` if it changed nothing and showed nothing new.
    fn answer(&self, mut text: String, wasted: bool) -> Observation {
        if self.seen.brief.difficulty != Difficulty::Easy {
            text += &format!(" Turns left: {}.", self.seen.turns_left);
        }
        Observation::say("tool", text).reward(WASTE, if wasted { WASTE_PENALTY } else { 0.0 })
    }

    /// Ends the episode after `last`, paying for the plan as it stands, whoever or whatever submitted it.
    fn submit(&self, last: Observation, by_agent: bool) -> Observation {
        let Seen { brief, plan, ceilings, benchmarks_left, turns_left, .. } = &self.seen;
        let (cost, optimum) = (self.cost(), self.hidden.optimum);
        let grade = Grade::new(brief, optimum, cost);
        let changed = || plan.iter().zip(&self.informed).filter(|(setting, _)| **setting != Setting::UNTOUCHED);
        let informed = changed().filter(|(_, informed)| **informed).count() as f64 / changed().count().max(1) as f64;
        // Submitting is free, so that being cut off is never better than saying so.
        let turns_used = f64::from(self.turns - turns_left - u32::from(by_agent)) / f64::from(self.turns);
        let rewards = REWARDS.into_iter().zip(grade.rewards(informed, turns_used));
        rewards
            .fold(Observation { done: true, ..last }, |end, (name, value)| end.reward(name, value))
            .metric("limits_met", grade.meets_limits.into())
            .metric("optimality", grade.optimality)
            .metric("latency_ms", cost.ms())
            .metric("memory_mb", cost.mb())
            .metric("accuracy_loss", cost.points())
            .metric("optimum_latency_ms", optimum.ms())
            .metric("optimum_memory_mb", optimum.mb())
            .metric("profiled_share", ceilings.iter().flatten().count() as f64 / ceilings.len() as f64)
            .metric("benchmarks_used", (self.benchmarks - benchmarks_left).into())
            .metric("submitted", by_agent.into())
    }
}

fn factors(tool: &str, levels: &[Level]) -> String {
    let row = |it: &Level| format!("{} {} {} {}", it.name, it.latency as f64 / 1e3, it.memory as f64 / 1e3, it.harm);
    format!("{tool}: {}", levels.iter().map(row).collect::<Vec<_>>().join("; "))
}

#[tonic::async_trait]
impl Episode for Tuning {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.seen.turns_left = self.seen.turns_left.saturating_sub(1);
        let answer = match Call::read(&reply, &self.seen.brief.layers) {
            Ok(Call::Profile(at)) => self.profile(at),
            Ok(Call::Quantize(at, precision)) => self.set(at, Setting { precision, ..self.seen.plan[at] }),
            Ok(Call::Prune(at, pruning)) => self.set(at, Setting { pruning, ..self.seen.plan[at] }),
            Ok(Call::Benchmark) => self.benchmark(),
            Ok(Call::Submit) => return Ok(self.submit(Observation::say("tool", self.report()), true)),
            Err(problem) => {
                // A tool message must answer a call.
                let role = if reply.tool_calls.is_empty() { "user" } else { "tool" };
                Observation::say(role, format!("Error: {problem}.")).reward(FORMAT, FORMAT_PENALTY).malformed()
            }
        };
        Ok(if self.seen.turns_left == 0 {
            self.submit(answer, false)
        } else {
            answer.with_form(ReplyForm::tool_call())
        })
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(self.submit(Observation::end(), false))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let layers = &self.seen.brief.layers;
        match policy {
            Baseline::Random => Some(policy::random(layers.len(), rng).reply(layers)),
            Baseline::Heuristic => Some(policy::heuristic(&self.seen).reply(layers)),
            Baseline::Unspecified => None,
        }
    }
}
