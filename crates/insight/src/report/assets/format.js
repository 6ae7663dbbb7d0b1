// Numbers and names, as a person reads them.

const MISSING = '–';
const isNumber = Number.isFinite;
const withMinus = (text) => text.replace(/^-(?=[0.]*$)/, '').replace(/^-/, '−');

const count = (value) => value.toLocaleString('en-US');
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? '' : 's'}`;
const list = (words) => new Intl.ListFormat('en-GB').format(words);
const spaced = (name) => String(name).replaceAll('_', ' ');
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A reward, to three decimals as the terminal gives it. */
const fixed = (value) => (isNumber(value) ? withMinus(value.toFixed(Math.abs(value) < 1000 ? 3 : 0)) : MISSING);
const signed = (value) => (value > 0 && fixed(value) !== fixed(0) ? '+' : '') + fixed(value);
const margin = (estimate) => (isNumber(estimate?.interval) ? ` ± ${fixed(estimate.interval)}` : '');

/** Any figure, in few characters. */
function brief(value) {
  if (!isNumber(value)) return MISSING;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e12)) return withMinus(Number(value.toPrecision(3)).toExponential());
  const [scale, suffix] = size >= 1e9 ? [1e9, 'G'] : size >= 1e6 ? [1e6, 'M'] : size >= 1e4 ? [1e3, 'k'] : [1, ''];
  return withMinus(String(Number((value / scale).toPrecision(size / scale >= 1 ? 4 : 3)))) + suffix;
}

const percent = (value) => (isNumber(value) ? `${brief(Number((100 * value).toPrecision(3)))}%` : MISSING);

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toPrecision(seconds < 10 ? 2 : 3))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const POLICIES = new Map([
  ['adapter', 'Trained'], ['warm_start', 'Warm start'], ['start', 'Start'],
  ['base', 'Base'], ['random', 'Random'], ['heuristic', 'Heuristic'],
]);
const policyName = (policy) => POLICIES.get(policy) ?? String(policy);

/** About `wanted` round numbers between `low` and `high`. */
function ticks(low, high, wanted, smallest = 0) {
  const rough = Math.max((high - low) / wanted, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((multiple) => multiple * power * 1.3 >= rough) ?? 10);
  const first = Math.ceil(low / gap - 1e-9);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return isNumber(length) ? Array.from({ length }, (_, index) => Number(((first + index) * gap).toPrecision(12))) : [];
}

/** So that no difference overflows. */
const drawable = (value) => Math.max(-1e300, Math.min(1e300, value));
/** How far `value` is along the way from `low` to `high`. */
const share = (value, low, high) => (drawable(value) - low) / (high - low);

/** The least and the greatest of `values`, moved apart if they are all but equal. */
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (isNumber(value)) [low, high] = [Math.min(low, drawable(value)), Math.max(high, drawable(value))];
  if (low > high || Math.max(-low, high) < 1e-290) return [0, 1];
  if (high - low > 1e-9 * Math.abs(high)) return [low, high];
  return [low - Math.abs(low) / 2, high + Math.abs(high) / 2];
}
