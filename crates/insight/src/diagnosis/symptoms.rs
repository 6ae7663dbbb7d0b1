//! A step, reduced to the few figures that the rules read.

use serde::{Deserialize, Serialize};
use troupe_episode::{Episode, Round, StopReason, Timing, Turn, reward, stats};
use troupe_run::StepRecord;
use troupe_settings::Settings;

use super::signs;

/// The most characters that are quoted from a reply or an observation.
pub(super) const EXCERPT: usize = 100;

/// Some scored episodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub count: usize,
    pub mean: f64,
}

/// Where a step's episodes spent their time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spent {
    /// The share of an episode's time that went on waiting for its first observation.
    pub start: f64,
    /// And for its later ones.
    pub steps: f64,
    /// Both, in seconds, over all episodes.
    pub environment_seconds: f64,
}

/// Of one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Symptoms {
    pub(super) groups: usize,
    pub(super) uniform: usize,
    /// Groups that could not be played, and why the first could not.
    pub(super) dropped: usize,
    pub(super) dropped_example: Option<String>,
    pub(super) episodes: usize,
    /// Episodes that were offered tools, and those that called one.
    pub(super) with_tools: usize,
    pub(super) calling: usize,
    pub(super) uncalled_example: Option<String>,
    /// Episodes whose cut-off reply had a thought.
    pub(super) cut_thinking: usize,
    /// Episodes with no reward, or only a penalty for bad replies.
    pub(super) unscored: usize,
    /// Those with no reward in a group where others have one, so that their replies decided it.
    pub(super) passed_over: usize,
    /// Episodes whose actions raised errors.
    pub(super) failing: usize,
    /// Episodes that `sampling.max_turns` ended.
    pub(super) unfinished: usize,
    /// Episodes whose last reply was cut off and could not be parsed.
    pub(super) cut_and_malformed: usize,
    pub(super) cut: Tally,
    pub(super) whole: Tally,
    pub(super) replies: usize,
    /// Replies that were whole, and could not be parsed.
    pub(super) malformed: usize,
    pub(super) reward: Option<f64>,
    /// The worst episode's reward, and the best one's.
    pub(super) range: Option<(f64, f64)>,
    pub(super) entropy: Option<f64>,
    pub(super) sampler_kl: Option<f64>,
    pub(super) wait_seconds: f64,
    pub(super) train_seconds: f64,
    /// For its slowest group.
    pub(super) scoring_seconds: Option<f64>,
    pub(super) spent: Option<Spent>,
    pub(super) cut_example: Option<String>,
    pub(super) malformed_example: Option<String>,
    /// A group whose episodes opened differently, and how.
    pub(super) different_starts: Option<String>,
    /// A group in which the same replies were answered differently, and how.
    pub(super) different_answers: Option<String>,
    pub(super) failing_example: Option<String>,
}

