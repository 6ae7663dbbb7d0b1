// Where the data comes from: the elements at the end of this file, or the learner. Either source tells `page` of the
// runs and of their groups, and gives a group's episodes when asked.

/** The rows of an index, as `groups.rs` writes them. */
function parseRows(text) {
  return text.split('\n').filter(Boolean).map((line) => {
    const [round, step, name, scenario, seed, size, mean, low, high, stops, chunk, start, end] = JSON.parse(line);
    return { round, step, name, scenario, seed, size, mean, low, high, stops, chunk, start, end };
  });
}

function parseEpisodes(bytes) {
  return new TextDecoder().decode(bytes).split('\n').flatMap((line) => {
    try {
      const episode = JSON.parse(line);
      return typeof episode.group === 'string' ? [episode] : [];
    } catch {
      return []; // The run's notes count the damaged lines.
    }
  });
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

class CutShort extends Error {}

class FileSource {
  /** How many of the runs it has episodes of. */
  indexed = Infinity;
  #chunks = new Map();

  async follow(page) {
    const text = async (id) => new TextDecoder().decode(await this.#inflate(id));
    const runs = JSON.parse(await text('runs'));
    page.showRuns(runs, JSON.parse(await text('ranking')));
    let last = -1;
    for (const number of runs.keys()) {
      const groups = parseRows(await text(`index-${number}`));
      page.addGroups(number, groups, false);
      last = groups.at(-1)?.chunk ?? last;
    }
    if (last >= 0) await this.#element(`chunk-${last}`);
  }

  async episodes({ chunk, start, end }) {
    const bytes = kept(this.#chunks, chunk, () => this.#inflate(`chunk-${chunk}`));
    if (this.#chunks.size > 16) this.#chunks.delete(this.#chunks.keys().next().value);
    return parseEpisodes((await bytes).subarray(start, end));
  }

  async #element(id) {
    // A large file is still being parsed. An element is whole once something follows it.
    while (!byId(id)?.nextSibling && document.readyState === 'loading') await sleep(10);
    if (!byId(id)?.nextSibling) throw new CutShort('this file has been cut short');
    return byId(id);
  }

  async #inflate(id) {
    const binary = atob((await this.#element(id)).textContent);
    const packed = new Uint8Array(binary.length);
    for (let at = 0; at < binary.length; at++) packed[at] = binary.charCodeAt(at);
    const stream = new Response(packed).body.pipeThrough(new DecompressionStream('gzip'));
    return new Uint8Array(await new Response(stream).arrayBuffer());
  }
}

class LiveSource {
  indexed = 1;
  #page = crypto.getRandomValues(new Uint32Array(1))[0];
  #known = { incarnation: '', revision: '', rows: 0 };
  #file = null;

  async follow(page) {
    // A hidden page asks too, or it would miss the verdict.
    for (let over = false; ; ) {
      const news = await this.#get('news', { page: this.#page, ...this.#known }).then((answer) => answer.json()).catch((error) => ({ error }));
      if (news.error) {
        page.showConnection(over ? 'over' : 'lost', this.#file, news.error.message);
        await sleep(3000);
        continue;
      }
      if (news.incarnation !== this.#known.incarnation) page.forgetGroups();
      this.#known = { incarnation: news.incarnation, revision: news.revision, rows: news.next };
      [over, this.#file] = [news.over, news.file];
      if (news.run) page.showRuns([news.run, ...(news.beside?.runs ?? [])], news.beside?.ranking);
      page.showConnection(over && !news.behind ? 'over' : 'live', news.file);
      page.addGroups(0, parseRows(news.rows), news.behind);
      if (!over || !news.behind) await sleep(news.behind ? 200 : 1000);
    }
  }

  async episodes({ round, step, start, end }) {
    return parseEpisodes(await (await this.#get('episodes', { round, step, start, end })).arrayBuffer());
  }

  async #get(path, query) {
    // `location` has no password in it, which the document's address may have and `fetch` refuses.
    const url = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
    const answer = await fetch(url).catch(() => Promise.reject(new Error('the learner does not answer')));
    if (!answer.ok) throw new Error((await answer.text()).trim() || `the learner answered ${answer.status}`);
    return answer;
  }
}
