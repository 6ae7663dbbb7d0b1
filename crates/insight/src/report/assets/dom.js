// Elements are built from nodes and text, never from markup. The page's security policy forbids the other way.

const byId = (id) => document.getElementById(id);

/** `onclick` and its like are listeners, `style` is a table of properties, and what is null or false is left out. */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith('on')) element.addEventListener(name.slice(2), value);
    else if (name === 'style') Object.entries(value).forEach((entry) => element.style.setProperty(...entry));
    else element.setAttribute(name, value === true ? '' : value);
  }
  return fill(element, children);
}

/** Replaces an element's children. Arrays are flattened, and anything but a node becomes text. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

/** Gives `parent` these children, without disturbing the focus or scroll of those that it already has. */
function arrange(parent, children) {
  [...parent.children].filter((child) => !children.includes(child)).forEach((child) => child.remove());
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

/** Fills `element` with what `draw` gives, unless `inputs` are as they were. Open and focused folds stay so. */
function redraw(element, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (element.drawnFrom === key) return;
  element.drawnFrom = key;
  const summaries = () => [...element.querySelectorAll('summary')];
  const before = summaries().map((it) => [it.textContent, it.parentNode.open, it === document.activeElement]);
  fill(element, draw());
  for (const summary of summaries()) {
    const [, open, focused] = before.find(([text]) => text === summary.textContent) ?? [];
    summary.parentNode.open = open ?? summary.parentNode.open;
    if (focused) summary.focus({ preventScroll: true });
  }
}

/** The value of `key` in `map`, which `make` gives the first time. */
function kept(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

const field = (label, ...controls) => html('label', { class: 'field' }, html('span', {}, label), controls);

/** `options` are pairs of a value and its label. */
function select(name, options, onchange) {
  return html('select', { name, onchange, autocomplete: 'off' }, options.map(([value, label]) => html('option', { value }, label)));
}

/** A box that scrolls sideways on a narrow window, by keyboard too. */
const scroller = (label, content) =>
  html('div', { class: 'scroller', tabindex: 0, role: 'region', 'aria-label': label }, content);

const columns = (...names) => html('thead', {}, html('tr', {}, names.flat().map((name) => html('th', { scope: 'col' }, name))));
const tag = (text, tone = 'unclear') => html('span', { class: `tag ${tone}` }, text);
const colour = (index) => `var(--series-${index % 8})`;
const swatch = (paint) => html('span', { class: 'swatch', style: { background: paint } });
