// A run's table of policies, in the shape of `comparison.json`, whichever release stored it and however far it got.

const UNCLEAR = 'no clear difference';
const WITHHELD = 'withheld: the tasks left out could change it';

/** For a comparison that was stored without its verdicts: the rule and the words of `comparison.rs`. */
function judge({ mean, interval, tasks }) {
  const telling = isNumber(interval) && !(tasks < 6 && interval <= 1e-9 * Math.abs(mean));
  if (!telling) return mean === 0 ? UNCLEAR : 'too few tasks to tell';
  return mean > interval ? 'better' : -mean > interval ? 'worse' : UNCLEAR;
}

/** Version 0 of a run is the adapter of `lora.init`, if it has one. */
const firstPolicy = (run) => (run.settings?.lora?.init ? 'start' : 'base');

/** Such a comparison also called version 0 the base, and did not count the tasks that no policy could play. */
function upgraded(run) {
  const { policies, subject, overall, scenarios, left_out: counted } = run.comparison;
  const name = (policy) => (policy === 'base' ? firstPolicy(run) : policy);
  const renamed = (table, map = (it) => it) => Object.fromEntries(Object.entries(table).map(([policy, it]) => [name(policy), map(it)]));
  const row = (it) => ({ ...it, rewards: renamed(it.rewards), lift: renamed(it.lift) });
  const leftOut = Math.max(counted, ...run.evaluations.map((evaluation) => evaluation.failed));
  const verdicts = renamed(overall.lift, (lift) => (leftOut > 0 ? WITHHELD : judge(lift)));
  return { policies: policies.map(name), subject, overall: row(overall), scenarios: scenarios.map(row), left_out: leftOut, verdicts };
}

/** The evaluations so far. They have no lifts and no verdicts, which only the learner gives. */
function provisional(run) {
  const policyOf = (it) => (run.kind === 'evaluation' ? it.policy : it.step === 0 ? firstPolicy(run) : 'adapter');
  const rewards = Object.fromEntries(run.evaluations.map((evaluation) => [policyOf(evaluation), evaluation.reward]));
  const policies = Object.keys(rewards);
  const subject = ['adapter', 'start'].find((policy) => policies.includes(policy)) ?? policies[0];
  const leftOut = Math.max(...run.evaluations.map(({ counts, failed }) => counts?.left_out ?? failed));
  return { ...run.evaluations.at(-1).counts, left_out: leftOut, policies, subject, overall: { rewards, lift: {} }, scenarios: [] };
}

function standings(run) {
  if (run.comparison) return run.comparison.verdicts ? run.comparison : upgraded(run);
  return run.evaluations.length ? provisional(run) : null;
}

/** Whether the tasks that count were never trained on, and whether none of those that were played was. */
const scoresHeldOut = (run) => standings(run)?.held_out !== false;
const playsHeldOut = (run) => scoresHeldOut(run) && !standings(run)?.trained_on;
const isFinished = (run) => Boolean(run.comparison) || (run.settings?.eval?.every === 0 && run.step === run.settings.train?.steps);
