import { element, link, section, state, table, text, time, words } from "./dom.js";

const ROWS = 100;
// After this many new rows the list starts again, so that a page that is left open does not grow.
const MOST_ADDED = 1000;

export function eventTable(events, empty) {
  return table(events, (e) => e.id, {
    Time: (e) => time(e.time_ms),
    Event: (e) => words(e.kind),
    Workspace: (e) => link({ view: "workspace", id: e.workspace }, e.workspace),
    Sandbox: (e) => link({ workspace: e.workspace, sandbox: e.sandbox }, text(e.sandbox)),
    Epoch: (e) => e.epoch,
    Replica: (e) => link({ view: "replica", id: e.replica }, e.replica_name ?? e.replica?.slice(0, 8)),
    Cause: (e) => text([words(e.cause), e.message].filter(Boolean).join(": ") || null),
    "Asked by": (e) => text(e.actor ? `${e.actor}, through ${e.asked_by}` : e.asked_by),
    Why: (e) => text(e.actor_reason),
  }, empty);
}

function requestTable(rows, empty) {
  return table(rows, (r) => r.id, {
    Time: (r) => time(r.time_ms),
    Action: (r) => state(r.action),
    Request: (r) => text(r.request),
    Status: (r) => r.status,
    Program: (r) => text(r.program),
    Why: (r) => text(r.reason ?? r.rule),
    Epoch: (r) => link({ view: "replica", id: r.replica }, r.replica && String(r.epoch)) ?? r.epoch,
    Id: (r) => r.short_id,
  }, empty);
}

const KINDS = {
  history: {
    draw: eventTable,
    noun: "events",
    trimmed: "The log has been trimmed. `coordinator audit history` reads earlier events from its archives.",
    recovery: "The log was recovered here. `coordinator audit history` reads earlier events.",
  },
  requests: { draw: requestTable, noun: "requests", trimmed: "Any earlier requests have expired from their topic." },
};

// The part of one thing's events or requests that has been read so far, newest first.
export class History {
  #newest = null;
  #oldest = null;
  #events = [];
  #wanted = ROWS;
  #unverified = 0;

  constructor(kind) {
    this.kind = kind;
  }

  showMore() {
    this.#wanted = this.#events.length + ROWS;
  }

  async section(get, names, title) {
    const { draw, noun, ...ends } = { start: "That is all of it.", ...KINDS[this.kind] };
    const read = async (place) => {
      const page = await get(`v1/${this.kind}`, { ...names, ...place });
      this.#unverified = Math.max(this.#unverified, page.unverified ?? 0);
      return page;
    };
    const fresh = await read({ after: this.#newest });
    if (fresh.end === "after" && this.#events.length < this.#wanted + MOST_ADDED) this.#events.unshift(...fresh.events);
    else {
      this.#oldest = fresh.end === "after" ? await read({}) : fresh;
      this.#events = this.#oldest.events;
      fresh.cursor = this.#oldest.cursor;
    }
    this.#newest = fresh.cursor;
    if (fresh.end === "after" && this.#isReading) {
      this.#oldest = await read({ before: this.#oldest.next });
      this.#events.push(...this.#oldest.events);
    }
    const more = this.#oldest.next && element("button", { "data-older": this.kind }, `Show older ${noun}`);
    const ending = [element("p", {}, this.#isReading ? `Reading older ${noun}…` : more ?? ends[this.#oldest.end])];
    if (this.#unverified) ending.push(element("p", { class: "bad" }, "Some records were left out, because no owner signed them."));
    const once = [...new Map(this.#events.map((each) => [each.id, each])).values()];
    return section(this.kind, title, draw(once, `No ${noun} so far.`), ...ending);
  }

  get #isReading() {
    return this.#oldest.next && this.#events.length < this.#wanted;
  }
}
