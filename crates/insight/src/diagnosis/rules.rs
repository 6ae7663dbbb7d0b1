//! When each cause shows, and what to say of it.

use troupe_run::Counts;
use troupe_settings::{ModelKind, Settings, UniformGroups};

use super::{
    Cause, Diagnosis,
    history::{History, WINDOW},
    symptoms::cause,
};
use crate::comparison::Estimate;

/// Steps before a pattern counts. A shorter run is judged at its end.
const PATIENCE: usize = 5;
/// Groups, or episodes, that are too few to take a share or a mean of.
const FEW: usize = 8;
/// The share of replies that may be lost to the token limit, or to parsing.
const LOST_REPLIES: f64 = 0.25;
/// The share of episodes whose actions may raise errors.
const FAILING: f64 = 0.25;
/// Entropy has collapsed below this share of the untrained policy's.
const COLLAPSED: f64 = 0.1;
/// Progress beyond which a policy is sure of itself because it is right.
const SOLVED: f64 = 0.5;
/// Progress from which uniform groups are the end of learning, and no fault.
const LEARNED: f64 = 0.8;
/// The share of groups that may be dropped before the rest say little of the run.
const DROPPED: f64 = 0.1;
const SEED_IN_RESET: &str = " (the server gets it in `reset`; see env.options.reset)";
/// In nats a token. Rounding to int8 alone gives about 0.002.
const DRIFTED: f64 = 0.05;
/// The share of a step that a starved learner waits for, and the least wait that matters.
const STARVED: (f64, f64) = (0.75, 1.0);

/// What the rules know of the run besides its steps.
pub struct Context<'a> {
    /// Resolved.
    pub settings: &'a Settings,
    /// Whether the learner has `--bind`.
    pub has_remote_actors: bool,
    /// The environment's.
    pub name: &'a str,
    /// Whether it has a heuristic policy.
    pub has_heuristic: bool,
}

impl Context<'_> {
    /// Where the user tells the model things. The run file's setting does not reach a server.
    fn prompt(&self) -> &'static str {
        match self.name {
            "agent" => "the agent's prompt",
            _ if self.settings.env.is_built_in() => "env.system_prompt",
            _ => "the environment's prompt",
        }
    }

    /// For a model that has to be shown what to do. It comes last, as it ends with lines to paste.
    fn warm_start(&self) -> String {
        let lines = match self.has_heuristic {
            _ if self.settings.warm_start.is_on() || self.settings.model.kind == ModelKind::Tabular => {
                return String::new();
            }
            true => "policy = \"heuristic\"",
            false => "data = \"good_conversations.jsonl\" # or the `url` and `model` of a stronger model",
        };
        format!(
            " If the model never finds good replies, show it some first. Add to the run file:\n[warm_start]\n{lines}"
        )
    }

    /// `advice` that only the bridge can follow.
    fn for_openenv(&self, advice: &'static str) -> &'static str {
        if self.name == "openenv" { advice } else { "" }
    }
}

/// The problem and the advice.
type Finding = Option<(String, String)>;
type Rule = fn(&History, &Context) -> Finding;

/// Causes come before the effects that they may have.
const PATTERNS: [(Cause, Rule); 12] = [
    (Cause::FailingActions, failing_actions),
    (Cause::MissingRewards, missing_rewards),
    (Cause::EndlessEpisodes, endless_episodes),
    (Cause::CutOffReplies, cut_off_replies),
    (Cause::MalformedReplies, malformed_replies),
    (Cause::NoToolCalls, no_tool_calls),
    (Cause::EntropyCollapse, entropy_collapse),
    (Cause::UniformGroups, uniform_groups),
    (Cause::SamplerDrift, sampler_drift),
    (Cause::StarvedByEnvironment, starved_by_environment),
    (Cause::StarvedByScorers, starved_by_scorers),
    (Cause::StarvedByActors, starved_by_actors),
];

/// Everything that shows after `step`.
pub(super) fn apply(history: &History, step: u64, context: &Context) -> Vec<Diagnosis> {
    let mut findings = vec![
        (Cause::DroppedGroups, dropped_groups(history)),
        (Cause::DifferentStarts, different_starts(history, context)),
        (Cause::DifferentAnswers, different_answers(history, context)),
    ];
    if history.recent.len() >= PATIENCE || step == context.settings.train.steps {
        findings.extend(PATTERNS.map(|(cause, rule)| (cause, rule(history, context))));
    }
    diagnoses(step, findings)
}

