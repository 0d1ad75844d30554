// Hosts by time. In a large job a line stands for several hosts, and shows the worst of them, so
// that one bad host among thousands stays as plain as one among eight.

const MAX_LINES = 128;
const LABEL_HEIGHT = 13;
/** Below this width, as on a phone, the cells get the room that long names and roles would take. */
const NARROW = 520;

/** Lightness changes one way along each ramp, so it reads without its hues. */
const RAMPS = {
  light: [[238, 241, 246], [253, 222, 165], [247, 155, 62], [208, 74, 18], [112, 22, 40]],
  dark: [[30, 37, 50], [86, 48, 62], [186, 72, 42], [246, 146, 52], [255, 232, 160]],
};

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

/** A canvas of one pixel for each cell. `null` stays clear. */
function paintCells(rows, fullScale, properties) {
  const ramp = isDark() ? RAMPS.dark : RAMPS.light;
  const image = new ImageData(rows[0].length, rows.length);
  rows.flat().forEach((cell, index) => {
    if (cell == null) return;
    const at = Math.min(Math.max(cell / fullScale, 0), 0.9999) * (ramp.length - 1);
    const [from, to] = ramp.slice(Math.floor(at));
    image.data.set([...from.map((level, channel) => level + (to[channel] - level) * (at % 1)), 255], 4 * index);
  });
  const canvas = h("canvas", { width: image.width, height: image.height, ...properties });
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

const hasCells = (map) => map?.rows.some(({ cells }) => cells.some((cell) => cell != null));

/** The `edges` of the map, for it and for the charts above it. */
function heatEdges(map) {
  if (!hasCells(map)) return plainEdges;
  const hasRoles = map.rows[0].role !== map.rows.at(-1).role;
  return (width) => (width < NARROW ? { left: 84, right: width } : { left: 132, right: width - (hasRoles ? 96 : 0) });
}

/** Suspects first, then other hosts, wherever there is still room. */
function heatLabels({ lines, lineHeight, cluster, accused }, names, left) {
  const middle = (index) => (index + 0.5) * lineHeight;
  const wanted = lines.flatMap(({ rows }, index) =>
    rows.filter(({ host }) => accused.has(host)).map(({ host }) => [middle(index), host, "accused"]));
  const every = lineHeight >= LABEL_HEIGHT ? 1 : Math.ceil(48 / lineHeight);
  wanted.push(...lines.map(({ rows }, index) => [middle(index), rows[0].host]).filter((_, index) => index % every === every >> 1));
  const placed = [];
  for (const label of wanted) {
    if (placed.every(([y]) => Math.abs(y - label[0]) >= LABEL_HEIGHT - 0.5)) placed.push(label);
  }
  // The map is one stop for Tab, and not one for each host.
  return placed.map(([y, host, kind]) => svg("a", { key: host, href: !IS_FILE && hostRoute(cluster, host), tabindex: !IS_FILE && -1, tip: () => host },
    svg("text", { class: kind, x: left - 6, y: y + 4, "text-anchor": "end" }, names.get(host), kind && " ▸")));
}

/** Beside the map if there is room, and otherwise over its oldest cells. */
function roleLabels({ lines, lineHeight }, { left, right }, width) {
  const starts = lines.flatMap(({ role }, index) => (role === lines[index - 1]?.role ? [] : [index]));
  if (starts.length < 2) return [];
  return starts.map((start, order) => {
    const [y, height] = [start * lineHeight, ((starts[order + 1] ?? lines.length) - start) * lineHeight];
    const place = right < width ? { x: right + 8, y: y + height / 2 + 4 } : { x: left + 4, y: y + LABEL_HEIGHT };
    return [
      start > 0 && svg("line", { class: "gap", x1: left, x2: right, y1: y, y2: y, "stroke-width": height > 20 ? 4 : 1 }),
      height >= LABEL_HEIGHT && svg("text", { class: "strong halo", ...place }, lines[start].role),
    ];
  });
}

const within = (index, length) => Math.max(0, Math.min(Math.floor(index), length - 1));

function cellText({ map, lines }, line, column) {
  const { host, role, cells } = lines[line].worst[column];
  const time = map.start_s + ((map.end_s - map.start_s) * (column + 0.5)) / cells.length;
  const level = cells[column] == null ? "no data" : `${cells[column] > 0 ? "+" : ""}${cells[column]}%`;
  return `${host} (${role})\n${level} at ${clock.dated(time)}`;
}

/** Where the keyboard is in each map, as `{host, column}`: a host keeps it when its line moves. */
const heatCursors = new Map();

/** The line and the column. It begins at the first suspect's latest cell. */
function heatCursor({ name, lines, accused }) {
  const { host: chosen, column = Infinity } = heatCursors.get(name) ?? {};
  const line = lines.findIndex(({ rows }) => rows.some(({ host }) => (chosen == null ? accused.has(host) : host === chosen)));
  return [Math.max(line, 0), within(column, lines[0].cells.length)];
}

const HEAT_MOVES = {
  ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
  PageUp: [-10, 0], PageDown: [10, 0], Home: [0, -Infinity], End: [0, Infinity],
};

function pressInHeatMap(heat, event) {
  const { name, lines, pick } = heat;
  const [line, column] = heatCursor(heat);
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter") return pick?.(lines[line].worst[column].host);
  if (!Object.hasOwn(HEAT_MOVES, event.key)) return;
  event.preventDefault();
  const [down, right] = HEAT_MOVES[event.key];
  heatCursors.set(name, { host: lines[within(line + down, lines.length)].rows[0].host, column: within(column + right, lines[0].cells.length) });
  repaint();
  event.currentTarget.querySelector(".readout").scrollIntoView({ block: "nearest" });
}

function paintHeatMap(heat, width) {
  const { map, lines, lineHeight, fullScale, pick } = heat;
  const { left, right } = heatEdges(map)(width);
  const [height, columns] = [lines.length * lineHeight, lines[0].cells.length];
  const cellWidth = (right - left) / columns;
  const under = (x, y) => [within(y / lineHeight, lines.length), within(x / cellWidth, columns)];
  const canvas = paintCells(lines.map(({ cells }) => cells), fullScale, {
    style: { left: `${left}px`, width: `${right - left}px`, height: `${height}px` },
    tip: (x, y) => cellText(heat, ...under(x, y)),
    click({ offsetX, offsetY }) {
      const [line, column] = under(offsetX, offsetY);
      pick?.(lines[line].worst[column].host);
    },
  });
  const rule = (index) => svg("line", { class: "gap", x1: left, x2: right, y1: index * lineHeight, y2: index * lineHeight });
  const [line, column] = heatCursor(heat);
  const [x, y] = [left + column * cellWidth, line * lineHeight];
  const side = x > width / 2 ? { right: `${width - x - cellWidth}px` } : { left: `${x}px` };
  const label = `${capital(map.measure)}, for ${count(map.rows.length, "host")}. The arrow keys move between hosts and times.`;
  return h("div.heat", { tabindex: 0, role: "application", "aria-label": label, keydown: (event) => pressInHeatMap(heat, event) },
    canvas,
    svg("svg", { width, height: height + AXIS_HEIGHT },
      lineHeight >= 8 && lines.map((_, index) => index > 0 && rule(index)),
      heatLabels(heat, shortNames(map.rows.map(({ host }) => host), width < NARROW ? 11 : 17), left),
      roleLabels(heat, { left, right }, width),
      timeLabels(map.start_s, map.end_s, left, right, height + AXIS_HEIGHT - 3),
      svg("rect", { class: "cursor", x, y, width: cellWidth, height: lineHeight })),
    h("div.tip.readout", { role: "status", style: { top: `${y + lineHeight + 6}px`, ...side } }, cellText(heat, line, column)));
}

/**
 * `name` tells the maps of one view apart. `compare(host)` is what a click on a cell does; without
 * it, the click opens the host's view.
 */
function heatMap(map, { name, cluster, accused, compare }) {
  if (!hasCells(map)) return h("p.dim", "The hosts cannot be compared.");
  const size = Math.ceil(map.rows.length / MAX_LINES);
  const lines = heatLines(map.rows, size);
  const lineHeight = Math.max(3, Math.min(22, Math.floor((lines.length <= 34 ? 34 * LABEL_HEIGHT : 384) / lines.length)));
  const levels = lines.flatMap(({ cells }) => cells).sort((a, b) => b - a);
  const fullScale = [20, 30, 50, 100, 200, 500].find((scale) => scale >= levels[Math.min(5, levels.length - 1)]) ?? 1000;
  const pick = IS_FILE ? null : compare ?? ((host) => location.assign(hostRoute(cluster, host)));
  const heat = { map, name, cluster, accused, pick, lines, lineHeight, fullScale };
  const ramp = paintCells([Array.from({ length: 64 }, (_, index) => index)], 63);
  const notes = [
    size > 1 && `Each line shows the worst of ${size} hosts.`,
    "A streak is one bad host, a band a heavy stage, and speckle a late rank that rotates.",
    compare && "Click a line, or use the arrow keys and Enter, to compare its host with its peers.",
  ];
  return [
    h("div.row.apart", h("h3", "Hosts ", h("small", map.measure)), h("div.scale", "0", ramp, `+${fullScale}%`, h("i"), "no data")),
    sized(lines.length * lineHeight + AXIS_HEIGHT, (width) => paintHeatMap(heat, width)),
    h("small", notes.filter(Boolean).join(" ")),
  ];
}
