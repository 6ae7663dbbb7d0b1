// A run's table of policies, in the shape of `comparison.json`, however far it got.

const UNCLEAR = 'no clear difference';
const WITHHELD = 'withheld: the tasks left out could change it';

/** Version 0 of a run is what its warm start made, or else the adapter of `lora.init`, if it has one. */
const firstPolicy = (run) => (run.warmStart ? 'warm_start' : run.settings?.lora?.init ? 'start' : 'base');

/** The evaluations so far. They have no lifts and no verdicts, which only the learner gives. */
function provisional(run) {
  const policyOf = (it) => (run.kind === 'evaluation' ? it.policy : it.step === 0 ? firstPolicy(run) : 'adapter');
  const rewards = Object.fromEntries(run.evaluations.map((evaluation) => [policyOf(evaluation), evaluation.reward]));
  const policies = Object.keys(rewards);
  const subject = ['adapter', 'warm_start', 'start'].find((policy) => policies.includes(policy)) ?? policies[0];
  const leftOut = Math.max(...run.evaluations.map(({ counts, failed }) => counts?.left_out ?? failed));
  return { ...run.evaluations.at(-1).counts, left_out: leftOut, policies, subject, overall: { rewards, lift: {} }, scenarios: [] };
}

function standings(run) {
  return run.comparison ?? (run.evaluations.length ? provisional(run) : null);
}

/** Whether the tasks that count were never trained on, and whether none of those that were played was. */
const scoresHeldOut = (run) => standings(run)?.held_out !== false;
const playsHeldOut = (run) => scoresHeldOut(run) && !standings(run)?.trained_on;
const isWarming = (run) => run.warmStart?.step < run.warmStart?.planned || (!run.warmStart && run.settings?.train?.steps === 0);
const isFinished = (run) =>
  Boolean(run.comparison) || (run.settings?.eval?.every === 0 && run.step === run.settings.train?.steps && !isWarming(run));
