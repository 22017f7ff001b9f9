"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("chart"), pen = canvas.getContext("2d"), scroller = byId("scroller");
const ROW = 20, AXIS = 22, NARROWEST_S = 0.01;
const GUTTER = Math.min(260, innerWidth * 0.4);
const OWNERS = ["#2563eb", "#0d9488", "#4d7c0f", "#57534e", "#a21caf", "#1e3a8a", "#92400e", "#0891b2"];

const bars = data.bars.map(([sandbox, kind, since, until, replica, epoch, cause]) =>
  ({ sandbox, kind, since, until: Math.max(since, until), replica, epoch, cause }));
const marks = data.marks.map(([sandbox, kind, at, label]) => ({ sandbox, kind, since: at, until: at, label }));
const bands = data.bands.map(([label, since, until]) => ({ kind: "band", label, since, until }));
const everything = [...bars, ...marks, ...bands];
const first = everything.reduce((least, item) => Math.min(least, item.since), everything[0]?.since ?? 0);
const last = everything.reduce((most, item) => Math.max(most, item.until), first + NARROWEST_S);
const colours = new Map();
let from = first, to = last, rows = [], pinned = [], lanes = 0;

const style = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const x = (time) => GUTTER + (time - from) / (to - from) * (canvas.clientWidth - GUTTER);
const timeAt = (left) => from + (left - GUTTER) / (canvas.clientWidth - GUTTER) * (to - from);
const moment = (time) => data.unix_time
  ? new Date(Math.round(time * 1000)).toISOString().replace("T", " ").replace("Z", " UTC")
  : `${time.toFixed(3)} s`;

function colourOf(name) {
  if (!colours.has(name)) colours.set(name, OWNERS[colours.size % OWNERS.length]);
  return colours.get(name);
}

// Items that overlap in time go on rows of their own.
function stacked(label, items) {
  const made = [];
  for (const item of items.toSorted((a, b) => a.since - b.since)) {
    const row = made.find((some) => some.items.at(-1).until <= item.since);
    if (row) row.items.push(item);
    else made.push({ label: made.length ? "" : label, items: [item] });
  }
  return made;
}

function arrange() {
  const by = byId("lanes").value, wanted = byId("filter").value.trim().toLowerCase();
  const matches = (item) => [item.sandbox, item.replica].some((name) => name?.toLowerCase().includes(wanted));
  const groups = [...Map.groupBy([...bars, ...marks].filter((item) => item[by]), (item) => item[by])]
    .map(([name, items]) => [name, by === "replica" ? items.filter(matches) : items])
    .filter(([, items]) => items.some(matches));
  const order = new Intl.Collator("en", { numeric: true });
  groups.sort(([a], [b]) => order.compare(a, b));
  lanes = groups.length;
  pinned = stacked("faults", bands);
  rows = groups.flatMap(([label, items]) => by === "replica" ? stacked(label, items) : [{ label, items }]);
  const height = AXIS + ROW * (pinned.length + rows.length);
  const shown = Math.min(height, Math.floor(innerHeight * 0.7));
  canvas.style.height = `${shown}px`;
  byId("spacer").style.height = `${height - shown}px`;
  draw();
}

function visibleRows() {
  const skipped = Math.ceil(scroller.scrollTop / ROW);
  return [...pinned, ...rows.slice(skipped, skipped + Math.ceil(canvas.clientHeight / ROW))];
}

function label(text, left, width, middle) {
  pen.save();
  pen.beginPath();
  pen.rect(left, middle - ROW / 2, width, ROW);
  pen.clip();
  pen.fillText(text, left, middle);
  pen.restore();
}

// Ids often differ only at one end, and a workspace's id may be as long as its sandbox's.
function shortened(text, width) {
  for (let kept = 24; kept > 2 && pen.measureText(text).width > width; kept--) {
    const cut = (part) => (part.length > 2 * kept + 1 ? `${part.slice(0, kept)}…${part.slice(-kept)}` : part);
    text = text.split("/").map(cut).join("/");
  }
  return text;
}

function drawAxis(faint) {
  pen.fillStyle = faint;
  if (data.unix_time) pen.fillText(`${moment(from).slice(0, 10)}, in UTC`, 0, AXIS / 2);
  const steps = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 21600, 86400];
  const least = (to - from) * 110 / (canvas.clientWidth - GUTTER);
  const step = steps.find((size) => size >= least) ?? Math.ceil(least / 86400) * 86400;
  const [start, end] = step < 1 ? [11, 23] : step < 21600 ? [11, 19] : [5, 16];
  for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
    const time = tick * step;
    pen.fillStyle = "#8a94a630";
    pen.fillRect(x(time), 0, 1, canvas.clientHeight);
    pen.fillStyle = faint;
    const text = data.unix_time ? moment(time).slice(start, end) : `${+time.toFixed(3)} s`;
    pen.fillText(text, x(time) + 4, AXIS / 2);
  }
}

