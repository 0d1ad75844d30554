"use strict";
// Builds the page's parts. Every text becomes a text node, so no name is ever read as markup.

/** Replaces characters that would hide or reorder the text around them. */
const visible = (text) => String(text).replace(/(?!\n)[\p{Cc}\p{Bidi_Control}]/gu, "\ufffd");

function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

/** `h("a.b.c", {href}, ...children)`; the properties may be left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...properties }, rest);
}

const svg = (tag, properties, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

const route = (view, query) => `#${view}?${new URLSearchParams(query)}`;
const jobRoute = ({ cluster, id, attempt }) => route("job", { cluster, id, attempt });
const caseLink = ({ id }) => h("a", { href: route("case", { id }) }, `Case ${id}`);

const UNKNOWN = "–";
const number = (value, digits = 3) =>
  value == null ? UNKNOWN : value.toLocaleString("en", Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
const percent = (share) => (share == null ? UNKNOWN : `${number(share * 100, 2)}%`);
const seconds = (value) => (value == null ? UNKNOWN : `${number(value)} s`);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const titled = (name) => capital(name.replaceAll("_", " "));
const listed = (names, most = 12) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

function span(length) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => length >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.round(length / size))} ${unit}`;
}

/** Times of day, or for a recording the time since `origin`. */
const clock = {
  origin: null,
  time(at, withSeconds = true) {
    if (this.origin == null) return new Date(at * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
    const since = Math.max(0, Math.round(at - this.origin));
    return `${Math.floor(since / 60)}:${String(since % 60).padStart(2, "0")}`;
  },
  dated(at) {
    return `${new Date(at * 1000).toLocaleDateString("en", { month: "short", day: "numeric" })}, ${this.time(at)}`;
  },
};

const SYMBOLS = { straggler: "▲", widespread: "◆", network: "⇄", workload: "◧", hung: "■", healthy: "✓", unknown: "?" };
const badge = (name) => h(`span.badge.${name}`, SYMBOLS[name] && `${SYMBOLS[name]} `, titled(name));

const card = (title, aside, ...body) =>
  h("section.card.stack", h("div.row.apart", h("h2", title), aside), body);

/** Takes `[label, value, note, isBad]` for each figure. */
const figures = (...all) =>
  h("dl.card.figures", all.map(([label, value, note, isBad]) =>
    h(isBad ? "div.bad" : "div", h("dt", label), h("dd", h("b", value), h("small", note)))));

/** A sentence in which `backticks` mark commands. */
const prose = (text) => h("p", text.split("`").map((part, index) => (index % 2 ? h("code", part) : part)));

const bullets = (lines) => h("ul", lines.map((line) => h("li", line)));

const MAX_ROWS = 200;

/** Takes `[heading, class, cell]` for each column, and says how many of `total` it left out. */
function table(rows, columns, total = rows.length) {
  const shown = rows.slice(0, MAX_ROWS);
  const headings = columns.map(([heading, kind]) => h("th", { class: kind }, heading));
  const cells = (row) => columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row)));
  return [
    h("div.scroll", h("table", h("thead", h("tr", headings)), h("tbody", shown.map((row) => h("tr", cells(row)))))),
    total > shown.length && h("small", `Showing ${shown.length} of ${number(total)}.`),
  ];
}

function command(text) {
  const block = h("pre", text);
  async function copy({ target }) {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    if (!navigator.clipboard) return getSelection().selectAllChildren(block);
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  }
  return h("div.command", block, h("button.quiet", { click: copy }, navigator.clipboard ? "Copy" : "Select"));
}

const painters = new WeakMap();

/** A box that `repaint` fills with `paint(width)`, once its width is known. */
function sized(height, paint) {
  const box = h("div.sized", { style: { minHeight: `${height}px` } });
  painters.set(box, paint);
  return box;
}

/** Replaces the view. `opened` has the ids of the `details` to show open. */
function show(content, opened = []) {
  const main = document.querySelector("main");
  hideTip();
  main.replaceChildren(...h("div", content).childNodes);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  repaint();
}

function repaint() {
  const boxes = [...document.querySelectorAll(".sized:not(details:not([open]) *)")].map((box) => [box, box.clientWidth]);
  for (const [box, width] of boxes) box.replaceChildren(painters.get(box)(width));
}

const hideTip = () => document.querySelector(".tip")?.remove();

function showTip({ clientX, clientY }, text) {
  hideTip();
  const side = clientX > innerWidth / 2 ? { right: `${innerWidth - clientX + 6}px` } : { left: `${clientX + 14}px` };
  document.body.append(h("div.tip", { style: { top: `${clientY + 14}px`, ...side } }, text));
}

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}
