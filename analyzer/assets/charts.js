// Lines and bars over time.

const AXIS_HEIGHT = 20;
const TICK_STEPS_S = [5, 10, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200, ...[1, 2, 4, 7, 14, 28].map((days) => days * 86400)];

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.max(0, Math.floor(to / step) - first + 1) }, (_, index) => (first + index) * step);
}

/** The labels under a chart that runs from `left` to `right`, with the zone at its left. */
function timeLabels(start, end, left, right, y) {
  const width = right - left;
  const step = TICK_STEPS_S.find((step) => (width * step) / (end - start) >= 75) ?? end - start;
  const label = (time, text) => {
    const x = left + (width * (time - start)) / (end - start);
    // Nearer the left, it would run into the zone.
    return x - left >= (clock.origin == null ? 22 : 0) && svg("text", { x, y, "text-anchor": right - x < 16 ? "end" : "middle" }, text);
  };
  if (clock.origin != null) {
    return multiples(step, start - clock.origin, end - clock.origin).map((tick) => label(tick + clock.origin, clock.time(tick + clock.origin)));
  }
  const offset = clock.offsetS(end);
  // Each tick is at a round local time, also on the far side of a change to summer time.
  const ticks = multiples(step, start + offset, end + offset).map((tick) => {
    const time = tick - clock.offsetS(tick - offset);
    return time <= end && label(time, tick % DAY_S === 0 ? clock.day(time) : clock.time(time, step < 60));
  });
  return [svg("text", { class: "zone", x: 0, y }, clock.zone(end)), ticks];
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

const valueLabels = (ticks, y, left, right) => ticks.map((tick) => [
  svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
  svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 4)),
]);

const plainEdges = (width) => ({ left: 56, right: width });

/**
 * `series` are `{label, tone, points: [[time, value or null]]}`, and `marks` are `[time, label]`.
 * `edges(width)` gives where the lines begin and end, so that charts above each other line up.
 */
function lineChart({ label, series, start, end, unit, height, edges = plainEdges, marks = [], fromZero }) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value)).filter((value) => value != null);
  if (!values.length || !(end > start)) return h("p.dim", "Not measured.");
  const ticks = valueTicks(fromZero ? [0, ...values] : values, unit === "%" ? 100 : Infinity);
  return sized(height, (width) => {
    const [top, bottom, { left, right }] = [8, height - AXIS_HEIGHT, edges(width)];
    const x = (time) => left + ((right - left) * (time - start)) / (end - start);
    const y = (value) => bottom - ((bottom - top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
    const path = (points) => points.map(([time, value], index) =>
      value == null ? "" : `${points[index - 1]?.[1] == null ? "M" : "L"}${x(time).toFixed(1)} ${y(value).toFixed(1)}h0`);
    function tip(at) {
      const distance = ([time]) => Math.abs(x(time) - at);
      const nearest = series.flatMap(({ label, points }) => {
        const point = points.reduce((best, point) => (distance(point) < distance(best) ? point : best), [Infinity]);
        return distance(point) < 30 ? [`${label}: ${number(point[1])} ${unit} at ${clock.dated(point[0])}`] : [];
      });
      return nearest.join("\n");
    }
    return svg("svg", { width, height, role: "img", "aria-label": label, tip },
      valueLabels(ticks, y, left, right),
      timeLabels(start, end, left, right, height - 3),
      series.map(({ tone, points }) => svg("path", { class: `series ${tone}`, d: path(points).join("") })),
      marks.filter(([time]) => time > start && time <= end).map(([time, text]) => {
        const side = x(time) - left < 110 ? 1 : -1;
        return [
          svg("line", { class: "mark", x1: x(time), x2: x(time), y1: top, y2: bottom }),
          svg("text", { class: "strong halo", x: x(time) + 7 * side, y: top + 13, "text-anchor": side > 0 ? "start" : "end" }, text),
        ];
      }));
  });
}

/** Stacked bars. `periods` are `{start, end, parts: [{label, tone, value}]}`, oldest first. */
function barChart({ label, periods, unit, height }) {
  const total = ({ parts }) => parts.reduce((sum, { value }) => sum + value, 0);
  const ticks = valueTicks([0, ...periods.map(total)], Infinity);
  const [start, end] = [periods[0].start, periods.at(-1).end];
  return sized(height, (width) => {
    const [top, bottom, { left, right }] = [8, height - AXIS_HEIGHT, plainEdges(width)];
    const x = (time) => left + ((right - left) * (time - start)) / (end - start);
    const y = (value) => bottom - ((bottom - top) * value) / ticks.at(-1);
    function stack({ start, end, parts }) {
      let below = 0;
      return parts.filter(({ value }) => value > 0).map(({ tone, value }) => {
        below += value;
        return svg("rect", { class: `part ${tone}`, x: x(start), width: 0.85 * (x(end) - x(start)), y: y(below), height: bottom - y(value) });
      });
    }
    function tip(at) {
      const period = periods.find(({ start, end }) => at >= x(start) && at < x(end));
      const lines = period?.parts.filter(({ value }) => value > 0).map(({ label, value }) => `${label}: ${number(value)} ${unit}`);
      return period && [`${span(period.end - period.start)} from ${clock.dated(period.start, false)}`, ...lines].join("\n");
    }
    return svg("svg", { width, height, role: "img", "aria-label": label, tip },
      valueLabels(ticks, y, left, right), timeLabels(start, end, left, right, height - 3), periods.map(stack));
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
function comparisonCard(cluster, host, comparisons) {
  const chart = ({ signal, unit, start_s: start, end_s: end, ...lines }) => {
    const points = (values) => values.map((value, index) => [start + ((end - start) * (index + 0.5)) / values.length, value]);
    const latest = (values) => number(median(values.filter((value) => value != null).slice(-5)));
    const series = [
      { label: "peers", tone: "plain dashed", points: points(lines.peers) },
      { label: host, tone: "bad", points: points(lines.host) },
    ];
    return h("figure", { key: signal },
      h("figcaption.row.apart", h("h3", capital(signal)), h("small", `${latest(lines.host)} against ${latest(lines.peers)} ${unit}`)),
      lineChart({ label: signal, series, start, end, unit, height: 112 }));
  };
  const charts = (some) => h("div.multiples", some.map(chart));
  const [apart, others] = [true, false].map((wanted) => comparisons.filter((it) => standsApart(it) === wanted));
  const folded = apart.length > 0 && others.length > 0 && h("details", { id: `signals-${host}` },
    h("summary.dim", `${count(others.length, "more signal")}: ${others.map(({ signal }) => signal).join(" · ")}`),
    charts(others));
  return card([hostLink(cluster, host), " against its peers"],
    h("div.row", h("span.key.bad", "this host"), h("span.key.plain.dashed", "median of peers")),
    comparisons.length ? [charts(apart.length ? apart : others), folded] : h("p.dim", "There is nothing to compare it by."));
}
