// The fleet, the list of cases, and past verdicts.

const jobLink = (key) => [h("a", { href: jobRoute(key) }, key.id), h("small", jobNote(key))];

function headline({ jobs, job_count: total, verdicts }) {
  const troubled = total - (verdicts.healthy ?? 0) - (verdicts.unknown ?? 0);
  const unjudged = verdicts.unknown ? `${count(verdicts.unknown, "job")} cannot be judged.` : "";
  if (!troubled && !verdicts.healthy) return h("h1", "No job can be judged yet");
  if (!troubled) return unjudged ? [h("h1", "No job is known to be slow"), h("p.lede.dim", unjudged)] : h("h1", "Every job is healthy");
  return [
    h("h1", `${total > troubled ? `${number(troubled)} of ` : ""}${count(total, "job")} ${troubled === 1 ? "is" : "are"} losing time`),
    h("p.lede", h("a", { href: jobRoute(jobs[0]) }, `Job ${jobs[0].id}`), troubled > 1 && " loses most", ": ", jobs[0].summary, " ", h("span.dim", unjudged)),
  ];
}

/** A field that keeps its value in the address, so that a view can be shared. */
function queryField(query, name, properties) {
  function change({ target }) {
    target.blur();
    go({ [name]: target.value });
  }
  return h("input", { id: name, value: query.get(name), "aria-label": properties.placeholder ?? name, change, ...properties });
}

function jobsCard(fleet, query) {
  const most = fleet.jobs[0]?.gpus_lost;
  const bar = (job) => h(`span.bar.${job.verdict}`, h("i", { style: { width: `${(100 * job.gpus_lost) / most}%` } }));
  const lost = (job) => (job.gpus_lost ? [number(job.gpus_lost, 2), bar(job)] : UNKNOWN);
  const wanted = (query.get("find") ?? "").toLowerCase();
  const found = fleet.jobs.filter((job) => [job.id, job.cluster, job.verdict, job.summary].join("\n").toLowerCase().includes(wanted));
  return card("Jobs", queryField(query, "find", { type: "search", placeholder: "Find a job" }), !found.length ? h("p.dim", "No job matches.") : table(found, [
    ["Job", "name", jobLink],
    ["Verdict", null, (job) => badge(job.verdict)],
    ["What Laggard sees", "prose", (job) => job.summary],
    ["Slowdown", "number", slowdownOf],
    ["For", "number", (job) => span(fleet.now_s - troubleSince(job))],
    ["Step", "number", (job) => seconds(job.step_time_s)],
    ["Hosts", "number", (job) => number(job.host_count)],
    ["GPU-hours lost an hour", "number", lost],
  ], wanted ? found.length : fleet.job_count));
}

const casesTable = (cases, now) => table(cases, [
  ["Case", "name", (it) => [caseLink(it), h("small", it.host)]],
  ["State", null, (it) => badge(it.state)],
  ["Why", "prose", (it) => it.problem?.reason ?? it.summary],
  ["For", "number", (it) => span(now - it.changed_s)],
]);

