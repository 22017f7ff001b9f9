// Each view is given the page's address, and returns its sections.
import { age, element, link, number, query, section, state, table, terms, text, time, words } from "./dom.js";
import { eventTable } from "./history.js";
import { usage } from "./usage.js";

const OWNED = ["reserved", "active", "releasing"];
const WHY_IT_ENDED = {
  expired: "Lost: its lease ran out.",
  dead: "Lost: it was reported dead.",
  evicted: "An operator evicted it.",
  left: "It left.",
};

const count = (filter, value) => link({ view: "sandboxes", ...filter }, number(value));
const one = (view, id, label = id) => link({ view, id }, label);
const phaseOf = (s) => state(s.recovering && !OWNED.slice(1).includes(s.phase) ? "recovering" : s.frozen ? "frozen" : s.phase);

function share(filter, used, limit, without) {
  if (!limit) return element("span", {}, count(filter, used), `, ${without}`);
  const meter = element("meter", { max: 1, high: 0.9, value: used / limit });
  return element("span", {}, meter, count(filter, used), ` of ${number(limit)}`);
}

function phases(filter, counts, more = {}) {
  const links = Object.entries(counts).map(([phase, value]) => [phase, count({ ...filter, phase }, value)]);
  return terms({ ...Object.fromEntries(links), ...more }, { class: "counts" });
}

const SANDBOX = (now) => ({
  Sandbox: (s) => link({ workspace: s.workspace, sandbox: s.id }, text(s.id)),
  Workspace: (s) => one("workspace", s.workspace),
  Phase: phaseOf,
  "In that phase for": (s) => s.since_ms && age(now - s.since_ms),
  Owner: (s) => one("replica", s.owner_id, s.owner),
  Epoch: (s) => s.epoch,
  Pool: (s) => one("pool", s.pool),
  Reason: (s) => text([words(s.reason), s.message, s.frozen].filter(Boolean).join("; ") || null),
});
const REPLICA = (now) => ({
  Replica: (r) => one("replica", r.id, r.name),
  Id: (r) => r.id.slice(0, 8),
  Pool: (r) => one("pool", r.pool),
  Domain: (r) => r.domain,
  State: (r) => state(r.state),
  Sessions: (r) => (r.state in WHY_IT_ENDED && !r.sessions
    ? link({ view: "replica", id: r.id }, "where they went") : share({ replica: r.id }, r.sessions, r.capacity)),
  Load: (r) => (r.load === null ? null : `${r.load}%`),
  Lease: (r) => (r.lease_left_ms ? `${age(r.lease_left_ms)} left` : `ended ${age(now - r.lease_ends_ms)} ago`),
});
const POOL = () => ({
  Pool: (p) => one("pool", p.name),
  Placement: (p) => p.placement,
  Health: (p) => state(p.health),
  Replicas: (p) => link({ view: "replicas", pool: p.name }, number(p.replicas)),
  Sessions: (p) => share({ pool: p.name, phase: OWNED }, p.sessions, p.capacity, "and no replica is available"),
  Pending: (p) => count({ pool: p.name, phase: "pending" }, p.pending),
  Spare: (p) => number(p.spare),
});
const WORKSPACE = () => ({
  Workspace: (w) => one("workspace", w.id),
  State: (w) => state(w.state),
  Authority: (w) => w.authority,
  Pool: (w) => one("pool", w.pool),
  Canary: (w) => one("pool", w.canary_pool, w.canary_pool && `${w.canary_percent}% in ${w.canary_pool}`),
  Sandboxes: (w) => share({ workspace: w.id, in_sandbox_quota: true }, w.sandboxes, w.sandbox_quota, "with no quota"),
  Sessions: (w) => share({ workspace: w.id, in_session_quota: true }, w.sessions, w.session_quota, "with no quota"),
});
const COLUMNS = { sandboxes: SANDBOX, replicas: REPLICA, pools: POOL, workspaces: WORKSPACE };

function listing(page, kind, title, filter, { items, total, next }, id = kind) {
  const shown = items.length < total ? `${items.length} of ${number(total)}` : number(total);
  const rows = table(items, (row) => `${row.workspace} ${row.id ?? row.name}`, COLUMNS[kind](page.now()), "None.");
  const more = next ? [element("p", {}, link({ view: kind, ...filter, after: next }, "Next page"))] : [];
  return section(id, [title, element("small", {}, shown)], rows, ...more);
}

async function list(page, kind, title, filter, id) {
  return listing(page, kind, title, filter, await page.get(`v1/${kind}`, filter), id);
}

