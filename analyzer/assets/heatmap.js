// Hosts by time. In a large job a line stands for several hosts, and shows the worst of them, so
// that one bad host among thousands stays as plain as one among eight.

const HEAT_LEFT = 132;
const MAX_LINES = 128;
const LABEL_HEIGHT = 13;

/** Lightness changes one way along each ramp, so it reads without its hues. */
const RAMPS = {
  light: [[238, 241, 246], [253, 222, 165], [247, 155, 62], [208, 74, 18], [112, 22, 40]],
  dark: [[30, 37, 50], [86, 48, 62], [186, 72, 42], [246, 146, 52], [255, 232, 160]],
};

/** A canvas of one pixel for each cell. `null` stays clear. */
function paintCells(rows, fullScale) {
  const ramp = isDark() ? RAMPS.dark : RAMPS.light;
  const image = new ImageData(rows[0].length, rows.length);
  rows.flat().forEach((cell, index) => {
    if (cell == null) return;
    const at = Math.min(Math.max(cell / fullScale, 0), 0.9999) * (ramp.length - 1);
    const [from, to] = ramp.slice(Math.floor(at));
    image.data.set([...from.map((level, channel) => level + (to[channel] - level) * (at % 1)), 255], 4 * index);
  });
  const canvas = h("canvas", { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** Lines of up to `size` hosts of one role. `worst` has the host to show in each column. */
function heatLines(rows, size) {
  const lines = [];
  for (const row of rows) {
    const last = lines.at(-1);
    if (last?.role === row.role && last.rows.length < size) last.rows.push(row);
    else lines.push({ role: row.role, rows: [row] });
  }
  for (const line of lines) {
    const level = (row, column) => row.cells[column] ?? -Infinity;
    line.worst = line.rows[0].cells.map((_, column) =>
      line.rows.reduce((worst, row) => (level(row, column) > level(worst, column) ? row : worst)));
    line.cells = line.worst.map((row, column) => row.cells[column]);
  }
  return lines;
}

/** Suspects first, then other hosts, wherever there is still room. */
function heatLabels(lines, lineHeight, accused) {
  const middle = (index) => (index + 0.5) * lineHeight;
  const wanted = lines.flatMap(({ rows }, index) =>
    rows.filter(({ host }) => accused.has(host)).map(({ host }) => [middle(index), host, "accused"]));
  const every = lineHeight >= LABEL_HEIGHT ? 1 : Math.ceil(48 / lineHeight);
  wanted.push(...lines.map(({ rows }, index) => [middle(index), rows[0].host]).filter((_, index) => index % every === every >> 1));
  const placed = [];
  for (const label of wanted) {
    if (placed.every(([y]) => Math.abs(y - label[0]) >= LABEL_HEIGHT - 0.5)) placed.push(label);
  }
  return placed.map(([y, host, kind]) => {
    const name = host.length > 17 ? `…${host.slice(-16)}` : host;
    return svg("text", { class: kind, x: HEAT_LEFT - 8, y: y + 4, "text-anchor": "end" }, kind ? `${name} ▸` : name);
  });
}

function roleLabels(lines, lineHeight, width) {
  const starts = lines.flatMap(({ role }, index) => (role === lines[index - 1]?.role ? [] : [index]));
  if (starts.length < 2) return [];
  return starts.map((start, order) => {
    const [y, height] = [start * lineHeight, ((starts[order + 1] ?? lines.length) - start) * lineHeight];
    return [
      start > 0 && svg("line", { class: "gap", x1: HEAT_LEFT, x2: width, y1: y, y2: y, "stroke-width": height > 20 ? 4 : 1 }),
      height >= LABEL_HEIGHT && svg("text", { class: "strong", x: width + 8, y: y + height / 2 + 4 }, lines[start].role),
    ];
  });
}

const hasCells = (map) => map?.rows.some(({ cells }) => cells.some((cell) => cell != null));

/** The room to the right of the map that its roles need. */
const roleMargin = (map) => (hasCells(map) && map.rows[0].role !== map.rows.at(-1).role ? 96 : 0);

function heatMap(map, accused, pick) {
  if (!hasCells(map)) return h("p.dim", "The hosts cannot be compared yet.");
  const size = Math.ceil(map.rows.length / MAX_LINES);
  const lines = heatLines(map.rows, size);
  const lineHeight = Math.max(3, Math.min(22, Math.floor((lines.length <= 34 ? 34 * LABEL_HEIGHT : 384) / lines.length)));
  const height = lines.length * lineHeight;
  const levels = lines.flatMap(({ cells }) => cells).sort((a, b) => b - a);
  const fullScale = [20, 30, 50, 100, 200, 500].find((scale) => scale >= levels[Math.min(5, levels.length - 1)]) ?? 1000;

  const chart = sized(height + AXIS_HEIGHT, (fullWidth) => {
    const width = fullWidth - roleMargin(map);
    const canvas = paintCells(lines.map(({ cells }) => cells), fullScale);
    function under({ offsetX, offsetY }) {
      const within = (index, length) => Math.max(0, Math.min(Math.floor(index), length - 1));
      const column = within((offsetX / canvas.clientWidth) * canvas.width, canvas.width);
      return [lines[within(offsetY / lineHeight, lines.length)].worst[column], column];
    }
    fill(canvas, {
      role: "img",
      "aria-label": `${map.measure}, for ${count(map.rows.length, "host")}`,
      style: { left: `${HEAT_LEFT}px`, width: `${width - HEAT_LEFT}px`, height: `${height}px` },
      pointermove(event) {
        const [{ host, role, cells }, column] = under(event);
        const time = map.start_s + ((map.end_s - map.start_s) * (column + 0.5)) / cells.length;
        const level = cells[column] == null ? "no data" : `${cells[column] > 0 ? "+" : ""}${cells[column]}%`;
        showTip(event, `${host} (${role})\n${level} at ${clock.time(time)}`);
      },
      pointerleave: hideTip,
      click: (event) => pick?.(under(event)[0].host),
    }, []);
    const rule = (index) => svg("line", { class: "gap", x1: HEAT_LEFT, x2: width, y1: index * lineHeight, y2: index * lineHeight });
    return h("div.heat", canvas, svg("svg", { width: fullWidth, height: height + AXIS_HEIGHT },
      lineHeight >= 8 && lines.map((_, index) => index > 0 && rule(index)),
      heatLabels(lines, lineHeight, accused),
      roleLabels(lines, lineHeight, width),
      timeLabels(map.start_s, map.end_s, HEAT_LEFT, width - HEAT_LEFT, height + AXIS_HEIGHT - 3)));
  });
  const ramp = paintCells([Array.from({ length: 64 }, (_, index) => index)], 63);
  const notes = [
    size > 1 && `Each line shows the worst of ${size} hosts.`,
    "A streak is one bad host, a band a heavy stage, and speckle a late rank that rotates.",
    pick && "Click a host to compare it.",
  ];
  return [
    h("div.row.apart", h("h3", "Hosts ", h("small", map.measure)), h("div.scale", "0", ramp, `+${fullScale}%`, h("i"), "no data")),
    chart,
    h("small", notes.filter(Boolean).join(" ")),
  ];
}
