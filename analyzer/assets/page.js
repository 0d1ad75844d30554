// Keeps the live page up to date.

const POLL_MS = 2000;

const notice = (tone, title, text, button) => h(`p.notice.${tone}`, { key: title }, h("b", title), " ", text, " ", button);

function showHeader(state, notices) {
  patch(document.getElementById("state"), state);
  patch(document.getElementById("notices"), notices);
}

function showState({ detecting, simulated, evaluated_s: evaluated, prometheus_error: prometheusError, automation }) {
  const { pauses, breakers, store_error: storeError, reports } = automation;
  showHeader([
    h(`span.badge.${detecting ? "good" : "bad"}`, detecting ? "● Detecting" : "✕ Not detecting"),
    h("span.badge.plain", `Mode: ${automation.mode}`),
    pauseButton(),
    sessionView(),
  ], [
    simulated && notice("info", "Simulated.", "This fleet and its scheduler are not real, and time runs fast."),
    !detecting && notice("bad", "Detection has stopped.", evaluated ? `These verdicts are from ${clock.dated(evaluated)}.` : ""),
    prometheusError && notice("bad", "Hosts without an agent may not be seen.", prometheusError),
    storeError && notice("bad", "The store cannot be used.", `Detection goes on, and nothing is acted on: ${storeError}`),
    pauses.map((stop, index) => notice("warn", `Paused by ${stop.by}.`, stop.reason, resumeButton("resume", "Resume automation", stop, index))),
    reports.failed > 0 && notice("bad", `${count(reports.failed, "report")} failed.`, link("#cases", "See the cases.")),
    Object.entries(breakers).map(([cluster, stop], index) =>
      notice("warn", `The breaker has stopped automation in ${cluster}.`, stop.reason, resumeButton("reset", "Reset the breaker", stop, index))),
    downloadError && notice("bad", "The file could not be saved.", sentence(downloadError.message)),
  ]);
}

/** The latest answer of `/api/v1/fleet`, or `null` while the analyzer gives none. */
let latestFleet = null;
/** Which page `main` holds, and whether the address has changed since it was last drawn in full. */
let [shownSubject, hasArrived] = [null, true];

/** Begins another page with nothing kept from the one before. */
function leavePage(subject) {
  shownSubject = subject;
  heatCursors.clear();
  document.querySelector("main").replaceChildren();
  show(h("p.dim.waiting", "Reading…"));
  scrollTo(0, 0);
}

/** Brings into sight the part of the page that the address asks for. */
function scrollToAsked(name, query) {
  if (name === "job" && query.has("host")) document.getElementById("comparisons")?.scrollIntoView({ block: "nearest" });
  if (name === "run" && query.has("view")) document.getElementById("look")?.scrollIntoView();
}

function draw() {
  if (!latestFleet) return;
  const [name, query] = address();
  const { section, subject: parts = [] } = routeOf(name);
  const subject = JSON.stringify([name, parts.map((part) => query.get(part))]);
  showState(latestFleet);
  if (subject !== shownSubject) leavePage(subject);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${section}` ? "page" : null;
  const content = pageContent(latestFleet, name, query);
  forgetUnusedReads();
  document.querySelector("main").ariaBusy = String(content === PENDING);
  if (content === PENDING) return;
  show(content);
  document.title = [document.querySelector("h1")?.textContent, "Laggard"].filter(Boolean).join(" · ");
  if (hasArrived) scrollToAsked(name, query);
  hasArrived = false;
}

let [turn, timer] = [0, null];

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const [answers, error] = await Promise.all([api("fleet"), api("me")]).then((both) => [both], (error) => [null, error]);
  if (mine !== turn) return;
  [latestFleet, me] = answers ?? [null, me];
  const isRefused = [401, 403].includes(error?.status);
  document.body.classList.toggle("stale", Boolean(error) && !isRefused);
  if (error) reads.clear();
  if (isRefused) {
    shownSubject = null;
    document.querySelector("main").ariaBusy = "false";
    showHeader();
    return show(signInView(error.message));
  }
  timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
  if (!error) return draw();
  showHeader(h("span.badge.bad", "✕ Not connected"), notice("bad", "The analyzer does not answer.", `What is below is out of date. ${sentence(error.message)}`));
}

if (localStorage.getItem("theme")) document.documentElement.dataset.theme = localStorage.getItem("theme");
document.getElementById("theme").addEventListener("click", () => {
  const theme = isDark() ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
  repaint();
  draw();
});
addEventListener("hashchange", () => {
  // A field keeps its text while it has the focus, and must now follow the address.
  document.querySelector("main input:focus")?.blur();
  [hasArrived, downloadError] = [true, null];
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
