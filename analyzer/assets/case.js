// One case, and lists of cases.

const casesTable = (cases, now) => table(cases, [
  ["Case", "name", (it) => [caseLink(it), h("small", hostLink(it.cluster, it.host))]],
  ["State", "state", (it) => badge(it.state)],
  ["Why", "prose", (it) => withHostLinks(it.problem?.reason ?? it.summary, it.cluster, [it.host])],
  ["For", "number", (it) => span(now - it.changed_s)],
]);

function casesView({ now_s: now, automation: { holds } }, cases) {
  return [
    h("h1", "Cases"),
    card("Newest first", null, cases.length ? casesTable(cases, now) : h("p.dim", "No host has been suspected yet.")),
    holdsCard(holds),
  ];
}

function stages({ state, test, probes, report }) {
  const outcome = state !== "cleared" && probes.some(({ result }) => result === "slow") ? "confirmed" : test?.outcome;
  const ended = ["closed", "dismissed"].includes(state);
  const path = ["suspected", "testing", outcome ?? "confirmed", "reported", "repaired"];
  const reached = [true, test || outcome, outcome, ["accepted", "done"].includes(report?.status), false];
  const names = ended ? [...path.filter((_, index) => reached[index]), state] : path.slice(0, state === "cleared" ? 3 : 5);
  return h(`ol.stages.${state}`, names.map((name, index) => {
    const isPast = index < names.indexOf(state) && (ended || reached[index]);
    return h(isPast ? "li.past" : "li", { "aria-current": name === state && "step" }, titled(name));
  }));
}

const attemptName = ({ id, attempt }) => `job ${id}${attempt > 0 ? `, attempt ${attempt}` : ""}`;

/** A case keeps a snapshot for each attempt that its host has slowed. */
function snapshotOf(it, { id, attempt }) {
  const all = [{ job: it.job, snapshot: it.snapshot }, ...it.other_snapshots];
  return all.find(({ job }) => job.id === id && job.attempt === attempt)?.snapshot ?? { comparisons: [], steps_before: [], steps_after: [] };
}

const otherJobView = (it, { job, suspect, last_slow_s: last }) => [
  card(`Evidence from ${attemptName(job)}`, h("small", `Last slow ${clock.dated(last)}`), bullets(suspect.evidence)),
  snapshotOf(it, job).comparisons.length > 0 && h("details", { id: `peers-${job.attempt}-${job.id}` },
    h("summary.dim", `Against its peers in ${attemptName(job)}`), comparisonCard(it.cluster, it.host, snapshotOf(it, job).comparisons)),
];

function migrationCard(it) {
  const { test } = it;
  if (!test) return card("Migration test", null, h("p.dim", "Not tested. A faster job without the host, or a failed probe, confirms the case."));
  const { steps_before: before, steps_after: after } = snapshotOf(it, test.migration.job);
  const steps = [...before, ...after];
  const series = [
    { label: "with the host", tone: "bad", points: stepPoints(before) },
    { label: "without it", tone: "info", points: stepPoints(after) },
  ];
  const { speedup } = test;
  return card(`Step time of job ${test.migration.job.id} before and after migration`,
    h("div.row", series.map(({ label, tone }) => h(`span.key.${tone}`, label))),
    figures(
      ["Before", seconds(test.before?.mean_s), "mean step"],
      ["After", seconds(test.after?.mean_s), test.replacements.length ? ["on ", hostLinks(it.cluster, test.replacements, 3)] : titled(test.phase)],
      ["Faster by", percent(speedup?.estimate), speedup ? `${percent(speedup.low)} to ${percent(speedup.high)}, at 95%` : "not known"]),
    lineChart({ label: "Step time", series, start: steps[0]?.time_s, end: steps.at(-1)?.time_s, unit: "s", height: 140 }));
}

const PROBE_TESTS = {
  matmul: "Matrix products", memory: "Memory", to_device: "Copies to the device", from_device: "Copies from the device",
  collective: "All-reduce in the host", link: "Links to other hosts",
};

function probeRate(test, rate) {
  const [size, prefix] = [[1e12, "T"], [1e9, "G"]].find(([size]) => rate >= size) ?? [1e6, "M"];
  return rate == null ? UNKNOWN : `${number(rate / size)} ${prefix}${test === "matmul" ? "FLOP" : "B"}/s`;
}

