// Making elements, and spelling numbers. Text only ever enters the page as a text node.

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

/** `text` with its control characters spelt out. */
function visible(text) {
  const unshowable = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
  return String(text).replace(unshowable, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

const make = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const draw = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** A stored value as a number. Null is a gap; NaN and the infinities are stored as words. */
function revived(value) {
  if (value === null || typeof value === "number") return value;
  if (typeof value === "boolean" || ["NaN", "Infinity", "-Infinity"].includes(value)) return Number(value);
  throw new TypeError("a value is not a number");
}

/** A cell of this page or of a baseline, with its curves in a Map, since any word can name one. */
function revivedCell(cell) {
  const curves = Object.entries(cell.curves ?? {}).map(([name, { steps, values, points }]) => {
    const inOrder = steps.every((step, index) => Number.isFinite(step) && !(step < steps[index - 1]));
    if (!inOrder || steps.length !== values.length) throw new TypeError("a curve's steps and values do not match");
    return [name, { steps, values: values.map(revived), points }];
  });
  const metrics = (cell.metrics ?? []).map((metric) => ({ ...metric, actual: revived(metric.actual) }));
  return { ...cell, key: String(cell.key), metrics, curves: new Map(curves) };
}

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 }).format;

function figure(value, digits = 4) {
  if (value === null) return "missing";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return size >= 10 ** (digits - 1) ? whole(value) : String(Number(value.toPrecision(digits)));
}

const DATA = JSON.parse(byId("data").textContent);
const CELLS = DATA.cells.map((cell, index) => ({ ...revivedCell(cell), index, tone: `s${index % 10}`, matches: true }));
