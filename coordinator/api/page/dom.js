// Everything from the server goes into the page as text, never as markup.
const TONES = {
  good: ["ok", "live", "active", "allowed"],
  warn: ["pending", "reserved", "releasing", "recovering", "cordoned", "draining", "drained", "missing"],
  bad: ["degraded", "frozen", "silent", "evicted", "expired", "dead", "stopped", "denied"],
};
const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

export const number = (value) => value.toLocaleString("en");
export const words = (name) => name?.replaceAll("_", " ");
export const time = (ms) => `${new Date(ms).toISOString().slice(0, 19).replace("T", " ")} UTC`;
export const text = (value) => value && element("span", { class: "text" }, value);

export function age(ms) {
  const seconds = Math.max(ms / 1000, 0);
  const [unit, size] = UNITS.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export const element = (tag, ...rest) => filled(document.createElement(tag), ...rest);
export const shape = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function filled(made, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.map((child) => child ?? "–"));
  return made;
}

// An array gives its name once for each value.
export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, each]) => [each ?? []].flat().map((one) => [name, one]));
  return new URLSearchParams(pairs);
}

export const link = (place, label) => label && element("a", { href: `#${query(place)}` }, label);

export function state(word) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(word));
  return element("span", { class: tone ?? "" }, words(word));
}

export function section(id, title, ...children) {
  return element("section", { id, "data-key": id }, element("h2", {}, ...[title].flat()), ...children);
}

export function table(rows, keyOf, columns, empty) {
  if (!rows.length) return element("p", { class: "empty" }, empty);
  const head = Object.keys(columns).map((name) => element("th", { scope: "col" }, name));
  const body = rows.map((row) =>
    element("tr", { "data-key": keyOf(row) }, ...Object.values(columns).map((cell) => element("td", {}, cell(row)))));
  return element("div", {}, element("table", {},
    element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body)));
}

export function terms(values, attributes = {}) {
  return element("dl", attributes, ...Object.entries(values).map(([name, value]) =>
    element("div", { "data-key": name }, element("dt", {}, name), element("dd", {}, value))));
}

// It keeps every node that it can, so that a refresh leaves the selection, the focus and the scrolling alone.
export function show(parent, ...children) {
  const kindOf = (node) => node.dataset?.key ?? node.nodeName;
  const old = Map.groupBy([...parent.childNodes], kindOf);
  const wanted = children.map((child) => (typeof child === "string" ? new Text(child) : child))
    .map((fresh) => update(old.get(kindOf(fresh))?.shift(), fresh));
  for (const unused of [...old.values()].flat()) unused.remove();
  wanted.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function update(old, fresh) {
  if (!old || old.isEqualNode(fresh)) return old ?? fresh;
  if (old instanceof Text) return Object.assign(old, { data: fresh.data });
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  show(old, ...fresh.childNodes);
  return old;
}
