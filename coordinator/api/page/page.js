import { age, element, number, query, show, time } from "./dom.js";
import { History } from "./history.js";
import { sections } from "./views.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 10000;
// A view rests for this many times as long as it took, so that a large cell's server is not kept busy.
const REST = 3;

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let health = null, problems = {}, shownAt = null, visit = null, signedOut = false;

async function get(path, values = {}) {
  const url = new URL(`${path}?${query(values)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  const body = await response?.json().catch(() => null);
  // Asking again would bring the browser's prompt back every second.
  signedOut ||= response?.status === 401;
  if (!response?.ok || !body) throw new Error(body?.message ?? "the API server does not answer");
  return body;
}

// The browser's date is never used.
const now = () => (health ? health.now_ms + performance.now() - health.readAt : 0);

function report(part, problem) {
  problems[part] = problem;
  const cause = problems.health ?? problems.view;
  const kept = shownAt ? ` What is shown is from ${time(shownAt)}.` : "";
  let status = health ? `Live, at batch ${number(health.seq)}.` : "Loading";
  if (cause) status = `Out of date: ${cause}.${kept}`;
  else if (health?.problem) {
    status = `The cell is down: ${health.problem}. Its last batch was ${age(now() - health.decided_ms)} ago.`;
  }
  show($("status"), status);
  $("status").className = cause || health?.problem ? "bad" : "";
  $("sign-in").hidden = !signedOut;
  document.body.classList.toggle("stale", Boolean(cause));
}

async function checkHealth() {
  try {
    health = { ...await get("v1/health"), readAt: performance.now() };
    show($("cell"), health.cell);
    report("health", null);
  } catch (error) {
    report("health", error.message);
  }
}

// Refresh one address's view until the reader goes to another.
async function follow() {
  const address = new URLSearchParams(location.hash.slice(1));
  const lists = { history: new History("history"), requests: new History("requests") };
  const page = {
    get,
    now,
    history: (names) => lists.history.section(get, names, "History"),
    requests: (names, title) => lists.requests.section(get, names, title),
  };
  const own = (visit = { lists, wake: () => {} });
  if (document.activeElement !== $("query")) $("query").value = address.get("q") ?? "";
  shownAt = null;
  show($("view"), element("p", { class: "empty" }, "Loading"));
  while (visit === own && !signedOut) {
    const began = performance.now();
    let took = 0;
    try {
      const fresh = document.hidden ? null : await sections(page, address);
      if (fresh && visit === own) {
        show($("view"), ...fresh);
        [shownAt, took] = [now(), performance.now() - began];
        report("view", null);
      }
    } catch (error) {
      if (visit === own) report("view", error.message);
    }
    await Promise.race([pause(Math.max(REFRESH_MS, REST * took)), new Promise((resolve) => (own.wake = resolve))]);
  }
}

$("query").addEventListener("input", () => {
  const q = $("query").value.trim(), address = q ? `#${query({ view: "sandboxes", q })}` : "#";
  if (new URLSearchParams(location.hash.slice(1)).has("q")) location.replace(address);
  else location.assign(address);
});
$("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const q = $("query").value.trim(), { items } = await get("v1/sandboxes", { q }).catch(() => ({ items: [] }));
  const exact = items.filter((s) => [s.id, `${s.workspace}/${s.id}`].includes(q));
  const [only, another] = exact.length ? exact : items;
  if (only && !another) location.hash = query({ workspace: only.workspace, sandbox: only.id });
});
$("view").addEventListener("click", (event) => {
  if (!event.target.dataset.older) return;
  visit.lists[event.target.dataset.older].showMore();
  visit.wake();
});
$("sign-in").addEventListener("click", () => location.reload());
addEventListener("hashchange", follow);

await checkHealth();
follow();
while (!signedOut) {
  await pause(REFRESH_MS);
  if (!document.hidden) await checkHealth();
}