/** Each test's slowest device. */
function probeTable({ measurements }) {
  const slowest = (test) => measurements.filter((it) => it.test === test && it.rate).sort((a, b) => a.rate.per_s - b.rate.per_s)[0];
  return table(Object.keys(PROBE_TESTS).map(slowest).filter(Boolean), [
    ["Test", "name", ({ test }) => PROBE_TESTS[test]],
    ["Slowest device", "number", ({ test, rate }) => probeRate(test, rate.per_s)],
    ["Peers", "number", ({ test, peers_per_s }) => probeRate(test, peers_per_s)],
    ["Earlier", "number", ({ test, earlier_per_s }) => probeRate(test, earlier_per_s)],
    ["Result", "state", ({ outcome }) => badge(outcome)],
  ]);
}

function probesCard(results, probing) {
  const view = (probe, index) => [
    h("div.row", badge(probe.result), h("small", `${clock.dated(probe.time_s)} · ${probe.host} · ${probe.setup.model}`)),
    probe.findings.length > 0 && bullets(probe.findings),
    index === 0 && probe.measurements.length > 0 && probeTable(probe),
  ];
  return card("Probes", probing && h("span.badge.plain", titled(probing.phase)),
    results.length ? results.map(view) : h("p.dim", "No result yet. A probe runs a known load on the idle host, and restarts no job."));
}

function reportCard({ report, suspect }) {
  if (!report) {
    return card("Report", h("span.badge.plain", "Not written"), suspect.proposed_report && h("pre", JSON.stringify(suspect.proposed_report, null, 2)));
  }
  return card("Report", badge(report.status),
    report.error && h("p.toned-text.bad", report.error),
    report.request.url ? h("pre", requestText(report.request)) : null,
    facts({
      "Approved by": report.approved_by,
      Sent: !report.sent_s ? "no" : `${report.in_doubt ? "perhaps, at " : ""}${clock.dated(report.sent_s)}`,
      Operation: report.operation,
    }));
}

const evidenceButton = (id) => downloadButton("Save as HTML", `cases/${id}/view.html`, `laggard-case-${id}.html`);

/** The job as the case's evidence bundle has it. */
const evidenceView = (id, view) => [
  jobTitle(view.key, [view.job.verdict], caseLink({ id }), evidenceButton(id)),
  pastNotice(view.view_s),
  jobBody(view),
];

function caseView(it, { automation, now_s: now }) {
  const event = ({ time_s, by, state, text }) => h(`li.${state}`, h("small", `${clock.dated(time_s)} · ${by}`), h("p", text));
  const byHand = it.report_command;
  const holds = automation.holds.filter(({ cluster, host }) => cluster === it.cluster && [it.host, ...it.former_names].includes(host));
  const warnings = [it.problem?.reason, ...it.warnings].filter(Boolean);
  return [
    h("div.row.apart", h("div.row", h("h1", `Case ${it.id}: `, hostLink(it.cluster, it.host)), badge(it.state)), caseButtons(it, automation)),
    h("p.lede", withHostLinks(it.summary, it.cluster, [it.host])),
    stages(it),
    warnings.length > 0 && tonedCard("warn", "Take care", bullets(warnings), it.problem?.manual_step && h("pre", it.problem.manual_step)),
    holdsCard(holds),
    h("div.columns",
      h("div.stack.wide",
        card("Next step", null, prose(it.next_step || "None."), byHand && reportByHand("by-hand", "Report it by hand", byHand, automation.report_consequence)),
        migrationCard(it),
        probesCard(it.probe_results, it.probing),
        card(`Evidence from ${attemptName(it.job)}`,
          h("div.row", link(route("evidence", { id: it.id }), "The job as it looked then"), evidenceButton(it.id)),
          bullets(it.suspect.evidence),
          h("small", "To keep the whole bundle: ", h("code", `laggard cases export ${it.id}`))),
        comparisonCard(it.cluster, it.host, it.snapshot.comparisons),
        it.also_slowed.toReversed().map((other) => otherJobView(it, other))),
      h("div.stack.wide",
        reportCard(it),
        card("Timeline", null, h("ol.timeline", it.timeline.map(event))),
        card("Host", null, facts({
          Job: link(jobRoute(it.job), `${it.job.id} ${jobNote(it.job)}`),
          Cause: causeName(it.suspect.cause),
          Cordoned: it.cordoned ? "by Laggard" : "not by Laggard",
          Instance: it.instance?.id || it.hardware.instance_id,
          "Physical host": it.hardware.physical_host,
          "Former names": listed(it.former_names),
          "XID errors": listed(it.xids),
          "Other jobs": listed(it.other_jobs),
          GPUs: listed(it.hardware.gpu_uuids, 2),
        })))),
    it.history.length > 0 && card("Other cases of this hardware", null, casesTable(it.history, now)),
  ];
}
