// The runs' settings, with those that differ first.

function flatten(table, prefix = '') {
  return Object.entries(table).flatMap(([name, value]) =>
    value?.constructor === Object ? flatten(value, `${prefix}${name}.`) : [[prefix + name, JSON.stringify(value)]]);
}

const withValues = (runs) => runs.filter((run) => run.settings).map((run) => ({ name: run.name, values: new Map(flatten(run.settings)) }));
const settingNames = (runs) => [...new Set(runs.flatMap((run) => [...run.values.keys()]))].sort();

function differingSettings(all) {
  const runs = withValues(all);
  return settingNames(runs).filter((name) => new Set(runs.map((run) => run.values.get(name))).size > 1);
}

function showSettings(root, all) {
  const runs = withValues(all);
  root.hidden = !runs.length;
  const [names, differing] = [settingNames(runs), differingSettings(all)];
  const table = (label, names) => scroller(label, html('table', { class: 'settings' },
    columns('Setting', runs.map((run) => run.name)),
    html('tbody', {}, names.map((name) =>
      html('tr', {}, html('th', { scope: 'row' }, name), runs.map((run) => html('td', {}, run.values.get(name) ?? MISSING)))))));
  redraw(root, all.map((run) => run.settings), () => [
    html('header', {}, html('h2', {}, 'Settings')),
    html('div', { class: 'card' },
      runs.length > 1 && (differing.length ? table('Settings that differ', differing) : html('p', { class: 'dim' }, 'These runs have the same settings.')),
      html('details', {}, html('summary', {}, `All ${plural(names.length, 'setting')}`), table('All settings', names))),
  ]);
}
