// One piece of hardware, across its jobs and its names.

/** How a GPU compared with its peers, where 0.02 is 2% slower. */
function againstPeers(slower) {
  if (slower == null) return UNKNOWN;
  const size = Math.abs(100 * slower).toFixed(1);
  return size === "0.0" ? "alike" : `${size}% ${slower > 0 ? "slower" : "faster"}`;
}

/** What the latest evaluation says of a name. It needs no store. */
function hostNow(fleet, cluster, host) {
  const names = (it) => it.host === host;
  const jobs = fleet.jobs.filter((job) => job.cluster === cluster);
  return {
    suspectedIn: jobs.filter((job) => job.suspects.some(names)),
    missingIn: jobs.filter((job) => job.missing_ranks.some(names)),
    unseen: fleet.hosts_without_data.find((it) => it.cluster === cluster && names(it)),
  };
}

const troubleNow = ({ suspectedIn, missingIn }) => [...suspectedIn, ...missingIn].map((job) =>
  h("section.card.toned.bad.stack", { key: jobRoute(job) },
    h("div.row", h("h2", "Now, in ", link(jobRoute(job), `job ${job.id}`)), badge(job.verdict)), h("p", job.summary)));

function hostBadge({ suspectedIn, unseen }, isReporting) {
  if (suspectedIn.length) return badge("suspected");
  if (unseen) return h("span.badge.bad", unseen.silent_s == null ? "Gives no data" : `Silent for ${span(unseen.silent_s)}`);
  return isReporting != null && h("span.badge.plain", isReporting ? "Reporting" : "Not reporting");
}

const hostTitle = (cluster, host, state) => h("div.row", h("h1", `Host ${host}`), state, cluster !== "default" && h("span.dim", cluster));

/** For when the store has nothing on a name, or cannot be read. */
function unrecordedHostView(fleet, cluster, host, error) {
  const now = hostNow(fleet, cluster, host);
  const why = error.status === 404 ? "Laggard has no record of a host of this name." : `Its record cannot be read. ${sentence(error.message)}`;
  return [
    hostTitle(cluster, host, hostBadge(now)),
    troubleNow(now),
    h("p.lede.dim", why, " ", link(route("history", { find: host, range: "30 days" }), "Search History.")),
  ];
}

function hostJobsCard({ jobs, host: name }, fleet) {
  const most = Math.max(0.05, ...jobs.map(({ slower }) => slower ?? 0));
  const compared = ({ slower, suspected }) => [againstPeers(slower), slower != null && bar([suspected ? "bad" : "plain", Math.max(slower, 0) / most])];
  const noted = ({ suspected, findings, host }) => [suspected && badge("suspected"), findings.map((text) => h("p", text)), host !== name && h("small", `As ${host}`)];
  return card("Jobs, newest first", null, tableOr("No job is remembered on it.", jobs, [
    ["Job", "name", (job) => runLink(job)],
    ["Began", "time", (job) => [clock.dated(job.start_s, false), h("small", stillRunning(fleet, job) ? "Running" : `Ran for ${span(job.end_s - job.start_s)}`)]],
    ["Noted", "prose", noted],
    ["Slowest GPU against peers", "number", compared],
  ]));
}

function hostView(record, fleet) {
  const { cluster, host, hardware, live, jobs, cases } = record;
  // With no `live`, whatever runs under this name now is other hardware.
  const now = live ? hostNow(fleet, cluster, host) : { suspectedIn: [], missingIn: [] };
  const suspected = jobs.filter((job) => job.suspected).length;
  const seen = live?.last_report_s ?? record.last_seen_s;
  const otherNames = record.names.filter((it) => it.host !== host || it.cluster !== cluster);
  return [
    hostTitle(cluster, host, hostBadge(now, Boolean(live?.up))),
    troubleNow(now),
    record.slow_gpus.length > 0 && tonedCard("warn", "Slow across jobs", bullets(record.slow_gpus.map(({ text }) => text))),
    figures(
      ["GPU-hours lost", gpuHours(record.lost_gpu_hours), "by jobs in which it was a suspect", record.lost_gpu_hours > 0],
      ["Suspected in", count(suspected, "job"), `of the ${number(jobs.length)} below`, suspected > 0],
      ["Cases", number(cases.length), cases[0] && ["newest: ", caseLink(cases[0])]],
      [live ? "Last report" : "Last in a job", seen == null ? UNKNOWN : clock.time(seen), seen != null && `${clock.zone(seen)}, ${clock.day(seen)}`]),
    h("div.columns",
      h("div.stack.wide",
        cases.length > 0 && card("Cases", null, casesTable(cases, fleet.now_s)),
        hostJobsCard(record, fleet),
        probesCard(record.probes),
        record.namesakes.length > 0 && card("Other hardware that had this name", null, machinesTable(record.namesakes))),
      card("Hardware", null, facts({
        Cluster: cluster,
        Instance: hardware.instance_id,
        "Physical host": hardware.physical_host,
        Zone: live?.zone,
        "Other names": listed(otherNames.map((it) => (it.cluster === cluster ? it.host : `${it.host} in ${it.cluster}`))),
        GPUs: hardware.gpu_uuids.length > 0 && hardware.gpu_uuids.map((uuid) => h("div", h("code", uuid))),
      }))),
  ];
}
