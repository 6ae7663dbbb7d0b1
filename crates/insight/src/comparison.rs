//! Several policies on the same held-out tasks: means, lift, and how sure each is.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    f64::consts::FRAC_PI_2,
    fmt,
    path::Path,
};

use serde::{Deserialize, Serialize};
use troupe_episode::{Round, reward, stats};
use troupe_run::{Counts, files::write_atomically, layout::COMPARISON, ledger::Line};
use troupe_settings::Settings;

use crate::held_out::Sorted;

const FORMAT: u32 = 1;
const OVERALL: &str = "all";
/// How often an interval may miss. Lifts that are read together share this among them, as Bonferroni has it.
const RISK: f64 = 0.05;

/// One policy's reward on each task that it could play.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// Its name in the table.
    pub policy: String,
    /// Scenario, seed and reward.
    tasks: Vec<(String, u64, f64)>,
    /// The scenario and seed of each task that it gave up on.
    #[serde(default)]
    abandoned: Vec<(String, u64)>,
    /// Whether a form limited any of its replies.
    #[serde(default)]
    pub had_forms: bool,
}

impl Scores {
    /// From an evaluation.
    pub fn new(policy: &str, round: &Round, settings: &Settings) -> Self {
        let tasks = round.groups.iter().filter_map(|group| {
            let total = reward::total(group.episodes.first()?, &settings.env.reward_weights)?;
            Some((group.task.scenario.clone(), group.task.seed, total))
        });
        let abandoned = round.groups.iter().filter(|group| group.episodes.iter().any(|episode| episode.abandoned));
        let abandoned = abandoned.map(|group| (group.task.scenario.clone(), group.task.seed)).collect();
        let had_forms = round.episodes().any(|episode| episode.formed_tokens() > 0);
        Self { policy: policy.into(), tasks: tasks.collect(), abandoned, had_forms }
    }

    /// From the ledger's lines of an evaluation.
    pub(crate) fn from_ledger<'a>(policy: &str, lines: impl Iterator<Item = &'a Line>) -> Self {
        let mut scores = Self { policy: policy.into(), ..Self::default() };
        for Line { task, episodes, abandoned, .. } in lines {
            let reward = episodes.as_ref().and_then(|episodes| *episodes.reward.first()?);
            scores.tasks.extend(reward.map(|reward| (task.scenario.clone(), task.seed, reward)));
            scores.abandoned.extend(abandoned.then(|| (task.scenario.clone(), task.seed)));
        }
        scores
    }

    /// Whether no task has a reward.
    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// The same, with each task that it gave up on below whichever of `all` played that task worst. If none
    /// played it, and it has no reward, it goes below the worst of any task, since leaving it out would flatter.
    pub fn beside(&self, all: &[Self]) -> Self {
        let mut worst = HashMap::new();
        for Self { tasks, abandoned, .. } in all.iter().chain([self]) {
            let abandoned: HashSet<_> = abandoned.iter().map(|(scenario, seed)| (scenario, *seed)).collect();
            for (scenario, seed, reward) in tasks.iter().filter(|(name, seed, _)| !abandoned.contains(&(name, *seed))) {
                worst.entry((scenario, *seed)).and_modify(|least| *least = reward.min(*least)).or_insert(*reward);
            }
        }
        let worst_of_all = worst.values().copied().reduce(f64::min);
        let mut own: HashMap<_, _> = self.tasks.iter().map(|(name, seed, reward)| ((name, *seed), *reward)).collect();
        for task in self.abandoned.iter().map(|(scenario, seed)| (scenario, *seed)) {
            let earned = own.get(&task).copied();
            let worst = worst.get(&task).copied().or(worst_of_all.filter(|_| earned.is_none()));
            own.extend(worst.map(|worst| (task, reward::after_giving_up(earned, worst))));
        }
        let tasks = own.into_iter().map(|((scenario, seed), reward)| (scenario.clone(), seed, reward)).collect();
        Self { tasks, ..self.clone() }
    }

    /// The reward on each of the tasks that count: the mean over its copies.
    fn on(&self, sorted: &Sorted) -> Vec<Option<f64>> {
        let own: HashMap<_, _> =
            self.tasks.iter().map(|(scenario, seed, reward)| ((scenario, *seed), *reward)).collect();
        let mean = |(scenario, seeds): &(String, Vec<u64>)| {
            stats::mean(seeds.iter().filter_map(|&seed| own.get(&(scenario, seed)).copied()))
        };
        sorted.tasks.iter().map(mean).collect()
    }

    /// Those of the tasks that count, and what became of the others.
    pub fn counted(&self, sorted: &Sorted) -> (Vec<f64>, Counts) {
        let rewards: Vec<_> = self.on(sorted).into_iter().flatten().collect();
        let counts = sorted.counts(rewards.len());
        (rewards, counts)
    }
}

