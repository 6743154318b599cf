// Keeps the chosen runs and the zoom in the address, so that they survive a reload and a copied
// link. In TensorBoard that is the outer page's fragment, `#tab&key=value`, which it shares.

const [RUN, COMPARE, ZOOM] = ["throughput.run", "throughput.compare", "throughput.zoom"];

export function readAddress(address = parent.location) {
  const values = new URLSearchParams(new URL(address).hash.slice(1));
  const zoom = values.get(ZOOM)?.split("-").map(Number);
  const isRange = zoom?.length === 2 && zoom[0] < zoom[1] && Number.isFinite(zoom[1]);
  return {
    runs: [...new Set([values.get(RUN), values.get(COMPARE)].filter(Boolean))],
    zoom: isRange ? zoom : null,
  };
}

export function writeAddress({ runs, zoom }) {
  const values = { [RUN]: runs[0], [COMPARE]: runs[1], [ZOOM]: zoom?.join("-") };
  const ours = Object.entries(values).filter(([, value]) => value);
  const address = new URL(parent.location);
  const others = address.hash.slice(1).split("&").filter((part) => part && !(part.split("=")[0] in values));
  const encoded = ours.map(([key, value]) => `${key}=${encodeURIComponent(value.toWellFormed?.() ?? value)}`);
  address.hash = [...others, ...encoded].join("&");
  if (address.hash !== parent.location.hash) parent.history.replaceState(parent.history.state, "", address);
}
