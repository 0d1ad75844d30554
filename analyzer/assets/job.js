// One job: on the live page, and in the file that `laggard analyze --html` writes.

const SIGNALS = { timings: "collective timings", gpu: "GPU counters", nic: "network counters", cpu: "CPU counters" };
const CAUSES = { gpu: "GPU", cpu: "CPU", network: "network", compute: "compute" };
const causeName = (cause) => CAUSES[cause] ?? cause;

const jobNote = ({ cluster, attempt }) =>
  [cluster !== "default" && cluster, attempt > 0 && `attempt ${attempt}`].filter(Boolean).join(" · ");

/** When the trouble began: a suspect's onset is earlier than the verdict that names it. */
const troubleSince = (job) => Math.min(job.since_s, ...job.suspects.map((suspect) => job.first_data_s + suspect.onset_after_s));

const caseOf = (cases, cluster, host) => cases.find((it) => it.cluster === cluster && it.host === host);

function suspectCard(suspect, reportCommand, itsCase) {
  const where = [
    suspect.instance_id && `instance ${suspect.instance_id}`,
    suspect.ranks.length && `rank ${listed(suspect.ranks)}`,
    suspect.gpus.length && `GPU ${listed(suspect.gpus)}`,
    suspect.job_slowdown != null && `slows the job by ${percent(suspect.job_slowdown)}`,
  ];
  return h("section.card.toned.bad.stack",
    h("div.row.apart",
      h("div.row", h("h2", suspect.host), h("span.badge.bad", `Cause: ${causeName(suspect.cause)}`)),
      itsCase && h("div.row", badge(itsCase.state), caseLink(itsCase))),
    h("small", where.filter(Boolean).join(" · ")),
    bullets(suspect.evidence),
    reportCommand && h("details", { id: `report-${suspect.host}` },
      h("summary.dim", "Report it by hand, once a migration has confirmed it"),
      h("div.stack", command(reportCommand), h("small", "This stops the VM, erases its local SSD and cannot be withdrawn."))));
}

function blindSpots(job) {
  const missing = Object.keys(SIGNALS).filter((signal) => !job.signals.includes(signal));
  const lines = [
    job.hosts_without_data.length > 0 && `No data from ${listed(job.hosts_without_data)}.`,
    missing.length > 0 && `No ${missing.map((signal) => SIGNALS[signal]).join(", no ")}.`,
    missing.includes("timings") && "With the NCCL plugin loaded, the verdict would be sharper.",
  ].filter(Boolean);
  return card("What Laggard cannot see", null, lines.length ? bullets(lines) : h("p.dim", "Nothing: every host and signal reports."));
}

function jobCharts({ job, steps, heat_map: map }, pick) {
  const [start, end] = hasCells(map) ? [map.start_s, map.end_s] : [steps[0]?.time_s, steps.at(-1)?.time_s];
  const series = [{ label: "step", tone: "info", points: stepPoints(steps.filter(({ time_s }) => time_s >= start && time_s <= end)) }];
  const marks = job?.suspects.length ? [[troubleSince(job), "fault began"]] : [];
  const accused = new Set([...(job?.suspects ?? []), ...(job?.missing_ranks ?? [])].map(({ host }) => host));
  return h("section.card.stack",
    h("h3", "Step time ", h("small", job?.signals.includes("timings") === false ? "seconds, estimated from counters" : "seconds")),
    h("div", { style: { marginRight: `${roleMargin(map)}px` } },
      lineChart({ label: "Step time", series, start, end, unit: "s", height: 128, left: HEAT_LEFT, marks })),
    heatMap(map, accused, pick));
}

/** The options are given on the live page only. */
function jobView(view, { now, cases = [], canTest, pick }) {
  const { key, job } = view;
  const title = h("div.row", h("h1", `Job ${key.id}`), badge(job?.verdict ?? "ended"), h("span.dim", jobNote(key)));
  const comparisons = view.hosts.map(({ host, comparisons }) => comparisonCard(host, comparisons));
  if (!job) return [title, h("p.lede", "This attempt is over. Its last minutes are below."), jobCharts(view, pick), comparisons];

  const since = troubleSince(job);
  const untested = job.suspects.map(({ host }) => caseOf(cases, key.cluster, host)).find((it) => it?.state === "suspected");
  const missing = ({ host, rank, pid }) => `${host}, ${rank == null ? `process ${pid}` : `rank ${rank}`}`;
  const details = [
    job.suspects.slice(0, 20).map((suspect) => suspectCard(
      suspect, view.hosts.find(({ host }) => host === suspect.host)?.report_command, caseOf(cases, key.cluster, suspect.host))),
    job.missing_ranks.length > 0 && card("Ranks that never arrived", null, h("p", listed(job.missing_ranks.map((it) => `(${missing(it)})`), 40))),
    job.findings.length > 0 && card("Noted, and not accused", null, table(job.findings, [
      ["Host", "name", ({ host }) => host],
      ["Finding", null, ({ text }) => text],
    ])),
  ].flat().filter(Boolean);
  const advice = [
    card("Next step", null, prose(job.next_step || "None."), canTest && untested && command(`laggard cases test ${untested.id}`)),
    blindSpots(job),
  ];
  return [
    h("div.stack", title, h("p.lede", job.summary)),
    figures(
      ["Slowdown", job.verdict === "hung" ? "Stopped" : percent(job.slowdown), "of the mean step", view.gpus_lost > 0],
      ["Since", clock.time(since), now == null ? "into the recording" : `${span(now - since)} ago`],
      ["GPU-hours lost", number(view.gpus_lost, 2), "each hour"],
      ["Step time", seconds(job.step_time_s), "recent median"],
      ["Hosts", number(job.host_count), count(job.gpu_count, "GPU")]),
    details.length ? h("div.columns", h("div.stack.wide", details), h("div.stack.wide", advice)) : h("div.halves", advice),
    jobCharts(view, pick),
    h("div.stack.wide", { id: "comparisons" }, comparisons),
  ];
}
