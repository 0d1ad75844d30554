// The report: what a range of time lost, to what, and what was won back.

const LOSSES = { straggler: "Stragglers", widespread: "Widespread slowdowns", network: "The network", hung: "Hangs", workload: "The jobs' own shape" };

const lossParts = (hours) => Object.entries(LOSSES).map(([tone, label]) => ({ tone, label, value: hours[tone] ?? 0 }));

function lossesCard({ periods, lost_gpu_hours: hours, total_lost_gpu_hours: total }) {
  const bars = periods.map(({ start_s: start, end_s: end, lost_gpu_hours }) => ({ start, end, parts: lossParts(lost_gpu_hours) }));
  const legend = ({ tone, label, value }) =>
    h("div", h(`dt.key.part.${tone}`, label), h("dd", h("b", gpuHours(value)), value > 0 && h("small", ` (${percent(value / total)})`)));
  return card("GPU-hours lost, by cause", bars.length > 0 && h("small", `Each bar is ${span(Math.max(...bars.map(({ start, end }) => end - start)))}`),
    h("dl.legend", lossParts(hours).map(legend)),
    total > 0 && bars.length > 0 && barChart({ label: "GPU-hours lost over time", periods: bars, unit: "GPU-hours", height: 190 }));
}

function worstJobsCard({ jobs }) {
  const most = jobs[0]?.total_lost_gpu_hours;
  const gravest = (job) => lossParts(job.lost_gpu_hours).reduce((a, b) => (b.value > a.value ? b : a)).tone;
  const split = (job) => bar(...lossParts(job.lost_gpu_hours).map(({ tone, value }) => [`part.${tone}`, value / most]));
  return card("Worst jobs", null, tableOr("No job lost time.", jobs, [
    ["Job", "name", (job) => runLink(job)],
    ["Mostly", "state", (job) => badge(gravest(job))],
    ["GPU-hours lost", "number", (job) => [gpuHours(job.total_lost_gpu_hours), split(job)]],
  ]));
}

const offendersCard = ({ hosts }) => card("Repeat offenders", null, tableOr("No host slowed a job.", hosts, [
  ["Host", "name", machineLink],
  ["Jobs slowed", "number", ({ jobs }) => number(jobs)],
  ["GPU-hours lost", "number", ({ lost_gpu_hours }) => gpuHours(lost_gpu_hours)],
]));

const slowGpusCard = ({ slow_gpus: gpus }) => gpus.length > 0 &&
  card("GPUs that are a little slow in job after job", h("small", "Too little for any one job to name"), table(gpus, [
    ["Host", "name", machineLink],
    ["Finding", "prose", ({ text }) => text],
    ["Slower by", "number", ({ slower }) => percent(slower)],
    ["In jobs", "number", ({ slow_jobs, jobs }) => `${number(slow_jobs)} of ${number(jobs)}`],
  ]));

const slowerRunsCard = ({ slower_runs: runs }) => runs.length > 0 &&
  card("Runs that were slower than earlier ones", h("small", "A measurement, which accuses nobody"), table(runs, [
    ["Job", "name", (run) => runLink(run)],
    ["Comparison", "prose", ({ cluster, rerun }) => withHostLinks(rerun.text, cluster, rerun.new_hosts)],
    ["Began", "time", ({ start_s }) => clock.dated(start_s, false)],
    ["Slower by", "number", ({ rerun }) => percent(rerun.slowdown)],
  ]));

function reportBody(report) {
  const { gpu_hours: ran, total_lost_gpu_hours: lost } = report;
  if (!ran && !lost) return h("p.dim", "No job is remembered from this time.");
  return [
    figures(
      ["GPU-hours lost", gpuHours(lost), "to all causes", lost > 0],
      ["Share lost", percent(ran ? lost / ran : null), `of ${gpuHours(ran)} GPU-hours that ran`],
      ["GPU-hours won back", gpuHours(report.won_back_gpu_hours), `by ${count(report.moves, "move")} off a slow host`]),
    lossesCard(report),
    h("div.halves", worstJobsCard(report), offendersCard(report)),
    slowGpusCard(report),
    slowerRunsCard(report),
  ];
}

function reportView(fleet, query) {
  const range = pinRange(query, fleet.now_s, "7 days");
  const name = `laggard-report-${utcText(range.since_s).slice(0, 10)}-to-${utcText(range.until_s).slice(0, 10)}`;
  return [
    h("div.row.apart", h("h1", "Report"), h("div.row",
      downloadButton("Save as CSV", apiPath("report.csv", range), `${name}.csv`),
      downloadButton("Save as JSON", apiPath("report", range), `${name}.json`))),
    rangeControls(range, fleet.now_s),
    forRange(range, () => reportBody(required(readStored(apiPath("report", range))))),
  ];
}
