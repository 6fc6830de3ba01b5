"use strict";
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

const known = (value) => value !== null && value !== undefined;
const shown = (value, format) => (known(value) ? format(value) : "–");
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const precise = new Intl.NumberFormat("en", { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }).format;

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const unitOf = (seconds) => UNITS.find(([size]) => seconds >= 2 * size) ?? UNITS.at(-1);

function duration(seconds) {
  const [size, unit] = unitOf(seconds);
  const count = Math.max(seconds, 0) / size;
  return `${count < 10 ? count.toFixed(1) : whole(count)} ${unit}`;
}
