// The browser for groups: filters, a list, and the episodes of the one that is chosen.
//
// A live run's new groups never move the list or the choice. They wait behind a button.
// Whatever the reader does to open a group, the page's address then names it.

const PAGE = 50;
const LINK = '#groups?';
const groupKey = (group) => `${group.round}/${group.name}`;
/** How far a group's rewards differ, or those of an evaluated task from one version to another. */
const spread = (group) => (group.task ? group.task.spread : group.high - group.low);

/** The baselines say nothing of what training changed, so they count only where there is no second version. */
function taskSpread(groups) {
  const versions = groups.filter((group) => group.round !== 'random' && group.round !== 'heuristic');
  const rewards = (versions.length > 1 ? versions : groups).map((group) => group.high).filter(isNumber);
  return rewards.length ? Math.max(...rewards) - Math.min(...rewards) : 0;
}

/** Each has a label and a comparison. A step's evaluation comes after its training, but is listed second either way. */
const ORDERS = new Map([
  ['newest', ['Newest first', (a, b) => b.step - a.step || isEvaluated(a) - isEvaluated(b)]],
  ['oldest', ['Oldest first', (a, b) => a.step - b.step || isEvaluated(a) - isEvaluated(b)]],
  ['lowest', ['Lowest reward', (a, b) => (a.mean ?? Infinity) - (b.mean ?? Infinity) || b.step - a.step]],
  ['highest', ['Highest reward', (a, b) => (b.mean ?? -Infinity) - (a.mean ?? -Infinity) || b.step - a.step]],
  ['widest', ['Widest spread', (a, b) => spread(b) - spread(a) || b.step - a.step]],
]);

