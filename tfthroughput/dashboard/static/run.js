// One run's column: verdict, next step, figures, evidence, charts and the converter's plan.

import { Charts, PARTS } from "./charts.js";
import { bar, element, fill, number, percent, prose } from "./dom.js";

export class RunView {
  #summary = element("section.summary");
  #evidence = element("section.evidence");
  #plan = element("section.plan");
  #shown = null;
  charts = new Charts();
  node = element(
    "article",
    this.#summary,
    element("div.details", this.charts.node, this.#evidence, this.#plan),
  );

  update(run) {
    // Rebuilding would drop the reader's text selection, so do it only for news.
    const content = JSON.stringify([run.report, run.problem]);
    if (content === this.#shown) return;
    this.#shown = content;
    fill(this.#summary, summary(run));
    fill(this.#evidence, run.report && evidence(run));
    fill(this.#plan, run.report?.converter && plan(run.report.converter));
  }
}

function summary({ name, report, headline, problem }) {
  const title = element("h2", name === "." ? "The log folder itself" : name);
  if (!report) {
    const none = "This run has no report. ThroughputMonitor writes one after a few steps.";
    return [title, element("p.problem", problem ?? none)];
  }
  return [
    element("header", title, element("span.verdict", report.verdict)),
    headline.map((sentence) => element("p.headline", prose(sentence))),
    hotLines(report),
    report.converter && workers(report.converter),
    report.next_step && element("p.next", element("b", "Next "), prose(report.next_step)),
    element("div.spacer"),
    figures(report),
    split(report),
  ];
}

function figures(report) {
  const cards = report.gpus.filter((card) => card.in_use !== false);
  const loads = cards.map((card) => card.utilization_percent).filter((load) => load != null);
  const load = loads.length ? loads.reduce((a, b) => a + b) / loads.length / 100 : null;
  const figure = (kind, label, value, format) =>
    element(
      `div.${kind}`,
      element("dt", label),
      value == null ? element("dd.unknown", "not available") : element("dd", format(value)),
    );
  return element(
    "dl.figures",
    figure("step-time", "Step time", report.step_ms, (ms) => `${number(ms)} ms`),
    figure("samples", "Samples per second", report.samples_per_second, number),
    figure("gpu-load", "GPU utilisation", load, percent),
    figure("steps", "Steps", report.steps, (steps) => steps.toLocaleString("en")),
  );
}

function split(report) {
  const parts = PARTS.map((part) => ({ ...part, share: report[`${part.key}_fraction`] }));
  if (parts.some(({ share }) => share == null)) return [];
  const entry = ({ key, label, share }) =>
    element("span", element(`i.${key}`), `${label} `, element("b", percent(share)));
  return [
    element("div.split", parts.map(({ key, share }) => bar(share, key))),
    element("div.shares", parts.map(entry)),
  ];
}

function evidence({ report, findings, cards }) {
  const said = findings.some(([code]) => code === "no-gpu");
  const notes = [
    ...cards,
    report.gpus_unavailable && !said && `GPU figures are not available: ${report.gpus_unavailable}.`,
  ].filter(Boolean);
  return [
    findings.length + notes.length > 0 && element("h3", "Findings"),
    findings.map(([code, text]) => element("p.finding", element("span.code", code), prose(text))),
    notes.map((note) => element("p.note", note)),
  ];
}

function hotLines({ hot_lines: lines, source_cpu_fraction: cpu }) {
  if (!lines.length) return [];
  const kind = cpu != null && `${percent(cpu)} CPU, ${percent(1 - cpu)} I/O or other waiting`;
  return element(
    "div",
    element("div.caption", element("h3", "The loader’s slowest lines"), element("span.legend", kind)),
    element("table.hot-lines", element("tbody", lines.map(hotLine))),
  );
}

function hotLine({ share, place, file, source }) {
  const where = element("td.place", place);
  const code = element("td.source", element("code", source));
  where.title = file;
  code.title = source;
  return element(
    "tr",
    element("td.share", percent(share)),
    element("td.meter", element("div", bar(share, "data_wait"))),
    where,
    code,
  );
}

function workers({ strategy, workers: count, busy_fraction: busy }) {
  const load = busy == null ? "" : `, busy ${percent(busy)} of the time`;
  return element(
    "p.workers",
    element("span.code", `to_tf_dataset: ${strategy}`),
    `${count} worker${count === 1 ? "" : "s"}${load}.`,
  );
}

function plan({ reason, plan_text: text }) {
  return [element("h3", "The converter’s plan"), element("pre", String(text || reason || ""))];
}
