// Which curves there are, and how they are laid out. A field that nothing here names is drawn under "Other figures".

const SHARE = { format: percent, spans: [0, 1] };
/**
 * A chart draws `fields`, or all those with a `prefix`, divided by `per` if that is given. Fields that are drawn `apart`
 * are titled by `each`. An `exact` one is never smoothed.
 */
const SHELVES = [
  { title: 'Rewards', open: true, charts: [
    { title: 'Named rewards', each: 'Reward', prefix: 'rewards.', hint: 'The mean of each, unweighted' },
    { title: 'Reward by scenario', each: 'Scenario', prefix: 'scenarios.', needsTwo: true },
    { title: 'Reward spread', fields: { reward_std: 'all episodes', reward_group_std: 'within a group' }, hint: 'Standard deviation' },
    { title: 'Uniform groups', fields: { groups_uniform: '' }, per: 'groups', ...SHARE, hint: 'Equal rewards teach nothing' },
  ] },
  { title: 'Episodes', open: true, charts: [
    { title: 'Stop reasons', each: 'Stop reason', prefix: 'stop_reasons.', per: 'episodes', ...SHARE },
    { title: 'Replies that parse', fields: { parse_ok_ratio: '' }, ...SHARE },
    { title: 'Tokens written', fields: { completion_tokens_mean: 'mean', completion_tokens_max: 'longest' }, hint: 'In an episode' },
    { title: 'Turns', fields: { turns_mean: 'mean', turns_max: 'longest' } },
  ] },
  { title: 'Optimization', charts: [
    { title: 'Loss', fields: { loss: '' } },
    { title: 'Gradient norm', fields: { grad_norm: '' }, hint: 'Before clipping' },
    { title: 'Entropy', fields: { entropy: '' }, hint: 'Nats a token' },
    { title: 'KL from the sampler', fields: { sampler_kl: '' }, hint: 'Nats a token' },
    { title: 'KL from the reference', fields: { reference_kl: '' }, hint: 'Nats a token' },
    { title: 'KL to the teacher', fields: { teacher_kl: '' }, hint: 'Nats a token' },
    { title: 'Reply form loss', fields: { form_loss: '' }, hint: 'Nats a token. At 0, it needs no form' },
    { title: 'Clipped tokens', fields: { clipped_ratio: '' }, format: percent },
    { title: 'Learning rate', fields: { learning_rate: '' }, exact: true },
    { title: 'Staleness', fields: { staleness_mean: 'mean', staleness_max: 'oldest' }, exact: true },
  ] },
  { title: 'Speed', charts: [
    { title: 'Seconds a step', fields: { wait_seconds: 'waiting', train_seconds: 'training', save_seconds: 'saving' } },
    { title: 'Seconds an episode', fields: { episode_model_seconds: 'model', episode_env_seconds: 'environment' } },
    { title: 'Tokens a second', fields: { tokens_per_second: '' } },
    { title: 'Bytes a weight sync', fields: { weight_sync_bytes: '' } },
    { title: 'Actors', fields: { actors: '' }, exact: true },
  ] },
  { title: "The environment's figures", charts: [{ prefix: 'metrics.', apart: true }] },
];
const NOT_CHARTED = ['step', 'wall_seconds', 'unix_time', 'reward_mean'];
/** The lines of one chart, which is as many as there are colours. */
const MAX_LINES = 8;

class Curves {
  #root;
  #onPick;
  #runs = [];
  #overlaid = false;
  #hidden = new Set();
  #charts = new Map();
  #shelves = new Map();
  #axis = select('axis', [['step', 'Step'], ['wall_seconds', 'Training time']], () => this.#draw());
  #smoothing = html('input', { name: 'smoothing', type: 'range', min: 0, max: 0.95, step: 0.05, value: 0.5, oninput: () => this.#draw() });
  #toggles = html('div', { class: 'toggles' });
  #main = html('div', { class: 'charts large' });
  #rest = html('div', { class: 'shelves' });
  #note = html('p', { class: 'note dim' });

