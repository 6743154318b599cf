// The input pipeline: a row of its stages with the limiting one marked, and its workers.

import { bar, element, number, percent } from "./dom.js";

const STRATEGIES = new Map([
  ["rewritten", "split by iteration"],
  ["indexed", "split by item"],
  ["sharded", "split by shard"],
  ["mapped", "only the mapped function"],
]);

const isKnown = Number.isFinite;
const workers = (count) => `${count} worker${count === 1 ? "" : "s"}`;

export function pipeline(report) {
  const { stages, converter, reuse_hit_rate: hitRate } = report;
  const reuse = isKnown(hitRate) && element("span.reuse", `Reuse hit rate ${percent(hitRate)}.`);
  if (!stages.length && !converter && !reuse) return [];
  const legend = element("span.legend", "Each stage’s share of the time");
  return element(
    "div.pipeline",
    stages.length > 0 && [element("div.caption", element("h3", "The input pipeline"), legend), element("ol.stages", stages.map(stage), model(report))],
    (converter || reuse) && element("p.workers", converter && converted(converter), converter && reuse && " ", reuse),
  );
}

function stage({ name, file, place, share, ms_per_element: ms, parallelism, is_limiting: limits }) {
  return element(
    limits ? "li.stage.limiting" : "li.stage",
    element("b", String(name ?? "unnamed")),
    place && Object.assign(element("span.place", place), { title: file }),
    isKnown(share) && element("span.load", percent(share), element("span.meter", bar(share, limits ? "data_wait" : "overhead"))),
    isKnown(ms) && element("span", `${number(ms)} ms each`),
    isKnown(parallelism) && parallelism > 1 && element("span", `${Math.round(parallelism)} in parallel`),
    limits && element("b.mark", "Limiting"),
  );
}

function model({ step_ms: ms, compute_fraction: share }) {
  const time = isKnown(ms) && isKnown(share) && element("span", `${number(ms * share)} ms a step`);
  return element("li.model", element("b", "Model"), time);
}

function converted({ strategy, workers: count, busy_fraction: busy }) {
  const load = busy == null ? "" : `, busy ${percent(busy)} of the time`;
  const how = STRATEGIES.get(strategy) ?? strategy;
  return [element("span.code", `to_tf_dataset: ${how}`), `${workers(count)}${load}.`];
}
