// What the page says about itself: a silent server, a missing run, a new one, no chart library.

import { button, element, prose, Slot } from "./dom.js";

export class Messages {
  #errors = new Slot("div.errors");
  #news = new Slot("div.news");
  #actions;
  node = element("div.messages", this.#errors.node, this.#news.node);

  constructor(actions) {
    this.#actions = actions;
    this.#errors.node.setAttribute("role", "alert");
    this.#news.node.setAttribute("role", "status");
  }

  draw(state) {
    const { choose, dismissNews, retryPlotly } = this.#actions;
    const { data, runs, seen, plotly } = state;
    const missing = data ? runs.filter((name) => !data.names.includes(name)) : [];
    const errors = [
      state.failure && serverProblem(state),
      ...missing.map((name) => `The run “${name}” is not in these logs. It will be shown if it appears.`),
    ].filter(Boolean);
    const noCharts = plotly instanceof Error && plotlyProblem(plotly);
    this.#errors.show([errors, noCharts], () => [
      errors.map((text) => element("p.error", text)),
      noCharts && element("p.error", prose(noCharts), button("Try again", retryPlotly)),
    ]);

    const fresh = data?.names.filter((name) => !seen.includes(name) && !runs.includes(name)) ?? [];
    this.#news.show([fresh, runs], () => {
      if (!fresh.length) return [];
      const name = fresh.at(-1);
      return element(
        "p",
        `New run: “${name}”${fresh.length > 1 ? `, and ${fresh.length - 1} more` : ""}.`,
        button("Show", () => choose([name])),
        button("Compare", () => choose([runs[0], name])),
        button("Dismiss", dismissNews),
      );
    });
  }
}

function serverProblem({ failure, answeredAt }) {
  const what = failure.answered
    ? `The logs could not be read (${failure.message}).`
    : "TensorBoard is not answering.";
  const age = answeredAt ? ` This page is as it was at ${answeredAt.toLocaleTimeString()}.` : "";
  return `${what}${age} Trying again.`;
}

const plotlyProblem = (error) =>
  error.missing
    ? "The full charts need plotly. Run `pip install plotly` where TensorBoard runs."
    : `The chart library, plotly, did not load: ${error.message}.`;

export const emptyState = () =>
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
