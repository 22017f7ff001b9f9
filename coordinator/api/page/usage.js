import { age, element, link, number, section, shape, table, text, time } from "./dom.js";

const SIZES_MS = { hour: 3600_000, day: 86400_000 };
const KINDS = ["active", "suspended", "frozen"];
const [WIDTH, HEIGHT] = [960, 180];
const LATE_MS = 120_000;

const duration = (seconds) => (seconds < 7200 ? `${number(Math.round(seconds * 10) / 10)} s` : `${number(Math.round(seconds / 360) / 10)} h`);
const AMOUNTS = {
  Active: (row) => duration(row.active_seconds),
  Suspended: (row) => duration(row.suspended_seconds),
  Frozen: (row) => duration(row.frozen_seconds),
  Wakes: (row) => number(row.wakes),
  Takeovers: (row) => number(row.takeovers),
  Moves: (row) => number(row.moves),
  Admissions: (row) => number(row.admissions),
};

// One stacked bar for each window, at its place in the period.
function chart({ from_ms, to_ms, windows }, size) {
  const total = (row) => KINDS.reduce((sum, kind) => sum + row[`${kind}_seconds`], 0);
  const tallest = Math.max(...windows.map(total), 1), step = (WIDTH * size) / (to_ms - from_ms);
  const bars = windows.map((row) => {
    const start = Date.parse(row.start), x = ((start - from_ms) / size) * step;
    let y = HEIGHT;
    const parts = KINDS.map((kind) => {
      const height = (HEIGHT * row[`${kind}_seconds`]) / tallest;
      return shape("rect", { class: kind, x, y: (y -= height), width: step * 0.85, height });
    });
    const said = Object.entries(AMOUNTS).map(([name, cell]) => `${name}: ${cell(row)}`);
    return shape("g", { "data-key": row.start }, shape("title", {}, [time(start), ...said].join("\n")), ...parts);
  });
  const legend = KINDS.map((kind) => element("span", { class: `key ${kind}` }, kind));
  const label = "Sandbox time in each window. The table below has the numbers.";
  return element("figure", {},
    element("p", {}, element("small", {}, `The tallest bar is ${duration(tallest)} of sandbox time.`), ...legend),
    shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, ...bars),
    element("figcaption", {}, element("small", {}, time(from_ms)), element("small", {}, time(to_ms))));
}

export async function usage(page, { workspace, by = "hour" }) {
  const report = await page.get("v1/usage", { workspace, by }), other = by === "hour" ? "day" : "hour";
  const title = [`Usage of ${workspace ?? "every workspace"}, by ${by}`, link({ view: "usage", workspace, by: other }, `by ${other}`)];
  if (workspace) title.push(link({ view: "workspace", id: workspace }, "workspace"));
  const counted = report.behind_ms > LATE_MS
    ? element("p", { class: "bad" }, `Counted up to ${time(report.through_ms)}, which is ${age(report.behind_ms)} behind the log. Check \`coordinator usage serve\`.`)
    : element("p", {}, `Counted up to ${time(report.through_ms)}.`);
  const windows = table(report.windows.toReversed(), (row) => row.start, {
    From: (row) => `${time(Date.parse(row.start))}${row.complete ? "" : ", so far"}`,
    ...AMOUNTS,
  }, "Nothing was used in this period.");
  const workspaces = table(report.workspaces, (row) => row.workspace, {
    Workspace: (row) => link({ view: "usage", workspace: row.workspace, by }, text(row.workspace)),
    ...AMOUNTS,
  }, "None.");
  const shown = `${number(report.workspaces.length)} of ${number(report.workspace_count)}`;
  return [
    section("usage", title, chart(report, SIZES_MS[by]), counted),
    ...(workspace ? [] : [section("workspaces", ["Workspaces over this period", element("small", {}, shown)], workspaces)]),
    section("windows", `Each ${by}`, windows),
  ];
}
