// A line chart that redraws in place, and is read with the pointer or the arrow keys.
//
// A line is { label, paint, points }, and a point is { x, y, step }, with `trend` if it is smoothed and `interval` and
// `leftOut` if it has them. A level is { label, y, along }, whose label is that share of the way across.

const MARGIN = { top: 8, right: 12, bottom: 22, left: 46 };

class Chart {
  #title = html('h4');
  #latest = html('span', { class: 'latest' });
  #legend = html('div', { class: 'legend' });
  #picture = svg('svg', { 'aria-hidden': 'true' });
  #cursor = svg('g');
  #tip = html('div', { class: 'tip', 'aria-live': 'polite', hidden: true });
  #frame;
  #plot;
  /** Every x that has a point, and the one that is being read. */
  #stops = [];
  #reading = null;
  /** The place of the line that a click or Enter picks. */
  #aim = 0;
  #scales;
  #pendingDraw;

  constructor() {
    this.#frame = html('div', {
      class: 'frame',
      tabindex: 0,
      role: 'group',
      onpointermove: (event) => this.#point(event),
      onpointerleave: () => this.#read(null),
      onclick: (event) => (this.#point(event), this.#pick()),
      onfocus: () => this.#read(this.#reading ?? this.#stops.at(-1)),
      onblur: () => this.#read(null),
      onkeydown: (event) => this.#press(event),
    }, this.#picture, this.#tip);
    this.element = html('figure', { class: 'card chart' }, html('figcaption', {}, this.#title, this.#latest), this.#frame, this.#legend);
    // One that is folded away has no width, and costs nothing until it is opened.
    new ResizeObserver(() => this.#draw()).observe(this.#frame);
  }

  /** `plot` has a title, lines, `format` and `formatX`, and may have a hint, levels, a legend, values that it `spans` and `onPick`. */
  show(plot) {
    this.#plot = plot;
    const { title, hint, lines, format, legend } = plot;
    this.#title.textContent = title;
    this.#title.title = hint ?? '';
    this.#latest.textContent = lines.length === 1 ? format(lines[0].points.at(-1).y) : '';
    this.#frame.setAttribute('aria-label', `${title}. The arrow keys read its values.`);
    fill(this.#legend, legend && lines.map((line) => html('span', {}, swatch(line.paint), line.label)));
    this.#stops = [...new Set(lines.flatMap((line) => line.points.map((point) => point.x)))].sort((a, b) => a - b);
    // After the layout of all the charts, rather than forcing one for each. A hidden page gets no frames.
    cancelAnimationFrame(this.#pendingDraw);
    if (this.#scales) this.#pendingDraw = requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#frame;
    if (!width) return;
    const { lines, levels = [], spans = [], format, formatTick = format, formatX, wholeX } = this.#plot;
    const points = lines.flatMap((line) => line.points);
    const [left, right] = [0, this.#stops.at(-1) || 1];
    const [low, high] = extent([
      ...points.flatMap(({ y, interval }) => [y - (interval ?? 0), y + (interval ?? 0)]),
      ...levels.map((level) => level.y),
      ...spans,
    ]);
    const x = (value) => MARGIN.left + ((width - MARGIN.left - MARGIN.right) * (value - left)) / (right - left);
    const y = (value) => MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (0.96 - 0.92 * share(value, low, high));
    this.#scales = { x, y, width, height };

    const path = (points, value) => points.map((point, at) => `${at ? 'L' : 'M'}${x(point.x).toFixed(1)} ${y(value(point)).toFixed(1)}`).join('');
    const across = (value, kind) => svg('line', { class: kind, x1: x(left), x2: x(right), y1: y(value), y2: y(value) });
    const drawn = ({ paint, points }) => {
      const [sure, smoothed] = [points.filter((point) => isNumber(point.interval)), 'trend' in points[0]];
      const band = path(sure, (it) => it.y + it.interval) + path(sure.reverse(), (it) => it.y - it.interval).replace('M', 'L');
      return svg('g', { style: { color: paint } },
        sure.length > 20
          ? svg('path', { class: 'band', d: band })
          : sure.map((it) => svg('line', { class: 'whisker', x1: x(it.x), x2: x(it.x), y1: y(it.y - it.interval), y2: y(it.y + it.interval) })),
        smoothed && lines.length <= 3 && svg('path', { class: 'line raw', d: path(points, (point) => point.y) }),
        svg('path', { class: 'line', d: path(points, (point) => point.trend ?? point.y) }),
        points.length <= (sure.length ? 20 : 3) && points.map((point) => svg('circle', { cx: x(point.x), cy: y(point.y), r: 3.5 })));
    };
    fill(this.#picture,
      ticks(low, high, Math.max(3, height / 55)).map((value) => [
        across(value, 'grid'),
        svg('text', { class: 'y', x: MARGIN.left - 7, y: y(value) + 4 }, formatTick(value)),
      ]),
      ticks(left, right, width / 90, wholeX ? 1 : 0).map((value) => svg('text', { x: x(value), y: height - 4 }, formatX(value))),
      levels.map((level) => [
        across(level.y, 'level'),
        svg('text', { class: 'level', x: x(right * level.along), y: y(level.y) + (y(level.y) < 24 ? 14 : -5) }, level.label),
      ]),
      lines.map(drawn),
      this.#cursor);
    this.#read(this.#reading);
  }

  /** Reads the line that passes nearest to the pointer. Of two that coincide, that is the one on top. */
  #point(event) {
    if (!this.#scales) return;
    const [{ x, y }, { left, top }] = [this.#scales, this.#frame.getBoundingClientRect()];
    const across = (point) => Math.abs(x(point.x) + left - event.clientX);
    const down = (value) => Math.abs(y(value) + top - event.clientY);
    const points = this.#plot.lines.map((line) => line.points.reduce((best, point) => (across(point) < across(best) ? point : best)));
    const distances = points.map((point) => Math.hypot(across(point), Math.min(down(point.y), down(point.trend ?? point.y))) || 0);
    this.#aim = distances.lastIndexOf(Math.min(...distances));
    this.#read(points[this.#aim].x);
  }

  #press(event) {
    const [at, last] = [this.#stops.indexOf(this.#reading), this.#stops.length - 1];
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    const [by, { length }] = [{ ArrowUp: -1, ArrowDown: 1 }[event.key], this.#plot.lines];
    if (to !== undefined) this.#read(this.#stops[Math.max(0, Math.min(last, to))]);
    else if (by && length > 1) (this.#aim = (this.#aim + by + length) % length), this.#read(this.#reading);
    else if (event.key === 'Enter') this.#pick();
    else return;
    event.preventDefault();
  }

  /** Each line that has come as far as `stop`, with its nearest point. */
  #near(stop) {
    return this.#plot.lines.filter((line) => line.points.at(-1).x >= stop).map((line) => {
      const point = line.points.reduce((best, point) => (Math.abs(point.x - stop) < Math.abs(best.x - stop) ? point : best));
      return { line, point };
    });
  }

  #read(stop) {
    this.#reading = stop ?? null;
    this.#tip.hidden = stop == null || !this.#scales;
    if (this.#tip.hidden) return void fill(this.#cursor);
    const [{ x, y, width, height }, { format, formatX, wholeX, lines }, near] = [this.#scales, this.#plot, this.#near(stop)];
    fill(this.#cursor,
      svg('line', { class: 'level', x1: x(stop), x2: x(stop), y1: MARGIN.top, y2: height - MARGIN.bottom }),
      near.map(({ line, point }) => svg('circle', { cx: x(point.x), cy: y(point.y), r: 4, style: { color: line.paint } })));
    fill(this.#tip,
      html('div', { class: 'dim' }, wholeX ? `Step ${count(stop)}` : formatX(stop)),
      near.map(({ line, point }) => html('div', { class: near.length > 1 && line === this.#aimed(near).line && 'aimed' },
        lines.length > 1 && [swatch(line.paint), html('span', { class: 'label' }, line.label)],
        html('strong', {}, format(point.y) + margin(point)),
        point.leftOut > 0 && html('span', { class: 'dim' }, `${count(point.leftOut)} left out`),
        (!wholeX || point.x !== stop) && html('span', { class: 'dim' }, `step ${count(point.step)}`))));
    const onLeft = x(stop) > width / 2;
    this.#tip.style.left = onLeft ? 'auto' : `${x(stop) + 10}px`;
    this.#tip.style.right = onLeft ? `${width - x(stop) + 10}px` : 'auto';
  }

  /** Of the lines that are being read, the one that is aimed at. */
  #aimed(near) {
    return near.find(({ line }) => line === this.#plot.lines[this.#aim]) ?? near[0];
  }

  #pick() {
    const found = this.#reading != null && this.#aimed(this.#near(this.#reading));
    if (found) this.#plot.onPick?.(found.line, found.point);
  }
}