  /** `onPick` is told the run, the round and the steps of a point that the reader chooses. */
  constructor(root, onPick) {
    [this.#root, this.#onPick] = [root, onPick];
    const controls = html('div', { class: 'controls' }, this.#toggles, field('Against', this.#axis), field('Smoothing', this.#smoothing));
    fill(root, html('header', {}, html('h2', {}, 'Curves'), controls), this.#main, this.#note, this.#rest);
  }

  show(runs) {
    this.#runs = runs.map((run, number) => ({ ...run, number })).filter((run) => run.kind === 'training');
    this.#root.hidden = !this.#runs.some((run) => run.step > 0 || run.evaluations.length || run.warmStart?.step > 0);
    const toggle = ({ name, number }) => {
      const onchange = () => (this.#hidden.delete(number) || this.#hidden.add(number), this.#draw());
      const box = html('input', { type: 'checkbox', checked: true, onchange, style: { 'accent-color': colour(number) } });
      return html('label', { class: 'field' }, box, name);
    };
    redraw(this.#toggles, runs.map((run) => run.name), () => runs.length > 1 && this.#runs.map(toggle));
    this.#overlaid = runs.length > 1;
    this.#draw();
  }

  #draw() {
    const runs = this.#runs.filter((run) => !this.#hidden.has(run.number));
    const line = (run, points) => ({ run, points, label: run.name, paint: colour(run.number) });
    const pick = (round) => ({ run }, { step, after }) => this.#onPick(run.number, round, after + 1, step);
    const scores = (runs.length === 1 && runs[0].comparison?.overall.rewards) || {};
    const rewards = { format: fixed, formatTick: brief, legend: this.#overlaid };
    const warmLoss = ({ loss = [], step } = {}) => this.#smooth(loss.flatMap((y, at) => (isNumber(y) ? [{ x: step[at], y, step: step[at] }] : [])));
    arrange(this.#main, [
      this.#axis.value === 'step' && this.#chart('warm', {
        ...rewards,
        title: 'Warm start loss',
        hint: 'Nats a token, by its own steps',
        lines: runs.map((run) => line(run, warmLoss(run.warmStart?.log?.curves))),
      }),
      this.#chart('training', {
        ...rewards,
        title: 'Training reward',
        lines: runs.map((run) => line(run, this.#smooth(this.#points(run, run.training, 'reward_mean')))),
        onPick: pick('train'),
      }),
      this.#chart('held-out', {
        ...rewards,
        title: runs.every(scoresHeldOut) ? 'Held-out reward' : runs.some(scoresHeldOut) ? 'Evaluation reward' : 'Reward on tasks that were trained on',
        hint: 'With 95% intervals',
        lines: runs.map((run) => line(run, this.#points(run, run.heldOut, 'reward_mean'))),
        // Each is labelled where a rising curve is least likely to be.
        levels: [['heuristic', 0.15], ['random', 0.85]]
          .map(([label, along]) => ({ label, along, y: scores[label]?.mean }))
          .filter((level) => isNumber(level.y)),
        onPick: pick('eval'),
      }),
    ].filter(Boolean));
    const span = Math.max(1, ...runs.map((run) => run.training.span));
    this.#note.textContent = `Choose a point to read its groups.${span > 1 ? ` A point is the mean of up to ${count(span)} steps.` : ''}`;

    const names = [...new Set(runs.flatMap((run) => Object.keys(run.training.curves)))];
    const unclaimed = new Set(names.filter((name) => !NOT_CHARTED.includes(name)));
    const shelves = SHELVES.map((shelf) => this.#shelf(shelf, shelf.charts.flatMap((chart) => {
      const named = names.filter((name) => chart.prefix && name.startsWith(chart.prefix)).map((name) => [name, name.slice(chart.prefix.length)]);
      const fields = chart.prefix ? named : Object.entries(chart.fields).filter(([name]) => names.includes(name));
      fields.forEach(([name]) => unclaimed.delete(name));
      return chart.needsTwo && fields.length < 2 ? [] : this.#family(runs, chart, fields);
    })));
    const others = this.#family(runs, { apart: true }, [...unclaimed].map((name) => [name, name]));
    arrange(this.#rest, [...shelves, this.#shelf({ title: 'Other figures' }, others)].filter(Boolean));
  }

  /** Colour tells runs apart if there are several, so each field then has a chart of its own. */
  #family(runs, { title, each = title, hint, per, exact, apart, prefix, spans, format = brief }, fields) {
    const points = (run, name) => {
      const raw = this.#points(run, run.training, name, per);
      return exact ? raw : this.#smooth(raw);
    };
    if (!this.#overlaid && !apart && fields.length <= MAX_LINES) {
      const lines = runs.flatMap((run) => fields.map(([name, label], place) => ({ label, paint: colour(place), points: points(run, name) })));
      return [this.#chart(title, { title, hint, format, spans, lines, legend: fields.length > 1 || Boolean(prefix) })].filter(Boolean);
    }
    return fields.map(([name, label]) => this.#chart(`field ${name}`, {
      title: [each, label].filter(Boolean).join(': '),
      hint,
      format,
      spans,
      lines: runs.map((run) => ({ label: run.name, paint: colour(run.number), points: points(run, name) })),
    })).filter(Boolean);
  }

  #shelf({ title, open }, charts) {
    const shelf = kept(this.#shelves, title, () =>
      html('details', { class: 'shelf', open }, html('summary', {}, html('h3', {}, title)), html('div', { class: 'charts' })));
    arrange(shelf.lastChild, charts);
    return charts.length > 0 && shelf;
  }

  #chart(key, plot) {
    const lines = plot.lines.filter((line) => line.points.length);
    if (!lines.length) return null;
    const [chart, wholeX] = [kept(this.#charts, key, () => new Chart()), this.#axis.value === 'step'];
    chart.show({ ...plot, lines, wholeX, formatX: wholeX ? brief : duration });
    return chart.element;
  }

  /** The points of the curve `name` in one of the run's logs. Each stands for the steps since the one `after`. */
  #points(run, { curves, span }, name, per) {
    const { step: steps = [], wall_seconds: seconds = [] } = run.training.curves;
    const timeOf = (step, at) => (step === 0 ? 0 : seconds[curves.step === steps ? at : steps.findIndex((it) => it >= step)]);
    return (curves[name] ?? []).flatMap((value, at) => {
      const step = curves.step[at];
      const [x, y] = [this.#axis.value === 'step' ? step : timeOf(step, at), per ? value / curves[per]?.[at] : value];
      const after = span === 1 ? step - 1 : curves.step[at - 1] ?? -1;
      const [interval, leftOut] = [curves.reward_interval?.[at], curves.left_out?.[at] ?? curves.tasks_failed?.[at]];
      return value !== null && isNumber(x) && isNumber(y) ? [{ x, y, step, after, interval, leftOut }] : [];
    });
  }

  /** A mean that is weighted alike on both sides, so that it does not lag. */
  #smooth(points) {
    const keep = Number(this.#smoothing.value);
    if (keep === 0 || points.length < 8) return points;
    const sweep = (points) => {
      let [sum, weight] = [0, 0];
      return points.map(({ y }) => ([sum, weight] = [keep * sum + y, keep * weight + 1]));
    };
    const [before, after] = [sweep(points), sweep(points.toReversed()).reverse()];
    return points.map((point, at) => {
      const trend = (before[at][0] + after[at][0] - point.y) / (before[at][1] + after[at][1] - 1);
      return { ...point, trend };
    });
  }
}
