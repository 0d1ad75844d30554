// History: the runs of a range of time, and the hosts and cases that a search finds.

const MAX_SPELLS_IN_ROW = 3;
/** A job is often unknown for a moment, at its start and before a host is named. */
const BRIEF_S = 120;

/** The job's result, if this run goes on. A scheduler may give an old id to a new job. */
const stillRunning = (fleet, run) => fleet.jobs.find((job) => sameAttempt(job, run) && run.end_s >= job.first_data_s);

/** The verdicts in force within the range. With too many, it gives the latest and the costliest. */
function spellLines(run, until) {
  const earlier = run.spells.slice(0, -1).filter(({ verdict, start_s, end_s }) => verdict !== "unknown" || end_s - start_s > BRIEF_S);
  const costliest = earlier.toSorted((a, b) => b.lost_gpu_hours - a.lost_gpu_hours).slice(0, MAX_SPELLS_IN_ROW - 1);
  const kept = [...earlier.filter((spell) => costliest.includes(spell)), ...run.spells.slice(-1)];
  const line = (spell) => {
    const when = `${clock.dated(spell.start_s)}, for ${span(Math.min(spell.end_s, until) - spell.start_s)}`;
    return h("div.spell", { key: spell.start_s }, badge(spell.verdict),
      h("div", spell.verdict !== "healthy" && h("p", withHostLinks(spell.summary, run.cluster, spell.hosts)),
        h("small", spell.view == null ? when : link(route("run", { run: run.run, view: spell.view }), when))));
  };
  return [kept.map(line), earlier.length > costliest.length && h("small", link(route("run", { run: run.run }), "It had more verdicts."))];
}

function runsCard({ runs, more }, { until_s: until }, fleet, find) {
  function end(run) {
    if (stillRunning(fleet, run)) return link(jobRoute(run), "Running");
    return run.moved_by_case == null ? `Ran for ${span(run.end_s - run.start_s)}` : ["Moved for ", caseLink({ id: run.moved_by_case })];
  }
  return card("Jobs, newest first", more && h("small", "There are more: narrow the range or the search."),
    tableOr(find ? "No job of this time matches." : "No job is remembered from this time.", runs, [
      ["Job", "name", (run) => runLink(run)],
      ["Verdicts in this time", "prose", (run) => [spellLines(run, until), slowerRerunNote(run)]],
      ["Began", "time", (run) => [clock.dated(run.start_s, false), h("small", end(run))]],
      ["Hosts", "number", (run) => number(run.host_count)],
      ["GPU-hours lost in all", "number", (run) => (run.lost_gpu_hours ? gpuHours(run.lost_gpu_hours) : UNKNOWN)],
    ]));
}

const machinesTable = (machines) => table(machines, [
  ["Host", "name", machineLink],
  ["Cluster", null, ({ cluster }) => cluster],
  ["Instance", null, ({ instance_id }) => instance_id || UNKNOWN],
  ["Last in a job", "time", ({ machine, last_seen_s }) => (machine == null ? "never" : clock.dated(last_seen_s, false))],
]);

/** The log finds only whole names, and has a filter for each kind of name. */
function readChanges(range, { find, job, host }) {
  const filters = job || host || !find ? [{ job_id: job, host }] : [{ job_id: find }, { host: find }, { instance_id: find }];
  const answers = filters.map((filter) => readStored(apiPath("logs", { kind: "verdict", ...range, ...filter, limit: MAX_ROWS })));
  const entries = new Map(answers.flatMap((answer) => required(answer).entries).map((entry) => [JSON.stringify(entry), entry]));
  return [...entries.values()].reverse().sort((a, b) => Date.parse(b.time) - Date.parse(a.time));
}

function changesCard(entries, runs) {
  const keyOf = (entry) => ({ ...entry, id: entry.job_id });
  const mover = (entry) => (entry.verdict ? null : runs.find((run) => sameAttempt(run, keyOf(entry)))?.moved_by_case);
  const saw = (entry) =>
    (mover(entry) == null ? withHostLinks(entry.message, entry.cluster, (entry.hosts ?? []).map(({ host }) => host)) : movedBy(mover(entry)));
  return card("Log of changes, newest first",
    entries.length >= MAX_ROWS && h("small", `Only the newest ${MAX_ROWS}: narrow the range to see others.`),
    tableOr("No verdict changed in this time.", entries, [
      ["Time", "time", ({ time }) => clock.dated(Date.parse(time) / 1000)],
      ["Job", "name", (entry) => jobLink(keyOf(entry))],
      ["Verdict", "state", (entry) => badge(entry.verdict ?? (mover(entry) == null ? "ended" : "moved"))],
      ["Was", "dim", ({ previous_verdict: was }) => titled(was ?? "new")],
      ["What Laggard saw", "prose", saw],
      ["Slowdown", "number", ({ slowdown }) => percent(slowdown)],
    ]));
}

function historyView(fleet, query) {
  const range = pinRange(query, fleet.now_s, "24 hours");
  // Addresses that were shared before there was one field have `job` and `host`.
  const [job, host] = [query.get("job"), query.get("host")];
  const find = query.get("find") || host || job || "";
  function results() {
    const found = required(readStored(apiPath("history", { ...range, find: find.trim() })));
    const runs = job && host ? found.runs.filter(({ id }) => id === job) : found.runs;
    // Of the time before it kept runs, a store has only the log.
    const showsLog = query.has("log") || !runs.length;
    return [
      found.hosts.length > 0 && card("Hosts that match", null, machinesTable(found.hosts)),
      found.cases.length > 0 && card("Cases that match", null, casesTable(found.cases, fleet.now_s)),
      runsCard({ ...found, runs }, range, fleet, find),
      runs.length > 0 && h("div", h("button.quiet", { click: () => go({ log: showsLog ? null : 1 }) }, `${showsLog ? "Hide" : "Show"} the log of changes`)),
      showsLog && changesCard(readChanges(range, { find: find.trim(), job, host }), runs),
    ];
  }
  return [
    h("div.row.apart", h("h1", "History"), searchField(find, "Job, host, instance id or GPU UUID", { job: null, host: null })),
    rangeControls(range, fleet.now_s),
    forRange(range, results),
  ];
}
