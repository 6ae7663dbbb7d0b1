// Joins the sections to the source of their data.

class Page {
  #source = document.documentElement.dataset.source === 'live' ? new LiveSource() : new FileSource();
  #verdict = new Verdict(byId('verdict'));
  #groups = new Groups(byId('groups'), this.#source);
  #curves = new Curves(byId('curves'), (run, ...place) => run < this.#source.indexed && this.#groups.goTo(run, ...place));
  #runs = [];
  #ranking = null;
  #connection = null;

  start() {
    byId('unread').remove();
    byId('theme').addEventListener('click', () => {
      const { style } = document.documentElement;
      const dark = style.colorScheme ? style.colorScheme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches;
      style.colorScheme = dark ? 'light' : 'dark';
    });
    this.#source.follow(this).catch((error) => {
      this.#alert(`The report cannot be shown in full: ${error.message}.`);
      if (!(error instanceof CutShort)) throw error;
    });
  }

  showRuns(runs, ranking) {
    [this.#runs, this.#ranking] = [runs, ranking];
    document.title = `${runs.map((run) => run.name).join(', ')} · Troupe`;
    this.#verdict.show(runs, ranking, this.#connection === 'live');
    this.#curves.show(runs);
    this.#groups.showRuns(runs.slice(0, this.#source.indexed));
    showSettings(byId('settings'), runs);
    for (const link of document.querySelectorAll('nav a')) link.hidden = byId(link.hash.slice(1)).hidden;
  }

  addGroups(run, groups, more) {
    this.#groups.add(run, groups, more);
  }

  forgetGroups() {
    this.#groups.forget();
  }

  /** `connection` is `live`, `over` or `lost`, and `file` is where the learner leaves its report. */
  showConnection(connection, file, cause) {
    const state = connection === 'over' && !this.#runs.every(isFinished) ? 'stopped' : connection;
    if (state === this.#connection) return;
    this.#connection = byId('status').className = state;
    byId('status').textContent = { live: 'Live', over: 'Ended', stopped: 'Stopped', lost: 'Disconnected' }[state];
    this.#verdict.show(this.#runs, this.#ranking, state === 'live');
    this.#alert({
      over: `The learner has exited. To go on reading episodes, open ${file}.`,
      stopped: `The learner stopped before the run's end; its log says why. To go on reading episodes, open ${file}.`,
      lost: `This page is not being updated: ${cause}.${file ? ` If the run has ended, its report is ${file}.` : ''}`,
    }[state]);
  }

  #alert(text) {
    [byId('alert').textContent, byId('alert').hidden] = [text ?? '', !text];
  }
}

new Page().start();
