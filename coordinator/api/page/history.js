import { element, link, section, table, text, time, words } from "./dom.js";

const ROWS = 100;
const ENDS = {
  start: "That is all of it.",
  trimmed: "The log has been trimmed. `coordinator audit history` reads earlier events from its archives.",
  recovery: "The log was recovered here. `coordinator audit history` reads earlier events.",
};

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

// The part of one thing's history that has been read so far, newest first.
export class History {
  #newest = null;
  #oldest = null;
  #events = [];
  #wanted = ROWS;

  showMore() {
    this.#wanted = this.#events.length + ROWS;
  }

  async section(get, names) {
    const fresh = await get("v1/history", { ...names, after: this.#newest });
    if (fresh.end === "after") this.#events.unshift(...fresh.events);
    else [this.#events, this.#oldest] = [fresh.events, fresh];
    this.#newest = fresh.cursor;
    if (fresh.end === "after" && this.#isReading) {
      this.#oldest = await get("v1/history", { ...names, before: this.#oldest.next });
      this.#events.push(...this.#oldest.events);
    }
    const more = this.#oldest.next && element("button", { id: "older" }, "Show older events");
    const ending = this.#isReading ? "Reading older parts of the log…" : more ?? ENDS[this.#oldest.end];
    return section("history", "History", eventTable(this.#events, "No events so far."), element("p", {}, ending));
  }

  get #isReading() {
    return this.#oldest.next && this.#events.length < this.#wanted;
  }
}