/// What a lift shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Verdict {
    Better,
    Worse,
    Unclear,
    TooFew,
    Withheld,
}

impl Verdict {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Better => "better",
            Self::Worse => "worse",
            Self::Unclear => "no clear difference",
            Self::TooFew => "too few tasks to tell",
            Self::Withheld => "withheld: the tasks left out could change it",
        }
    }

    /// Of `own` rewards over `other`, task by task. It must hold whether those that are missing were the least or
    /// the most of `range`, since a task's failure may be the policy's doing.
    fn new(own: &[Option<f64>], other: &[Option<f64>], [least, most]: [f64; 2], among: usize) -> Self {
        let pairs = || own.iter().zip(other);
        let judge = |gaps: Vec<f64>| Estimate::of(gaps).map(|lift| lift.among(among).verdict_among(among));
        let seen: Vec<_> = pairs().filter_map(|(own, other)| Some((*own)? - (*other)?)).collect();
        let is_bounded = seen.len() == own.len() || least < most;
        let extremes = [(least, most), (most, least)].map(|(ours, theirs)| {
            judge(pairs().map(|(own, other)| own.unwrap_or(ours) - other.unwrap_or(theirs)).collect())
        });
        judge(seen).filter(|&verdict| is_bounded && extremes == [Some(verdict); 2]).unwrap_or(Self::Withheld)
    }
}

impl Serialize for Verdict {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.words())
    }
}

/// A mean, and the half-width of its 95% confidence interval if there are two tasks to judge that by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Estimate {
    pub mean: f64,
    pub interval: Option<f64>,
    pub tasks: usize,
}

impl Estimate {
    /// From the mean and the sample deviation over so many tasks.
    pub fn from_moments(mean: f64, deviation: Option<f64>, tasks: usize) -> Self {
        Self {
            mean,
            interval: deviation.map(|deviation| student_t(tasks - 1, RISK) * deviation / (tasks as f64).sqrt()),
            tasks,
        }
    }

    /// What it shows as a lift.
    pub(crate) fn verdict(&self) -> Verdict {
        self.verdict_among(1)
    }

    /// The same, with an interval so wide that so many `lifts` all hold 95% of the time.
    fn among(self, lifts: usize) -> Self {
        let widening = || student_t(self.tasks - 1, RISK / lifts as f64) / student_t(self.tasks - 1, RISK);
        Self { interval: self.interval.map(|interval| interval * widening()), ..self }
    }

    /// What it shows, once it is [`Self::among`] so many `lifts`.
    fn verdict_among(&self, lifts: usize) -> Verdict {
        // With no spread but rounding's, the interval says nothing, and a two-sided sign test decides.
        let is_unanimous = 2.0 * 0.5f64.powf(self.tasks as f64) < RISK / lifts as f64;
        let telling = |interval: &f64| is_unanimous || *interval > 1e-9 * self.mean.abs();
        match self.interval.filter(telling) {
            Some(interval) if self.mean > interval => Verdict::Better,
            Some(interval) if -self.mean > interval => Verdict::Worse,
            None if self.mean != 0.0 => Verdict::TooFew,
            _ => Verdict::Unclear,
        }
    }

    fn of(values: Vec<f64>) -> Option<Self> {
        let values = values.iter().copied();
        Some(Self::from_moments(stats::mean(values.clone())?, stats::deviation(values.clone()), values.len()))
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if formatter.sign_plus() {
            write!(formatter, "{:+.3}", self.mean)
        } else {
            write!(formatter, "{:.3}", self.mean)
        }?;
        self.interval.map_or(Ok(()), |interval| write!(formatter, " ± {interval:.3}"))
    }
}