// With the columns of its table, apart from its name.
async function details(page, kind, filter, title, more) {
  const [row] = (await page.get(`v1/${kind}`, filter)).items;
  if (!row) return [section("details", title, element("p", { class: "empty" }, "The cell does not have it now."))];
  const columns = Object.entries(COLUMNS[kind](page.now())).slice(1).map(([name, cell]) => [name, cell(row)]);
  const { heading = title, fields = {}, below = [] } = more(row);
  return [section("details", heading, terms({ ...Object.fromEntries(columns), ...fields }), ...below)];
}

async function cell(page) {
  const [all, recent] = await Promise.all([page.get("v1/overview"), page.get("v1/events", { limit: 30 })]);
  const waiting = table(Object.entries(all.waiting), ([reason]) => reason, {
    Reason: ([reason]) => words(reason),
    Sandboxes: ([reason, value]) => count({ phase: "pending", reason }, value),
  }, "None is waiting.");
  return [
    section("phases", "Sandboxes", phases({}, all.phases, { "of these, frozen": count({ frozen: true }, all.frozen) })),
    section("waiting", "Why sandboxes wait", waiting),
    listing(page, "pools", "Pools", {}, { items: all.pools, total: all.pool_count }),
    listing(page, "replicas", "Replicas", {}, { items: all.replicas, total: all.replica_count }),
    section("events", "Recent events", eventTable(recent.events.reverse(), "Nothing recent.")),
  ];
}

function sandbox(page, { workspace, sandbox: id, denied }) {
  const names = { workspace, sandbox: id };
  const title = denied ? ["Denied requests", link(names, "show all")] : ["Requests", link({ ...names, denied: true }, "only denied")];
  const timeline = element("a", { href: `timeline?${query(names)}` }, "timeline");
  return [
    details(page, "sandboxes", names, [`Sandbox ${id}`, timeline], (s) => ({
      fields: {
        Since: s.since_ms && time(s.since_ms),
        Generation: s.generation,
        "Policy revision": s.policy_revision,
        Labels: Object.entries(s.labels ?? {}).map((pair) => pair.join("=")).join(", ") || null,
      },
    })),
    page.history(names),
    // The rest is still worth showing if only this topic cannot be read.
    page.requests({ ...names, denied }, title)
      .catch((error) => section("requests", title, element("p", { class: "bad" }, error.message))),
  ];
}

function replica(page, { id }) {
  return [
    details(page, "replicas", { only: id }, `Replica ${id}`, (r) => ({
      heading: `Replica ${r.name}`,
      fields: { Id: r.id, Node: r.node, Address: r.address },
      below: r.state in WHY_IT_ENDED ? [element("p", {}, WHY_IT_ENDED[r.state])] : [],
    })),
    list(page, "sandboxes", "Its sessions", { replica: id }),
    list(page, "sandboxes", "Sandboxes that lately had to leave it, as they are now", { former_replica: id }, "former"),
    page.history({ replica: id }),
  ];
}

function pool(page, { id }) {
  return [
    details(page, "pools", { only: id }, `Pool ${id}`, (p) => ({ below: [phases({ pool: id }, p.phases)] })),
    list(page, "replicas", "Its replicas", { pool: id }),
    list(page, "workspaces", "Its workspaces", { pool: id }),
    page.history({ pool: id }),
  ];
}

function workspace(page, { id }) {
  const heading = [`Workspace ${id}`, element("a", { href: `timeline?${query({ workspace: id })}` }, "timeline")];
  heading.push(link({ view: "usage", workspace: id }, "usage"));
  return [
    details(page, "workspaces", { only: id }, heading, (w) => ({ below: [phases({ workspace: id }, w.phases)] })),
    list(page, "sandboxes", "Its sandboxes", { workspace: id }),
    page.history({ workspace: id }),
  ];
}

export async function sections(page, address) {
  const view = address.get("view") ?? (address.has("sandbox") ? "sandbox" : "cell");
  if (Object.hasOwn(COLUMNS, view)) {
    const filter = Object.fromEntries([...address.keys()].map((name) => [name, address.getAll(name)]));
    delete filter.view;
    const said = Object.entries(filter).filter(([name]) => name !== "after")
      .map(([name, values]) => (name === "q" ? `id starts with ${values}` : `${words(name)}: ${values.join(" or ")}`));
    const title = [view[0].toUpperCase() + view.slice(1), ...said].join(" · ");
    return [await list(page, view, title, filter)];
  }
  const build = new Map(Object.entries({ sandbox, replica, pool, workspace, usage })).get(view) ?? cell;
  return (await Promise.all(await build(page, Object.fromEntries(address)))).flat();
}
