// Numbers, names and times as text.

const UNKNOWN = "–";
const number = (value, digits = 3) =>
  value == null ? UNKNOWN : value.toLocaleString("en", Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
const percent = (share) => (share == null ? UNKNOWN : `${number(share * 100, 2)}%`);
const seconds = (value) => (value == null ? UNKNOWN : `${number(value)} s`);
const gpuHours = (value) => (value > 0 && value < 0.01 ? "<0.01" : number(value, value < 1 ? 2 : 3));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const titled = (name) => capital(name.replaceAll("_", " "));
const sentence = (text) => capital(text.endsWith(".") ? text : `${text}.`);
const andMore = (left) => (left > 0 ? ` and ${number(left)} more` : "");
const listed = (names, most = 12) => names.slice(0, most).join(", ") + andMore(names.length - most);
const twoDigits = (value) => String(value).padStart(2, "0");

const DAY_S = 86400;

function span(length) {
  const [size, unit] = [[DAY_S, "d"], [3600, "h"], [60, "min"]].find(([size]) => length >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.round(length / size))} ${unit}`;
}

const MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/** Times in the reader's zone, or for a recording the time since `origin`. */
const clock = {
  origin: null,
  /** How far the reader's zone is ahead of UTC at that time. */
  offsetS: (at) => -60 * new Date(at * 1000).getTimezoneOffset(),
  /** As an offset, because abbreviations such as IST and CST each stand for several zones. */
  zone(at) {
    const minutes = Math.round(Math.abs(this.offsetS(at)) / 60);
    const offset = `${this.offsetS(at) < 0 ? "−" : "+"}${Math.floor(minutes / 60)}${minutes % 60 ? `:${twoDigits(minutes % 60)}` : ""}`;
    return minutes ? `UTC${offset}` : "UTC";
  },
  /** This names no zone, so whatever shows it must. */
  time(at, withSeconds = true) {
    if (this.origin == null) return new Date(at * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
    const since = Math.max(0, Math.round(at - this.origin));
    return `${Math.floor(since / 60)}:${twoDigits(since % 60)}`;
  },
  day(at) {
    const date = new Date(at * 1000);
    return `${MONTHS[date.getMonth()]} ${date.getDate()}`;
  },
  dated(at, withSeconds = true) {
    if (this.origin != null) return this.time(at);
    const year = new Date(at * 1000).getFullYear();
    const isFarOff = Math.abs(Date.now() / 1000 - at) > 180 * DAY_S;
    return `${this.day(at)}${isFarOff ? ` ${year}` : ""}, ${this.time(at, withSeconds)} ${this.zone(at)}`;
  },
};

function commonStart(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/**
 * Labels of at most `most` characters, by name. Names may differ at the start, as full domain names
 * do, or at the end, as a node pool's do, so this takes the way that leaves most of them distinct.
 */
function shortNames(names, most) {
  const tail = (name) => (name.length > most ? `…${name.slice(1 - most)}` : name);
  const head = (name) => (name.length > most ? `${name.slice(0, most - 1)}…` : name);
  const backwards = names.map((name) => name.split("").reverse());
  const sharedEnd = Math.min(...backwards.map((name) => commonStart(name, backwards[0])));
  const half = (most - 1) >> 1;
  const ways = [
    (name) => tail(/^\d+\./.test(name) ? name : name.split(".")[0]),
    tail,
    head,
    (name) => tail(`${name.slice(0, name.length - sharedEnd)}…`),
    (name) => `${name.slice(0, half)}…${name.slice(0, name.length - sharedEnd).slice(-half)}`,
  ];
  const labels = ways.map((way) => names.map((name) => (name.length > most ? way(name) : name)));
  const best = labels.reduce((best, next) => (new Set(next).size > new Set(best).size ? next : best));
  return new Map(names.map((name, index) => [name, best[index]]));
}
