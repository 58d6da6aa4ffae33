// Maps values to pixels, and chooses the ticks of an axis.

/** Returns about `count` round numbers from `low` to `high`, at least `minGap` apart. */
function ticks(low, high, count, minGap = 0) {
  const rough = Math.max((high - low) / count, minGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * 1.35 >= rough / power);
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step) - first + 1, 4 * count) || 0;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(14)));
}

function logTicks(low, high, count) {
  const from = Math.log10(low);
  const to = Math.log10(high);
  if (to - from < 1) return ticks(low, high, count);
  if (to - from > 2.5) return ticks(from, to, count, 1).map((power) => Number(`1e${power}`));
  const powers = [0, 1, 2, 3].map((more) => Math.floor(from) + more);
  const round = powers.flatMap((power) => [1, 2, 5].map((factor) => Number(`${factor}e${power}`)));
  return round.filter((value) => value >= low && value <= high);
}

/** Returns a short label, such as "2.5k", for each value. No label is rounded. */
function tickLabels(values) {
  const largest = Math.max(...values.map(Math.abs));
  return values.map((value) => {
    const size = Math.abs(value);
    if (value && (size >= 1e15 || size < 1e-4 || largest < 1e-3)) return value.toExponential().replace("+", "");
    const thousands = largest < 1e4 || size < 1e3 ? 0 : Math.floor(Math.log10(size) / 3);
    return Number((value / 1000 ** thousands).toPrecision(14)) + ["", "k", "M", "B", "T"][thousands];
  });
}

/** Returns a function that maps values to the pixels from `start` to `end`. Its `invert` maps them back. */
function scale(low, high, start, end, isLog = false) {
  const transform = isLog ? Math.log10 : (value) => value;
  const from = transform(low);
  const span = transform(high) - from;
  const toPixel = (value) => start + ((transform(value) - from) / span) * (end - start);
  toPixel.invert = (pixel) => {
    const transformed = from + ((pixel - start) / (end - start)) * span;
    return isLog ? 10 ** transformed : transformed;
  };
  return toPixel;
}

/** Returns a range with some room around `low` and `high`, which may be equal. */
function padded(low, high, isLog) {
  if (isLog) return padded(Math.log10(low), Math.log10(high), false).map((power) => 10 ** Math.min(power, 308));
  const size = Math.max(Math.abs(low), Math.abs(high));
  const room = high - low > size * 1e-10 ? (high - low) * 0.06 : size * 0.05 || 1;
  return [low - room, high + room];
}

/** Returns the index of the first of the sorted `steps` that is at least `step`. */
function bisect(steps, step) {
  let low = 0;
  let high = steps.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}
