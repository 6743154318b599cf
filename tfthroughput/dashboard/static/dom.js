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

/** An element that is refilled only for news, as refilling drops selected text and shuts a list. */
export class Slot {
  #shown;

  constructor(selector) {
    this.node = element(selector);
  }

  /** Fills it with what `build` returns, unless `content` is the same as last time. */
  show(content, build) {
    const key = JSON.stringify(content);
    if (key === this.#shown) return;
    this.#shown = key;
    fill(this.node, build());
  }
}

export const button = (label, onclick) => Object.assign(element("button", label), { onclick });

/** Adds a script or a style sheet, and resolves to whether it loaded. */
export function load(tag, attributes) {
  return new Promise((resolve) => {
    const handlers = { onload: () => resolve(true), onerror: () => resolve(false) };
    document.head.append(Object.assign(document.createElement(tag), attributes, handlers));
  });
}

/** The present theme's value of a variable in the style sheet. */
export const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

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

export const count = (value) => value.toLocaleString("en");
