// Did it learn? The trained policy beside the others on held-out tasks, and what the run found wrong with itself.

const RIVALS = new Map([
  ['adapter', 'the trained model'], ['warm_start', 'the warm start'], ['start', 'the starting adapter'],
  ['base', 'the base model'], ['random', 'random play'], ['heuristic', 'the heuristic'],
]);
const rivalName = (policy) => RIVALS.get(policy) ?? String(policy);
const verdictTone = (verdict) => (verdict === 'better' || verdict === 'worse' ? verdict : verdict === WITHHELD ? 'caution' : 'unclear');

function headline(run, table) {
  if (!table) {
    const off = run.settings?.eval?.every === 0;
    return ['unclear', off ? 'This run has no held-out evaluation' : 'Nothing has been evaluated yet'];
  }
  const { subject, policies, verdicts, overall: { rewards, lift } } = table;
  const heldOut = table.held_out !== false;
  const [score, before] = [fixed(rewards[subject]?.mean), ['start', 'base'].find((policy) => policies.includes(policy))];
  if (!['adapter', 'warm_start'].includes(subject) || !before) {
    return ['unclear', `${capital(rivalName(subject))} scores ${score} on ${heldOut ? 'held-out tasks' : 'tasks that were trained on'}`];
  }
  const what = heldOut ? 'held-out reward' : 'reward on tasks that were trained on';
  const [verdict, change] = [verdicts?.[before], `from ${fixed(rewards[before]?.mean)} to ${score}`];
  if (verdict !== 'better' && verdict !== 'worse') return [verdictTone(verdict), `${capital(verdict ?? 'no verdict yet')} (${what} ${change})`];
  const moved = `${capital(what)} ${verdict === 'better' ? 'rose' : 'fell'} ${change}`;
  const { random = 'better' } = verdicts;
  if (verdict === 'worse' || random === 'better') return [heldOut ? verdict : 'caution', moved];
  if (random !== 'worse' && random !== UNCLEAR) return ['unclear', `${moved} (against random play, ${random})`];
  return ['unclear', `${moved}, but does not ${random === UNCLEAR && lift.random.interval > 0 ? 'clearly ' : ''}beat random play`];
}

function explanation(run, table) {
  if (!table) {
    const off = run.settings?.eval?.every === 0;
    return off && 'Only the training reward can be shown. Set eval.every, or score the adapter with learner eval.';
  }
  const [heldOut, tasks] = [table.held_out !== false, table.overall.rewards[table.subject]?.tasks ?? 0];
  const remarks = [
    [table.left_out, 'left out, as they could not be played or got no reward'],
    [table.copies, 'copies, counted once with their originals'],
    [heldOut && table.trained_on, 'not counted, as they were trained on'],
  ];
  const soFar = run.kind === 'training' && !table.verdicts;
  return [
    `${plural(tasks, heldOut ? 'held-out task' : 'task')}, with 95% intervals.`,
    ...remarks.map(([number, words]) => number > 0 && `Tasks: ${count(number)} ${words}.`),
    table.unconstrained && `Without reply forms, it scores ${fixed(table.unconstrained.reward.mean)}`
      + (table.unconstrained.left_out ? `, with ${plural(table.unconstrained.left_out, 'task')} left out.` : '.'),
    !heldOut && 'Every task is a copy of a training task, so this says nothing of new ones.',
    table.held_out === undefined && 'These tasks were not checked for copies.',
    soFar && `This is the evaluation of step ${count(run.evaluations.at(-1).step)}; the baselines and the verdict come when the run ends.`,
  ].filter(Boolean).join(' ');
}

const reach = ({ mean, interval }) => [mean - (interval ?? 0), mean + (interval ?? 0)];
const inOrder = (table) => [table.subject, ...table.policies.filter((policy) => policy !== table.subject)];

const figure = (text, estimate) => [text, ' ', html('span', { class: 'dim margin' }, margin(estimate).trim())];
const rewardCell = (reward) => html('td', {}, figure(fixed(reward?.mean), reward));

function liftCell(lift, verdict, label) {
  if (!lift && !verdict) return html('td');
  return html('td', { class: 'lift', 'data-label': label }, figure(signed(lift?.mean), lift), verdict && [' ', tag(verdict, verdictTone(verdict))]);
}

