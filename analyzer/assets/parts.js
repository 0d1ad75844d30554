// What the views are made of: badges, cards, figures and tables.

const SYMBOLS = { straggler: "▲", widespread: "◆", network: "⇄", workload: "◧", hung: "■", healthy: "✓", unknown: "?" };
const badge = (name) => h(`span.badge.${name}`, SYMBOLS[name] && `${SYMBOLS[name]} `, titled(name));

function card(title, aside, ...body) {
  const heading = h("h2", [title]);
  return h("section.card.stack", { key: heading.textContent }, h("div.row.apart", heading, aside), body);
}

const tonedCard = (tone, title, ...body) => h(`section.card.toned.${tone}.stack`, { key: title }, h("h2", title), body);

/** A card that stands in for a whole view. */
const emptyView = (title, ...body) => h("section.card.stack.empty", h("h1", title), body);

/** Takes `[label, value, note, isBad]` for each figure. */
const figures = (...all) =>
  h("dl.card.figures", all.map(([label, value, note, isBad]) =>
    h(isBad ? "div.bad" : "div", { key: label }, h("dt", label), h("dd", h("b", value), h("small", note)))));

const facts = (pairs) => h("dl.facts", Object.entries(pairs).map(([name, value]) =>
  Boolean(value) && [h("dt", { key: name }, name), h("dd", { key: name }, value)]));

/** A sentence in which `backticks` mark commands. */
const prose = (text) => h("p", text.split("`").map((part, index) => (index % 2 ? h("code", part) : part)));

const bullets = (lines) => h("ul", lines.map((line) => h("li", line)));

const MAX_ROWS = 200;

/**
 * Takes `[heading, class, cell]` for each column, and says how many of `total` it left out. A row is
 * known by its first cell, so the focus and a selection follow it when the order changes.
 */
function table(rows, columns, total = rows.length) {
  const [shown, given] = [rows.slice(0, MAX_ROWS), columns.filter(Boolean)];
  const headings = given.map(([heading, kind]) => h("th", { class: kind }, heading));
  function line(row) {
    const cells = given.map(([heading, kind, cell]) => {
      const content = cell(row);
      return h("td", { class: kind, "data-heading": heading, "data-is-unknown": content === UNKNOWN }, content);
    });
    return h("tr", { key: cells[0].textContent }, cells);
  }
  return [
    h("div.scroll", h("table", h("thead", h("tr", headings)), h("tbody", shown.map(line)))),
    total > shown.length && h("small", `Showing ${shown.length} of ${number(total)}.`),
  ];
}

const tableOr = (none, rows, columns, total) => (rows.length ? table(rows, columns, total) : h("p.dim", none));

/** Takes `[tone, share of the full length]` for each part. */
const bar = (...parts) => h("span.bar", parts.map(([tone, share]) => h(`i.${tone}`, { style: { width: `${100 * share}%` } })));

function command(text) {
  async function copy({ currentTarget: button }) {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    if (!navigator.clipboard) return getSelection().selectAllChildren(button.previousSibling);
    await navigator.clipboard.writeText(text);
    patch(button, "Copied");
  }
  return h("div.command", h("pre", text), h("button.quiet", { click: copy }, navigator.clipboard ? "Copy" : "Select"));
}
