// One job: on the live page, and in the file that `laggard analyze --html` writes.

const MAX_SUSPECT_CARDS = 8;
const SIGNALS = { timings: "collective timings", gpu: "GPU counters", nic: "network counters", cpu: "CPU counters" };
const CAUSES = { gpu: "GPU", cpu: "CPU", network: "network", input: "input", compute: "compute" };
const causeName = (cause) => CAUSES[cause] ?? cause;

const jobNote = ({ cluster, attempt }) =>
  [cluster !== "default" && cluster, attempt > 0 && `attempt ${attempt}`].filter(Boolean).join(" · ");

/** When the trouble began: a suspect's onset is earlier than the verdict that names it. */
const troubleSince = (job) => Math.min(job.since_s, ...job.suspects.map((suspect) => job.first_data_s + suspect.onset_after_s));

const slowdownOf = (job) => (job.verdict === "hung" ? "Stopped" : percent(job.slowdown));

const processName = ({ host, rank, pid }) => (rank != null ? `rank ${rank} on ${host}` : pid != null ? `process ${pid} on ${host}` : host);

const caseOf = (cases, cluster, host) => cases.find((it) => it.cluster === cluster && it.host === host);

const reportByHand = (id, title, text, consequence) => h("details", { id },
  h("summary.dim", title),
  h("div.stack", command(text), h("small", consequence)));