class Groups {
  #root;
  #runs = [];
  /** For each run: its groups, its evaluated tasks, the scenarios and stop reasons among them, and whether that is all. */
  #indices = new Map();
  #found = [];
  #page = 0;
  #chosen = null;
  /** The run and group to open, from the page's address or from before a restart, until it is found or another is chosen. */
  #linked = null;
  #touched = false;
  #filters;
  #runField;
  #tally = html('span', { class: 'dim tally', role: 'status' });
  #fresh = html('button', { type: 'button', class: 'link', hidden: true, onclick: () => (this.#search(), this.#open(this.#chosen)) });
  #list = html('ul', { role: 'listbox', tabindex: 0, 'aria-label': 'Groups', onkeydown: (event) => this.#press(event) });
  #pager = [['Previous', -1], ['Next', 1]].map(([label, by]) =>
    html('button', { type: 'button', onclick: () => this.#open(this.#found[(this.#page + by) * PAGE]) }, label));
  #range = html('span', { class: 'dim' });
  #detail;

  constructor(root, source) {
    [this.#root, this.#detail] = [root, new Detail(source)];
    const search = () => (this.#search(), this.#open(this.#found[0]));
    const step = (name, placeholder, label) => html('input', { name, type: 'number', min: 0, placeholder, 'aria-label': label, autocomplete: 'off', oninput: search });
    const filters = this.#filters = {
      run: select('run', [], () => (this.#offerChoices(), search())),
      round: select('round', [['', 'All'], ['train', 'Training'], ['eval', 'Held-out']], search),
      from: step('from', 'first', 'From step'),
      to: step('to', 'last', 'To step'),
      scenario: select('scenario', [['', 'All']], search),
      stop: select('stop', [['', 'All']], search),
      order: select('order', [...ORDERS].map(([value, [label]]) => [value, label]), search),
      varied: html('input', { name: 'varied', type: 'checkbox', autocomplete: 'off', onchange: search }),
    };
    this.#runField = field('Run', filters.run);
    fill(root,
      html('header', {}, html('h2', {}, 'Groups'), this.#tally, this.#fresh),
      html('div', { class: 'controls filters' },
        this.#runField,
        field('Tasks', filters.round),
        html('div', { class: 'field' }, html('span', {}, 'Steps'), filters.from, html('span', {}, 'to'), filters.to),
        field('Scenario', filters.scenario),
        field('Stop reason', filters.stop),
        html('label', { class: 'field' }, filters.varied, html('span', {}, 'Rewards differ')),
        field('Order', filters.order)),
      html('div', { class: 'browser' },
        html('div', { class: 'card list' }, this.#list, html('div', { class: 'spread pager' }, this.#pager[0], this.#range, this.#pager[1])),
        this.#detail.element));
    addEventListener('hashchange', () => this.#readAddress());
    this.#readAddress();
  }

  showRuns(runs) {
    const wasHeldOut = this.#chosen && this.#isHeldOut();
    [this.#runs, this.#root.hidden, this.#runField.hidden] = [runs, false, runs.length === 1];
    if (!this.#filters.run.length) fill(this.#filters.run, runs.map((run, value) => html('option', { value }, run.name)));
    this.#offerChoices();
    // A live run may come to train on a task that it evaluates.
    if (this.#chosen && wasHeldOut !== this.#isHeldOut()) this.#show(this.#chosen);
  }

  forget() {
    this.#indices.clear();
    if (this.#touched && this.#chosen) this.#linked = { run: 0, key: groupKey(this.#chosen), quietly: true };
    this.#found = [];
  }

  /** `more` says that these are not yet all the groups that the run has. */
  add(run, groups, more) {
    const index = this.#index(run);
    const wasWhole = index.whole;
    index.whole ||= !more;
    if (wasWhole && !groups.length) return;
    for (const group of groups) {
      index.groups.push(group);
      index.scenario.add(group.scenario);
      group.stops.forEach((stop) => index.stop.add(stop));
      if (isEvaluated(group)) group.task = kept(index.tasks, `${group.seed} ${group.scenario}`, () => ({ groups: [] }));
      group.task?.groups.push(group);
    }
    for (const task of new Set(groups.map((group) => group.task))) if (task) task.spread = taskSpread(task.groups);
    if (this.#linked) return this.#seek();
    if (index !== this.#index()) return;
    this.#offerChoices();
    if (!this.#found.length || (!wasWhole && !this.#touched)) {
      this.#search();
      if (this.#touched) return this.#open(this.#found[0]);
      // The last steps of a run that has learned are often uniform, which shows nothing of what it learned from.
      return this.#show(this.#found.find((group) => group.high > group.low) ?? this.#found[0]);
    }
    const waiting = index.groups.filter(this.#test()).length - this.#found.length;
    [this.#fresh.textContent, this.#fresh.hidden] = [`Show ${plural(waiting, 'new group')}`, waiting <= 0];
  }

  /** Lists the groups of some steps, and takes the reader there. */
  goTo(run, round, from, to) {
    this.#filters.run.value = run;
    this.#offerChoices();
    this.#filterBy({ round, from, to });
    this.#open(this.#found[0]);
    this.#root.scrollIntoView();
    this.#list.focus({ preventScroll: true });
  }

  #index(run = Number(this.#filters.run.value)) {
    return kept(this.#indices, run, () => ({ groups: [], tasks: new Map(), scenario: new Set(), stop: new Set(), whole: false }));
  }

  #readAddress() {
    if (!location.hash.startsWith(LINK)) return;
    const link = new URLSearchParams(location.hash.slice(LINK.length));
    this.#linked = { run: Number(link.get('run')), key: link.get('group') ?? '' };
    if (this.#runs.length) this.#seek();
  }

  /** Opens the linked group, or says that it is not there. A live run may yet bring it. */
  #seek() {
    const [link, isKnown] = [this.#linked, this.#linked.run in this.#runs];
    if (isKnown) this.#filters.run.value = link.run;
    this.#offerChoices();
    const group = isKnown && this.#index().groups.find((group) => groupKey(group) === link.key);
    if (group && !this.#test()(group)) this.#filterBy({});
    else this.#search();
    if (group) {
      this.#open(group);
    } else {
      this.#show(null);
      if (!this.#index().whole) return this.#detail.say('Reading the groups…');
      this.#detail.say(`The group that the address names, ${link.key}, is not in this report.`, 'notice');
    }
    if (!link.quietly) requestAnimationFrame(() => this.#root.scrollIntoView());
    link.quietly = true;
  }

  /** Sets these filters, and clears the others. */
  #filterBy(values) {
    for (const name of ['round', 'from', 'to', 'scenario', 'stop']) this.#filters[name].value = values[name] ?? '';
    this.#filters.varied.checked = false;
    this.#search();
  }

  #isHeldOut() {
    return playsHeldOut(this.#runs[Number(this.#filters.run.value)]);
  }

  #offerChoices() {
    this.#filters.round.lastChild.textContent = this.#isHeldOut() ? 'Held-out' : 'Evaluated';
    for (const [name, label] of [['scenario', String], ['stop', spaced]]) {
      const [control, values] = [this.#filters[name], [...this.#index()[name]].filter(Boolean).sort()];
      const value = control.value;
      redraw(control, values, () => ['', ...values].map((value) => html('option', { value }, label(value) || 'All')));
      control.value = values.includes(value) ? value : '';
    }
  }

  #test() {
    const { round, from, to, scenario, stop } = Object.fromEntries(Object.entries(this.#filters).map(([name, it]) => [name, it.value]));
    const [first, last, varied] = [Number(from), to === '' ? Infinity : Number(to), this.#filters.varied.checked];
    return (group) => group.step >= first && group.step <= last
      && (!round || isEvaluated(group) === (round === 'eval'))
      && (!scenario || group.scenario === scenario)
      && (!stop || group.stops.includes(stop))
      && (!varied || spread(group) > 0);
  }

  #search() {
    this.#found = this.#index().groups.filter(this.#test()).sort(ORDERS.get(this.#filters.order.value)[1]);
    const episodes = this.#found.reduce((sum, group) => sum + group.size, 0);
    this.#tally.textContent = `${plural(this.#found.length, 'group')}, ${plural(episodes, 'episode')}`;
    this.#fresh.hidden = true;
  }

  #press(event) {
    const [at, last] = [this.#found.indexOf(this.#chosen), this.#found.length - 1];
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    this.#open(this.#found[Math.max(0, Math.min(last, to))]);
  }

  /** Shows the reader's choice, and puts it in the address. */
  #open(group) {
    [this.#touched, this.#linked] = [true, null];
    const link = group && LINK + new URLSearchParams({ run: this.#filters.run.value, group: groupKey(group) });
    history.replaceState(null, '', link ?? '#groups');
    this.#show(group);
  }

  #show(group) {
    this.#chosen = group;
    this.#page = Math.floor(Math.max(0, this.#found.indexOf(group)) / PAGE);
    this.#drawList();
    if (group) this.#detail.show(group, this.#filters.stop.value, this.#isHeldOut());
    else this.#detail.say(this.#index().groups.length ? 'No group matches these filters.' : 'There are no transcripts to show.');
  }

  #drawList() {
    const [first, total, kind] = [this.#page * PAGE, this.#found.length, this.#isHeldOut() ? 'held-out' : 'evaluated'];
    const item = (group, place) => html('li', {
      role: 'option',
      id: `group-${first + place}`,
      'aria-selected': String(group === this.#chosen),
      onclick: () => this.#open(group),
    },
      html('div', { class: 'spread' }, html('span', {}, roundName(group), group.round === 'eval' && [' ', tag(kind)]), html('strong', {}, fixed(group.mean))),
      html('div', { class: 'spread dim' }, html('span', { class: 'clipped' }, group.scenario),
        html('span', {}, group.size === 1 ? `task ${group.seed.slice(0, 8)}` : group.high > group.low ? `${brief(group.low)} to ${brief(group.high)}` : 'uniform')));
    fill(this.#list, this.#found.slice(first, first + PAGE).map(item));
    const chosen = this.#list.querySelector('[aria-selected=true]');
    this.#list.setAttribute('aria-activedescendant', chosen?.id ?? '');
    // Only the list scrolls, where `scrollIntoView` would move the page too.
    const { scrollTop, clientHeight } = this.#list;
    const inView = chosen?.offsetTop >= scrollTop && chosen.offsetTop + chosen.offsetHeight <= scrollTop + clientHeight;
    if (chosen && !inView) this.#list.scrollTop = chosen.offsetTop - (clientHeight - chosen.offsetHeight) / 2;
    this.#range.textContent = total ? `${count(first + 1)}–${count(Math.min(total, first + PAGE))}` : '';
    [this.#pager[0].disabled, this.#pager[1].disabled] = [first === 0, first + PAGE >= total];
  }
}
