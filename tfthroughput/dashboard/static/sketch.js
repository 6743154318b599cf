// The step-time chart in outline, for the second in which Plotly starts, or if it never does.

import { isStacked, MARGIN, stackTop } from "./chart_models.js";
import { count, number, theme } from "./dom.js";

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function sketch({ curves, range: [first, last], top }, width, height) {
  const [left, right, bottom] = [MARGIN.l, width - MARGIN.r, height - MARGIN.b];
  const toX = (step) => left + (right - left) * Math.min(1, Math.max(0, (step - first) / (last - first)));
  const toY = (value) => bottom - ((bottom - MARGIN.t) * value) / top;
  const layers = curves.filter((curve) => isStacked(curve) && curve.x.length);
  const areas = layers.map(({ colour }, n) => {
    const { x, y } = stackTop(layers.slice(0, n + 1));
    const edge = x.map((step, at) => `V${toY(y[at])}H${toX(step)}`).join("");
    return svg("path", { d: `M${toX(x[0])},${bottom}${edge}V${bottom}Z`, fill: colour });
  });
  const points = curves
    .filter(({ style }) => style === "points")
    .flatMap(({ x, y, colour }) => x.map((step, n) => svg("circle", { cx: toX(step), cy: toY(y[n]), r: 2, fill: colour })));
  const label = (x, y, anchor, text) =>
    svg("text", { x, y, "text-anchor": anchor, "font-size": 11, fill: theme("muted") }, text);
  return svg(
    "svg",
    { class: "sketch", width, height },
    ...areas.reverse(),
    ...points,
    label(left - 4, MARGIN.t + 4, "end", number(top)),
    label(left - 4, bottom, "end", "0"),
    label(left, height - 5, "start", `step ${count(first)}`),
    label(right, height - 5, "end", count(last)),
  );
}
