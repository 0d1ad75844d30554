// The address holds all that a view shows, so that it can be shared.

/** An address that cannot be shown. Its message is a sentence for the reader. */
class BadAddress extends Error {}

function address() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return [name || "fleet", new URLSearchParams(query)];
}

function changedAddress(changes) {
  const [name, query] = address();
  return route(name, { ...Object.fromEntries(query), ...changes });
}

/** Changes parts of the query, as a step that Back undoes. */
const go = (changes) => location.assign(changedAddress(changes));

/** Changes parts of the query, with no step for Back and no redraw. */
const amend = (changes) => history.replaceState(null, "", changedAddress(changes));

function wholeNumber(query, name) {
  const text = query.get(name);
  if (!text) return null;
  if (!/^\d{1,9}$/.test(text)) throw new BadAddress(`Its “${name}” must be a whole number.`);
  return Number(text);
}

function named(value, what) {
  if (value == null || value === "") throw new BadAddress(`It does not say which ${what} to show.`);
  return value;
}

/** The pause in typing after which the view follows, so that each key does not cost a read. */
const TYPING_MS = 250;
let typing = null;

/** Puts what is being typed in the address. */
function typed(changes) {
  amend(changes);
  clearTimeout(typing);
  typing = setTimeout(draw, TYPING_MS);
}

/** `alsoCleared` are older names in the address for what the field replaces. */
const searchField = (value, placeholder, alsoCleared) => h("input", {
  id: "find", type: "search", value, placeholder, "aria-label": placeholder, maxlength: 200, autocomplete: "off", autocapitalize: "off", spellcheck: "false",
  input: ({ target }) => typed({ ...alsoCleared, find: target.value }),
});
