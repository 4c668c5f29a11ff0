// Axes: from values to pixels and back, and where their ticks go.

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

function nearestIndex(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (value - sorted[middle] < sorted[middle + 1] - value) high = middle;
    else low = middle + 1;
  }
  return low;
}

function linearTicks(low, high, count, leastStep = 0) {
  const rough = Math.max((high - low) / count, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * 1.3 >= rough);
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, 3 * count) || 0;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(15)));
}

function logTicks(low, high, count) {
  const decades = Math.log10(high) - Math.log10(low);
  if (decades < 0.9) return linearTicks(low, high, count);
  const stride = Math.ceil(decades / (count + 1));
  const factors = decades < 2 ? [1, 2, 5] : decades < 3 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low) / stride) * stride; power <= Math.log10(high); power += stride) {
    ticks.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// `from` and `to` are the pixels of the ends, and `margin` is the share of the range to add at each.
function makeScale([low, high], [from, to], { log = false, margin = 0, keepZero = false } = {}) {
  // The difference of the very largest floats is not finite.
  const forward = log ? Math.log10 : (value) => clamp(value, -1e307, 1e307);
  const back = log ? (place) => 10 ** clamp(place, -323, 308) : (place) => place;
  let [start, end] = [forward(low), forward(high)];
  const flat = end - start <= Math.abs(end) * 1e-13;
  const room = flat ? (log ? 0.3 : Math.abs(end) / 10 || 1) : (end - start) * margin;
  [start, end] = [keepZero && !log && start === 0 ? 0 : start - room, end + room];
  return {
    low: back(start),
    high: back(end),
    pixel: (value) => from + ((forward(value) - start) / (end - start)) * (to - from),
    value: (pixel) => back(start + ((pixel - from) / (to - from)) * (end - start)),
  };
}

// All of an axis's labels are written alike.
function tickLabels(ticks) {
  const sizes = ticks.filter(Boolean).map(Math.abs);
  const [least, most] = extent(sizes);
  return ticks.map((tick) => {
    if (!tick) return "0";
    if (least < 1e-4 || most >= 1e15) return tick.toExponential().replace("e+", "e");
    return tick.toLocaleString("en-US", { notation: most >= 1e4 ? "compact" : "standard", maximumSignificantDigits: 14 });
  });
}