function suspectCard(suspect, { report_command: reportCommand, report_consequence: consequence } = {}, itsCase) {
  const where = [
    suspect.instance_id && `instance ${suspect.instance_id}`,
    suspect.ranks.length && `rank ${listed(suspect.ranks)}`,
    suspect.gpus.length && `GPU ${listed(suspect.gpus)}`,
    suspect.job_slowdown != null && `slows the job by ${percent(suspect.job_slowdown)}`,
  ];
  return h("section.card.toned.bad.stack",
    h("div.row.apart",
      h("div.row", h("h2", suspect.host), h("span.badge.bad", `Cause: ${causeName(suspect.cause)}`)),
      itsCase && h("span", caseLink(itsCase), h("span.dim", `, ${itsCase.state}`))),
    h("small", where.filter(Boolean).join(" · ")),
    bullets(suspect.evidence),
    reportCommand && reportByHand(`report-${suspect.host}`, "Report it by hand, once a migration confirms it", reportCommand, consequence));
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

const milliseconds = (value) => (value == null ? UNKNOWN : `${number(value * 1000)} ms`);

function waitedCall({ op, group, wait_s: wait, ranks, rank_count: total }) {
  const who = total === 1 ? `Rank ${ranks[0]}` : total <= 4 ? `Ranks ${listed(ranks)}` : count(total, "rank");
  return h("div", `${who}, ${milliseconds(wait)} in ${op}`, group != null && ` of group ${group}`);
}

function lateRanks({ late_ranks: ranks }) {
  const part = (heading, key) => ranks.some(({ split }) => split?.[key] != null) &&
    [heading, "number", ({ split }) => milliseconds(split?.[key])];
  return ranks.length > 0 &&
    card("Ranks that others wait for", h("small", "A measurement, which accuses nobody"), table(ranks, [
      ["Rank", "name", processName],
      ["Late in a step", "number", ({ late_s }) => milliseconds(late_s)],
      ["Last to arrive", "number", ({ last_share }) => percent(last_share)],
      part("Longer kernels", "kernels_s"),
      part("Data loader", "data_loader_s"),
      part("Idle GPU", "idle_gpu_s"),
      ranks.some(({ waited_in: calls }) => calls) && ["Who waits", "prose", ({ waited_in: calls = [] }) => calls.map(waitedCall)],
    ].filter(Boolean)));
}

const stuckCalls = ({ stuck_in: calls }) => calls.length > 0 &&
  card("Calls that ranks wait in", null, table(calls, [
    ["Call", "name", ({ op, seq }) => `${op} number ${seq}`],
    ["Group", null, ({ group }) => group],
    ["Ranks", "number", ({ ranks }) => number(ranks)],
    calls.some(({ bytes }) => bytes) && ["Bytes", "number", ({ bytes }) => (bytes ? number(bytes) : UNKNOWN)],
    calls.some(({ source }) => source) && ["Made at", "prose", ({ source }) => source ?? UNKNOWN],
  ].filter(Boolean)));

const stackCards = ({ stacks = [] }) => stacks.map((stack) =>
  card(`Where ${processName(stack)} is`, h("small", "Python's frames, innermost first"),
    stack.frames.map((frame) => h("div", h("code", frame)))));

const phaseTimes = ({ phases = [] }) => phases.length > 0 &&
  card("On the host, in the mean step", null, table(phases, [
    ["Phase", "name", ({ phase }) => titled(phase)],
    ["Median rank", "number", ({ median_s }) => milliseconds(median_s)],
    ["Most", "number", ({ most_s }) => milliseconds(most_s)],
    ["On rank", "number", ({ rank }) => String(rank)],
  ]));

const notNamed = ({ not_named: hosts }) => hosts.length > 0 &&
  card("Why these hosts are not named", null, table(hosts, [
    ["Host", "name", ({ host }) => host],
    ["Rule", null, ({ rule }) => titled(rule)],
    ["Reason", null, ({ text }) => text],
  ]));

const whyCard = ({ host, rule, text }) =>
  card(`Why ${host} is ${rule === "suspect" ? "named" : "not named"}`, h("span.badge.plain", titled(rule)), h("p", text));

/** `spell` is one of the times in which a long recording had faults. */
function jobCharts({ job, steps, heat_map: map }, pick, spell) {
  const [start, end] = hasCells(map) ? [map.start_s, map.end_s] : [steps[0]?.time_s, steps.at(-1)?.time_s];
  const series = [{ label: "step", tone: "info", points: stepPoints(steps.filter(({ time_s }) => time_s >= start && time_s <= end)) }];
  const marks = job?.suspects.length ? [[spell?.onset_s ?? troubleSince(job), "slow from here"]] : [];
  const accused = new Set(spell?.hosts ?? [...(job?.suspects ?? []), ...(job?.missing_ranks ?? [])].map(({ host }) => host));
  return h("section.card.stack",
    spell && h("h2", `${listed(spell.hosts)}, from ${clock.time(spell.onset_s)}`),
    h("h3", "Step time ", h("small", job?.signals.includes("timings") === false ? "seconds, estimated from counters" : "seconds")),
    h("div", { style: { marginRight: `${roleMargin(map)}px` } },
      lineChart({ label: "Step time", series, start, end, unit: "s", height: 128, left: HEAT_LEFT, marks })),
    heatMap(map, accused, pick));
}

/** The options are given on the live page only. */
function jobView(view, { now, cases = [], canTest, running, pick }) {
  const { key, job } = view;
  const title = h("div.row", h("h1", `Job ${key.id}`), badge(job?.verdict ?? "ended"), h("span.dim", jobNote(key)));
  const comparisons = view.hosts.length > 0 &&
    h("div.stack.wide", { id: "comparisons" },
      view.why && whyCard(view.why),
      view.hosts.map(({ host, comparisons }) => comparisonCard(host, comparisons)));
  if (!job) {
    const next = running && h("a", { href: jobRoute(running) }, `Attempt ${running.attempt} is running.`);
    return [title, h("p.lede", "This attempt is over. Its last minutes are below. ", next), jobCharts(view, pick), comparisons];
  }

  const isHung = job.verdict === "hung";
  const since = (isHung && view.steps.at(-1)?.time_s) || troubleSince(job);
  const untested = job.suspects.map(({ host }) => caseOf(cases, key.cluster, host)).find((it) => it?.state === "suspected");
  const absence = job.stuck_in.some((call) => call.is_mismatch) ? "Ranks that are not in the others' call" : "Ranks that never arrived";
  const details = [
    job.suspects.slice(0, MAX_SUSPECT_CARDS).map((suspect) => suspectCard(
      suspect, view.hosts.find(({ host }) => host === suspect.host), caseOf(cases, key.cluster, suspect.host))),
    job.suspects.length > MAX_SUSPECT_CARDS &&
      card("More suspects", null, h("p", listed(job.suspects.slice(MAX_SUSPECT_CARDS).map(({ host }) => host), MAX_ROWS))),
    job.missing_ranks.length > 0 && card(absence, null, h("p", listed(job.missing_ranks.map(processName), 40))),
    job.warnings.length > 0 && h("section.card.toned.warn.stack", h("h2", "Warnings"), bullets(job.warnings.map(capital))),
    blindSpots(job),
  ];
  const isFile = now == null;
  const hasCharts = !isFile || view.steps.length > 1 || hasCells(view.heat_map);
  const charts = view.spells?.length ? view.spells.map((spell) => jobCharts({ job, ...spell }, pick, spell)) : hasCharts && jobCharts(view, pick);
  const offersTest = canTest && untested && job.host_count > 1;
  const advice = card("Next step", null, prose(job.next_step || "None."), offersTest && command(`laggard cases test ${untested.id}`));
  const findings = job.findings.length > 0 && card("Noted, and not accused", null, table(job.findings, [
    ["Host", "name", ({ host }) => host],
    ["Finding", null, ({ text }) => text],
  ]));
  return [
    h("div.stack", title, h("p.lede", job.summary)),
    figures(
      ["Slowdown", slowdownOf(job), isHung ? "no step ends" : "of the mean step", view.gpus_lost > 0],
      ["Since", clock.time(since), isFile ? "into the recording" : `${span(now - since)} ago`],
      ["GPU-hours lost", job.verdict === "unknown" ? UNKNOWN : number(view.gpus_lost, 2), "each hour"],
      ["Step time", seconds(job.step_time_s), "recent median"],
      ["Hosts", number(job.host_count), count(job.gpu_count, "GPU")]),
    h("div.columns.aside-first",
      h("div.stack.wide", stackCards(job), charts, stuckCalls(job), lateRanks(job), phaseTimes(job), findings, notNamed(job)),
      h("div.stack.wide", advice, details)),
    comparisons,
  ];
}
