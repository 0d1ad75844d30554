// What a view reads from the analyzer. A read gives at once what is known and fetches in the
// background, so a slow or broken store holds up nothing that does not need it.

/** History and the report are costly to read. */
const STORE_EVERY_MS = 15000;

/** By path: `{value, error, version, answeredMs, isFetching, isUsed}`. */
const reads = new Map();

/** A read that failed. `status` is that of the reply, if there was one. */
class ReadError extends Error {
  constructor({ message, status }) {
    super(message);
    this.status = status;
  }
}

/** The path of the API with those parts of `query` that are given. */
const apiPath = (path, query) => route(path, query).slice(1);

async function fetchInto(entry, path) {
  entry.isFetching = true;
  const outcome = await api(path).then((value) => ({ value, error: null }), (error) => ({ value: null, error: new ReadError(error) }));
  Object.assign(entry, outcome, { isFetching: false, answeredMs: performance.now() });
  if (reads.get(path) === entry) draw();
}

function readUnless(isFresh, path, version) {
  const isNew = !reads.has(path);
  if (isNew) reads.set(path, {});
  const entry = reads.get(path);
  entry.isUsed = true;
  if (isNew || !(entry.isFetching || isFresh(entry))) {
    entry.version = version;
    fetchInto(entry, path);
  }
  return entry;
}

/** Gives `{value, error}`, with neither until the first answer. It is fetched again when `version` changes. */
const read = (path, version) => readUnless((entry) => entry.version === version, path, version);

const readStored = (path) => readUnless((entry) => performance.now() - entry.answeredMs < STORE_EVERY_MS, path);

/** Thrown by a view that has to wait for a first answer. */
const PENDING = Symbol("pending");

/** The value of a read that the view cannot do without. */
function required({ value, error }) {
  if (value) return value;
  throw error ?? PENDING;
}

/** Called after each draw, so that a view that is opened again never shows what it once read. */
function forgetUnusedReads() {
  for (const [path, entry] of reads) {
    if (!entry.isUsed) reads.delete(path);
    entry.isUsed = false;
  }
}

/** Why the latest download failed, if it did. */
let downloadError = null;

/** A plain link would not carry the token. */
async function download(path, name) {
  try {
    const href = URL.createObjectURL(await (await request(path, { timeoutMs: 60000 })).blob());
    h("a", { href, download: name }).click();
    // Some browsers read the blob only after their reader has chosen where to save it.
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    downloadError = null;
  } catch (error) {
    downloadError = error;
    scrollTo(0, 0);
  }
  draw();
}

const downloadButton = (label, path, name) => h("button.quiet", { key: label, click: () => download(path, name) }, label);