impl Symptoms {
    /// From its groups and its line of the log.
    pub fn new(round: &Round, record: &StepRecord, settings: &Settings) -> Self {
        let total = |episode: &Episode| reward::total(episode, &settings.env.reward_weights);
        let count = |holds: &dyn Fn(&Episode) -> bool| round.episodes().filter(|episode| holds(episode)).count();
        let tally = |cut: bool| {
            let totals = round.episodes().filter(|episode| cut_turn(episode).is_some() == cut).filter_map(total);
            let totals: Vec<_> = totals.collect();
            let mean = stats::mean(totals.iter().copied()).and_then(finite);
            mean.map(|mean| Tally { count: totals.len(), mean }).unwrap_or_default()
        };
        let turns = || round.episodes().flat_map(|episode| &episode.turns);
        let malformed = || turns().filter(|turn| is_malformed(turn) && !turn.reply.cut_off);
        let totals = round.episodes().filter_map(total).filter_map(finite);
        let grouped = || round.groups.iter().flat_map(|group| group.episodes.iter().map(move |it| (group, it)));
        let failing = || grouped().filter(|(group, episode)| signs::is_failing(group, episode));
        Self {
            groups: record.groups,
            uniform: record.groups_uniform,
            dropped: record.groups_failed,
            dropped_example: round.failures().next().map(cause),
            episodes: record.outcomes.episodes,
            with_tools: count(&|episode| episode.has_tools),
            calling: count(&calls_a_tool),
            uncalled_example: round
                .episodes()
                .find(|episode| episode.has_tools && !calls_a_tool(episode))
                .and_then(|episode| episode.turns.first())
                .map(|turn| excerpt(&turn.reply.written)),
            cut_thinking: count(&|episode| cut_turn(episode).is_some_and(|turn| turn.reply.answer.is_some())),
            passed_over: grouped()
                .filter(|(_, episode)| reward::named(episode).is_empty())
                .filter(|(group, _)| group.episodes.iter().any(|other| !reward::named(other).is_empty()))
                .count(),
            unscored: grouped().filter(|(group, episode)| signs::is_unscored(group, episode)).count(),
            failing: failing().count(),
            unfinished: count(&|episode| episode.stop_reason == StopReason::TurnLimit),
            cut_and_malformed: count(&|episode| cut_turn(episode).is_some_and(is_malformed)),
            cut: tally(true),
            whole: tally(false),
            replies: turns().count(),
            malformed: malformed().count(),
            reward: record.outcomes.reward_mean.and_then(finite),
            range: totals.map(|total| (total, total)).reduce(span),
            entropy: finite(record.entropy),
            // An overflow is drift too.
            sampler_kl: finite(record.sampler_kl.clamp(0.0, 1e6)),
            wait_seconds: record.wait_seconds,
            train_seconds: record.train_seconds,
            scoring_seconds: record.outcomes.scoring.map(|scoring| scoring.seconds),
            spent: spent(round.episodes().filter_map(|episode| episode.timing), record.wait_seconds),
            cut_example: round.episodes().find_map(cut_turn).map(|turn| excerpt(&turn.reply.written)),
            malformed_example: malformed().next().map(exchange),
            failing_example: failing().find_map(|(_, episode)| signs::failed_turn(episode)).map(exchange),
            different_starts: round.groups.iter().find_map(signs::different_starts),
            different_answers: round.groups.iter().find_map(signs::different_answers),
        }
    }
}

/// The smallest range that holds both.
pub(super) fn span(a: (f64, f64), b: (f64, f64)) -> (f64, f64) {
    (a.0.min(b.0), a.1.max(b.1))
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

fn calls_a_tool(episode: &Episode) -> bool {
    episode.turns.iter().any(|turn| !turn.reply.tool_calls.is_empty())
}

/// The start of a failure's reason.
pub(super) fn cause(reason: &str) -> String {
    reason.chars().take(4 * EXCERPT).collect()
}

fn cut_turn(episode: &Episode) -> Option<&Turn> {
    episode.turns.last().filter(|turn| turn.reply.cut_off)
}

pub(super) fn is_malformed(turn: &Turn) -> bool {
    turn.malformed || !turn.reply.tool_call_error.is_empty()
}

/// Timings come from peers. Impossible ones are left out, and no episode counts for more than any other can.
pub(super) fn spent(timings: impl Iterator<Item = Timing>, wait_seconds: f64) -> Option<Spent> {
    let whole = |timing: &Timing| timing.model + timing.start + timing.steps;
    let possible =
        |timing: &Timing| timing.model.min(timing.start).min(timing.steps) >= 0.0 && whole(timing).is_normal();
    let timings: Vec<_> = timings.filter(possible).collect();
    Some(Spent {
        start: stats::mean(timings.iter().map(|timing| timing.start / whole(timing)))?,
        steps: stats::mean(timings.iter().map(|timing| timing.steps / whole(timing)))?,
        environment_seconds: timings.iter().map(|timing| (timing.start + timing.steps).min(wait_seconds)).sum(),
    })
}

/// A reply and its answer.
fn exchange(turn: &Turn) -> String {
    let answer: Vec<_> = turn.observation.iter().map(|message| message.content.as_str()).collect();
    match answer[..] {
        [] => excerpt(&turn.reply.written),
        _ => format!("{}, which was answered {}", excerpt(&turn.reply.written), excerpt(&answer.join(" "))),
    }
}

/// `text` in quotes, on one line and safe for a terminal. A long one keeps both its ends.
pub(super) fn excerpt(text: &str) -> String {
    let length = text.chars().count();
    let (head, tail) = (text.chars().take(EXCERPT / 2), text.chars().skip(length.saturating_sub(EXCERPT / 2)));
    let short: String = if length > EXCERPT { head.chain(['…']).chain(tail).collect() } else { text.into() };
    format!("{short:?}")
}