function fleetView(fleet, cases, query) {
  const silent = fleet.hosts_without_data;
  if (!fleet.host_count && !cases.length) {
    return h("section.card.stack.empty",
      h("h1", "No agent has reported yet"),
      h("p.dim", "Start one on each GPU host. Its jobs appear here within seconds."),
      command(`laggard-agent --analyzer ${new URL(".", location).href.slice(0, -1)}`),
      h("small", "No GPUs at hand? ", h("code", "laggard demo"), " plays a simulated fleet."));
  }
  const suspects = fleet.jobs.flatMap((job) => job.suspects.map((suspect) => ({ job, ...suspect })));
  const orNone = (rows, none, draw) => (rows.length ? draw(rows) : h("p.dim", none));
  const { automation } = fleet;
  const filing = `${automation.reports_today} of ${automation.max_reports_per_day} reports in 24 h`;
  return [
    h("div.stack", fleet.job_count ? headline(fleet) : h("h1", "No job is running")),
    figures(
      ["GPU-hours lost", fleet.verdicts.unknown === fleet.job_count ? UNKNOWN : number(fleet.gpus_lost, 2), "each hour", fleet.gpus_lost > 0],
      ["Suspected instances", number(suspects.length), `of ${count(fleet.host_count, "host")}`, suspects.length > 0],
      ["Open cases", automation.store_error ? UNKNOWN : number(cases.length), `${count(automation.cordoned, "host")} cordoned`],
      ["Hosts without data", number(silent.length), "never counted as healthy", silent.length > 0],
      ["Automation", automation.paused ? "Paused" : titled(automation.mode), automation.mode === "dry-run" ? "no report is sent" : filing]),
    fleet.job_count > 0 && jobsCard(fleet, query),
    h("div.halves",
      card("Suspected instances", null, orNone(suspects, "No host is suspected.", (rows) => table(rows, [
        ["Host", "name", ({ host, instance_id }) => [host, h("small", instance_id)]],
        ["Job", "name", ({ job }) => jobLink(job)],
        ["Cause", null, ({ cause }) => causeName(cause)],
        ["Slows it by", "number", ({ job_slowdown }) => percent(job_slowdown)],
      ]))),
      card("Open cases", h("a", { href: "#cases" }, "All cases"), orNone(cases, "No case is open.", (rows) => casesTable(rows, fleet.now_s)))),
    silent.length > 0 && card("Hosts without data", null, table(silent, [
      ["Host", "name", ({ host }) => host],
      ["Cluster", null, ({ cluster }) => cluster],
      ["Why", "prose", ({ silent_s }) => (silent_s == null ? "A job on it gives no data." : `Its agent has been silent for ${span(silent_s)}.`)],
    ])),
  ];
}

function casesView({ now_s: now, automation: { holds } }, cases) {
  return [
    h("h1", "Cases"),
    card("Newest first", null, cases.length ? casesTable(cases, now) : h("p.dim", "No host has been suspected yet.")),
    holdsCard(holds),
  ];
}

const RANGES_S = { "1 hour": 3600, "6 hours": 21600, "24 hours": 86400, "7 days": 604800, "30 days": 2592000 };

/** The filter of `/api/v1/logs` that the history's fields describe. */
function historyFilter(query, now) {
  const time = (name) => Date.parse(query.get(name)) / 1000 || undefined;
  const filter = {
    kind: "verdict",
    since_s: time("from") ?? (time("to") ?? now) - (RANGES_S[query.get("range")] ?? 86400),
    until_s: time("to"),
    job_id: query.get("job"),
    host: query.get("host"),
    limit: MAX_ROWS,
  };
  return Object.fromEntries(Object.entries(filter).filter(([, value]) => value));
}

function historyView(entries, query) {
  const chosen = query.get("from") ? null : query.get("range") ?? "24 hours";
  const range = (name) =>
    h(name === chosen ? "button.main" : "button", { id: name, click: () => go({ range: name, from: "", to: "" }) }, name);
  return [
    h("h1", "Past verdicts"),
    h("div.row",
      Object.keys(RANGES_S).map(range),
      ["from", "to"].map((name) => h("label.row.dim", titled(name), queryField(query, name, { type: "datetime-local" })))),
    card("Each change, newest first",
      h("div.row", ["job", "host"].map((name) => queryField(query, name, { type: "search", size: 12, placeholder: titled(name) }))),
      entries.length === MAX_ROWS && h("small", `Only the newest ${MAX_ROWS}: narrow the range to see others.`),
      entries.length === 0 ? h("p.dim", "No verdict changed in this time.") : table(entries.toReversed(), [
        ["Time", "time", ({ time }) => clock.dated(Date.parse(time) / 1000)],
        ["Job", "name", (entry) => jobLink({ ...entry, id: entry.job_id })],
        ["Verdict", null, ({ verdict }) => badge(verdict ?? "ended")],
        ["Was", "dim", ({ previous_verdict: was }) => titled(was ?? "new")],
        ["What Laggard saw", "prose", ({ message }) => message],
        ["Slowdown", "number", ({ slowdown }) => percent(slowdown)],
      ])),
  ];
}
