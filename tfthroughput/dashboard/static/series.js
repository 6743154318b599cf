// Workers hand over batches in bursts, so single steps say little. The charts show means over
// short stretches of whatever range is in view, and zooming in shows the detail.

const STRETCHES = 40;

export function stepRange(series) {
  const ends = Object.values(series).flatMap(({ steps }) => [steps[0], steps.at(-1)]);
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  return first < last ? [first, last] : [first - 1, last + 1];
}

/** Each point stands for the steps since the one before it. A rate takes the harmonic mean. */
function means({ steps, values }, width, isRate) {
  const scale = (value) => (isRate ? 1 / value : value);
  const result = { steps: [], values: [] };
  let [sum, count] = [0, 0];
  steps.forEach((step, n) => {
    const weight = n ? step - steps[n - 1] : 1;
    sum += weight * scale(values[n]);
    count += weight;
    // At the end, a stretch that is too short joins the one before it.
    const left = steps.at(-1) - step;
    const closes = Math.ceil(steps[n + 1] / width) !== Math.ceil(step / width) && left >= width / 2;
    if (closes || !left) {
      result.steps.push(step);
      result.values.push(scale(sum / count));
      [sum, count] = [0, 0];
    }
  });
  if (result.steps[0] > steps[0]) {
    result.steps.unshift(steps[0]);
    result.values.unshift(result.values[0]);
  }
  return result;
}

export function smoothed(series, [first, last] = stepRange(series)) {
  const width = Math.ceil((last - first) / STRETCHES);
  return Object.fromEntries(
    Object.entries(series).map(([tag, points]) => [
      tag,
      means(points, width, tag.endsWith("_per_second")),
    ]),
  );
}
