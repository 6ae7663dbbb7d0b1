//! The rewards that wait for a whole group. What was played on one task is such a group.

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use tonic::Status;
use tracing::info;
use troupe_episode::Scoring;
use troupe_proto::{Description, Score, Task, Transcript};
use troupe_scorer::{Group, Judge, Miss, Patience, Scorers};
use troupe_settings::Settings;

use crate::{
    policy::Played,
    report::{Report, Topic, quote},
    trials::{FEWEST_TASKS, Trial},
};

/// Gives each of `episodes` what all but the judge make of them together, in place of any such scores that it had.
pub async fn serve(
    scorers: &Scorers,
    task: &Task,
    mut episodes: Vec<&mut Played>,
    settings: &Settings,
) -> Result<(), Status> {
    if scorers.has_served() && !episodes.is_empty() {
        let mut group = group(task, &episodes);
        let scores = scorers.score_served(&mut group, Patience::Brief).await;
        let scores = scores.map_err(|(Miss::Failed(why) | Miss::Refused(why))| Status::internal(why))?;
        episodes.iter_mut().zip(scores).try_for_each(|(played, score)| played.rescore(score, settings))?;
    }
    Ok(())
}

fn group(task: &Task, episodes: &[&mut Played]) -> Group {
    let transcripts: Vec<Transcript> = episodes.iter().map(|played| played.transcript.clone()).collect();
    Group { task: task.clone(), seed: task.seed, episodes: transcripts }
}

/// Has the judge score a few of `trials`, since each call may cost money, and keeps only those.
pub async fn judge(
    judge: &Judge,
    trials: &mut Vec<Trial>,
    (description, settings): (&Description, &Settings),
    deadline: Instant,
    report: &mut Report,
) {
    report.ok(Topic::Judge, forecast(description, settings));
    trials.retain(|trial| !trial.episodes.is_empty());
    trials.truncate(FEWEST_TASKS);
    info!("this check asks the judge about {} groups", trials.len());
    let ask = async |trial: &mut Trial| {
        let (mut episodes, mut taken) = (Vec::from_iter(&mut trial.episodes), Scoring::default());
        let (group, late) = (group(&trial.task, &episodes), "it gave no verdict within --seconds");
        let scores = timeout_at(deadline, judge.score(&group, Patience::Brief, &mut taken)).await;
        let outcome = scores.unwrap_or(Err(Miss::Failed(late.into()))).map(|scores| {
            for (played, Score { rewards, reasons, .. }) in episodes.iter_mut().zip(scores) {
                let mut sum = played.scored.clone();
                sum.rewards.extend(rewards);
                // A judge's rewards are from 0 to 1.
                drop(played.rescore(Score { reasons, ..sum }, settings));
            }
        });
        (outcome, taken)
    };
    let (outcomes, taken): (Vec<_>, Vec<_>) = join_all(trials.iter_mut().map(ask)).await.into_iter().unzip();
    let mut judged = outcomes.iter().map(Result::is_ok);
    trials.retain(|_| judged.next() == Some(true));
    if let Some(Miss::Failed(why) | Miss::Refused(why)) = outcomes.into_iter().find_map(Result::err) {
        return report.fault(Topic::Judge, why, "A run would stop, or wait for it.");
    }
    let Some(played) = trials.first().and_then(|trial| trial.episodes.first()) else { return };
    let Scoring { judge_calls, judge_prompt_tokens: read, judge_completion_tokens: written, .. } =
        taken.into_iter().fold(Scoring::default(), |a, b| a + b);
    let reason = quote(played.scored.reasons.values().next().map_or("", String::as_str));
    let seen = format!(
        "this check made {judge_calls} calls, in which it read {read} tokens and wrote {written}; of {}, it said {reason}",
        played.policy
    );
    report.ok(Topic::Judge, seen);
}

/// One call for each group, and in an evaluation each task is a group.
fn forecast(description: &Description, Settings { train, eval, lora, .. }: &Settings) -> String {
    let groups = train.steps.saturating_mul(train.groups_per_step.into());
    let held_out = description.scenarios.iter().fold(0, |sum, it| it.eval_tasks.saturating_add(sum)).min(eval.tasks);
    let others = 1 + description.baselines.len() as u64 + u64::from(lora.init.is_some());
    let evaluations = if eval.every == 0 { 0 } else { train.steps.div_ceil(eval.every).saturating_add(others) };
    format!(
        "a run will make {} calls: {groups} for its groups, and {held_out} in each of {evaluations} evaluations. Retries \
         and refills add to that, and reply forms add one evaluation",
        groups.saturating_add(evaluations.saturating_mul(held_out))
    )
}
