// Elements and words. Data enters the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Gives `parent` these children, but touches only what differs: selected text, the focus and the
// scroll position all live in the old nodes. Children with a `data-key` are matched by it.
function patch(parent, ...children) {
  const keyed = (nodes) => new Map(nodes.map((node, n) => [node.dataset?.key ?? n, node]));
  const old = keyed([...parent.childNodes]);
  const given = children.map((child) => (child instanceof Node ? child : new Text(child)));
  const wanted = [...keyed(given)].map(([key, node]) => brought(old.get(key), node));
  const kept = new Set(wanted);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  const inUse = (node) => node.contains(getSelection().anchorNode) || node.contains(document.activeElement);
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || (node.parentNode === parent && inUse(node))) {
      while (node.previousSibling && next !== node) [next] = [next.nextSibling, next.remove()];
      next = node.nextSibling;
    } else parent.insertBefore(node, next);
  }
}

function brought(old, node) {
  if (old?.nodeName !== node.nodeName) return node;
  if (old.isEqualNode(node)) return old;
  if (old instanceof Text) return Object.assign(old, { data: node.data });
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patch(old, ...node.childNodes);
  return old;
}

const known = (value) => value !== null && value !== undefined;
const shown = (value, format) => (known(value) ? format(value) : "–");
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const precise = new Intl.NumberFormat("en", { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }).format;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
const clamp = (value, low, high) => Math.max(Math.min(value, high), low);

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? UNITS.at(-1);
  const count = Math.max(seconds, 0) / size;
  return `${count < 10 ? count.toFixed(1) : whole(count)} ${unit}`;
}
