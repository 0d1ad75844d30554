// Links between views. A saved file has no other view to lead to, so there they are plain text.

const IS_FILE = document.body.classList.contains("file");

function route(view, query = {}) {
  const given = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")));
  return given ? `#${view}?${given.replaceAll("%3A", ":")}` : `#${view}`;
}

const link = (href, ...text) => (IS_FILE ? h("span", text) : h("a", { href }, text));

const jobNote = ({ cluster, attempt }) =>
  [cluster !== "default" && cluster, attempt > 0 && `attempt ${attempt}`].filter(Boolean).join(" · ");

const jobRoute = ({ cluster, id, attempt }) => route("job", { cluster, id, attempt });
const jobLink = (key) => [link(jobRoute(key), key.id), h("small", jobNote(key))];
const runLink = (run, view) => [link(route("run", { run: run.run, view }), run.id), h("small", jobNote(run))];
const caseLink = ({ id }) => link(route("case", { id }), `Case ${id}`);

const hostRoute = (cluster, host) => route("host", { cluster, host });
const hostLink = (cluster, host) => link(hostRoute(cluster, host), host);

/** A name may have passed to other hardware, so the hardware's number is used where it is known. */
const machineLink = ({ machine, cluster, host }) => (machine == null ? hostLink(cluster, host) : link(route("host", { machine }), host));

const commaSeparated = (parts, total = parts.length) => [parts.map((part, index) => [index > 0 && ", ", part]), andMore(total - parts.length)];

const hostLinks = (cluster, hosts, most = 12, total = hosts.length) =>
  commaSeparated(hosts.slice(0, most).map((host) => hostLink(cluster, host)), total);

/** The analyzer's sentence, with each of `hosts` in it as a link. */
function withHostLinks(text, cluster, hosts) {
  const named = [...new Set(hosts)].filter((host) => host && text.includes(host)).sort((a, b) => b.length - a.length);
  if (!named.length) return text;
  const anyHost = named.map((host) => host.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  const parts = text.split(new RegExp(`(?<![\\w.-])(${anyHost})(?![\\w%-]|\\.\\w)`));
  return parts.map((part, index) => (index % 2 ? hostLink(cluster, part) : part));
}
