// From an address to a view: what each reads, and what is said when there is nothing to show.

const STORE_IS_DOWN = { error: new ReadError({ message: "The store cannot be used" }) };

/** Verdicts are shown even when the store cannot be read. */
const openCases = (fleet) => (fleet.automation.store_error ? STORE_IS_DOWN : read("cases", fleet));

const jobKey = (query) => ({ cluster: query.get("cluster"), id: named(query.get("id"), "job"), attempt: wholeNumber(query, "attempt") });

function pastJobPage(fleet, which, number) {
  const run = required(readStored(apiPath("history/job", { ...which, view: number })));
  const view = run.view && { ...run.view, view_s: run.view_s, view_number: run.view_number };
  const save = downloadButton("Save as HTML", apiPath("history/job.html", { run: run.run }), `laggard-run-${run.run}.html`);
  const open = (view) => location.assign(route("run", { run: run.run, view }));
  return runView(run, view, { open, running: stillRunning(fleet, run), actions: save });
}

/** An attempt that is over, and that the window still holds. */
function endedJobLead(fleet, key, wholeLife) {
  const mover = readStored(apiPath("history/job", key)).value?.moved_by_case;
  const next = fleet.jobs.find((job) => sameJob(job, key));
  return [
    jobTitle(key, [mover == null ? "over" : "moved"], wholeLife),
    h("p.lede", mover == null ? "This attempt is over." : movedBy(mover), " Its last minutes are below. ", next && link(jobRoute(next), `Attempt ${next.attempt} is running.`)),
  ];
}

function jobPage(fleet, query) {
  const asked = jobKey(query);
  // A large job's view is costly, and changes only with each evaluation.
  const live = read(apiPath("job", { ...asked, host: query.get("host") }), fleet.evaluated_s);
  if (live.error?.status === 404) return pastJobPage(fleet, asked);
  const cases = openCases(fleet).value?.cases;
  const view = required(live);
  const { key, job } = view;
  const wholeLife = link(route("run", key), "Its whole life");
  const rerun = fleet.jobs.find((it) => sameAttempt(it, key))?.rerun;
  return [
    job ? jobTitle(key, [job.verdict], wholeLife) : endedJobLead(fleet, key, wholeLife),
    jobBody(view, { now: fleet.now_s, cases, rerun, canTest: Boolean(fleet.automation.scheduler), compare: (host) => go({ host }) }),
  ];
}

function runPage(fleet, query) {
  const run = wholeNumber(query, "run");
  return pastJobPage(fleet, run == null ? jobKey(query) : { run }, wholeNumber(query, "view"));
}

function hostPage(fleet, query) {
  const machine = wholeNumber(query, "machine");
  if (machine != null) return hostView(required(readStored(apiPath("history/host", { machine }))), fleet);
  const [cluster, host] = [query.get("cluster") || "default", named(query.get("host"), "host")];
  const record = readStored(apiPath("history/host", { cluster, host }));
  return record.error ? unrecordedHostView(fleet, cluster, host, record.error) : hostView(required(record), fleet);
}

const caseNumber = (query) => named(wholeNumber(query, "id"), "case");

const NO_JOB = "Laggard has no record of this job. It may be older than the store keeps.";

/**
 * `section` is the view's link in the header. `subject` lists the parts of the query that make it
 * another page, and not the same one changed. `absent` is what a 404 means.
 */
const ROUTES = {
  fleet: { section: "fleet", page: (fleet, query) => fleetView(fleet, openCases(fleet), query.get("find") ?? "") },
  job: { section: "fleet", page: jobPage, subject: ["cluster", "id", "attempt"], absent: NO_JOB },
  cases: { section: "cases", page: (fleet) => casesView(fleet, required(read("cases?all=true", fleet)).cases) },
  case: {
    section: "cases",
    page: (fleet, query) => caseView(required(read(`cases/${caseNumber(query)}`, fleet)), fleet),
    subject: ["id"],
    absent: "There is no case of this number.",
  },
  evidence: {
    section: "cases",
    page: (_, query) => evidenceView(caseNumber(query), required(readStored(`cases/${caseNumber(query)}/view`))),
    subject: ["id"],
    absent: "No view of a job is kept for this case.",
  },
  history: { section: "history", page: historyView },
  run: { section: "history", page: runPage, subject: ["run", "cluster", "id", "attempt"], absent: NO_JOB },
  host: { section: "history", page: hostPage, subject: ["machine", "cluster", "host"], absent: "Laggard has no record of this hardware." },
  report: { section: "report", page: reportView },
};

const routeOf = (name) => (Object.hasOwn(ROUTES, name) ? ROUTES[name] : {});

function failureView(error, { absent }, query) {
  const ways = h("div.row", link("#fleet", "The fleet"), link(route("history", { find: absent === NO_JOB ? query.get("id") : null, range: "30 days" }), "History"));
  if (error instanceof BadAddress) return emptyView("This address cannot be shown", h("p.dim", error.message), ways);
  // The text of a 400 is a parser's, for those who call the API.
  if (error.status === 400) return emptyView("This address cannot be shown", h("p.dim", "A part of it is missing or mistyped."), ways);
  return emptyView("Nothing to show", h("p.dim", (error.status === 404 && absent) || sentence(error.message)), ways);
}

/** The content for an address, or `PENDING`. */
function pageContent(fleet, name, query) {
  const its = routeOf(name);
  try {
    if (!its.page) throw new BadAddress("The page has no view of that name.");
    return its.page(fleet, query);
  } catch (error) {
    if (error === PENDING) return error;
    // Any other error is the page's own fault, and the console shows where it lies.
    if (!(error instanceof ReadError || error instanceof BadAddress)) console.error(error);
    return failureView(error, its, query);
  }
}
