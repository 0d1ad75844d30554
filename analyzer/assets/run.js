// A run: one attempt of a job over its whole life, as the store remembers it.

const isTrouble = ({ verdict }) => !["healthy", "unknown"].includes(verdict);

const pastNotice = (at) => h("p.past", { id: "look" }, h("b", `As it looked on ${clock.dated(at)}`));

const movedBy = (id) => ["Laggard moved it to other hosts, for ", caseLink({ id }), "."];

function lifeCard({ cluster, start_s: first, end_s: last, spells, life: { steps, losses, heat_map: map } }) {
  const [start, end] = hasCells(map) ? [map.start_s, map.end_s] : [first, last];
  const isShown = ([time]) => time >= start && time <= end;
  const chart = ({ label, note, tone, points, ...options }) => [
    h("h3", `${label} `, h("small", note)),
    lineChart({ label, series: [{ label, tone, points: points.filter(isShown) }], start, end, height: 112, edges: heatEdges(map), ...options }),
  ];
  const lost = losses.map((it) => [it.time_s, it.gpus_lost]);
  return card("Its whole life", null,
    chart({ label: "Step time", note: "seconds", tone: "info", points: stepPoints(steps), unit: "s" }),
    lost.some(([, gpus]) => gpus > 0) &&
      chart({ label: "Loss", note: "GPU-hours each hour", tone: "bad", points: lost, unit: "GPU-hours an hour", fromZero: true }),
    heatMap(map, { name: "life", cluster, accused: new Set(spells.flatMap(({ hosts }) => hosts)) }));
}

function spellsCard({ cluster, spells, hosts }, shown, open, isKept) {
  const button = (view, label) => view != null && isKept(view) &&
    h("button.quiet", { "aria-pressed": String(view === shown), click: () => open(view) }, label);
  return card("Verdicts, newest first", shown != null && button(0, "Show its last look"), tableOr("It was never judged.", spells.toReversed(), [
    ["From", "time", ({ start_s }) => clock.dated(start_s)],
    ["Verdict", "state", ({ verdict }) => badge(verdict)],
    ["What Laggard saw", "prose", ({ summary }) => withHostLinks(summary, cluster, hosts)],
    ["Slowdown", "number", slowdownOf],
    ["For", "number", ({ start_s, end_s }) => span(end_s - start_s)],
    ["", "number", ({ view }) => button(view, "Show")],
  ]));
}

/**
 * `view` is the job at one time, with `view_s` and `view_number`, or `null`. `open(number)` shows
 * another, and `isKept(number)` says whether it can. `running` is the job's result if the run goes on.
 */
function runView(run, view, { open, isKept = () => true, running, actions }) {
  const { cluster } = run;
  const length = span(run.end_s - run.start_s);
  const story = running
    ? ["It is still running. ", link(jobRoute(run), "See it live.")]
    : run.moved_by_case != null ? movedBy(run.moved_by_case) : `It was last seen on ${clock.dated(run.end_s)}.`;
  // A file cannot know whether the job has ended since it was saved.
  const isOver = !running && !IS_FILE;
  const fate = run.moved_by_case != null ? "moved" : isOver && "over";
  return [
    jobTitle(run, [fate, run.verdict].filter(Boolean), actions),
    h("p.lede", isTrouble(run) && h("span.dim", "At its worst: "), withHostLinks(run.summary, cluster, run.hosts), " ", h("span.dim", story)),
    figures(
      ["GPU-hours lost", run.verdict === "unknown" ? UNKNOWN : gpuHours(run.lost_gpu_hours), "in all", run.lost_gpu_hours > 0],
      ["Began", clock.time(run.start_s), `${clock.zone(run.start_s)}, ${clock.day(run.start_s)}`],
      ["Ran for", length, running && "so far"],
      ["Step time", seconds(run.step_time_s)],
      ["Hosts", number(run.host_count), count(run.gpu_count, "GPU")]),
    run.rerun ? h("div.columns.aside-first", lifeCard(run), rerunCard(cluster, run.rerun)) : lifeCard(run),
    spellsCard(run, view?.view_number, open, isKept),
    h("details", { id: "members" }, h("summary.dim", `Its ${count(run.hosts.length, "host")}`), h("p", hostLinks(cluster, run.hosts, Infinity))),
    view ? [pastNotice(view.view_s), jobBody(view)] : h("p.dim", "No detailed view of this run is kept."),
  ];
}
