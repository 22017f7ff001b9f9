// Everything from the server goes into the page as text, never as markup.
const REFRESH_MS = 1000;
const QUIET_LOG_MS = 15000;
const TONES = {
  good: ["ok", "live", "active"],
  warn: ["pending", "reserved", "releasing", "cordoned", "draining", "drained"],
  bad: ["degraded", "silent", "evicted", "expired", "dead", "stopped"],
};

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const words = (name) => name?.replaceAll("_", " ");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.map((child) => child ?? "–"));
  return made;
}

function state(word) {
  const className = Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";
  return element("span", { className }, word);
}

function usage(used, capacity) {
  const meter = element("meter", { max: 1, high: 0.9, value: capacity ? used / capacity : 0 });
  return element("span", {}, meter, `${number(used)} of ${number(capacity)}`);
}

function link(workspace, sandbox) {
  return sandbox && element("a", { href: `#${new URLSearchParams({ workspace, sandbox })}` }, sandbox);
}

// Left alone when nothing changed, so that a selection or a click in progress survives.
function show(id, ...children) {
  const fresh = $(id).cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode($(id))) $(id).replaceChildren(...fresh.childNodes);
}

function table(id, rows, columns, empty) {
  if (!rows.length) return show(id, element("p", { className: "empty" }, empty));
  const head = Object.keys(columns).map((name) => element("th", { scope: "col" }, name));
  const body = rows.map((row) =>
    element("tr", {}, ...Object.values(columns).map((cell) => element("td", {}, cell(row)))));
  show(id, element("table", {},
    element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body)));
}

function terms(id, values) {
  show(id, ...Object.entries(values).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

async function get(path, query = {}) {
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(15000) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

function events(id, page) {
  table(id, page.events.reverse(), {
    Time: (e) => new Date(e.time_ms).toLocaleTimeString(),
    Event: (e) => words(e.kind),
    Workspace: (e) => e.workspace,
    Sandbox: (e) => link(e.workspace, e.sandbox),
    Epoch: (e) => e.epoch,
    Replica: (e) => e.replica_name ?? e.replica,
    Cause: (e) => words(e.cause),
  }, "Nothing recent.");
}

async function refreshCell() {
  const [cell, recent] = await Promise.all([get("v1/overview"), get("v1/events", { limit: 30 })]);
  const counted = (shown, all) => (shown.length < all ? `${shown.length} of ${number(all)}` : number(all));
  show("cell", cell.cell);
  show("pool-count", counted(cell.pools, cell.pool_count));
  show("replica-count", counted(cell.replicas, cell.replica_count));
  terms("phases", Object.fromEntries(Object.entries(cell.phases).map(([k, n]) => [k, number(n)])));
  table("waiting", Object.entries(cell.waiting), {
    Reason: ([reason]) => words(reason),
    Sandboxes: ([, count]) => number(count),
  }, "None is waiting.");
  table("pools", cell.pools, {
    Pool: (p) => p.name,
    Placement: (p) => p.placement,
    Health: (p) => state(p.health),
    Replicas: (p) => number(p.replicas),
    Sessions: (p) => usage(p.sessions, p.capacity),
    Pending: (p) => number(p.pending),
    Spare: (p) => number(p.spare),
  }, "No pools.");
  table("replicas", cell.replicas, {
    Replica: (r) => r.name,
    Id: (r) => element("span", { title: r.id }, r.id.slice(0, 8)),
    Pool: (r) => r.pool,
    Domain: (r) => r.domain,
    State: (r) => state(r.state),
    Sessions: (r) => usage(r.sessions, r.capacity),
    Load: (r) => (r.load === null ? null : `${r.load}%`),
    "Lease left": (r) => `${(r.lease_left_ms / 1000).toFixed(1)} s`,
  }, "No replica has joined.");
  events("events", recent);
  // While any replica runs, a leader writes a batch at every heartbeat.
  if (cell.replica_count && Date.now() - cell.decided_ms > QUIET_LOG_MS) {
    throw new Error(`no worker has written since ${new Date(cell.decided_ms).toLocaleString()}`);
  }
  return `Live, at batch ${number(cell.seq)}`;
}

async function refreshSandbox() {
  const hash = location.hash;
  const { workspace, sandbox } = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  $("sandbox-section").hidden = !sandbox;
  if (!sandbox) return;
  const path = `v1/workspaces/${encodeURIComponent(workspace)}/sandboxes/${encodeURIComponent(sandbox)}`;
  const [s, history] = await Promise.all([get(path), get("v1/events", { workspace, sandbox })])
    .catch((error) => [error, { events: [] }]);
  if (hash !== location.hash) return;
  show("sandbox-name", sandbox);
  $("sandbox-timeline").href = `timeline?${new URLSearchParams({ workspace, sandbox })}`;
  terms("sandbox", s instanceof Error ? { Problem: s.message } : {
    Workspace: s.workspace, Phase: state(s.phase), Reason: words(s.reason), Owner: s.owner,
    Epoch: s.epoch, Generation: s.generation, Pool: s.pool, "Policy revision": s.policy_revision,
    ...(s.message && { Message: s.message }),
  });
  events("history", history);
}

async function search() {
  const q = $("query").value.trim();
  const matches = q ? await get("v1/search", { q }) : [];
  if (q !== $("query").value.trim()) return [];
  $("matches-section").hidden = !q;
  table("matches", matches, {
    Sandbox: (s) => link(s.workspace, s.id),
    Workspace: (s) => s.workspace,
    Phase: (s) => state(s.phase),
    Owner: (s) => s.owner,
  }, "No id starts with that.");
  return matches;
}

function report(text, stale) {
  show("status", text);
  $("status").className = stale ? "bad" : "";
  document.body.classList.toggle("stale", stale);
}

const failed = (error) => report(`Out of date: ${error.message}`, true);

$("query").addEventListener("input", () => search().catch(failed));
$("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [best] = await search();
  if (best) location.hash = link(best.workspace, best.id).hash;
});
addEventListener("hashchange", () => {
  $("query").value = "";
  $("matches-section").hidden = true;
  scrollTo(0, 0);
  refreshSandbox();
});

for (;;) {
  if (!document.hidden) {
    await Promise.all([refreshCell(), refreshSandbox()]).then(([text]) => report(text, false), failed);
  }
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