/// What Student's t exceeds in size with probability `risk`.
fn student_t(degrees: usize, risk: f64) -> f64 {
    // With t = √degrees · tan(angle), the chance of a smaller size is a finite series (Abramowitz and Stegun, 26.7).
    let within = |angle: f64| {
        let (sin, cos) = angle.sin_cos();
        let (mut sum, mut term) = (0.0, if degrees % 2 == 1 { cos } else { 1.0 });
        for power in (degrees % 2..degrees - 1).step_by(2) {
            sum += term;
            term *= cos * cos * (power + 1) as f64 / (power + 2) as f64;
            if term < 1e-18 {
                break;
            }
        }
        if degrees % 2 == 1 { (angle + sin * sum) / FRAC_PI_2 } else { sin * sum }
    };
    let halve = |[low, high]: [f64; 2], _| match low.midpoint(high) {
        middle if within(middle) < 1.0 - risk => [middle, high],
        middle => [low, middle],
    };
    (degrees as f64).sqrt() * (0..50).fold([0.0, FRAC_PI_2], halve)[0].tan()
}

/// Several policies' rewards, task by task. Every lift and verdict comes from here. A policy is known by its place.
pub(crate) struct Paired {
    columns: Vec<Vec<Option<f64>>>,
    /// The least and the most that was earned.
    range: [f64; 2],
}

impl Paired {
    pub fn new(all: &[Scores], sorted: &Sorted) -> Self {
        let columns: Vec<_> = all.iter().map(|scores| scores.beside(all).on(sorted)).collect();
        // With 0 in it, since the survivors may all have succeeded.
        let seen = columns.iter().flatten().flatten();
        let range = seen.fold([0.0, 0.0], |[least, most]: [f64; 2], &reward| [least.min(reward), most.max(reward)]);
        Self { columns, range }
    }

    /// Whether every policy has a reward for it.
    pub fn is_whole(&self, task: usize) -> bool {
        self.columns.iter().all(|rewards| rewards[task].is_some())
    }

    pub fn reward(&self, policy: usize, tasks: &[usize]) -> Option<Estimate> {
        Estimate::of(tasks.iter().filter_map(|&task| self.columns[policy][task]).collect())
    }

    /// Of one policy over another, as one `among` so many lifts.
    pub fn lift(&self, [own, other]: [usize; 2], tasks: &[usize], among: usize) -> Option<Estimate> {
        let gaps = tasks.iter().filter_map(|&task| Some(self.columns[own][task]? - self.columns[other][task]?));
        Estimate::of(gaps.collect()).map(|lift| lift.among(among))
    }

    /// Likewise, over all tasks.
    pub fn verdict(&self, [own, other]: [usize; 2], among: usize) -> Verdict {
        Verdict::new(&self.columns[own], &self.columns[other], self.range, among)
    }
}

/// Writes each line of `table` after a line break, in columns.
pub(crate) fn write_columns(formatter: &mut fmt::Formatter<'_>, table: &[Vec<String>]) -> fmt::Result {
    let width = |column: usize| table.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    table.iter().try_for_each(|line| {
        let padded: Vec<_> =
            line.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column))).collect();
        write!(formatter, "\n  {}", padded.join("   ").trim_end())
    })
}

#[derive(Debug, Serialize)]
struct Row {
    scenario: String,
    left_out: usize,
    rewards: BTreeMap<String, Estimate>,
    /// The subject's reward less each other policy's, task by task.
    lift: BTreeMap<String, Estimate>,
}

/// The subject again, with no form on its replies. It is apart from the table, since an environment that counts on its
/// forms may fail on such replies, and that must not cost the others any tasks.
#[derive(Debug, Serialize)]
struct Unconstrained {
    reward: Estimate,
    /// From its reward with them, task by task.
    change: Estimate,
    left_out: usize,
}

/// The closing table.
#[derive(Debug, Serialize)]
pub struct Comparison {
    format: u32,
    policies: Vec<String>,
    /// The adapter if there is one, or else what it starts from, or else the first policy.
    subject: String,
    /// A task that one policy lacks counts for none.
    #[serde(flatten)]
    pub counts: Counts,
    /// Of the subject's lift over each other policy.
    verdicts: BTreeMap<String, Verdict>,
    overall: Row,
    scenarios: Vec<Row>,
    /// How many tasks each policy gave up on, or its agent died on.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    abandoned: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unconstrained: Option<Unconstrained>,
}

