// The Throughput tab: the page, fed by TensorBoard and fitted into its frame.

import { load } from "./dom.js";
import { Page } from "./page.js";

const POLL_MS = 2000;
const GIVE_UP_MS = 60000;

/** An error with `answered` set came from a server that is running. */
async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (response.ok) return response;
  const ours = response.headers.get("Content-Type")?.includes("json") && (await response.json());
  const error = new Error(ours.error ?? `HTTP ${response.status}`);
  throw Object.assign(error, { answered: Boolean(ours.error), missing: ours.missing });
}

const server = {
  async data({ runs, zoom }) {
    const query = new URLSearchParams(runs.map((name) => ["run", name]));
    if (zoom) ["from", "to"].forEach((end, n) => query.set(end, zoom[n]));
    return (await get(`./data?${query}`)).json();
  },

  async loadPlotly() {
    if (await load("script", { src: "./plotly.js" })) return;
    await get("./plotly.js"); // A script tag does not say why it failed.
    throw new Error("the download failed");
  },
};

/** TensorBoard marks its own page, of which this one is a frame, when it is dark. */
function followTheme(page) {
  const host = parent.document.body;
  const apply = () => page.update({ dark: host.classList.contains("dark-mode") });
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

/** After a reload or a click on the tab, the focus is outside this frame, where nothing scrolls. */
function forwardScrollKeys() {
  parent.document.addEventListener("keydown", (event) => {
    const outside = event.target === parent.document.body || event.target.closest("plugin-selector");
    const [screen, all] = [0.9 * innerHeight, document.body.scrollHeight];
    const distances = { ArrowDown: 40, ArrowUp: -40, PageDown: screen, PageUp: -screen, End: all, Home: -all };
    if (outside && isShown() && event.key in distances) scrollBy(0, distances[event.key]);
  });
}

// Behind another of TensorBoard's tabs, the frame has no size.
const isShown = () => !document.hidden && innerWidth > 0;

export async function render() {
  document.documentElement.lang = "en";
  await load("link", { rel: "stylesheet", href: "./style.css" });
  const page = new Page(server);
  followTheme(page);
  forwardScrollKeys();
  await page.refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, page.state.data?.loading ? 0 : POLL_MS));
    if (isShown()) await page.refresh();
  }
}
