// Draws a saved file: recordings from `laggard analyze --html`, a past job, or a case's evidence.

const recorded = JSON.parse(document.getElementById("jobs").textContent);
let chosen = 0;

function choose(index) {
  chosen = index;
  drawFile();
}

function savedRun(run, view) {
  const kept = recorded.map(({ view_number }) => view_number);
  function open(number) {
    choose(kept.indexOf(number));
    document.getElementById("look").scrollIntoView();
  }
  return runView(run, view.view_s == null ? null : view, { open, isKept: (number) => kept.includes(number) });
}

function savedJobs(view) {
  const option = ({ key, job }) => h("option", `${key.id} ${jobNote(key)}: ${job.verdict}`);
  return [
    recorded.length > 1 && h("label.row", "Job", h("select", { change: ({ target }) => choose(target.selectedIndex) }, recorded.map(option))),
    jobTitle(view.key, [view.job?.verdict ?? "over"]),
    view.view_s != null && pastNotice(view.view_s),
    jobBody(view),
  ];
}

function drawFile() {
  const view = recorded[chosen];
  if (!view) return show(h("p.lede", "The files hold no job."));
  const { past } = recorded[0];
  clock.origin = view.wall_clock ? null : view.job.first_data_s;
  document.title = visible(`Job ${view.key.id}: ${(past ?? view.job)?.verdict ?? "over"} · Laggard`);
  patch(document.getElementById("source"), view.wall_clock ? "A saved copy, which does not update" : "Replay of a recording");
  show(past ? savedRun(past, view) : savedJobs(view));
}

drawFile();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFile);
