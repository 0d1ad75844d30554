// Draws the file that `laggard analyze --html` writes.

const recorded = JSON.parse(document.getElementById("jobs").textContent);
let chosen = 0;

function drawFile() {
  const view = recorded[chosen];
  if (!view) return show(h("p.lede", "The files hold no job."));
  clock.origin = view.job.first_data_s;
  document.title = visible(`Job ${view.key.id}: ${view.job.verdict} · Laggard`);
  const option = ({ key, job }, index) => h("option", { selected: index === chosen }, `${key.id} ${jobNote(key)}: ${job.verdict}`);
  function change({ target }) {
    chosen = target.selectedIndex;
    drawFile();
  }
  show([recorded.length > 1 && h("label.row", "Job", h("select", { change }, recorded.map(option))), jobView(view, {})]);
}

drawFile();
addEventListener("resize", repaint);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFile);
