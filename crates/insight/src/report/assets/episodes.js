// The episodes of one task, side by side: a column each, and a row for each turn.

/** A longer text is folded. */
const FOLD = { characters: 500, lines: 10 };

function passage(content) {
  const whole = String(content ?? '');
  const start = whole.slice(0, FOLD.characters).split('\n', FOLD.lines).join('\n');
  const folded = whole.length > start.length + 80;
  const text = html('pre', { dir: 'auto', class: !whole && 'empty' }, folded ? `${start}…` : whole);
  if (!folded) return text;
  const more = `Show all ${count(whole.length)} characters`;
  const onclick = ({ target }) => {
    const open = target.textContent === more;
    [text.textContent, target.textContent] = open ? [whole, 'Show less'] : [`${start}…`, more];
    target.setAttribute('aria-expanded', open);
  };
  return [text, html('button', { type: 'button', class: 'link', 'aria-expanded': 'false', onclick }, more)];
}

const labelled = (label, content) => html('div', { class: 'message' }, html('span', { class: 'role' }, label), passage(content));
const spelt = (entry, ...keys) => keys.map((key) => (entry.function ?? entry)[key]).map((it) => (typeof it === 'string' ? it : JSON.stringify(it))).join(' ');

/** A message of a prompt may also show tools, and make calls. */
const message = ({ role, content, name, tools, tool_calls: calls }) => [
  tools && labelled('tools', tools.map((tool) => spelt(tool, 'name', 'description', 'parameters')).join('\n')),
  (content || !calls) && labelled(name ? `${role} · ${name}` : role, content),
  (calls ?? []).map((call) => labelled(`${role} · call`, spelt(call, 'name', 'arguments'))),
];
const toneOf = (value) => (value > 0 ? 'better' : value < 0 ? 'worse' : 'unclear');
const named = (table, show) => Object.entries(table ?? {}).map(([name, value]) => show(name, value));

/** The learner has parted the reply of a model that thought: `answer` is its end, and is empty if none followed. */
function replyParts({ reply, answer, tokens }) {
  const part = (kind, role, content) => html('div', { class: `message ${kind}` }, html('span', { class: 'role' }, role), content);
  const length = tokens > 0 && ` · ${plural(tokens, 'token')}`;
  if (answer == null) return part('reply', ['reply', length], passage(reply));
  return [
    part('thought', 'thought', passage(reply.slice(0, reply.length - answer.length).trim())),
    part('reply', ['answer', length && `${length} with the thought`], answer ? passage(answer) : html('p', { class: 'dim' }, 'No answer followed the thought.')),
  ];
}

function turnCell(turn, episode) {
  if (!turn) return html('td', { class: 'ended' });
  const rewards = named(turn.rewards, (name, value) => value !== 0 && tag(`${name} ${signed(value)}`, toneOf(value)));
  const own = isNumber(turn.advantage) && turn.advantage !== episode.advantage;
  return html('td', {},
    replyParts(turn),
    html('div', { class: 'tags' },
      turn.malformed && tag('malformed', 'caution'),
      turn.cut_off && tag('cut off', 'caution'),
      rewards,
      own && tag(`advantage ${signed(turn.advantage)}`)),
    (turn.observation ?? []).map(message));
}

/** `scale` is the largest advantage in the group, and `stop` the stop reason that the reader is looking for. */
function episodeHead({ title, episode, current }, scale, stop) {
  const { reward, advantage, stop_reason: reason } = episode;
  const length = (50 * Math.abs(advantage)) / (scale || 1);
  const bar = html('i', { class: toneOf(advantage), style: { left: `${advantage < 0 ? 50 - length : 50}%`, width: `${length}%` } });
  return html('th', { scope: 'col', class: stop && reason === stop && 'sought', 'aria-current': current && 'true' },
    html('div', { class: 'spread' }, html('span', { class: 'dim' }, title), reason && tag(spaced(reason), reason === 'done' ? 'unclear' : 'caution')),
    html('div', { class: 'spread' },
      html('span', {}, html('strong', { class: 'reward' }, fixed(reward)), html('span', { class: 'dim' }, ' reward')),
      isNumber(advantage) && html('span', {}, html('strong', { class: `advantage ${toneOf(advantage)}` }, signed(advantage)), html('span', { class: 'dim' }, ' advantage'))),
    isNumber(advantage) && html('div', { class: 'meter' }, bar));
}

/** The columns of a training group, best first. Episodes that went the same way share one, so that differences show. */
function distinct(episodes) {
  const alike = new Map();
  for (const episode of episodes.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity))) {
    // One text can be sampled as different tokens.
    const turns = episode.turns?.map((turn) => ({ ...turn, tokens: 0 }));
    const { prompt, reward, advantage, metrics, stop_reason: stop } = episode;
    kept(alike, JSON.stringify([prompt, turns, reward, advantage, metrics, stop]), () => []).push(episode);
  }
  return [...alike.values()].map((same) => ({
    episode: same[0],
    title: `${same.length > 1 ? 'Episodes' : 'Episode'} ${same.map((it) => it.episode ?? '').join(', ')}`,
  }));
}

/** `entries` are { title, episode }, and one may be `current`. */
function episodeTable(entries, stop) {
  const episodes = entries.map((entry) => entry.episode);
  const prompt = (episode) => (episode.prompt ?? []).map(message);
  const shared = new Set(episodes.map((episode) => JSON.stringify(episode.prompt))).size === 1;
  const scale = Math.max(...episodes.map((episode) => Math.abs(episode.advantage ?? 0)));
  const turns = Math.max(...episodes.map((episode) => episode.turns?.length ?? 0));
  const row = (label, cell) => html('tr', {}, html('th', { scope: 'row' }, label), episodes.map(cell));
  const total = (format) => (name, value) => html('div', { class: 'spread' }, html('span', { class: 'dim' }, name), format(value));
  const totals = (episode) => html('td', { class: 'totals' }, named(episode.rewards, total(fixed)),
    Object.keys(episode.metrics ?? {}).length > 0 && html('div', { class: 'figures' }, named(episode.metrics, total(brief))));
  const expected = episodes.find((episode) => episode.expected)?.expected;
  return [
    shared ? html('div', { class: 'prompt' }, prompt(episodes[0])) : html('p', { class: 'notice' }, 'These episodes did not start from the same prompt.'),
    expected && html('div', { class: 'prompt expected' }, message({ role: 'right answer', content: expected })),
    scroller('Episodes', html('table', { class: 'episodes', style: { '--columns': entries.length } },
      html('thead', {}, html('tr', {}, html('td'), entries.map((entry) => episodeHead(entry, scale, stop)))),
      html('tbody', {},
        !shared && row('Start', (episode) => html('td', {}, prompt(episode))),
        Array.from({ length: turns }, (_, at) => row(at + 1, (episode) => turnCell(episode.turns?.[at], episode))),
        episodes.some((episode) => episode.reasons) && row('Why', (episode) => html('td', { class: 'reasons' }, named(episode.reasons, (role, content) => message({ role, content })))),
        row('Sum', totals)))),
  ];
}
