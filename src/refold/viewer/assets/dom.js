// Building elements. Text only ever becomes a text node, so nothing from a dataset is read as markup.
const $ = (id) => document.getElementById(id);

/** `h("a.row.chosen", {href, onclick}, ...children)`. An attribute or a child that is null or false is left out. */
function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const isDrawn = ["svg", "path"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && (value !== false || name.startsWith("aria-"))) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  node.replaceChildren();
  for (const child of present) node.append(child);
  return node;
}

const button = (label, onclick, attributes = {}) => h("button.tool", { type: "button", onclick, ...attributes }, label);
const icon = (path) => h("svg", { viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: path }));
const grouped = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const range = (count) => Array.from({ length: count }, (_, number) => number);

function number(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  const size = Math.abs(value);
  if (size >= 1e7 || (size && size < 1e-3)) return value.toExponential(2);
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

/** A message as a sentence, with what it has between backticks as code. */
function prose(message) {
  const text = message.replace(/^(step|prepare|the|it) /, (start) => start[0].toUpperCase() + start.slice(1));
  return text.split(/`([^`]+)`/).map((part, position) => (position % 2 ? h("code", {}, part) : part));
}

/** The position of the last of these rising numbers that is not above `value`, or else 0. */
function latest(numbers, value) {
  let low = 0;
  for (let high = numbers.length - 1; low < high; ) {
    const middle = (low + high + 1) >> 1;
    if (numbers[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

const alerts = new Map();

/** Shows a message above the page until it is taken back by passing none. */
function setAlert(topic, message, ...actions) {
  if (alerts.get(topic)?.[0] === message) return;
  if (message) alerts.set(topic, [message, actions]);
  else alerts.delete(topic);
  fill($("alert"), [...alerts.values()].map(([text, buttons]) => h("span", {}, prose(text), buttons)));
  $("alert").hidden = !alerts.size;
}

/** A browser may refuse storage, as in a private window. */
function remember(storage, key, value) {
  try {
    if (value !== undefined) window[storage].setItem(key, JSON.stringify(value));
    return JSON.parse(window[storage].getItem(key));
  } catch {
    return value ?? null;
  }
}