impl Comparison {
    /// Of `all` policies, on the tasks that count.
    pub fn new(all: &[Scores], sorted: &Sorted) -> Self {
        let (paired, name) = (Paired::new(all, sorted), |policy: usize| all[policy].policy.clone());
        let own = Self::subject_of(all);
        let others = || (0..all.len()).filter(|&policy| policy != own);
        let row = |scenario: Option<&str>| {
            let tasks =
                (0..sorted.tasks.len()).filter(|&task| scenario.is_none_or(|name| sorted.tasks[task].0 == name));
            let (whole, lacking): (Vec<_>, Vec<_>) = tasks.partition(|&task| paired.is_whole(task));
            let rewards = (0..all.len()).filter_map(|policy| Some((name(policy), paired.reward(policy, &whole)?)));
            let lift = others().filter_map(|policy| Some((name(policy), paired.lift([own, policy], &whole, 1)?)));
            Row {
                scenario: scenario.unwrap_or(OVERALL).into(),
                left_out: lacking.len(),
                rewards: rewards.collect(),
                lift: lift.collect(),
            }
        };
        let mut scenarios: Vec<&str> = Vec::new();
        for (scenario, _) in &sorted.tasks {
            scenarios.extend((!scenarios.contains(&scenario.as_str())).then_some(scenario.as_str()));
        }
        let overall = row(None);
        Self {
            format: FORMAT,
            policies: all.iter().map(|scores| scores.policy.clone()).collect(),
            counts: sorted.counts(sorted.tasks.len() - overall.left_out),
            verdicts: others().map(|policy| (name(policy), paired.verdict([own, policy], 1))).collect(),
            scenarios: scenarios.into_iter().map(|scenario| row(Some(scenario))).collect(),
            overall,
            abandoned: (all.iter().filter(|scores| !scores.abandoned.is_empty()))
                .map(|scores| (scores.policy.clone(), scores.abandoned.len()))
                .collect(),
            subject: all.get(own).map(|scores| scores.policy.clone()).unwrap_or_default(),
            unconstrained: None,
        }
    }

    /// The place among `all` of the policy that the others are compared with.
    pub fn subject_of(all: &[Scores]) -> usize {
        let named = |name: &str| all.iter().position(|scores| scores.policy == name);
        named("adapter").or(named("warm_start")).or(named("start")).unwrap_or(0)
    }

    /// Adds what the subject, which is one of `all`, scored with `no_forms`.
    pub fn add_unconstrained(&mut self, all: &[Scores], no_forms: Scores, sorted: &Sorted) {
        let paired = Paired::new(&[no_forms, all[Self::subject_of(all)].beside(all)], sorted);
        let whole = Vec::from_iter((0..sorted.tasks.len()).filter(|&task| paired.is_whole(task)));
        let left_out = sorted.tasks.len() - whole.len();
        self.unconstrained = (paired.reward(0, &whole).zip(paired.lift([0, 1], &whole, 1)))
            .map(|(reward, change)| Unconstrained { reward, change, left_out });
    }

    /// A policy's reward over all tasks, if it played.
    pub fn reward_of(&self, policy: &str) -> Option<Estimate> {
        self.overall.rewards.get(policy).copied()
    }

    /// The subject's reward less `policy`'s, over all tasks, if that policy played.
    pub fn lift_over(&self, policy: &str) -> Option<(Estimate, Verdict)> {
        self.overall.lift.get(policy).copied().zip(self.verdicts.get(policy).copied())
    }

    /// Replaces the file in `folder`.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        write_atomically(&folder.join(COMPARISON), &serde_json::to_vec_pretty(self)?)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The heuristic is a ceiling more than a rival, so its lift is given only overall.
        let rivals = || {
            self.policies
                .iter()
                .filter(|policy| **policy != self.subject && *policy != "heuristic" && self.scenarios.len() > 1)
        };
        let cells = |row: &Row| {
            let tasks = row.rewards.values().next().map_or(0, |estimate| estimate.tasks);
            let rewards = self
                .policies
                .iter()
                .map(|policy| row.rewards.get(policy).map_or("missing".into(), Estimate::to_string));
            let lifts =
                rivals().map(|policy| row.lift.get(policy).map_or("missing".into(), |lift| format!("{lift:+}")));
            let left_out = (self.counts.left_out > 0).then(|| row.left_out.to_string());
            [row.scenario.clone(), tasks.to_string()]
                .into_iter()
                .chain(left_out)
                .chain(rewards)
                .chain(lifts)
                .collect::<Vec<_>>()
        };
        let header = ["scenario".into(), "tasks".into()]
            .into_iter()
            .chain((self.counts.left_out > 0).then(|| "left out".into()))
            .chain(self.policies.iter().cloned());
        let header = header.chain(rivals().map(|policy| format!("lift over {policy}"))).collect();
        let overall = (self.scenarios.len() != 1).then_some(&self.overall);
        let table: Vec<Vec<String>> =
            [header].into_iter().chain(self.scenarios.iter().chain(overall).map(cells)).collect();

