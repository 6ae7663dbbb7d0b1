// Several runs or adapters in one table. Its figures and words are the learner's, in the shape of `ranking.json`.

const settingText = (value) => (value === undefined ? MISSING : typeof value === 'string' ? value : JSON.stringify(value));

/** `paints` has the colour of each row that is drawn elsewhere on the page, by its name. */
function rankingTable({ headline, clear, before, settings, rows, sets, notes }, paints = new Map()) {
  const [hasSets, hasLift, hasBest] = [sets.length > 1, rows.some((row) => row.lift), rows.some((row) => row.best)];
  const lift = (it) => liftCell(isNumber(it?.mean) ? it : null, it?.verdict);
  const row = (it, place) => html('tr', { class: [it.best && 'subject', place > 0 && it.set !== rows[place - 1].set && 'apart'].filter(Boolean).join(' ') },
    hasSets && html('td', {}, it.set ?? MISSING),
    // A sweep's names may break between their settings.
    html('th', { scope: 'row' }, paints.has(it.name) && swatch(paints.get(it.name)), it.name.split(/(?<=,)/).map((part) => [part, html('wbr')])),
    settings.map((name) => html('td', { class: 'value' }, html('div', { title: settingText(it.settings[name]) }, settingText(it.settings[name])))),
    it.problem ? html('td', { class: 'problem dim', colspan: 2 + hasLift + hasBest }, capital(it.problem)) : [
      html('td', {}, it.reward?.tasks ?? 0),
      rewardCell(it.reward),
      hasLift && lift(it.lift),
      hasBest && (it.best ? html('td', { class: 'dim' }, 'the best') : lift(it.lift_over_best)),
    ]);
  const head = columns(hasSets ? 'Set' : [], 'Name', settings, 'Tasks', sets.every((set) => set.held_out) ? 'Held-out reward' : 'Reward',
    hasLift ? `Lift over ${before}` : [], hasBest ? 'Lift over the best' : []);
  return html('div', { class: 'ranking' },
    html('h2', { class: `outcome ${clear ? 'better' : hasSets ? 'caution' : 'unclear'}` }, headline),
    scroller('Ranking', html('table', {}, head, html('tbody', {}, rows.map(row)))),
    html('p', { class: 'note dim' }, ['Intervals are at 95%.', ...notes, paints.size > 0 && 'Below, each run is judged as if it were alone.'].filter(Boolean).join(' ')));
}