/** A row for each policy, with its interval drawn between `low` and `high`. */
function forest(table, [low, high], paint) {
  const at = (value) => `${3 + 94 * share(value, low, high)}%`;
  const lift = table.verdicts && table.policies.length > 1 ? `Lift of ${policyName(table.subject).toLowerCase()}` : '';
  const marks = ticks(low, high, 4);
  const row = (policy) => {
    const reward = table.overall.rewards[policy];
    const plot = isNumber(reward?.mean) && svg('svg', { 'aria-hidden': 'true' },
      marks.map((mark) => svg('line', { class: 'grid', x1: at(mark), x2: at(mark), y1: 0, y2: '100%' })),
      svg('line', { class: 'whisker', x1: at(reach(reward)[0]), x2: at(reach(reward)[1]), y1: '50%', y2: '50%' }),
      svg('circle', { cx: at(reward.mean), cy: '50%', r: 5 }));
    const own = policy === table.subject;
    return html('tr', { class: own && 'subject' },
      html('th', { scope: 'row' }, policyName(policy)),
      rewardCell(reward),
      html('td', { class: 'plot', style: { color: own ? paint : 'var(--dim)' } }, plot),
      liftCell(table.overall.lift[policy], table.verdicts?.[policy], lift));
  };
  const axis = svg('svg', { 'aria-hidden': 'true' }, marks.map((mark) => svg('text', { x: at(mark), y: '65%' }, brief(mark))));
  return html('table', { class: 'forest' }, columns('Policy', 'Reward', axis, lift), html('tbody', {}, inOrder(table).map(row)));
}

/** The lifts come first, so that they are in view however many policies there are. */
function byScenario(table) {
  const [policies, rivals] = [inOrder(table), inOrder(table).slice(1).filter((policy) => policy !== 'heuristic')];
  const lacking = table.scenarios.some((row) => row.left_out > 0);
  const row = ({ scenario, rewards, lift, left_out: leftOut }) => html('tr', {},
    html('th', { scope: 'row' }, scenario),
    html('td', {}, Object.values(rewards)[0]?.tasks ?? 0),
    lacking && html('td', {}, leftOut),
    rivals.map((policy) => liftCell(lift[policy])),
    policies.map((policy) => rewardCell(rewards[policy])));
  const head = columns('Scenario', 'Tasks', lacking ? 'Left out' : [], rivals.map((policy) => `Lift over ${policy}`), policies.map(policyName));
  return html('details', {}, html('summary', {}, 'By scenario'),
    scroller('Rewards by scenario', html('table', { class: 'scenarios' }, head, html('tbody', {}, table.scenarios.map(row)))));
}

function diagnosis({ cause, step, problem, advice }) {
  return html('li', {},
    html('strong', {}, capital(spaced(cause))), html('span', { class: 'dim' }, ` at step ${step}`),
    html('p', {}, `${capital(String(problem))}. ${advice}`));
}

function facts(run, live) {
  if (run.kind === 'evaluation') return 'An evaluation, with no training';
  const { model, env, train } = run.settings ?? {};
  const [short, warm] = [run.step < train?.steps, run.warmStart];
  const seconds = run.training.curves.wall_seconds?.at(-1);
  return [
    model?.kind === 'tabular' ? 'tabular policy' : model?.name,
    env?.urls?.length ? null : env?.name,
    warm && `a warm start of ${warm.step < warm.planned ? `${count(warm.step)} of ` : ''}${plural(warm.planned, 'step')} on ${plural(warm.conversations, 'conversation')}`,
    train?.steps === 0 ? null : short ? `${live ? '' : 'unfinished, at '}step ${count(run.step)} of ${count(train.steps)}` : plural(run.step, 'step'),
    isNumber(seconds) && `${duration(seconds)} of training`,
  ].filter(Boolean).join('  ·  ');
}

class Verdict {
  #root;
  #cards = new Map();
  #ranking = html('div', { class: 'card across' });

  constructor(root) {
    this.#root = root;
  }

  show(runs, ranking, live) {
    const tables = runs.map(standings);
    // One scale, so that runs compare by eye.
    const scale = extent(tables.flatMap((table) => Object.values(table?.overall.rewards ?? {}).filter(Boolean).flatMap(reach)));
    const cards = runs.map((run, number) => {
      const [card, table] = [kept(this.#cards, number, () => this.#card()), tables[number]];
      fill(card.name, runs.length > 1 && swatch(colour(number)), run.name);
      card.facts.textContent = facts(run, live);
      const [[tone, title], words] = [headline(run, table), explanation(run, table)];
      redraw(card.body, [run.ranking, table, title, words, scale, run.diagnoses, run.notes], () => [
        run.ranking ? rankingTable(run.ranking) : [
          html('h2', { class: `headline ${tone}` }, title),
          words && html('p', { class: 'dim' }, words),
          table && forest(table, scale, colour(number)),
        ],
        table?.scenarios.length > 1 && byScenario(table),
        run.diagnoses?.length > 0 && html('ul', { class: 'diagnoses', 'aria-label': 'Diagnoses' }, run.diagnoses.map(diagnosis)),
        run.notes.map((note) => html('p', { class: 'note dim' }, note)),
      ]);
      return card.element;
    });
    const paints = runs.map((run, number) => [run.name, colour(number)]);
    redraw(this.#ranking, [ranking, paints], () => ranking && rankingTable(ranking, new Map(paints)));
    this.#root.classList.toggle('several', runs.length > 1);
    arrange(this.#root, ranking ? [this.#ranking, ...cards] : cards);
  }

  #card() {
    const [name, facts, body] = [html('h1'), html('p', { class: 'facts dim' }), html('div', { class: 'card' })];
    return { name, facts, body, element: html('article', {}, html('header', {}, name, facts), body) };
  }
}
