// The Throughput tab: the choice of runs, the theme, and keeping up with training.

import { ceilings } from "./charts.js";
import { element, fill } from "./dom.js";
import { RunView } from "./run.js";
import { smoothed } from "./series.js";

const POLL_MS = 3000;

function load(tag, attributes) {
  return new Promise((resolve) => {
    const handlers = { onload: () => resolve(true), onerror: () => resolve(false) };
    document.head.append(Object.assign(document.createElement(tag), attributes, handlers));
  });
}

const emptyState = () =>
  element(
    "section.empty",
    element("h2", "No monitored run yet"),
    element("p", "Add the callback, with a log folder inside the one that TensorBoard is reading:"),
    element(
      "pre",
      "from tfthroughput import ThroughputMonitor\n\n" +
        'model.fit(data, callbacks=[ThroughputMonitor(log_dir="logs/run-1")])',
    ),
    element("p", "Or leave the script as it is:"),
    element("pre", "tfthroughput run --log-dir logs/run-1 train.py"),
    element("p.note", "This page updates by itself once the first steps are logged."),
  );

class Page {
  #first = element("select.first");
  #second = element("select.second");
  #controls = element(
    "nav",
    element("label", "Run", this.#first),
    element("label", "Compare with", this.#second),
  );
  #notices = element("div.notices");
  #error = element("p.error");
  #main = element("main");
  #views = new Map();
  #chosen = [];
  #pinned = false;
  #data = null;
  #text = null;
  #options = null;
  #requests = 0;
  #plotly = null;

  constructor() {
    this.#controls.hidden = true;
    this.#error.setAttribute("role", "alert");
    this.#controls.append(this.#notices);
    this.#controls.onchange = () => {
      this.#chosen = [this.#first.value, this.#second.value].filter(Boolean);
      this.#pinned = true;
      this.#text = this.#options = null;
      this.refresh();
    };
    document.body.append(this.#controls, this.#error, this.#main);
  }

  async refresh() {
    const request = ++this.#requests;
    try {
      const query = new URLSearchParams(this.#chosen.map((name) => ["run", name]));
      const response = await fetch(`./data?${query}`);
      const text = await response.text();
      if (request !== this.#requests) return;
      if (!response.ok) throw new Error(JSON.parse(text).error);
      if (text !== this.#text) {
        fill(this.#error);
        this.#show(JSON.parse(text));
        this.#text = this.#chosen.length ? text : null;
        await this.draw();
      }
    } catch (error) {
      this.#text = null;
      fill(this.#error, `The logs could not be read (${error.message}). Trying again.`);
    }
  }

  #show(data) {
    const shown = data.runs.map((run) => run.name);
    if (!this.#pinned) {
      // Live runs take turns at being the newest. Choose afresh only when a run comes or goes.
      const stale = this.#chosen.length && data.names.length !== this.#data.names.length;
      this.#chosen = stale ? [] : shown;
    }
    this.#data = data;
    this.#offer(data.names, shown);
    fill(this.#notices, data.notices.map((notice) => element("p", notice)));
    if (JSON.stringify(shown) !== JSON.stringify([...this.#views.keys()]) || !shown.length) {
      for (const view of this.#views.values()) view.charts.dispose();
      this.#views = new Map(shown.map((name) => [name, new RunView()]));
      fill(this.#main, shown.length ? [...this.#views.values()].map((v) => v.node) : emptyState());
    }
    for (const run of data.runs) this.#views.get(run.name).update(run);
  }

  #offer(names, shown) {
    this.#controls.hidden = !names.length;
    const sorted = [...names].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const options = JSON.stringify([sorted, shown]);
    if (options === this.#options) return; // Refilling would close an open list.
    this.#options = options;
    const choices = (current) => sorted.map((name) => new Option(name, name, false, name === current));
    fill(this.#first, choices(shown[0]));
    fill(this.#second, new Option("none", ""), choices(shown[1]));
  }

  async draw() {
    if (!this.#data?.runs.length) return;
    // The library takes a second to start, so the verdict is on the page before it is asked for.
    this.#plotly ??= load("script", { src: "./plotly.js" });
    if (!(await this.#plotly)) {
      fill(this.#error, "The charts need the plotly package: pip install plotly");
    } else if (innerWidth) {
      const { runs } = this.#data;
      const tops = ceilings(runs.map((run) => smoothed(run.series)));
      for (const run of runs) await this.#views.get(run.name)?.charts.draw(run.series, tops);
    }
  }
}

/** TensorBoard marks its own page, of which this one is a frame, when it is dark. */
function followTheme(onChange) {
  const host = parent.document.body;
  const apply = () => {
    document.body.classList.toggle("dark", host.classList.contains("dark-mode"));
    onChange();
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

export async function render() {
  await load("link", { rel: "stylesheet", href: "./style.css" });
  const page = new Page();
  followTheme(() => page.draw());
  let resizing;
  addEventListener("resize", () => {
    clearTimeout(resizing);
    resizing = setTimeout(() => page.draw(), 100);
  });
  await page.refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    // Behind another of TensorBoard's tabs, the frame has no size.
    if (!document.hidden && innerWidth) await page.refresh();
  }
}
