// Routes and refreshes the live page.

const POLL_MS = 2000;

function address() {
  const [name, query] = location.hash.slice(1).split("?");
  return [Object.hasOwn(VIEWS, name) ? name : "fleet", new URLSearchParams(query)];
}

/** Changes parts of the query in the address. */
function go(changes) {
  const [name, query] = address();
  location.hash = route(name, Object.entries({ ...Object.fromEntries(query), ...changes }).filter(([, value]) => value));
}

const listCases = async (path) => (await api(path)).cases;

/** Verdicts are shown even when the store cannot be read. */
const openCases = (fleet) => (fleet.automation.store_error ? [] : listCases("cases").catch(() => []));

let lastJob = {};

/** A large job's view is costly, and changes only with each evaluation. */
async function fetchJob(query, fleet) {
  const version = `${fleet.evaluated_s} ${query}`;
  if (lastJob.version !== version) lastJob = { version, view: await api(`job?${query}`) };
  return lastJob.view;
}

const VIEWS = {
  fleet: async (fleet, query) => fleetView(fleet, await openCases(fleet), query),
  cases: async (fleet) => casesView(fleet, await listCases("cases?all=true")),
  case: async (fleet, query) => caseView(await api(`cases/${Number(query.get("id"))}`), fleet),
  history: async (fleet, query) => {
    const { entries } = await api(`logs?${new URLSearchParams(historyFilter(query, fleet.now_s))}`);
    return historyView(entries, query);
  },
  async job(fleet, query) {
    const [view, cases] = await Promise.all([fetchJob(query, fleet), openCases(fleet)]);
    const past = h("a", { href: route("history", { job: view.key.id }) }, "This job's past verdicts");
    const running = fleet.jobs.find(({ cluster, id }) => cluster === view.key.cluster && id === view.key.id);
    const canTest = Boolean(fleet.automation.scheduler);
    return [jobView(view, { now: fleet.now_s, cases, canTest, running, pick: (host) => go({ host }) }), past];
  },
};

const notice = (tone, title, text, button) => h(`p.notice.${tone}`, h("b", title), " ", text, " ", button);

/** Leaves equal content alone, so that it is not announced or unfocused again. */
function update(id, ...content) {
  const [box, fresh] = [document.getElementById(id), h("div", content)];
  if (box.innerHTML !== fresh.innerHTML) box.replaceChildren(...fresh.childNodes);
}

function showState({ detecting, simulated, evaluated_s: evaluated, prometheus_error: prometheusError, automation }) {
  const { pauses, breakers, store_error: storeError, reports } = automation;
  update("state",
    h(`span.badge.${detecting ? "good" : "bad"}`, detecting ? "● Detecting" : "✕ Not detecting"),
    h("span.badge.plain", `Mode: ${automation.mode}`),
    pauseButton(),
    sessionView());
  update("notices",
    simulated && notice("info", "Simulated.", "This fleet and its scheduler are not real, and time runs fast."),
    !detecting && notice("bad", "Detection has stopped.", evaluated ? `These verdicts are from ${clock.dated(evaluated)}.` : ""),
    prometheusError && notice("bad", "Hosts without an agent may not be seen.", prometheusError),
    storeError && notice("bad", "The store cannot be used.", `Detection goes on, and nothing is acted on: ${storeError}`),
    pauses.map((stop, index) => notice("warn", `Paused by ${stop.by}.`, stop.reason, resumeButton("resume", "Resume automation", stop, index))),
    reports.failed > 0 && notice("bad", `${count(reports.failed, "report")} failed.`, h("a", { href: "#cases" }, "See the cases.")),
    Object.entries(breakers).map(([cluster, stop], index) =>
      notice("warn", `The breaker has stopped automation in ${cluster}.`, stop.reason, resumeButton("reset", "Reset the breaker", stop, index))));
}

const failureView = (error, job) => h("section.card.stack.empty",
  h("h1", "Nothing to show"),
  h("p.dim", `${capital(error.message)}.`),
  h("a", { href: route("history", job ? { job, range: "30 days" } : {}) }, "Past verdicts"));

function showKeepingState(content) {
  const opened = [...document.querySelectorAll("details[open]")].map(({ id }) => id);
  const { id: focused, hash: followed } = document.activeElement;
  const scrollers = () => [...document.querySelectorAll("main :is(pre, .scroll)")];
  const scrolled = scrollers().map((box) => [box.scrollLeft, box.scrollTop]);
  show(content, opened);
  for (const [index, box] of scrollers().entries()) box.scrollTo(...(scrolled[index] ?? [0, 0]));
  const same = focused ? document.getElementById(focused) : [...document.querySelectorAll("main a")].find(({ hash }) => hash === followed);
  same?.focus({ preventScroll: true });
}

/** Whether a redraw would take something from under the reader's hands. */
const isInUse = () => document.querySelector("main :active, main input:focus") || !getSelection().isCollapsed;

let [turn, timer] = [0, null];

async function refresh(asked) {
  const mine = ++turn;
  const [name, query] = address();
  clearTimeout(timer);
  let fleet, content, lost;
  try {
    [fleet, me] = await Promise.all([api("fleet"), api("me")]);
    content = await VIEWS[name](fleet, query);
  } catch (error) {
    if (!fleet && [401, 403].includes(error.status)) {
      if (mine !== turn) return;
      for (const box of ["state", "notices"]) update(box);
      return show(signInView(error.message));
    }
    if (fleet) content = failureView(error, name === "job" && query.get("id"));
    else lost = error;
  }
  if (mine !== turn) return;
  timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
  document.body.classList.toggle("stale", Boolean(lost));
  if (lost) {
    update("state", h("span.badge.bad", "✕ Not connected"));
    return update("notices", notice("bad", "The analyzer does not answer.", `What is below is out of date. ${capital(lost.message)}.`));
  }
  showState(fleet);
  if (asked || !isInUse()) showKeepingState(content);
  document.title = `${document.querySelector("h1")?.textContent} · Laggard`;
  const section = `#${{ job: "fleet", case: "cases" }[name] ?? name}`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === section ? "page" : null;
}

if (localStorage.getItem("theme")) document.documentElement.dataset.theme = localStorage.getItem("theme");
document.getElementById("theme").addEventListener("click", () => {
  const theme = isDark() ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
  refresh(true);
});
addEventListener("hashchange", async () => {
  await refresh(true);
  const picked = address()[1].has("host") && document.getElementById("comparisons");
  if (picked) picked.scrollIntoView({ block: "nearest", behavior: "smooth" });
  else scrollTo(0, 0);
});
addEventListener("resize", repaint);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh(true);
