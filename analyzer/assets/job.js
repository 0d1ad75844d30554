// One job over one window: now, at a time in the past, or in a recording.

const MAX_SUSPECT_CARDS = 8;
const SIGNALS = { timings: "collective timings", gpu: "GPU counters", nic: "network counters", cpu: "CPU counters" };
const CAUSES = { gpu: "GPU", cpu: "CPU", network: "network", input: "input", compute: "compute" };
const causeName = (cause) => CAUSES[cause] ?? cause;

/** A sentence about a job, in which the hosts that it names are links. */
function aboutJob(job, text) {
  const named = [...job.suspects, ...job.missing_ranks, ...job.findings, ...job.late_ranks, ...job.not_named].map(({ host }) => host);
  return withHostLinks(text, job.cluster, [...named, ...job.hosts_without_data]);
}

const slowdownOf = (job) => (job.verdict === "hung" ? "Stopped" : percent(job.slowdown));

const processName = (cluster, { host, rank, pid }) =>
  [rank != null ? `rank ${rank} on ` : pid != null && `process ${pid} on `, hostLink(cluster, host)];

const caseOf = (cases, cluster, host) => cases.find((it) => it.cluster === cluster && it.host === host);

const reportByHand = (id, title, text, consequence) => h("details", { id },
  h("summary.dim", title),
  h("div.stack", command(text), h("small", consequence)));

function suspectCard(cluster, suspect, { report_command: reportCommand, report_consequence: consequence } = {}, itsCase) {
  const where = [
    suspect.instance_id && `instance ${suspect.instance_id}`,
    suspect.ranks.length && `rank ${listed(suspect.ranks)}`,
    suspect.gpus.length && `GPU ${listed(suspect.gpus)}`,
    suspect.job_slowdown != null && `slows the job by ${percent(suspect.job_slowdown)}`,
  ];
  return h("section.card.toned.bad.stack", { key: `suspect ${suspect.host}` },
    h("div.row.apart",
      h("div.row", h("h2", hostLink(cluster, suspect.host)), h("span.badge.bad", `Cause: ${causeName(suspect.cause)}`)),
      itsCase && h("span", caseLink(itsCase), h("span.dim", `, ${itsCase.state}`))),
    h("small", where.filter(Boolean).join(" · ")),
    bullets(suspect.evidence),
    reportCommand && reportByHand(`report-${suspect.host}`, "Report it by hand, once a migration confirms it", reportCommand, consequence));
}

