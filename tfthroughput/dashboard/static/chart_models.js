// What each chart shows, as plain data. Runs side by side share the step axis and each value axis.

import { theme } from "./dom.js";
import { means, peaks, stepRange } from "./series.js";

export const PARTS = [
  { key: "compute", label: "Compute" },
  { key: "data_wait", label: "Data wait" },
  { key: "callback", label: "Callbacks" },
  { key: "overhead", label: "Overhead" },
];
export const MARGIN = { l: 44, r: 12, t: 8, b: 22 };
const SPIKE_RATIO = 3;
const SLOWEST = "throughput/slowest_step_ms";
const CARD_COLOURS = ["green", "sky", "vermilion", "callback", "data_wait", "compute", "overhead", "olive"];

/** Past the palette, hues a golden angle apart, which never repeat. */
const cardColour = (n) =>
  n < CARD_COLOURS.length ? theme(CARD_COLOURS[n]) : `hsl(${Math.round(n * 137.5) % 360}, 55%, 45%)`;

/** A list of the one curve, or an empty list if the run has no such series. */
function curve({ run, range }, tag, name, colour, { scale = 1, style = "solid" } = {}) {
  if (!run.series[tag]) return [];
  const { x, y } =
    tag === SLOWEST
      ? peaks(run.series[tag], range)
      : means(run.series[tag], range, run.breaks, tag.endsWith("_per_second"));
  return [{ name, colour, style, x, y: y.map((value) => value * scale) }];
}

function stepCurves(view) {
  const parts = PARTS.flatMap(({ key, label }) =>
    curve(view, `throughput/${key}_ms`, label, theme(key), { style: key === "data_wait" ? "hatched" : "area" }),
  );
  return [
    ...(parts.length ? parts : curve(view, "throughput/step_ms", "Step", theme("overhead"), { style: "area" })),
    ...curve(view, SLOWEST, "Slowest step", theme("text"), { style: "points" }),
  ];
}

function perCard({ run }, curves) {
  const numbers = Object.keys(run.series).flatMap((tag) => tag.match(/^gpu\/(\d+)\//)?.[1] ?? []);
  return [...new Set(numbers)]
    .sort((a, b) => a - b)
    .flatMap((n, place) => curves(`gpu/${n}`, `GPU ${n}`, cardColour(place)));
}

export const CHARTS = {
  step: { title: "Step time (ms)", height: 180, curves: stepCurves },
  utilisation: {
    title: "GPU utilisation (%)",
    top: 100,
    legend: true,
    curves: (view) => perCard(view, (tag, card, hue) => curve(view, `${tag}/utilization_percent`, card, hue)),
  },
  memory: {
    title: "GPU memory (GB)",
    key: [["reserved", "solid"], ["in use", "dot"]],
    curves: (view) =>
      perCard(view, (tag, card, hue) => [
        ...curve(view, `${tag}/memory_used_bytes`, `${card} reserved`, hue, { scale: 1e-9 }),
        ...curve(view, `${tag}/memory_in_use_bytes`, `${card} in use`, hue, { scale: 1e-9, style: "dot" }),
      ]),
  },
  rate: {
    title: "Samples per second",
    curves: (view) => curve(view, "throughput/samples_per_second", "Samples/s", theme("accent")),
  },
  workers: {
    title: "Workers busy (%)",
    top: 100,
    curves: (view) => curve(view, "throughput/worker_busy_fraction", "Busy", theme("accent"), { scale: 100 }),
  },
};

export const isStacked = ({ style }) => style === "area" || style === "hatched";

/** The upper edge of the stacked curves. */
export function stackTop(curves) {
  const layers = curves.filter(isStacked);
  const x = layers[0]?.x ?? [];
  return { x, y: x.map((_, n) => layers.reduce((sum, { y }) => sum + (y[n] ?? 0), 0)) };
}

/** The slowest step in view, as `{step, ms}`. */
export function slowestStep(curves) {
  const { x, y } = curves.find(({ style }) => style === "points") ?? { y: [] };
  const ms = Math.max(...y);
  return y.length ? { step: x[y.indexOf(ms)], ms } : null;
}

const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

/** The highest mean step time that is not a spike. */
function usualTop(curves) {
  const means = stackTop(curves).y.sort((a, b) => a - b);
  return highest(means.filter((ms) => ms <= SPIKE_RATIO * means[means.length >> 1]));
}

/** For each run, `{curves, range, top, hasSpikes, fitStarts, reportedFit}` by kind of chart. */
export function chartModels(runs, { zoom, cutSpikes }) {
  const range = zoom ?? stepRange(runs);
  const models = runs.map(() => ({}));
  for (const [kind, chart] of Object.entries(CHARTS)) {
    const sets = runs.map((run) => chart.curves({ run, range }));
    const peak = highest(sets.flatMap((curves) => [stackTop(curves), ...curves]).flatMap(({ y }) => y));
    const usual = highest(sets.map(usualTop));
    const hasSpikes = usual > 0 && peak > SPIKE_RATIO * usual;
    const top = 1.08 * (chart.top ?? (hasSpikes && cutSpikes ? usual : peak)) || 1;
    runs.forEach(({ fit_starts: fitStarts, reported_fit: reportedFit }, n) => {
      models[n][kind] = { curves: sets[n], range, top, hasSpikes, fitStarts, reportedFit };
    });
  }
  return models;
}
