//! Several runs or adapters in one table: which scored highest, and whether that is more than chance.
//!
//! Runs with the same tasks and rewards make a set, and no lift reaches from one set to another. The best of a set is
//! picked after the fact, so lifts over it allow for every pair that could have been picked.

mod entrant;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::Serialize;
use troupe_run::{Counts, files::write_atomically, layout::RANKING};

pub(crate) use self::entrant::Entrant;
use self::entrant::{Evaluations, Settings, differing, settings_in, shapes_play};
use crate::{
    comparison::{Estimate, Paired, Scores, Verdict},
    held_out::{Exposure, Sorted},
};

const FORMAT: u32 = 1;
/// The most differing settings that get a column, and the most names in a sentence.
const MOST_SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, Serialize)]
struct Lift {
    #[serde(flatten)]
    estimate: Option<Estimate>,
    verdict: Verdict,
}

#[derive(Debug, Default, Serialize)]
struct Row {
    name: String,
    /// Its value of each setting that differs.
    settings: Settings,
    /// From 1.
    set: Option<usize>,
    /// Whether it has the highest reward of a set of several.
    best: bool,
    reward: Option<Estimate>,
    /// Its reward less that of the policy before training.
    lift: Option<Lift>,
    /// Its reward less that of its set's best.
    lift_over_best: Option<Lift>,
    /// Why it is in no set.
    problem: Option<String>,
}

/// The closing table of a sweep, of several adapters' evaluation, and of a report on several runs.
#[derive(Debug, Default, Serialize)]
pub struct Ranking {
    format: u32,
    headline: String,
    /// Whether there is one set, whose best is better than each of the others.
    clear: bool,
    /// What `lift` is over: `base`, or `start` if any began from an adapter.
    before: &'static str,
    /// The settings that get a column.
    settings: Vec<String>,
    /// Set by set, and the best first.
    rows: Vec<Row>,
    /// What became of each set's tasks.
    sets: Vec<Counts>,
    notes: Vec<String>,
}

/// One of a set.
struct Member<'a> {
    settings: &'a Settings,
    scores: &'a Scores,
    /// The place among the set's other policies of the one that it was trained from.
    before: Option<usize>,
}

impl Ranking {
    /// Of `adapters`, each with its folder, and of the `others` that played the same tasks.
    pub fn of_adapters(adapters: &[(PathBuf, Scores)], others: &[Scores], sorted: &Sorted) -> Self {
        let named = |name: &str| others.iter().position(|scores| scores.policy == name);
        let before = named("start").or(named("base"));
        let settings: Vec<_> = adapters.iter().map(|(folder, _)| settings_in(&folder.join(".."))).collect();
        let members: Vec<_> =
            adapters.iter().zip(&settings).map(|((_, scores), settings)| Member { settings, scores, before }).collect();
        let mut ranking = Self::default();
        ranking.add_set(&members, others, true, sorted);
        ranking.close("adapters", others);
        ranking.settings.insert(0, "folder".into());
        for row in &mut ranking.rows {
            let own = adapters.iter().find(|(_, scores)| scores.policy == row.name);
            row.settings.extend(own.map(|(folder, _)| ("folder".into(), folder.display().to_string().into())));
        }
        ranking
    }

    pub(crate) fn of_runs(runs: &[&Entrant]) -> Self {
        let (mut sets, mut apart) = (Vec::<Vec<(&Entrant, &Evaluations)>>::new(), BTreeSet::new());
        for (run, evaluations) in runs.iter().filter_map(|&run| Some((run, run.result.as_ref().ok()?))) {
            let mut fits = |set: &[(&Entrant, &Evaluations)]| {
                let reasons: Vec<_> = set.iter().flat_map(|(other, _)| run.apart_from(other)).collect();
                apart.extend(reasons.iter().cloned());
                reasons.is_empty()
            };
            match sets.iter_mut().find(|set| fits(set)) {
                Some(set) => set.push((run, evaluations)),
                None => sets.push(vec![(run, evaluations)]),
            }
        }
        let (mut ranking, mut befores) = (Self::default(), Vec::new());
        if sets.len() > 1 {
            let apart = list(&Vec::from_iter(apart));
            ranking.notes.push(format!(
                "The sets differ in {apart}, so their rewards do not compare and have no lift between them."
            ));
            let seed = |set: &[(&Entrant, _)]| set.first().and_then(|(run, _)| run.settings.get("seed").cloned());
            if sets.iter().any(|set| seed(set) != seed(&sets[0])) {
                ranking.notes.push(
                    "`seed` chooses a dataset's held-out rows, unless `env.options.eval_seed` or `eval` does.".into(),
                );
            }
        }
        for set in &sets {
            let shared = Exposure::shared(&set.iter().map(|(_, it)| &it.exposure).collect::<Vec<_>>());
            let (mut members, mut firsts) = (Vec::new(), Vec::new());
            for (run, Evaluations { last, first, .. }) in set {
                members.push(Member {
                    settings: &run.settings,
                    scores: last,
                    before: first.as_ref().map(|_| firsts.len()),
                });
                firsts.extend(first.clone());
            }
            let (paired, most) =
                (shared.evaluated(), set.iter().map(|(_, it)| it.exposure.evaluated()).max().unwrap_or(0));
            let mut played = differing(set.iter().map(|(run, _)| &run.settings));
            played.retain(|name| shapes_play(name));
            let remarks = [
                (paired < most).then(|| format!("Only {paired} of up to {most} tasks were the same in every run, and only those are paired.")),
                (!played.is_empty()).then(|| format!("The tasks were played with different {}, and the lifts include the effect of that.", list(&played))),
                (set.len() > 1 && set.iter().any(|(_, it)| it.identity.is_opaque())).then(|| {
                    "Troupe cannot see all of this environment's scoring, so the lifts hold only if it did not change between runs.".into()
                }),
            ];
            let said = ranking.notes.len();
            ranking.notes.extend(remarks.into_iter().flatten());
            ranking.add_set(&members, &firsts, false, &shared.sort());
            if sets.len() > 1 {
                ranking.notes[said..].iter_mut().for_each(|note| *note = format!("Set {}: {note}", ranking.sets.len()));
            }
            befores.extend(firsts);
        }
        ranking.rows.extend(runs.iter().filter_map(|run| {
            let problem = Some(run.result.as_ref().err()?.clone());
            Some(Row { name: run.name.clone(), settings: run.settings.clone(), problem, ..Row::default() })
        }));
        ranking.close("runs", &befores);
        ranking
    }