function blindSpots(job) {
  const missing = Object.keys(SIGNALS).filter((signal) => !job.signals.includes(signal));
  const lines = [
    job.hosts_without_data.length > 0 && ["No data from ", hostLinks(job.cluster, job.hosts_without_data), "."],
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

function lateRanks({ cluster, late_ranks: ranks }) {
  const part = (heading, key) => ranks.some(({ split }) => split?.[key] != null) &&
    [heading, "number", ({ split }) => milliseconds(split?.[key])];
  return ranks.length > 0 &&
    card("Ranks that others wait for", h("small", "A measurement, which accuses nobody"), table(ranks, [
      ["Rank", "name", (rank) => processName(cluster, rank)],
      ["Late in a step", "number", ({ late_s }) => milliseconds(late_s)],
      ["Last to arrive", "number", ({ last_share }) => percent(last_share)],
      part("Longer kernels", "kernels_s"),
      part("Data loader", "data_loader_s"),
      part("Idle GPU", "idle_gpu_s"),
      ranks.some(({ waited_in: calls }) => calls) && ["Who waits", "prose", ({ waited_in: calls = [] }) => calls.map(waitedCall)],
    ]));
}

const stuckCalls = ({ stuck_in: calls }) => calls.length > 0 &&
  card("Calls that ranks wait in", null, table(calls, [
    ["Call", "name", ({ op, seq }) => `${op} number ${seq}`],
    ["Group", null, ({ group }) => group],
    ["Ranks", "number", ({ ranks }) => number(ranks)],
    calls.some(({ bytes }) => bytes) && ["Bytes", "number", ({ bytes }) => (bytes ? number(bytes) : UNKNOWN)],
    calls.some(({ source }) => source) && ["Made at", "prose", ({ source }) => source ?? UNKNOWN],
  ]));

const stackCards = ({ cluster, stacks = [] }) => stacks.map((stack) =>
  card(["Where ", processName(cluster, stack), " is"], h("small", "Python's frames, innermost first"),
    stack.frames.map((frame) => h("div", h("code", frame)))));

const phaseTimes = ({ phases = [] }) => phases.length > 0 &&
  card("On the host, in the mean step", null, table(phases, [
    ["Phase", "name", ({ phase }) => titled(phase)],
    ["Median rank", "number", ({ median_s }) => milliseconds(median_s)],
    ["Most", "number", ({ most_s }) => milliseconds(most_s)],
    ["On rank", "number", ({ rank }) => String(rank)],
  ]));

const notNamed = ({ cluster, not_named: hosts }) => hosts.length > 0 &&
  card("Why these hosts are not named", null, table(hosts, [
    ["Host", "name", ({ host }) => hostLink(cluster, host)],
    ["Rule", null, ({ rule }) => titled(rule)],
    ["Reason", "prose", ({ text }) => text],
  ]));

const whyCard = (cluster, { host, rule, text }) =>
  card(["Why ", hostLink(cluster, host), rule === "suspect" ? " is named" : " is not named"], h("span.badge.plain", titled(rule)), h("p", text));

const RERUN_TITLES = { slower: "Slower than its earlier runs", slower_or_more_work: "Slower than its earlier runs, or doing more work", alike: "Like its earlier runs" };

const isSlowerRerun = (rerun) => Boolean(rerun) && rerun.outcome !== "alike";

const slowerRerunNote = ({ cluster, rerun }) => isSlowerRerun(rerun) && h("p.toned-text.warn", withHostLinks(rerun.text, cluster, rerun.new_hosts));

function rerunCard(cluster, rerun) {
  if (!rerun) return null;
  const body = [
    h("p", withHostLinks(rerun.text, cluster, rerun.new_hosts)),
    rerun.new_hosts.some((host) => !rerun.text.includes(host)) && h("p", "New hosts: ", hostLinks(cluster, rerun.new_hosts, 40, rerun.new_host_count)),
    table(rerun.earlier, [
      ["Earlier run", "name", (run) => [runLink(run), h("small", clock.dated(run.start_s, false))]],
      ["Step", "number", ({ step_time_s }) => seconds(step_time_s)],
    ]),
  ];
  const title = RERUN_TITLES[rerun.outcome] ?? "Beside its earlier runs";
  return isSlowerRerun(rerun) ? tonedCard("warn", title, body) : card(title, null, body);
}

/** `spell` is one of the times in which a long recording had faults. */
function jobCharts({ key, job, began_s: began, steps, heat_map: map }, compare, spell) {
  const [start, end] = hasCells(map) ? [map.start_s, map.end_s] : [steps[0]?.time_s, steps.at(-1)?.time_s];
  const series = [{ label: "step", tone: "info", points: stepPoints(steps.filter(({ time_s }) => time_s >= start && time_s <= end)) }];
  const marks = job?.suspects.length ? [[spell?.onset_s ?? began, "slow from here"]] : [];
  const accused = new Set(spell?.hosts ?? [...(job?.suspects ?? []), ...(job?.missing_ranks ?? [])].map(({ host }) => host));
  const name = `window ${spell?.onset_s ?? ""}`;
  return h("section.card.stack", { key: name },
    spell && h("h2", `${listed(spell.hosts)}, from ${clock.time(spell.onset_s)}`),
    h("h3", "Step time ", h("small", job?.signals.includes("timings") === false ? "seconds, estimated from counters" : "seconds")),
    lineChart({ label: "Step time", series, start, end, unit: "s", height: 128, edges: heatEdges(map), marks }),
    heatMap(map, { name, cluster: key.cluster, accused, compare }));
}

/** `actions` are links and buttons for the right of the title. */
const jobTitle = (key, states, ...actions) => h("div.row.apart",
  h("div.row", h("h1", `Job ${key.id}`), states.map(badge), h("span.dim", jobNote(key))),
  h("div.row", actions));

const comparisonCards = ({ key, hosts, why }) => hosts.length > 0 &&
  h("div.stack.wide", { id: "comparisons" },
    why && whyCard(key.cluster, why),
    hosts.map(({ host, comparisons }) => comparisonCard(key.cluster, host, comparisons)));

function sinceFigure({ began_s: began, view_s: viewed }, now) {
  if (clock.origin != null) return ["Since", clock.time(began), "into the recording"];
  const age = now == null ? `${span(viewed - began)} before` : `${span(now - began)} ago`;
  return ["Since", clock.time(began), `${clock.zone(began)}, ${clock.day(began)} · ${age}`];
}

/** All of a job's view but its title. The options are given for a running job only. */
function jobBody(view, { now, cases = [], canTest, rerun, compare } = {}) {
  const { key, job } = view;
  if (!job) return [jobCharts(view, compare), comparisonCards(view)];

  const isPast = view.view_s != null;
  const isHung = job.verdict === "hung";
  const untested = job.suspects.map(({ host }) => caseOf(cases, key.cluster, host)).find((it) => it?.state === "suspected");
  const absence = job.stuck_in.some((call) => call.is_mismatch) ? "Ranks that are not in the others' call" : "Ranks that never arrived";
  // A command from the past could report a host that has since been repaired.
  const hostView = (suspect) => (isPast ? undefined : view.hosts.find(({ host }) => host === suspect.host));
  const missing = job.missing_ranks.slice(0, 40).map((rank) => processName(key.cluster, rank));
  const details = [
    job.suspects.slice(0, MAX_SUSPECT_CARDS).map((suspect) => suspectCard(key.cluster, suspect, hostView(suspect), caseOf(cases, key.cluster, suspect.host))),
    job.suspects.length > MAX_SUSPECT_CARDS &&
      card("More suspects", null, h("p", hostLinks(key.cluster, job.suspects.slice(MAX_SUSPECT_CARDS).map(({ host }) => host), MAX_ROWS))),
    missing.length > 0 && card(absence, null, h("p", commaSeparated(missing, job.missing_ranks.length))),
    rerunCard(key.cluster, rerun),
    job.warnings.length > 0 && tonedCard("warn", "Warnings", bullets(job.warnings.map((text) => aboutJob(job, capital(text))))),
    blindSpots(job),
  ];
  const hasCharts = now != null || view.steps.length > 1 || hasCells(view.heat_map);
  const charts = view.spells?.length ? view.spells.map((spell) => jobCharts({ ...view, ...spell }, compare, spell)) : hasCharts && jobCharts(view, compare);
  const offersTest = canTest && untested && job.host_count > 1;
  const advice = card(isPast ? "Next step, at the time" : "Next step", null,
    prose(job.next_step || "None."), offersTest && command(`laggard cases test ${untested.id}`));
  const findings = job.findings.length > 0 && card("Noted, and not accused", null, table(job.findings, [
    ["Host", "name", ({ host }) => hostLink(key.cluster, host)],
    ["Finding", "prose", ({ text }) => text],
  ]));
  return [
    h("p.lede", aboutJob(job, job.summary)),
    figures(
      ["Slowdown", slowdownOf(job), isHung ? "no step ends" : "of the mean step", view.gpus_lost > 0],
      sinceFigure(view, now),
      ["GPU-hours lost", job.verdict === "unknown" ? UNKNOWN : number(view.gpus_lost, 2), "each hour"],
      ["Step time", seconds(job.step_time_s), "recent median"],
      ["Hosts", number(job.host_count), count(job.gpu_count, "GPU")]),
    h("div.columns.aside-first",
      h("div.stack.wide", stackCards(job), charts, stuckCalls(job), lateRanks(job), phaseTimes(job), findings, notNamed(job)),
      h("div.stack.wide", advice, details)),
    comparisonCards(view),
  ];
}
