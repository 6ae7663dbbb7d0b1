// The group that is open. An evaluation plays a task once, so there it is shown beside the same task in the others.

const isEvaluated = (group) => group.round !== 'train';
const roundName = (group) => (['train', 'eval'].includes(group.round) ? `Step ${count(group.step)}` : policyName(group.round));

class Detail {
  element = html('div', { class: 'card detail' });
  #source;
  /** What was last asked for, and the group whose episodes are in view. */
  #wanted = null;
  #shown = null;

  constructor(source) {
    this.#source = source;
  }

  say(text, kind = 'dim') {
    this.#wanted = this.#shown = null;
    fill(this.element, html('p', { class: kind }, text)).removeAttribute('aria-busy');
  }

  /** `stop` is the stop reason that the reader is looking for, and `heldOut` says that no evaluated task was trained on. */
  async show(group, stop, heldOut) {
    const rank = (it) => [...POLICIES.keys()].indexOf(it.round);
    const peers = group.task?.groups.toSorted((a, b) => a.step - b.step || rank(a) - rank(b)) ?? [group];
    const wanted = [group, peers.length, stop, heldOut];
    if (wanted.every((it, at) => it === this.#wanted?.[at])) return;
    this.#wanted = wanted;
    this.element.setAttribute('aria-busy', 'true');
    const body = await this.#table(group, peers, stop, () => this.#wanted === wanted).catch((error) => error);
    if (this.#wanted !== wanted) return;
    this.element.removeAttribute('aria-busy');
    if (body instanceof Error) {
      // What has been read stays, though the learner is gone.
      if (this.#shown !== group) this.say(`The episodes of ${group.name} cannot be read: ${body.message}.`, 'notice');
      return;
    }
    const [task, among] = [`${group.scenario}, task ${group.seed}`, group.round === 'eval' ? 'in each evaluation' : 'by each policy'];
    const about = isEvaluated(group) ? `${heldOut ? 'a held-out' : 'an evaluated'} task, ${among}` : `${plural(group.size, 'episode')}, best first`;
    fill(this.element,
      html('h3', {}, isEvaluated(group) ? task : `${roundName(group)}: ${task}`),
      html('p', { class: 'dim' }, `${group.name} · ${about}`, group.size > 1 && group.low === group.high && ' · all rewarded alike'),
      body);
    this.#shown = group;
    const [box, current] = ['.scroller', '[aria-current]'].map((it) => this.element.querySelector(it));
    if (current) box.scrollLeft = current.offsetLeft + current.offsetWidth - box.clientWidth;
  }

  async #table(group, peers, stop, isWanted) {
    const entries = [];
    // One at a time, since each of a long run's evaluations is in a chunk of its own.
    for (const peer of peers) {
      const episodes = await this.#source.episodes(peer);
      if (!isWanted()) return null;
      const titled = (episode) => ({ episode, title: roundName(peer), current: peer === group });
      entries.push(isEvaluated(peer) ? episodes.map(titled) : distinct(episodes));
    }
    return episodeTable(entries.flat(), stop);
  }
}