fn diagnoses(step: u64, findings: impl IntoIterator<Item = (Cause, Finding)>) -> Vec<Diagnosis> {
    let found = findings.into_iter().filter_map(|(cause, finding)| Some((cause, finding?)));
    found.map(|(cause, (problem, advice))| Diagnosis { cause, step, problem, advice }).collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// What shows in an evaluation. `failure` is why its first task that failed did.
pub(super) fn evaluation(step: u64, counts: &Counts, failure: Option<&str>) -> Vec<Diagnosis> {
    let Counts { tasks, left_out, trained_on, .. } = *counts;
    let left_out = (left_out > 0).then(|| {
        let reason = failure.map_or("they got no reward".into(), cause);
        let advice = "The score is of the rest, and is too high if bad replies are what loses a task. Make the \
                      environment score every episode, and confirm with `env-server check`.";
        (format!("{left_out} of {} tasks were left out of the evaluation: {reason}", tasks + left_out), advice.into())
    });
    let trained_on = (trained_on > 0).then(|| {
        let advice = "They say nothing of new tasks. Make the environment's two splits share none, and keep held-out \
                      tasks out of warm_start.data and of the runs behind lora.init and teacher.adapter.";
        (format!("{trained_on} of the evaluation's tasks are copies of tasks that were trained on"), advice.into())
    });
    diagnoses(step, [(Cause::LeftOutTasks, left_out), (Cause::TrainedOnTasks, trained_on)])
}

fn dropped_groups(history: &History) -> Finding {
    let (dropped, reason) = (history.sum(|step| step.dropped), history.latest(|step| &step.dropped_example)?);
    let drawn = dropped + history.sum(|step| step.groups);
    let advice = "Other tasks took their places, so the run learns nothing of these, and its rewards are too high if \
                  bad replies are what loses a group. Mend the cause; ledger.jsonl has each group's.";
    Some((format!("{dropped} of {drawn} groups could not be played, and were dropped: {reason}"), advice.into()))
}

/// Whether so many groups are dropped that the rest look uniform or late for that reason.
fn is_thinned(history: &History) -> bool {
    history.share(|step| step.dropped, |step| step.dropped + step.groups) >= DROPPED
}

pub(super) fn is_learned(history: &History) -> bool {
    history.progress() >= LEARNED
}

fn different_starts(history: &History, context: &Context) -> Finding {
    let example = history.latest(|step| &step.different_starts)?;
    Some((
        format!("a group's episodes started from different observations: {example}"),
        format!(
            "Their rewards compare luck, not replies. Make the environment draw everything from the task's seed{}, \
             and confirm with `env-server check`.",
            context.for_openenv(SEED_IN_RESET)
        ),
    ))
}

fn different_answers(history: &History, context: &Context) -> Finding {
    let example = history.latest(|step| &step.different_answers)?;
    Some((
        format!("a group's episodes made the same replies and got different answers: {example}"),
        format!(
            "Either the environment ignores the task's seed for what it hides, or its steps draw from an unseeded \
             generator or a clock, so rewards compare luck as well as replies. Draw everything from the seed{}, and \
             confirm with `env-server check --reply`.",
            context.for_openenv(SEED_IN_RESET)
        ),
    ))
}

fn failing_actions(history: &History, context: &Context) -> Finding {
    let share = history.share(|step| step.failing, |step| step.episodes);
    let example = history.latest(|step| &step.failing_example).map(|it| format!(", such as {it}")).unwrap_or_default();
    let advice = format!(
        "These errors are scored as the model's doing. If it is not to blame, mend the environment or what that \
         relies on, and confirm with `env-server check`. If it is, say what is allowed in {}.",
        context.prompt()
    );
    (share >= FAILING).then(|| (format!("actions raised errors in {} of episodes{example}", percent(share)), advice))
}

fn missing_rewards(history: &History, context: &Context) -> Finding {
    let share = history.share(|step| step.unscored, |step| step.episodes);
    let advice = format!(
        "A missing reward is not 0, and teaches nothing. Make the environment score every episode, also one that \
         sampling.max_turns ends{}. If bad replies end episodes before they are scored, mend those first.",
        context.for_openenv(", or name the field that holds the reward in env.options")
    );
    let problem = format!("{} of episodes had no reward, or only the `format` penalty", percent(share));
    let passed_over = history.share(|step| step.passed_over, |step| step.episodes);
    ((share > 0.5 || passed_over > 0.02) && context.settings.teacher.weight() < 1.0).then_some((problem, advice))
}

fn no_tool_calls(history: &History, context: &Context) -> Finding {
    let example = history.latest(|step| &step.uncalled_example).filter(|_| !is_learned(history))?;
    let advice = format!(
        "No reward can teach a call that is never tried. Ask for one in {}, have the environment require one with \
         its reply form, or choose a model that was tuned to use tools.",
        context.prompt()
    ) + &context.warm_start();
    let offered = history.sum(|step| step.with_tools);
    let problem = format!("the model never called a tool, in {offered} episodes that had some; it said {example}");
    (history.sum(|step| step.calling) == 0).then_some((problem, advice))
}

fn endless_episodes(history: &History, context: &Context) -> Finding {
    let share = history.share(|step| step.unfinished, |step| step.episodes);
    let limit = context.settings.sampling.max_turns;
    let advice = "Raise sampling.max_turns if the task needs more, or make the environment say when it is done.";
    (share >= 0.9).then(|| (format!("{} of episodes had not ended after {limit} turns", percent(share)), advice.into()))
}

/// A reply that runs on after giving its answer loses nothing, so being cut off counts only where it costs.
fn cut_off_replies(history: &History, context: &Context) -> Finding {
    let unparsed = history.share(|step| step.cut_and_malformed, |step| step.episodes);
    let share = history.share(|step| step.cut.count, |step| step.episodes).max(unparsed);
    let earns_little = || {
        let ((worst, best), cut) = (history.range?, history.pooled(|step| step.cut)?);
        let whole = history.pooled(|step| step.whole).filter(|_| history.sum(|step| step.whole.count) >= FEW);
        Some(match whole {
            _ if best == worst => best <= 0.0,
            Some(whole) => cut - worst < (whole - worst) / 2.0,
            None => cut - worst < (best - worst) / 20.0,
        })
    };
    if unparsed < LOST_REPLIES && (share < LOST_REPLIES || earns_little() != Some(true)) {
        return None;
    }
    let example = history.latest(|step| &step.cut_example)?;
    let cost = match history.range {
        Some((worst, best)) if worst == best => format!("every episode scored {best}"),
        _ => "lost by it".into(),
    };
    let mut advice = format!(
        "Raise sampling.max_new_tokens from {} (and sampling.max_context, if the stop reason is context_limit), or \
         ask for shorter replies in {}.",
        context.settings.sampling.max_new_tokens,
        context.prompt()
    );
    if history.sum(|step| step.cut_thinking) > 0 {
        advice += " The model thinks first: lower sampling.thinking_budget, or turn that off with \
                   model.template_args = { enable_thinking = false } if its template allows.";
    }
    Some((
        format!("{} of episodes ended in a reply that was cut off, and {cost}, such as {example}", percent(share)),
        advice,
    ))
}

fn malformed_replies(history: &History, context: &Context) -> Finding {
    let share = history.share(|step| step.malformed, |step| step.replies);
    let example = history.latest(|step| &step.malformed_example).filter(|_| share >= LOST_REPLIES)?;
    let remedy = if context.settings.sampling.constrained {
        "have the environment declare a reply form that admits only what it can parse"
    } else {
        "set sampling.constrained = true"
    };
    let advice = format!("Show a valid reply in {}, or {remedy}.", context.prompt());
    Some((format!("{} of replies could not be parsed, such as {example}", percent(share)), advice))
}

fn uniform_groups(history: &History, context: &Context) -> Finding {
    if is_learned(history) || is_thinned(history) || context.settings.teacher.weight() > 0.0 {
        return None;
    }
    let train = &context.settings.train;
    let streak = history.recent.iter().rev().take_while(|step| step.uniform == step.groups).count();
    let share = history.share(|step| step.uniform, |step| step.groups);
    // While the reward rises, more and more groups are uniform because all their episodes succeed.
    let most = if history.progress() < SOLVED / 2.0 { 0.7 } else { 0.9 };
    let has_evidence =
        history.recent.len() >= WINDOW.min(train.steps as usize) && history.sum(|step| step.groups) > FEW;
    let extent = if streak >= PATIENCE.min(train.steps as usize) {
        format!("every group was uniform for {streak} steps in a row")
    } else if has_evidence && share >= most {
        format!("{} of the groups in {} steps were uniform", percent(share), history.recent.len())
    } else {
        return None;
    };
    let mean = history.reward().map_or("missing".into(), |mean| format!("{mean:.3}"));
    let mut advice = String::from(if history.progress() >= SOLVED {
        "The reward has risen, and these tasks teach little more. If that reward means success, lower train.steps or \
         give the model harder ones. If it is a safe way out, such as doing nothing, raise sampling.temperature or \
         ease the tasks."
    } else {
        "Read episodes/ to see why. If the model always fails, check the scoring and sampling.max_new_tokens, or ease \
         the tasks. If it always succeeds, give it harder ones. If it repeats itself, raise sampling.temperature or \
         train.group_size."
    });
    if share < 1.0 && train.uniform_groups != UniformGroups::Refill {
        advice += " train.uniform_groups = \"refill\" draws other tasks in their place.";
    }
    if history.progress() < SOLVED {
        advice += &context.warm_start();
    }
    let meaning = "all episodes of a task got the same reward";
    Some((format!("{extent}: {meaning} (mean {mean}), so there is nothing to learn from their rewards"), advice))
}

fn entropy_collapse(history: &History, context: &Context) -> Finding {
    low_entropy(history, context).filter(|_| history.progress() < SOLVED)
}

fn low_entropy(history: &History, context: &Context) -> Finding {
    // Every one of the newer steps, so that a dip does not count.
    let newer = history.recent.iter().skip(history.recent.len() / 2);
    let (first, reward) = (history.first_entropy?, history.reward()?);
    let now = newer.filter_map(|step| step.entropy).reduce(f64::max).filter(|&now| now < COLLAPSED * first)?;
    Some((
        format!(
            "entropy has collapsed from {first:.3} to {now:.3} nats a token with the reward at {reward:.3}, so the \
             policy has stopped exploring without solving the task"
        ),
        format!(
            "Unless it recovers, start again with train.learning_rate below {:e}, or with a higher \
             sampling.temperature, objective.beta or objective.epsilon_high.",
            context.settings.train.learning_rate
        ),
    ))
}

fn sampler_drift(history: &History, context: &Context) -> Finding {
    let divergence = history.median(|step| step.sampler_kl).filter(|&divergence| divergence > DRIFTED)?;
    let advice = match context.settings.train.max_staleness.unwrap_or(0) {
        0 => "No episode is stale, so the two compute different things. Run actors of the learner's own release, and \
              raise sampling.temperature if it is low, as that magnifies their rounding."
            .into(),
        steps => format!("Lower train.max_staleness from {steps}, or start again with a lower train.learning_rate."),
    };
    Some((
        format!("the sampler has drifted from the learner: sampler_kl is {divergence:.3}, where 0.002 is usual"),
        advice,
    ))
}

/// How long the learner waits in a usual step, in words, if that is too long.
fn starved(history: &History) -> Option<String> {
    let seconds = history.median(|step| Some(step.wait_seconds))?;
    let share = history.median(|step| Some(step.wait_seconds / (step.wait_seconds + step.train_seconds)))?;
    (share >= STARVED.0 && seconds >= STARVED.1 && !is_thinned(history))
        .then(|| format!("it waits {seconds:.1} s a step, {} of its time", percent(share)))
}

/// The share of an episode's time that the environment takes, if that explains the learner's wait. It does not
/// when episodes are quick, and wait to be lent.
fn environment_share(history: &History) -> Option<f64> {
    let explained = history.median(|step| Some(step.spent?.environment_seconds / step.wait_seconds))?;
    let share = history.median(|step| step.spent.map(|spent| spent.start + spent.steps))?;
    (share > 0.5 && explained > 0.5).then_some(share)
}

fn starved_by_environment(history: &History, context: &Context) -> Finding {
    let (waits, share) = (starved(history)?, environment_share(history)?);
    let is_starting = history.median(|step| Some(step.spent?.start))? > share / 2.0;
    let (what, advice) = if is_starting && context.name == "agent" {
        (
            "to start",
            "If the agent is slow to import, `troupe.from_agent` imports it once. Otherwise raise its max_episodes, or \
             add servers to env.urls.",
        )
    } else if is_starting {
        (
            "to start",
            "It is full, or slow to reset. Add servers to env.urls (env.options.urls for OpenEnv), or let each hold \
             more episodes; `env-server check` measures how many.",
        )
    } else {
        (
            "to answer",
            "Speed up its steps, or add servers to env.urls. Raising train.max_staleness and actor.episodes keeps \
             more episodes in flight meanwhile.",
        )
    };
    let spend = format!("episodes spend {} of theirs waiting for the environment, mostly {what}", percent(share));
    Some((format!("the learner is starved by the environment: {waits}, and {spend}"), advice.into()))
}

/// How long a usual step's slowest group takes to score, if that explains the learner's wait.
fn scoring_seconds(history: &History) -> Option<f64> {
    let explained = history.median(|step| Some(step.scoring_seconds? / step.wait_seconds))?;
    history.median(|step| step.scoring_seconds).filter(|_| explained > 0.5)
}

fn starved_by_scorers(history: &History, context: &Context) -> Finding {
    let (waits, seconds) = (starved(history)?, scoring_seconds(history)?);
    let advice = match context.settings.judge.url {
        Some(_) => "Raise judge.concurrency, or use a faster judge.",
        None => "Make the reward functions `async`, pass main_thread=\"none\", or add servers.",
    };
    Some((
        format!("the learner is starved by its scorers: {waits}, and a group takes up to {seconds:.1} s to score"),
        format!("{advice} Raising train.max_staleness plays and trains while groups are scored."),
    ))
}

fn starved_by_actors(history: &History, context: &Context) -> Finding {
    let Context { settings, has_remote_actors, .. } = context;
    let on_policy = settings.train.max_staleness == Some(0);
    // One process that samples and trains in turn leaves no core idle.
    let takes_turns = on_policy && !has_remote_actors && settings.device.is_cpu();
    let is_explained = takes_turns || environment_share(history).or(scoring_seconds(history)).is_some();
    let waits = starved(history).filter(|_| !is_explained)?;
    let mut advice = String::from(if *has_remote_actors {
        "Start more actors, or raise their --threads and --episodes."
    } else {
        "Give the learner --bind, and start actors on other machines."
    });
    if on_policy {
        advice += " Raise train.max_staleness from 0, so that they sample while it trains.";
    }
    Some((format!("the learner is starved by its actors: {waits}"), advice))
}

/// What shows at the end of a run. `lift` is the trained policy's reward less the random one's, task by task.
pub(super) fn against_random(history: &History, step: u64, lift: Estimate, context: &Context) -> Vec<Diagnosis> {
    let problem = format!("the trained policy is no better than random: its lift is {lift:+} on {} tasks", lift.tasks);
    let advice = match context.settings.train.steps {
        0 => {
            "Raise warm_start.episodes, warm_start.epochs or warm_start.learning_rate, and check that the \
              conversations resemble the held-out tasks."
        }
        _ => {
            "Mend any other diagnosis first. If reward_mean in metrics.jsonl is flat, raise train.learning_rate \
              or train.steps, or ease the tasks. If it rose, raise eval.tasks to narrow the interval, and check \
              that the held-out tasks resemble the others."
        }
    };
    let alone = "An evaluation scores each task alone, so a reward that only ranks a group shows no lift there. ";
    let advice =
        history.median(|step| step.scoring_seconds).map_or("", |_| alone).to_owned() + advice + &context.warm_start();
    // A policy that settles for the best it has seen looks solved until something else is measured.
    let collapse = (Cause::EntropyCollapse, low_entropy(history, context));
    diagnoses(step, [collapse, (Cause::NoBetterThanRandom, Some((problem, advice)))])
}
