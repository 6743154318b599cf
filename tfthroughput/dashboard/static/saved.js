// The page in a file from `tfthroughput report --html`, fed by the data inside that file.

import { element, load } from "./dom.js";
import { Page } from "./page.js";

const saved = JSON.parse(document.getElementById("data").textContent);

const file = {
  async data({ runs }) {
    const shown = runs.length ? runs : saved.default;
    const isShown = (name) => shown.includes(name);
    const notices = [
      ...saved.comparisons.filter(({ names }) => names.every(isShown)),
      ...saved.stragglers.filter(({ names }) => names.some(isShown)),
    ];
    return {
      names: saved.runs.map((run) => run.name),
      notices: notices.map(({ sentence }) => sentence),
      runs: shown.flatMap((name) => saved.runs.filter((run) => run.name === name)),
    };
  },

  async loadPlotly() {
    const packed = document.getElementById("plotly").textContent;
    if (!packed) throw new Error("it was not installed where this file was made");
    const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    const script = new Blob([await new Response(stream).blob()], { type: "text/javascript" });
    await load("script", { src: URL.createObjectURL(script) });
  },
};

const page = new Page(file);
const note = `Saved by tfthroughput on ${saved.saved_at}. It shows the runs as they were then.`;
document.body.prepend(element("p.note.saved", note));
const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => page.update({ dark: dark.matches });
dark.onchange();
page.refresh();