function drawItem(item, top, palette) {
  const left = Math.max(x(item.since), GUTTER), width = Math.max(x(item.until) - left, 1);
  const byReplica = byId("lanes").value === "replica";
  pen.fillStyle = palette[item.kind] ?? colourOf(byReplica ? item.sandbox : item.replica);
  if (item.kind === "revision" || item.kind === "revocation") {
    pen.fillRect(left - 1, top, 2.5, item.kind === "revision" ? ROW / 2 : ROW);
    return;
  }
  pen.fillRect(left, top + 3, width > 3 ? width - 1 : width, ROW - 6);
  const owner = byReplica ? item.sandbox : item.replica;
  const text = item.kind === "active" ? `${item.epoch} · ${owner}`
    : item.kind === "frozen" ? item.cause : item.label;
  if (text && width > 14) {
    pen.fillStyle = "#fff";
    label(text, left + 3, width - 6, top + ROW / 2);
  }
}

function draw() {
  if (!everything.length) return void (byId("showing").value = "Nothing happened in this period.");
  const scale = devicePixelRatio, inView = (item) => item.until >= from && item.since <= to;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = canvas.clientHeight * scale;
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const kinds = ["reserved", "frozen", "suspended", "revision", "revocation", "band"];
  const palette = Object.fromEntries(kinds.map((kind) => [kind, style(kind)]));
  drawAxis(getComputedStyle(byId("showing")).color);
  const ink = getComputedStyle(document.body).color;
  visibleRows().forEach((row, place) => {
    const top = AXIS + place * ROW;
    pen.fillStyle = ink;
    label(shortened(row.label, GUTTER - 8), 0, GUTTER - 8, top + ROW / 2);
    for (const item of row.items.filter(inView)) drawItem(item, top, palette);
  });
  pen.fillStyle = `${palette.band}14`;
  for (const band of bands.filter(inView)) {
    const left = Math.max(x(band.since), GUTTER);
    pen.fillRect(left, AXIS, Math.max(x(band.until) - left, 1), canvas.clientHeight);
  }
  byId("showing").value = `${lanes} ${lanes === 1 ? "lane" : "lanes"}, ${moment(from)} to ${moment(to)}`;
}

function show(start, width) {
  width = Math.min(Math.max(width, NARROWEST_S), last - first);
  from = Math.min(Math.max(start, first), last - width);
  to = from + width;
  draw();
}

function zoom(factor, around = (from + to) / 2) {
  if (factor > 1 || to - from > NARROWEST_S * 1.01) show(around - (around - from) * factor, (to - from) * factor);
}

function describe(event) {
  const row = visibleRows()[Math.floor((event.offsetY - AXIS) / ROW)];
  const near = (item) => x(item.since) - 3 <= event.offsetX && event.offsetX <= x(item.until) + 3;
  const item = row?.items.findLast(near);
  if (!item) return row?.label ?? "";
  const what = item.label ?? (item.replica ? `${item.kind} on ${item.replica} at epoch ${item.epoch}` : item.kind);
  const when = item.until > item.since
    ? `from ${moment(item.since)} for ${(item.until - item.since).toFixed(3)} s` : `at ${moment(item.since)}`;
  return `${item.sandbox ? `${item.sandbox}: ` : ""}${what}, ${when}${item.cause ? `: ${item.cause}` : ""}`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  for (const child of children) made.append(child);
  return made;
}

for (const [title, columns, lines] of data.tables) {
  const table = element("table", element("tr", ...columns.map((name) => element("th", name))));
  for (const line of lines) table.append(element("tr", ...line.map((cell) => element("td", String(cell ?? "–")))));
  byId("tables").append(element("section", element("h2", title), table));
}
Object.assign(byId("summary"), { textContent: data.summary, className: data.tone });
if (data.back) Object.assign(byId("back"), { href: data.back, hidden: false });
document.querySelector("#legend .band").hidden = !bands.length;
byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("controls").addEventListener("input", arrange);
byId("closer").addEventListener("click", () => zoom(0.5));
byId("further").addEventListener("click", () => zoom(2));
byId("whole").addEventListener("click", () => show(first, last - first));
scroller.addEventListener("scroll", draw);
canvas.addEventListener("dblclick", (event) => zoom(0.25, timeAt(event.offsetX)));
canvas.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoom(event.deltaY > 0 ? 1.25 : 0.8, timeAt(event.offsetX));
}, { passive: false });
canvas.addEventListener("pointermove", (event) => {
  if (event.buttons) show(timeAt(GUTTER - event.movementX), to - from);
  byId("detail").textContent = describe(event);
});
canvas.addEventListener("pointerdown", (event) => (byId("detail").textContent = describe(event)));
addEventListener("resize", arrange);
arrange();
