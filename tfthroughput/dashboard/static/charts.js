// A run's charts. They share the step axis, and runs side by side share each value axis.
// Plotly reads its labels as markup, so it is given no text from a log.

import { element, fill } from "./dom.js";
import { smoothed, stepRange } from "./series.js";

export const PARTS = [
  { key: "compute", label: "Compute" },
  { key: "data_wait", label: "Data wait" },
  { key: "callback", label: "Callbacks" },
  { key: "overhead", label: "Overhead" },
];
const CARD_COLOURS = ["green", "sky", "vermilion", "callback", "data_wait", "compute", "overhead"];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function line(series, label, colourName, { scale = 1, dash = "solid" } = {}) {
  if (!series) return [];
  return {
    name: label,
    x: series.steps,
    y: series.values.map((value) => value * scale),
    mode: series.steps.length === 1 ? "markers" : "lines",
    marker: { color: colour(colourName) },
    line: { color: colour(colourName), width: 2, dash },
  };
}

function stack(series) {
  const layers = PARTS.filter(({ key }) => series[`throughput/${key}_ms`]).map(({ key, label }) => ({
    ...line(series[`throughput/${key}_ms`], label, key),
    stackgroup: "step",
    stackgaps: "interpolate",
    line: { width: 0, color: colour(key) },
    fillcolor: colour(key),
    fillpattern:
      key === "data_wait" ? { shape: "/", bgcolor: colour(key), fgcolor: colour("hatch") } : {},
  }));
  return layers.length ? layers : [line(series["throughput/step_ms"], "Step", "overhead")].flat();
}

function perCard(series, lines) {
  const numbers = Object.keys(series).flatMap((tag) => tag.match(/^gpu\/(\d+)\//)?.[1] ?? []);
  return [...new Set(numbers)]
    .sort((a, b) => a - b)
    .flatMap((n, place) =>
      lines((name) => series[`gpu/${n}/${name}`], `GPU ${n}`, CARD_COLOURS[place % 7]),
    )
    .flat();
}

const CHARTS = {
  step: { title: "Step time (ms)", height: 170, traces: stack },
  utilisation: {
    title: "GPU utilisation (%)",
    top: 100,
    legend: true,
    traces: (series) => perCard(series, (get, card, hue) => line(get("utilization_percent"), card, hue)),
  },
  memory: {
    title: "GPU memory (GB)",
    legend: true,
    traces: (series) =>
      perCard(series, (get, card, hue) => [
        line(get("memory_used_bytes"), `${card} reserved`, hue, { scale: 1e-9 }),
        line(get("memory_in_use_bytes"), `${card} in use`, hue, { scale: 1e-9, dash: "dot" }),
      ]),
  },
  rate: {
    title: "Samples per second",
    traces: (series) => [line(series["throughput/samples_per_second"], "Samples/s", "accent")].flat(),
  },
  workers: {
    title: "Workers busy (%)",
    top: 100,
    traces: (series) =>
      [line(series["throughput/worker_busy_fraction"], "Busy", "accent", { scale: 100 })].flat(),
  },
};

/** The highest value that each chart has to show for any of these sets of series. */
export function ceilings(sets) {
  const values = (kind, series) =>
    kind === "step"
      ? (series["throughput/step_ms"]?.values ?? [])
      : CHARTS[kind].traces(series).flatMap((trace) => trace.y);
  return Object.fromEntries(
    Object.entries(CHARTS).map(([kind, { top }]) => [
      kind,
      top ?? Math.max(0, ...sets.flatMap((series) => values(kind, series))),
    ]),
  );
}

export class Charts {
  #figures = new Map();
  #zoom = null;
  #latest = null;

  constructor() {
    for (const [kind, { title, height = 96 }] of Object.entries(CHARTS)) {
      const plot = element("div.plot");
      const legend = element("span.legend");
      plot.style.height = `${height}px`;
      plot.setAttribute("role", "img");
      plot.setAttribute("aria-label", `${title}, by step`);
      const node = element(`figure.${kind}`, element("figcaption", element("h3", title), legend), plot);
      node.hidden = true;
      this.#figures.set(kind, { node, plot, legend });
    }
    this.node = element("section.charts", [...this.#figures.values()].map(({ node }) => node));
  }

  async draw(logged, sharedTops) {
    this.#latest = [logged, sharedTops];
    const range = this.#zoom ?? stepRange(logged);
    const series = smoothed(logged, range);
    const tops = this.#zoom ? ceilings([series]) : sharedTops;
    for (const [kind, { node, plot, legend }] of this.#figures) {
      const traces = CHARTS[kind].traces(series);
      node.hidden = !traces.length;
      if (node.hidden) continue;
      fill(legend, CHARTS[kind].legend && traces.map(legendEntry));
      const isNew = !plot.data;
      await Plotly.react(plot, traces, layout([...range], tops[kind], plot), {
        displayModeBar: false,
        doubleClick: "autosize",
        showTips: false,
      });
      if (isNew) plot.on("plotly_relayout", (change) => this.#follow(change));
    }
  }

  #follow(change) {
    const range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (!range.includes(undefined)) this.#zoom = range;
    else if (change["xaxis.autorange"]) this.#zoom = null;
    else return;
    this.draw(...this.#latest);
  }

  dispose() {
    for (const { plot } of this.#figures.values()) if (plot.data) Plotly.purge(plot);
  }
}

function legendEntry({ name, line }) {
  const sample = element("i");
  sample.style.borderTop = `2px ${line.dash === "dot" ? "dotted" : "solid"} ${line.color}`;
  return element("span", sample, name);
}

function layout(range, top, plot) {
  const axis = { gridcolor: colour("rule"), zeroline: false };
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 44, r: 12, t: 6, b: 22, pad: 4 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: colour("font"), size: 11, color: colour("muted") },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("rule"), font: { color: colour("text") } },
    xaxis: {
      ...axis,
      range,
      showgrid: false,
      tickprefix: "step ",
      showtickprefix: "first",
      hoverformat: ",d",
      spikethickness: -1,
      spikecolor: colour("muted"),
    },
    yaxis: { ...axis, range: [0, 1.06 * top || 1], fixedrange: true, nticks: 4, hoverformat: ",.1f" },
  };
}
