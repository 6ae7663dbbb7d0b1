//! Several policies on the same held-out tasks: means, lift, and how sure each is.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    path::Path,
};

use serde::{Deserialize, Serialize};
use troupe_episode::{Round, reward, stats};
use troupe_run::{Counts, files::write_atomically, layout::COMPARISON};
use troupe_settings::Settings;

use crate::held_out::Sorted;

const FORMAT: u32 = 1;
const OVERALL: &str = "all";
/// The fewest tasks that agree by chance less than one time in twenty: a two-sided sign test.
const UNANIMOUS: usize = 6;

/// One policy's reward on each task that it could play.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// Its name in the table.
    pub policy: String,
    /// Scenario, seed and reward.
    tasks: Vec<(String, u64, f64)>,
    /// The scenario and seed of each task that it gave up on.
    #[serde(default)]
    abandoned: Vec<(String, u64)>,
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
        Self { policy: policy.into(), tasks: tasks.collect(), abandoned }
    }

    /// The same, with each task that it gave up on below whichever of `all` played that task worst.
    pub fn beside(&self, all: &[Self]) -> Self {
        let mut worst = HashMap::new();
        for Self { tasks, abandoned, .. } in all {
            let abandoned: HashSet<_> = abandoned.iter().map(|(scenario, seed)| (scenario, *seed)).collect();
            for (scenario, seed, reward) in tasks.iter().filter(|(name, seed, _)| !abandoned.contains(&(name, *seed))) {
                worst.entry((scenario, *seed)).and_modify(|least| *least = reward.min(*least)).or_insert(*reward);
            }
        }
        let mut own: HashMap<_, _> = self.tasks.iter().map(|(name, seed, reward)| ((name, *seed), *reward)).collect();
        for task in self.abandoned.iter().map(|(scenario, seed)| (scenario, *seed)) {
            own.extend(worst.get(&task).map(|&worst| (task, reward::after_giving_up(own.get(&task).copied(), worst))));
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
    fn words(self) -> &'static str {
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
    fn new(own: &[Option<f64>], other: &[Option<f64>], [least, most]: [f64; 2]) -> Self {
        let pairs = || own.iter().zip(other);
        let judge = |gaps: Vec<f64>| Estimate::of(gaps).map(|lift| lift.verdict());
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
            interval: deviation.map(|deviation| student_t(tasks - 1) * deviation / (tasks as f64).sqrt()),
            tasks,
        }
    }

    /// What it shows as a lift.
    pub(crate) fn verdict(&self) -> Verdict {
        // With no spread but rounding's, the interval says nothing.
        let telling = |interval: &f64| self.tasks >= UNANIMOUS || *interval > 1e-9 * self.mean.abs();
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

/// The 97.5th percentile of Student's t: exact for a few degrees of freedom, and then within 0.1% by a series.
fn student_t(degrees: usize) -> f64 {
    let inverse = (degrees as f64).recip();
    let series = 1.959_964 + inverse * (2.372_27 + inverse * (2.822_50 + inverse * 2.555_85));
    [12.706, 4.303, 3.182, 2.776, 2.571].get(degrees - 1).copied().unwrap_or(series)
}

#[derive(Debug, Serialize)]
struct Row {
    scenario: String,
    left_out: usize,
    rewards: BTreeMap<String, Estimate>,
    /// The subject's reward less each other policy's, task by task.
    lift: BTreeMap<String, Estimate>,
}

/// The closing table.
#[derive(Debug, Serialize)]
pub struct Comparison {
    format: u32,
    policies: Vec<String>,
    /// The adapter if there is one, or else the start, or else the first policy.
    subject: String,
    /// A task that one policy lacks counts for none.
    #[serde(flatten)]
    pub counts: Counts,
    /// Of the subject's lift over each other policy.
    verdicts: BTreeMap<String, Verdict>,
    overall: Row,
    scenarios: Vec<Row>,
}

impl Comparison {
    /// Of `all` policies, on the tasks that count.
    pub fn new(all: &[Scores], sorted: &Sorted) -> Self {
        let columns: Vec<_> = all.iter().map(|scores| (scores.policy.clone(), scores.beside(all).on(sorted))).collect();
        let named = |name: &str| columns.iter().find(|(policy, _)| policy == name);
        let (subject, own) = named("adapter").or(named("start")).or(columns.first()).cloned().unwrap_or_default();
        let others = || columns.iter().filter(|(policy, _)| *policy != subject);
        let row = |scenario: Option<&str>| {
            let tasks =
                (0..sorted.tasks.len()).filter(|&task| scenario.is_none_or(|name| sorted.tasks[task].0 == name));
            let (whole, lacking): (Vec<_>, Vec<_>) =
                tasks.partition(|&task| columns.iter().all(|(_, rewards)| rewards[task].is_some()));
            let over = |figure: &dyn Fn(usize) -> Option<f64>| {
                Estimate::of(whole.iter().filter_map(|&task| figure(task)).collect())
            };
            let rewards =
                columns.iter().filter_map(|(policy, rewards)| Some((policy.clone(), over(&|task| rewards[task])?)));
            let lift = others().filter_map(|(policy, rewards)| {
                Some((policy.clone(), over(&|task| Some(own[task]? - rewards[task]?))?))
            });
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
        // With 0 in it, since the survivors may all have succeeded.
        let seen = columns.iter().flat_map(|(_, rewards)| rewards.iter().flatten());
        let range = seen.fold([0.0, 0.0], |[least, most]: [f64; 2], &reward| [least.min(reward), most.max(reward)]);
        let overall = row(None);
        Self {
            format: FORMAT,
            policies: all.iter().map(|scores| scores.policy.clone()).collect(),
            counts: sorted.counts(sorted.tasks.len() - overall.left_out),
            verdicts: others().map(|(policy, rewards)| (policy.clone(), Verdict::new(&own, rewards, range))).collect(),
            scenarios: scenarios.into_iter().map(|scenario| row(Some(scenario))).collect(),
            overall,
            subject,
        }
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
        for line in &table {
            let width = |column: usize| table.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
            let padded: Vec<_> =
                line.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column))).collect();
            write!(formatter, "\n  {}", padded.join("   ").trim_end())?;
        }
        let mut notes: Vec<_> = self.counts.remarks().map(|remark| format!("Tasks: {remark}.")).collect();
        if !self.counts.held_out {
            notes.push("Every task is a copy of a training task, so this says nothing of new ones.".into());
        }
        notes.extend(self.policies.iter().filter_map(|policy| {
            let (lift, verdict) = self.lift_over(policy)?;
            Some(format!("Lift of {} over {policy}: {lift:+} ({})", self.subject, verdict.words()))
        }));
        if notes.is_empty() { Ok(()) } else { write!(formatter, "\n\n{}", notes.join("\n")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_agrees_with_tables_of_t() {
        for (degrees, tabulated) in [(6, 2.447), (10, 2.228), (30, 2.042), (120, 1.980)] {
            assert!((student_t(degrees) / tabulated - 1.0).abs() < 1e-3, "{degrees}");
        }
    }

    /// Task `n` of scenario "a" has the `n`th reward of each policy.
    fn compare(base: &[Option<f64>], adapter: &[Option<f64>]) -> Comparison {
        let scores = |policy: &str, rewards: &[Option<f64>]| Scores {
            policy: policy.into(),
            abandoned: Vec::new(),
            tasks: rewards.iter().zip(0..).filter_map(|(reward, seed)| Some(("a".into(), seed, (*reward)?))).collect(),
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
            text.contains("11.000 ± 24.843") && text.contains("2 left out") && text.contains("(withheld"),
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
