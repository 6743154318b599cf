// Draws one chart with Plotly. It reads its labels as markup, so it is given no text from a log.

import { isStacked, MARGIN } from "./chart_models.js";
import { theme } from "./dom.js";

const MOST_BOUNDARIES = 60;
const MOST_LABELS = 6;

export function drawPlot(node, model, labelsFits) {
  const axis = { gridcolor: theme("rule"), zeroline: false };
  const layout = {
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { ...MARGIN, pad: 4, autoexpand: false },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: theme("font"), size: 11, color: theme("muted") },
    showlegend: false,
    hovermode: false,
    xaxis: { ...axis, range: [...model.range], showgrid: false, ...stepTicks(model.range, node.clientWidth) },
    yaxis: { ...axis, range: [0, model.top], fixedrange: true, nticks: 4 },
    ...fitMarks(model, labelsFits),
  };
  const config = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
  Plotly.react(node, model.curves.map(trace), layout, config);
}

function stepTicks([first, last], width) {
  const nticks = Math.max(2, Math.min(last - first, Math.floor(width / 90)));
  return { nticks, tickformat: ",d", tickprefix: "step ", showtickprefix: "first" };
}

function trace(curve) {
  const { name, x, y, colour: color, style } = curve;
  if (style === "points") {
    // A stem down to the axis shows a spike that is narrower than a pixel.
    const stems = { type: "percent", symmetric: false, value: 0, valueminus: 100, width: 0, thickness: 1 };
    const error_y = { ...stems, color: `${color}22` };
    return { name, x, y, mode: "markers", marker: { color, size: 4 }, error_y, cliponaxis: false };
  }
  // A mean is level over its interval: a slope would show times that no step took.
  const line = { color, shape: "vh" };
  if (!isStacked(curve)) return { name, x, y, mode: "lines", line: { ...line, width: 2, dash: style } };
  const fillpattern = style === "hatched" ? { shape: "/", bgcolor: color, fgcolor: theme("hatch") } : {};
  return { name, x, y, mode: "lines", line: { ...line, width: 0 }, stackgroup: "step", fillcolor: color, fillpattern };
}

/** A line between fits, and a veil over those that the report does not cover. */
function fitMarks({ fitStarts: starts, reportedFit, range: [first, last] }, labelsFits) {
  if (starts.length < 2) return { shapes: [], annotations: [] };
  const upright = (x0, x1) => ({ x0, x1, yref: "paper", y0: 0, y1: 1 });
  const fits = starts
    .map((start, n) => ({ n, start, end: starts[n + 1] ?? Infinity }))
    .filter(({ start, end }) => start < last && end > first);
  const lines = fits
    .filter(({ n, start }) => n && start >= first)
    .slice(-MOST_BOUNDARIES)
    .map(({ start }) => ({ type: "line", ...upright(start, start), line: { color: theme("text"), width: 1, dash: "dash" } }));
  const veils = (reportedFit == null ? [] : [[first, reportedFit ? starts[reportedFit] : first], [starts[reportedFit + 1], last]])
    .filter(([from, to]) => from < to)
    .map((ends) => ({ type: "rect", ...upright(...ends), fillcolor: theme("card"), opacity: 0.6, line: { width: 0 } }));
  const labelled = fits.filter(({ n }) => labelsFits && (fits.length <= MOST_LABELS || n === reportedFit));
  const annotations = labelled.map(({ n, start }) => ({
    text: `fit ${n + 1}`,
    x: Math.max(first, start),
    xanchor: "left",
    yref: "paper",
    y: 1,
    yanchor: "top",
    yshift: 8,
    showarrow: false,
  }));
  return { shapes: [...veils, ...lines], annotations };
}