        writeln!(formatter, "{}, with 95% intervals:", self.counts.title())?;
        write_columns(formatter, &table)?;
        let mut notes: Vec<_> = self.counts.remarks().map(|remark| format!("Tasks: {remark}.")).collect();
        if !self.counts.held_out {
            notes.push("Every task is a copy of a training task, so this says nothing of new ones.".into());
        }
        notes.extend(self.abandoned.iter().map(|(policy, count)| {
            format!("{policy} gave up or died on {count} of the tasks, and ranks 1 below the worst reward on each.")
        }));
        notes.extend(self.policies.iter().filter_map(|policy| {
            let (lift, verdict) = self.lift_over(policy)?;
            Some(format!("Lift of {} over {policy}: {lift:+} ({})", self.subject, verdict.words()))
        }));
        notes.extend(self.unconstrained.iter().map(|Unconstrained { reward, change, left_out }| {
            let lost = if *left_out > 0 { format!(", with {left_out} tasks left out") } else { String::new() };
            format!("Without reply forms, {} scores {reward}: a change of {change:+}{lost}", self.subject)
        }));
        if notes.is_empty() { Ok(()) } else { write!(formatter, "\n\n{}", notes.join("\n")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_agrees_with_tables_of_t() {
        let usual =
            [(1, 12.706), (2, 4.303), (3, 3.182), (6, 2.447), (10, 2.228), (30, 2.042), (120, 1.980), (200_000, 1.960)];
        let strict = [(1, 636.619), (4, 8.610), (5, 6.869), (30, 3.646), (120, 3.373)];
        for (risk, table) in [(0.05, &usual[..]), (0.001, &strict)] {
            for &(degrees, tabulated) in table {
                assert!((student_t(degrees, risk) - tabulated).abs() < 6e-4, "{degrees} at {risk}");
            }
        }
    }

    /// Task `n` of scenario "a" has the `n`th reward of each policy.
    fn compare(base: &[Option<f64>], adapter: &[Option<f64>]) -> Comparison {
        let scores = |policy: &str, rewards: &[Option<f64>]| Scores {
            policy: policy.into(),
            tasks: rewards.iter().zip(0..).filter_map(|(reward, seed)| Some(("a".into(), seed, (*reward)?))).collect(),
            ..Scores::default()
        };
        let tasks = (0..base.len() as u64).map(|seed| ("a".into(), vec![seed])).collect();
        Comparison::new(
            &[scores("base", base), scores("adapter", adapter)],
            &Sorted { tasks, held_out: true, ..Sorted::default() },
        )
    }

    #[test]
    fn lift_is_paired_by_task_and_leaves_out_what_either_side_lacks() {
        let comparison = compare(
            &[Some(0.0), Some(10.0), Some(20.0), Some(99.0), None],
            &[Some(1.0), Some(11.0), Some(21.0), None, None],
        );
        assert_eq!(comparison.overall.lift["base"], Estimate { mean: 1.0, interval: Some(0.0), tasks: 3 });
        assert_eq!((comparison.overall.rewards["base"].mean, comparison.counts.left_out), (10.0, 2));
        let text = comparison.to_string();
        assert!(
            text.contains("11.000 ± 24.841") && text.contains("2 left out") && text.contains("(withheld"),
            "{text}"
        );
    }

    #[test]
    fn a_verdict_is_given_only_if_the_tasks_left_out_cannot_change_it() {
        let verdict = |wins, ties, lost| {
            let runs = |rewards: [Option<f64>; 3]| {
                [vec![rewards[0]; wins], vec![rewards[1]; ties], vec![rewards[2]; lost]].concat()
            };
            compare(&runs([Some(0.0), Some(0.0), None]), &runs([Some(1.0), Some(0.0), None])).verdicts["base"]
        };
        use Verdict::*;
        assert_eq!([verdict(20, 20, 0), verdict(20, 20, 2), verdict(20, 20, 15)], [Better, Better, Withheld]);
        assert_eq!(
            [verdict(0, 40, 0), verdict(0, 40, 10), verdict(5, 0, 0), verdict(6, 0, 0)],
            [Unclear, Withheld, TooFew, Better]
        );
    }
}
