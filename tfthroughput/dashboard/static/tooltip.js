// The figures under the pointer. Plotly's own tooltip is cut off at the edge of a low chart.

import { MARGIN } from "./chart_models.js";
import { count, element, fill, number } from "./dom.js";

const GAP = 14; // Pixels.
const SNAP = 6;

/** A short line in a curve's colour and style. */
export function sample({ colour, style }) {
  const node = element("i");
  const borders = { solid: "2px solid", dot: "2px dotted", points: "0 none" };
  node.style.borderTop = `${borders[style] ?? "8px solid"} ${colour}`;
  return node;
}

export class Tooltip {
  node = Object.assign(element("div.tooltip"), { hidden: true, role: "tooltip" });
  model = null;

  constructor(plot) {
    const hide = () => (this.node.hidden = true);
    plot.addEventListener("pointermove", (event) => this.#show(event, plot.getBoundingClientRect()));
    for (const type of ["pointerleave", "pointerdown", "keydown", "wheel"]) {
      plot.addEventListener(type, hide);
    }
    new ResizeObserver(hide).observe(plot);
  }

  #show({ clientX, clientY, buttons }, box) {
    const { node } = this;
    const { curves, range: [first, last] } = this.model;
    const stepsPerPixel = (last - first) / (box.width - MARGIN.l - MARGIN.r);
    const step = first + (clientX - box.left - MARGIN.l) * stepsPerPixel;
    const rows = readings(curves, step, SNAP * stepsPerPixel);
    node.hidden = Boolean(buttons) || !rows.length;
    if (node.hidden) return;
    const entry = ({ curve, name, value }) => [element("span", sample(curve), name), element("b", number(value))];
    fill(node, element("h3", rows[0].steps), rows.map(entry));
    const { clientWidth, clientHeight } = document.documentElement;
    const fitsRight = clientX + GAP + node.offsetWidth <= clientWidth;
    node.style.left = `${Math.max(0, fitsRight ? clientX + GAP : clientX - GAP - node.offsetWidth)}px`;
    node.style.top = `${Math.max(0, Math.min(clientY + GAP, clientHeight - node.offsetHeight))}px`;
  }
}

/** Each curve's value at a step. A spike within `reach` steps draws the pointer to itself. */
function readings(curves, pointed, reach) {
  const points = curves.find(({ style }) => style === "points");
  const highest = (from, to) =>
    points?.x.reduce((best, x, n) => (from < x && x <= to && !(points.y[best] >= points.y[n]) ? n : best), -1) ?? -1;
  const step = points?.x[highest(pointed - reach, pointed + reach)] ?? pointed;
  const rows = curves.flatMap((curve) => {
    const n = curve === points ? -1 : curve.x.findIndex((x) => x >= step);
    if (n < 1) return [];
    const [from, to] = [curve.x[n - 1], curve.x[n]];
    const steps = from + 1 === to ? `Step ${count(to)}` : `Mean of steps ${count(from + 1)} to ${count(to)}`;
    return { curve, name: curve.name, value: curve.y[n], steps, from, to };
  });
  const n = rows.length ? highest(rows[0].from, rows[0].to) : -1;
  return n < 0 ? rows : [...rows, { curve: points, name: `Slowest: step ${count(points.x[n])}`, value: points.y[n] }];
}