    /// Replaces the file in `folder`.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        write_atomically(&folder.join(RANKING), &serde_json::to_vec_pretty(self)?)
    }

    /// The `others` are not among those that the best is picked from, and get rows if they `are_shown`.
    fn add_set(&mut self, members: &[Member], others: &[Scores], are_shown: bool, sorted: &Sorted) {
        let all: Vec<_> = members.iter().map(|member| member.scores).chain(others).cloned().collect();
        let (paired, count) = (Paired::new(&all, sorted), members.len());
        let whole: Vec<_> = (0..sorted.tasks.len()).filter(|&task| paired.is_whole(task)).collect();
        let lift =
            |pair, among| Lift { estimate: paired.lift(pair, &whole, among), verdict: paired.verdict(pair, among) };
        let rewards: Vec<_> = (0..all.len()).map(|policy| paired.reward(policy, &whole)).collect();
        let mean = |policy: usize| rewards[policy].map_or(0.0, |reward| reward.mean);
        let mut order: Vec<_> = (0..count).collect();
        order.sort_by(|&a, &b| mean(b).total_cmp(&mean(a)));
        let best = order.first().copied().filter(|_| count > 1 && !whole.is_empty());
        let pairs = count * (count - 1) / 2;

        let counts = sorted.counts(whole.len());
        self.sets.push(counts);
        for policy in order.into_iter().chain((count..all.len()).filter(|_| are_shown)) {
            let member = members.get(policy);
            let rivals = if member.is_some() { pairs } else { count };
            self.rows.push(Row {
                name: all[policy].policy.clone(),
                settings: member.map(|member| member.settings.clone()).unwrap_or_default(),
                set: Some(self.sets.len()),
                best: best == Some(policy),
                reward: rewards[policy],
                lift: member.and_then(|member| member.before).map(|before| lift([policy, count + before], count)),
                lift_over_best: best.filter(|&best| best != policy).map(|best| lift([policy, best], rivals)),
                problem: None,
            });
        }
        self.notes.extend(counts.remarks().map(|remark| format!("Tasks: {remark}.")));
        if !counts.held_out {
            self.notes.push("Every task is a copy of a training task, so this says nothing of new ones.".into());
        }
    }

    /// Keeps the settings that differ, and says what the table shows. `others` played besides those that are ranked.
    fn close(&mut self, kind: &str, others: &[Scores]) {
        self.format = FORMAT;
        self.before = if others.iter().any(|scores| scores.policy == "start") { "start" } else { "base" };
        self.settings = differing(self.rows.iter().map(|row| &row.settings));
        self.rows.iter_mut().for_each(|row| row.settings.retain(|name, _| self.settings.contains(name)));
        // What a sweep named its runs by comes first.
        self.settings.sort_by_key(|name| !table::is_in_names(&self.rows, name));
        if self.settings.len() > MOST_SHOWN {
            self.notes.push(format!("They also differ in {}.", list(&self.settings.split_off(MOST_SHOWN))));
        }

        let is_ranked =
            |row: &&Row| row.set.is_some() && (kind == "runs" || others.iter().all(|it| it.policy != row.name));
        let ranked: Vec<_> = self.rows.iter().filter(is_ranked).collect();
        let close = ranked.iter().filter(|row| row.lift_over_best.is_some_and(|lift| lift.verdict != Verdict::Worse));
        let close: Vec<_> = close.map(|row| row.name.clone()).collect();
        let best = ranked.iter().find(|row| row.best);
        self.clear = best.is_some() && self.sets.len() == 1 && close.is_empty();
        self.headline = match (best, &close[..]) {
            _ if self.sets.len() > 1 => {
                format!("These {kind} are of {} sets, whose rewards do not compare", self.sets.len())
            }
            (None, _) if ranked.len() > 1 => format!("No task has a reward from all of these {kind}"),
            (None, _) => format!("Fewer than two of these {kind} have scores to compare"),
            (Some(best), []) => format!("{} is clearly the best of {} {kind}", best.name, ranked.len()),
            (Some(best), [one]) => format!("{} scored highest, but is not clearly better than {one}", best.name),
            (Some(best), _) => {
                format!("{} scored highest, but is not clearly better than {} others", best.name, close.len())
            }
        };
        if ranked.len() > 1 {
            let which = if self.sets.len() > 1 { "in their set" } else { "compared" };
            self.notes.push(format!(
                "Lifts are paired by task. Their intervals and verdicts allow for the number of {kind} {which}, but not \
                 for variation between training seeds. The highest reward is optimistic, since it picked the best."
            ));
        }
    }
}

fn list(names: &[String]) -> String {
    match names {
        _ if names.len() > MOST_SHOWN => {
            format!("{} and {} more", names[..MOST_SHOWN].join(", "), names.len() - MOST_SHOWN)
        }
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => names.concat(),
    }
}
