"use strict";
// Text from a checkpoint reaches the page only as text nodes.
const page = JSON.parse(document.getElementById("contents").textContent);
const ROWS_AT_ONCE = 100, MOST_NOTES = 200, MOST_KINDS = 60, KIND_HEIGHT = 18, BINS = 24;
const RAMP = [[237, 246, 190], [107, 196, 189], [36, 120, 182], [16, 34, 96]];
const ZERO_COLOUR = "#b9bec5", ALARM_COLOUR = "#e53e3e";
const byId = (id) => document.getElementById(id);

function make(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "rect", "line", "polyline", "circle", "text"].includes(tag);
  const namespace = isSvg ? "http://www.w3.org/2000/svg" : document.body.namespaceURI;
  const node = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// JSON spells NaN and the infinities as text.
const number = (value) => (value === null ? null : Number(value));
const isOdd = (value) => value !== null && !Number.isFinite(Number(value));

function show(value, digits = 3) {
  if (value === null) return "";
  if (typeof value === "string") return value;
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e5 ? value.toExponential(2) : String(Number(value.toPrecision(digits)));
}

function rangeOf(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

// From a range of values to one of places. A single value goes in the middle.
function scale([low, high], from, to) {
  return (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
}

function drawSummary() {
  for (const [label, value] of page.figures) {
    const kind = value === "Infinity" ? "alarm" : "";
    byId("figures").append(make("div", {}, make("dt", {}, label), make("dd", { class: kind }, show(value))));
  }
  for (const [label, lines] of page.notes.filter(([, lines]) => lines.length)) {
    const items = lines.slice(0, MOST_NOTES).map((line) => make("li", {}, line));
    const summary = make("summary", {}, `${label} (${show(lines.length)})`);
    byId("notes").append(make("details", lines.length <= 5 ? { open: "" } : {}, summary, make("ul", {}, ...items)));
  }
}

// Charts

function frame(figure, title, xLabels, yLabels) {
  const svg = make("svg", { role: "img", "aria-label": title });
  figure.replaceChildren(make("figcaption", {}, title), svg);
  const box = { svg, left: 58, right: svg.clientWidth - 6, top: 10, bottom: 168 };
  yLabels.forEach((label, place) => {
    const y = place ? box.top : box.bottom;
    svg.append(make("line", { x1: box.left, x2: box.right, y1: y, y2: y }));
    svg.append(make("text", { x: box.left - 6, y: y + 4, "text-anchor": "end" }, label));
  });
  svg.append(make("text", { x: box.left, y: 184 }, xLabels[0]));
  svg.append(make("text", { x: box.right, y: 184, "text-anchor": "end" }, xLabels[1]));
  return box;
}

function finitePoints(xs, ys) {
  return xs.map((x, place) => [x, number(ys[place])]).filter(([, y]) => Number.isFinite(y));
}

function drawCurves() {
  const figures = page.curves.map(() => make("figure"));
  byId("curves").replaceChildren(...figures);
  page.curves.forEach(([title, steps, values, badStep], place) => {
    const points = finitePoints(steps, values);
    const xs = rangeOf(steps), ys = points.length ? rangeOf(points.map(([, y]) => y)) : [0, 0];
    const box = frame(figures[place], title, xs.map((x) => `step ${show(x)}`), ys.map((y) => show(y, 4)));
    const x = scale(xs, box.left, box.right), y = scale(ys, box.bottom, box.top);
    box.svg.append(make("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }));
    for (const [a, b] of points) box.svg.append(make("circle", { cx: x(a), cy: y(b), r: 2.5 }));
    if (badStep !== null) {
      box.svg.append(make("line", { class: "alarm", x1: x(badStep), x2: x(badStep), y1: box.top, y2: box.bottom }));
    }
  });
}

function drawSpread(heading, positive) {
  byId("spread").hidden = !positive.length;
  if (!positive.length) return;
  const range = rangeOf(positive), counts = Array(BINS).fill(0);
  const bin = scale(range.map(Math.log), 0, BINS);
  for (const value of positive) counts[Math.min(BINS - 1, Math.floor(bin(Math.log(value))))] += 1;
  const most = Math.max(...counts), title = `${heading}: tensors above 0, on a log scale`;
  const box = frame(byId("spread"), title, range.map((v) => show(v)), ["0", show(most)]);
  const width = (box.right - box.left) / BINS;
  counts.forEach((count, place) => {
    const height = count && Math.max(1, (count / most) * (box.bottom - box.top));
    const shape = { x: box.left + place * width, y: box.bottom - height, width: Math.max(1, width - 1), height };
    box.svg.append(make("rect", shape));
  });
}

// The heat map

function colour(share) {
  const place = Math.min(Math.max(share, 0) * (RAMP.length - 1), RAMP.length - 1.0001);
  const [from, to] = RAMP.slice(Math.floor(place));
  return `rgb(${from.map((part, index) => Math.round(part + (to[index] - part) * (place % 1)))})`;
}

// Those that have a value in this column, commonest first.
function measuredKinds(column) {
  const counts = page.kinds.map(() => 0);
  page.cells.forEach((cell, place) => {
    if (cell && page.rows[place][column] !== null) counts[cell[1]] += 1;
  });
  return [...counts.keys()].filter((kind) => counts[kind]).sort((a, b) => counts[b] - counts[a]);
}

function swatch(background, kind = "") {
  const node = make("span", { class: `swatch ${kind}` });
  node.style.background = background;
  return node;
}

// Where tensors share a cell, as experts do or layers on a narrow page, it shows the largest.
function largestInCells(column, kinds, across) {
  const lineOf = new Map(kinds.map((kind, line) => [kind, line])), cells = new Map();
  page.rows.forEach((row, place) => {
    const cell = page.cells[place];
    if (!cell || row[column] === null || !lineOf.has(cell[1])) return;
    const key = lineOf.get(cell[1]) * across + Math.floor((cell[0] * across) / page.layers.length);
    const value = isOdd(row[column]) ? Infinity : row[column];
    if (!cells.has(key) || value > cells.get(key).value) cells.set(key, { value, row });
  });
  return cells;
}

function drawHeat(column) {
  const measured = measuredKinds(column), kinds = measured.slice(0, MOST_KINDS).sort((a, b) => a - b);
  byId("heat").hidden = !kinds.length;
  if (!kinds.length) return;
  const canvas = byId("map"), height = kinds.length * KIND_HEIGHT;
  byId("kinds").replaceChildren(...kinds.map((k) => make("li", { title: page.kinds[k] }, page.kinds[k])));
  byId("ends").replaceChildren(...[page.layers[0], page.layers.at(-1)].map((name) => make("span", {}, name)));
  canvas.style.height = `${height}px`;
  const across = Math.max(1, Math.min(page.layers.length, Math.floor(canvas.clientWidth / 2)));
  const width = canvas.clientWidth / across, cells = largestInCells(column, kinds, across);
  const range = rangeOf([...cells.values()].map((cell) => cell.value).filter((v) => v > 0 && v < Infinity));
  const share = scale(range.map(Math.log), 0, 1);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (const [key, { value }] of cells) {
    pen.fillStyle = value === Infinity ? ALARM_COLOUR : value ? colour(share(Math.log(value))) : ZERO_COLOUR;
    const top = Math.floor(key / across) * KIND_HEIGHT;
    pen.fillRect((key % across) * width, top, width > 6 ? width - 1 : Math.ceil(width), KIND_HEIGHT - 1);
  }
  const ramp = swatch(`linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`, "ramp");
  const left = measured.length - kinds.length;
  byId("legend").replaceChildren(
    ...(range[0] < Infinity ? [show(range[0]), ramp, show(range[1])] : []),
    swatch(ZERO_COLOUR), "zero", swatch(ALARM_COLOUR), "not finite",
    left ? `; ${show(left)} rarer kinds are only in the table` : "",
  );
  const rowAt = (event) =>
    cells.get(Math.floor(event.offsetY / KIND_HEIGHT) * across + Math.floor(event.offsetX / width))?.row;
  canvas.onpointermove = (event) => {
    const row = rowAt(event);
    byId("pointed").textContent = row ? `${row[0]}: ${show(row[column])}` : "";
  };
  canvas.onclick = (event) => {
    byId("filter").value = rowAt(event)?.[0] ?? "";
    arrangeTable();
  };
}

function drawCharts() {
  const column = Number(byId("measure").value);
  drawCurves();
  drawHeat(column);
  const values = page.rows.map((row) => number(row[column]));
  drawSpread(page.columns[column][0], values.filter((value) => value > 0 && value < Infinity));
}

// The table

const table = { column: null, falling: false, rows: [], shown: 0 };

function smallChart(kind, values) {
  const svg = make("svg", { width: 72, height: 16 });
  if (kind === "bars") {
    const most = Math.max(...values), width = 72 / values.length;
    values.forEach((count, place) => {
      const height = count && Math.max(1, (16 * count) / most);
      svg.append(make("rect", { x: place * width, y: 16 - height, width: width - 1, height }));
    });
  } else {
    const points = finitePoints([...values.keys()], values);
    const x = scale([0, values.length - 1], 0, 72), y = scale(rangeOf(points.map(([, v]) => v)), 15, 1);
    svg.append(make("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }));
  }
  return svg;
}

function tableCell(value, column) {
  const [heading, kind] = page.columns[column];
  if (kind === "bars" || kind === "line") return make("td", {}, smallChart(kind, value));
  if (kind === "text") return make("td", { class: "text" }, value);
  const isBad = isOdd(value) || (value && ["Not finite", "Bad from"].includes(heading));
  return make("td", { class: isBad ? "alarm" : "" }, show(value, kind === "precise" ? 5 : 3));
}

function showMore() {
  const rows = table.rows.slice(table.shown, (table.shown += ROWS_AT_ONCE));
  byId("rows").append(...rows.map((row) => make("tr", {}, ...row.map(tableCell))));
  byId("more").hidden = table.shown >= table.rows.length;
}

function comparison(column) {
  const sign = table.falling ? -1 : 1;
  if (page.columns[column][1] === "text") {
    const { compare } = new Intl.Collator("en", { numeric: true });
    return (a, b) => sign * compare(a[column], b[column]);
  }
  // An empty cell comes last either way, and NaN counts as the largest.
  const rank = (value) => (value === null ? sign * Infinity : value === "NaN" ? Infinity : Number(value));
  return (a, b) => sign * (rank(a[column]) - rank(b[column])) || 0;
}

function arrangeTable() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const texts = [...page.columns.keys()].filter((column) => page.columns[column][1] === "text");
  const has = (row, word) => texts.some((column) => row[column].toLowerCase().includes(word));
  table.rows = page.rows.filter((row) => words.every((word) => has(row, word)));
  if (table.column !== null) table.rows.sort(comparison(table.column));
  byId("count").textContent = `${show(table.rows.length)} of ${show(page.rows.length)}`;
  byId("rows").replaceChildren();
  table.shown = 0;
  showMore();
}

function sortBy(column, head) {
  table.falling = table.column === column ? !table.falling : page.columns[column][1] !== "text";
  table.column = column;
  for (const other of byId("heads").children) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", table.falling ? "descending" : "ascending");
  arrangeTable();
}

page.columns.forEach(([heading, kind], column) => {
  const isSortable = kind !== "bars" && kind !== "line";
  const head = make("th", { class: kind }, isSortable ? make("button", {}, heading) : heading);
  if (isSortable) head.onclick = () => sortBy(column, head);
  byId("heads").append(head);
  if (kind === "heat") byId("measure").append(make("option", { value: column }, heading));
});
byId("measure").onchange = window.onresize = drawCharts;
byId("filter").oninput = arrangeTable;
byId("more").onclick = showMore;
drawSummary();
arrangeTable();
drawCharts();
