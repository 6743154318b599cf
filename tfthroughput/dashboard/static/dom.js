// Everything on the page is built here, from text nodes: nothing in a log can become markup.

/** `element("p.note", "text", child)`. Children that are null, undefined, false or empty are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...present(children));
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
}

const present = (children) => children.flat(Infinity).filter(Boolean);

/** A sentence from a report, with its `commands` set as code. */
export const prose = (sentence) =>
  sentence.split("`").map((part, n) => (n % 2 ? element("code", part) : part));

export function bar(fraction, className) {
  const node = element(`span.${className}`);
  node.style.width = `${100 * fraction}%`;
  return node;
}

export const percent = (fraction) => `${Math.round(100 * fraction)}%`;

export function number(value) {
  const digits = value >= 9.95 ? 0 : value >= 1 ? 1 : 2;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}
