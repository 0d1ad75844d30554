// The fleet: what is running now.

const sameJob = (a, b) => a.cluster === b.cluster && a.id === b.id;
const sameAttempt = (a, b) => sameJob(a, b) && a.attempt === b.attempt;

const analyzerUrl = () => new URL(".", location).href.slice(0, -1);

function headline({ jobs, job_count: total, verdicts }) {
  const troubled = total - (verdicts.healthy ?? 0) - (verdicts.unknown ?? 0);
  const slower = jobs.filter(({ rerun }) => isSlowerRerun(rerun)).length;
  const unjudged = verdicts.unknown ? `${count(verdicts.unknown, "job")} cannot be judged.` : "";
  const calm = (title) => [h("h1", title), unjudged && h("p.lede.dim", unjudged)];
  if (!troubled && !verdicts.healthy) return h("h1", "No job can be judged yet");
  if (!troubled && slower) return calm(`${count(slower, "job")} ${slower === 1 ? "is" : "are"} slower than in earlier runs`);
  if (!troubled) return calm(unjudged ? "No job is known to be slow" : "Every job is healthy");
  const worst = jobs.find(isTrouble) ?? jobs[0];
  return [
    h("h1", `${total > troubled ? `${number(troubled)} of ` : ""}${count(total, "job")} ${troubled === 1 ? "is" : "are"} losing time`),
    h("p.lede", link(jobRoute(worst), `Job ${worst.id}`), troubled > 1 ? " loses most: " : ": ", aboutJob(worst, worst.summary), " ", h("span.dim", unjudged)),
  ];
}

function jobsCard(fleet, find) {
  const most = fleet.jobs[0]?.gpus_lost;
  const lost = (job) => (job.gpus_lost ? [number(job.gpus_lost, 2), bar([job.verdict, job.gpus_lost / most])] : UNKNOWN);
  const wanted = find.trim().toLowerCase();
  const words = (job) => [job.id, job.cluster, job.verdict, job.summary, ...job.suspects.flatMap((it) => [it.host, it.instance_id])];
  const found = fleet.jobs.filter((job) => words(job).join("\n").toLowerCase().includes(wanted));
  const none = ["No running job matches. ", link(route("history", { find, range: "30 days" }), "Look among past jobs and hosts.")];
  return card("Jobs", searchField(find, "Find a job"), tableOr(none, found, [
    ["Job", "name", jobLink],
    ["Verdict", "state", (job) => badge(job.verdict)],
    ["What Laggard sees", "prose", (job) => [aboutJob(job, job.summary), slowerRerunNote(job)]],
    ["Slowdown", "number", slowdownOf],
    ["For", "number", (job) => span(fleet.now_s - job.began_s)],
    ["Step", "number", (job) => seconds(job.step_time_s)],
    ["Hosts", "number", (job) => number(job.host_count)],
    ["GPU-hours lost an hour", "number", lost],
  ], wanted ? found.length : fleet.job_count));
}

const checkAdvice = (where) => [
  h("p", `Run this on ${where}, with the flags and the user of its agent. It prints what the agent cannot see, and the remedy.`),
  command(`laggard-agent check --analyzer ${analyzerUrl()}`),
];

const noGpusCard = ({ hosts_without_gpus: blind, host_count: total }) => blind > 0 &&
  tonedCard("warn", "Agents that see no GPU",
    h("p", `On ${number(blind)} of ${count(total, "host")} the agent reports, and sees no GPU. The driver may be missing, or its container may have been given no GPUs.`),
    checkAdvice("such a host"));

function silenceView({ last_heard: heard, now_s: now }) {
  const when = heard && `${count(heard.host_count, "host")} last reported on ${clock.dated(heard.time_s)}, ${span(now - heard.time_s)} ago. `;
  return [
    h("h1", "Every agent is silent"),
    h("p.lede", when, "No job is being watched."),
    tonedCard("bad", "Next step", h("p", "See whether the agents are running, and whether they can reach the analyzer."), checkAdvice("a GPU host")),
  ];
}

const newInstallView = () => emptyView("No agent has reported yet",
  h("p.dim", "Start one on each GPU host. Its jobs appear here within seconds."),
  command(`laggard-agent --analyzer ${analyzerUrl()}`),
  h("small", "No GPUs at hand? ", h("code", "laggard demo"), " plays a simulated fleet."));

function fleetLead(fleet) {
  const silent = fleet.hosts_without_data.filter(({ silent_s }) => silent_s != null).length;
  if (silent === fleet.host_count) return silenceView(fleet);
  if (fleet.job_count) return headline(fleet);
  return h("h1", fleet.hosts_without_gpus >= fleet.host_count - silent ? "No agent sees a GPU" : "No job is running");
}

/** `cases` is a read of the open cases. */
function fleetView(fleet, cases, find) {
  const { automation, hosts_without_data: unseen } = fleet;
  const open = cases.value?.cases;
  if (!fleet.host_count && !fleet.last_heard && !open?.length) {
    if (!cases.error) return open ? newInstallView() : null;
    return emptyView("No agent is reporting", h("p.dim", "The store cannot be read, so it is not known whether any ever has."));
  }
  const suspects = fleet.jobs.flatMap((job) => job.suspects.map((suspect) => ({ job, ...suspect })));
  const filing = `${automation.reports_today} of ${automation.max_reports_per_day} reports in 24 h`;
  const isUnjudged = !fleet.host_count || fleet.verdicts.unknown === fleet.job_count;
  const withoutData = fleet.host_count ? unseen.length : fleet.last_heard?.host_count;
  const noCases = open ? "No case is open." : cases.error ? "The cases cannot be read." : "Reading…";
  return [
    h("div.stack", fleetLead(fleet)),
    noGpusCard(fleet),
    figures(
      ["GPU-hours lost", isUnjudged ? UNKNOWN : number(fleet.gpus_lost, 2), "each hour", fleet.gpus_lost > 0],
      ["Suspected instances", fleet.host_count ? number(suspects.length) : UNKNOWN, `of ${count(fleet.host_count, "host")}`, suspects.length > 0],
      ["Open cases", number(open?.length), `${count(automation.cordoned, "host")} cordoned`],
      ["Hosts without data", number(withoutData), "never counted as healthy", withoutData > 0],
      ["Automation", automation.paused ? "Paused" : titled(automation.mode), automation.mode === "dry-run" ? "no report is sent" : filing]),
    fleet.job_count > 0 && jobsCard(fleet, find),
    h("div.halves",
      card("Suspected instances", null, tableOr("No host is suspected.", suspects, [
        ["Host", "name", ({ job, host, instance_id }) => [hostLink(job.cluster, host), h("small", instance_id)]],
        ["Job", "name", ({ job }) => jobLink(job)],
        ["Cause", null, ({ cause }) => causeName(cause)],
        ["Slows it by", "number", ({ job_slowdown }) => percent(job_slowdown)],
      ])),
      card("Open cases", link("#cases", "All cases"), open?.length ? casesTable(open, fleet.now_s) : h("p.dim", noCases))),
    unseen.length > 0 && card("Hosts without data", null, table(unseen, [
      ["Host", "name", ({ cluster, host }) => hostLink(cluster, host)],
      ["Cluster", null, ({ cluster }) => cluster],
      ["Why", "prose", ({ silent_s }) => (silent_s == null ? "A job on it gives no data." : `Its agent has been silent for ${span(silent_s)}.`)],
    ])),
  ];
}
