// The range of time that History and the report cover. The address has both ends in UTC, so it
// means the same in any zone and on any later day.

const RANGES_S = { "1 hour": 3600, "6 hours": 21600, "24 hours": 86400, "7 days": 604800, "30 days": 2592000 };

const utcText = (at) => new Date(at * 1000).toISOString().replace(/\.\d+Z$/, "Z");

/** A time with no zone is the reader's. Gives `null` for what is no time. */
function parseTime(text) {
  const at = /^\d{4}-\d\d-\d\d/.test(text) ? Date.parse(text) / 1000 : NaN;
  return Number.isNaN(at) ? null : Math.max(0, Math.floor(at));
}

/** Gives `{since_s, until_s}`, and writes it to the address in place of a length or a local time. */
function pinRange(query, now, usualLength) {
  const length = query.get("range") || usualLength;
  if (!Object.hasOwn(RANGES_S, length)) throw new BadAddress(`Its “range” must be one of ${Object.keys(RANGES_S).join(", ")}.`);
  const [from, to] = ["from", "to"].map((name) => {
    const at = parseTime(query.get(name) ?? "");
    if (at == null && query.get(name)) throw new BadAddress(`Its “${name}” must be a time such as ${utcText(now)}.`);
    return at;
  });
  const until = to ?? Math.ceil(now);
  const since = from ?? Math.max(0, until - RANGES_S[length]);
  const pinned = { range: null, from: utcText(since), to: utcText(until) };
  if (Object.entries(pinned).some(([name, value]) => query.get(name) !== value)) amend(pinned);
  return { since_s: since, until_s: until };
}

function timeField(name, at) {
  const local = utcText(at + clock.offsetS(at)).slice(0, -1);
  function input({ target }) {
    const at = parseTime(target.value);
    if (at != null) typed({ [name]: utcText(at) });
  }
  // With no `max`, the year takes six digits and the cursor does not move on after four.
  return h("label.row.dim.when", { key: name }, h("span", titled(name)),
    h("input", { id: name, type: "datetime-local", step: 1, max: "9999-12-30T00:00:00", value: local, input }),
    clock.zone(at));
}

/** Each button sets a range that ends now. */
function rangeControls({ since_s: since, until_s: until }, now) {
  const button = ([name, length]) =>
    h(length === until - since ? "button.main" : "button", { key: name, click: () => go({ range: name, from: null, to: null }) }, name);
  return h("div.stack",
    h("div.row.apart", h("div.row.tight", Object.entries(RANGES_S).map(button)), h("div.row", timeField("from", since), timeField("to", until))),
    now - until > 60 && h("small", `This range ended ${span(now - until)} ago, and stays as it is. Each button gives one that ends now.`));
}

/** What goes below the controls. They stay through any failure, because they are the way out of it. */
function forRange(range, build) {
  if (range.since_s >= range.until_s) return h("p.dim", "The range must begin before it ends.");
  try {
    return build();
  } catch (error) {
    if (!(error instanceof ReadError)) throw error;
    return tonedCard("bad", "The store cannot be read", h("p", sentence(error.message)), h("p", link("#fleet", "The fleet"), " still shows live verdicts."));
  }
}
