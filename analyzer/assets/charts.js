// Lines over time.

const AXIS_HEIGHT = 20;
const TICK_STEPS_S = [5, 10, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400];

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.max(0, Math.floor(to / step) - first + 1) }, (_, index) => (first + index) * step);
}

function timeLabels(start, end, left, width, y) {
  const step = TICK_STEPS_S.find((step) => (width * step) / (end - start) >= 75) ?? end - start;
  const origin = clock.origin ?? 0;
  return multiples(step, start - origin, end - origin).map((tick) => {
    const x = left + (width * (tick + origin - start)) / (end - start);
    return svg("text", { x, y, "text-anchor": "middle" }, clock.time(tick + origin, step < 60));
  });
}

/** Round bounds at least a tenth of the values apart, so that noise does not look like a fault. */
function valueTicks(values, ceiling) {
  const [least, most] = values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);
  const range = Math.max(most - least, Math.abs(most) / 10) || 1;
  const power = 10 ** Math.floor(Math.log10(range / 3));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= range / 3);
  const centred = Math.min((least + most - range) / 2, Math.max(most, ceiling) - range);
  const low = Math.floor(Math.max(centred, Math.min(least, 0)) / step) * step;
  return multiples(step, low - step / 2, Math.max(most, low + range) + step * 0.999);
}

/**
 * `series` are `{label, tone, points: [[time, value or null]]}`, and `marks` are `[time, label]`.
 */
function lineChart({ label, series, start, end, unit, height, left = 44, marks = [] }) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value)).filter((value) => value != null);
  if (!values.length || !(end > start)) return h("p.dim", "Not measured.");
  const ticks = valueTicks(values, unit === "%" ? 100 : Infinity);
  return sized(height, (width) => {
    const [top, bottom] = [8, height - AXIS_HEIGHT];
    const x = (time) => left + ((width - left) * (time - start)) / (end - start);
    const y = (value) => bottom - ((bottom - top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
    const path = (points) => points.map(([time, value], index) =>
      value == null ? "" : `${points[index - 1]?.[1] == null ? "M" : "L"}${x(time).toFixed(1)} ${y(value).toFixed(1)}h0`);
    function pointermove(event) {
      const at = event.clientX - event.currentTarget.getBoundingClientRect().left;
      const distance = ([time]) => Math.abs(x(time) - at);
      const nearest = series.flatMap(({ label, points }) => {
        const point = points.reduce((best, point) => (distance(point) < distance(best) ? point : best), [Infinity]);
        return distance(point) < 30 ? [`${label}: ${number(point[1])} ${unit} at ${clock.time(point[0])}`] : [];
      });
      if (nearest.length) showTip(event, nearest.join("\n"));
      else hideTip();
    }
    return svg("svg", { width, height, role: "img", "aria-label": label, pointermove, pointerleave: hideTip },
      ticks.map((tick) => [
        svg("line", { class: "grid", x1: left, x2: width, y1: y(tick), y2: y(tick) }),
        svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 4)),
      ]),
      timeLabels(start, end, left, width - left, height - 3),
      series.map(({ tone, points }) => svg("path", { class: `series ${tone}`, d: path(points).join("") })),
      marks.filter(([time]) => time > start && time <= end).map(([time, text]) => {
        const side = x(time) - left < 110 ? 1 : -1;
        return [
          svg("line", { class: "mark", x1: x(time), x2: x(time), y1: top, y2: bottom }),
          svg("text", { class: "strong", x: x(time) + 7 * side, y: top + 13, "text-anchor": side > 0 ? "start" : "end" }, text),
        ];
      }));
  });
}

const stepPoints = (steps) => steps.map((step) => [step.time_s, step.step_s]);

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

/**
 * Whether, for five columns in a row, the host is over 4% from its peers, and clear of its own
 * jitter. It only orders the charts: the verdict is the analyzer's.
 */
function standsApart({ host, peers }) {
  const gaps = host.flatMap((value, index) => (value == null || peers[index] == null ? [] : [value - peers[index]]));
  const jitter = median(gaps.slice(1).map((gap, index) => Math.abs(gap - gaps[index])));
  const least = Math.max(3 * jitter, 0.04 * median(peers.filter((value) => value != null)));
  return /\+{5}|-{5}/.test(gaps.map((gap) => (gap > least ? "+" : gap < -least ? "-" : " ")).join(""));
}

/** One small chart for each signal of a host beside its peers', those that differ first. */
function comparisonCard(host, comparisons) {
  const chart = ({ signal, unit, start_s: start, end_s: end, ...lines }) => {
    const points = (values) => values.map((value, index) => [start + ((end - start) * (index + 0.5)) / values.length, value]);
    const latest = (values) => number(median(values.filter((value) => value != null).slice(-5)));
    const series = [
      { label: "peers", tone: "plain dashed", points: points(lines.peers) },
      { label: host, tone: "bad", points: points(lines.host) },
    ];
    return h("figure",
      h("figcaption.row.apart", h("h3", capital(signal)), h("small", `${latest(lines.host)} against ${latest(lines.peers)} ${unit}`)),
      lineChart({ label: signal, series, start, end, unit, height: 112 }));
  };
  const charts = (some) => h("div.multiples", some.map(chart));
  const [apart, others] = [true, false].map((wanted) => comparisons.filter((it) => standsApart(it) === wanted));
  const folded = apart.length > 0 && others.length > 0 && h("details", { id: `signals-${host}`, toggle: repaint },
    h("summary.dim", `${count(others.length, "more signal")}: ${others.map(({ signal }) => signal).join(" · ")}`),
    charts(others));
  return card(`${host} against its peers`,
    h("div.row", h("span.key.bad", "this host"), h("span.key.plain.dashed", "median of peers")),
    comparisons.length ? [charts(apart.length ? apart : others), folded] : h("p.dim", "There is nothing to compare it by."));
}
